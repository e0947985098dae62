use std::os::unix::fs::FileExt;

use crate::fixture::{Pool, assert_mentions, new_id, sh};

#[test]
fn a_tree_is_a_subvolume_and_goes_with_those_inside_it() {
    let pool = Pool::new();
    let instance = pool.start(pool.seed("true"));
    let volume = pool.tree(instance.id).unwrap().volume;
    assert_eq!(volume.to_string(), instance.sh("btrfs inspect-internal rootid ."));
    assert!(std::fs::write(pool.path_of(instance.save()).join("file"), "x").is_err());
    instance.sh("btrfs subvolume create a; btrfs subvolume create a/b");
    pool.remove_tree(instance.id).unwrap();
    assert!(!instance.path.exists());
}

#[test]
fn asking_about_one_tree_leaves_a_neighbours_writes_in_memory() {
    let pool = Pool::new();
    let seed = pool.seed("echo 0 >file");
    let (asked, neighbour, mark) = (pool.start(seed), pool.start(seed), pool.mark(seed).unwrap());
    neighbour.open("file").write_at(&vec![1; 1 << 20], 0).unwrap();
    let is_buffered = || neighbour.sh("filefrag -v file").contains("delalloc");
    assert!(is_buffered());
    assert!(!pool.moved_since(asked.id, mark).unwrap());
    assert!(is_buffered());
    assert!(pool.moved_since(neighbour.id, mark).unwrap());
    assert!(!is_buffered());
}

/// btrfs edits a new snapshot, read-only or not, to drop such files.
#[test]
fn an_open_deleted_file_does_not_move_a_clone() {
    let pool = Pool::new();
    let instance = pool.start(pool.seed("seq 9000 >file"));
    let _open = instance.open("file");
    instance.sh("rm file");
    let snapshot = instance.save();
    let (clone, mark) = (pool.start(snapshot), pool.mark(snapshot).unwrap());
    assert!(!pool.moved_since(instance.id, mark).unwrap());
    assert!(!pool.moved_since(clone.id, mark).unwrap());
    assert!(!pool.differs(snapshot, instance.save()).unwrap());
    assert!(!pool.differs(snapshot, clone.save()).unwrap());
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
