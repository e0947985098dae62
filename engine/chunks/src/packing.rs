//! Turns a dump into a recipe, links to older packs, and new packs of what those lack.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
};

use turnpoint_model::Digest;

use crate::{
    CHUNK_BYTES, Hash, Packed, Patch, choice, hints,
    pack::{Pack, Writer},
    recipe::{self, Recipe},
};

/// A file with this many new chunks gets packs to itself, so that init, or one process of several,
/// can be shared without the rest.
const OWN_PACK_CHUNKS: usize = 64;

pub struct Dump<'a> {
    folder: PathBuf,
    patch: Option<Patch<'a>>,
    /// With the hashes of their chunks.
    files: Vec<(recipe::File, Vec<Hash>)>,
    distinct: HashSet<Hash>,
}

impl<'a> Dump<'a> {
    pub fn read(folder: PathBuf, mut patch: Option<Patch<'a>>) -> io::Result<Self> {
        let mut files = Vec::new();
        if let Some(patch) = &mut patch {
            let file = recipe::File { name: patch.name.into(), mode: 0o644, runs: Vec::new() };
            files.push((file, patch.hashes()?));
        }
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            let name =
                entry.file_name().into_string().map_err(|_| io::ErrorKind::InvalidFilename)?;
            let mode = entry.metadata()?.permissions().mode() & 0o777;
            files.push((recipe::File { name, mode, runs: Vec::new() }, hashes(&entry.path())?));
        }
        files.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        let distinct = files.iter().flat_map(|(_, hashes)| hashes).copied().collect();
        Ok(Self { folder, patch, files, distinct })
    }

    pub fn distinct(&self) -> impl Iterator<Item = &Hash> {
        self.distinct.iter()
    }

    /// `offers` are packs, each with an image's folder that may have it. Also returns where those
    /// chunks are that hints are kept for.
    pub fn pack(
        mut self,
        image: &Path,
        offers: impl Iterator<Item = (Digest, PathBuf)>,
    ) -> io::Result<(Packed, Vec<(Hash, Digest)>)> {
        let mut shelf = Shelf::new(image);
        let inherited = self.patch.as_ref().map(Patch::offers).unwrap_or_default();
        shelf.borrow(&self.distinct, offers.chain(inherited))?;
        let mut add = |shelf: &mut Shelf, file: recipe::File, hashes: &[Hash]| {
            if let Some(patch) = self.patch.as_mut().filter(|patch| patch.name == file.name) {
                return shelf.add(file, hashes, |chunk, content| patch.read(chunk, content));
            }
            let source = File::open(self.folder.join(&file.name))?;
            let size = source.metadata()?.len() as usize;
            shelf.add(file, hashes, |chunk, content| {
                content.resize(size.saturating_sub(chunk * CHUNK_BYTES).min(CHUNK_BYTES), 0);
                source.read_exact_at(content, (chunk * CHUNK_BYTES) as u64)
            })
        };
        let (mut files, mut large) = (Vec::new(), Vec::new());
        for (file, hashes) in self.files {
            let new = hashes.iter().filter(|&hash| !shelf.places.contains_key(hash)).count();
            match new < OWN_PACK_CHUNKS {
                true => files.push(add(&mut shelf, file, &hashes)?),
                false => large.push((file, hashes)),
            }
        }
        for (file, hashes) in large {
            shelf.close_pack()?;
            files.push(add(&mut shelf, file, &hashes)?);
        }
        shelf.close_pack()?;
        let patched = self.patch.map_or(0, |patch| patch.chunks.len() * CHUNK_BYTES);
        let dump_bytes = crate::confirm(&self.folder)? + patched as u64;
        // Before any sync, so that it need never reach the disk.
        fs::remove_dir_all(&self.folder)?;

        let Shelf { packs, places, mut unsynced, .. } = shelf;
        let sampled = places.into_iter().filter(|(hash, _)| hints::is_sampled(hash));
        let placed = sampled.map(|(hash, (pack, _))| (hash, packs[pack])).collect();
        let encoded = Recipe { format: recipe::FORMAT, packs, files }.encode()?;
        unsynced.push_mut(File::create_new(image.join(recipe::NAME))?).write_all(&encoded)?;
        let mut bytes = 0;
        for file in unsynced.iter().rev() {
            file.sync_all()?;
            bytes += file.metadata()?.len();
        }
        sync(image)?;
        Ok((Packed { digest: Digest::of(&encoded), bytes, dump_bytes }, placed))
    }
}

