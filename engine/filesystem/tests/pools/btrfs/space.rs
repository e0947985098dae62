//! Pools that grow, and pools that cannot.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::Path,
};

use turnpoint_filesystem::{Btrfs, Error, Filesystem, PoolOptions, Result};

use crate::fixture::{Host, MIB, Pool, SMALL, assert_mentions, new_id, sh};

const FIXED: PoolOptions = PoolOptions { max_bytes: Some(256 * MIB), ..SMALL };

fn no_space<T>(result: Result<T>) -> String {
    match result.map(drop) {
        Err(Error::NoSpace(message)) => message,
        other => panic!("expected NoSpace, got {other:?}"),
    }
}

/// The image's size, all of which must be reserved.
fn image_bytes(pool: &Pool) -> u64 {
    let image = fs::metadata(pool.host.state.join("pool.img")).unwrap();
    assert!(image.blocks() * 512 >= image.len());
    image.len()
}

/// Writes as a sandbox would, with the daemon looking in now and then.
fn write(pool: &Pool, path: &Path, size_bytes: u64) -> io::Result<()> {
    let mut file = File::create(path)?;
    let chunk = vec![1; MIB as usize];
    for written in 0..size_bytes / MIB {
        if written % 16 == 0 {
            assert!(matches!(pool.keep_headroom(), Ok(()) | Err(Error::NoSpace(_))));
        }
        file.write_all(&chunk)?;
    }
    Ok(())
}

#[test]
fn the_pool_grows_ahead_of_an_import_and_of_a_sandbox() {
    let pool = Host::new().open(SMALL);
    let instance =
        pool.start(pool.try_import(&pool.source("head -c 260M /dev/zero >big")).unwrap());
    write(&pool, &instance.path.join("more"), 150 * MIB).unwrap();
    instance.save();
    pool.keep_headroom().unwrap();
    let size_bytes = image_bytes(&pool);
    assert!((410 * MIB..900 * MIB).contains(&size_bytes), "{size_bytes}");
    pool.keep_headroom().unwrap();
    assert_eq!(image_bytes(&pool), size_bytes);
}

#[test]
fn a_trimmed_image_is_reserved_again() {
    let pool = Pool::new();
    sh(&pool.host.state, "fstrim pool; test $(du -m pool.img | cut -f1) -lt 200");
    pool.keep_headroom().unwrap();
    assert_eq!(image_bytes(&pool), 256 * MIB);
}

#[test]
fn a_full_pool_says_so_and_recovers_with_a_higher_limit() {
    let pool = Host::new().open(FIXED);
    let seed = pool.seed("echo saved >file");
    let instance = pool.start(seed);
    let filled = write(&pool, &instance.path.join("big"), 300 * MIB);
    assert_eq!(filled.unwrap_err().kind(), io::ErrorKind::StorageFull);
    assert!(pool.moved_since(instance.id, pool.mark(seed).unwrap()).unwrap());
    pool.flush(instance.id).unwrap();
    assert_mentions(&no_space(pool.keep_headroom()), &["is full", "256 MiB", "serve --pool-max"]);
    assert_eq!(image_bytes(&pool), 256 * MIB);

    // Snapshots need only metadata, so they go on until that is used up too.
    let failure = (0..5000).find_map(|round| {
        if round % 100 == 0 {
            let write = format!("printf %2000s >small{round}-$i");
            instance.sh(&format!("for i in {{1..100000}}; do {write} || break; done"));
        }
        pool.snapshot(instance.id, new_id()).err()
    });
    assert_mentions(
        &no_space(failure.map_or(Ok(()), Err)),
        &["cannot snapshot", "serve --pool-max"],
    );

    let larger = Btrfs::open(&pool.host.state, SMALL).unwrap();
    larger.keep_headroom().unwrap();
    instance.sh("seq 100000 >after");
    assert!(larger.differs(seed, instance.save()).unwrap());
    assert_eq!(pool.start(seed).sh("cat file"), "saved");
}

#[test]
fn an_import_that_does_not_fit_gives_its_space_back() {
    let pool = Host::new().open(FIXED);
    let message = no_space(pool.try_import(&pool.source("head -c 260M /dev/zero >big")));
    assert_mentions(&message, &["is full", "serve --pool-max"]);
    assert_eq!((pool.bases(), pool.snapshots().unwrap()), (0, vec![]));

    // Two of these do not fit, so the second needs the first's cached base gone.
    for _ in 0..2 {
        let snapshot = pool.try_import(&pool.source("head -c 130M /dev/zero >big")).unwrap();
        pool.remove_snapshot(snapshot).unwrap();
        assert_eq!(pool.bases(), 1);
    }
}

#[test]
fn a_full_host_disk_is_named() {
    let host = Host::with_disk(Some(300 * MIB));
    assert_mentions(
        &no_space(Btrfs::open(&host.state, PoolOptions::default())),
        &["4096 MiB", "free space"],
    );
    let tiny = PoolOptions { max_bytes: Some(MIB), ..SMALL };
    assert_mentions(&no_space(Btrfs::open(&host.state, tiny)), &["at least 256 MiB"]);
    assert_eq!(sh(&host.state, "ls -A"), "");

    let pool = host.open(SMALL);
    let message = no_space(pool.try_import(&pool.source("head -c 260M /dev/zero >big")));
    assert_mentions(&message, &["free space on that disk"]);
    assert_eq!(image_bytes(&pool), 256 * MIB);
}
