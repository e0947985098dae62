//! The gateway's record of what it lets out, in two files of its instance's directory. They need no
//! daemon, so ordinary traffic goes on without one.
//!
//! ```text
//! sent.log   a line of JSON for each note, which the daemon copies to the journal
//! sent.era   eight bytes that the daemon changes at each cut; while they are missing or zero, the
//!            instance is not the sandbox's present one, and nothing that needs a note may leave;
//!            then eight more: the time on the boot clock, in nanoseconds, from which nothing at all may
//! ```
//!
//! The gateway writes a note and then looks at the era. The daemon shuts the era and then reads the
//! log. So it reads the note of all that leaves.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rustix::{
    fs::{FallocateFlags, fallocate},
    time::{ClockId, clock_gettime},
};
use serde::{Deserialize, Serialize};
use turnpoint_model::{EffectId, Traffic};

use crate::lock;

/// Between two cuts.
const MAX_NOTES: usize = 10_000;
const PAGE_BYTES: u64 = 1 << 20;
const SHUT_PERIOD: Duration = Duration::from_millis(5);
/// A lease may be cut short, as when a single host joins a fleet.
const REREAD_PERIOD: Duration = Duration::from_secs(1);
const LAPSED_PERIOD: Duration = Duration::from_millis(50);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    Sent {
        unix_ms: u64,
        traffic: Traffic,
    },
    /// Its client was given the response, and then closed the connection.
    Delivered(EffectId),
}

/// The daemon's end.
pub struct Logbook {
    notes: File,
    era: File,
}

/// The gateway's end.
pub(crate) struct Log {
    book: Logbook,
    noted: Mutex<Noted>,
    /// Until then it need not be read again.
    lease_end_ns: AtomicU64,
}

/// It goes on while the machine is suspended, and is never set.
pub fn boot_clock() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

#[derive(Default)]
struct Noted {
    era: u64,
    count: usize,
    /// What needs no second note in this era.
    once: HashSet<Traffic>,
}

impl Logbook {
    pub fn open(directory: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let era = options.open(directory.join("sent.era"))?;
        Ok(Self { notes: options.append(true).open(directory.join("sent.log"))?, era })
    }

    /// Lets traffic out, and has connections that are in use noted again.
    pub fn begin_era(&self) -> io::Result<()> {
        self.era.write_all_at(&fastrand::u64(1..).to_ne_bytes(), 0)
    }

    pub fn shut(&self) -> io::Result<()> {
        self.era.write_all_at(&[0; 8], 0)
    }

    /// Lets traffic out until that time on the [`boot_clock`].
    pub fn lease_until(&self, end: Duration) -> io::Result<()> {
        self.era.write_all_at(&u64::try_from(end.as_nanos()).unwrap_or(u64::MAX).to_ne_bytes(), 8)
    }

    /// Frees the space of all before an offset.
    pub fn forget(&self, offset: u64) {
        let whole_pages = offset - offset % PAGE_BYTES;
        let _ = fallocate(
            &self.notes,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            0,
            whole_pages,
        );
    }

    /// A page of notes, and the offset after it. That moves unless there are no more.
    pub fn read(&self, offset: u64) -> io::Result<(Vec<Note>, u64)> {
        let mut page =
            vec![0; self.notes.metadata()?.len().saturating_sub(offset).min(PAGE_BYTES) as usize];
        self.notes.read_exact_at(&mut page, offset)?;
        page.truncate(page.iter().rposition(|&c| c == b'\n').map_or(0, |last| last + 1));
        // A line that a full disk cut short let nothing out.
        let notes =
            page.split(|&c| c == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        Ok((notes.collect(), offset + page.len() as u64))
    }
}

impl Log {
    pub fn create(directory: &Path) -> io::Result<Self> {
        let book = Logbook::open(directory)?;
        book.shut().and(book.lease_until(Duration::ZERO))?;
        Ok(Self { book, noted: Mutex::default(), lease_end_ns: 0.into() })
    }

