//! Objects in an S3 bucket: compressed, perhaps encrypted, and checked as they are read. The crate touches
//! only what is under its URL.
//!
//! ```text
//! PATH/0, PATH/1, …   an object, in pieces of 4 MiB before compression
//! ```
//!
//! Reading and writing block, and need a runtime that is running on other threads.

mod download;
mod keys;
mod upload;

use std::{
    io,
    sync::{Arc, Mutex, PoisonError, atomic::AtomicU64},
    time::Duration,
};

pub use download::Download;
use futures_util::{StreamExt, TryStreamExt};
pub use keys::Keys;
use object_store::{
    BackoffConfig, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    path::Path,
};
use tokio::{runtime::Handle, task::JoinHandle, time::Instant};
use turnpoint_model::Object;
pub use upload::Upload;

const PIECE_BYTES: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("cannot use the remote store: {0}")]
    Unreachable(String),
    #[error("the remote object {0} {1}")]
    Damaged(String, &'static str),
    #[error(
        "the remote object {0} is encrypted with a key that this host lacks; give it with `--store-key-file`"
    )]
    NoKey(String),
    #[error("the remote object {0} is from a newer Turnpoint; upgrade to use it")]
    Newer(String),
}

pub type Result<T> = std::result::Result<T, Error>;

pub struct Options {
    /// `s3://BUCKET`, with any path.
    pub url: String,
    /// Of a server other than Amazon's. The rest comes from the usual `AWS_` variables.
    pub endpoint: Option<String>,
    pub keys: Keys,
    pub upload_bytes_per_second: Option<u64>,
}

pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    root: Path,
    keys: Keys,
    upload_bytes_per_second: Option<u64>,
    /// When the bandwidth that has been given out is used up.
    next_upload: Mutex<Instant>,
    /// As they were stored.
    pub uploaded_bytes: AtomicU64,
    pub downloaded_bytes: AtomicU64,
}

impl Bucket {
    /// It sends nothing.
    pub fn open(
        Options { url, endpoint, keys, upload_bytes_per_second }: Options,
    ) -> Result<Arc<Self>> {
        let unfit = |why: &dyn ToString| {
            Error::Invalid(format!("cannot use {url} as the store: {}", why.to_string()))
        };
        let place = url.strip_prefix("s3://").map(|it| it.split_once('/').unwrap_or((it, "")));
        let (bucket, root) = place
            .filter(|it| !it.0.is_empty())
            .ok_or_else(|| unfit(&"give s3://BUCKET, with any path"))?;
        #[allow(deprecated, reason = "the other provider takes minutes to compile")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // A longer outage is the caller's to wait out, and to report.
        let backoff = BackoffConfig { max_backoff: Duration::from_secs(1), ..Default::default() };
        let retries =
            RetryConfig { backoff, max_retries: 3, retry_timeout: Duration::from_secs(30) };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retries);
        if let Some(endpoint) = endpoint {
            builder = builder
                .with_config(AmazonS3ConfigKey::Endpoint, &endpoint)
                .with_allow_http(endpoint.starts_with("http://"));
        }
        let (store, root) = (
            builder.build().map_err(|it| unfit(&it))?,
            Path::parse(root).map_err(|it| unfit(&it))?,
        );
        Ok(Self::on(Arc::new(store), root, keys, upload_bytes_per_second))
    }

    fn on(
        store: Arc<dyn ObjectStore>,
        root: Path,
        keys: Keys,
        upload_bytes_per_second: Option<u64>,
    ) -> Arc<Self> {
        let (next_upload, uploaded_bytes, downloaded_bytes) =
            (Instant::now().into(), 0.into(), 0.into());
        Arc::new(Self {
            store,
            root,
            keys,
            upload_bytes_per_second,
            next_upload,
            uploaded_bytes,
            downloaded_bytes,
        })
    }

    /// They give nothing of the keys away. The first is of that which encrypts.
    pub fn key_names(&self) -> Vec<String> {
        self.keys.names()
    }

    /// Fails unless each of its pieces is there. It reads none.
    pub async fn find(&self, object: &Object) -> Result<()> {
        for piece in pieces(object) {
            self.store.head(&self.place(&piece)).await.map_err(|error| failure(&piece, error))?;
        }
        Ok(())
    }

    /// Deletes every object at or under a path.
    pub async fn delete(&self, path: &str) -> Result<()> {
        let found = self.store.list(Some(&self.place(path))).map_ok(|it| it.location).boxed();
        let deleted = self.store.delete_stream(found).try_for_each(async |_| Ok(()));
        deleted.await.map_err(unreachable)
    }

    fn place(&self, path: &str) -> Path {
        self.root.parts().chain(Path::from(path).parts()).collect()
    }

    /// Waits until there is bandwidth for that much.
    async fn pace(&self, bytes: usize) {
        let Some(rate) = self.upload_bytes_per_second else { return };
        let due = {
            let mut next = self.next_upload.lock().unwrap_or_else(PoisonError::into_inner);
            *next = Instant::now().max(*next) + Duration::from_secs_f64(bytes as f64 / rate as f64);
            *next
        };
        tokio::time::sleep_until(due).await;
    }
}

