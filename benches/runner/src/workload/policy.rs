//! The ways of saving a sandbox that are compared.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use turnpoint_proto::v1::Verdict;

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub name: String,
    /// It runs in runc's containers, not in the daemon's.
    pub is_stock: bool,
    pub saves: Saves,
    /// The model is asked while the checkpoint is taken, and not after it.
    pub overlaps: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Saves {
    /// It is also spared faults, rewinds and forks.
    Never,
    /// The way back to a turn is to play all that came before it.
    OnlyTheStart,
    Always(Verdict),
    WhatIsNeeded,
    /// What a program says, which is run in `folder`.
    Chosen {
        command: Vec<String>,
        folder: PathBuf,
    },
}

const BUILT_IN: [(&str, bool, Saves, bool); 9] = [
    (Policy::BASELINE, false, Saves::Never, true),
    ("runc", true, Saves::Never, true),
    ("restart", false, Saves::OnlyTheStart, true),
    ("chat", false, Saves::Always(Verdict::None), true),
    ("files", false, Saves::Always(Verdict::Filesystem), true),
    ("stock", true, Saves::Always(Verdict::Full), true),
    ("full", false, Saves::Always(Verdict::Full), true),
    ("no-overlap", false, Saves::WhatIsNeeded, false),
    ("turnpoint", false, Saves::WhatIsNeeded, true),
];

impl Policy {
    /// What every other is compared with.
    pub const BASELINE: &str = "none";

    pub fn built_in(wanted: &str) -> Option<Self> {
        let (name, is_stock, saves, overlaps) = BUILT_IN.into_iter().find(|row| row.0 == wanted)?;
        Some(Self { name: name.into(), is_stock, saves, overlaps })
    }

    pub fn named(
        name: &str,
        custom: &BTreeMap<String, Vec<String>>,
        folder: &Path,
    ) -> Result<Self> {
        let chosen = custom.get(name).map(|command| Self {
            name: name.into(),
            is_stock: false,
            saves: Saves::Chosen { command: command.clone(), folder: folder.into() },
            overlaps: true,
        });
        chosen.or_else(|| Self::built_in(name)).with_context(|| {
            let known = BUILT_IN.map(|row| row.0).join(", ");
            format!("there is no policy {name:?}; use one of {known}, or define it under [custom]")
        })
    }

    /// Whether an inexact restore would be a fault of Turnpoint's.
    pub fn promises_exactness(&self) -> bool {
        !self.is_stock && matches!(self.saves, Saves::WhatIsNeeded | Saves::Always(Verdict::Full))
    }

    /// Its place in tables and its colour in plots.
    pub fn rank(name: &str) -> usize {
        BUILT_IN.iter().position(|row| row.0 == name).unwrap_or(BUILT_IN.len())
    }
}
