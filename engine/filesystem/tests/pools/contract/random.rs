//! Random turns, judged both by the crate and by a naive walk. `TURNPOINT_TEST_SEED` picks others.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fs::{self, File, Permissions},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, PermissionsExt, lchown, symlink},
    },
    path::{Path, PathBuf},
};

use fastrand::Rng;
use rustix::fs::{CWD, FileType, Mode, RenameFlags, XattrFlags};
use turnpoint_model::{HeldFile, Inode, PathChange, PathChangeKind};

use crate::{
    fixture::{Pool, count},
    naive::{self, Exact, Found, Identity},
};

type Walk = BTreeMap<PathBuf, Found>;
/// A directory, and a name in it. The root has none.
type Link = Option<(Identity, OsString)>;

#[test]
fn the_crate_agrees_with_a_naive_walk() {
    let seed = std::env::var("TURNPOINT_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut rng = Rng::with_seed(seed);
    let pool = Pool::new();
    // Inline data spreads these over many leaves, most of which a turn does not rewrite.
    let mut head =
        pool.seed("for d in {1..8}; do mkdir $d; for f in {1..20}; do seq 400 >$d/$f; done; done");
    let mut instance = pool.start(head);
    let mut old = naive::walk(&pool.path_of(head));
    let mut outcomes = BTreeSet::new();
    for turn in 0..count(200, 60) {
        let context = format!("seed {seed}, turn {turn}");
        if rng.u8(..4) == 0 {
            pool.remove_tree(instance.id).unwrap();
            instance = pool.start(head);
        }
        let mut paths: Vec<_> =
            old.keys().map(|path| instance.path.join(path.strip_prefix("/").unwrap())).collect();
        for _ in 0..rng.choice([1, 1, 2, 5, 20]).unwrap() {
            // Many picks make no sense, such as a directory moved into itself.
            let _ = mutate(&mut rng, &instance.path, &mut paths);
            if rng.u8(..20) == 0 {
                pool.remove_snapshot(instance.save()).unwrap();
            }
        }
        let moved = pool.moved_since(instance.id, pool.mark(head).unwrap()).unwrap();
        let snapshot = instance.save();
        let new = naive::walk(&pool.path_of(snapshot));
        assert_eq!(exact(&new), naive::exact(&instance.path), "{context}");

        let expected = Expected::between(&old, &new);
        let diff = pool.diff(head, snapshot).unwrap();
        assert_eq!(diff.paths, expected.paths(), "{context}");
        assert_eq!(diff.files, expected.files, "{context}");
        let differs = pool.differs(head, snapshot).unwrap();
        assert_eq!(differs, !diff.paths.is_empty(), "{context}");
        assert!(exact(&old) == exact(&new) || (differs && moved), "{context}");

        for file in old
            .values()
            .filter(|file| rng.usize(..count(1, 8) * if file.is_directory { 1 } else { 8 }) == 0)
        {
            for watched in [false, true] {
                let held = [HeldFile { inode: Inode(file.identity.0), watched }];
                let disturbed = pool.disturbed(head, snapshot, &held).unwrap().is_some();
                let expected = expected.disturbed.contains(&file.identity)
                    || (watched && expected.stirred_directories.contains(&file.identity));
                assert_eq!(disturbed, expected, "{context}: {held:?}");
                outcomes.insert((differs, disturbed));
            }
        }
        pool.remove_snapshot(std::mem::replace(&mut head, snapshot)).unwrap();
        old = new;
    }
    assert_eq!(outcomes, [(false, false), (true, false), (true, true)].into());
}

fn exact(walk: &Walk) -> BTreeMap<PathBuf, Exact> {
    walk.iter().map(|(path, file)| (path.clone(), file.exact.clone())).collect()
}

pub fn mutate(rng: &mut Rng, root: &Path, paths: &mut Vec<PathBuf>) -> io::Result<()> {
    let [path, other] = [(); 2].map(|()| paths[rng.usize(1..paths.len())].clone());
    // Following a link could lead out of the tree.
    let is_direct = |path: &Path| {
        path.ancestors().skip(1).take_while(|above| *above != root).all(|above| !above.is_symlink())
    };
    if !is_direct(&path) || !is_direct(&other) {
        return Ok(());
    }
    let is_directory =
        |path: &Path| path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    let directory = if is_directory(&other) { &other } else { other.parent().unwrap() };
    let fresh =
        directory.join(OsStr::from_bytes(rng.choice([&b"a"[..], b"b", b"c\n", b"\xff"]).unwrap()));
    paths.push(fresh.clone());
    let kind = path.symlink_metadata()?.file_type();
    let xattr = rng.choice(["trusted.a", "trusted.b"]).unwrap();
    match rng.u8(..18) {
        0..=1 => File::create_new(fresh)?.write_all_at(&rng.u64(..).to_le_bytes(), rng.u64(..9000)),
        2 => fs::create_dir(fresh),
        3 => symlink("nowhere", fresh),
        4 => Ok(rustix::fs::mknodat(CWD, fresh, FileType::Fifo, Mode::RUSR, 0)?),
        5 => fs::hard_link(path, fresh),
        6 => fs::rename(path, fresh),
        7 => fs::rename(path, other),
        8 => Ok(rustix::fs::renameat_with(CWD, path, CWD, other, RenameFlags::EXCHANGE)?),
        9 if kind.is_dir() => fs::remove_dir_all(path),
        9 => fs::remove_file(path),
        10 if !kind.is_symlink() => {
            fs::set_permissions(path, Permissions::from_mode(rng.u32(..0o10000)))
        }
        11 => lchown(path, Some(rng.u32(..2)), None),
        12 => Ok(rustix::fs::lsetxattr(path, xattr, &[rng.u8(..2)], XattrFlags::empty())?),
        13 => Ok(rustix::fs::lremovexattr(path, xattr)?),
        14..=15 if kind.is_file() => {
            let file = File::options().write(true).open(path)?;
            let metadata = file.metadata()?;
            file.write_all_at(
                &rng.u64(..).to_le_bytes(),
                rng.u64(..=metadata.len().saturating_sub(8)),
            )?;
            file.set_modified(metadata.modified()?)
        }
        16 if kind.is_file() => File::options().write(true).open(path)?.set_len(rng.u64(..9000)),
        _ => File::create_new(&fresh).and_then(|_| fs::remove_file(fresh)),
    }
}

#[derive(Default)]
struct Expected {
    kinds: BTreeMap<Vec<u8>, PathChangeKind>,
    files: BTreeSet<Inode>,
    disturbed: BTreeSet<Identity>,
    stirred_directories: BTreeSet<Identity>,
}

impl Expected {
    fn between(old: &Walk, new: &Walk) -> Self {
        let mut expected = Self::default();
        let (old_links, new_links) = (links(old), links(new));
        let mut unlinked = Vec::new();
        for (key, (path, file)) in old_links.iter().filter(|(key, _)| !new_links.contains_key(key))
        {
            expected.note(key, path, file, PathChangeKind::Removed);
            unlinked.push(path);
        }
        for (key, (path, file)) in &new_links {
            match old_links.get(key) {
                None => expected.note(key, path, file, PathChangeKind::Added),
                Some((_, was)) if was.exact != file.exact => {
                    expected.note(key, path, file, PathChangeKind::Modified)
                }
                Some(_) => {}
            }
        }
        for (identity, link) in old_links.keys().chain(new_links.keys()) {
            if expected.disturbed.contains(identity) {
                expected.stirred_directories.extend(link.as_ref().map(|(parent, _)| *parent));
            }
        }
        let carried =
            old.iter().filter(|(path, _)| unlinked.iter().any(|above| path.starts_with(above)));
        expected.disturbed.extend(carried.map(|(_, file)| file.identity));
        expected
    }

    fn note(
        &mut self,
        (identity, _): &(Identity, Link),
        path: &Path,
        file: &Found,
        kind: PathChangeKind,
    ) {
        let entry = self.kinds.entry(path.as_os_str().as_bytes().to_vec());
        entry.and_modify(|kind| *kind = PathChangeKind::Modified).or_insert(kind);
        self.files.extend((!file.is_directory).then_some(Inode(identity.0)));
        self.disturbed.insert(*identity);
    }

    fn paths(&self) -> Vec<PathChange> {
        self.kinds
            .iter()
            .map(|(path, kind)| PathChange { path: path.clone(), kind: *kind })
            .collect()
    }
}

fn links(walk: &Walk) -> BTreeMap<(Identity, Link), (&Path, &Found)> {
    let link = |path: &Path| Some((walk[path.parent()?].identity, path.file_name()?.to_owned()));
    walk.iter().map(|(path, file)| ((file.identity, link(path)), (path.as_path(), file))).collect()
}
