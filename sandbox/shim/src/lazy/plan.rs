//! Chooses the pages that can wait, and takes them out of an instance's copy of an image.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io::{self, Write},
    ops::Range,
    path::Path,
};

use prost::Message;
use turnpoint_chunks::{FileId, OpenImage};

use super::{
    PAGE,
    pending::{Pending, Run},
};
use crate::criu::entries;

/// Memory waits in whole huge pages, since touching any part of one may bring in all of it.
const BLOCK: u64 = 2 << 20;
/// A sparser block is cheap to restore, and may be a thread's stack.
const DENSE_PAGES: usize = 256;
const CHUNKS_AT_ONCE: usize = 256;
/// CRIU's flag for pages that are in the file.
const PRESENT: u32 = 1 << 2;

pub struct LeftOut {
    /// In the sandbox.
    pub pid: i32,
    pub file: FileId,
    /// Those that the pages are in.
    pub mappings: Vec<Range<u64>>,
    pub pending: Pending,
}

#[derive(Message)]
struct Head {
    #[prost(uint32, required, tag = "1")]
    pages_id: u32,
}

#[derive(Clone, Message)]
struct Pages {
    #[prost(uint64, required, tag = "1")]
    address: u64,
    #[prost(uint32, required, tag = "2")]
    short_count: u32,
    #[prost(uint32, optional, tag = "4")]
    flags: Option<u32>,
    #[prost(uint64, optional, tag = "5")]
    count: Option<u64>,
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
    let files = image.files().map(|(id, name, chunks)| (name.to_owned(), (id, chunks)));
    let files = BTreeMap::from_iter(files);
    let mut plain = plain_mappings(copy, files.keys())?;
    let mut all = Vec::new();
    for name in files.keys().filter(|name| name.starts_with("pagemap-")) {
        let map = fs::read(copy.join(name))?;
        let listed = entries::split(&map)?;
        let Some((head, listed)) = listed.split_first() else { continue };
        let pages_name = format!("pages-{}.img", Head::decode(*head)?.pages_id);
        let Some(&(file, chunks)) = files.get(&pages_name) else { continue };
        if copy.join(&pages_name).exists() {
            continue;
        }
        let runs = runs(listed, chunks)?;
        let (pid, mappings) =
            pid_in(name, "pagemap-").and_then(|pid| plain.remove_entry(&pid)).unwrap_or_default();
        let mut left_out = LeftOut { pid, file, mappings, pending: Pending::default() };
        let mut now = Pending::default();
        runs.iter().for_each(|(run, _)| now.insert(*run));
        left_out.choose(&mut now);

        let mut new_map = map[..entries::MAGIC_BYTES].to_vec();
        entries::push(&mut new_map, head);
        let (mut pages, mut content) = (File::create_new(copy.join(pages_name))?, Vec::new());
        for (whole, entry) in runs {
            for run in now.take(&whole.range()) {
                let (address, count) = (run.address, run.pages as u64);
                let entry =
                    Pages { address, short_count: count as u32, count: Some(count), ..entry };
                entries::push(&mut new_map, &entry.encode_to_vec());
                let end = run.chunk + run.pages;
                for first in (run.chunk..end).step_by(CHUNKS_AT_ONCE) {
                    content.clear();
                    let some = first..end.min(first + CHUNKS_AT_ONCE);
                    image.read(file, some, &mut content).map_err(io::Error::other)?;
                    pages.write_all(&content)?;
                }
            }
        }
        fs::write(copy.join(name), new_map)?;
        all.extend((!left_out.pending.is_empty()).then_some(left_out));
    }
    Ok(all)
}

impl LeftOut {
    /// Takes its pages from those that are to be restored now.
    fn choose(&mut self, now: &mut Pending) {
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

fn runs(listed: &[&[u8]], chunks: usize) -> io::Result<Vec<(Run, Pages)>> {
    let (mut runs, mut chunk, mut are_present) = (Vec::new(), 0, true);
    for entry in listed {
        let entry = Pages::decode(*entry)?;
        let pages = entry.count.unwrap_or(entry.short_count.into()) as usize;
        are_present &= entry.flags.is_some_and(|it| it & PRESENT != 0) && entry.address % PAGE == 0;
        runs.push((Run { address: entry.address, pages, chunk }, entry));
        chunk += pages;
    }
    match are_present && chunk == chunks {
        true => Ok(runs),
        false => Err(io::Error::other("this CRIU lays its pages out in an unknown way")),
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
