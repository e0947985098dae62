//! Reads an incremental send stream for the files that it mentions. That format never changes but by
//! flags that are asked for. It is a run of 312-byte records, some with a payload after them:
//!
//! ```text
//! OBJECT            every file whose inode shares a block with one that changed; its attributes follow
//! WRITE, EMBEDDED   a block of that file which is new
//! FREE              a hole in it, which may be an old one
//! ```

use std::{
    io::{self, BufRead, Read},
    ops::Range,
};

use super::view::Id;

const RECORD_BYTES: usize = 312;
const BEGIN: u32 = 0;
const OBJECT: u32 = 1;
const FREE_OBJECTS: u32 = 2;
const WRITE: u32 = 3;
const FREE: u32 = 4;
const END: u32 = 5;
const SPILL: u32 = 7;
const WRITE_EMBEDDED: u32 = 8;
/// `DMU_OT_SA`. ZFS's own bookkeeping has attributes of other kinds, or none.
const FILE_ATTRIBUTES: u32 = 44;
const ATTRIBUTES_MAGIC: u32 = 0x2f_505a;
const ZFS_XATTR: u64 = 1;
const MAX_ATTRIBUTE_BYTES: u64 = 16 << 10;

/// A file that may have changed.
pub struct Suspect {
    pub id: Id,
    /// The directory that it was last linked into.
    pub parent: u64,
    /// It is deleted but still open, or it is where ZFS keeps another's large attributes.
    pub is_nameless: bool,
    /// It has new data or, if it is a directory, new blocks of entries.
    pub is_written: bool,
    /// Complete only if it is not written.
    pub holes: Vec<Range<u64>>,
}

pub struct Stream<R> {
    source: R,
    /// Of the last record's payload.
    unread_bytes: u64,
    current: Option<Suspect>,
    /// Of the last file, or 0 if that is not a regular one.
    size_bytes: u64,
    has_ended: bool,
    /// Of regular files' data, so far.
    pub new_bytes: u64,
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn array<const N: usize>(&self, at: usize) -> io::Result<[u8; N]> {
        let bytes = self.0.get(at..).and_then(<[u8]>::first_chunk);
        bytes.copied().ok_or_else(|| unknown("attributes"))
    }

    fn u32(&self, at: usize) -> io::Result<u32> {
        self.array(at).map(u32::from_ne_bytes)
    }

    fn u64(&self, at: usize) -> io::Result<u64> {
        self.array(at).map(u64::from_ne_bytes)
    }
}

impl<R: BufRead> Stream<R> {
    pub fn new(source: R) -> Self {
        Self {
            source,
            unread_bytes: 0,
            current: None,
            size_bytes: 0,
            has_ended: false,
            new_bytes: 0,
        }
    }

    /// A file that is written comes as soon as that is known, before its data is read.
    pub fn try_next(&mut self) -> io::Result<Option<Suspect>> {
        while !self.has_ended {
            if let Some(suspect) = self.read_record()? {
                return Ok(Some(suspect));
            }
        }
        Ok(self.current.take())
    }

    fn read_record(&mut self) -> io::Result<Option<Suspect>> {
        io::copy(
            &mut (&mut self.source).take(std::mem::take(&mut self.unread_bytes)),
            &mut io::sink(),
        )?;
        let mut record = [0; RECORD_BYTES];
        self.source.read_exact(&mut record)?;
        let field = Fields(&record);
        let (offset, length) = match field.u32(0)? {
            OBJECT => {
                let next = self.read_object(&field)?;
                return Ok(std::mem::replace(&mut self.current, next));
            }
            WRITE => {
                let is_compressed = record[50] != 0;
                self.unread_bytes = field.u64(if is_compressed { 96 } else { 32 })?;
                (field.u64(24)?, field.u64(32)?)
            }
            WRITE_EMBEDDED => {
                self.unread_bytes = u64::from(field.u32(52)?).next_multiple_of(8);
                (field.u64(16)?, field.u64(24)?)
            }
            FREE => {
                let start = field.u64(16)?;
                let hole = start..start.saturating_add(field.u64(24)?).min(self.size_bytes);
                if let (Some(current), false) = (&mut self.current, hole.is_empty()) {
                    current.holes.push(hole);
                }
                return Ok(None);
            }
            kind => {
                match kind {
                    BEGIN => self.unread_bytes = field.u32(4)?.into(),
                    SPILL => self.unread_bytes = field.u64(16)?,
                    END => self.has_ended = true,
                    // A file that is gone is found by its directory.
                    FREE_OBJECTS => {}
                    _ => return Err(unknown(&format!("a record of kind {kind}"))),
                }
                return Ok(None);
            }
        };
        // A block of extended attributes that is small enough to embed has an offset that no data can.
        if offset > i64::MAX as u64 {
            return Ok(None);
        }
        self.new_bytes += length.min(self.size_bytes.saturating_sub(offset));
        let object = field.u64(8)?;
        let written = self.current.take_if(|current| current.id.number == object);
        Ok(written.map(|suspect| Suspect { is_written: true, ..suspect }))
    }

    fn read_object(&mut self, record: &Fields) -> io::Result<Option<Suspect>> {
        let length = u64::from(record.u32(28)?).next_multiple_of(8);
        let mut attributes = vec![0; length.min(MAX_ATTRIBUTE_BYTES) as usize];
        self.source.read_exact(&mut attributes)?;
        self.size_bytes = 0;
        if record.u32(20)? != FILE_ATTRIBUTES {
            return Ok(None);
        }
        let field = Fields(&attributes);
        if field.u32(0)? != ATTRIBUTES_MAGIC {
            return Err(unknown("attributes"));
        }
        // Every layout begins with the mode, size, generation, user, group, parent, flags, four times
        // and the number of links.
        let start = usize::from(u16::from_ne_bytes(field.array(4)?) >> 10) * 8;
        if field.u64(start)? as u32 & libc::S_IFMT == libc::S_IFREG {
            self.size_bytes = field.u64(start + 8)?;
        }
        let id = Id { number: record.u64(8)?, generation: (field.u64(start + 16)? as u32).max(1) };
        Ok(Some(Suspect {
            id,
            parent: field.u64(start + 40)?,
            is_nameless: field.u64(start + 48)? & ZFS_XATTR != 0 || field.u64(start + 120)? == 0,
            is_written: false,
            holes: Vec::new(),
        }))
    }
}

fn unknown(what: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("ZFS sent {what} that this version cannot read"),
    )
}
