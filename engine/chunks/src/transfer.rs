//! Takes an image's folder apart for another host, and puts it together there.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::PathBuf,
};

use turnpoint_model::{Digest, Image, ImageId};

use crate::{
    Chunks, Error,
    pack::Pack,
    packing::sync,
    recipe::{self, Recipe},
};

/// An image that is arriving. Its folder has another's name until it is whole, and goes if it never is.
pub struct Arrival {
    folder: PathBuf,
    files: Vec<File>,
}

impl Chunks {
    pub fn packs(&self, image: Image) -> Result<Vec<Digest>, Error> {
        Ok(Recipe::read(&self.folder(image.id), image.digest)?.packs)
    }

    /// An image may use a pack that is not, if it needs none of the damaged chunks.
    pub fn is_intact(&self, image: ImageId, pack: Digest) -> Result<bool, Error> {
        Ok(Pack::open(&self.folder(image), pack)?.intact().into_iter().all(|it| it))
    }

    /// One of its packs, or else its recipe.
    pub fn file(&self, image: ImageId, pack: Option<Digest>) -> PathBuf {
        self.folder(image).join(name(pack))
    }

    /// `unused` is an id that no image has.
    pub fn expect(&self, unused: ImageId) -> io::Result<Arrival> {
        fs::create_dir(self.folder(unused))
            .map(|()| Arrival { folder: self.folder(unused), files: Vec::new() })
    }

    /// Shares a pack that another image has, if it is sound. Returns whether it did.
    pub fn lend(&self, from: ImageId, pack: Digest, to: &Arrival) -> bool {
        self.is_intact(from, pack).unwrap_or(false)
            && fs::hard_link(self.file(from, Some(pack)), to.folder.join(name(Some(pack)))).is_ok()
    }

    /// Durably. Its chunks are checked as they are used, like any image's.
    pub fn welcome(&self, arrival: Arrival, image: Image) -> Result<(), Error> {
        let recipe = Recipe::read(&arrival.folder, image.digest)?;
        recipe.packs.iter().try_for_each(|&pack| Pack::open(&arrival.folder, pack).map(drop))?;
        arrival.files.iter().try_for_each(File::sync_all)?;
        sync(&arrival.folder)?;
        fs::rename(&arrival.folder, self.folder(image.id))?;
        Ok(sync(&self.folder)?)
    }
}

impl Arrival {
    /// Adds a pack, or else the recipe, from the next bytes of `input`.
    pub fn add(
        &mut self,
        pack: Option<Digest>,
        bytes: u64,
        input: &mut dyn Read,
    ) -> io::Result<()> {
        let mut file = File::create_new(self.folder.join(name(pack)))?;
        if io::copy(&mut input.take(bytes), &mut file)? < bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.files.push(file);
        Ok(())
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn name(pack: Option<Digest>) -> String {
    pack.map_or(recipe::NAME.into(), String::from)
}
