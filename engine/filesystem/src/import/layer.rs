//! Applies an OCI image's layers, each a tar archive of changes to those below it.

use std::{
    collections::HashSet,
    fs,
    io::{self, Read},
    path::Path,
};

use super::{
    Meter, archive, bad_entry,
    builder::{Builder, failure, remove, split},
    metadata::path_through,
    prepare, resolve,
};
use crate::{Error, Result, context::Context};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
/// What aufs kept for itself, and old images still have.
const PRIVATE: &[u8] = b".wh..wh.";

/// A root tree in the making.
pub struct Stack<'a> {
    pub(crate) root: &'a Path,
    pub(crate) meter: &'a Meter<'a>,
}

/// The paths that one layer has made, and those above them. Its whiteouts spare these, wherever in
/// the archive they come.
#[derive(Default)]
pub struct Layer(HashSet<Vec<u8>>);

impl Stack<'_> {
    /// Reads `tar`, which is not compressed, to its end.
    pub fn apply(&self, tar: &mut dyn Read) -> Result<()> {
        let mut builder = Builder::new(self.root, self.meter)?.replacing_directories();
        archive::unpack_stream(tar, &mut builder, self.meter, Some(Layer::default()))?;
        builder.finish()
    }

    pub(crate) fn finish(&self) -> Result<()> {
        if fs::read_dir(self.root).on("list", self.root)?.next().is_none() {
            return Err(Error::BadRoot("it is empty; a root tree needs programs to run".into()));
        }
        prepare::make_root(self.root)
    }
}

impl Layer {
    /// Returns whether the entry was a whiteout, and so is not to be made.
    pub fn takes(&mut self, path: &[u8], builder: &mut Builder) -> Result<bool> {
        let names = split(path)?;
        let Some((name, above)) = names.split_last() else { return Ok(false) };
        if above.iter().any(|name| name.starts_with(WHITEOUT)) {
            return Ok(true);
        }
        let hidden = match name.strip_prefix(WHITEOUT) {
            None => {
                let paths = (1..=names.len()).rev().map(|depth| names[..depth].join(&b'/'));
                paths.take_while(|path| self.0.insert(path.clone())).for_each(drop);
                return Ok(false);
            }
            // The directory's own entry is still to come, and will replace the symlink.
            Some(_) if *name == OPAQUE && is_symlink(builder.root_to_alter(), above) => {
                return Ok(true);
            }
            Some(_) if *name == OPAQUE => None,
            Some(_) if name.starts_with(PRIVATE) => return Ok(true),
            Some(b"" | b"." | b"..") => return Err(bad_entry(path, "is a whiteout of no file")),
            hidden => hidden,
        };
        self.hide(builder.root_to_alter(), above, hidden).map_err(|cause| failure(path, cause))?;
        Ok(true)
    }

    /// Removes what lower layers have at one name in a directory, or with `None` at every name.
    fn hide(&self, root: &fs::File, above: &[&[u8]], name: Option<&[u8]>) -> io::Result<()> {
        let mut pending = vec![(above.join(&b'/'), name)];
        while let Some((path, only)) = pending.pop() {
            let names = resolve::names(&path).unwrap_or_default();
            let Some(directory) = resolve::existing_directory(root, &names)? else { continue };
            let listed = match only {
                Some(name) => vec![name.to_owned()],
                None => fs::read_dir(path_through(&directory, b"."))?
                    .map(|entry| Ok(entry?.file_name().into_encoded_bytes()))
                    .collect::<io::Result<_>>()?,
            };
            for name in listed {
                let path = [&names[..], &[&name]].concat().join(&b'/');
                if !self.0.contains(&path) {
                    remove(&directory, &name)?;
                } else if path_through(&directory, &name)
                    .symlink_metadata()
                    .is_ok_and(|it| it.is_dir())
                {
                    pending.push((path, None));
                }
            }
        }
        Ok(())
    }
}

fn is_symlink(root: &fs::File, names: &[&[u8]]) -> bool {
    let Some((name, above)) = names.split_last() else { return false };
    let parent = resolve::existing_directory(root, above).ok().flatten();
    parent.is_some_and(|parent| path_through(&parent, name).is_symlink())
}
