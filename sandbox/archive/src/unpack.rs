//! The archive is untrusted. Below the folder that it lands in, no symlink is ever followed.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, Read},
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    path::{Component, Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use rustix::{
    fs::{
        AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid, chownat, linkat, openat, renameat, statat,
        unlinkat,
    },
    io::Errno,
};
use tar::{Entry, EntryType};

use crate::about;

/// The `tar` crate would hold a name of any length in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 4096;

pub struct Landing<'a> {
    /// If this is a folder, or ends with a slash, the archive's top goes in it. If not, it becomes it.
    pub path: &'a Path,
    /// The name that the top must have, if that is known.
    pub top: Option<&'a OsStr>,
    /// The user and group of all that is made.
    pub owner: Option<(u32, u32)>,
}

struct Unpacker<'a> {
    folder: File,
    /// What the top is called in `folder`, if that is not its own name.
    renamed: Option<&'a OsStr>,
    top: Option<OsString>,
    owner: Option<(u32, u32)>,
    /// Applied last, since a folder's mode may forbid making entries in it.
    modes: Vec<(PathBuf, Mode)>,
}

/// Each file appears whole or not at all, and a folder is merged with one that is there.
pub fn unpack(archive: impl Read, landing: &Landing) -> io::Result<()> {
    let Landing { path, top, owner } = *landing;
    let is_folder = path.is_dir() || path.as_os_str().as_bytes().ends_with(b"/");
    let renamed = path.file_name().filter(|_| !is_folder);
    let folder = Path::new(".").join(renamed.and(path.parent()).unwrap_or(path));
    make_folders(&folder, owner)?;
    let (folder, top) = (File::open(folder)?, top.map(Into::into));
    let mut unpacker = Unpacker { folder, renamed, top, owner, modes: Vec::new() };

    let allowance = std::cell::Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(Rationed(archive, &allowance));
    for entry in archive.entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        if name.as_os_str().len() > MAX_PATH_BYTES {
            return Err(io::Error::other(format!("a path is over {MAX_PATH_BYTES} bytes long")));
        }
        allowance.set(entry.size().saturating_add(MAX_HEADER_BYTES));
        unpacker.add(&name, &mut entry).map_err(about(&name))?;
        allowance.update(|left| left.min(MAX_HEADER_BYTES));
    }
    for (path, mode) in unpacker.modes.iter().rev() {
        rustix::fs::fchmod(unpacker.open(path).map_err(about(path))?, *mode)?;
    }
    // Whoever sends it learns that it arrived only if all of it is read.
    io::copy(&mut archive.into_inner().0, &mut io::sink()).map(drop)
}

