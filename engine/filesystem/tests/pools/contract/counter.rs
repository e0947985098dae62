//! The second witness: `moved_since`.

use std::{
    fs,
    os::unix::fs::FileExt,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use crate::fixture::{Mapping, Pool, count, new_id, zfs};

/// Beside busy neighbours, whose commits start and end transactions at any moment.
#[test]
fn a_write_just_after_a_clone_or_snapshot_is_seen_and_nothing_else_is() {
    let pool = Pool::new();
    let seed = pool.seed("echo 0 >file");
    let done = AtomicBool::new(false);
    let rounds = || {
        let mut head = seed;
        for round in 0..count(60, 8) as u8 {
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
                match zfs() {
                    Some(_) => pool.remove_snapshot(neighbour.save()).unwrap(),
                    None => pool.flush(neighbour.id).unwrap(),
                }
            }
        });
        let outcomes = [scope.spawn(rounds), scope.spawn(rounds)].map(|thread| thread.join());
        done.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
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
    let mut head = pool
        .seed("touch plain in-place; chattr +C in-place || true; seq 9000 | tee plain >in-place");
    let instance = pool.start(head);
    for name in ["plain", "in-place"] {
        let mapping = Mapping::of(&instance.open(name));
        for byte in (b'a'..).take(count(10, 3)) {
            mapping.store(byte);
            assert!(pool.moved_since(instance.id, pool.mark(head).unwrap()).unwrap());
            let old = std::mem::replace(&mut head, instance.save());
            assert!(pool.differs(old, head).unwrap());
            assert_eq!(fs::read(pool.path_of(head).join(name)).unwrap()[0], byte);
        }
    }
}
