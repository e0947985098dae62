//! The crate against a real filesystem. These tests need root, loop devices, btrfs-progs, GNU tar, xz
//! and zstd, and fail without them. With `TURNPOINT_TEST_ZFS`, the contract is tried under that dataset.

mod btrfs {
    mod archives;
    mod cache;
    mod import;
    mod particulars;
    mod pool;
    mod space;
}
mod contract {
    mod counter;
    mod diff;
    mod held;
    mod random;
    mod snapshots;
    mod streams;
}
mod fixture;
mod naive;
