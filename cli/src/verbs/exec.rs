use std::{
    collections::BTreeMap, ffi::OsString, os::unix::ffi::OsStringExt, pin::pin, process::ExitCode,
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::time::timeout;
use tonic::Streaming;
use turnpoint_proto::{
    Client,
    v1::{CommandEvent, ExecRequest, command_event::Event},
};

use super::{Agent, Context, RequestId};
use crate::{
    command::{self, Command, RawMode, Relay},
    output::Closed,
    signals::{Interrupted, Interrupts},
    units,
};

/// How long to wait for an answer that is probably on its way, when we have reason to leave.
const GRACE: Duration = Duration::from_secs(1);

/// Pass the gate and run a command, with its streams and exit code passed through
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint exec box -- ls -l /
  turnpoint exec box -w /app -e CI=1 --timeout 2m -- make test
  turnpoint exec box --session main -- cd /app
  turnpoint exec box --secret GH_TOKEN -- gh pr list
  turnpoint exec box -d -- python3 -m http.server
  turnpoint exec box -t -- bash

Exits with the command's code; 124 after a timeout, 125 if turnpoint itself failed, 126 if the
command could not be started, and 127 if there is no such program.")]
pub struct Exec {
    /// The sandbox
    name: String,
    /// Run in a shell that keeps its directory, variables and functions under this name
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// The directory to start in [default: the session's, or the image's, or /]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Set a variable; NAME alone passes on the value it has here
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = units::variable)]
    env: Vec<(String, String)>,
    /// Set a variable that is never stored; NAME alone passes on the value it has here, which keeps
    /// it out of this command line
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = units::variable)]
    secret: Vec<(String, String)>,
    /// Run as this user, by name or number [default: the image's, or root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Kill its whole process group after this long, such as 30, 500ms or 2m
    #[arg(long, value_name = "TIME", value_parser = units::duration_ms)]
    timeout: Option<u64>,
    /// Start it as a background job, and print the job's number
    #[arg(short, long)]
    detach: bool,
    /// Leave this job out of checkpoints, and start it again after a restore
    #[arg(long, requires = "detach")]
    restartable: bool,
    /// Give it a terminal
    #[arg(short, long)]
    tty: bool,
    /// It is an agent: point it at the LLM proxy, as `run` does
    #[arg(long, conflicts_with = "restartable")]
    is_agent: bool,
    #[command(flatten)]
    agent: Agent,
    #[command(flatten)]
    request: RequestId,
    /// The program and its arguments; with --session, a single word is a script
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    argv: Vec<OsString>,
}

impl Exec {
    pub async fn run(self, context: &Context) -> Result<ExitCode> {
        let client = context.connect().await?;
        let request = self.request(!self.detach && command::has_input());
        if self.detach {
            let (id, _) = start(client, request).await?;
            context.print(&json!({"command": id}), &id.to_string())?;
            return Ok(ExitCode::SUCCESS);
        }

        let (has_input, terminal) = (request.open_input, request.terminal);
        let mut interrupts = Interrupts::catch()?;
        let mut starting = pin!(start(client.clone(), request));
        let (started, early_signal) = match interrupts.unless(&mut starting).await {
            Ok(started) => (started, None),
            // It may be starting at this moment, and would then run on unseen.
            Err(Interrupted(signal)) => {
                (timeout(GRACE, starting).await.map_err(|_| Interrupted(signal))?, Some(signal))
            }
        };
        let (id, mut events) = started?;
        let mut relay = Relay::new(&self.name, id, 0, context.json);
        let command = Command { client, sandbox: self.name, agent: self.agent.id(), id };

        let raw_mode = if self.tty && has_input { RawMode::enter()? } else { None };
        let serve = async {
            let feed =
                async { if has_input { command.feed(&self.request.id()).await } else { Ok(()) } };
            let resize = async {
                if let Some(size) = terminal { command.follow_resizes(size).await } else { Ok(()) }
            };
            let error = tokio::select! {
                Err(error) = feed => error,
                Err(error) = resize => error,
                error = command.forward_signals(early_signal, &mut interrupts) => error,
            };
            // If these failed because the command is over, its own stream tells the better story.
            tokio::time::sleep(GRACE).await;
            error
        };
        let exit = tokio::select! {
            exit = relay.run(&mut events) => exit,
            error = serve => Err(error),
        };
        drop(raw_mode);

        if exit.as_ref().is_err_and(|error| error.is::<Closed>()) {
            // As in a local pipeline, or `exec box -- yes | head` would leave `yes` running.
            drop(events);
            let _ = timeout(GRACE, command.signal(Signal::SIGPIPE)).await;
        }
        relay.finish(Some(exit?.context("the daemon did not say how the command ended")?))
    }

    fn request(&self, open_input: bool) -> ExecRequest {
        let text = self.argv.iter().map(|word| word.to_str().map(str::to_owned)).collect();
        let (argv, raw_argv) = match text {
            Some(argv) => (argv, Vec::new()),
            None => (Vec::new(), self.argv.iter().cloned().map(OsString::into_vec).collect()),
        };
        let mut environment: BTreeMap<_, _> = self.env.iter().cloned().collect();
        if let (true, Ok(term)) = (self.tty, std::env::var("TERM")) {
            environment.entry("TERM".to_owned()).or_insert(term);
        }
        ExecRequest {
            sandbox: self.name.clone(),
            agent: self.agent.id(),
            argv,
            raw_argv,
            directory: self.workdir.clone().unwrap_or_default(),
            environment,
            secrets: self.secret.iter().cloned().collect(),
            user: self.user.clone().unwrap_or_default(),
            timeout_ms: self.timeout.unwrap_or(0),
            session: self.session.clone().unwrap_or_default(),
            background: self.detach,
            restartable: self.restartable,
            terminal: self.tty.then(command::terminal_size),
            open_input,
            is_agent: self.is_agent,
            request_id: self.request.id(),
        }
    }
}

pub async fn start(
    mut client: Client,
    request: ExecRequest,
) -> Result<(u64, Streaming<CommandEvent>)> {
    let mut events = client.exec(request).await?.into_inner();
    match events.message().await?.and_then(|message| message.event) {
        Some(Event::Started(started)) => Ok((started.command, events)),
        _ => bail!("the daemon did not say that the command had started"),
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn request(words: &[&[u8]]) -> ExecRequest {
        let words = words.iter().map(|word| OsString::from_vec(word.to_vec()));
        let parser = Exec::augment_args(clap::Command::new("exec")).no_binary_name(true);
        Exec::from_arg_matches(&parser.get_matches_from(words)).unwrap().request(false)
    }

    #[test]
    fn arguments_are_raw_only_when_one_is_not_utf8() {
        let text = request(&[b"box", b"--", b"ls", b"-d", b"--"]);
        assert_eq!(text.argv, ["ls", "-d", "--"]);
        assert!(text.raw_argv.is_empty() && !text.background);

        let raw = request(&[b"box", b"--", b"ls", b"\xff"]);
        assert_eq!(raw.raw_argv, [b"ls".as_slice(), b"\xff"]);
        assert!(raw.argv.is_empty());
    }
}
