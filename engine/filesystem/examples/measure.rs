//! Times each operation on a root tree, in a pool that it makes and then purges. As root:
//!
//! ```text
//! cargo run --release -p turnpoint-filesystem --example measure -- ROOTFS
//! ```

use std::{
    error::Error,
    fs,
    path::Path,
    time::{Duration, Instant},
};

use turnpoint_filesystem::{Btrfs, Filesystem, PoolOptions, Progress, purge};
use turnpoint_model::{HeldFile, Inode, Tenant};

const ROUNDS: usize = 21;

#[derive(Default)]
struct Times(Vec<(&'static str, Vec<Duration>)>);

impl Times {
    fn of<T>(&mut self, name: &'static str, operation: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = operation();
        let elapsed = start.elapsed();
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, times)) => times.push(elapsed),
            None => self.0.push((name, vec![elapsed])),
        }
        result
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let source = std::env::args_os().nth(1).ok_or("give a root tree: a directory or a tar")?;
    let state = tempfile::tempdir()?;
    let mut times = Times::default();
    let measured = measure(state.path(), source.as_ref(), &mut times);
    purge(state.path())?;
    for (name, mut times) in times.0 {
        times.sort();
        let median_ms = times[times.len() / 2].as_secs_f64() * 1000.0;
        println!("{median_ms:10.2} ms  {name} (median of {})", times.len());
    }
    measured
}

fn measure(state: &Path, source: &Path, times: &mut Times) -> Result<(), Box<dyn Error>> {
    let pool = times.of("make the pool", || Btrfs::open(state, PoolOptions::default()))?;
    let (tenant, progress, base) = (Tenant::default(), Progress::default(), new_id());
    times.of("import", || pool.import(&tenant, source, base, &progress))?;
    println!("{:?} files, {:?} bytes", progress.files, progress.bytes);
    let held: Vec<_> = (300..400).map(|n| HeldFile { inode: Inode(n), watched: false }).collect();
    for _ in 0..ROUNDS {
        times.of("import again", || pool.import(&tenant, source, new_id(), &progress))?;
        times.of("keep_headroom", || pool.keep_headroom())?;
        let (instance, snapshot, mark) = (new_id(), new_id(), pool.mark(base)?);
        let tree = times.of("clone_tree", || pool.clone_tree(base, instance))?;
        times.of("moved_since, untouched", || pool.moved_since(instance, mark))?;
        fs::write(tree.path.join("tmp/one"), [1; 8192])?;
        times.of("snapshot, one new file", || pool.snapshot(instance, snapshot))?;
        times.of("differs, one new file", || pool.differs(base, snapshot))?;
        times.of("diff, one new file", || pool.diff(base, snapshot))?;
        times.of("disturbed, 100 held files", || pool.disturbed(base, snapshot, &held))?;
    }

    let (instance, empty, full) = (new_id(), new_id(), new_id());
    let tree = pool.clone_tree(base, instance)?;
    let files = || (0..60_000).map(|number| tree.path.join(format!("tmp/{number}")));
    files().try_for_each(|file| fs::write(file, ""))?;
    pool.snapshot(instance, full)?;
    times.of("diff, 60,000 new files", || pool.diff(base, full))?;
    files().try_for_each(fs::remove_file)?;
    pool.snapshot(instance, empty)?;
    times.of("diff, 60,000 scratch files", || pool.diff(base, empty))?;
    Ok(())
}

fn new_id<T: From<[u8; 12]>>() -> T {
    std::array::from_fn(|_| fastrand::u8(..)).into()
}
