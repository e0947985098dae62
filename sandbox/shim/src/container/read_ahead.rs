//! A clone starts with nothing in the page cache. So what a restore and a first command are likely to
//! read is asked for early, and all at once. This is advice, and its failures do not matter.

use std::{
    env::consts::ARCH,
    fs::File,
    io,
    num::NonZeroU64,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use rustix::fs::{Advice, Mode, OFlags, ResolveFlags, fadvise, openat2};

use super::stage;
use crate::child::Child;

const MAX_FILES: usize = 256;
const MAX_BYTES: u64 = 32 << 20;
const PROGRAM_BYTES: u64 = 8 << 20;
/// CRIU reads each library's build id, and a fault there would read megabytes around it.
const HEAD_BYTES: u64 = 16 << 10;
/// The kernel cuts a longer request short.
const STEP_BYTES: u64 = 2 << 20;

/// `held` are the paths, in the sandbox, that an image has open or mapped. Drop the child before the
/// sandbox has processes, whose watches and leases would notice it.
pub fn start(held: &[PathBuf], has_time: bool) -> Option<Child> {
    Child::fork(|| _ = read(held, has_time)).ok()
}

fn read(held: &[PathBuf], has_time: bool) -> io::Result<()> {
    let (root, mut budget) = (File::open(stage::ROOT)?, MAX_BYTES);
    let mut advise = |path: &Path, is_whole: bool| {
        let (file, size, mode) = open(&root, path)?;
        let is_library = path.to_string_lossy().contains(".so");
        let is_whole = is_whole || if is_library { has_time } else { mode & 0o111 != 0 };
        let bytes = size.min(if is_whole { PROGRAM_BYTES } else { HEAD_BYTES }).min(budget);
        budget -= bytes;
        for start in (0..bytes).step_by(STEP_BYTES as usize) {
            let length = NonZeroU64::new(STEP_BYTES.min(bytes - start));
            fadvise(&file, start, length, Advice::WillNeed)?;
        }
        io::Result::Ok(())
    };
    shells().for_each(|path| _ = advise(&path, true));
    held.iter().take(MAX_FILES).for_each(|path| _ = advise(path, false));
    Ok(())
}

/// With what they load, where the common distributions have that.
fn shells() -> impl Iterator<Item = PathBuf> {
    let libraries = ["libc.so.6", "libtinfo.so.6", "ld-linux-x86-64.so.2"];
    let folders = [format!("/lib/{ARCH}-linux-gnu"), "/lib64".into()];
    let libraries =
        folders.into_iter().flat_map(move |at| libraries.map(|it| Path::new(&at).join(it)));
    ["/bin/sh", "/bin/bash", "/etc/ld.so.cache"].map(PathBuf::from).into_iter().chain(libraries)
}

/// Only a regular file, since the sandbox chooses what is at the path.
fn open(root: &File, path: &Path) -> io::Result<(File, u64, u32)> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV;
    let found = openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)?;
    let found = File::from(found);
    match found.metadata()? {
        it if it.is_file() => {
            Ok((File::open(format!("/proc/self/fd/{}", found.as_raw_fd()))?, it.len(), it.mode()))
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}
