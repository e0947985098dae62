//! The compiler, and the two things beside it that a BPF build needs: the source of `core`, and
//! bpf-linker. Both are installed on first use.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::layout::{Layout, tool_cache};
use crate::shell::Run;
use crate::{cache, conda};

pub const LINKER_VERSION: &str = "0.13.0";

pub struct Toolchain {
    /// The output of `rustc --version`.
    pub version: String,
    release: String,
    host: String,
    llvm_major: String,
    sysroot: PathBuf,
}

impl Toolchain {
    pub fn discover() -> Result<Self> {
        let rustc = || Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
        let report = rustc().arg("-vV").read()?;
        let field = |name: &str| {
            let value = report.lines().find_map(|line| line.strip_prefix(name));
            value.map(str::to_owned).with_context(|| format!("`rustc -vV` printed no `{name}`"))
        };
        Ok(Self {
            version: report.lines().next().unwrap_or_default().to_owned(),
            release: field("release: ")?,
            host: field("host: ")?,
            llvm_major: field("LLVM version: ")?.split('.').take(1).collect(),
            sysroot: rustc().args(["--print", "sysroot"]).read()?.trim().into(),
        })
    }

    /// Where the toolchain's LLVM is, which bpf-linker and objcopy load.
    pub fn libraries(&self) -> PathBuf {
        self.sysroot.join("lib")
    }

    pub fn objcopy(&self) -> Command {
        let tools = self.sysroot.join("lib/rustlib").join(&self.host).join("bin");
        let mut objcopy = Command::new(tools.join("rust-objcopy"));
        objcopy.env("LD_LIBRARY_PATH", self.libraries());
        objcopy
    }

    /// The standard library's source. No `core` is shipped for the BPF target, so it is built.
    pub fn library_source(&self) -> Result<PathBuf> {
        const LIBRARY: &str = "lib/rustlib/src/rust/library";
        let from_rustup = self.sysroot.join(LIBRARY);
        if from_rustup.is_dir() {
            return Ok(from_rustup);
        }
        let tools = tool_cache()?;
        let _lock = cache::lock(&tools)?;
        let prefix = tools.join("rust-src");
        if !has_entry(&prefix.join("conda-meta"), &format!("rust-src-{}-", self.release)) {
            println!("Installing rust-src with rustup");
            let added = Command::new("rustup").args(["component", "add", "rust-src"]).succeeds();
            if added && from_rustup.is_dir() {
                return Ok(from_rustup);
            }
            conda::install(&format!("rust-src={}", self.release), &prefix).context(
                "the probes need rust-src, but `rustup component add rust-src` failed, \
                 and so did conda-forge",
            )?;
        }
        Ok(prefix.join(LIBRARY))
    }

    /// bpf-linker, linked against this toolchain's LLVM so that it reads rustc's bitcode.
    pub fn linker(&self, layout: &Layout) -> Result<PathBuf> {
        let tools = tool_cache()?;
        let _lock = cache::lock(&tools)?;
        let root = tools.join("bpf-linker");
        let linker = root.join("bin/bpf-linker");
        // One that was built for another toolchain does not find its LLVM, and fails to start.
        let version =
            Command::new(&linker).arg("--version").env("LD_LIBRARY_PATH", self.libraries()).read();
        if version.is_ok_and(|version| version.contains(LINKER_VERSION)) {
            return Ok(linker);
        }

        println!("Installing bpf-linker {LINKER_VERSION} into {}", root.display());
        let llvm = tools.join("llvm");
        cache::publish(&llvm, |partial| {
            fs::create_dir_all(partial.join("lib"))?;
            Ok(symlink(self.llvm_library()?, partial.join("lib/libLLVM.so"))?)
        })?;
        cache::publish(&root, |partial| {
            layout
                .cargo()
                .args(["install", "bpf-linker", "--locked", "--version", LINKER_VERSION])
                .args(["--no-default-features", "--features", &format!("llvm-{}", self.llvm_major)])
                .arg("--root")
                .arg(partial)
                .env_remove("CARGO_TARGET_DIR")
                .env("LLVM_PREFIX", &llvm)
                .env("LD_LIBRARY_PATH", self.libraries())
                .run()
        })
        .with_context(|| {
            format!("cannot build bpf-linker against LLVM {} of {}", self.llvm_major, self.version)
        })?;
        ensure!(linker.is_file(), "cargo installed no {}", linker.display());
        Ok(linker)
    }

    fn llvm_library(&self) -> Result<PathBuf> {
        entry(&self.libraries(), "libLLVM.so.").with_context(|| {
            format!("{} has no libLLVM.so: use a toolchain from rustup", self.libraries().display())
        })
    }
}

fn entry(directory: &Path, prefix: &str) -> Option<PathBuf> {
    let mut entries = fs::read_dir(directory).ok()?.flatten();
    Some(entries.find(|entry| entry.file_name().to_string_lossy().starts_with(prefix))?.path())
}

fn has_entry(directory: &Path, prefix: &str) -> bool {
    entry(directory, prefix).is_some()
}
