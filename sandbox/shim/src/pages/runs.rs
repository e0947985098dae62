//! A set of pages, each with its place in a file.

use std::{collections::BTreeMap, ops::Range};

use super::PAGE;

/// Pages that follow each other both in memory and in a file of the image.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    pub address: u64,
    pub pages: usize,
    pub chunk: usize,
}

#[derive(Clone, Default)]
pub struct Runs(BTreeMap<u64, Run>);

impl Run {
    pub fn range(&self) -> Range<u64> {
        self.address..self.address + self.pages as u64 * PAGE
    }

    /// The part of it that is inside a range.
    pub fn within(&self, range: &Range<u64>) -> Option<Self> {
        let (address, end) = (self.address.max(range.start), self.range().end.min(range.end));
        (address < end).then(|| Self {
            address,
            pages: ((end - address) / PAGE) as usize,
            chunk: self.chunk + ((address - self.address) / PAGE) as usize,
        })
    }
}

impl Runs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn runs(&self) -> impl Iterator<Item = Run> {
        self.0.values().copied()
    }

    /// It must overlap none that is there.
    pub fn insert(&mut self, run: Run) {
        self.0.insert(run.address, run);
    }

    pub fn first_within(&self, range: &Range<u64>) -> Option<Run> {
        let before = self.0.range(..=range.start).next_back();
        let mut near = before.into_iter().chain(self.0.range(range.start + 1..).take(1));
        near.find_map(|(_, run)| run.within(range))
    }

    pub fn take(&mut self, range: &Range<u64>) -> Vec<Run> {
        let mut taken = Vec::new();
        while let Some(part) = self.first_within(range)
            && let Some((_, &whole)) = self.0.range(..=part.address).next_back()
        {
            self.0.remove(&whole.address);
            let rest = [0..range.start, range.end..u64::MAX].map(|side| whole.within(&side));
            rest.into_iter().flatten().for_each(|run| self.insert(run));
            taken.push(part);
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(runs: impl IntoIterator<Item = Run>) -> Vec<(u64, usize)> {
        let each = |run: Run| (run.address / PAGE..).zip(run.chunk..).take(run.pages);
        runs.into_iter().flat_map(each).collect()
    }

    #[test]
    fn taking_any_range_leaves_each_other_page_with_its_chunk() {
        let runs = [(1, 3, 10), (4, 1, 7), (7, 4, 20)].map(|(page, pages, chunk)| Run {
            address: page * PAGE,
            pages,
            chunk,
        });
        for (start, end) in (0..13).flat_map(|start| (start..13).map(move |end| (start, end))) {
            let mut pending = Runs::default();
            runs.into_iter().for_each(|run| pending.insert(run));
            let taken = pending.take(&(start * PAGE..end * PAGE));
            let expected = pages(runs).into_iter().partition(|it| (start..end).contains(&it.0));
            assert_eq!((pages(taken), pages(pending.runs())), expected, "{start}..{end}");
        }
    }
}
