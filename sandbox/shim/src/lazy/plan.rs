//! Chooses the pages that can wait, and takes them out of an instance's copy of an image.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    ops::Range,
    path::Path,
};

use prost::Message;
use turnpoint_chunks::{FileId, OpenImage};

use crate::{
    criu::entries,
    pages::{Map, Runs},
};

/// Memory waits in whole huge pages, since touching any part of one may bring in all of it.
const BLOCK: u64 = 2 << 20;
/// A sparser block is cheap to restore, and may be a thread's stack.
const DENSE_PAGES: usize = 256;

pub struct LeftOut {
    /// In the sandbox.
    pub pid: i32,
    pub file: FileId,
    /// Those that the pages are in.
    pub mappings: Vec<Range<u64>>,
    pub pending: Runs,
}

#[derive(Message)]
struct Memory {
    #[prost(message, repeated, tag = "14")]
    mappings: Vec<Mapping>,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64, tag = "1")]
    start: u64,
    #[prost(uint64, tag = "2")]
    end: u64,
    #[prost(int32, tag = "5")]
    protection: i32,
    #[prost(int32, tag = "6")]
    flags: i32,
    #[prost(uint32, tag = "7")]
    status: u32,
    /// A bit for each `madvise` that it has had.
    #[prost(uint64, tag = "9")]
    advice: u64,
}

impl Mapping {
    /// Private, anonymous and writable; not locked, and no different in a child.
    fn is_plain(&self) -> bool {
        let (regular_and_anonymous, heap) = (1 | 1 << 9, 1 << 5);
        let harmless =
            1 << libc::MADV_HUGEPAGE | 1 << libc::MADV_NOHUGEPAGE | 1 << libc::MADV_DONTDUMP;
        self.status & !heap == regular_and_anonymous
            && self.flags & !libc::MAP_NORESERVE == libc::MAP_PRIVATE | libc::MAP_ANONYMOUS
            && self.protection == libc::PROT_READ | libc::PROT_WRITE
            && self.advice & !harmless == 0
    }
}

/// Writes each file of pages that `copy` lacks.
pub fn complete(copy: &Path, image: &mut OpenImage) -> io::Result<Vec<LeftOut>> {
    let names = Vec::from_iter(image.names().map(String::from));
    let (mut plain, mut all) = (plain_mappings(copy, names.iter())?, Vec::new());
    for name in names.iter().filter(|name| name.starts_with(Map::PREFIX)) {
        let map = Map::parse(&fs::read(copy.join(name))?)?;
        let path = copy.join(&map.pages_name);
        let Some((file, chunks)) = image.find(&map.pages_name).filter(|_| !path.exists()) else {
            continue;
        };
        let (pid, mappings) =
            pid_in(name, Map::PREFIX).and_then(|pid| plain.remove_entry(&pid)).unwrap_or_default();
        let mut left_out = LeftOut { pid, file, mappings, pending: Runs::default() };
        let (mut now, mut pages) = (map.all_pages(chunks)?, File::create_new(path)?);
        left_out.choose(&mut now);
        now.runs().try_for_each(|run| run.copy(image, file, &mut pages))?;
        fs::write(copy.join(name), map.encode(now.runs()))?;
        all.extend((!left_out.pending.is_empty()).then_some(left_out));
    }
    Ok(all)
}

impl LeftOut {
    /// Takes its pages from those that are to be restored now.
    fn choose(&mut self, now: &mut Runs) {
        self.mappings.retain(|mapping| {
            let mut is_used = false;
            let mut rest = mapping.start.next_multiple_of(BLOCK)..mapping.end / BLOCK * BLOCK;
            while let Some(next) = now.first_within(&rest) {
                let start = next.address / BLOCK * BLOCK;
                let block = now.take(&(start..start + BLOCK));
                let is_dense = block.iter().map(|run| run.pages).sum::<usize>() >= DENSE_PAGES;
                let side = if is_dense { &mut self.pending } else { &mut *now };
                block.into_iter().for_each(|run| side.insert(run));
                (is_used, rest.start) = (is_used || is_dense, start + BLOCK);
            }
            is_used
        });
    }
}

/// By pid. One that two processes have at the same address is left to CRIU, which shares the pages
/// that they had shared since a fork.
fn plain_mappings<'a>(
    copy: &Path,
    names: impl Iterator<Item = &'a String>,
) -> io::Result<HashMap<i32, Vec<Range<u64>>>> {
    let (mut all, mut owners) = (HashMap::<_, Vec<_>>::new(), HashMap::<_, u32>::new());
    for (pid, name) in names.filter_map(|name| Some((pid_in(name, "mm-")?, name))) {
        let mappings =
            entries::read::<Memory>(&copy.join(name))?.into_iter().flat_map(|it| it.mappings);
        for mapping in mappings.filter(Mapping::is_plain) {
            *owners.entry(mapping.start).or_default() += 1;
            all.entry(pid).or_default().push(mapping.start..mapping.end);
        }
    }
    all.values_mut().for_each(|mappings| mappings.retain(|it| owners[&it.start] == 1));
    Ok(all)
}

fn pid_in(name: &str, prefix: &str) -> Option<i32> {
    name.strip_prefix(prefix)?.strip_suffix(".img")?.parse().ok()
}
