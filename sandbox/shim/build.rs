//! Builds init as a static program, to be embedded, so that `cargo install` yields everything.

use std::{env, path::PathBuf, process::Command};

fn main() {
    for input in ["../init", "../wire", "../../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let variable = |name| env::var(name).expect("cargo sets it for build scripts");
    let out = PathBuf::from(variable("OUT_DIR"));
    // Beside the profile's other output, so that checks, tests and builds share one copy.
    let target_dir = out.ancestors().nth(3).unwrap_or(&out).join("sandbox-init");
    let target = variable("TARGET");
    let status = Command::new(variable("CARGO"))
        .args(["build", "--quiet", "--package", "turnpoint-init", "--profile", "init"])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be run");
    assert!(status.success(), "init did not build; it needs a static libc (Debian: libc6-dev)");
    std::fs::copy(target_dir.join(target).join("init/turnpoint-init"), out.join("init"))
        .expect("the built init can be copied");
}