impl Unpacker<'_> {
    fn add(&mut self, name: &Path, entry: &mut Entry<impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let (path, mode) = (self.place(name)?, Mode::from_raw_mode(entry.header().mode()? & 0o777));
        let (Some(above), Some(name)) = (path.parent(), path.file_name()) else {
            return if kind.is_dir() { Ok(()) } else { Err(io::ErrorKind::IsADirectory.into()) };
        };
        let is_named_by_user = self.renamed.is_some() && above.as_os_str().is_empty();
        let (parent, target) =
            (self.open(above)?, entry.link_name()?.unwrap_or_default().into_owned());
        match statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)
            .map(|it| FileType::from_raw_mode(it.st_mode))
        {
            Err(_) | Ok(FileType::RegularFile | FileType::Directory) => {}
            Ok(FileType::Symlink) if !is_named_by_user => {}
            Ok(_) => {
                return Err(io::Error::other("it would replace a symlink, device, FIFO or socket"));
            }
        }
        // It gets its own name once it is whole.
        let draft = format!(".turnpoint-copy-{}", std::process::id());
        match kind {
            EntryType::Directory => {
                let is_new = self.make_folder(&parent, name)?;
                self.open(&path)?;
                self.modes.extend(is_new.then_some((path, mode)));
                return Ok(());
            }
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                self.write(&parent, &draft, mode, entry)?
            }
            EntryType::Symlink => rustix::fs::symlinkat(&target, &parent, &draft)?,
            EntryType::Link => {
                let target = self.place(&target)?;
                let (above, name) = target.parent().zip(target.file_name()).ok_or(Errno::ISDIR)?;
                linkat(self.open(above)?, name, &parent, &draft, AtFlags::empty())?;
            }
            _ => return Ok(()),
        }
        let placed = self
            .give_away(&parent, draft.as_ref())
            .and_then(|()| Ok(renameat(&parent, &draft, &parent, name)?));
        let _ = unlinkat(&parent, &draft, AtFlags::empty());
        placed
    }

    fn write(
        &self,
        parent: &File,
        name: &str,
        mode: Mode,
        entry: &mut Entry<impl Read>,
    ) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        // Where the filesystem allows, even a kill leaves no draft behind.
        let (mut file, is_named) =
            match openat(parent, ".", flags | OFlags::TMPFILE, Mode::RUSR | Mode::WUSR) {
                Ok(file) => (File::from(file), false),
                Err(_) => (
                    openat(parent, name, flags | OFlags::CREATE | OFlags::EXCL, mode)?.into(),
                    true,
                ),
            };
        let mut fill = || {
            if io::copy(entry, &mut file)? != entry.size() {
                return Err(io::Error::other("the archive ends in the middle of it"));
            }
            rustix::fs::fchmod(&file, mode)?;
            let mtime = entry.header().mtime().ok();
            let mtime =
                mtime.and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
            mtime.map_or(Ok(()), |mtime| file.set_modified(mtime))
        };
        match fill() {
            Ok(()) if is_named => Ok(()),
            Ok(()) => {
                let unnamed = format!("/proc/self/fd/{}", file.as_raw_fd());
                Ok(linkat(CWD, unnamed, parent, name, AtFlags::SYMLINK_FOLLOW)?)
            }
            failed => failed.inspect_err(|_| _ = unlinkat(parent, name, AtFlags::empty())),
        }
    }

    /// Where an entry goes, from `folder`.
    fn place(&mut self, name: &Path) -> io::Result<PathBuf> {
        let mut parts = name.components();
        let outside = || io::Error::other("it is outside what was asked for");
        let first =
            parts.next().filter(|it| matches!(it, Component::Normal(_) | Component::CurDir));
        let mut first = first.ok_or_else(outside)?.as_os_str();
        let top = self.top.get_or_insert_with(|| first.into());
        if top == "." {
            (first, parts) = (".".as_ref(), name.strip_prefix(".").unwrap_or(name).components());
        }
        if first != top || !parts.clone().all(|part| matches!(part, Component::Normal(_))) {
            return Err(outside());
        }
        let first = self.renamed.or(Some(first).filter(|first| *first != "."));
        Ok(first.into_iter().chain(parts.map(Component::as_os_str)).collect())
    }

    /// Makes the folders that are missing on the way.
    fn open(&self, path: &Path) -> io::Result<File> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        path.iter().try_fold(self.folder.try_clone()?, |parent, name| {
            let open = || openat(&parent, name, flags, Mode::empty());
            match open() {
                Err(Errno::NOENT) => Ok(self.make_folder(&parent, name).map(|_| open())??.into()),
                Err(Errno::NOTDIR | Errno::LOOP) => {
                    Err(io::Error::other(format!("{name:?} is there already, and is not a folder")))
                }
                other => Ok(other?.into()),
            }
        })
    }

    /// Returns whether it was missing.
    fn make_folder(&self, parent: &File, name: &OsStr) -> io::Result<bool> {
        match rustix::fs::mkdirat(parent, name, Mode::from_raw_mode(0o755)) {
            Err(Errno::EXIST) => Ok(false),
            made => {
                made.map_err(Into::into).and_then(|()| self.give_away(parent, name)).map(|()| true)
            }
        }
    }

    fn give_away(&self, parent: &File, name: &OsStr) -> io::Result<()> {
        let Some((user, group)) = self.owner else { return Ok(()) };
        let (user, group) = (Some(Uid::from_raw(user)), Some(Gid::from_raw(group)));
        Ok(chownat(parent, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?)
    }
}

/// Makes a folder and those above it, and gives the new ones to `owner`.
pub fn make_folders(path: &Path, owner: Option<(u32, u32)>) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().take_while(|above| !above.exists()));
    fs::create_dir_all(path)?;
    let (user, group) = owner.unzip();
    missing.into_iter().try_for_each(|made| std::os::unix::fs::lchown(made, user, group))
}

struct Rationed<'a, R>(R, &'a std::cell::Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(count as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("an entry's header is over 1 MiB"))?);
        Ok(count)
    }
}
