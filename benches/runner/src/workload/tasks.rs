//! Finds a workload's traces, and what each starts from.

use std::{
    collections::HashMap,
    fs::File,
    path::{Path, PathBuf},
    rc::Rc,
};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use turnpoint_harness::trace::Trace;

use super::settings::{Entry, Settings};

pub struct Task {
    pub name: String,
    pub recording: Rc<Recording>,
    pub start: Start,
}

pub struct Recording {
    pub trace: Trace,
    /// Of its file.
    pub digest: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Start {
    pub origin: Origin,
    /// A script that is run once, before any job.
    pub setup: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Rootfs(String),
    Image(String),
}

/// Reads each file once, however many points of a sweep have it.
pub struct Library<'a> {
    pub folder: &'a Path,
    /// Overrides every trace's origin.
    pub rootfs: Option<&'a str>,
    pub read: HashMap<PathBuf, Rc<Recording>>,
}

impl Library<'_> {
    pub fn tasks(&mut self, settings: &Settings) -> Result<Vec<Task>> {
        let mut tasks = Vec::new();
        for entry in &settings.trace {
            let start =
                self.start(entry, settings).with_context(|| format!("the trace {}", entry.path))?;
            for path in self.paths(&entry.path)? {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                let name = name.trim_end_matches(".json").trim_end_matches(".traj").to_owned();
                let recording = self
                    .recording(&path)
                    .with_context(|| format!("cannot replay {}", path.display()))?;
                tasks.push(Task { name, recording, start: start.clone() });
            }
        }
        Ok(tasks)
    }

    fn recording(&mut self, path: &Path) -> Result<Rc<Recording>> {
        if !self.read.contains_key(path) {
            let trace = Trace::read(path)?;
            let digest =
                blake3::Hasher::new().update_reader(File::open(path)?)?.finalize().to_string();
            self.read.insert(path.into(), Rc::new(Recording { trace, digest }));
        }
        Ok(self.read[path].clone())
    }

    /// A file that has the very name is no pattern.
    fn paths(&self, pattern: &str) -> Result<Vec<PathBuf>> {
        let plain = self.folder.join(pattern);
        if plain.exists() {
            return Ok(vec![plain]);
        }
        let folder = glob::Pattern::escape(&self.folder.to_string_lossy());
        let found = glob::glob(&Path::new(&folder).join(pattern).to_string_lossy());
        let found = found.with_context(|| format!("{pattern} is neither a file nor a pattern"))?;
        let paths = found.collect::<Result<Vec<_>, _>>()?;
        ensure!(!paths.is_empty(), "there is no trace at {}", plain.display());
        Ok(paths)
    }

    fn start(&self, entry: &Entry, settings: &Settings) -> Result<Start> {
        let has_own = entry.rootfs.is_some() || entry.image.is_some();
        let given = if has_own {
            (&entry.rootfs, &entry.image)
        } else {
            (&settings.rootfs, &settings.image)
        };
        let absolute = |path: &str| self.folder.join(path).to_string_lossy().into_owned();
        let origin = match (self.rootfs, given) {
            (Some(rootfs), _) => Origin::Rootfs(rootfs.into()),
            (_, (Some(rootfs), None)) => Origin::Rootfs(absolute(rootfs)),
            (_, (None, Some(image))) if image.starts_with('.') => Origin::Image(absolute(image)),
            (_, (None, Some(image))) => Origin::Image(image.clone()),
            (_, (Some(_), Some(_))) => bail!("it has both a `rootfs` and an `image`"),
            (_, (None, None)) => {
                bail!("it has no `rootfs` or `image` to start from; add one, or give --rootfs")
            }
        };
        // TOML leaves it to the parser whether a long string keeps a file's line ends.
        let setup = entry.setup.as_ref().unwrap_or(&settings.setup).replace("\r\n", "\n");
        Ok(Start { origin, setup })
    }
}
