//! A user's own policy: a program that is sent a line of JSON for each turn, and answers with a verdict.

use std::{path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout},
};
use turnpoint_harness::trace::{Call, excerpt};
use turnpoint_proto::v1::{PreviewResponse, Verdict};

use crate::rig::programs::{command, find};

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_ANSWER_BYTES: u64 = 4096;
const VERDICTS: [Verdict; 4] =
    [Verdict::None, Verdict::Filesystem, Verdict::Process, Verdict::Full];

pub fn verdict_name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::None => "none",
        Verdict::Filesystem => "filesystem",
        Verdict::Process => "process",
        Verdict::Full => "full",
        Verdict::Unspecified => "",
    }
}

pub struct Chooser {
    _process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Chooser {
    pub fn start(words: &[String], folder: &Path) -> Result<Self> {
        let program = find(&words[0], folder).unwrap_or_else(|| words[0].clone().into());
        let started = command(program)
            .args(&words[1..])
            .current_dir(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut process =
            started.with_context(|| format!("cannot start the policy's program {}", words[0]))?;
        let (input, output) =
            process.stdin.take().zip(process.stdout.take()).expect("both are piped");
        Ok(Self { _process: process, input, output: BufReader::new(output) })
    }

    pub async fn ask(&mut self, question: &Value) -> Result<Verdict> {
        let mut answer = Vec::new();
        let exchange = async {
            // A program that has ended shows as the end of its output.
            let _ = self.input.write_all(format!("{question}\n").as_bytes()).await;
            (&mut self.output).take(MAX_ANSWER_BYTES).read_until(b'\n', &mut answer).await
        };
        match tokio::time::timeout(PATIENCE, exchange).await {
            Err(_) => {
                bail!("the policy's program gave no answer in a minute; it must flush each line")
            }
            Ok(Ok(0) | Err(_)) => bail!("the policy's program ended without an answer"),
            Ok(Ok(_)) => {}
        }
        let answer = String::from_utf8_lossy(&answer);
        let verdict =
            VERDICTS.into_iter().find(|&it| verdict_name(it) == answer.trim().trim_matches('"'));
        verdict.with_context(|| {
            format!(
                "the policy's program answered {:?}, not none, filesystem, process or full",
                excerpt(&answer, 60)
            )
        })
    }
}

pub fn question(
    trace: &str,
    turn: usize,
    calls: &[Call],
    codes: &[i32],
    changes: &PreviewResponse,
) -> Value {
    let kind = |name: &str| name.rsplit('_').next().unwrap_or_default().to_lowercase();
    let calls = calls
        .iter()
        .zip(codes)
        .map(|(call, code)| json!({"tool": call.tool, "subject": call.subject(), "code": code}));
    let paths = changes
        .paths
        .iter()
        .map(|it| json!({"kind": kind(it.kind().as_str_name()), "path": it.path}));
    let processes = changes
        .processes
        .iter()
        .map(|it| json!({"kind": kind(it.kind().as_str_name()), "pid": it.pid, "name": it.name}));
    json!({
        "trace": trace,
        "turn": turn,
        "calls": Vec::from_iter(calls),
        "paths": Vec::from_iter(paths),
        "paths_omitted": changes.paths_omitted,
        "processes": Vec::from_iter(processes),
        "verdict": verdict_name(changes.verdict()),
        "reason": changes.reason,
    })
}