/// The packs of the image that is being made.
struct Shelf<'a> {
    image: &'a Path,
    packs: Vec<Digest>,
    /// Each chunk's pack, and its place in that. The open pack comes after all of `packs`.
    places: HashMap<Hash, (usize, usize)>,
    open: Option<Writer>,
    unsynced: Vec<File>,
}

impl<'a> Shelf<'a> {
    fn new(image: &'a Path) -> Self {
        Self { image, packs: Vec::new(), places: HashMap::new(), open: None, unsynced: Vec::new() }
    }

    /// Passes over a pack that is gone, or has too many links. Each chunk is checked first, so that
    /// a new image inherits no damage.
    fn borrow(
        &mut self,
        wanted: &HashSet<Hash>,
        offers: impl Iterator<Item = (Digest, PathBuf)>,
    ) -> io::Result<()> {
        let opened = |(name, holder): (_, PathBuf)| Some((Pack::open(&holder, name).ok()?, holder));
        let offers = Vec::from_iter(BTreeSet::from_iter(offers).into_iter().filter_map(opened));
        let tables = Vec::from_iter(offers.iter().map(|(pack, _)| pack.hashes.as_slice()));
        for (pack, holder) in choice::choose(wanted, &tables).into_iter().map(|it| &offers[it]) {
            let (name, before) = (pack.name.to_string(), self.places.len());
            if fs::hard_link(holder.join(&name), self.image.join(&name)).is_err() {
                continue;
            }
            for (chunk, (hash, is_intact)) in pack.hashes.iter().zip(pack.intact()).enumerate() {
                if is_intact && wanted.contains(hash) {
                    self.places.entry(*hash).or_insert((self.packs.len(), chunk));
                }
            }
            match self.places.len() > before {
                true => self.packs.push(pack.name),
                false => fs::remove_file(self.image.join(&name))?,
            }
        }
        Ok(())
    }

    /// `read` gives the content of a chunk that is on no pack yet.
    fn add(
        &mut self,
        mut file: recipe::File,
        hashes: &[Hash],
        mut read: impl FnMut(usize, &mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<recipe::File> {
        let mut content = Vec::new();
        for (place, hash) in hashes.iter().enumerate() {
            let (pack, chunk) = match self.places.get(hash) {
                Some(&known) => known,
                None => read(place, &mut content).and_then(|()| self.store(hash, &content))?,
            };
            file.append(pack, chunk);
        }
        Ok(file)
    }

    fn store(&mut self, hash: &Hash, content: &[u8]) -> io::Result<(usize, usize)> {
        let open = match &mut self.open {
            Some(open) => open,
            closed => closed.insert(Writer::new(self.image)?),
        };
        let place = (self.packs.len(), open.add(hash, content)?);
        self.places.insert(*hash, place);
        if open.is_full() {
            self.close_pack()?;
        }
        Ok(place)
    }

    fn close_pack(&mut self) -> io::Result<()> {
        if let Some((name, file)) = self.open.take().map(Writer::finish).transpose()? {
            self.packs.push(name);
            self.unsynced.push(file);
        }
        Ok(())
    }
}

fn hashes(path: &Path) -> io::Result<Vec<Hash>> {
    const AT_ONCE: usize = 64 * CHUNK_BYTES;
    let (file, mut hashes) = (File::open(path)?, Vec::new());
    let mut buffer = Vec::with_capacity(AT_ONCE);
    while (&file).take(AT_ONCE as u64).read_to_end(&mut buffer)? > 0 {
        hashes.extend(buffer.chunks(CHUNK_BYTES).map(|chunk| Hash::from(blake3::hash(chunk))));
        buffer.clear();
    }
    Ok(hashes)
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
