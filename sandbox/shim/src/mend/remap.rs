//! Open files and directories that have lost their names.
//!
//! CRIU restores one by making its old path for a moment. If something else is there by now, it
//! fails or removes that; and it leaves behind the parents that it makes for a directory. So a
//! restore is given another name for each whose old one is not free.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::{OsStr, OsString},
    fs, io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use prost::Message;

use crate::criu::entries;

const LINKED: i32 = 0;
pub const FILES: &str = "files.img";
const REMAPS: &str = "remap-fpath.img";
/// CRIU adds a suffix to a file's name, which must still fit.
const MAX_NAME_BYTES: usize = 230;

#[derive(Message)]
struct Remap {
    #[prost(uint32, tag = "1")]
    file: u32,
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

/// All the fields of an entry that is for a path.
#[derive(Message)]
pub struct FileEntry {
    #[prost(int32, required, tag = "1")]
    kind: i32,
    #[prost(uint32, required, tag = "2")]
    id: u32,
    #[prost(bytes, tag = "3")]
    pub details: Vec<u8>,
}

#[derive(Message)]
pub struct Details {
    #[prost(bytes, tag = "6")]
    pub name: Vec<u8>,
    #[prost(uint32, optional, tag = "10")]
    mode: Option<u32>,
}

/// Whether the dump made a link, as it does for a file that still has some other name.
pub fn needs_link(image: &Path) -> io::Result<bool> {
    let remaps: Vec<Remap> = entries::read(&image.join(REMAPS))?;
    Ok(remaps.iter().any(|remap| remap.kind.unwrap_or(LINKED) == LINKED))
}

/// Of the files that an image has open or mapped, each once.
pub fn open_paths(image: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = entries::read::<FileEntry>(&image.join(FILES))?;
    let names = entries.iter().flat_map(|entry| Details::decode(&entry.details[..]));
    let names = BTreeSet::from_iter(names.map(|it| it.name).filter(|name| !name.is_empty()));
    Ok(names.into_iter().map(|name| OsString::from_vec(name).into()).collect())
}

/// By id: the path that each had, and whether it is a directory.
pub struct Lost(BTreeMap<u32, (PathBuf, bool)>);

impl Lost {
    pub fn read(image: &Path) -> io::Result<Self> {
        let remaps: Vec<Remap> = entries::read(&image.join(REMAPS))?;
        let mut lost = BTreeMap::new();
        for entry in entries::read::<FileEntry>(&image.join(FILES))? {
            let Details { name, mode } = Details::decode(&entry.details[..])?;
            let path = PathBuf::from(OsStr::from_bytes(&name));
            if remaps.iter().any(|remap| remap.file == entry.id) && !path.starts_with("/proc") {
                lost.insert(
                    entry.id,
                    (path, mode.is_none_or(|mode| mode & libc::S_IFMT == libc::S_IFDIR)),
                );
            }
        }
        Ok(Self(lost))
    }

    /// Whether something else can be made at `path` while these are being restored.
    pub fn leaves_free(&self, tree: &Path, path: &Path) -> bool {
        let (nearest, obstacle) = nearest_directory(tree, path);
        let is_needed = self.0.values().any(|(lost, _)| lost.starts_with(path));
        !obstacle && !is_needed && path.parent() == Some(&nearest)
    }

    /// What to put in place of an entry of the image's list of files, if anything.
    pub fn fit(&self, entry: &[u8], tree: &Path) -> io::Result<Option<Vec<u8>>> {
        let (lost, mut entry) = (&self.0, FileEntry::decode(entry)?);
        let Some((path, is_directory)) = lost.get(&entry.id) else { return Ok(None) };
        let (nearest, obstacle) = nearest_directory(tree, path);
        let is_free = match is_directory {
            true => !obstacle && path.parent() == Some(&nearest),
            false => {
                let in_a_lost_directory = lost
                    .values()
                    .any(|(other, is_directory)| *is_directory && path.starts_with(other));
                let is_short = path.file_name().is_some_and(|name| name.len() <= MAX_NAME_BYTES);
                is_short && !in_a_lost_directory && (!obstacle || path.parent() == Some(&nearest))
            }
        };
        // Another directory of the same name may have been lost too.
        let is_shared =
            *is_directory && lost.iter().any(|(id, (other, _))| *id != entry.id && other == path);
        if is_free && !is_shared {
            return Ok(None);
        }
        let name = nearest.join(format!(".turnpoint-deleted-{}", entry.id));
        // Of two values for a field, the later one counts.
        Details { name: name.into_os_string().into_vec(), mode: None }
            .encode(&mut entry.details)?;
        Ok(Some(entry.encode_to_vec()))
    }
}

/// The deepest directory above `path` that is there, with no symlink on the way; and whether the
/// next name towards `path` is taken.
fn nearest_directory(tree: &Path, path: &Path) -> (PathBuf, bool) {
    let (mut nearest, mut on_host) = (PathBuf::from("/"), tree.to_owned());
    for name in path.iter().skip(1) {
        on_host.push(name);
        match fs::symlink_metadata(&on_host) {
            Ok(found) if found.is_dir() && nearest.join(name) != path => nearest.push(name),
            found => return (nearest, found.is_ok()),
        }
    }
    (nearest, true)
}
