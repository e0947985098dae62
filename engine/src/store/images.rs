//! A process image is a flat folder. Its digest is the BLAKE3 hash of, for each file in order of
//! name: the name, a zero byte, and the hash of the content.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::ffi::OsStrExt},
    path::{Path, PathBuf},
};

use turnpoint_model::Digest;
use turnpoint_wire::shim::INIT_NAME;

use crate::{Context, Error, Result, state_dir::sync};

/// Makes an image durable. Returns its digest, and its size without init, which images share.
pub fn seal(image: &Path) -> Result<(Digest, u64)> {
    let sealed = || {
        let (paths, mut bytes) = (files(image)?, 0);
        // With every write under way, the hashing is free and the syncs share one commit.
        for path in &paths {
            let file = File::open(path)?;
            bytes += if path.ends_with(INIT_NAME) { 0 } else { file.metadata()?.len() };
            // SAFETY: the call takes no pointers.
            unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
        }
        let digest = digest(&paths)?;
        paths.iter().try_for_each(|path| sync(path))?;
        sync(image).and_then(|()| sync(&image.join(".."))).map(|()| (digest, bytes))
    };
    sealed().context("store the process image")
}

pub fn verify(image: &Path, expected: Digest) -> Result<()> {
    let damaged =
        |how: String| Error::Corrupt(format!("the process image {} {how}", image.display()));
    match files(image).and_then(|paths| digest(&paths)) {
        Ok(found) if found == expected => Ok(()),
        Ok(_) => Err(damaged("does not match its digest".into())),
        Err(cause) => Err(damaged(format!("cannot be read: {cause}"))),
    }
}

fn files(image: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths: Vec<_> =
        fs::read_dir(image)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
    paths.sort();
    Ok(paths)
}

fn digest(paths: &[PathBuf]) -> io::Result<Digest> {
    let mut whole = blake3::Hasher::new();
    for path in paths {
        let content = blake3::Hasher::new().update_reader(File::open(path)?)?.finalize();
        whole
            .update(path.file_name().unwrap_or_default().as_bytes())
            .update(&[0])
            .update(content.as_bytes());
    }
    Ok(<[u8; 32]>::from(whole.finalize()).into())
}
