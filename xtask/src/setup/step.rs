//! One thing that set-up makes, and the record that it was made to the end.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result};

use crate::layout::CACHE;
use crate::shell::{Run, tail};
use crate::{cache, digest};

pub struct Step {
    /// Names its stamp, log and scratch directory.
    pub name: &'static str,
    pub description: String,
    pub destination: PathBuf,
    /// What apt must install before it can be made.
    pub packages: &'static [&'static str],
    /// All that decides the result. When this changes, the step is redone.
    pub recipe: Vec<String>,
    /// Whether what is at the destination still works.
    pub works: fn(&Path) -> bool,
    /// Makes it at the given path, which is not yet the destination.
    pub make: fn(&Workshop, &Path) -> Result<()>,
}

impl Step {
    pub fn is_done(&self) -> bool {
        let stamp = fs::read_to_string(self.file("stamps"));
        stamp.is_ok_and(|stamp| stamp == digest::of_parts(&self.recipe))
            && (self.works)(&self.destination)
    }

    /// Makes it, says how that went, and returns whether it succeeded.
    pub fn run(&self) -> bool {
        let started = Instant::now();
        println!("Making {} (log: {})", self.name, self.file("logs").display());
        let made = self.make_and_stamp();
        match &made {
            Ok(()) => println!("Made {} in {} s", self.name, started.elapsed().as_secs()),
            Err(error) => {
                let log = fs::read(self.file("logs")).unwrap_or_default();
                let log = tail(&String::from_utf8_lossy(&log));
                eprintln!("{log}\nerror: cannot make {}: {error:#}", self.name);
            }
        }
        made.is_ok()
    }

    fn make_and_stamp(&self) -> Result<()> {
        let (stamp, scratch) = (self.file("stamps"), self.file("scratch"));
        let log = self.open_log()?;
        cache::remove(&stamp)?;
        cache::remove(&scratch)?;
        fs::create_dir_all(&scratch)?;
        let workshop = Workshop { scratch, log };
        cache::publish(&self.destination, |partial| {
            (self.make)(&workshop, partial)?;
            // Or a power cut could leave a stamp that vouches for empty files.
            workshop.run(Command::new("sync").arg("--file-system").arg(partial))
        })?;
        cache::remove(&workshop.scratch)?;
        cache::publish(&stamp, |partial| Ok(fs::write(partial, digest::of_parts(&self.recipe))?))
    }

    /// The step's programs inherit the log and with it the lock, so this waits for any that a killed
    /// run left working on the same files.
    fn open_log(&self) -> Result<File> {
        fs::create_dir_all(Path::new(CACHE).join("logs"))?;
        let log = File::options().create(true).append(true).open(self.file("logs"))?;
        log.lock()?;
        log.set_len(0)?;
        Ok(log)
    }

    fn file(&self, kind: &str) -> PathBuf {
        Path::new(CACHE).join(kind).join(self.name)
    }
}

/// Where a step works. Steps run side by side, so their output goes to logs.
pub struct Workshop {
    /// Empty at the start, and removed after a success.
    pub scratch: PathBuf,
    log: File,
}

impl Workshop {
    pub fn run(&self, command: &mut Command) -> Result<()> {
        let log = || self.log.try_clone().context("cannot write to the log");
        command.stdin(Stdio::null()).stdout(log()?).stderr(log()?).run()
    }
}
