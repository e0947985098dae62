//! Makes a recording's calls with `runc exec`, and with bash and coreutils inside.
//!
//! A survivor that held a pipe to the host could not be dumped, so commands write to files in
//! `/dev/shm`. Sessions are kept there too, and CRIU saves both. A command's text travels in a
//! variable, where a `pkill -f` in it does not find its own wrappers.

use std::process::Stdio;

use async_trait::async_trait;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Status;
use turnpoint_harness::tools::{Ended, Failure, Job, MAX_OUTPUT_BYTES, Machine, Outcome, quote};
use turnpoint_proto::v1::{ExecRequest, Exit};

use super::Stock;

/// Runs the command in this process.
const COMMAND: &str = r#"
    _text=$STOCK_TEXT _saved=$STOCK_SESSION _keeps=$STOCK_KEEPS
    unset STOCK_TEXT STOCK_SESSION STOCK_KEEPS
    if [ -f "$_saved" ]; then . "$_saved" 2>/dev/null; fi
    if [ "$_keeps" ]; then trap '{ export -p; declare -f; printf "cd %q\n" "$PWD"; } >"$_saved"' EXIT; fi
    eval -- "$_text""#;
const RUN: &str = r#"
    at=/dev/shm/.command-$$ began=$SECONDS
    cat >"$at.in"
    timeout --signal KILL "$2" bash -c "$1" bash <"$at.in" >>"$at" 2>&1 & wait $! 2>/dev/null
    code=$?
    tail -c "$3" "$at"
    : >"$at" >"$at.in"
    if [ $code = 137 ] && [ "$2" != 0 ] && [ $((SECONDS - began)) -ge "${2%.*}" ]; then exit 124; fi
    exit $code"#;
const START: &str = r#"
    cat >"/dev/shm/.command-$$.in"
    set -m
    (exec bash -c "$1" bash <"/dev/shm/.command-$$.in" >>"/dev/shm/.job-$BASHPID" 2>&1) &>/dev/null &
    echo $!
    exec &>/dev/null
    for _ in {1..100}; do [ ! -s /dev/shm/.job-$! ] && kill -0 $! && sleep 0.02 || break; done"#;
const WRITE: &str =
    r#"mkdir -p -- "${1%/*}/" && cat >"$1" && if [ "$2" ]; then chmod "$2" -- "$1"; fi"#;
