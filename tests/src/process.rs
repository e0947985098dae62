//! Runs a program to its end, or in the background.

use std::{
    ffi::OsStr,
    fs::File,
    io::{Read, Seek, Write},
    process::{Child, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::wait_until;

/// `wrapper` is a command that ends by running its arguments, such as `env` or `nsenter`.
pub fn through(wrapper: &[String], program: impl AsRef<OsStr>) -> Command {
    let mut words = wrapper.iter().map(OsStr::new).chain([program.as_ref()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

pub trait Run {
    fn start_with(&mut self, input: &[u8]) -> Running;

    fn start(&mut self) -> Running {
        self.start_with(b"")
    }

    fn run(&mut self) -> Ran {
        self.start().finish()
    }
}

/// It is killed when dropped.
pub struct Running {
    line: String,
    child: Child,
    outputs: [tempfile::NamedTempFile; 2],
}

#[derive(Debug)]
pub struct Ran {
    line: String,
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Run for Command {
    fn start_with(&mut self, input: &[u8]) -> Running {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(input).and_then(|()| file.rewind()).unwrap();
        let stdin = if input.is_empty() { Stdio::null() } else { file.into() };
        let outputs = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let [stdout, stderr] = outputs.each_ref().map(|file| file.reopen().unwrap());
        let line = format!("{:.400}", format!("{:?}", self.get_args().collect::<Vec<_>>()));
        let child = self.stdin(stdin).stdout(stdout).stderr(stderr).spawn().expect(&line);
        Running { line, child, outputs }
    }
}

impl Running {
    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Its stdout and stderr so far.
    pub fn said(&self) -> [Vec<u8>; 2] {
        self.outputs.each_ref().map(|output| {
            let mut bytes = Vec::new();
            File::open(output).and_then(|mut file| file.read_to_end(&mut bytes)).unwrap();
            bytes
        })
    }

    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        wait_until(&format!("{} prints {text}", self.line), || {
            String::from_utf8_lossy(&self.said()[0]).contains(text)
        });
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn wait(&mut self) {
        wait_until(&format!("{} ends", self.line), || self.has_ended());
    }

    pub fn finish(mut self) -> Ran {
        self.wait();
        let (code, [stdout, stderr]) = (self.child.wait().unwrap().code(), self.said());
        Ran {
            line: self.line.clone(),
            code,
            stdout,
            stderr: String::from_utf8_lossy(&stderr).into(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Ran {
    /// Its output, without the last line's end.
    #[track_caller]
    pub fn ok(&self) -> String {
        let stdout = String::from_utf8_lossy(&self.stdout);
        assert_eq!(self.code, Some(0), "{}\n{stdout:.4000}\n{:.4000}", self.line, self.stderr);
        stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Asserts that it failed with one line that holds these words.
    #[track_caller]
    pub fn refused(&self, words: &str) {
        let Self { line, code, stderr, .. } = self;
        let is_clear = stderr.lines().count() == 1
            && stderr.contains(words)
            && !stderr.contains("turnpoint: turnpoint:");
        assert!(
            code.is_some_and(|code| code != 0) && is_clear,
            "{line} gave {code:?}, not {words:?}:\n{stderr}"
        );
    }
}
