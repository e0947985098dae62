//! Where CRIU by itself would get a sandbox wrong. Each is put right, or fails the dump by name.

mod datagrams;
mod descriptors;
pub mod locks;
mod nameless;
mod options;
mod queues;
pub mod remap;
pub mod tasks;
pub mod terminals;
mod tracee;

use std::{fs, path::Path};

pub use descriptors::Descriptor;
use serde::{Deserialize, Serialize};

use self::{datagrams::Datagrams, nameless::Nameless, options::Options, tasks::Tasks};
use crate::{Context, Error, Result};

/// In a process image.
const FILE: &str = "supplement.json";

/// What an image needs beside CRIU's own files, and is put back from outside before the thaw.
#[derive(Serialize, Deserialize)]
pub struct Supplement {
    tasks: Tasks,
    nameless: Nameless,
    options: Options,
    datagrams: Datagrams,
}

impl Supplement {
    pub fn read(init: i32, cgroup: &Path, descriptors: &[Descriptor]) -> Result<Self> {
        if let Some(what) = queues::unsaveable(init, descriptors).context("look at queues")? {
            return Err(Error::Unsaveable(what));
        }
        Ok(Self {
            tasks: Tasks::read(cgroup).context("read the threads' settings")?,
            nameless: Nameless::read(cgroup, descriptors).context("look at deleted files")?,
            options: Options::read(descriptors).context("read the sockets' options")?,
            datagrams: Datagrams::read(descriptors)
                .context("read unread datagrams")?
                .map_err(Error::Unsaveable)?,
        })
    }

    pub fn apply(&self, init: i32, cgroup: &Path, descriptors: &[Descriptor]) -> Result<()> {
        self.tasks.apply(cgroup).context("restore the threads' settings")?;
        self.nameless.apply(cgroup).context("restore a deleted file's attributes")?;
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
