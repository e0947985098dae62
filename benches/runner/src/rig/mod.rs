//! What jobs run on: a scratch folder, a daemon in it, and the starting states.

mod daemon;
mod load;
pub mod programs;
mod scratch;
mod templates;

use std::{path::PathBuf, rc::Rc};

use anyhow::Result;
pub use daemon::Daemon;
pub use load::{Machine, load_during};
pub use scratch::Scratch;
pub use templates::Templates;

pub struct Tools {
    pub turnpoint: PathBuf,
    pub criu: PathBuf,
    /// Where to make the scratch folder.
    pub scratch_in: PathBuf,
}

pub struct Rig {
    pub daemon: Rc<Daemon>,
    pub templates: Templates,
}

impl Rig {
    pub async fn start(tools: &Tools, scratch: &Scratch) -> Result<Self> {
        let daemon = Rc::new(Daemon::start(tools, scratch, &[]).await?);
        Ok(Self {
            templates: Templates::new(daemon.clone(), scratch.stock(), tools.criu.clone()),
            daemon,
        })
    }
}
