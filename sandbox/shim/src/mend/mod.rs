//! Where CRIU by itself would get a sandbox wrong. Each is put right, or fails the dump by name.

mod bindings;
mod datagrams;
mod descriptors;
mod exclusive;
mod locks;
mod nameless;
mod options;
mod queues;
mod remap;
mod segments;
mod semaphores;
mod shared;
pub mod tasks;
pub mod terminals;
pub mod tracee;
mod widows;

use std::{fs, io, path::Path};

pub use descriptors::Descriptor;
pub use remap::{needs_link, open_paths};
use serde::{Deserialize, Serialize};
use turnpoint_wire::shim::Share;
pub use widows::Widows;

use self::{
    bindings::Bindings, datagrams::Datagrams, exclusive::Exclusive, locks::Locks,
    nameless::Nameless, options::Options, segments::Segments, shared::Shared, tasks::Tasks,
};
use crate::{Context, Error, Result, criu::entries};

/// In a process image.
const FILE: &str = "supplement.json";

/// What an image needs beside CRIU's own files.
#[derive(Serialize, Deserialize)]
pub struct Supplement {
    pub locks: Locks,
    pub shared: Shared,
    tasks: Tasks,
    nameless: Nameless,
    options: Options,
    datagrams: Datagrams,
    bindings: Bindings,
    segments: Segments,
    exclusive: Exclusive,
}

impl Supplement {
    pub fn read(
        init: i32,
        cgroup: &Path,
        descriptors: &[Descriptor],
        shares: &[Share],
    ) -> Result<Self> {
        if let Some(what) = queues::unsaveable(init, descriptors).context("look at queues")? {
            return Err(Error::Unsaveable(what));
        }
        if let Some(what) = semaphores::unsaveable(init).context("look at semaphores")? {
            return Err(Error::Unsaveable(what));
        }
        Ok(Self {
            locks: Locks::read(descriptors).context("list file locks")?,
            shared: Shared::read(cgroup, descriptors, shares)
                .context("look at shared files")?
                .map_err(Error::Unsaveable)?,
            tasks: Tasks::read(cgroup).context("read the threads' settings")?,
            nameless: Nameless::read(cgroup, descriptors).context("look at deleted files")?,
            segments: Segments::read(init).context("list shared memory")?,
            exclusive: Exclusive::read(descriptors).context("look at terminals")?,
            options: Options::read(descriptors).context("read the sockets' options")?,
            datagrams: Datagrams::read(descriptors)
                .context("read unread datagrams")?
                .map_err(Error::Unsaveable)?,
            bindings: Bindings::read(descriptors, shares)
                .context("find the sockets' files")?
                .map_err(Error::Unsaveable)?,
        })
    }

    /// Rewrites an instance's own copy of an image to fit its tree.
    pub fn fit(&self, image: &Path, tree: &Path, shares: &[Share]) -> io::Result<()> {
        let (original, lost) = (fs::read(image.join(remap::FILES))?, remap::Lost::read(image)?);
        let fitted = entries::rewrite(&original, |entry| {
            match lost.fit(entry, tree)?.or(shared::fit(entry, shares)?) {
                None => self.bindings.fit(entry, tree, &lost),
                fitted => Ok(fitted),
            }
        })?;
        if fitted == original { Ok(()) } else { fs::write(image.join(remap::FILES), fitted) }
    }

    /// Call once restored, and before the thaw.
    pub fn apply(&self, init: i32, cgroup: &Path, descriptors: &[Descriptor]) -> Result<()> {
        self.tasks.apply(cgroup).context("restore the threads' settings")?;
        self.nameless.apply(cgroup).context("restore a deleted file's attributes")?;
        self.segments.apply(init).context("remove shared memory again")?;
        self.exclusive.apply(descriptors).context("make a terminal exclusive")?;
        self.options.apply(descriptors).context("restore a socket's options")?;
        self.datagrams.apply(init, descriptors).context("restore unread datagrams")
    }

    pub fn save(&self, image: &Path) -> Result<()> {
        let bytes = serde_json::to_vec(self).context("write the image")?;
        fs::write(image.join(FILE), bytes).context("write the image")
    }

    pub fn load(image: &Path) -> Result<Self> {
        let bytes = fs::read(image.join(FILE)).context("read the image")?;
        serde_json::from_slice(&bytes).context("read the image")
    }
}
