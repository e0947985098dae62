//! Uploads and downloads. They run inside the sandbox, where no path or link can lead out of it.

use std::{
    fs::{self, File},
    io::{self, BufWriter},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, linkat};
use turnpoint_archive::{self as archive, Landing};
use turnpoint_wire::init::transfer_code;

use crate::child::Failure;

const MAX_LINKS: usize = 40;

/// The user and group of what is new.
type Owner = Option<(u32, u32)>;

pub fn upload(path: &str, mode: Option<u32>, owner: Owner) -> Result<(), Failure> {
    replace(Path::new(path), mode, owner).map_err(|cause| failure("write", path, &cause))
}

pub fn unpack(path: &str, owner: Owner) -> Result<(), Failure> {
    let landing = Landing { path: Path::new(path), top: None, owner };
    archive::unpack(io::stdin().lock(), &landing).map_err(|cause| failure("write", path, &cause))
}

pub fn pack(path: &str) -> Result<(), Failure> {
    let packed = output()
        .and_then(|to| archive::pack(Path::new(path), BufWriter::with_capacity(64 << 10, to)));
    packed.map_err(|cause| failure("read", path, &cause))
}

pub fn download(path: &str) -> Result<(), Failure> {
    let copy = || {
        regular(&fs::metadata(path)?)?;
        io::copy(&mut File::open(path)?, &mut output()?).map(drop)
    };
    copy().map_err(|cause| failure("read", path, &cause))
}

fn output() -> io::Result<File> {
    Ok(rustix::io::dup(rustix::stdio::stdout())?.into())
}

/// The new file has no name until it is whole.
fn replace(path: &Path, mode: Option<u32>, owner: Owner) -> io::Result<()> {
    let target = follow_links(path)?;
    let old = fs::metadata(&target).ok();
    old.as_ref().map(regular).transpose()?;
    let directory = target.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let nearest = directory.ancestors().find(|above| above.exists()).unwrap_or(directory);

    let mut file = File::options().write(true).custom_flags(libc::O_TMPFILE).open(nearest)?;
    io::copy(&mut io::stdin().lock(), &mut file)?;
    let (user, group) = old.as_ref().map(|old| (old.uid(), old.gid())).or(owner).unzip();
    fchown(&file, user, group)?;
    let mode = mode.or(old.map(|old| old.mode())).unwrap_or(0o644);
    file.set_permissions(fs::Permissions::from_mode(mode & 0o7777))?;

    archive::make_folders(directory, owner)?;
    let staged = directory.join(format!(".turnpoint-upload-{}", file.metadata()?.ino()));
    let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
    linkat(CWD, unnamed, CWD, &staged, AtFlags::SYMLINK_FOLLOW)?;
    fs::rename(&staged, &target).inspect_err(|_| _ = fs::remove_file(&staged))
}

/// Where a write to `path` would land, whether or not a file is there.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        match fs::read_link(&path) {
            Ok(target) => path.set_file_name(target),
            Err(_) => return Ok(path),
        }
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}

fn regular(metadata: &fs::Metadata) -> io::Result<()> {
    if metadata.is_file() { Ok(()) } else { Err(io::Error::other("it is not a regular file")) }
}

fn failure(action: &str, path: &str, cause: &io::Error) -> Failure {
    let code = match cause.kind() {
        io::ErrorKind::NotFound => transfer_code::NOT_FOUND,
        io::ErrorKind::StorageFull => transfer_code::NO_SPACE,
        _ => transfer_code::REFUSED,
    };
    Failure(code, format!("cannot {action} {path}: {cause}"))
}
