//! Reads objects one after another, while their next pieces are on the way.

use std::{
    collections::VecDeque,
    io::{self, BufRead, Cursor, Read},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use object_store::ObjectStoreExt;
use turnpoint_model::{Digest, Object};

use crate::{Bucket, Error, Request, failure, pieces};

const PIECES_AT_ONCE: usize = 16;

/// An object's last piece is given only if all of the object matches its digest.
pub struct Download {
    bucket: Arc<Bucket>,
    /// Each that ends an object has its digest. The first few have their requests.
    pieces: VecDeque<(String, Option<Digest>)>,
    requests: VecDeque<Request<Vec<u8>>>,
    present: Cursor<Vec<u8>>,
    hasher: blake3::Hasher,
    has_failed: bool,
}

impl Download {
    pub fn new(bucket: &Arc<Bucket>, objects: Vec<Object>) -> Self {
        let mut all = VecDeque::new();
        for object in &objects {
            all.extend(pieces(object).map(|it| (it, None)));
            all.back_mut().into_iter().for_each(|last| last.1 = Some(object.digest));
        }
        let (requests, present, hasher) = Default::default();
        let mut this = Self {
            bucket: bucket.clone(),
            pieces: all,
            requests,
            present,
            hasher,
            has_failed: false,
        };
        this.ask_ahead();
        this
    }

    fn ask_ahead(&mut self) {
        for (path, _) in self.pieces.iter().take(PIECES_AT_ONCE).skip(self.requests.len()) {
            let (bucket, path) = (self.bucket.clone(), path.clone());
            self.requests.push_back(Request(tokio::spawn(async move {
                let stored = async { bucket.store.get(&bucket.place(&path)).await?.bytes().await };
                let stored = stored.await.map_err(|error| failure(&path, error))?;
                bucket.downloaded_bytes.fetch_add(stored.len() as u64, Relaxed);
                Ok(stored.into())
            })));
        }
    }
}

impl BufRead for Download {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.has_failed {
            return Err(io::Error::other("an earlier piece was not read"));
        }
        while self.present.fill_buf()?.is_empty()
            && let Some((request, (path, digest))) =
                self.requests.pop_front().zip(self.pieces.pop_front())
        {
            self.has_failed = true;
            self.ask_ahead();
            // On this thread, since every other that may block could be a reader too.
            let piece = self.bucket.keys.open(&path, request.wait()?)?;
            self.hasher.update(&piece);
            if digest.is_some_and(|it| {
                it != Digest::from(*std::mem::take(&mut self.hasher).finalize().as_bytes())
            }) {
                return Err(Error::Damaged(path, "is damaged").into());
            }
            (self.present, self.has_failed) = (Cursor::new(piece), false);
        }
        self.present.fill_buf()
    }

    fn consume(&mut self, amount: usize) {
        self.present.consume(amount);
    }
}

impl Read for Download {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?;
        self.present.read(to)
    }
}
