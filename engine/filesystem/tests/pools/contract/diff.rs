use std::{fs, os::unix::fs::FileExt};

use turnpoint_model::{MAX_LISTED_PATHS, PathChangeKind, SnapshotId, printable};

use crate::fixture::{Pool, count, set_xattr, zfs};

const SEED: &str =
    "echo old >old; printf aaaaaaaa >small; seq 9000 >large; mkfifo fifo; ln -s old link
    touch in-place; chattr +C in-place || true; seq 9000 >in-place; mkdir -p d/e; echo x >d/e/f
    truncate -s 1M sparse; echo x >>sparse; touch -d @5 old small large in-place";

/// Such as `+/added ~/modified -/removed`.
fn summary(pool: &Pool, old: SnapshotId, new: SnapshotId) -> String {
    let diff = pool.diff(old, new).unwrap();
    assert_eq!(pool.differs(old, new).unwrap(), !diff.paths.is_empty());
    let words = diff.paths.iter().map(|change| {
        let sign = match change.kind {
            PathChangeKind::Added => '+',
            PathChangeKind::Modified => '~',
            PathChangeKind::Removed => '-',
        };
        format!("{sign}{}", printable(&change.path))
    });
    words.collect::<Vec<_>>().join(" ")
}

#[test]
fn each_kind_of_change() {
    let pool = Pool::new();
    let seed = pool.seed(SEED);
    let on_btrfs = [
        ("fallocate -n -l 1M old; touch -d @5 old", "~/old"),
        ("btrfs subvolume create d/nested", "~/d"),
    ];
    let everywhere = [
        ("echo x >t; sync t; rm t", ""),
        ("mkdir -p a/b; echo x >a/b/c; mv a z; rm -r z", ""),
        ("exec 3<>fifo; echo x >&3; read -u 3", ""),
        ("touch -a old; touch d", ""),
        ("mv old t; mv t old; mv d t; mv t d", ""),
        ("ln old t; rm t; chmod +x small; chmod -x small", ""),
        ("printf b 1<>small; touch -d @5 small", "~/small"),
        ("printf b 1<>large; touch -d @5 large", "~/large"),
        ("printf b 1<>in-place; touch -d @5 in-place", "~/in-place"),
        (
            "dd if=/dev/zero of=large bs=4k count=1 oflag=direct conv=notrunc; touch -d @5 large",
            "~/large",
        ),
        ("fallocate -p -o 4096 -l 4096 large; touch -d @5 large", "~/large"),
        ("fallocate -p -l 1M large; touch -d @5 large", "~/large"),
        ("head -c 8 /dev/zero 1<>small; touch -d @5 small", "~/small"),
        ("chmod 600 sparse; chmod 644 sparse", ""),
        ("truncate -s 0 large; truncate -r in-place large; touch -d @5 large", "~/large"),
        ("cp --reflink=auto large t; mv t small", "~/small"),
        ("touch -d @5.000000001 old; touch -h link", "~/link ~/old"),
        ("chmod 700 . d fifo", "~/ ~/d ~/fifo"),
        ("chown 12 old; chgrp -h 34 link", "~/link ~/old"),
        ("chattr +d old", "~/old"),
        ("ln old twin", "~/old +/twin"),
        ("mv old d/new", "+/d/new -/old"),
        ("mv d g; echo y >>g/e/f", "-/d +/g ~/g/e/f"),
        ("echo x >>old; rm old", "-/old"),
        ("rm -r d", "-/d -/d/e -/d/e/f"),
        ("rm -r d; mkdir -p d/e; touch d/e/g", "~/d ~/d/e -/d/e/f +/d/e/g"),
        ("rm old; mkdir old; ln -sfn small link", "~/link ~/old"),
        (r"touch $'a\nb' $'\xff\xfe' ./-rf", r"+/-rf +/a\nb +/\xff\xfe"),
    ];
    for (script, expected) in
        everywhere.into_iter().chain(on_btrfs.into_iter().filter(|_| zfs().is_none()))
    {
        let instance = pool.start(seed);
        instance.sh(script);
        // ZFS logs no write to a FIFO, which changes nothing that is kept.
        let moved = pool.moved_since(instance.id, pool.mark(seed).unwrap()).unwrap();
        assert!(moved || zfs().is_some() && script.contains("3<>fifo"), "{script}");
        assert_eq!(summary(&pool, seed, instance.save()), expected, "{script}");
        pool.remove_tree(instance.id).unwrap();
    }
}

/// Each of these attributes fills a leaf, so removing one leaves no rewritten leaf in its place.
#[test]
fn extended_attributes() {
    let pool = Pool::new();
    let instance = pool.start(pool.seed(SEED));
    let (path, names) = (instance.path.join("old"), ["user.a", "user.b", "user.c", "user.d"]);
    let mut head = instance.save();
    let mut step = |what: String, expected| {
        let old = std::mem::replace(&mut head, instance.save());
        assert_eq!(summary(&pool, old, head), expected, "{what}");
    };
    for (byte, expected) in [(1, "~/old"), (1, ""), (2, "~/old")] {
        for name in names {
            set_xattr(&path, name, &[byte; 3900]);
            step(format!("{name} set to {byte}"), expected);
        }
    }
    for name in names {
        rustix::fs::removexattr(&path, name).unwrap();
        step(format!("{name} removed"), "~/old");
    }
}

