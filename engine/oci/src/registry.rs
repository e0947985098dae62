//! An image in a registry.

use std::{
    collections::BTreeMap,
    io::Write,
    net::IpAddr,
    sync::{Mutex, PoisonError, atomic::Ordering},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt, stream};
use oci_client::{
    Client, Reference,
    client::{ClientConfig, ClientProtocol},
    errors::{OciDistributionError as Failure, OciErrorCode as Code},
    manifest::{
        IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
        OCI_IMAGE_MEDIA_TYPE,
    },
};
use tokio::runtime::Handle;
use turnpoint_filesystem::Progress;
use turnpoint_model::excerpt;

use crate::{
    Error, Request, Result, Source,
    blob::{Blob, Sha256},
    cache::Shelf,
    documents::{self, Descriptor, Listing},
    login::{self, Login},
};

const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];
const DOWNLOADS_AT_ONCE: usize = 3;
const ATTEMPTS: u32 = 3;
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Registry {
    client: Client,
    reference: Reference,
    login: Login,
    shelf: Shelf,
    config: Vec<u8>,
    layers: Vec<Descriptor>,
    downloaded: Mutex<Vec<(Sha256, Blob)>>,
}

impl Registry {
    /// The registry is always asked, so a cached image is no way around a login.
    pub fn open(request: &Request, insecure: &[String], shelf: Shelf) -> Result<Self> {
        let reference: Reference = request.image.parse().map_err(|cause| {
            Error::Bad(format!(
                "{cause}; use [REGISTRY/]NAME[:TAG][@DIGEST], or the path of a layout or archive"
            ))
        })?;
        let host = reference.registry();
        let may_be_plain = is_loopback(host) || insecure.iter().any(|listed| listed == host);
        let mut this = Self {
            client: client(ClientProtocol::Https)?,
            login: login::find(host, request.logins)?,
            reference: reference.clone(),
            shelf,
            config: Vec::new(),
            layers: Vec::new(),
            downloaded: Mutex::default(),
        };
        let top = match this.manifest(&reference) {
            // One that has shown a certificate does not speak plain HTTP.
            Err(Error::Unreachable(why)) if may_be_plain && !why.contains("certificate") => {
                this.client = client(ClientProtocol::Http)?;
                this.manifest(&reference)?
            }
            other => other?,
        };
        let manifest = documents::parse::<Listing>(&top, "manifest")?.resolve(|entry| {
            this.manifest(&reference.clone_with_digest(entry.digest.to_string()))
        })?;
        let mut config = manifest.config;
        config.size = config.size.min(documents::MAX_DOCUMENT_BYTES);
        this.config =
            Handle::current().block_on(this.download(&config, &Progress::default()))?.document()?;
        Ok(Self { layers: manifest.layers, ..this })
    }

    fn manifest(&self, reference: &Reference) -> Result<Vec<u8>> {
        let pulled = self.client.pull_manifest_raw(reference, &self.login.auth, &MANIFEST_TYPES);
        Handle::current()
            .block_on(pulled)
            .map(|(bytes, _)| bytes.into())
            .map_err(|cause| self.explain(cause))
    }

    async fn download(&self, wanted: &Descriptor, progress: &Progress) -> Result<Blob> {
        for attempt in 1..ATTEMPTS {
            match self.download_once(wanted, progress).await {
                Err(Error::Unreachable(why)) => tracing::warn!(why, "a layer is fetched again"),
                other => return other,
            }
            tokio::time::sleep(attempt * Duration::from_millis(500)).await;
        }
        self.download_once(wanted, progress).await
    }