    /// Returns while no other host can have taken the sandbox over. Call just before anything leaves.
    pub async fn leased(&self) -> io::Result<()> {
        let has_lapsed = || u128::from(self.lease_end_ns.load(Relaxed)) <= boot_clock().as_nanos();
        let mut pause = Duration::ZERO;
        while has_lapsed() {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            pause = LAPSED_PERIOD.min(2 * pause + Duration::from_millis(1));
            // A read that meets a write may get part of each.
            let read = || {
                let mut end = [0; 8];
                self.book.era.read_at(&mut end, 8).map(|_| u64::from_ne_bytes(end))
            };
            let most = (boot_clock() + REREAD_PERIOD).as_nanos() as u64;
            self.lease_end_ns.store(read()?.min(read()?).min(most), Relaxed);
        }
        Ok(())
    }

    /// Returns when the traffic may leave.
    pub async fn before(&self, traffic: &Traffic) -> io::Result<()> {
        let era = self.open_era().await?;
        {
            let mut noted = lock(&self.noted);
            if noted.era != era {
                *noted = Noted { era, ..Noted::default() };
            }
            let traffic = if noted.count < MAX_NOTES { traffic } else { &Traffic::Unlisted };
            if noted.once.contains(traffic) {
                return Ok(());
            }
            let unix_ms = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
            self.write(&Note::Sent { unix_ms, traffic: traffic.clone() })?;
            noted.count += 1;
            noted
                .once
                .extend((!matches!(traffic, Traffic::Request { .. })).then(|| traffic.clone()));
        }
        self.open_era().await.map(drop)
    }

    pub fn write(&self, note: &Note) -> io::Result<()> {
        let line = format!("\n{}\n", serde_json::to_string(note)?);
        let written = (&self.book.notes).write_all(line.as_bytes());
        written.map_err(|cause| io::Error::other(format!("it cannot be recorded: {cause}")))
    }

    async fn open_era(&self) -> io::Result<u64> {
        loop {
            let mut era = [0; 8];
            self.book.era.read_at(&mut era, 0)?;
            match u64::from_ne_bytes(era) {
                0 => tokio::time::sleep(SHUT_PERIOD).await,
                era => return Ok(era),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn nothing_leaves_without_a_lease() {
        let folder = tempfile::tempdir().unwrap();
        let (log, book) =
            (Log::create(folder.path()).unwrap(), Logbook::open(folder.path()).unwrap());
        for end in [Duration::ZERO, boot_clock()] {
            book.lease_until(end).unwrap();
            assert!(tokio::time::timeout(4 * SHUT_PERIOD, log.leased()).await.is_err());
        }
        book.lease_until(Duration::MAX).unwrap();
        log.leased().await.unwrap();
    }

    #[tokio::test]
    async fn nothing_leaves_unnoted_and_a_flood_is_bounded() {
        let folder = tempfile::tempdir().unwrap();
        let (log, book) =
            (Log::create(folder.path()).unwrap(), Logbook::open(folder.path()).unwrap());
        let opaque = Traffic::Opaque { target: "a".into() };
        assert!(tokio::time::timeout(4 * SHUT_PERIOD, log.before(&opaque)).await.is_err());
        for _ in 0..2 {
            book.begin_era().unwrap();
            (log.before(&opaque).await.and(log.before(&opaque).await)).unwrap();
        }
        let (notes, offset) = book.read(0).unwrap();
        assert_eq!(notes.len(), 2);

        (&book.notes).write_all(b"\n{\"sent\":").unwrap();
        for _ in 0..MAX_NOTES + 5 {
            log.before(&Traffic::Request { method: "PUT".into(), url: "u".into() }).await.unwrap();
        }
        let (notes, _) = book.read(offset).unwrap();
        assert_eq!(notes.len(), MAX_NOTES);
        assert!(matches!(notes.last(), Some(Note::Sent { traffic: Traffic::Unlisted, .. })));
    }
}
