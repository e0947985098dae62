//! The second witness: `moved_since`.

use std::{
    fs,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use turnpoint_filesystem::Filesystem;

use crate::fixture::{Mapping, Pool, new_id};

/// Beside busy neighbours, whose commits start and end transactions at any moment.
#[test]
fn a_write_just_after_a_clone_or_snapshot_is_seen_and_nothing_else_is() {
    let pool = Pool::new();
    let seed = pool.seed("echo 0 >file");
    let done = AtomicBool::new(false);
    let rounds = || {
        let mut head = seed;
        for round in 0..60 {
            let instance = pool.start(head);
            let file = instance.open("file");
            let mut mark = pool.mark(head).unwrap();
            for step in 0..2 {
                // Asking first would commit, and so hide a write that shared the mark's transaction.
                if round % 2 == 0 {
                    assert!(!pool.moved_since(instance.id, mark).unwrap(), "{round}.{step}");
                }
                file.write_at(&[round + step], 0).unwrap();
                assert!(pool.moved_since(instance.id, mark).unwrap(), "{round}.{step}");
                let old = std::mem::replace(&mut head, new_id());
                mark = pool.snapshot(instance.id, head).unwrap();
                assert_eq!(pool.mark(head).unwrap(), mark);
                assert!(pool.differs(old, head).unwrap(), "{round}.{step}");
            }
            assert!(!pool.moved_since(instance.id, mark).unwrap(), "{round}");
        }
    };
    rounds();
    thread::scope(|scope| {
        scope.spawn(|| {
            let neighbour = pool.start(seed);
            while !done.load(Ordering::Relaxed) {
                fs::write(neighbour.path.join("noise"), "x").unwrap();
                pool.flush(neighbour.id).unwrap();
            }
        });
        let outcomes = [scope.spawn(rounds), scope.spawn(rounds)].map(|thread| thread.join());
        done.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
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

#[test]
fn reading_leaves_it_still() {
    let pool = Pool::new();
    let seed = pool.seed("mkdir d; echo x >d/f; ln -s d/f link");
    let instance = pool.start(seed);
    instance.sh("ls -laR; cat link; exec 3<>d/f; mkdir d 2>&1 || true");
    assert!(!pool.moved_since(instance.id, pool.mark(seed).unwrap()).unwrap());
}

#[test]
fn every_store_through_a_lasting_mapping_is_seen() {
    let pool = Pool::new();
    let mut head =
        pool.seed("touch plain in-place; chattr +C in-place; seq 9000 | tee plain >in-place");
    let instance = pool.start(head);
    for name in ["plain", "in-place"] {
        let mapping = Mapping::of(&instance.open(name));
        for byte in b'a'..b'k' {
            mapping.store(byte);
            assert!(pool.moved_since(instance.id, pool.mark(head).unwrap()).unwrap());
            let old = std::mem::replace(&mut head, instance.save());
            assert!(pool.differs(old, head).unwrap());
            assert_eq!(fs::read(pool.path_of(head).join(name)).unwrap()[0], byte);
        }
    }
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
