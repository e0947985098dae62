//! Writes a source's entries into the new tree.
//!
//! Each is made by its last name in a directory from `resolve`, with a call that does not follow
//! a symlink of that name. Nothing else writes to the tree meanwhile, so there is no race to lose.

use std::{
    fs::{self, File},
    io,
    path::Path,
    rc::Rc,
};

use rustix::{
    fs::{AtFlags, FileType, Mode, OFlags},
    io::Errno,
};

use super::{
    Meter, bad_entry,
    metadata::{Metadata, path_through},
    quoted, resolve,
};
use crate::{
    Error, Result,
    context::{Context, unless_missing},
};

pub struct Builder<'a> {
    root: File,
    meter: &'a Meter<'a>,
    /// Most entries are in the same directory as the one before.
    last_parent: Option<(Vec<u8>, Rc<File>)>,
    /// Applied last: new entries would change an mtime, and inherit a default ACL.
    directories: Vec<(Vec<u8>, Metadata)>,
    may_replace_directories: bool,
}

impl<'a> Builder<'a> {
    pub fn new(root: &Path, meter: &'a Meter<'a>) -> Result<Self> {
        let root = File::open(root).on("open", root)?;
        Ok(Self {
            root,
            meter,
            last_parent: None,
            directories: Vec::new(),
            may_replace_directories: false,
        })
    }

    pub fn replacing_directories(self) -> Self {
        Self { may_replace_directories: true, ..self }
    }

    pub fn root_to_alter(&mut self) -> &File {
        self.last_parent = None;
        &self.root
    }

    pub fn directory(&mut self, path: &[u8], metadata: Metadata) -> Result<()> {
        metadata.check(path)?;
        if !split(path)?.is_empty() {
            self.create(path, |parent, name| {
                match rustix::fs::mkdirat(parent, name, Mode::RWXU) {
                    Err(Errno::EXIST) if file_type(parent, name)? == FileType::Directory => Ok(()),
                    other => other,
                }
            })?;
        }
        self.directories.push((path.to_owned(), metadata));
        Ok(())
    }

    pub fn file(
        &mut self,
        path: &[u8],
        metadata: &Metadata,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        metadata.check(path)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file =
            self.create(path, |parent, name| rustix::fs::openat(parent, name, flags, Mode::RUSR))?;
        let file = File::from(file);
        fill(&file)?;
        metadata.apply(&file).map_err(|cause| failure(path, cause))
    }

    pub fn symlink(&mut self, path: &[u8], target: &[u8], metadata: &Metadata) -> Result<()> {
        metadata.check(path)?;
        let applied = self.create(path, |parent, name| {
            rustix::fs::symlinkat(target, parent, name)
                .map(|()| metadata.apply_to_symlink(parent, name))
        })?;
        applied.map_err(|cause| failure(path, cause))
    }

