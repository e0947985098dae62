//! The end of a command's output, with both streams in the order that they were read.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use turnpoint_wire::{ByteBuf, init::Stream};

const CHUNK_BYTES: usize = 64 << 10;
/// What a chunk costs beyond its data, so that a flood of tiny ones is bounded too.
const CHUNK_OVERHEAD_BYTES: usize = 16;

#[derive(Default, Serialize, Deserialize)]
pub struct Output {
    chunks: VecDeque<Chunk>,
    /// How much has ever been written.
    end: u64,
    weight: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    pub stream: Stream,
    pub offset: u64,
    pub data: ByteBuf,
}

impl Chunk {
    pub fn end(&self) -> u64 {
        self.offset + self.data.len() as u64
    }
}

impl Output {
    pub fn end(&self) -> u64 {
        self.end
    }

    /// With its place, and none of its bytes.
    pub fn emptied(&self) -> Self {
        Self { end: self.end, ..Self::default() }
    }

    /// About how much memory it takes.
    pub fn weight(&self) -> usize {
        self.weight
    }

    pub fn push(&mut self, stream: Stream, data: ByteBuf) {
        let (offset, length) = (self.end, data.len());
        match self.chunks.back_mut() {
            _ if length == 0 => {}
            Some(last) if last.stream == stream && last.data.len() + length <= CHUNK_BYTES => {
                last.data.extend_from_slice(&data);
            }
            _ => {
                self.chunks.push_back(Chunk { stream, offset, data });
                self.weight += CHUNK_OVERHEAD_BYTES;
            }
        }
        self.end += length as u64;
        self.weight += length;
    }

    /// Drops old chunks that end by `read`, for as long as what is left weighs `keep` or more.
    pub fn trim(&mut self, keep: usize, read: u64) {
        while let Some(first) = self.chunks.front()
            && let rest = self.weight - first.data.len() - CHUNK_OVERHEAD_BYTES
            && rest >= keep
            && first.end() <= read
        {
            self.weight = rest;
            self.chunks.pop_front();
        }
    }

    /// The first bytes at or after `offset`.
    pub fn at(&self, offset: u64) -> Option<Chunk> {
        let chunk = self.chunks.get(self.chunks.partition_point(|chunk| chunk.end() <= offset))?;
        let offset = offset.max(chunk.offset);
        let data = chunk.data[(offset - chunk.offset) as usize..].to_vec().into();
        Some(Chunk { stream: chunk.stream, offset, data })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_output_goes_only_once_it_is_read() {
        let chunk =
            |stream, offset, text: &str| Some(Chunk { stream, offset, data: ByteBuf::from(text) });
        let mut output = Output::default();
        for (stream, text) in
            [(Stream::Stdout, "ab"), (Stream::Stdout, "c"), (Stream::Stderr, "de")]
        {
            output.push(stream, ByteBuf::from(text));
        }
        output.trim(2, 2);
        assert_eq!(output.at(1), chunk(Stream::Stdout, 1, "bc"));
        output.trim(2, 5);
        assert_eq!(output.at(1), chunk(Stream::Stderr, 3, "de"));
        assert_eq!((output.at(5), output.end()), (None, 5));
    }
}
