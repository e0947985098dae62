//! A process's mappings, and every page that is its own.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use blake3::Hasher;

use super::{handle, objects::Objects};
use crate::{Facts, content, system::Task};

pub const SUBJECT: &str = "memory";
const PAGE_BYTES: u64 = 4096;
/// Of those in `smaps`: locked, not copied by a fork, wiped by one, and left out of core dumps.
const KEPT_FLAGS: [&str; 4] = ["lo", "dc", "wf", "dd"];

struct Mapping {
    range: Range<u64>,
    /// Where it ended before others were joined to it. `map_files` knows it by that.
    first_end: u64,
    access: String,
    /// Its device and inode, and its offset there.
    file: Option<(String, u64)>,
    has_own_pages: bool,
}

impl Mapping {
    fn link(&self, process: Task) -> String {
        process.path(&format!("map_files/{:x}-{:x}", self.range.start, self.first_end))
    }
}

pub fn describe(
    pid: i32,
    process: Task,
    volatile: &[Range<u64>],
    objects: &mut Objects,
    facts: &mut Facts,
) -> io::Result<()> {
    let pages = Pages::open(process, volatile)?;
    for mapping in mappings(process)? {
        let Range { start, end } = mapping.range;
        let subject = format!("process {pid} mapping at {start:x}");
        let mut text = format!("to {end:x}; {}", mapping.access);
        if let Some((_, offset)) = mapping.file {
            let file = objects.file(&handle(&mapping.link(process))?, &subject)?;
            text += &format!("; offset {offset:x}; {file}");
        }
        facts.state(subject, text);
        facts.state(format!("process {pid} {SUBJECT} at {start:x}"), pages.digest(&mapping)?);
    }
    Ok(())
}

/// One digest of all its own pages.
pub fn digest(process: Task) -> io::Result<String> {
    let pages = Pages::open(process, &[])?;
    let digests: io::Result<String> =
        mappings(process)?.iter().map(|it| pages.digest(it)).collect();
    Ok(content::of_bytes(digests?.as_bytes()))
}

/// With alike neighbours joined, since the kernel joins them only when it can.
fn mappings(process: Task) -> io::Result<Vec<Mapping>> {
    let hex = |text: &str| u64::from_str_radix(text, 16).map_err(io::Error::other);
    let mut all: Vec<Mapping> = Vec::new();
    for line in process.text("smaps")?.lines() {
        match (&line.split_whitespace().collect::<Vec<_>>()[..], all.last_mut()) {
            (["Anonymous:" | "Swap:", kib, ..], Some(last)) => last.has_own_pages |= *kib != "0",
            (["VmFlags:", flags @ ..], Some(last)) => {
                last.access.extend(KEPT_FLAGS.into_iter().filter(|flag| flags.contains(flag)))
            }
            ([range, access, offset, device, inode, ..], _) if !range.ends_with(':') => {
                let (start, end) = range.split_once('-').unwrap_or_default();
                let file = (format!("{device} {inode}"), hex(offset)?);
                all.push(Mapping {
                    range: hex(start)?..hex(end)?,
                    first_end: hex(end)?,
                    access: format!("{access} "),
                    file: (*device != "00:00").then_some(file),
                    has_own_pages: false,
                });
            }
            _ => {}
        }
    }
    all.dedup_by(|next, last| {
        let length = last.range.end - last.range.start;
        let file_goes_on = last.file.clone().map(|(file, offset)| (file, offset + length));
        let joins = (last.range.end, &last.access, &file_goes_on)
            == (next.range.start, &next.access, &next.file);
        if joins {
            last.range.end = next.range.end;
            last.has_own_pages |= next.has_own_pages;
        }
        joins
    });
    Ok(all)
}

struct Pages<'a> {
    process: Task,
    map: File,
    memory: File,
    /// What the kernel writes whenever a thread moves to another processor.
    volatile: &'a [Range<u64>],
}

impl<'a> Pages<'a> {
    fn open(process: Task, volatile: &'a [Range<u64>]) -> io::Result<Self> {
        let (map, memory) =
            (File::open(process.path("pagemap"))?, File::open(process.path("mem"))?);
        Ok(Self { process, map, memory, volatile })
    }

    /// A page that has what it began with, a file's or zeros, counts as never written.
    fn digest(&self, mapping: &Mapping) -> io::Result<String> {
        const BATCH: u64 = 4096;
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        const OF_A_FILE: u64 = 1 << 61;
        let (mut hasher, mut page) = (Hasher::new(), [0; PAGE_BYTES as usize]);
        let file = mapping.file.as_ref().filter(|_| mapping.has_own_pages);
        let file =
            file.map(|(_, offset)| File::open(mapping.link(self.process)).map(|it| (it, *offset)));
        let file = file.transpose()?;
        let (first, end) = (mapping.range.start / PAGE_BYTES, mapping.range.end / PAGE_BYTES);
        for batch in (first..end).step_by(BATCH as usize).take_while(|_| mapping.has_own_pages) {
            let mut entries = vec![0; 8 * BATCH.min(end - batch) as usize];
            self.map.read_exact_at(&mut entries, 8 * batch)?;
            for (number, &entry) in (batch..).zip(entries.as_chunks().0) {
                let (entry, address) = (u64::from_ne_bytes(entry), number * PAGE_BYTES);
                if entry & PRESENT_OR_SWAPPED == 0 || entry & OF_A_FILE != 0 {
                    continue;
                }
                self.memory.read_exact_at(&mut page, address)?;
                for range in self.volatile {
                    let within = |at: u64| at.saturating_sub(address).min(PAGE_BYTES) as usize;
                    page[within(range.start)..within(range.end)].fill(0);
                }
                let mut original = [0; PAGE_BYTES as usize];
                if let Some((file, offset)) = &file {
                    file.read_at(&mut original, offset + address - mapping.range.start)?;
                }
                if page != original {
                    hasher.update(&address.to_le_bytes()).update(&page);
                }
            }
        }
        Ok(content::finish(&hasher))
    }
}
