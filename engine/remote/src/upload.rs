//! Stores objects under one path, a few pieces at a time.

use std::{
    collections::VecDeque,
    io::{self, Write},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use object_store::ObjectStoreExt;
use turnpoint_model::{Digest, Object};

use crate::{Bucket, Error, PIECE_BYTES, Request, Result};

const PIECES_AT_ONCE: usize = 6;

pub struct Upload {
    bucket: Arc<Bucket>,
    path: String,
    objects: usize,
    requests: VecDeque<Request<()>>,
}

struct Writer<'a> {
    upload: &'a mut Upload,
    path: String,
    piece: Vec<u8>,
    pieces: u64,
    hasher: blake3::Hasher,
}

impl Upload {
    pub fn new(bucket: &Arc<Bucket>, path: String) -> Self {
        Self { bucket: bucket.clone(), path, objects: 0, requests: VecDeque::new() }
    }

    /// The object is stored only once [`Self::finish`] has succeeded.
    pub fn put<E: From<Error>>(
        &mut self,
        fill: impl FnOnce(&mut dyn Write) -> std::result::Result<(), E>,
    ) -> std::result::Result<Object, E> {
        let path = format!("{}/{}", self.path, self.objects);
        self.objects += 1;
        let mut writer = Writer {
            upload: self,
            path,
            piece: Vec::new(),
            pieces: 0,
            hasher: blake3::Hasher::new(),
        };
        fill(&mut writer)?;
        if !writer.piece.is_empty() || writer.pieces == 0 {
            writer.send()?;
        }
        let Writer { path, hasher, .. } = writer;
        Ok(Object {
            path,
            bytes: hasher.count(),
            digest: Digest::from(*hasher.finalize().as_bytes()),
        })
    }

    pub fn finish(self) -> Result<()> {
        self.requests.into_iter().try_for_each(Request::wait)
    }
}

impl Writer<'_> {
    fn send(&mut self) -> Result<()> {
        let (Upload { bucket, requests, .. }, path) =
            (&mut *self.upload, format!("{}/{}", self.path, self.pieces));
        let (stored, bucket) = (bucket.keys.seal(&path, &self.piece)?, bucket.clone());
        self.hasher.update(&self.piece);
        self.piece.clear();
        self.pieces += 1;
        if requests.len() == PIECES_AT_ONCE {
            requests.pop_front().map_or(Ok(()), Request::wait)?;
        }
        requests.push_back(Request(tokio::spawn(async move {
            let bytes = stored.len();
            bucket.pace(bytes).await;
            let put = bucket.store.put(&bucket.place(&path), stored.into()).await;
            put.map_err(crate::unreachable)?;
            bucket.uploaded_bytes.fetch_add(bytes as u64, Relaxed);
            Ok(())
        })));
        Ok(())
    }
}

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.piece.len() as u64 == PIECE_BYTES {
            self.send()?;
        }
        let taken = bytes.len().min(PIECE_BYTES as usize - self.piece.len());
        self.piece.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
