//! One of CRIU's `pagemap` files, which lists what a file of pages holds, in order.

use std::io::{self, Write};

use prost::Message;
use turnpoint_chunks::{FileId, OpenImage};

use super::{PAGE, Run, Runs};
use crate::criu::entries;

const IN_PARENT: u32 = 1 << 0;
const PRESENT: u32 = 1 << 2;
const CHUNKS_AT_ONCE: usize = 256;

pub struct Map {
    /// Its magic numbers and its first entry.
    start: Vec<u8>,
    pub pages_name: String,
    /// With whether each is in the file. If not, it is in the parent's, and has no `chunk` here.
    pub runs: Vec<(Run, bool)>,
}

#[derive(Message)]
struct Head {
    #[prost(uint32, required, tag = "1")]
    pages_id: u32,
}

#[derive(Message)]
struct Entry {
    #[prost(uint64, required, tag = "1")]
    address: u64,
    #[prost(uint32, required, tag = "2")]
    short_count: u32,
    #[prost(uint32, optional, tag = "4")]
    flags: Option<u32>,
    #[prost(uint64, optional, tag = "5")]
    count: Option<u64>,
}

impl Map {
    pub const PREFIX: &str = "pagemap-";

    pub fn parse(file: &[u8]) -> io::Result<Self> {
        let listed = entries::split(file)?;
        let (head, listed) = listed.split_first().ok_or_else(Self::unknown)?;
        let (mut runs, mut chunk) = (Vec::new(), 0);
        for entry in listed {
            let Entry { address, short_count, flags, count } = Entry::decode(*entry)?;
            let pages = count.unwrap_or(short_count.into()) as usize;
            let is_here = match flags.map(|flags| flags & (IN_PARENT | PRESENT)) {
                Some(place @ (IN_PARENT | PRESENT)) if address % PAGE == 0 => place == PRESENT,
                _ => return Err(Self::unknown()),
            };
            runs.push((Run { address, pages, chunk }, is_here));
            chunk += if is_here { pages } else { 0 };
        }
        let mut start = file[..entries::MAGIC_BYTES].to_vec();
        entries::push(&mut start, head);
        Ok(Self { start, pages_name: format!("pages-{}.img", Head::decode(*head)?.pages_id), runs })
    }

    /// Fails unless they are all of a file with that many.
    pub fn all_pages(&self, in_file: usize) -> io::Result<Runs> {
        let mut all = Runs::default();
        self.runs.iter().filter(|(_, is_here)| *is_here).for_each(|(run, _)| all.insert(*run));
        let is_whole = self.runs.iter().all(|(_, is_here)| *is_here)
            && all.runs().map(|run| run.pages).sum::<usize>() == in_file;
        if is_whole { Ok(all) } else { Err(Self::unknown()) }
    }

    /// For a file of the same name that holds just these.
    pub fn encode(&self, runs: impl IntoIterator<Item = Run>) -> Vec<u8> {
        let mut file = self.start.clone();
        for Run { address, pages, .. } in runs {
            let (short_count, count) = (pages as u32, Some(pages as u64));
            let entry = Entry { address, short_count, flags: Some(PRESENT), count };
            entries::push(&mut file, &entry.encode_to_vec());
        }
        file
    }

    fn unknown() -> io::Error {
        io::Error::other("this CRIU lays its pages out in an unknown way")
    }
}

impl Run {
    pub fn copy(&self, image: &mut OpenImage, file: FileId, to: &mut impl Write) -> io::Result<()> {
        let (end, mut content) = (self.chunk + self.pages, Vec::new());
        (self.chunk..end).step_by(CHUNKS_AT_ONCE).try_for_each(|first| {
            content.clear();
            let some = first..end.min(first + CHUNKS_AT_ONCE);
            image.read(file, some, &mut content).map_err(io::Error::other)?;
            to.write_all(&content)
        })
    }
}
