//! The steps that give an old file a new one's data. Blocks that the two share on disk are not read.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use rustix::{fs::SeekFrom, io::Errno};

use super::steps::{MAX_DATA_BYTES, Step};
use crate::sys;

const BLOCK_BYTES: u64 = 4096;
/// Reading this much takes no longer than finding out where it lies.
const SMALL_BYTES: u64 = 64 << 10;
/// The flags of `linux/fiemap.h` that leave an address exact: last, merged and shared.
const PLAIN: u32 = 0x1 | 0x1000 | 0x2000;
const UNWRITTEN: u32 = 0x800;

/// Data, and how far it lies on the disk from its offset in the file, if that is known.
type Extent = (Range<u64>, Option<u64>);

/// Neighbouring blocks go in one step, wherever extents begin and end, so equal files give equal steps.
#[derive(Default)]
struct Run {
    range: Range<u64>,
    /// Empty for zeros.
    data: Vec<u8>,
}

pub fn patch(
    old: Option<&File>,
    new: &File,
    emit: &mut dyn FnMut(Step) -> io::Result<()>,
) -> io::Result<()> {
    let (old_size, size) =
        (old.map_or(Ok(0), |it| it.metadata().map(|it| it.len()))?, new.metadata()?.len());
    if size < old_size {
        emit(Step::Resize(size))?;
    }
    let (mut run, mut length, mut before, mut after) =
        (Run::default(), old_size, Vec::new(), Vec::new());
    let doubted = match size {
        ..=SMALL_BYTES => Vec::from_iter(Some(0..size)),
        _ => differing(&old.map_or(Ok(Vec::new()), extents)?, &extents(new)?),
    };
    for range in doubted {
        let end = range.end.min(size);
        for start in (range.start..end).step_by(MAX_DATA_BYTES as usize) {
            let window = start..end.min(start + MAX_DATA_BYTES);
            read(old, old_size, &window, &mut before)?;
            read(Some(new), size, &window, &mut after)?;
            let blocks =
                before.chunks(BLOCK_BYTES as usize).zip(after.chunks(BLOCK_BYTES as usize));
            for ((_, block), at) in
                blocks.zip(window.step_by(BLOCK_BYTES as usize)).filter(|((a, b), _)| a != b)
            {
                let is_zero = block.iter().all(|&byte| byte == 0);
                if at != run.range.end || at % MAX_DATA_BYTES == 0 || is_zero != run.data.is_empty()
                {
                    std::mem::replace(&mut run, Run { range: at..at, data: Vec::new() })
                        .finish(emit)?;
                }
                run.range.end += block.len() as u64;
                if !is_zero {
                    run.data.extend_from_slice(block);
                    length = length.max(run.range.end);
                }
            }
        }
    }
    run.finish(emit)?;
    if length < size { emit(Step::Resize(size)) } else { Ok(()) }
}

impl Run {
    fn finish(self, emit: &mut dyn FnMut(Step) -> io::Result<()>) -> io::Result<()> {
        match (self.range.end - self.range.start, self.data.is_empty()) {
            (0, _) => Ok(()),
            (length, true) => emit(Step::Clear(self.range.start, length)),
            (_, false) => emit(Step::Write(self.range.start, &self.data)),
        }
    }
}

/// What is past its end reads as zeros.
fn read(file: Option<&File>, size: u64, window: &Range<u64>, to: &mut Vec<u8>) -> io::Result<()> {
    to.clear();
    to.resize((window.end - window.start) as usize, 0);
    let present = size.min(window.end).saturating_sub(window.start) as usize;
    file.map_or(Ok(()), |file| file.read_exact_at(&mut to[..present], window.start))
}

/// In order.
fn extents(file: &File) -> io::Result<Vec<Extent>> {
    let (mut all, mut next) = (Vec::new(), 0);
    loop {
        let found = match sys::extents::after(file, next) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => return data_ranges(file),
            other => other?,
        };
        let Some(last) = found.last() else { return Ok(all) };
        all.extend(found.iter().filter(|it| it.flags & UNWRITTEN == 0).map(|it| {
            let shift = (it.flags & !PLAIN == 0).then(|| it.physical.wrapping_sub(it.logical));
            (it.logical.max(next)..it.logical + it.length, shift)
        }));
        if last.logical + last.length <= next {
            return Ok(all);
        }
        next = last.logical + last.length;
    }
}

/// ZFS says only where the holes are.
fn data_ranges(file: &File) -> io::Result<Vec<Extent>> {
    let mut all: Vec<Extent> = Vec::new();
    loop {
        match rustix::fs::seek(file, SeekFrom::Data(all.last().map_or(0, |it| it.0.end))) {
            Err(Errno::NXIO) => return Ok(all),
            start => all.push((start?..rustix::fs::seek(file, SeekFrom::Hole(start?))?, None)),
        }
    }
}

/// All but where both have holes, or the same data. They are whole blocks, in order.
fn differing(old: &[Extent], new: &[Extent]) -> Vec<Range<u64>> {
    let mut bounds = Vec::from_iter(old.iter().chain(new).flat_map(|it| [it.0.start, it.0.end]));
    bounds.sort_unstable();
    bounds.dedup();
    let at = |extents: &[Extent], offset: u64| {
        let next = extents.get(extents.partition_point(|it| it.0.end <= offset));
        next.filter(|it| it.0.start <= offset).map(|it| it.1)
    };
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for pair in bounds.windows(2) {
        let (before, after) = (at(old, pair[0]), at(new, pair[0]));
        if before != after || before == Some(None) {
            let blocks = pair[0] - pair[0] % BLOCK_BYTES..pair[1].next_multiple_of(BLOCK_BYTES);
            match ranges.last_mut() {
                Some(last) if last.end >= blocks.start => last.end = blocks.end,
                _ => ranges.push(blocks),
            }
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_holes_and_data_at_one_address_are_passed_over() {
        let blocks = |range: Range<u64>| range.start * BLOCK_BYTES..range.end * BLOCK_BYTES;
        let old = [(blocks(0..4), Some(1)), (blocks(6..7), None), (blocks(9..10), Some(2))];
        let new = [
            (blocks(0..1), Some(1)),
            (blocks(1..2), Some(7)),
            (blocks(2..5), Some(1)),
            (blocks(6..7), None),
        ];
        assert_eq!(differing(&old, &new), [1..2, 4..5, 6..7, 9..10].map(blocks));
    }
}
