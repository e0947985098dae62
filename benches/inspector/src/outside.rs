//! A place to work in no sandbox, but with a sandbox's programs and kind of filesystem.
//!
//! Its `/tmp` is a btrfs image of its own. So the same hooks fire as in a sandbox, whatever the
//! host's filesystem is, and its many files go at once when it is dropped.

use std::{
    fs::{self, File},
    mem::MaybeUninit,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};

use crate::process::Run;

/// It is sparse, so only what is written takes room.
const IMAGE_BYTES: u64 = 64 << 30;

pub struct Outside {
    pub tmp: PathBuf,
    rootfs: PathBuf,
}

impl Outside {
    pub fn create(scratch: &Path, rootfs: &Path) -> Result<Self> {
        let (image, tmp) = (scratch.join("outside.img"), scratch.join("outside"));
        File::create(&image)?.set_len(IMAGE_BYTES)?;
        fs::create_dir(&tmp)?;
        tool("mkfs.btrfs").arg(&image).run()?;
        // A Ctrl-C must not leave it mounted with no owner. The loop device goes with the mount.
        tool("mount").args(["-o", "loop,noatime"]).arg(&image).arg(&tmp).run_uninterrupted()?;
        Ok(Self { tmp, rootfs: rootfs.to_owned() })
    }

    /// Runs a script, and returns its CPU time in milliseconds.
    pub fn sh(&self, script: &str) -> Result<f64> {
        // This mount is in a namespace that ends with the script, so there is nothing to undo.
        let enter = r#"mount --bind "$1" "$2/tmp"; exec chroot "$2" sh -ec "$3""#;
        let mut unshare = tool("unshare");
        unshare.args(["--mount", "sh", "-ec", enter, "sh"]).arg(&self.tmp).arg(&self.rootfs);
        let before_ms = children_cpu_ms()?;
        unshare.arg(script).run()?;
        Ok(children_cpu_ms()? - before_ms)
    }
}

impl Drop for Outside {
    fn drop(&mut self) {
        // Lazily, as an interrupted compiler may still be on its way out.
        if let Err(error) = tool("umount").arg("--lazy").arg(&self.tmp).run_uninterrupted() {
            eprintln!("{error:#}");
        }
    }
}

/// Without the caller's variables, such as `TMPDIR`, which a sandbox does not get either.
fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command
}

/// Of those that have ended, so not the daemon's.
fn children_cpu_ms() -> Result<f64> {
    let mut usage = MaybeUninit::uninit();
    // SAFETY: the pointer is to room for one `rusage`.
    let result = unsafe { libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr()) };
    ensure!(result == 0, std::io::Error::last_os_error());
    // SAFETY: the call succeeded, so it filled it in.
    let usage = unsafe { usage.assume_init() };
    let ms = |time: libc::timeval| time.tv_sec as f64 * 1e3 + time.tv_usec as f64 / 1e3;
    Ok(ms(usage.ru_utime) + ms(usage.ru_stime))
}
