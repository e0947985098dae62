//! A source is copied once, and again only when it has changed.

use std::{path::Path, sync::atomic::Ordering, thread};

use turnpoint_filesystem::{Btrfs, Filesystem, Progress};
use turnpoint_model::Tenant;

use crate::fixture::{Pool, SMALL, new_id, sh};

/// How many files and bytes an import copied.
fn copied(files: &dyn Filesystem, tenant: &str, source: &Path) -> (u64, u64) {
    let progress = Progress::default();
    files.import(&Tenant(tenant.parse().unwrap()), source, new_id(), &progress).unwrap();
    (progress.files.load(Ordering::Relaxed), progress.bytes.load(Ordering::Relaxed))
}

#[test]
fn a_base_is_shared_within_a_tenant_and_outlives_the_daemon() {
    let pool = Pool::new();
    let source = pool.source("mkdir d; echo 1234 >d/f; tar -cf d.tar d");
    for source in [source.join("d.tar"), source.join("d")] {
        let first = copied(&*pool, "a", &source);
        assert!(first.0 > 0 && first.1 == 5, "{first:?}");
        assert_eq!(copied(&*pool, "a", &source), (0, 0));
        assert_eq!(copied(&Btrfs::open(&pool.host.state, SMALL).unwrap(), "a", &source), (0, 0));
        assert_eq!(copied(&*pool, "b", &source), first);
    }
}

#[test]
fn any_change_to_the_source_is_imported() {
    let pool = Pool::new();
    let source = pool.source("mkdir d; echo 0 >d/f; touch -d @5 d/f");
    for change in
        ["true", "echo 1 1<>d/f; touch -d @5 d/f", "chmod 600 d/f", "mv d/f d/g", "rm d/g"]
    {
        sh(&source, change);
        let root = pool.path_of(pool.try_import(&source).unwrap());
        let look = r"find d -type f -printf '%p %m ' ; cat d/* 2>/dev/null || true";
        assert_eq!(sh(&root, look), sh(&source, look), "{change}");
    }
}

#[test]
fn concurrent_imports_make_one_copy() {
    let pool = Pool::new();
    let source = pool.source("seq 500 | xargs touch");
    let mut files = thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| copied(&*pool, "a", &source).0))
            .map(|thread| thread.join().unwrap())
    });
    files.sort();
    assert_eq!((files, pool.bases()), ([0, 0, 0, 500], 1));
    for snapshot in pool.snapshots().unwrap() {
        assert_eq!(sh(&pool.path_of(snapshot), "ls [0-9]* | wc -l"), "500");
    }
}

#[test]
fn the_least_recently_used_base_goes_first() {
    let pool = Pool::new();
    let source = pool.source("touch f");
    for tenant in 0..17 {
        copied(&*pool, &tenant.to_string(), &source);
        assert_eq!(copied(&*pool, "0", &source), (0, 0));
    }
    assert_eq!(pool.bases(), 16);
    assert_eq!((copied(&*pool, "2", &source), copied(&*pool, "1", &source)), ((0, 0), (1, 0)));
}
