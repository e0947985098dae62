//! Making, finding and purging the pool.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command, thread, time::Duration};

use rustix::mount::UnmountFlags;
use turnpoint_filesystem::{Btrfs, Filesystem, Progress, is_btrfs, purge};
use turnpoint_model::Tenant;

use crate::fixture::{Host, Instance, Pool, SMALL, assert_mentions, new_id, sh};

fn loop_devices(state: &Path) -> usize {
    let listed = sh(Path::new("/"), "losetup --list --output BACK-FILE");
    listed.lines().filter(|file| file.contains(state.to_str().unwrap())).count()
}

#[test]
fn the_image_is_reserved_and_private() {
    let pool = Pool::new();
    let state = &pool.host.state;
    assert!(!is_btrfs(state) && is_btrfs(&state.join("pool/not/made/yet")));
    let image = fs::metadata(state.join("pool.img")).unwrap();
    assert_eq!(image.len(), SMALL.initial_bytes);
    assert!(image.blocks() * 512 >= image.len());
    assert_eq!(sh(state, "stat -c %a . pool pool.img | xargs"), "700 700 600");
    let options = sh(state, "findmnt -no OPTIONS pool");
    assert!(options.contains("noatime") && !options.contains(",discard"), "{options}");
}

#[test]
fn a_new_daemon_finds_the_pool_however_it_was_left() {
    let pool = Pool::new();
    let instance = pool.start(pool.seed("echo 1 >file"));
    let (id, file, sandbox) = (instance.id, instance.path.join("file"), instance.open("file"));
    let Pool { files, host } = pool;
    drop(files);
    let reopen = || {
        let btrfs = Btrfs::open(&host.state, SMALL).unwrap();
        assert!(btrfs.trees().unwrap().contains(&id));
        assert_eq!(sh(&host.state, "findmnt -n pool | wc -l"), "1");
        assert_eq!(loop_devices(&host.state), 1);
    };
    let unmount = || rustix::mount::unmount(host.state.join("pool"), UnmountFlags::DETACH).unwrap();

    sh(&host.state, "btrfs subvolume create pool/bases/00.partial");
    reopen();
    assert!(!host.state.join("pool/bases/00.partial").exists());

    unmount();
    reopen();
    // Each mounted filesystem numbers its subvolumes' devices anew.
    assert_eq!(fs::metadata(&file).unwrap().dev(), sandbox.metadata().unwrap().dev());

    drop(sandbox);
    for _ in 0..5 {
        unmount();
        reopen();
    }
    assert_eq!(fs::read(file).unwrap(), b"1\n");
}

#[test]
fn a_half_made_image_is_made_again() {
    let host = Host::new();
    fs::create_dir_all(&host.state).unwrap();
    fs::write(host.state.join("pool.img.partial"), "not btrfs").unwrap();
    let pool = host.open(SMALL);
    assert_eq!(
        sh(&pool.host.state, "echo * pool/*"),
        "pool pool.img pool/bases pool/snapshots pool/trees"
    );
}

#[test]
fn purge_leaves_nothing() {
    let pool = Pool::new();
    pool.seed("true");
    let Pool { files, host } = pool;
    drop(files);
    for _ in 0..2 {
        purge(&host.state).unwrap();
        assert_eq!(sh(&host.state, "ls -A"), "");
    }
    purge(&host.state.join("never-made")).unwrap();
    // udev, or another test's search, may have the device open for a moment.
    let gone = (0..3000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        loop_devices(&host.state) == 0
    });
    assert!(gone);
}

#[test]
fn a_state_directory_on_btrfs_is_used_directly() {
    let outer = Pool::new();
    sh(&outer.host.state, "mount -o remount,bind,strictatime pool");
    let state = outer.host.state.join("pool/inner");
    let inner = Btrfs::open(&state, SMALL).unwrap();
    assert_eq!(sh(&state, "ls -A"), "pool");

    let seed = new_id();
    inner
        .import(&Tenant::default(), &outer.source("echo x >file"), seed, &Progress::default())
        .unwrap();
    let (instance, mark) = (Instance::start(&inner, seed), inner.mark(seed).unwrap());
    inner.flush(instance.id).unwrap();
    inner.keep_headroom().unwrap();
    assert_eq!(inner.trees().unwrap(), [instance.id]);
    assert!(inner.diff(seed, instance.save()).unwrap().paths.is_empty());
    assert!(!inner.moved_since(instance.id, mark).unwrap());
    // This mount does keep atimes, so the "no" above is the crate's doing.
    instance.sh("cat file");
    assert!(inner.moved_since(instance.id, mark).unwrap());
    assert!(!inner.differs(seed, instance.save()).unwrap());

    drop(inner);
    purge(&state).unwrap();
    assert_eq!(sh(&state, "ls -A; btrfs subvolume list ."), "");
}

#[test]
fn a_missing_mkfs_is_named() {
    // `PATH` belongs to the whole process, so the test runs again in one of its own.
    const EMPTY_PATH: &str = "/no-programs-here";
    if std::env::var("PATH").is_ok_and(|path| path == EMPTY_PATH) {
        let host = Host::new();
        let error = Btrfs::open(&host.state, SMALL).err().unwrap();
        assert_mentions(&error.to_string(), &["mkfs.btrfs", "install btrfs-progs"]);
        assert_eq!(fs::read_dir(&host.state).unwrap().count(), 0);
    } else {
        let mut again = Command::new(std::env::current_exe().unwrap());
        let output = again
            .args(["--exact", "btrfs::pool::a_missing_mkfs_is_named"])
            .env("PATH", EMPTY_PATH)
            .output();
        assert_mentions(&String::from_utf8_lossy(&output.unwrap().stdout), &["ok. 1 passed"]);
    }
}
