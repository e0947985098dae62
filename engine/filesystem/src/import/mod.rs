//! Copies a user's root tree, a directory or a tar archive, into an empty directory.
//!
//! Nothing here knows which filesystem that directory is on. The source is untrusted: all writes
//! go through `builder`, which cannot be led out of the destination.

mod archive;
mod builder;
mod directory;
mod fingerprint;
mod furnish;
mod layer;
mod metadata;
mod meter;
mod prepare;
mod resolve;
mod walk;

use std::{
    fmt::Display,
    fs::{self, File},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use turnpoint_model::{Digest, Tenant, excerpt};

pub use self::{
    archive::compression::decompressed, furnish::Furnisher, layer::Stack, meter::Meter,
};
use self::{builder::Builder, fingerprint::Fingerprint, walk::Walk};
use crate::{
    Error, Result,
    context::{Context, shown},
};

const CONTAINS_STATE: &str = "it contains the state directory; keep the two apart";

/// Fills an empty directory with a root tree.
pub type Fill<'a> = &'a dyn Fn(&Path, &Meter) -> Result<()>;

/// `cached` makes the tree with that digest, unless it has it already. A source that contains any of
/// `state_dirs`, which must be canonical, is refused.
pub fn from_path(
    tenant: &Tenant,
    path: &Path,
    state_dirs: &[&Path],
    cached: impl FnOnce(Digest, Fill) -> Result<()>,
) -> Result<Digest> {
    let source = Source::open(path, state_dirs)?;
    let fingerprint = source.fingerprint(tenant)?;
    cached(fingerprint.digest, &|root, meter| {
        fingerprint.settle();
        source.copy_to(root, meter)
    })?;
    Ok(fingerprint.digest)
}

/// Copies a tree that has been imported before into an empty directory.
pub fn again(tree: &Path, to: &Path, meter: &Meter) -> Result<()> {
    Source::open(tree, &[])?.copy_to(to, meter)
}

pub fn from_layers(
    tenant: &Tenant,
    identity: &str,
    fill: &dyn Fn(&Stack) -> Result<()>,
    cached: impl FnOnce(Digest, Fill) -> Result<()>,
) -> Result<()> {
    cached(fingerprint::of_layers(identity, tenant), &|root, meter| {
        let stack = Stack { root, meter };
        fill(&stack).and_then(|()| stack.finish())
    })
}

struct Source {
    path: PathBuf,
    file: File,
    is_directory: bool,
    /// The device and inode numbers of the directories that it must not contain.
    forbidden: Vec<(u64, u64)>,
}

impl Source {
    fn open(path: &Path, state_dirs: &[&Path]) -> Result<Self> {
        let unreadable = |cause| format!("{cause}; give the path of a directory or a tar archive");
        let real = path.canonicalize().map_err(|cause| refusal(path, unreadable(cause)))?;
        let metadata = fs::metadata(&real).map_err(|cause| refusal(path, unreadable(cause)))?;
        if !metadata.is_dir() && !metadata.is_file() {
            return Err(refusal(
                path,
                "it is neither a directory nor a tar archive in a regular file",
            ));
        }
        let mut forbidden = Vec::new();
        for directory in state_dirs {
            if directory.starts_with(&real) {
                return Err(refusal(path, CONTAINS_STATE));
            }
            let metadata = fs::metadata(directory).on("inspect", directory)?;
            forbidden.push((metadata.dev(), metadata.ino()));
        }
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&real);
        let file = file.map_err(|cause| refusal(path, unreadable(cause)))?;
        Ok(Self { path: path.to_owned(), file, is_directory: metadata.is_dir(), forbidden })
    }

    fn fingerprint(&self, tenant: &Tenant) -> Result<Fingerprint> {
        self.named(fingerprint::of(self.walk(), tenant))
    }

    /// Fills `root`, and makes it ready to be a sandbox's root.
    fn copy_to(&self, root: &Path, meter: &Meter) -> Result<()> {
        let copy = || {
            let mut builder = Builder::new(root, meter)?;
            if self.is_directory {
                directory::copy(self.walk(), &mut builder, meter, |_, metadata| Some(metadata))?;
            } else {
                archive::unpack(&self.file, &mut builder, meter)?;
            }
            builder.finish()?;
            Stack { root, meter }.finish()
        };
        self.named(copy())
    }

    fn walk(&self) -> Walk<'_> {
        Walk::new(&self.file, &self.forbidden)
    }

    /// Inside this module a `BadRoot` holds only the reason; this adds what it is about.
    fn named<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| match error {
            Error::BadRoot(why) => refusal(&self.path, why),
            other => other,
        })
    }
}

fn refusal(source: &Path, why: impl Display) -> Error {
    Error::BadRoot(format!("cannot use {} as a root tree: {why}", shown(source)))
}

/// `why` completes "its entry NAME …".
fn bad_entry(name: &[u8], why: impl Display) -> Error {
    Error::BadRoot(format!("its entry {} {why}", quoted(name)))
}

fn unreadable_entry(name: &[u8], cause: impl Display) -> Error {
    bad_entry(name, format_args!("cannot be read: {cause}"))
}

fn quoted(name: &[u8]) -> String {
    format!("\"{}\"", if name.is_empty() { "/".to_owned() } else { excerpt(name, 300) })
}
