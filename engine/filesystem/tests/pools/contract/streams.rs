//! A tree that is rebuilt from streams is the tree that was sent.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::PathBuf,
};

use rustix::fs::{Mode, OFlags};
use turnpoint_filesystem::stream::{self, Source};
use turnpoint_model::SnapshotId;

use super::random::mutate;
use crate::{
    fixture::{Pool, count, new_id, set_xattr},
    naive::{self, Exact},
};

/// Each file, with all of its names.
fn facts(pool: &Pool, snapshot: SnapshotId) -> BTreeMap<BTreeSet<PathBuf>, Exact> {
    let mut files = BTreeMap::new();
    for (path, found) in naive::walk(&pool.path_of(snapshot)) {
        files.entry(found.identity).or_insert((BTreeSet::new(), found.exact)).0.insert(path);
    }
    files.into_values().collect()
}

fn sent(pool: &Pool, source: Source, new: SnapshotId) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream::send(&**pool, source, new, &mut bytes).map(|()| bytes).unwrap()
}

fn received(pool: &Pool, onto: Option<SnapshotId>, mut bytes: &[u8]) -> SnapshotId {
    let to = new_id();
    stream::receive(&**pool, onto, to, &mut bytes).map(|()| to).unwrap()
}

#[test]
fn random_turns_arrive_exactly_one_by_one_and_all_at_once() {
    let seed = std::env::var("TURNPOINT_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (mut rng, pool) = (fastrand::Rng::with_seed(seed), Pool::new());
    let first = pool.seed(
        "for d in 1 2 3; do mkdir -p $d/e; for f in 1 2 3; do seq $d $((f * 900)) >$d/$f; ln $d/$f $d/e/$f; done; done
         ln 1/1 2/e/4; ln 2/2 3/4",
    );
    let mut chain = sent(&pool, Source::Nothing, first);
    let (mut head, mut copy, instance) = (first, received(&pool, None, &chain), pool.start(first));
    let first_copy = copy;
    for turn in 0..count(120, 6) {
        let mut paths = Vec::from_iter(
            naive::walk(&instance.path)
                .keys()
                .map(|it| instance.path.join(it.strip_prefix("/").unwrap())),
        );
        for _ in 0..rng.choice([2, 5, 20]).unwrap() {
            let _ = mutate(&mut rng, &instance.path, &mut paths);
        }
        let snapshot = instance.save();
        let bytes = sent(&pool, Source::Ancestor(std::mem::replace(&mut head, snapshot)), snapshot);
        copy = received(&pool, Some(copy), &bytes);
        chain.extend(bytes);
        assert_eq!(facts(&pool, copy), facts(&pool, head), "seed {seed}, turn {turn}");
    }
    assert_eq!(facts(&pool, received(&pool, None, &chain)), facts(&pool, head), "seed {seed}");
    let leap = sent(&pool, Source::Stranger(first_copy), head);
    assert_eq!(
        facts(&pool, received(&pool, Some(first), &leap)),
        facts(&pool, head),
        "seed {seed}"
    );
}

#[test]
fn only_what_changed_is_sent() {
    let pool = Pool::new();
    let mut head =
        pool.seed("head -c 3M /dev/urandom >big; ln big same; mkdir many; touch many/{1..200}");
    let (mut copy, instance) =
        (received(&pool, None, &sent(&pool, Source::Nothing, head)), pool.start(head));
    for script in [
        "echo x | dd of=big bs=1 seek=2000000 conv=notrunc status=none",
        "echo more >>big; mv same many/same",
        "fallocate -p -o 5000 -l 1M big; truncate -s 2500001 big",
        "truncate -s 6M big; chmod 4755 big; chmod 700 many",
    ] {
        instance.sh(script);
        let snapshot = instance.save();
        let bytes = sent(&pool, Source::Ancestor(std::mem::replace(&mut head, snapshot)), snapshot);
        assert!(bytes.len() < 9000, "{script}: {}", bytes.len());
        copy = received(&pool, Some(copy), &bytes);
        assert_eq!(facts(&pool, copy), facts(&pool, head), "{script}");
    }
    assert_eq!(stream::identity(&*pool, copy).unwrap(), stream::identity(&*pool, head).unwrap());
}

#[test]
fn two_imports_of_one_tree_have_one_identity_and_a_short_stream_leaves_nothing() {
    let pool = Pool::new();
    let [one, other, third] = ["1", "1", "2"].map(|text| {
        let source =
            pool.source(&format!("mkdir bin; echo {text} >bin/a; ln bin/a b; touch -d @5 b"));
        pool.try_import(&source).unwrap()
    });
    let [a, b, c] = [one, other, third].map(|it| stream::identity(&*pool, it).unwrap());
    assert!(a == b && a != c);

    let (whole, before) = (sent(&pool, Source::Nothing, one), pool.snapshots().unwrap().len());
    assert!(stream::receive(&*pool, None, new_id(), &mut &whole[..whole.len() - 1]).is_err());
    assert_eq!((pool.snapshots().unwrap().len(), pool.trees().unwrap()), (before, vec![]));
}

#[test]
fn a_file_inherits_nothing_on_arrival_and_keeps_its_capabilities() {
    const ACL: &[u8] = b"\x02\0\0\0\x01\0\x07\0\xff\xff\xff\xff\x02\0\x07\0\x09\0\0\0\x04\0\x05\0\xff\xff\xff\xff\x10\0\x07\0\xff\xff\xff\xff\x20\0\x05\0\xff\xff\xff\xff";
    let pool = Pool::new();
    let instance =
        pool.start(pool.seed("mkdir shared; chown :7 shared; chmod 2775 shared; echo 1 >tool"));
    set_xattr(&instance.path.join("shared"), "system.posix_acl_default", ACL);
    let old = instance.save();
    instance.sh("chown 3 tool; mv tool shared; touch shared/inheritor; mknod whiteout c 0 0");
    set_xattr(
        &instance.path.join("shared/tool"),
        "security.capability",
        &[&[0, 0, 0, 2, 1][..], &[0; 15]].concat(),
    );
    let new = instance.save();
    let copy = received(&pool, Some(old), &sent(&pool, Source::Ancestor(old), new));
    assert_eq!(facts(&pool, copy), facts(&pool, new));
}

#[test]
fn a_tree_of_any_depth_comes_and_goes() {
    let pool = Pool::new();
    let (first, depth) = (pool.seed("true"), count(6000, 300));
    let instance = pool.start(first);
    let mut directory = File::open(&instance.path).unwrap();
    for _ in 0..depth {
        rustix::fs::mkdirat(&directory, "d", Mode::RWXU).unwrap();
        directory =
            rustix::fs::openat(&directory, "d", OFlags::DIRECTORY, Mode::empty()).unwrap().into();
    }
    let deep = instance.save();
    let copy = received(&pool, Some(first), &sent(&pool, Source::Ancestor(first), deep));
    assert_eq!(stream::identity(&*pool, copy).unwrap(), stream::identity(&*pool, deep).unwrap());
    let back = received(&pool, Some(copy), &sent(&pool, Source::Stranger(deep), first));
    assert_eq!(facts(&pool, back), facts(&pool, first));
}
