//! The crate against real btrfs. These tests need root, loop devices, btrfs-progs, GNU tar, xz and
//! zstd, and fail without them.

mod archives;
mod cache;
mod counter;
mod diff;
mod fixture;
mod held;
mod import;
mod naive;
mod pool;
mod random;
mod snapshots;
mod space;