    pub fn fifo(&mut self, path: &[u8], metadata: &Metadata) -> Result<()> {
        metadata.check(path)?;
        let fifo = self.create(path, |parent, name| {
            rustix::fs::mknodat(parent, name, FileType::Fifo, Mode::RUSR, 0)?;
            rustix::fs::openat(parent, name, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
        })?;
        metadata.apply(&fifo.into()).map_err(|cause| failure(path, cause))
    }

    pub fn hard_link(&mut self, path: &[u8], target: &[u8]) -> Result<()> {
        let refusal =
            |why| bad_entry(path, format_args!("is a hard link to {}, {why}", quoted(target)));
        let outside = || refusal("which is outside the tree");
        let names = resolve::names(target).ok_or_else(outside)?;
        let (old_name, above) = names.split_last().ok_or_else(|| refusal("a directory"))?;
        let old_parent = match resolve::directory(&self.root, above) {
            Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => return Err(outside()),
            other => other.map_err(|cause| failure(path, cause))?,
        };
        match file_type(&old_parent, old_name) {
            Err(_) => Err(refusal("which is not among the files before it")),
            Ok(FileType::Directory) => Err(refusal("a directory")),
            // tar writes this for a file that it was given twice.
            Ok(_) if names == split(path)? => Ok(()),
            Ok(_) => self.create(path, |parent, name| {
                rustix::fs::linkat(&old_parent, *old_name, parent, name, AtFlags::empty())
            }),
        }
    }

    pub fn finish(self) -> Result<()> {
        for (path, metadata) in &self.directories {
            // A later entry may have replaced it.
            resolve::existing_directory(&self.root, &split(path)?)
                .and_then(|directory| directory.map(|it| metadata.apply(&it)).transpose())
                .map_err(|cause| failure(path, cause))?;
        }
        Ok(())
    }

    /// Calls `make` with the entry's directory and name. As in tar, a later entry replaces an
    /// earlier one of the same name.
    fn create<T>(
        &mut self,
        path: &[u8],
        make: impl Fn(&File, &[u8]) -> rustix::io::Result<T>,
    ) -> Result<T> {
        self.meter.entry()?;
        let names = split(path)?;
        let Some((name, above)) = names.split_last() else {
            return Err(bad_entry(path, "would replace the root directory"));
        };
        let parent = self.parent(above).map_err(|cause| failure(path, cause))?;
        let made = match make(&parent, name) {
            Err(Errno::EXIST) => {
                // What is replaced may be a symlink on the way to the remembered directory.
                self.last_parent = None;
                match rustix::fs::unlinkat(&parent, *name, AtFlags::empty()) {
                    Err(Errno::ISDIR) if self.may_replace_directories => {
                        remove(&parent, name).map_err(|cause| failure(path, cause))?;
                        self.directories.retain(|(other, _)| {
                            resolve::names(other).is_none_or(|other| !other.starts_with(&names))
                        });
                        make(&parent, name)
                    }
                    unlinked => unlinked.and_then(|()| make(&parent, name)),
                }
            }
            other => other,
        };
        made.map_err(|cause| failure(path, cause.into()))
    }

    fn parent(&mut self, names: &[&[u8]]) -> io::Result<Rc<File>> {
        let path = names.join(&b'/');
        if let Some((_, directory)) = self.last_parent.as_ref().filter(|(last, _)| *last == path) {
            return Ok(directory.clone());
        }
        let directory = Rc::new(resolve::directory(&self.root, names)?);
        self.last_parent = Some((path, directory.clone()));
        Ok(directory)
    }
}

/// Blames the source for what its entry caused, and the system for the rest.
pub fn failure(path: &[u8], cause: io::Error) -> Error {
    match Errno::from_io_error(&cause) {
        Some(Errno::XDEV) => bad_entry(path, "escapes the tree through a symlink"),
        Some(Errno::ISDIR) => bad_entry(path, "would replace a directory"),
        Some(Errno::NOTDIR | Errno::EXIST | Errno::LOOP) => {
            bad_entry(path, "is under something that is not a directory")
        }
        Some(
            Errno::NAMETOOLONG
            | Errno::INVAL
            | Errno::NOENT
            | Errno::MLINK
            | Errno::FBIG
            | Errno::RANGE,
        ) => bad_entry(path, format_args!("is not valid: {cause}")),
        _ => Error::Io { action: format!("import {}", quoted(path)), cause },
    }
}

/// Removes an entry and all below it, if it is there. No symlink is followed.
pub fn remove(parent: &File, name: &[u8]) -> io::Result<()> {
    match fs::remove_file(path_through(parent, name)) {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
            fs::remove_dir_all(path_through(parent, name))
        }
        other => unless_missing(other),
    }
}

pub fn split(path: &[u8]) -> Result<Vec<&[u8]>> {
    resolve::names(path).ok_or_else(|| bad_entry(path, "escapes the tree with \"..\""))
}

fn file_type(parent: &File, name: &[u8]) -> rustix::io::Result<FileType> {
    Ok(FileType::from_raw_mode(
        rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode,
    ))
}
