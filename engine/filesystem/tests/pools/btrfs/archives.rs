//! Archives that are broken, or that try to get out.

use std::{fs, path::PathBuf};

use tar::{
    Builder,
    EntryType::{self, Directory, Link, Regular, Symlink},
    Header,
};

use crate::{
    fixture::{Pool, assert_mentions, sh},
    naive,
};

/// Names go in pax records, which the `tar` crate writes without checking.
fn archive(pool: &Pool, entries: &[(EntryType, &str, &str)]) -> PathBuf {
    let mut builder = Builder::new(Vec::new());
    for (kind, path, target) in entries {
        builder
            .append_pax_extensions([("path", path.as_bytes()), ("linkpath", target.as_bytes())])
            .unwrap();
        let data = if *kind == Regular { path.as_bytes() } else { b"" };
        let mut header = Header::new_ustar();
        header.set_entry_type(*kind);
        header.set_mode(0o777);
        header.set_uid(5);
        header.set_gid(5);
        header.set_size(data.len() as u64);
        header.set_cksum();
        builder.append(&header, data).unwrap();
    }
    let path = pool.source("true").join("root.tar");
    fs::write(&path, builder.into_inner().unwrap()).unwrap();
    path
}

#[test]
fn an_entry_that_escapes_is_refused_by_name() {
    let pool = Pool::new();
    let outside = pool.source("echo secret >victim");
    let before = naive::exact(&outside);
    let absolute = outside.to_str().unwrap();
    let relative = &format!("{}{absolute}", [".."; 30].join("/"));
    let victim = &format!("{relative}/victim");
    for entries in [
        &[(Regular, victim.as_str(), "")][..],
        &[(Directory, "a", ""), (Directory, "a/../..", "")],
        &[(Symlink, "s", absolute), (Regular, "s/victim", "")],
        &[(Symlink, "s", relative), (Regular, "s/victim", "")],
        &[(Symlink, "s", relative), (Directory, "s/new/deeper", "")],
        &[(Symlink, "t", absolute), (Symlink, "s", "t"), (Symlink, "s/new", "x")],
        &[
            (Symlink, "s", "."),
            (Regular, "s/a", ""),
            (Symlink, "s/s", absolute),
            (Regular, "s/b", ""),
        ],
        &[(Link, "hard", victim)],
        &[(Link, "hard", &format!("{absolute}/victim"))],
        &[(Symlink, "s", absolute), (Link, "hard", "s/victim")],
        &[(Directory, "d", ""), (Symlink, "d", absolute)],
        &[(Symlink, "/", absolute)],
    ] {
        let (_, culprit, _) = entries.last().unwrap();
        assert_mentions(
            &pool.refusal(&archive(&pool, entries)),
            &[&format!("entry \"{culprit}\"")],
        );
        assert_eq!(naive::exact(&outside), before, "{entries:?}");
    }
}

#[test]
fn names_that_only_look_like_escapes_stay_inside() {
    let pool = Pool::new();
    let outside = pool.source("echo secret >victim");
    let before = naive::exact(&outside);
    let victim = &format!("{}/victim", outside.display());
    let entries = [
        (Regular, victim.as_str(), ""),
        (Symlink, "file", victim),
        (Link, "twin", "file"),
        (Regular, "file", ""),
        (Link, "file", "./file"),
        (Symlink, "directory", outside.to_str().unwrap()),
        (Directory, "directory", ""),
        (Directory, "usr/lib", ""),
        (Symlink, "opt/lib", "../usr/lib"),
        (Regular, "opt/lib/new/x", ""),
    ];
    let root = pool.path_of(pool.try_import(&archive(&pool, &entries)).unwrap());
    assert_eq!(naive::exact(&outside), before);
    assert_eq!(
        sh(&root, &format!("cat .{victim} file usr/lib/new/x")),
        format!("{victim}fileopt/lib/new/x")
    );
    assert_eq!(sh(&root, "stat -c %F twin directory"), "symbolic link\ndirectory");
}

#[test]
fn broken_archives_are_refused() {
    let pool = Pool::new();
    let files = pool.source(
        "head -c 20480 /dev/urandom >a; echo b >b; tar -cf whole a b; touch empty; seq 900 >text; gzip -k text
        head -c 10240 /dev/zero >no-entries; head -c 9000 whole >in-data; head -c 20992 whole >between
        head -c 21000 whole >in-header; head -c 100 whole >in-first-header
        for z in gzip xz zstd; do $z <whole | head -c 9000 >half.$z; $z <whole | head -c -2 >nearly.$z; done
        tar --owner=x:70000 -cf big-owner b; truncate -s 1M holes; tar --format=posix -Scf pax-sparse holes",
    );
    for (names, expected) in [
        ("empty no-entries", "empty"),
        ("text text.gz in-first-header", "not a tar archive"),
        ("in-data between in-header", "truncated or corrupt at \"a\""),
        ("half.gzip half.xz half.zstd nearly.gzip nearly.xz nearly.zstd", "truncated"),
        ("big-owner", "ids above 65535"),
        ("pax-sparse", "unpack the archive"),
    ] {
        for name in names.split(' ') {
            let message = pool.refusal(&files.join(name));
            assert_mentions(message.split_once("root tree").unwrap().1, &[expected]);
            assert!(!message.contains(char::is_control), "{message:?}");
        }
    }
    let endless_name = archive(&pool, &[(Directory, &"n".repeat(2 << 20), "")]);
    assert_mentions(&pool.refusal(&endless_name), &["over 1 MiB"]);
}
