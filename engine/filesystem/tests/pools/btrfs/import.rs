//! What an import keeps, adds and refuses.

use std::{
    fs,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
};

use crate::{
    fixture::{MIB, Mount, Pool, assert_mentions, set_xattr, sh},
    naive,
};

/// `cap_dac_override,cap_fowner=ep`, whose bits spell a newline.
const CAPABILITIES: [u8; 20] = [1, 0, 0, 2, b'\n', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

/// The part of the test's tree that making it a root leaves alone.
fn kept(root: &Path) -> Vec<(PathBuf, naive::Exact)> {
    naive::exact(&root.join("app")).into_iter().collect()
}

#[test]
fn directories_and_archives_keep_everything() {
    let pool = Pool::new();
    let source = pool.source(
        r"mkdir -p app/d app/empty; cd app; seq 90000 >d/large; echo x >su; touch none $'\xff\n'$(printf %0120d 0)
        chown 65535:34 su; chmod 6755 su; ln su d/twin; chown 7:8 d; chmod 3770 d; ln -s /etc/passwd link
        chown -h 1:2 link; mkfifo -m 640 fifo; truncate -s 3M holes; echo x >>holes; truncate -s 6M holes
        touch -h -d @1000000000.123456789 su link d",
    );
    set_xattr(&source.join("app/su"), "security.capability", &CAPABILITIES);
    set_xattr(&source.join("app/d"), "user.k", b"\0\n\xff");
    let expected = kept(&source);
    drop(UnixListener::bind(source.join("app/socket")).unwrap());
    sh(&source, "mknod app/device c 1 3; ln app/device app/same-device; touch -r app/su app/d");

    let archives = pool.source(&format!(
        "tar --format=posix --xattrs --xattrs-include='*' -C {} -cf plain .
        gzip -1 <plain >gzip; xz -0 <plain >xz; zstd <plain >zstd
        (head -c 5000 plain | gzip; tail -c +5001 plain | gzip; head -c 900 /dev/zero) >padded-members",
        source.display()
    ));
    let archives = fs::read_dir(archives).unwrap().map(|entry| entry.unwrap().path());
    for source in archives.chain([source]) {
        let root = pool.path_of(pool.try_import(&source).unwrap());
        assert_eq!(kept(&root), expected, "{source:?}");
        assert_eq!(sh(&root, "test app/su -ef app/d/twin; stat -c %Y app/d"), "1000000000");
    }
}

#[test]
fn holes_and_long_paths_survive() {
    let pool = Pool::new();
    let name = "d".repeat(200);
    let source = pool.source(&format!(
        "mkdir tree; cd tree; truncate -s 300M holes; echo end >>holes; truncate -s 400M holes
        (for _ in {{1..30}}; do mkdir {name}; cd {name}; done; echo deep >leaf); tar -Scf ../gnu.tar ."
    ));
    for source in [source.join("tree"), source.join("gnu.tar")] {
        let root = pool.path_of(pool.try_import(&source).unwrap());
        let script = "du -m holes | cut -f1; stat -c %s holes; tail -c +$((300 * 1024 * 1024 + 1)) holes | head -c 4
            find . -mindepth 31 -execdir cat {} +";
        let script = format!("PATH=/usr/bin:/bin; {script}");
        assert_eq!(sh(&root, &script), format!("1\n{}\nend\ndeep", 400 * MIB), "{source:?}");
    }
}

#[test]
fn the_tree_is_made_ready_to_be_a_root() {
    let pool = Pool::new();
    let source = pool.source("chmod 700 .; mkdir -p proc/1 dev/null; touch sys dev/stale");
    let root = pool.path_of(pool.try_import(&source).unwrap());
    let listing =
        sh(&root, r"find . -printf '%p %y %m %l\n' | sed 's/ $//' | LC_ALL=C sort | paste -sd,");
    let expected = ". d 755,./dev d 755,./dev/.empty d 755,./dev/fd l 777 /proc/self/fd,\
        ./dev/full f 644,./dev/init f 644,./dev/null f 644,./dev/ptmx l 777 pts/ptmx,\
        ./dev/pts d 755,./dev/random f 644,./dev/shm d 1777,./dev/stderr l 777 /proc/self/fd/2,\
        ./dev/stdin l 777 /proc/self/fd/0,./dev/stdout l 777 /proc/self/fd/1,./dev/tty f 644,\
        ./dev/urandom f 644,./dev/zero f 644,./etc d 755,./etc/hosts f 644,./proc d 755,\
        ./sys d 755,./tmp d 1777";
    assert_eq!(listing, expected);
    assert_mentions(&sh(&root, "cat etc/hosts"), &["127.0.0.1\tlocalhost"]);

    let own = pool.source("mkdir -m 700 etc tmp; echo mine >etc/hosts; touch tmp/kept");
    let root = pool.path_of(pool.try_import(&own).unwrap());
    assert_eq!(sh(&root, "cat etc/hosts tmp/kept; stat -c %a tmp"), "mine\n700");
}

#[test]
fn making_a_root_follows_no_symlink_out() {
    let pool = Pool::new();
    // Under `/tmp` it would be behind one of the links.
    let folder = tempfile::tempdir_in("/var/tmp").unwrap();
    let outside = folder.path().to_owned();
    sh(&outside, "touch precious");
    let links =
        format!("for name in dev proc sys tmp etc; do ln -s {} $name; done", outside.display());
    assert_mentions(&pool.refusal(&pool.source(&links)), &["\"etc\" does not lead to a directory"]);

    let source = pool.source(&format!("{links}; mkdir -p .{}", outside.display()));
    let root = pool.path_of(pool.try_import(&source).unwrap());
    assert_eq!(
        sh(&root, &format!("ls .{}; stat -c %F dev", outside.display())),
        "hosts\ndirectory"
    );
    assert_eq!(sh(&outside, "ls -A"), "precious");
}

#[test]
fn other_mounts_are_left_out() {
    let pool = Pool::new();
    let source = pool.source("touch own");
    let _mount = Mount::tmpfs(source.join("mounted"), MIB);
    sh(&source, "touch mounted/foreign");
    let root = pool.path_of(pool.try_import(&source).unwrap());
    assert_eq!(sh(&root, "find own mounted"), "own\nmounted");
}

#[test]
fn unusable_sources_are_refused() {
    let pool = Pool::new();
    let sources = pool.source(
        "mkdir empty big-owner; touch big-owner/file; chown 0:65536 big-owner/file; mkfifo fifo",
    );
    for (source, expected) in [
        (sources.join("missing"), "No such file"),
        (sources.join("empty"), "it is empty"),
        (sources.join("fifo"), "neither a directory nor a tar archive"),
        (
            sources.join("big-owner"),
            "\"file\" is owned by 0:65536, but ids above 65535 cannot be mapped",
        ),
        (pool.host.scratch.path().to_owned(), "contains the state directory"),
        (pool.host.state.clone(), "contains the state directory"),
        (pool.host.state.join("pool"), "contains the state directory"),
    ] {
        assert_mentions(&pool.refusal(&source), &[source.to_str().unwrap(), expected]);
    }

    let alias = Mount(pool.source("true"));
    rustix::mount::mount_bind(pool.host.state.parent().unwrap(), &alias.0).unwrap();
    assert_mentions(&pool.refusal(&alias.0), &["contains the state directory"]);
}
