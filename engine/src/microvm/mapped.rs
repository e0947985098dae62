//! Unpacked memory, which every microVM that starts from the same image maps copy-on-write. Each has a
//! hard link to the file, so one with no other link is unused.

use std::{
    collections::HashMap,
    fs::{self, File, Permissions},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use turnpoint_chunks::{CHUNK_BYTES, Error as Unreadable, Hash, OpenImage};
use turnpoint_model::Digest;

use super::memory::{MEMORY, Stored, read_pages};

pub const FOLDER: &str = "mapped";
const STAYS: &str = "stays";
const PAGES_AT_ONCE: usize = 256;

pub struct Mapped {
    folder: PathBuf,
    unpacking: Mutex<HashMap<Digest, Weak<Mutex<()>>>>,
}

/// How an image stands to a blank.
#[derive(Clone, Copy)]
pub enum Kin<'a> {
    /// Its file stays, though no microVM uses it.
    IsBlank,
    /// It is likely to have many of that one's pages, which are quicker to copy than to unpack.
    Like(&'a Stored),
    None,
}

/// An image that has been checked and unpacked.
struct Donor {
    file: File,
    hashes: HashMap<usize, Hash>,
}

impl Mapped {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, unpacking: Mutex::default() }
    }

    /// Puts an image's memory at `to`.
    pub fn link(
        &self,
        (digest, image): (Digest, &mut OpenImage),
        bytes: u64,
        to: &Path,
        kin: Kin,
    ) -> Result<(), Unreadable> {
        let (claim, shared) = (self.claim(digest), self.path(digest));
        let _alone = claim.lock().unwrap_or_else(PoisonError::into_inner);
        if fs::hard_link(&shared, to).is_ok() {
            return Ok(());
        }
        let donor = if let Kin::Like(blank) = kin { self.donor(blank) } else { None };
        unpack(image, bytes, to, donor.as_ref())?;
        // Without these it is only unpacked again.
        let _ = fs::create_dir_all(&self.folder).and_then(|()| fs::hard_link(to, &shared));
        if matches!(kin, Kin::IsBlank) {
            let _ = fs::hard_link(to, shared.with_extension(STAYS));
        }
        Ok(())
    }

    /// For a blank that is being removed.
    pub fn let_go(&self, digest: Digest) {
        let _ = fs::remove_file(self.path(digest).with_extension(STAYS));
    }

    pub fn trim(&self) {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        for unused in entries.filter(|it| it.metadata().is_ok_and(|it| it.nlink() == 1)) {
            let _ = fs::remove_file(unused.path());
        }
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.folder.join(digest.to_string())
    }

    fn donor(&self, stored: &Stored) -> Option<Donor> {
        let (file, mut image) = (File::open(self.path(stored.digest)).ok()?, stored.open().ok()?);
        let pages = read_pages(&mut image).ok()?;
        Some(Donor { file, hashes: pages.iter().zip(image.hashes(MEMORY)).collect() })
    }

    fn claim(&self, digest: Digest) -> Arc<Mutex<()>> {
        let mut unpacking = self.unpacking.lock().unwrap_or_else(PoisonError::into_inner);
        unpacking.retain(|_, claim| claim.strong_count() > 0);
        let claim = unpacking.get(&digest).and_then(Weak::upgrade).unwrap_or_default();
        unpacking.insert(digest, Arc::downgrade(&claim));
        claim
    }
}

