//! An image in an OCI layout or a `docker save` archive: a folder, or a tar that may be compressed.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::{self, Read, Seek},
    path::{Component, Path, PathBuf},
};

use serde::Deserialize;
use turnpoint_filesystem::{Progress, decompressed};
use turnpoint_model::excerpt;

use crate::{
    Error, Result, Source,
    blob::{Blob, Sha256},
    cache::Shelf,
    documents::{Descriptor, Listing, parse},
};

const NAME_ANNOTATIONS: [&str; 2] =
    ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
const MAX_MEMBERS: usize = 100_000;

pub struct Local {
    config: Vec<u8>,
    layers: Vec<(Option<Descriptor>, Blob)>,
}

enum Files {
    Folder(PathBuf),
    Archive(HashMap<PathBuf, Member>),
}

enum Member {
    File(Blob),
    Link(PathBuf),
}

/// An entry of Docker's `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

impl Local {
    pub fn open(image: &str, shelf: &Shelf) -> Result<Self> {
        // A tag may have colons of its own, and so may a path.
        let cuts = image.rmatch_indices(':').map(|(at, _)| (&image[..at], Some(&image[at + 1..])));
        let found =
            [(image, None)].into_iter().chain(cuts).find(|(path, _)| Path::new(path).exists());
        let (path, tag) =
            found.ok_or_else(|| Error::NotFound("there is no such file or folder".into()))?;
        let files = Files::open(Path::new(path), shelf)?;
        match (files.find("index.json".as_ref()), files.find("manifest.json".as_ref())) {
            (Some(index), _) => Self::from_layout(&files, &index.document()?, tag),
            (_, Some(list)) => Self::from_docker(&files, &list.document()?, tag),
            _ => Err(Error::Bad(
                "it has neither index.json nor manifest.json; for a plain tree, use `--rootfs`"
                    .into(),
            )),
        }
    }

    fn from_layout(files: &Files, index: &[u8], tag: Option<&str>) -> Result<Self> {
        let blob = |it: &Descriptor| files.get(&Path::new("blobs/sha256").join(it.digest.hex()));
        let names = |entry: &Descriptor| {
            let annotations = entry.annotations.as_ref();
            Vec::from_iter(
                NAME_ANNOTATIONS.iter().filter_map(|key| annotations?.get(*key).cloned()),
            )
        };
        let mut index: Listing = parse(index, "index.json")?;
        index.manifests = Some(choose(
            index.manifests.unwrap_or_default(),
            names,
            |it| it.digest,
            Descriptor::platform,
            tag,
        )?);
        let manifest = index.resolve(|entry| blob(entry)?.document())?;
        let config = blob(&manifest.config)?.document()?;
        manifest.config.digest.must_be(Sha256::of(&config), "its configuration")?;
        let layers =
            manifest.layers.into_iter().map(|layer| blob(&layer).map(|blob| (Some(layer), blob)));
        Ok(Self { config, layers: layers.collect::<Result<_>>()? })
    }

    fn from_docker(files: &Files, list: &[u8], tag: Option<&str>) -> Result<Self> {
        let names = |saved: &Saved| saved.repo_tags.clone().unwrap_or_default();
        let saved =
            choose(parse(list, "manifest.json")?, names, |it| it.config.clone(), |_| None, tag)?
                .remove(0);
        let config = files.get(&saved.config)?.document()?;
        // Its name is all that vouches for it.
        let name = saved.config.file_stem().unwrap_or_default().to_string_lossy();
        if let Ok(named) =
            Sha256::try_from(format!("sha256:{}", name.trim_start_matches("sha256:")))
        {
            named.must_be(Sha256::of(&config), "its configuration")?;
        }
        let layers = saved.layers.iter().map(|path| Ok((None, files.get(path)?)));
        Ok(Self { config, layers: layers.collect::<Result<_>>()? })
    }
}

impl Source for Local {
    fn config(&self) -> &[u8] {
        &self.config
    }

    fn digests(&self) -> Vec<Option<Sha256>> {
        self.layers.iter().map(|(listed, _)| listed.as_ref().map(|it| it.digest)).collect()
    }

    fn layers(&self, _: &Progress) -> Result<Vec<Blob>> {
        let checked = self.layers.iter().map(|(listed, blob)| {
            listed.iter().try_for_each(|listed| listed.check(blob)).map(|()| blob.clone())
        });
        checked.collect()
    }
}