/// An empty object has one.
fn pieces(Object { path, bytes, .. }: &Object) -> impl Iterator<Item = String> {
    (0..bytes.div_ceil(PIECE_BYTES).max(1)).map(move |number| format!("{path}/{number}"))
}

fn failure(piece: &str, error: object_store::Error) -> Error {
    match error {
        object_store::Error::NotFound { .. } => Error::Damaged(piece.into(), "is missing"),
        other => unreachable(other),
    }
}

/// Its own words leave out the first cause, such as a refused connection.
fn unreachable(error: object_store::Error) -> Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let (words, first) =
        (error.to_string(), causes.last().map(ToString::to_string).unwrap_or_default());
    Error::Unreachable(if words.contains(&first) { words } else { format!("{words}: {first}") })
}

/// A request that is under way. It ends when this is dropped.
struct Request<T>(JoinHandle<Result<T>>);

impl<T> Request<T> {
    fn wait(mut self) -> Result<T> {
        Handle::current()
            .block_on(&mut self.0)
            .map_err(|error| Error::Unreachable(error.to_string()))?
    }
}

impl<T> Drop for Request<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use object_store::memory::InMemory;
    use tokio::task::block_in_place;

    use super::*;

    fn bucket(store: &Arc<InMemory>, keys: &str) -> Arc<Bucket> {
        let keys = if keys.is_empty() { Keys::default() } else { keys.parse().unwrap() };
        Bucket::on(store.clone(), "root".into(), keys, None)
    }

    fn put(bucket: &Arc<Bucket>, contents: &[&[u8]]) -> Vec<Object> {
        let mut upload = Upload::new(bucket, "up".into());
        block_in_place(|| {
            let objects = Vec::from_iter(
                contents.iter().map(|it| upload.put(|out| out.write_all(it)).unwrap()),
            );
            upload.finish().map(|()| objects).unwrap()
        })
    }

    fn get(bucket: &Arc<Bucket>, objects: &[Object]) -> io::Result<Vec<u8>> {
        let mut all = Vec::new();
        block_in_place(|| Download::new(bucket, objects.into()).read_to_end(&mut all)).map(|_| all)
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn objects_of_any_size_come_back_under_any_key_that_is_kept() {
        let (store, [old, new]) = (Arc::default(), ["1", "2"].map(|it| it.repeat(64)));
        let long = Vec::from_iter((0..2 * PIECE_BYTES + 1).map(|it| (it % 251) as u8));
        let contents = [&long[..], b"", &long[..PIECE_BYTES as usize], b"short"];
        for keys in ["", &old] {
            let objects = put(&bucket(&store, keys), &contents);
            assert!(
                get(&bucket(&store, &format!("{new}\n{old}")), &objects).unwrap()
                    == contents.concat()
            );
            let without = get(&bucket(&store, &new), &objects).map_err(|it| it.to_string());
            assert_eq!(
                without.is_err_and(|it| it.contains("a key that this host lacks")),
                keys == old
            );
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_piece_that_is_swapped_or_gone_is_refused() {
        for keys in ["", &"1".repeat(64)] {
            let store = Arc::<InMemory>::default();
            let (bucket, first) = (bucket(&store, keys), Path::from("root/up/0/0"));
            let objects = put(&bucket, &[b"one", b"two"]);
            store.copy(&"root/up/1/0".into(), &first).await.unwrap();
            assert!(get(&bucket, &objects).unwrap_err().to_string().contains("is damaged"));
            bucket.delete("up/0").await.unwrap();
            assert!(bucket.find(&objects[0]).await.unwrap_err().to_string().contains("is missing"));
            assert_eq!(get(&bucket, &objects[1..]).unwrap(), b"two");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn uploads_share_the_bandwidth_and_save_none_up() {
        let bucket =
            Bucket::on(Arc::new(InMemory::new()), "root".into(), Keys::default(), Some(1000));
        tokio::time::sleep(Duration::from_secs(60)).await;
        let start = Instant::now();
        tokio::join!(bucket.pace(2000), bucket.pace(1000));
        assert_eq!(start.elapsed().as_secs(), 3);
    }
}
