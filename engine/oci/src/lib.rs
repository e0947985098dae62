//! Finds an OCI image in a registry, a layout or a `docker save` archive, checks it against its
//! digests, and hands its layers to the filesystem.
//!
//! Every call blocks, on a thread of Tokio's. It writes only to its cache, and nothing stays there
//! of an image that could not be used.

mod blob;
mod cache;
mod documents;
mod local;
mod login;
mod registry;

use std::{cell::RefCell, io, path::Path};

use turnpoint_filesystem::{self as filesystem, Filesystem, Progress, Stack, decompressed};
use turnpoint_model::{Defaults, SnapshotId, Tenant, excerpt};

pub use crate::cache::Cache;
use crate::{
    blob::{Blob, Hashing, Sha256},
    documents::{Config, Descriptor},
    local::Local,
    registry::Registry,
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The reference or the image is malformed, hostile, or not what its digests say.
    #[error("{0}")]
    Bad(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    LoginRefused(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("cannot keep an image's layer: {0}")]
    Cache(#[from] io::Error),
    #[error(transparent)]
    Files(#[from] filesystem::Error),
}

type Result<T> = std::result::Result<T, Error>;

pub struct Images {
    pub cache: Cache,
    /// Registries that speak plain HTTP, beside those on loopback.
    pub insecure: Vec<String>,
}

pub struct Request<'a> {
    /// A reference to a registry, or the absolute path of a layout or archive, with any `:TAG`.
    pub image: &'a str,
    /// Docker's `config.json`, if not the daemon's own.
    pub logins: Option<&'a Path>,
    pub tenant: &'a Tenant,
}

pub struct Imported {
    /// The digest of its configuration, which Docker calls its id.
    pub id: String,
    pub defaults: Defaults,
}

/// An image, wherever it is.
trait Source {
    fn config(&self) -> &[u8];

    /// Lowest first. An old archive gives no digest of a layer as it is stored.
    fn digests(&self) -> Vec<Option<Sha256>>;

    /// In the same order, each checked against that digest.
    fn layers(&self, progress: &Progress) -> Result<Vec<Blob>>;

    /// Called once the image has proved good.
    fn keep(&self) {}
}

impl Images {
    pub fn import(
        &self,
        request: &Request,
        files: &dyn Filesystem,
        to: SnapshotId,
        progress: &Progress,
    ) -> Result<Imported> {
        let imported = || {
            let shelf = self.cache.shelf(request.tenant)?;
            let source: Box<dyn Source> = match request.image.starts_with('/') {
                true => Box::new(Local::open(request.image, &shelf)?),
                false => Box::new(Registry::open(request, &self.insecure, shelf)?),
            };
            let config = Config::parse(source.config(), source.digests().len())?;
            let identity = format!("{:?} {:?}", source.digests(), config.contents);
            let failure = RefCell::new(None);
            let built = files.import_layers(request.tenant, &identity, to, progress, &|stack| {
                stack_up(&*source, &config.contents, stack, progress).map_err(|error| match error {
                    Error::Files(error) => error,
                    other => {
                        filesystem::Error::BadRoot(failure.borrow_mut().insert(other).to_string())
                    }
                })
            });
            built.map_err(|error| failure.take().unwrap_or(error.into()))?;
            source.keep();
            Ok(Imported { id: Sha256::of(source.config()).to_string(), defaults: config.defaults })
        };
        let name =
            |why| format!("cannot use the image {}: {why}", excerpt(request.image.as_bytes(), 300));
        imported().map_err(|error| match error {
            Error::Bad(why) | Error::Files(filesystem::Error::BadRoot(why)) => {
                Error::Bad(name(why))
            }
            Error::NotFound(why) => Error::NotFound(name(why)),
            Error::LoginRefused(why) => Error::LoginRefused(name(why)),
            Error::Unreachable(why) => Error::Unreachable(name(why)),
            other => other,
        })
    }
}

/// `contents` has each layer's digest once it is decompressed.
fn stack_up(
    source: &dyn Source,
    contents: &[Sha256],
    stack: &Stack,
    progress: &Progress,
) -> Result<()> {
    for ((blob, expected), number) in source.layers(progress)?.iter().zip(contents).zip(1..) {
        let in_layer = |why: &dyn std::fmt::Display| Error::Bad(format!("layer {number}: {why}"));
        let mut tar = Hashing::new(decompressed(blob.reader()).map_err(|cause| in_layer(&cause))?);
        stack.apply(&mut tar).map_err(|error| match error {
            filesystem::Error::BadRoot(why) => in_layer(&why),
            other => other.into(),
        })?;
        expected.must_be(tar.digest(), &format!("the content of layer {number}"))?;
    }
    Ok(())
}

impl Descriptor {
    fn check(&self, blob: &Blob) -> Result<()> {
        self.digest.must_be(blob.digest()?, "a blob")
    }
}

/// The host that an image would be pulled from.
pub fn registry_of(image: &str) -> Option<String> {
    image.parse::<oci_client::Reference>().ok().map(|it| it.registry().into())
}