/// The entries of one image, of which there is at least one: it may have one for each platform.
fn choose<T, Id: PartialEq>(
    mut entries: Vec<T>,
    names: impl Fn(&T) -> Vec<String>,
    id: impl Fn(&T) -> Id,
    platform: impl Fn(&T) -> Option<String>,
    tag: Option<&str>,
) -> Result<Vec<T>> {
    let all = excerpt(Vec::from_iter(entries.iter().flat_map(&names)).join(", ").as_bytes(), 500);
    let has = |name: &String, tag| {
        name.strip_suffix(tag)
            .is_some_and(|rest: &str| rest.is_empty() || rest.ends_with([':', '/']))
    };
    entries.retain(|entry| tag.is_none_or(|tag| names(entry).iter().any(|name| has(name, tag))));
    let is_twin = |one: &T, other: &T| {
        id(one) == id(other) || names(one) == names(other) && platform(one) != platform(other)
    };
    match &entries[..] {
        [] => Err(Error::NotFound(format!("it has no such image, only these: {all}"))),
        [first, rest @ ..] if rest.iter().all(|it| is_twin(it, first)) => Ok(entries),
        _ if all.is_empty() => {
            Err(Error::Bad("it has several images, and none has a tag to choose it by".into()))
        }
        _ => Err(Error::Bad(format!("it has several images; add a colon and one of these: {all}"))),
    }
}

impl Files {
    fn open(path: &Path, shelf: &Shelf) -> Result<Self> {
        let broken = |cause: io::Error| match cause.kind() {
            io::ErrorKind::StorageFull => Error::Cache(cause),
            _ => Error::Bad(format!(
                "it is neither a folder nor a whole tar archive ({})",
                excerpt(cause.to_string().as_bytes(), 100)
            )),
        };
        match fs::metadata(path).map_err(broken)? {
            found if found.is_dir() => Ok(Self::Folder(path.into())),
            found if found.is_file() => {
                seekable(path, shelf).and_then(members).map(Self::Archive).map_err(broken)
            }
            _ => Err(broken(io::ErrorKind::InvalidInput.into())),
        }
    }

    fn get(&self, name: &Path) -> Result<Blob> {
        let shown = excerpt(name.as_os_str().as_encoded_bytes(), 200);
        self.find(name).ok_or_else(|| Error::Bad(format!("it lacks the file {shown}")))
    }

    fn find(&self, name: &Path) -> Option<Blob> {
        let name = plain(name)?;
        match self {
            Self::Folder(folder) => {
                let path = Some(folder.join(name)).filter(|path| path.is_file())?;
                File::open(path).and_then(Blob::whole).ok()
            }
            // Docker links a layer to its twin.
            Self::Archive(members) => match members.get(&name)? {
                Member::Link(target) => members.get(target)?.blob(),
                member => member.blob(),
            },
        }
    }
}

impl Member {
    fn blob(&self) -> Option<Blob> {
        if let Self::File(blob) = self { Some(blob.clone()) } else { None }
    }
}

/// The archive itself, or a copy of it that is not compressed.
fn seekable(path: &Path, shelf: &Shelf) -> io::Result<Blob> {
    let (file, mut starts) = (File::open(path)?, [[0; 512]; 2]);
    let stored = Blob::whole(file)?;
    let mut tar = decompressed(stored.reader())?;
    tar.read_exact(&mut starts[0])?;
    if stored.reader().read_exact(&mut starts[1]).is_ok() && starts[0] == starts[1] {
        return Ok(stored);
    }
    let mut copy = shelf.draft()?;
    io::copy(&mut (&starts[0][..]).chain(tar), &mut copy)?;
    copy.rewind().and_then(|()| Blob::whole(copy))
}

fn members(whole: Blob) -> io::Result<HashMap<PathBuf, Member>> {
    let (mut archive, mut members) = (tar::Archive::new(&*whole.file), HashMap::new());
    for entry in archive.entries_with_seek()?.take(MAX_MEMBERS) {
        let entry = entry?;
        let (start, length, kind) =
            (entry.raw_file_position(), entry.size(), entry.header().entry_type());
        if start.saturating_add(length) > whole.length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let Some(name) = plain(&entry.path()?) else { continue };
        let member = match entry.link_name()? {
            Some(target) if kind.is_symlink() => {
                plain(&name.join("..").join(target)).map(Member::Link)
            }
            Some(target) => plain(&target).map(Member::Link),
            None => kind.is_file().then(|| Member::File(Blob { start, length, ..whole.clone() })),
        };
        members.extend(member.map(|member| (name, member)));
    }
    Ok(members)
}

/// With no `.` or `..`; `None` if it leads out.
fn plain(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::new(), |mut so_far, part| match part {
        Component::Normal(name) => Some(so_far.join(name)),
        Component::CurDir => Some(so_far),
        Component::ParentDir => so_far.pop().then_some(so_far),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_with_no_name_are_one_image_only_if_their_platforms_differ() {
        let count = |entries: [(u8, Option<&str>); 2]| {
            let platform = |it: &(u8, Option<&str>)| it.1.map(String::from);
            choose(entries.into(), |_| Vec::new(), |it| it.0, platform, None)
                .ok()
                .map(|it| it.len())
        };
        assert_eq!(count([(1, Some("amd64")), (2, Some("arm64"))]), Some(2));
        assert_eq!(count([(1, None), (1, None)]), Some(2));
        assert_eq!(count([(1, Some("amd64")), (2, Some("amd64"))]), None);
        assert_eq!(count([(1, None), (2, None)]), None);
    }
}
