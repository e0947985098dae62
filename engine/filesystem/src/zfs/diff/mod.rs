//! Compares two snapshots, at a cost that follows the change and not the tree.
//!
//! An incremental send stream says which files may differ, and whose data does. Each of those is then
//! looked at in both snapshots. Nothing but [`touched`] rests on a timestamp.

mod atlas;
mod changes;
mod stream;
mod view;

use std::{
    collections::HashSet,
    io::{self, BufReader, PipeReader},
    os::fd::AsRawFd,
    panic::resume_unwind,
    thread,
};

use rustix::fs::FileType;
use turnpoint_model::{HeldFile, Inode, PathChangeKind};
use turnpoint_zfs::Request;

pub use self::view::View;
use self::{atlas::Atlas, stream::Stream};
use super::helper::Helpers;
use crate::{
    Diff,
    listing::{Listing, Paths, ROOT},
};

const PIPE_BYTES: usize = 1 << 20;

pub struct Comparison<'a> {
    old: &'a View,
    new: &'a View,
    stream: Stream<BufReader<PipeReader>>,
}

/// The snapshots are let go before it returns.
pub fn compare<T: Default>(
    helpers: &Helpers,
    old: &str,
    new: &str,
    question: impl FnOnce(&mut Comparison) -> io::Result<T>,
) -> io::Result<T> {
    if old == new {
        return Ok(T::default());
    }
    let (reader, writer) = io::pipe()?;
    let _ = rustix::pipe::fcntl_setpipe_size(&writer, PIPE_BYTES);
    thread::scope(|scope| {
        let sending = scope.spawn(move || {
            let pipe = format!("/proc/{}/fd/{}", std::process::id(), writer.as_raw_fd()).into();
            helpers.run(Request::Send { name: new.into(), from: old.into(), pipe })
        });
        let answer = (|| {
            let stream = Stream::new(BufReader::with_capacity(PIPE_BYTES, reader));
            question(&mut Comparison { old: &View::mount(old)?, new: &View::mount(new)?, stream })
        })();
        // An answer that came early has broken the pipe.
        let sent = sending.join().unwrap_or_else(|panic| resume_unwind(panic));
        answer.map_err(|error| match sent {
            Err(cause) if error.kind() == io::ErrorKind::UnexpectedEof => cause,
            _ => error,
        })
    })
}

pub fn differs(pair: &mut Comparison) -> io::Result<bool> {
    while let Some(file) = pair.judge_next(|_| true)? {
        if file.is_born
            || file.is_modified
            || file.is_rewritten && pair.has_other_entries(file.id)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

pub fn list(pair: &mut Comparison) -> io::Result<Diff> {
    let changes = pair.changes()?;
    let (mut old, mut new) = (Atlas::new(pair.old), Atlas::new(pair.new));
    let (mut listing, mut files) = (Listing::default(), Vec::new());
    for (atlas, links, kind) in [
        (&mut old, &changes.removed, PathChangeKind::Removed),
        (&mut new, &changes.added, PathChangeKind::Added),
    ] {
        for (link, entry) in links {
            let path = atlas.path(link, &mut listing.paths)?;
            listing.note(path, kind);
            files.push((entry.number, entry.kind));
        }
    }
    for file in &changes.modified {
        files.push((file.id.number, file.kind));
        if file.id == pair.new.root {
            listing.note(ROOT, PathChangeKind::Modified);
            continue;
        }
        for link in new.names(file.id.number, file.parent, file.link_count, &mut listing.paths)? {
            if !changes.added.contains_key(&link) {
                let path = new.path(&link, &mut listing.paths)?;
                listing.note(path, PathChangeKind::Modified);
            }
        }
    }
    files.retain(|(_, kind)| !matches!(kind, FileType::Directory | FileType::Socket));
    let files = files.into_iter().map(|(number, _)| Inode(number)).collect();
    Ok(listing.finish(files, pair.stream.new_bytes))
}

pub fn disturbed(pair: &mut Comparison, held: &[HeldFile]) -> io::Result<Option<Vec<u8>>> {
    let changes = pair.changes()?;
    let (mut old, mut new, mut paths) =
        (Atlas::new(pair.old), Atlas::new(pair.new), Paths::default());
    let numbers = Vec::from_iter(held.iter().map(|file| file.inode.0));
    let is_held = HashSet::<_>::from_iter(&numbers);
    let watched = HashSet::<_>::from_iter(held.iter().filter(|it| it.watched).map(|it| it.inode.0));
    let path = 'found: {
        for (atlas, links) in [(&mut old, &changes.removed), (&mut new, &changes.added)] {
            for (link, entry) in links {
                if is_held.contains(&entry.number) {
                    break 'found atlas.path(link, &mut paths)?;
                }
                if watched.contains(&link.directory.number) {
                    break 'found atlas.directory(link.directory.number, &mut paths)?.1;
                }
            }
        }
        for file in &changes.modified {
            let is_held = is_held.contains(&file.id.number);
            if file.id == pair.new.root {
                if is_held {
                    break 'found ROOT;
                }
            } else if is_held || !watched.is_empty() {
                for link in new.names(file.id.number, file.parent, file.link_count, &mut paths)? {
                    if is_held {
                        break 'found new.path(&link, &mut paths)?;
                    }
                    if watched.contains(&link.directory.number) {
                        break 'found new.directory(link.directory.number, &mut paths)?.1;
                    }
                }
            }
        }
        for &directory in &changes.moved {
            if let Some(link) = old.find_under(directory, &numbers, &mut paths)? {
                break 'found old.path(&link, &mut paths)?;
            }
        }
        return Ok(None);
    };
    Ok(Some(paths.spell(path)))
}

pub fn touched(pair: &mut Comparison, held: &[HeldFile]) -> io::Result<bool> {
    let held = HashSet::<_>::from_iter(held.iter().map(|file| file.inode.0));
    while let Some(file) = pair.judge_next(|number| held.contains(&number))? {
        if file.is_touched && matches!(file.kind, FileType::RegularFile | FileType::Symlink) {
            return Ok(true);
        }
    }
    Ok(false)
}
