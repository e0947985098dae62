//! Streams that make one tree into another. They speak of paths, and not of inodes or blocks, so a host can
//! apply one to its own copy of the old tree, on either filesystem.
//!
//! ```text
//! stream   "turnpoint files 1\n", and then steps up to an End
//! step     its length in 32 bits, little-endian, and a Step in postcard's encoding
//! ```

mod content;
mod links;
mod node;
mod receive;
mod send;
mod steps;
mod suspects;

use std::io::{BufRead, Write};

use turnpoint_model::{Digest, InstanceId, SnapshotId};

use self::{
    send::{Manner, Walk},
    suspects::Suspects,
};
use crate::{Filesystem, Result, context::Context};

/// What a stream starts from.
#[derive(Clone, Copy)]
pub enum Source {
    Nothing,
    /// The new one was made from this very snapshot, so the filesystem's own diff says where to look.
    Ancestor(SnapshotId),
    /// No sandbox has run on either, so a file whose inode and change time are the same is the same.
    Import(SnapshotId),
    /// Every file is compared.
    Stranger(SnapshotId),
}

pub fn send(
    files: &dyn Filesystem,
    source: Source,
    new: SnapshotId,
    out: &mut dyn Write,
) -> Result<()> {
    let (old, suspects) = match source {
        Source::Nothing => (None, None),
        Source::Import(old) | Source::Stranger(old) => (Some(old), None),
        Source::Ancestor(old) => {
            let diff = files.diff(old, new).ok().filter(|it| it.paths_omitted == 0);
            (Some(old), diff.map(|it| Suspects::among(&it.paths)))
        }
    };
    let manner = Manner { trusts_times: matches!(source, Source::Import(_)), is_timeless: false };
    walk(files, (old, new), suspects, manner, out)
}

/// The same for any two snapshots that differ in nothing but their directories' times.
pub fn identity(files: &dyn Filesystem, snapshot: SnapshotId) -> Result<Digest> {
    let (mut hasher, manner) =
        (blake3::Hasher::new(), Manner { trusts_times: false, is_timeless: true });
    walk(files, (None, snapshot), None, manner, &mut hasher)?;
    Ok(Digest::from(*hasher.finalize().as_bytes()))
}

fn walk(
    files: &dyn Filesystem,
    (old, new): (Option<SnapshotId>, SnapshotId),
    suspects: Option<Suspects>,
    manner: Manner,
    out: &mut dyn Write,
) -> Result<()> {
    let (before, after) = (old.map(|it| files.read(it)).transpose()?, files.read(new)?);
    let walked = Walk::new(before.as_ref().map(|it| &it.root), &after.root, manner, out)
        .and_then(|walk| walk.run(suspects.as_ref()));
    walked.doing(|| format!("send snapshot {new}"))?;
    // One that was removed meanwhile may have read as empty.
    old.into_iter().chain([new]).try_for_each(|it| files.mark(it).map(drop))
}

/// Applies every stream that is left in `input`, and makes the result snapshot `to`. A failure leaves nothing.
pub fn receive(
    files: &dyn Filesystem,
    onto: Option<SnapshotId>,
    to: SnapshotId,
    input: &mut dyn BufRead,
) -> Result<()> {
    let id = std::array::from_fn(|_| fastrand::u8(..));
    let (tree, empty) = (InstanceId::from(id), SnapshotId::from(id));
    let mut make = || {
        if onto.is_none() {
            files.derive(Digest::of(b"an empty tree"), empty, &|_| Ok(()))?;
        }
        let root = files.clone_tree(onto.unwrap_or(empty), tree)?.path;
        // If the pool cannot grow, the rest may still fit.
        let keep_headroom = || _ = files.keep_headroom();
        while !input.fill_buf().doing(|| format!("receive snapshot {to}"))?.is_empty() {
            receive::apply(&root, input, &keep_headroom)
                .doing(|| format!("receive snapshot {to}"))?;
        }
        files.snapshot(tree, to).map(drop)
    };
    let made = make();
    if let Err(error) =
        files.remove_tree(tree).and(onto.map_or_else(|| files.remove_snapshot(empty), |_| Ok(())))
    {
        tracing::warn!(%error, "a working copy stays until the daemon next starts");
    }
    made
}
