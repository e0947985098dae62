//! Which suites there are.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::emulated::{ON_MICROVMS, ON_ZFS, Program};
use crate::setup::Goal;

/// The directory of the package that holds the black-box suites.
pub const PACKAGE: &str = "tests";
/// It tests the packages, which are made for it first.
pub const CLIENTS: &str = "clients";
pub const FLEET: &str = "fleet";
/// That suite runs these too, with every catalog in PostgreSQL. Its quick form runs only the first.
pub const ON_POSTGRES: [&str; 12] = [
    "rewound",
    "agent",
    "api",
    "cases",
    "chaos",
    "commands",
    "effects",
    "gate",
    "python",
    "recovery",
    "retention",
    "sleep",
];
/// These two run in the lab, and have other programs run there too.
pub const ZFS: &str = "zfs";
pub const MICROVM: &str = "microvm";

#[derive(Debug, PartialEq)]
pub enum Suite {
    Lint,
    Unit,
    Demo,
    /// A file in `tests/suites`, and the test target of the same name.
    BlackBox(String),
}

impl Suite {
    pub fn name(&self) -> &str {
        match self {
            Self::Lint => "lint",
            Self::Unit => "unit",
            Self::Demo => "demo",
            Self::BlackBox(name) => name,
        }
    }

    /// The cargo flags that build its programs.
    pub fn targets(&self) -> Vec<&str> {
        let all = |programs: &[Program]| programs.iter().flat_map(|it| ["--test", it.0]).collect();
        match self {
            Self::Lint | Self::Demo => Vec::new(),
            Self::Unit => vec!["--tests"],
            Self::BlackBox(name) if name == ZFS => all(&ON_ZFS),
            Self::BlackBox(name) if name == MICROVM => all(&ON_MICROVMS),
            Self::BlackBox(name) if name == FLEET => {
                [FLEET].iter().chain(&ON_POSTGRES).flat_map(|it| ["--test", it]).collect()
            }
            Self::BlackBox(name) => vec!["--test", name],
        }
    }

    pub fn goal(&self) -> Goal {
        match self {
            Self::Unit | Self::Demo => Goal::Demo,
            Self::BlackBox(name) if name == ZFS => Goal::Zfs,
            Self::BlackBox(name) if [CLIENTS, FLEET, "containerd"].contains(&&**name) => {
                Goal::Clients
            }
            Self::Lint => Goal::Clients,
            Self::BlackBox(_) => Goal::Tests,
        }
    }
}

/// The suite of that name, or all of them in the order in which they run.
pub fn select(repository: &Path, wanted: Option<&str>) -> Result<Vec<Suite>> {
    let mut suites = vec![Suite::Lint, Suite::Unit, Suite::Demo];
    suites
        .extend(files(&repository.join(PACKAGE).join("suites"))?.into_iter().map(Suite::BlackBox));
    if let Some(wanted) = wanted {
        let names: Vec<&str> = suites.iter().map(Suite::name).collect();
        if !names.contains(&wanted) {
            bail!("there is no suite named `{wanted}`; choose from {}", names.join(", "));
        }
        suites.retain(|suite| suite.name() == wanted);
    }
    Ok(suites)
}

fn files(directory: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot list {}", directory.display()))?,
    };
    let mut names = Vec::new();
    for entry in entries {
        let name = entry?.file_name().to_string_lossy().into_owned();
        names.extend(name.strip_suffix(".rs").filter(|n| !n.starts_with('.')).map(str::to_owned));
    }
    names.sort();
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rust_file_is_a_suite_and_an_unknown_name_lists_them() {
        let repository = tempfile::tempdir().unwrap();
        let suites = repository.path().join("tests/suites");
        fs::create_dir_all(suites.join("support")).unwrap();
        for name in ["gate.rs", "cases.rs", "notes.md"] {
            fs::write(suites.join(name), "").unwrap();
        }
        let gate = select(repository.path(), Some("gate")).unwrap();
        assert_eq!(gate, [Suite::BlackBox("gate".into())]);
        let error = select(repository.path(), Some("notes")).unwrap_err().to_string();
        assert!(error.ends_with("choose from lint, unit, demo, cases, gate"), "{error}");
    }
}
