//! Runs a program that reports as Rust's test harness does, and reads its counts.

use std::io::{self, Read, Write};
use std::ops::AddAssign;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::shell::Run;

/// How long to wait for the rest of the output. A process that a test leaked may never close it.
const DRAIN: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, more: Self) {
        self.passed += more.passed;
        self.failed += more.failed;
        self.skipped += more.skipped;
    }
}

pub struct Outcome {
    pub status: ExitStatus,
    /// `None` if it never printed a result line.
    pub counts: Option<Counts>,
}

/// Its output goes to ours as it comes.
pub fn run(command: &mut Command) -> Result<Outcome> {
    run_and_wait(command, io::stdout(), |child| Ok(child.wait()?))
}

/// For a program that stands for another. `wait` reaps it, and says how the other ended.
pub fn run_and_wait(
    command: &mut Command,
    mut echo: impl Write + Send + 'static,
    wait: impl FnOnce(&mut Child) -> Result<ExitStatus>,
) -> Result<Outcome> {
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot start {}", command.name()))?;
    let mut pipe = child.stdout.take().context("it has no output")?;
    let (sender, chunks) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = [0; 8192];
        while let Ok(length @ 1..) = pipe.read(&mut buffer) {
            let _ = echo.write_all(&buffer[..length]).and_then(|()| echo.flush());
            let _ = sender.send(buffer[..length].to_vec());
        }
    });
    let status = wait(&mut child)?;
    let deadline = Instant::now() + DRAIN;
    let mut output = Vec::new();
    while let Some(left) = deadline.checked_duration_since(Instant::now())
        && let Ok(chunk) = chunks.recv_timeout(left)
    {
        output.extend(chunk);
    }
    Ok(Outcome { status, counts: count(&String::from_utf8_lossy(&output)) })
}

/// The sum of the result lines. An ignored test is a skipped one.
fn count(output: &str) -> Option<Counts> {
    output.lines().filter_map(result_line).reduce(|mut sum, more| {
        sum += more;
        sum
    })
}

fn result_line(line: &str) -> Option<Counts> {
    let (_, fields) = line.strip_prefix("test result: ")?.split_once(". ")?;
    let number = |label| fields.split("; ").find_map(|f| f.strip_suffix(label)?.parse().ok());
    Some(Counts {
        passed: number(" passed")?,
        failed: number(" failed")?,
        skipped: number(" ignored")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_every_result_line() {
        let output = "\
test a ... ok
test result: ok. 3 passed; 0 failed; 1 ignored; 0 measured; 9 filtered out; finished in 0.01s
7 passed, 7 failed
test result: \x1b[31mFAILED\x1b[0m. 10 passed; 2 failed; 0 ignored; 0 measured; 0 filtered out
";
        assert_eq!(count(output), Some(Counts { passed: 13, failed: 2, skipped: 1 }));
    }

    #[test]
    fn a_program_that_stopped_short_has_no_counts() {
        assert_eq!(count("running 2 tests\ntest a ... ok\ntest result: ok. 2 pas"), None);
    }
}
