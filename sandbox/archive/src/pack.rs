use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    path::{Path, PathBuf},
};

use tar::{Builder, Header};

use crate::{about, top_name};

/// A symlink is followed only if it is `path` itself.
pub fn pack(path: &Path, to: impl Write) -> io::Result<()> {
    let top = fs::metadata(path)?;
    if !top.is_file() && !top.is_dir() {
        return Err(io::Error::other("it is neither a regular file nor a folder"));
    }
    let mut archive = Builder::new(to);
    let mut pending = vec![(path.to_owned(), PathBuf::from(top_name(path)), top)];
    while let Some((path, name, metadata)) = pending.pop() {
        let mut visit = || {
            add(&mut archive, &path, &name, &metadata)?;
            for entry in
                metadata.is_dir().then(|| fs::read_dir(&path)).transpose()?.into_iter().flatten()
            {
                let entry = entry?;
                pending.push((entry.path(), name.join(entry.file_name()), entry.metadata()?));
            }
            Ok(())
        };
        visit().map_err(about(&path))?;
    }
    archive.into_inner()?.flush()
}

fn add(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    metadata: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(metadata);
    if metadata.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else if metadata.is_dir() {
        archive.append_data(&mut header, name, io::empty())
    } else if metadata.is_file() {
        archive.append_data(&mut header, name, Whole(File::open(path)?.take(metadata.len())))
    } else {
        Ok(())
    }
}

/// Fails in place of ending early, which would pass for a whole file.
struct Whole(io::Take<File>);

impl Read for Whole {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 => Err(io::Error::other("it shrank while it was being copied")),
            count => Ok(count),
        }
    }
}
