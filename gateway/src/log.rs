//! The gateway's record of what it lets out, in two files of its instance's directory. They need no
//! daemon, so ordinary traffic goes on without one.
//!
//! ```text
//! sent.log   a line of JSON for each note, which the daemon copies to the journal
//! sent.era   eight bytes that the daemon changes at each cut; while they are missing or zero, the
//!            instance is not the sandbox's present one, and nothing that needs a note may leave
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
    sync::Mutex,
    time::Duration,
};

use rustix::fs::{FallocateFlags, fallocate};
use serde::{Deserialize, Serialize};
use turnpoint_model::{EffectId, Traffic};

use crate::lock;

/// Between two cuts.
const MAX_NOTES: usize = 10_000;
const PAGE_BYTES: u64 = 1 << 20;
const SHUT_PERIOD: Duration = Duration::from_millis(5);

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
        book.shut().map(|()| Self { book, noted: Mutex::default() })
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
