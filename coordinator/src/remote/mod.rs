//! Copies checkpoints to the fleet's store, and brings back those that this host lacks.

mod backlog;
mod collector;
mod fetching;
mod sending;

use std::{
    collections::HashMap,
    io::Read,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

pub use backlog::Backlog;
pub use collector::collect;
use tokio::{
    sync::Semaphore,
    task::spawn_blocking,
    time::{Instant, timeout},
};
use turnpoint_catalog::{Fleet, unix_ms};
use turnpoint_engine::random;
use turnpoint_model::{CallId, Digest, Object, PartName, SnapshotId, Tenant};
use turnpoint_proto::v1;
use turnpoint_remote::{Bucket, Download, Upload};

use crate::{Coordinator, Error, Result, locks::Locks};

const UPLOADS_AT_ONCE: usize = 8;
/// While the store is away, it is tried once in this long, however many sandboxes wait.
const GREETING_PERIOD: Duration = Duration::from_millis(250);
const GREETING_PATIENCE: Duration = Duration::from_secs(30);
/// The setting that says where the object is by which a host knows the store.
const MARK: &str = "store_mark";

pub struct Remote {
    bucket: Arc<Bucket>,
    catalog: Arc<Fleet>,
    max_lag: Duration,
    /// Checkpoints from before then were not late.
    joined_unix_ms: u64,
    slots: Semaphore,
    /// The outcome of the last greeting, unless the store has failed since.
    greeting: tokio::sync::Mutex<Option<(Instant, Option<String>)>>,
    sending: Locks<PartName>,
    fetching: Locks<PartName>,
    /// The base of each import, as far as that has been worked out.
    imports: Mutex<HashMap<(Tenant, Digest), SnapshotId>>,
    importing: Locks<Digest>,
}

impl Remote {
    pub fn new(
        bucket: Arc<Bucket>,
        catalog: Arc<Fleet>,
        max_lag: Duration,
        joined_unix_ms: u64,
    ) -> Self {
        Self {
            bucket,
            catalog,
            max_lag,
            joined_unix_ms,
            slots: Semaphore::new(UPLOADS_AT_ONCE),
            greeting: Default::default(),
            sending: Locks::default(),
            fetching: Locks::default(),
            imports: Mutex::default(),
            importing: Locks::default(),
        }
    }

    /// Fails unless the store answers, and is the one that the other hosts use. What a host put anywhere
    /// else, or under a key of its own, would only seem to be safe.
    async fn greet(&self) -> Result<()> {
        let mut greeting = self.greeting.lock().await;
        if greeting
            .as_ref()
            .is_none_or(|(at, failure)| failure.is_some() && at.elapsed() > GREETING_PERIOD)
        {
            let failure = match timeout(GREETING_PATIENCE, self.read_mark()).await {
                Ok(Ok(())) => None,
                Ok(Err(Error::Damaged(why))) => {
                    Some(format!("this is not the store that the fleet's other hosts use: {why}"))
                }
                Ok(Err(error)) => Some(error.to_string()),
                Err(_) => Some("the remote store does not answer".into()),
            };
            *greeting = Some((Instant::now(), failure));
        }
        greeting
            .as_ref()
            .and_then(|it| it.1.clone())
            .map_or(Ok(()), |why| Err(Error::Unavailable(why)))
    }

    async fn read_mark(&self) -> Result<()> {
        let mark = match self.catalog.setting(MARK).await? {
            Some(mark) => mark,
            None => {
                let mut upload =
                    Upload::new(&self.bucket, format!("marks/{}", CallId::from(random())));
                let stored = spawn_blocking(move || {
                    let object = upload.put(|out| {
                        Ok::<_, Error>(out.write_all(b"A Turnpoint fleet's store\n")?)
                    })?;
                    Ok::<_, Error>(upload.finish().map(|()| object)?)
                });
                self.catalog.agree_on(MARK, serde_json::json!(stored.await??).to_string()).await?
            }
        };
        let mark: Object =
            serde_json::from_str(&mark).map_err(|it| Error::Failed(it.to_string()))?;
        let mut download = Download::new(&self.bucket, vec![mark]);
        Ok(spawn_blocking(move || download.read_to_end(&mut Vec::new())).await?.map(drop)?)
    }
}

impl Coordinator {
    /// `deed` completes "… needs a remote store".
    pub(crate) fn remote_for(&self, deed: &str) -> Result<&Remote> {
        self.remote.as_ref().ok_or_else(|| {
            Error::Refused(format!(
                "{deed} needs a remote store; start the daemon with `--catalog` and `--store`"
            ))
        })
    }

    pub(crate) fn uploads(&self) -> Option<v1::Uploads> {
        let bucket = &self.remote.as_ref()?.bucket;
        let mut uploads = v1::Uploads {
            uploaded_bytes: bucket.uploaded_bytes.load(Relaxed),
            downloaded_bytes: bucket.downloaded_bytes.load(Relaxed),
            ..Default::default()
        };
        for sandbox in self.registry.ready() {
            let (count, since, failure) = sandbox.backlog.summary();
            uploads.backlog += count as u64;
            uploads.lag_ms = uploads.lag_ms.max(since.map_or(0, |it| unix_ms().saturating_sub(it)));
            uploads.failure = failure.unwrap_or(uploads.failure);
        }
        Some(uploads)
    }
}
