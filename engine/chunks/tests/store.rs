use std::{
    collections::{BTreeMap, HashMap},
    fs,
    os::unix::fs::MetadataExt,
    path::PathBuf,
    thread,
};

use fastrand::Rng;
use tempfile::TempDir;
use turnpoint_chunks::{Chunks, Error};
use turnpoint_model::{Image, ImageId, Tenant};

const PAGE: usize = 4096;

type Files = BTreeMap<String, Vec<u8>>;

struct Store {
    chunks: Chunks,
    folder: TempDir,
}

impl Store {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { chunks: Chunks::new(folder.path().into()), folder }
    }

    /// Also returns how many pages' worth it wrote.
    fn put_for(&self, tenant: &Tenant, files: &Files, like: Option<Image>) -> (Image, usize) {
        let id = ImageId::from([0; 12].map(|_| fastrand::u8(..)));
        let dump = self.chunks.dump_folder(id);
        fs::create_dir_all(&dump).unwrap();
        files.iter().for_each(|(name, bytes)| fs::write(dump.join(name), bytes).unwrap());
        let packed = self.chunks.pack(tenant, id, like).unwrap();
        assert!(!dump.exists());
        (
            Image { id, digest: packed.digest, linked: false, unflushed: false },
            packed.bytes as usize / PAGE,
        )
    }

    fn put(&self, files: &Files, like: Option<Image>) -> (Image, usize) {
        self.put_for(&Tenant::default(), files, like)
    }

    fn get(&self, image: Image) -> Result<Files, Error> {
        let to = tempfile::tempdir().unwrap();
        self.chunks.unpack(image, to.path())?;
        let read = |entry: fs::DirEntry| {
            (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
        };
        Ok(fs::read_dir(to.path()).unwrap().flatten().map(read).collect())
    }

    fn remove(&self, image: Image) {
        fs::remove_dir_all(self.chunks.folder(image.id)).unwrap();
    }

    fn paths(&self, image: Image) -> Vec<PathBuf> {
        fs::read_dir(self.chunks.folder(image.id)).unwrap().flatten().map(|it| it.path()).collect()
    }

    fn pages_on_disk(&self) -> usize {
        let images = fs::read_dir(self.folder.path()).unwrap().flatten();
        let files = images.flat_map(|image| fs::read_dir(image.path()).unwrap().flatten());
        let sizes: HashMap<_, _> =
            files.map(|it| it.metadata().unwrap()).map(|it| (it.ino(), it.len())).collect();
        sizes.values().sum::<u64>() as usize / PAGE
    }
}

fn noise(rng: &mut Rng, bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    rng.fill(&mut noise);
    noise
}

fn memory(pages: &[u8]) -> Files {
    [("pages-1.img".into(), pages.into())].into()
}

#[test]
fn files_of_every_size_come_back() {
    let (store, rng) = (Store::new(), &mut Rng::with_seed(1));
    let sizes = [0, 1, PAGE - 1, PAGE, PAGE + 1, 64 * PAGE, 128 * PAGE + 7, 17_000 * PAGE];
    let mut files = Files::from_iter(sizes.map(|size| (size.to_string(), noise(rng, size))));
    files.insert("zeros".into(), vec![0; 300 * PAGE + 5]);
    assert!(store.get(store.put(&files, None).0).unwrap() == files);
}

#[test]
fn a_page_is_stored_once_wherever_it_moves_but_once_for_each_tenant() {
    let (mut store, rng) = (Store::new(), &mut Rng::with_seed(2));
    let mut pages = noise(rng, 200 * PAGE);
    let (first, written) = store.put(&memory(&pages), None);
    assert_eq!(written, 202);

    pages.rotate_left(17 * PAGE);
    pages[5] ^= 1;
    let (second, written) = store.put(&memory(&pages), None);
    assert_eq!(written, 1);
    assert_eq!(store.put_for(&Tenant("other".parse().unwrap()), &memory(&pages), None).1, 202);

    store.chunks = Chunks::new(store.folder.path().into());
    let (third, written) = store.put(&memory(&pages), Some(second));
    assert_eq!(written, 0, "the parent is enough after a restart");
    [first, second].into_iter().for_each(|image| store.remove(image));
    assert!(store.get(third).unwrap() == memory(&pages));
}

#[test]
fn a_long_line_of_images_leaves_the_last_with_few_packs_and_little_waste() {
    let (store, rng) = (Store::new(), &mut Rng::with_seed(3));
    let (mut pages, mut last) = (noise(rng, 100 * PAGE), None);
    for _ in 0..150 {
        (0..3).for_each(|_| pages[rng.usize(..100 * PAGE)] ^= 1);
        let (image, _) = store.put(&memory(&pages), last);
        last.replace(image).into_iter().for_each(|older| store.remove(older));
        assert!(store.paths(image).len() <= 26 && store.pages_on_disk() <= 300);
    }
    assert!(store.get(last.unwrap()).unwrap() == memory(&pages));
}

#[test]
fn no_flipped_byte_or_lost_tail_gives_other_content() {
    let store = Store::new();
    let files = memory(&[b"text ".repeat(2000), noise(&mut Rng::with_seed(4), 100)].concat());
    let (image, _) = store.put(&files, None);
    for path in store.paths(image) {
        let (sound, mut refused) = (fs::read(&path).unwrap(), 0);
        for place in 0..sound.len() {
            let mut flipped = sound.clone();
            flipped[place] ^= 1 << (place % 8);
            fs::write(&path, flipped).unwrap();
            // A frame has a few bits that mean nothing.
            match store.get(image) {
                Ok(found) => assert!(found == files),
                Err(error) => refused += usize::from(matches!(error, Error::Damaged(_))),
            }
            fs::write(&path, &sound[..place]).unwrap();
            assert!(
                matches!(store.chunks.check(image), Err(Error::Damaged(_))),
                "{path:?} {place}"
            );
        }
        assert!(refused * 10 > sound.len() * 9);
        fs::write(&path, sound).unwrap();
    }
}

#[test]
fn a_new_image_inherits_no_damage() {
    for pages in [1, 50] {
        let store = Store::new();
        let files = memory(&noise(&mut Rng::with_seed(5), pages * PAGE));
        let (first, _) = store.put(&files, None);
        let pack = store.paths(first).into_iter().find(|it| !it.ends_with("recipe")).unwrap();
        let mut bytes = fs::read(&pack).unwrap();
        bytes[100] ^= 1;
        fs::write(pack, bytes).unwrap();

        let (second, written) = store.put(&files, Some(first));
        assert!(store.get(second).unwrap() == files && written == 1);
        assert!(store.chunks.check(first).is_err());
    }
}

#[test]
fn images_may_be_removed_while_others_borrow_from_them() {
    let (store, common) = (Store::new(), noise(&mut Rng::with_seed(6), 80 * PAGE));
    let sandbox = |seed| {
        let rng = &mut Rng::with_seed(seed);
        for _ in 0..25 {
            let files = memory(&[common.clone(), noise(rng, 3 * PAGE)].concat());
            let (image, _) = store.put(&files, None);
            assert!(store.get(image).unwrap() == files);
            store.remove(image);
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || sandbox(seed))));
    assert_eq!(store.pages_on_disk(), 0);
}
