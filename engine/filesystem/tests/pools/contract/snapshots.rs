use std::fs;

use turnpoint_filesystem::Filesystem;

use crate::fixture::{Pool, assert_mentions, new_id, sh};

#[test]
fn a_snapshot_keeps_buffered_writes_and_its_clones_are_independent() {
    let pool = Pool::new();
    let instance = pool.start(pool.seed("true"));
    instance.sh("seq 100000 >file");
    let snapshot = instance.save();
    instance.sh("echo later >file");
    let (first, second) = (pool.start(snapshot), pool.start(snapshot));
    first.sh("rm file");
    assert_eq!(second.sh("wc -l <file"), "100000");
    assert!(fs::write(pool.path_of(snapshot).join("file"), "x").is_err());
    assert_eq!(
        pool.tree(second.id).unwrap().volume.to_string(),
        second.sh("btrfs inspect-internal rootid .")
    );
}

#[test]
fn removal_can_be_repeated() {
    let pool = Pool::new();
    let snapshot = pool.try_import(&pool.source("touch x")).unwrap();
    let instance = pool.start(snapshot);
    instance.sh("btrfs subvolume create a; btrfs subvolume create a/b");
    assert_eq!(
        (pool.snapshots().unwrap(), pool.trees().unwrap()),
        (vec![snapshot], vec![instance.id])
    );
    for _ in 0..2 {
        pool.remove_snapshot(snapshot).unwrap();
        pool.remove_tree(instance.id).unwrap();
        assert_eq!((pool.snapshots().unwrap(), pool.trees().unwrap()), (vec![], vec![]));
    }
    assert!(pool.tree(instance.id).is_err());
}

#[test]
fn a_missing_or_writable_snapshot_is_not_cloned() {
    let pool = Pool::new();
    let snapshot = pool.try_import(&pool.source("touch x")).unwrap();
    sh(&pool.path_of(snapshot), "btrfs property set -ts . ro false");
    assert_mentions(
        &pool.clone_tree(snapshot, new_id()).unwrap_err().to_string(),
        &["made writable"],
    );
    pool.remove_snapshot(snapshot).unwrap();
    let missing = pool.clone_tree(snapshot, new_id()).unwrap_err().to_string();
    assert_mentions(&missing, &[&snapshot.to_string(), "No such file"]);
    assert_eq!(pool.trees().unwrap(), []);
}
