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
use turnpoint_catalog::{Fleet, SandboxRecord, unix_ms};
use turnpoint_engine::random;
use turnpoint_model::{CallId, Digest, Object, PartName, SnapshotId, Tenant};
use turnpoint_proto::v1;
use turnpoint_remote::{Bucket, Download, Upload};

use crate::{Coordinator, Error, Result, locks::Locks};

const UPLOADS_AT_ONCE: usize = 8;
/// While the store is away, it is tried once in this long, however many sandboxes wait.
const GREETING_PERIOD: Duration = Duration::from_millis(250);
const GREETING_PATIENCE: Duration = Duration::from_secs(30);
/// A host knows the store by its marks: an object for each key that has encrypted, and one if none has. A
/// setting of this name, followed by the key's, says where each is.
const MARK: &str = "store_mark/";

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
            let failure = match timeout(GREETING_PATIENCE, self.read_marks()).await {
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

    async fn read_marks(&self) -> Result<()> {
        let (marks, key) =
            (self.catalog.settings(MARK).await?, self.bucket.key_names().into_iter().next());
        for mark in marks.values() {
            self.read_mark(mark).await?;
        }
        let own = format!("{MARK}{}", key.as_deref().unwrap_or("plain"));
        if marks.contains_key(&own) {
            return Ok(());
        }
        if let Some(key) = key
            && let lacking = self.catalog.hosts_without(&key).await?
            && !lacking.is_empty()
        {
            return Err(Error::Refused(format!(
                "the first key in `--store-key-file` is missing on {}; add it there, on a later line",
                lacking.join(", ")
            )));
        }
        let mut upload = Upload::new(&self.bucket, format!("marks/{}", CallId::from(random())));
        let stored = spawn_blocking(move || {
            let object =
                upload.put(|out| Ok::<_, Error>(out.write_all(b"A Turnpoint fleet's store\n")?))?;
            Ok::<_, Error>(upload.finish().map(|()| object)?)
        });
        let proposal = serde_json::json!(stored.await??).to_string();
        self.read_mark(&self.catalog.agree_on(&own, proposal).await?).await
    }

    async fn read_mark(&self, mark: &str) -> Result<()> {
        let mark: Object =
            serde_json::from_str(mark).map_err(|it| Error::Failed(it.to_string()))?;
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

    /// Fails if a takeover would lose more than the lag that is allowed, as it may after a waiver or just after
    /// `move-catalog`. Its host may yet come back, so that is for a person to decide.
    pub(crate) async fn check_loss(&self, record: &SandboxRecord) -> Result<()> {
        let remote = self.remote_for("a takeover")?;
        let Some(refuge) = remote.catalog.refuge(&record.key).await? else { return Ok(()) };
        let mut lost = remote.catalog.unsent(&record.key).await?.turns;
        lost.retain(|it| it.number > refuge.head.turn && it.number <= record.head);
        // The gate let the last one begin, however long it then took.
        let span_ms = lost
            .first()
            .zip(lost.iter().nth_back(1))
            .map(|(a, b)| b.ended_unix_ms.saturating_sub(a.ended_unix_ms));
        if span_ms.is_some_and(|it| Duration::from_millis(it) > remote.max_lag) {
            return Err(Error::Refused(format!(
                "it would lose {} turns, which span more than `--max-lag`; `turnpoint migrate` accepts that",
                lost.len()
            )));
        }
        Ok(())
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
