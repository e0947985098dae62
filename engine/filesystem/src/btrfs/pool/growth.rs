//! Decides when the image grows, and by how much.

use super::PoolOptions;

/// Left on the host's disk, for the catalog and process images.
const HOST_RESERVE_BYTES: u64 = 256 << 20;
/// btrfs can do little with a smaller addition.
const STEP_BYTES: u64 = 16 << 20;
/// btrfs refuses to resize to less.
pub const MIN_POOL_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub size_bytes: u64,
    /// Free for file data.
    pub available_bytes: u64,
    /// Given to neither data nor metadata yet. Metadata can run out while data has room, and
    /// buffered writes show here before they show as used.
    pub unallocated_bytes: u64,
    pub host_available_bytes: u64,
}

/// The size to grow to, if the pool should grow and can.
pub fn next_size(usage: Usage, options: PoolOptions) -> Option<u64> {
    let headroom = (options.initial_bytes.max(MIN_POOL_BYTES) / 2).max(usage.size_bytes / 8);
    let shortfall = headroom
        .saturating_sub(usage.available_bytes)
        .max((headroom / 2).saturating_sub(usage.unallocated_bytes));
    if shortfall == 0 {
        return None;
    }
    let allowed = options.max_bytes.unwrap_or(u64::MAX).saturating_sub(usage.size_bytes);
    let affordable = usage.host_available_bytes.saturating_sub(HOST_RESERVE_BYTES);
    let growth = (shortfall + headroom / 2).min(allowed).min(affordable) / STEP_BYTES * STEP_BYTES;
    (growth > 0).then_some(usage.size_bytes + growth)
}

/// The size to grow to when file data has left no room for a snapshot or a removal.
pub fn emergency_size(size_bytes: u64, options: PoolOptions) -> Option<u64> {
    let most = options.max_bytes.unwrap_or(u64::MAX).saturating_add(4 * STEP_BYTES);
    Some(size_bytes + STEP_BYTES).filter(|size| *size <= most)
}

pub fn is_at_limit(size_bytes: u64, max_bytes: u64) -> bool {
    max_bytes.saturating_sub(size_bytes) < STEP_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_growth_table() {
        const PLENTY: u64 = 1 << 30;
        // In MiB.
        for (size, available, unallocated, host, max, expected) in [
            (4096, 2048, 1024, PLENTY, None, None),
            (4096, 1024, 1024, PLENTY, None, Some(6144)),
            (4096, 3000, 0, PLENTY, None, Some(6144)),
            (65536, 4096, 4096, PLENTY, None, Some(73728)),
            (4096, 0, 0, PLENTY, Some(4608), Some(4608)),
            (4096, 0, 0, PLENTY, Some(4096), None),
            (4096, 0, 0, PLENTY, Some(1024), None),
            (4096, 0, 0, 768, None, Some(4608)),
            (4096, 0, 0, 260, None, None),
        ] {
            let usage = Usage {
                size_bytes: size << 20,
                available_bytes: available << 20,
                unallocated_bytes: unallocated << 20,
                host_available_bytes: host << 20,
            };
            let max_bytes = max.map(|max: u64| max << 20);
            let next = next_size(usage, PoolOptions { max_bytes, ..PoolOptions::default() });
            assert_eq!(next.map(|bytes| bytes >> 20), expected, "{usage:?}");
        }
    }
}