/// ZFS keeps it in a hidden file.
#[test]
fn the_largest_extended_attribute() {
    let pool = Pool::new();
    let instance = pool.start(pool.seed("touch file"));
    let mut head = instance.save();
    for byte in [1, 2] {
        set_xattr(&instance.path.join("file"), "user.a", &vec![byte; count(3900, 60_000)]);
        let old = std::mem::replace(&mut head, instance.save());
        assert_eq!(summary(&pool, old, head), "~/file");
    }
}

#[test]
fn a_file_with_no_name_is_no_change() {
    let pool = Pool::new();
    let instance = pool.start(pool.seed(SEED));
    let before = instance.save();
    let nameless = instance.open("large");
    instance.sh("rm large");
    let unlinked = instance.save();
    assert_eq!(summary(&pool, before, unlinked), "-/large");
    nameless.write_at(b"x", 0).unwrap();
    assert_eq!(summary(&pool, unlinked, instance.save()), "");
}

#[test]
fn a_reused_inode_number_is_another_file() {
    let pool = Pool::new();
    let seed = pool.seed("touch -d @5 last");
    let first = pool.start(seed);
    let number = first.inode("last");
    first.sh("rm last");
    let second = pool.start(first.save());
    let reuse = format!(
        "for n in {{1..999}}; do : >t$n; done
        mv \"$(find . -inum {number})\" last; touch -d @5 last; rm t[0-9]*"
    );
    second.sh(if zfs().is_some() { &reuse } else { "touch -d @5 last" });
    assert_eq!(second.inode("last"), number);
    assert_eq!(summary(&pool, seed, second.save()), "~/last");
}

#[test]
fn paths_longer_than_the_kernel_takes() {
    let pool = Pool::new();
    let name = "d".repeat(200);
    let descend = format!("for _ in {{1..30}}; do mkdir -p {name}; cd {name}; done");
    let seed = pool.seed(&descend);
    let instance = pool.start(seed);
    instance.sh(&format!("{descend}; echo 1 >leaf"));
    assert_eq!(
        summary(&pool, seed, instance.save()),
        format!("+{}/leaf", format!("/{name}").repeat(30))
    );
}

/// Past about 60 such names in one directory, btrfs stores the rest as extended references.
#[test]
fn a_file_with_many_long_names() {
    let pool = Pool::new();
    let long = "n".repeat(240);
    let seed = pool.seed(&format!("touch f; for i in {{100..199}}; do ln f {long}$i; done"));
    let instance = pool.start(seed);
    instance.sh(&format!("mv {long}199 {long}200"));
    assert_eq!(summary(&pool, seed, instance.save()), format!("-/{long}199 +/{long}200"));
}

#[test]
fn one_change_in_a_flood_of_scratch_files() {
    let pool = Pool::new();
    let seed = pool.seed(SEED);
    let instance = pool.start(seed);
    for round in 0..count(60_000, 3000) {
        fs::File::create(instance.path.join("t")).unwrap();
        fs::remove_file(instance.path.join("t")).unwrap();
        if round == count(41_234, 2000) {
            instance.sh("echo kept >>old");
        }
    }
    let new = instance.save();
    assert_eq!(summary(&pool, seed, new), "~/old");
    assert_eq!(pool.diff(seed, new).unwrap().files, [instance.inode("old")].into());
}

#[test]
fn a_long_list_is_cut_and_the_rest_counted() {
    let pool = Pool::new();
    let seed = pool.seed("mkdir many");
    let instance = pool.start(seed);
    let count = MAX_LISTED_PATHS + 500;
    instance.sh(&format!("cd many; seq {count} | xargs touch"));
    let full = instance.save();
    let diff = pool.diff(seed, full).unwrap();
    assert_eq!(
        (diff.paths.len(), diff.paths_omitted, diff.files.len()),
        (MAX_LISTED_PATHS, 500, count)
    );
    assert!(diff.paths.is_sorted());

    // Whole leaves go with these, in the middle of a tree of several levels.
    instance.sh("cd many; seq 3000 5999 | xargs rm");
    let thinned = pool.diff(full, instance.save()).unwrap();
    assert_eq!((thinned.paths.len(), thinned.files.len()), (3000, 3000));
    assert!(thinned.paths.iter().all(|change| change.kind == PathChangeKind::Removed));
}

#[test]
fn snapshots_in_the_wrong_order_are_refused() {
    let pool = Pool::new();
    let seed = pool.seed(SEED);
    let instance = pool.start(seed);
    instance.sh("rm old");
    assert!(pool.differs(instance.save(), seed).is_err());
    assert!(!pool.differs(seed, seed).unwrap());
}

#[test]
fn a_modified_file_is_listed_under_every_name() {
    let pool = Pool::new();
    let seed = pool.seed("mkdir a b c; echo x >a/f; ln a/f b/f; ln a/f c/f; rm c/f");
    let instance = pool.start(seed);
    instance.sh("echo y >>a/f");
    assert_eq!(summary(&pool, seed, instance.save()), "~/a/f ~/b/f");
}

#[test]
fn forks_are_compared_with_their_source_at_once() {
    let pool = Pool::new();
    let seed = pool.seed("touch file");
    let instance = pool.start(seed);
    instance.sh("rm file");
    let new = instance.save();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..8).for_each(|_| assert!(pool.differs(seed, new).unwrap())));
        }
    });
}
