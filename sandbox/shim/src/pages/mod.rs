//! The pages of a process image, and where in memory each belongs.

mod dirty;
mod map;
mod runs;

pub use dirty::{fill_from_parent, has_soft_dirty};
pub use map::Map;
pub use runs::{Run, Runs};

pub const PAGE: u64 = turnpoint_chunks::CHUNK_BYTES as u64;
