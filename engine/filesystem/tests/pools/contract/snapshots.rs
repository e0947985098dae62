use crate::fixture::{Pool, new_id};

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
}

#[test]
fn removal_can_be_repeated() {
    let pool = Pool::new();
    let snapshot = pool.try_import(&pool.source("touch x")).unwrap();
    let instance = pool.start(snapshot);
    assert_eq!(
        (pool.snapshots().unwrap(), pool.trees().unwrap()),
        (vec![snapshot], vec![instance.id])
    );
    for _ in 0..2 {
        pool.remove_snapshot(snapshot).unwrap();
        pool.remove_tree(instance.id).unwrap();
        assert_eq!((pool.snapshots().unwrap(), pool.trees().unwrap()), (vec![], vec![]));
    }
    assert!(pool.tree(instance.id).is_err() && pool.clone_tree(snapshot, new_id()).is_err());
}
