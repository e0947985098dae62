//! Which of a guest's pages an image has. Those that it lacks are zeros.

use std::{collections::BTreeMap, fs::File, io, ops::Range, os::unix::fs::FileExt};

use rustix::{
    fs::{SeekFrom, seek},
    io::Errno,
};
use serde::{Deserialize, Serialize};
use turnpoint_chunks::{CHUNK_BYTES, Origin};

/// Rising runs, each as its first page and its length.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pages(pub Vec<(usize, usize)>);

impl Pages {
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|&(first, count)| first..first + count)
    }

    /// The pages of a guest that has since written those of `diff`, with where each one is.
    pub fn after(&self, diff: &File) -> io::Result<(Self, Vec<Origin>)> {
        let mut origins = BTreeMap::from_iter(self.iter().zip((0..).map(Origin::Earlier)));
        let mut content = [0; CHUNK_BYTES];
        for page in written(diff)?.into_iter().flatten() {
            diff.read_exact_at(&mut content, (page * CHUNK_BYTES) as u64)?;
            match content == [0; CHUNK_BYTES] {
                true => origins.remove(&page),
                false => origins.insert(page, Origin::Source(page)),
            };
        }
        let mut runs = Vec::<(usize, usize)>::new();
        for &page in origins.keys() {
            match runs.last_mut() {
                Some((first, count)) if *first + *count == page => *count += 1,
                _ => runs.push((page, 1)),
            }
        }
        Ok((Self(runs), origins.into_values().collect()))
    }
}

/// The pages of a file that are no holes.
pub fn written(file: &File) -> io::Result<Vec<Range<usize>>> {
    let (mut ranges, mut end) = (Vec::new(), 0);
    loop {
        let start = match seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(ranges),
            other => other?,
        };
        end = seek(file, SeekFrom::Hole(start))?;
        ranges.push(start as usize / CHUNK_BYTES..(end as usize).div_ceil(CHUNK_BYTES));
    }
}

/// Whether an empty file's filesystem tells which pages were written, even with zeros. One that
/// compresses, or has huge pages, does not.
pub fn tells_holes_apart(trial: &File) -> io::Result<bool> {
    const PAGE: usize = 1025;
    trial.set_len((2 * PAGE * CHUNK_BYTES) as u64)?;
    trial.write_all_at(&[0; CHUNK_BYTES], (PAGE * CHUNK_BYTES) as u64)?;
    Ok(written(trial)?.into_iter().flatten().eq([PAGE]))
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    #[test]
    fn a_page_that_was_zeroed_is_not_taken_for_one_that_was_left_alone() {
        let file = || File::from(memfd_create("diff", MemfdFlags::CLOEXEC).unwrap());
        let (diff, earlier) = (file(), Pages(vec![(1, 3), (8, 1)]));
        assert!(tells_holes_apart(&file()).unwrap(), "this host forces huge pages");
        for (page, byte) in [(0, 7), (2, 0), (3, 7), (5, 0)] {
            diff.write_all_at(&[byte; CHUNK_BYTES], page * CHUNK_BYTES as u64).unwrap();
        }
        let (pages, origins) = earlier.after(&diff).unwrap();
        assert_eq!(serde_json::to_string(&pages).unwrap(), "[[0,2],[3,1],[8,1]]");
        assert_eq!(
            origins,
            [Origin::Source(0), Origin::Earlier(0), Origin::Source(3), Origin::Earlier(3)]
        );
    }
}
