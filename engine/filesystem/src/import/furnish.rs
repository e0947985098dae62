//! Adds to an imported tree what one sandbox is to start with. Paths are followed as they would be
//! inside it.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::Path,
};

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Timespec};
use turnpoint_model::Owner;

use super::{
    CONTAINS_STATE, Meter,
    builder::{Builder, failure, remove},
    directory,
    metadata::{Metadata, path_through},
    prepare::make_file,
    quoted,
    resolve::{directory_in_root, make_directory},
    walk::Walk,
};
use crate::{
    Error, Result,
    context::{Context, shown},
};

const MAX_READ_BYTES: u64 = 16 << 20;
/// Something else is mounted on these.
const COVERED: [&str; 3] = ["/dev", "/proc", "/sys"];

pub struct Furnisher<'a> {
    root: File,
    state_dir: &'a Path,
    meter: &'a Meter<'a>,
}

impl<'a> Furnisher<'a> {
    pub(crate) fn new(root: &Path, state_dir: &'a Path, meter: &'a Meter<'a>) -> Result<Self> {
        Ok(Self { root: File::open(root).on("open", root)?, state_dir, meter })
    }

    /// Empty unless there is such a regular file.
    pub fn read(&self, path: &str) -> String {
        let (flags, mut bytes) = (OFlags::NONBLOCK | OFlags::CLOEXEC, Vec::new());
        let file =
            rustix::fs::openat2(&self.root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
        let _ = file.map(|file| File::from(file).take(MAX_READ_BYTES).read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into()
    }

    /// It replaces whatever has that name, a symlink included.
    pub fn write_in_etc(&self, name: &str, content: &str) -> Result<()> {
        let written = directory_in_root(&self.root, b"etc").and_then(|etc| {
            remove(&etc, name.as_bytes()).and_then(|()| make_file(&etc, name, content))
        });
        written.doing(|| format!("write /etc/{name}"))
    }

    /// Gives the directories that are missing to `owner`. Returns the path with no symlink in it.
    pub fn make_directory(&self, path: &str, owner: Owner) -> Result<String> {
        self.directory(path, owner).map(|(_, real)| real)
    }

    /// Makes `path` a copy of the host's file or folder, merged with a folder that is there. All of
    /// the copy is `owner`'s, and has no attributes. Returns `path` with no symlink above it.
    pub fn copy(&self, host: &Path, path: &str, owner: Owner) -> Result<String> {
        let copied = || {
            let real = host.canonicalize().map_err(|cause| Error::BadRoot(cause.to_string()))?;
            if self.state_dir.starts_with(&real) || real.starts_with(self.state_dir) {
                return Err(Error::BadRoot(CONTAINS_STATE.into()));
            }
            let found = fs::metadata(&real).on("inspect", &real)?;
            if !found.is_dir() && !found.is_file() {
                return Err(Error::BadRoot("it is neither a folder nor a regular file".into()));
            }
            let source = File::open(&real).on("open", &real)?;
            if found.is_dir() {
                return self.copy_folder(&source, path, owner);
            }
            let is_folder =
                path.ends_with('/') || directory_in_root(&self.root, path.as_bytes()).is_ok();
            let own_name = host.file_name().unwrap_or_default().to_string_lossy();
            let (above, name) =
                path.rsplit_once('/').filter(|_| !is_folder).unwrap_or((path, &own_name));
            self.copy_file(&source, above, name, owner)
        };
        copied().map_err(|error| match error {
            Error::BadRoot(why) => Error::BadRoot(format!("cannot copy {}: {why}", shown(host))),
            other => other,
        })
    }

    fn copy_folder(&self, source: &File, path: &str, owner: Owner) -> Result<String> {
        let (folder, real) = self.directory(path, owner)?;
        let (top, state) = (path_through(&folder, b"."), self.state_dir);
        // A folder that is in use, such as `/tmp` or `/etc`, keeps its owner and mode, and a symlink
        // to one, such as `/bin`, stays.
        let is_in_use = |below: &[u8]| {
            let look = || {
                let found =
                    directory_in_root(&self.root, &[real.as_bytes(), b"/", below].concat())?;
                let is_shared = found.metadata()?.permissions().mode() & libc::S_ISVTX != 0;
                let has_entries = fs::read_dir(path_through(&found, b"."))?.next().is_some();
                io::Result::Ok(is_shared || has_entries || !below.is_empty())
            };
            look().unwrap_or(false)
        };
        let state = fs::metadata(state).on("inspect", state)?;
        let mut builder = Builder::new(&top, self.meter)?;
        let forbidden = [(state.dev(), state.ino())];
        directory::copy(
            Walk::new(source, &forbidden),
            &mut builder,
            self.meter,
            |entry, metadata| {
                (entry.file_type() != FileType::Directory || !is_in_use(entry.path))
                    .then(|| owned(metadata.mode, metadata.mtime, owner))
            },
        )?;
        builder.finish().map(|()| real)
    }

    fn copy_file(
        &self,
        mut source: &File,
        above: &str,
        name: &str,
        owner: Owner,
    ) -> Result<String> {
        let (folder, real) = self.directory(above, owner)?;
        let failed = |cause| failure(name.as_bytes(), cause);
        let found = source.metadata().map_err(failed)?;
        let mtime = Timespec { tv_sec: found.mtime(), tv_nsec: found.mtime_nsec() };
        let mut builder = Builder::new(&path_through(&folder, b"."), self.meter)?;
        builder.file(name.as_bytes(), &owned(found.mode(), mtime, owner), |mut to| {
            while let count @ 1.. =
                io::copy(&mut source.by_ref().take(super::meter::CHUNK_BYTES), &mut to)
                    .map_err(failed)?
            {
                self.meter.wrote(count)?;
            }
            Ok(())
        })?;
        Ok(format!("{}/{name}", real.trim_end_matches('/')))
    }

    fn directory(&self, path: &str, owner: Owner) -> Result<(File, String)> {
        let find = || {
            let (mut so_far, mut current) = (String::new(), self.root.try_clone()?);
            for name in path.split('/').filter(|name| !name.is_empty()) {
                so_far = format!("{so_far}/{name}");
                let open = || directory_in_root(&self.root, so_far.as_bytes());
                current = match open() {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {
                        make_directory(&current, name.as_bytes(), 0o755)?;
                        open().and_then(|made| {
                            fchown(&made, Some(owner.user), Some(owner.group)).map(|()| made)
                        })?
                    }
                    other => other?,
                };
            }
            let on_host = |it| fs::canonicalize(path_through(it, b"."));
            let real = on_host(&current)?
                .strip_prefix(on_host(&self.root)?)
                .map_err(io::Error::other)?
                .to_owned();
            io::Result::Ok((current, Path::new("/").join(real)))
        };
        let unfit = |why: &dyn std::fmt::Display| {
            Error::BadRoot(format!(
                "{} cannot be a folder in the sandbox: {why}",
                quoted(path.as_bytes())
            ))
        };
        let (directory, real) = find().map_err(|cause| unfit(&cause))?;
        if let Some(covered) = COVERED.iter().find(|covered| real.starts_with(covered)) {
            return Err(unfit(&format_args!("{covered} is the sandbox's own")));
        }
        let real = real
            .into_os_string()
            .into_string()
            .map_err(|_| unfit(&"its real path is not UTF-8"))?;
        Ok((directory, real))
    }
}

fn owned(mode: u32, mtime: Timespec, owner: Owner) -> Metadata {
    Metadata { mode, uid: owner.user.into(), gid: owner.group.into(), mtime, xattrs: Vec::new() }
}