impl Donor {
    /// A filesystem that can share blocks between files copies nothing.
    fn give(&self, mut to: &File, offset: u64, bytes: u64) -> io::Result<()> {
        (&self.file).seek(SeekFrom::Start(offset))?;
        to.seek(SeekFrom::Start(offset))?;
        match io::copy(&mut (&self.file).take(bytes), &mut to)? == bytes {
            true => Ok(()),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

fn unpack(
    image: &mut OpenImage,
    bytes: u64,
    to: &Path,
    donor: Option<&Donor>,
) -> Result<(), Unreadable> {
    let (memory, _) =
        image.find(MEMORY).ok_or_else(|| Unreadable::Damaged("it has no memory".into()))?;
    let (file, hashes, mut content) = (File::create_new(to)?, image.hashes(MEMORY), Vec::new());
    file.set_len(bytes)?;
    file.set_permissions(Permissions::from_mode(0o444))?;
    let pages = Vec::from_iter(read_pages(image)?.iter().enumerate().map(|(chunk, page)| {
        let theirs = donor.and_then(|it| it.hashes.get(&page));
        (page, chunk, theirs.is_some() && theirs == hashes.get(chunk))
    }));
    let runs = pages.chunk_by(|one, next| (one.0 + 1, one.2) == (next.0, next.2));
    for run in runs.flat_map(|run| run.chunks(PAGES_AT_ONCE)) {
        let (page, chunk, is_donors) = run[0];
        let (offset, bytes) = ((page * CHUNK_BYTES) as u64, (run.len() * CHUNK_BYTES) as u64);
        if !(is_donors && donor.is_some_and(|it| it.give(&file, offset, bytes).is_ok())) {
            content.clear();
            image.read(memory, chunk..chunk + run.len(), &mut content)?;
            file.write_all_at(&content, offset)?;
        }
    }
    // A page that could not be written out would later read as zeros.
    Ok(file.sync_data()?)
}

#[cfg(test)]
mod tests {
    use turnpoint_chunks::Chunks;
    use turnpoint_model::{ImageId, Tenant};

    use super::{super::pages::Pages, *};

    /// Each page is filled with one of the bytes.
    fn memory(pages: &[u8]) -> Vec<u8> {
        pages.iter().flat_map(|&byte| [byte; CHUNK_BYTES]).collect()
    }

    fn store(chunks: &Chunks, id: u8, pages: &[u8]) -> Stored {
        let id = ImageId::from([id; 12]);
        let (dump, kept) = (chunks.dump_folder(id), (0..pages.len()).filter(|&at| pages[at] != 0));
        fs::create_dir_all(&dump).unwrap();
        let listed = Pages(kept.clone().map(|at| (at, 1)).collect());
        fs::write(dump.join("pages.json"), serde_json::to_vec(&listed).unwrap()).unwrap();
        fs::write(dump.join(MEMORY), memory(&Vec::from_iter(kept.map(|at| pages[at])))).unwrap();
        let digest = chunks.pack(&Tenant::default(), id, None).unwrap().digest;
        Stored { folder: chunks.folder(id), digest }
    }

    #[test]
    fn only_pages_that_are_equal_and_in_the_same_place_come_from_the_blank() {
        let folder = tempfile::tempdir().unwrap();
        let (chunks, mapped) =
            (Chunks::new(folder.path().into()), Mapped::new(folder.path().join(FOLDER)));
        let unpacked = |stored: &Stored, kin| {
            let to = folder.path().join("to");
            let image = (stored.digest, &mut stored.open().unwrap());
            mapped.link(image, 8 * CHUNK_BYTES as u64, &to, kin).unwrap();
            let content = fs::read(&to).unwrap();
            fs::remove_file(to).map(|()| mapped.trim()).unwrap();
            content
        };
        let (booted, used) = ([1, 2, 0, 3, 4, 5, 6, 7], [1, 0, 9, 3, 4, 8, 5, 7]);
        let (blank, image) = (store(&chunks, 1, &booted), store(&chunks, 2, &used));
        assert!(unpacked(&image, Kin::Like(&blank)) == memory(&used));
        assert!(unpacked(&blank, Kin::IsBlank) == memory(&booted));
        assert!(unpacked(&image, Kin::Like(&blank)) == memory(&used));

        // This shows which are copied, and that the store makes up for a file that is cut short.
        fs::set_permissions(mapped.path(blank.digest), Permissions::from_mode(0o644)).unwrap();
        fs::write(mapped.path(blank.digest), memory(&[99; 7])).unwrap();
        assert!(unpacked(&image, Kin::Like(&blank)) == memory(&[99, 0, 9, 99, 99, 8, 5, 7]));

        mapped.let_go(blank.digest);
        mapped.trim();
        assert_eq!(fs::read_dir(&mapped.folder).unwrap().count(), 0);
    }
}
