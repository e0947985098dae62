//! What the inspector needs to know of a process image to go on from it. It is a JSON file in the
//! image, and in the directory of each instance.

use std::{fs, path::Path};

use serde::{Deserialize, Serialize};
use turnpoint_inspector::Waits;
use turnpoint_model::Digest;

use crate::{Context, Result};

const NAME: &str = "turnpoint.json";

#[derive(Default, Serialize, Deserialize)]
pub struct Notes {
    pub pristine: Option<Digest>,
    pub waits: Option<Waits>,
}

impl Notes {
    /// Without notes, more is saved than need be, and nothing is lost.
    pub fn read(directory: &Path) -> Self {
        let bytes = fs::read(directory.join(NAME)).unwrap_or_default();
        serde_json::from_slice(&bytes).unwrap_or_default()
    }

    pub fn write(&self, directory: &Path) -> Result<()> {
        let bytes = serde_json::to_vec(self).context("write notes")?;
        fs::write(directory.join(NAME), bytes).context(format!("write to {}", directory.display()))
    }
}