    async fn download_once(&self, wanted: &Descriptor, progress: &Progress) -> Result<Blob> {
        // By its digest alone: a descriptor's own URLs could send the daemon anywhere.
        let digest = wanted.digest.to_string();
        let pieces = self.client.pull_blob_stream(&self.reference, digest.as_str()).await;
        let mut pieces = pieces.map_err(|cause| self.explain(cause))?;
        let (mut file, mut length, mut ending) = (self.shelf.draft()?, 0, Ok(()));
        while let Some(piece) = pieces.try_next().await.unwrap_or_else(|cause| {
            ending = Err(cause);
            None
        }) {
            length += piece.len() as u64;
            if length > wanted.size {
                return Err(Error::Bad(format!(
                    "the blob {digest} is larger than its manifest says"
                )));
            }
            file.write_all(&piece)?;
            progress.fetched_bytes.fetch_add(piece.len() as u64, Ordering::Relaxed);
        }
        match ending {
            // The client has checked the digest as the bytes came.
            Ok(()) => Ok(Blob::whole(file)?),
            Err(cause)
                if cause.get_ref().is_some_and(|it| it.is::<oci_client::errors::DigestError>()) =>
            {
                wanted.check(&Blob::whole(file)?).and(Err(Error::Bad(describe(&cause))))
            }
            Err(cause) => {
                Err(Error::Unreachable(format!("the download broke off: {}", describe(&cause))))
            }
        }
    }

    fn explain(&self, failure: Failure) -> Error {
        let (host, words) = (self.reference.registry(), describe(&failure));
        let has = |codes: &[Code]| {
            matches!(&failure, Failure::RegistryError { envelope, .. }
                if envelope.errors.iter().any(|error| codes.contains(&error.code)))
        };
        let status = match &failure {
            Failure::UnauthorizedError { .. } | Failure::AuthenticationFailure(_) => 401,
            Failure::ServerError { code, .. } => *code,
            _ if has(&[Code::Denied, Code::Unauthorized]) => 401,
            _ if has(&[Code::ManifestUnknown, Code::NameUnknown, Code::NotFound]) => 404,
            _ => 0,
        };
        match (status, failure) {
            (401 | 403, _) => Error::LoginRefused(self.login.refusal.clone()),
            (404, _) => Error::NotFound(format!("{host} does not have it; check its name and tag")),
            (_, Failure::DigestError(_)) => {
                Error::Bad(format!("its manifest has the wrong digest: {words}"))
            }
            (_, Failure::RequestError(_)) => Error::Unreachable(format!(
                "cannot reach {host}: {words}; one that has no TLS needs `serve --insecure-registry`"
            )),
            _ => Error::Unreachable(format!("{host} failed: {words}")),
        }
    }
}

impl Source for Registry {
    fn config(&self) -> &[u8] {
        &self.config
    }

    fn digests(&self) -> Vec<Option<Sha256>> {
        self.layers.iter().map(|layer| Some(layer.digest)).collect()
    }

    fn layers(&self, progress: &Progress) -> Result<Vec<Blob>> {
        let distinct = BTreeMap::from_iter(self.layers.iter().map(|layer| (layer.digest, layer)));
        let obtain = async |(digest, layer)| {
            if let Some(cached) = self.shelf.find(digest) {
                return Ok((digest, cached));
            }
            let blob = self.download(layer, progress).await?;
            self.downloaded
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push((digest, blob.clone()));
            Result::Ok((digest, blob))
        };
        let all =
            stream::iter(distinct).map(obtain).buffer_unordered(DOWNLOADS_AT_ONCE).try_collect();
        let blobs: BTreeMap<_, _> = Handle::current().block_on(all)?;
        Ok(self.layers.iter().map(|layer| blobs[&layer.digest].clone()).collect())
    }

    fn keep(&self) {
        if let Err(error) =
            self.shelf.keep(&self.downloaded.lock().unwrap_or_else(PoisonError::into_inner))
        {
            tracing::warn!(%error, "an image's layers were not cached");
        }
    }
}

fn client(protocol: ClientProtocol) -> Result<Client> {
    #[allow(deprecated, reason = "the other provider takes minutes to compile")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let (read_timeout, connect_timeout) = (Some(PATIENCE), Some(PATIENCE / 4));
    let user_agent = concat!("turnpoint/", env!("CARGO_PKG_VERSION"));
    Client::try_from(ClientConfig {
        protocol,
        read_timeout,
        connect_timeout,
        user_agent,
        ..ClientConfig::default()
    })
    .map_err(|cause| {
        Error::Unreachable(format!("{}; is `ca-certificates` installed?", describe(&cause)))
    })
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or_default();
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Its deepest cause. Those above only add a URL, which may hold a signature.
fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let deepest =
        std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    excerpt(deepest.to_string().as_bytes(), 300)
}
