//! Finds directories in the tree being built, and never one outside it.

use std::{fs::File, io};

use rustix::{
    fs::{AtFlags, Mode, OFlags, ResolveFlags},
    io::Errno,
};

/// Well under `PATH_MAX`, with room for one more name.
const MAX_STEP_BYTES: usize = 3000;

/// The names in a path, which is taken from the root whether or not it is absolute. `None` if one
/// of them is `..`.
pub fn names(path: &[u8]) -> Option<Vec<&[u8]>> {
    let names = path.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    names.map(|name| (name != b"..").then_some(name)).collect()
}

/// Opens a directory, and makes any that are missing on the way. It follows symlinks that stay in
/// the tree, and fails with `EXDEV` at one that is absolute or climbs out.
pub fn directory(root: &File, names: &[&[u8]]) -> io::Result<File> {
    let whole = [b".".as_slice(), &names.join(&b'/')].join(&b'/');
    match open(root, &whole, ResolveFlags::BENEATH) {
        Err(Errno::NOENT | Errno::NAMETOOLONG) => {}
        other => return Ok(other?),
    }
    let mut anchor = root.try_clone()?;
    let mut current = root.try_clone()?;
    let mut step = b".".to_vec();
    for name in names {
        if step.len() > MAX_STEP_BYTES {
            anchor = current.try_clone()?;
            step.truncate(1);
        }
        step.push(b'/');
        step.extend(*name);
        current = match open(&anchor, &step, ResolveFlags::BENEATH) {
            Err(Errno::NOENT) => {
                make_directory(&current, name, 0o755)?;
                open(&anchor, &step, ResolveFlags::BENEATH)?
            }
            other => other?,
        };
    }
    Ok(current)
}

/// As [`directory`], but it makes nothing.
pub fn existing_directory(root: &File, names: &[&[u8]]) -> io::Result<Option<File>> {
    match open(root, &[b".".as_slice(), &names.join(&b'/')].join(&b'/'), ResolveFlags::BENEATH) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        Err(Errno::NAMETOOLONG) => directory(root, names).map(Some),
        other => Ok(Some(other?)),
    }
}

/// Opens a directory as a process whose root is `root` would.
pub fn directory_in_root(root: &File, path: &[u8]) -> io::Result<File> {
    Ok(open(root, path, ResolveFlags::IN_ROOT)?)
}

/// With exactly `mode`, whatever the umask.
pub fn make_directory(parent: &File, name: &[u8], mode: u32) -> io::Result<()> {
    rustix::fs::mkdirat(parent, name, Mode::RWXU)?;
    Ok(rustix::fs::chmodat(parent, name, Mode::from_raw_mode(mode), AtFlags::empty())?)
}

fn open(from: &File, path: &[u8], scope: ResolveFlags) -> rustix::io::Result<File> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let resolve = scope | ResolveFlags::NO_XDEV | ResolveFlags::NO_MAGICLINKS;
    loop {
        match rustix::fs::openat2(from, path, flags, Mode::empty(), resolve) {
            // A rename anywhere on the host makes the kernel distrust a `..` that it just followed.
            Err(Errno::AGAIN) => {}
            other => return other.map(File::from),
        }
    }
}
