//! Puts an image's files together again, on several threads if it is large.

use std::{
    fs::{File, Permissions},
    num::NonZeroUsize,
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use crate::{
    CHUNK_BYTES, Error,
    pack::{Pack, Reader},
    recipe::{self, Recipe, Run},
};

const PIECE_CHUNKS: usize = 128;
const PIECES_FOR_A_THREAD: usize = 4;
const PIECES_BESIDE_A_RESTORE: usize = 48;
const MAX_THREADS: usize = 8;

/// A stretch of one file.
struct Piece<'a> {
    name: &'a str,
    offset: u64,
    runs: Vec<Run>,
}

/// With no `to`, it only reads.
pub fn unpack(image: &Path, recipe: &Recipe, to: Option<&Path>) -> Result<(), Error> {
    let packs = recipe.packs.iter().map(|&name| Pack::open(image, name));
    let packs = packs.collect::<Result<Vec<_>, _>>()?;
    if let Some(to) = to {
        for file in &recipe.files {
            File::create_new(to.join(&file.name))?
                .set_permissions(Permissions::from_mode(file.mode))?;
        }
    }

    let (pieces, next) =
        (Vec::from_iter(recipe.files.iter().flat_map(pieces)), AtomicUsize::new(0));
    let work = || {
        let (mut reader, mut content) = (Reader::default(), Vec::new());
        while let Some(piece) = pieces.get(next.fetch_add(1, Ordering::Relaxed)) {
            content.clear();
            for run in &piece.runs {
                let unknown = || Error::Damaged("its recipe lacks a pack".into());
                let pack = packs.get(run.pack).ok_or_else(unknown)?;
                pack.read(run.first..run.first + run.count, &mut reader, &mut content)?;
            }
            if let Some(to) = to {
                let file = File::options().write(true).open(to.join(piece.name))?;
                file.write_all_at(&content, piece.offset)?;
            }
        }
        Ok(())
    };
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    // A small image is unpacked while its restore goes on, which needs a core too.
    let cores = if pieces.len() <= PIECES_BESIDE_A_RESTORE { cores.max(2) - 1 } else { cores };
    let later_pieces = pieces.iter().filter(|piece| piece.offset > 0).count();
    let threads = (1 + later_pieces / PIECES_FOR_A_THREAD).min(cores).min(MAX_THREADS);
    thread::scope(|scope| {
        let others = Vec::from_iter((1..threads).map(|_| scope.spawn(work)));
        others.into_iter().fold(work(), |done, other| {
            done.and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}

fn pieces(file: &recipe::File) -> Vec<Piece<'_>> {
    let (mut pieces, mut chunks) = (Vec::new(), 0);
    for &(mut run) in &file.runs {
        while run.count > 0 {
            if chunks % PIECE_CHUNKS == 0 {
                let offset = (chunks * CHUNK_BYTES) as u64;
                pieces.push(Piece { name: &file.name, offset, runs: Vec::new() });
            }
            let count = run.count.min(PIECE_CHUNKS - chunks % PIECE_CHUNKS);
            pieces[chunks / PIECE_CHUNKS].runs.push(Run { count, ..run });
            (run.first, run.count, chunks) = (run.first + count, run.count - count, chunks + count);
        }
    }
    pieces
}
