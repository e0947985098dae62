//! Counts what an import writes, and has the pool grow ahead of it.

use std::{cell::Cell, sync::atomic::Ordering};

use crate::{Progress, Result};

/// The most that is written between two calls of [`Meter::wrote`].
pub const CHUNK_BYTES: u64 = 8 << 20;
/// A generous guess at what one more file takes, beside its data.
const ENTRY_BYTES: u64 = 16 << 10;

pub struct Meter<'a> {
    progress: &'a Progress,
    keep_headroom: &'a dyn Fn() -> Result<()>,
    unchecked_bytes: Cell<u64>,
}

impl<'a> Meter<'a> {
    pub fn new(progress: &'a Progress, keep_headroom: &'a dyn Fn() -> Result<()>) -> Self {
        Self { progress, keep_headroom, unchecked_bytes: Cell::new(CHUNK_BYTES) }
    }

    pub(super) fn entry(&self) -> Result<()> {
        self.progress.files.fetch_add(1, Ordering::Relaxed);
        self.used(ENTRY_BYTES)
    }

    pub(super) fn wrote(&self, bytes: u64) -> Result<()> {
        self.progress.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.used(bytes)
    }

    fn used(&self, bytes: u64) -> Result<()> {
        self.unchecked_bytes.update(|unchecked| unchecked + bytes);
        if self.unchecked_bytes.get() < CHUNK_BYTES {
            return Ok(());
        }
        self.unchecked_bytes.set(0);
        (self.keep_headroom)()
    }
}