const UNPACK: &str = r#"
    at=$(mktemp -d) && tar -xC "$at" && mkdir -p -- "${1%/*}/" && shopt -s dotglob && cp -aT -- "$at"/* "$1" && rm -r "$at""#;
const NO_SUCH_FILE: i32 = 44;
const READ: &str = r#"[ -e "$1" ] || exit 44; [ -f "$1" ] && cat -- "$1""#;

impl Stock {
    /// Keeps the first `max_bytes` of what it prints.
    async fn bash(
        &self,
        options: &[String],
        words: &[&str],
        input: &[u8],
        max_bytes: usize,
    ) -> Result<Ended, Failure> {
        let ended = async {
            let container = self.container()?;
            let mut exec = container.runc();
            exec.arg("exec")
                .args(options)
                .arg(container.id())
                .args(["bash", "-c", words[0], "bash"])
                .args(&words[1..]);
            let mut child =
                exec.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
            let (mut stdin, mut stdout) =
                child.stdin.take().zip(child.stdout.take()).expect("both are piped");
            let mut output = Vec::new();
            let reading = async {
                (&mut stdout).take(max_bytes as u64).read_to_end(&mut output).await?;
                tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await
            };
            // It need not read its input.
            tokio::join!(reading, async move { stdin.write_all(input).await }).0?;
            let code = child.wait().await?.code().unwrap_or(1);
            anyhow::Ok(Ended { exit: Exit { code, signal: None, timed_out: code == 124 }, output })
        };
        ended
            .await
            .map_err(|error| Failure::Down(Status::internal(format!("runc exec: {error:#}"))))
    }

    async fn tool(
        &self,
        words: &[&str],
        input: &[u8],
        max_bytes: usize,
    ) -> Result<Vec<u8>, Failure> {
        match Outcome::from(self.bash(&[], words, input, max_bytes).await?) {
            Outcome { code: 0, output, .. } => Ok(output),
            Outcome { code: NO_SUCH_FILE, .. } => {
                Err(Failure::Missing("there is no such file".into()))
            }
            Outcome { why, .. } => Err(Failure::Tool(why)),
        }
    }
}

#[async_trait(?Send)]
impl Machine for Stock {
    async fn run(&self, request: ExecRequest, input: &[u8]) -> Result<Ended, Failure> {
        let (seconds, max_bytes) =
            ((request.timeout_ms as f64 / 1e3).to_string(), MAX_OUTPUT_BYTES.to_string());
        self.bash(
            &options(&request)?,
            &[RUN, COMMAND, &seconds, &max_bytes],
            input,
            MAX_OUTPUT_BYTES,
        )
        .await
    }

    async fn start(&self, request: ExecRequest, input: &[u8]) -> Result<Job, Failure> {
        let started = self.bash(&options(&request)?, &[START, COMMAND], input, 20).await?;
        let pid = String::from_utf8_lossy(&started.output).trim().parse();
        Ok(Job {
            command: pid.map_err(|_| Failure::Tool("the job did not start".into()))?,
            offset: 0,
        })
    }

    async fn read_job(&self, job: &mut Job) -> Result<(), Failure> {
        let words = [
            r#"tail -c "+$2" "/dev/shm/.job-$1""#,
            &job.command.to_string(),
            &(job.offset + 1).to_string(),
        ];
        let read = self.tool(&words, &[], MAX_OUTPUT_BYTES).await?.len();
        job.offset += read as u64;
        Ok(())
    }

    async fn signal(&self, job: &Job, signal: i32) -> Result<(), Failure> {
        self.tool(
            &[r#"kill -n "$2" -- "-$1""#, &job.command.to_string(), &signal.to_string()],
            &[],
            0,
        )
        .await
        .map(drop)
    }

    async fn write(
        &self,
        path: &str,
        content: &[u8],
        mode: Option<u32>,
        archive: bool,
    ) -> Result<(), Failure> {
        let mode = mode.map(|mode| format!("{mode:o}")).unwrap_or_default();
        self.tool(&[if archive { UNPACK } else { WRITE }, path, &mode], content, 0).await.map(drop)
    }

    async fn read(&self, path: &str, max_bytes: usize) -> Result<Vec<u8>, Failure> {
        self.tool(&[READ, path], &[], max_bytes).await
    }
}

/// For `runc exec`.
fn options(request: &ExecRequest) -> Result<Vec<String>, Failure> {
    let ExecRequest { directory, environment, session, .. } = request;
    let raw = request.raw_argv.iter().map(|word| str::from_utf8(word).ok());
    let argv: Option<Vec<_>> = request.argv.iter().map(|word| Some(&**word)).chain(raw).collect();
    let is_plain = request.terminal.is_none() && matches!(&*request.user, "" | "0" | "root");
    let Some(argv) = argv.filter(|_| is_plain) else {
        let why = "the stock baseline cannot play a command with a terminal, another user, or words that are not UTF-8";
        return Err(Failure::Down(Status::unimplemented(why)));
    };
    let line = || Vec::from_iter(argv.iter().map(|word| quote(word))).join(" ");
    let text = match &argv[..] {
        _ if session.is_empty() => format!("exec {}", line()),
        [script] | ["bash" | "sh", "-c", script] => (*script).into(),
        _ => line(),
    };
    let text = if directory.is_empty() {
        text
    } else {
        format!("cd -- {} || exit 126; {text}", quote(directory))
    };
    let saved = if session.is_empty() {
        String::new()
    } else {
        format!("/dev/shm/.session-{}", blake3::hash(session.as_bytes()))
    };
    let keeps = if session.is_empty() || request.background { "" } else { "1" };
    let given = environment.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let all =
        given.chain([("STOCK_TEXT", &*text), ("STOCK_SESSION", &saved), ("STOCK_KEEPS", keeps)]);
    Ok(all.map(|(name, value)| format!("--env={name}={value}")).collect())
}
