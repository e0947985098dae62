//! The results of a run, which go to disk a wave at a time.
//!
//! ```text
//! waves.jsonl   {"format": 1, "machine": {…}}
//!               a `WaveRecord` on each further line
//! ```

mod records;

use std::{
    fs::{self, File, OpenOptions},
    io::{Read, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
pub use records::*;
use serde::{Deserialize, Serialize};

use crate::{plan::Wave, rig::Machine};

const FORMAT: u32 = 1;
const FILE_NAME: &str = "waves.jsonl";

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    machine: Machine,
}

pub struct Results {
    pub folder: PathBuf,
    pub(crate) machine: Machine,
    pub(crate) waves: Vec<WaveRecord>,
    /// Locked, if it is open for writing.
    file: File,
}

impl Results {
    /// Without `resume`, refuses a folder that has results.
    pub fn open(folder: &Path, resume: bool) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        let opened = fs::create_dir_all(folder)
            .and_then(|()| OpenOptions::new().read(true).append(true).create(true).open(&path));
        let file = opened.with_context(|| format!("cannot write {}", path.display()))?;
        ensure!(file.try_lock().is_ok(), "another run is writing to {}", folder.display());
        let mut results =
            Self { folder: folder.into(), machine: Machine::this()?, waves: Vec::new(), file };
        results.load(resume).with_context(|| format!("cannot use {}", path.display()))?;
        Ok(results)
    }

    /// For results that another user owns, or that a run is still adding to.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        let read = || {
            let mut file = File::open(&path)?;
            let Stored { header, mut waves, last, .. } = Stored::read(&mut file)?;
            waves.extend(last);
            let machine = header.context("it is empty")?.machine;
            anyhow::Ok(Self { folder: folder.into(), machine, waves, file })
        };
        read().with_context(|| format!("cannot read the results in {}", path.display()))
    }

    fn load(&mut self, resume: bool) -> Result<()> {
        let Stored { header, waves, whole_bytes, last } = Stored::read(&mut self.file)?;
        self.waves = waves;
        let is_empty = self.waves.is_empty() && last.is_none();
        ensure!(
            resume || is_empty,
            "it has results; add --resume to go on with them, or choose another --out"
        );
        match header.filter(|_| !is_empty) {
            Some(header) => {
                self.machine = header.machine;
                self.file.set_len(whole_bytes)?;
            }
            None => {
                self.file.set_len(0)?;
                self.write(&Header { format: FORMAT, machine: self.machine.clone() })?;
            }
        }
        last.map_or(Ok(()), |wave| self.add(wave))
    }

    /// The latest try.
    pub(crate) fn of(&self, wave: Wave) -> Option<&WaveRecord> {
        let key = (&wave.point.id, &wave.policy.name, wave.repeat, wave.number);
        self.waves.iter().rfind(|it| (&it.point, &it.policy, it.repeat, it.number) == key)
    }

    pub(crate) fn add(&mut self, wave: WaveRecord) -> Result<()> {
        self.write(&wave).context("cannot store a result")?;
        self.waves.push(wave);
        Ok(())
    }

    fn write(&mut self, line: &impl Serialize) -> Result<()> {
        self.file.write_all((serde_json::to_string(line)? + "\n").as_bytes())?;
        Ok(self.file.sync_data()?)
    }
}

/// The file's content.
struct Stored {
    header: Option<Header>,
    waves: Vec<WaveRecord>,
    /// Up to the end of the last line that has one.
    whole_bytes: u64,
    last: Option<WaveRecord>,
}

impl Stored {
    fn read(file: &mut File) -> Result<Self> {
        let (mut bytes, mut waves) = (Vec::new(), Vec::new());
        file.read_to_end(&mut bytes)?;
        let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        let text = str::from_utf8(&bytes[..whole])?.trim_start_matches('\u{feff}');
        let mut lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        let header = lines
            .next()
            .map(|(_, line)| serde_json::from_str::<Header>(line))
            .transpose()
            .context("line 1 is no header")?;
        ensure!(
            header.as_ref().is_none_or(|header| header.format == FORMAT),
            "a later version wrote it"
        );
        for (number, line) in lines {
            waves.push(serde_json::from_str(line).with_context(|| format!("line {number}"))?);
        }
        // A last line with no end is either whole, or what a crash left of one.
        let last = serde_json::from_slice::<WaveRecord>(&bytes[whole..]).ok();
        Ok(Self { header, waves, whole_bytes: whole as u64, last })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finished_waves_outlast_a_torn_write_and_are_never_overwritten() {
        let folder = tempfile::tempdir().unwrap();
        let (open, path) =
            (|resume| Results::open(folder.path(), resume), folder.path().join(FILE_NAME));
        drop(open(false).unwrap());
        let mut results = open(false).unwrap();
        assert!(format!("{:#}", open(true).err().unwrap()).contains("another run"));
        (0..2).for_each(|number| {
            results.add(WaveRecord { number, ..WaveRecord::default() }).unwrap()
        });
        drop(results);
        assert!(format!("{:#}", open(false).err().unwrap()).contains("--resume"));

        let whole = fs::read_to_string(&path).unwrap();
        for damaged in [format!("{whole}{{\"point\": \"a"), whole.trim_end().into()] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(open(true).unwrap().waves.len(), 2);
            assert_eq!(fs::read_to_string(&path).unwrap(), whole);
        }
    }
}
