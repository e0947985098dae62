//! With the kernel's soft-dirty bits, a dump has only the pages that were written since the last one.
//! The rest are put in after the thaw, so that every stored image is whole.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
};

use turnpoint_chunks::OpenImage;

use super::{Map, PAGE};

/// This program has never cleared its own bits, so any page that it has written has one.
pub fn has_soft_dirty() -> bool {
    let mut word = [0; 8];
    let place = std::hint::black_box(&raw const word) as u64 / PAGE * 8;
    let read = File::open("/proc/self/pagemap").and_then(|it| it.read_exact_at(&mut word, place));
    read.is_ok() && u64::from_ne_bytes(word) >> 55 & 1 == 1
}

pub fn fill_from_parent(dump: &Path, parent: &mut OpenImage) -> io::Result<()> {
    fs::remove_file(dump.join("parent"))?;
    let names = fs::read_dir(dump)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into()));
    let names: Vec<String> = names.collect::<io::Result<_>>()?;
    names.iter().filter(|it| it.starts_with(Map::PREFIX)).try_for_each(|it| fill(dump, it, parent))
}

fn fill(dump: &Path, name: &str, parent: &mut OpenImage) -> io::Result<()> {
    let map = Map::parse(&fs::read(dump.join(name))?)?;
    if map.runs.iter().all(|(_, is_here)| *is_here) {
        return Ok(());
    }
    let lacking = || io::Error::other(format!("the last image lacks pages of {name}"));
    let ((file, chunks), mut earlier) = (parent.find(name).ok_or_else(lacking)?, Vec::new());
    parent.read(file, 0..chunks, &mut earlier).map_err(io::Error::other)?;
    let earlier = Map::parse(&earlier)?;
    let (file, chunks) = parent.find(&earlier.pages_name).ok_or_else(lacking)?;
    let mut unwritten = earlier.all_pages(chunks)?;

    let path = dump.join(&map.pages_name);
    let written = File::open(&path)?;
    fs::remove_file(&path)?;
    let mut whole = File::create_new(path)?;
    whole.set_permissions(written.metadata()?.permissions())?;
    for (run, is_here) in &map.runs {
        let mut copied = 0;
        if *is_here {
            copied = io::copy(&mut (&written).take(run.pages as u64 * PAGE), &mut whole)? / PAGE;
        } else {
            for part in unwritten.take(&run.range()) {
                part.copy(parent, file, &mut whole)?;
                copied += part.pages as u64;
            }
        }
        if copied != run.pages as u64 {
            return Err(lacking());
        }
    }
    turnpoint_chunks::confirm_file(&written)?;
    fs::write(dump.join(name), map.encode(map.runs.iter().map(|(run, _)| *run)))
}
