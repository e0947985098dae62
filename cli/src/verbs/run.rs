use std::{ffi::OsString, os::unix::ffi::OsStringExt, process::ExitCode, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use serde_json::json;
use tonic::Status;
use turnpoint_proto::{
    Client, INSIDE_AGENT, is_away,
    v1::{
        AcknowledgeRequest, AttachRequest, EndTurnRequest, ExecRequest, Exit, GetSandboxRequest,
        GetTurnRequest, ListJobsRequest, TakeOverRequest, TurnState,
    },
};

use super::{Context, create::Blueprint, exec};
use crate::{command::Relay, failure, output, output::Closed, units};

const NEW: &str = "A new sandbox";
const RETRY_PERIOD: Duration = Duration::from_millis(100);

/// Run an agent inside a sandbox, where a crash takes it back to its last call to the model
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint run --image my-agent --copy .:/app -w /app -- mini -y -t 'Fix the tests'
  turnpoint run box --image my-agent --runtime microvm --watch tokens=2000000 -d -- agent
  turnpoint run box -- agent
  turnpoint run box --take-over

With --image or --rootfs it makes the sandbox, and the options of `create` apply. With no command it
follows the agent that is there. It exits with the agent's code once its last turn is saved, or with
125 if turnpoint itself failed. Ctrl-C leaves the agent running; `turnpoint signal` ends it.")]
#[command(group = clap::ArgGroup::new("origin").args(["image", "rootfs"]))]
#[command(mut_args(|it| if it.get_help_heading() == Some(NEW) { it.requires("origin") } else { it }))]
pub struct Run {
    /// The sandbox [default: a new name]
    name: Option<String>,
    /// The directory to start in [default: the image's, or /]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Set a variable; NAME alone passes on the value it has here
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = units::variable)]
    env: Vec<(String, String)>,
    /// Set a variable that no journal has; it is saved with the agent's memory
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = units::variable)]
    secret: Vec<(String, String)>,
    /// Run as this user, by name or number [default: the image's, or root]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Return once the agent has started and is saved, and print the sandbox's name
    #[arg(short, long, requires = "argv")]
    detach: bool,
    /// Fence any other client that follows it
    #[arg(long)]
    take_over: bool,
    /// The agent's program and arguments
    #[arg(last = true, value_name = "AGENT")]
    argv: Vec<OsString>,
    #[command(flatten, next_help_heading = NEW)]
    blueprint: Blueprint,
}

/// Sees an agent through crashes, rewinds and restarts of the daemon.
struct Follower {
    client: Client,
    /// With no arguments, it starts nothing.
    request: ExecRequest,
    json: bool,
    job: Option<(u64, Relay)>,
    /// When it last looked.
    epoch: u64,
}

impl Run {
    pub async fn run(self, context: &Context) -> Result<ExitCode> {
        let is_new = self.blueprint.has_origin();
        ensure!(is_new || self.name.is_some(), "name a sandbox, or give --image or --rootfs");
        ensure!(!is_new || !self.argv.is_empty(), "give the agent's command, after `--`");
        let unique =
            format!("{:x}-{}", std::time::UNIX_EPOCH.elapsed()?.as_millis(), std::process::id());
        let (sandbox, mut agent) =
            (self.name.unwrap_or(format!("run-{unique}")), INSIDE_AGENT.to_owned());
        if is_new {
            self.blueprint.create(&sandbox, context).await?;
            output::note(&format!("created {sandbox}"));
        }
        if self.take_over {
            let request = TakeOverRequest { sandbox: sandbox.clone(), agent };
            agent = context.oversee().await?.take_over(request).await?.into_inner().agent;
        }
        let request = ExecRequest {
            sandbox,
            agent,
            raw_argv: self.argv.into_iter().map(OsString::into_vec).collect(),
            directory: self.workdir.unwrap_or_default(),
            environment: self.env.into_iter().collect(),
            secrets: self.secret.into_iter().collect(),
            user: self.user.unwrap_or_default(),
            background: true,
            is_agent: true,
            request_id: unique,
            ..ExecRequest::default()
        };
        let mut follower = Follower {
            client: context.connect().await?,
            request,
            json: context.json,
            job: None,
            epoch: 0,
        };
        let exit = follower.insist(self.detach).await?;
        let ((command, relay), sandbox) =
            (follower.job.context("it did not start")?, follower.request.sandbox);
        match exit {
            Some(_) => relay.finish(exit),
            None => context
                .print(&json!({"sandbox": sandbox, "command": command}), &sandbox)
                .map(|()| ExitCode::SUCCESS),
        }
    }
}

impl Follower {
    async fn insist(&mut self, detach: bool) -> Result<Option<Exit>> {
        let mut said = String::new();
        loop {
            let error = match self.attempt(detach).await {
                Err(error) => error,
                done => return done,
            };
            let status = error.downcast_ref::<Status>();
            let reason = status.map(turnpoint_proto::reason);
            match reason {
                Some("REWOUND" | "NOT_RUNNING") => {}
                Some("NOT_RECOVERED" | "NOT_DURABLE" | "ESCALATED" | "DRAINED" | "UNAVAILABLE") => {
                    let words = failure::describe(error.as_ref());
                    if std::mem::replace(&mut said, words) != said {
                        output::note(&format!("waiting, as {said}"));
                    }
                }
                _ if status.is_some_and(is_away) => {}
                _ if reason != Some("FENCED")
                    && !error.is::<Closed>()
                    && self.has_moved_on().await => {}
                _ => return Err(error),
            }
            tokio::time::sleep(RETRY_PERIOD).await;
        }
    }

    async fn attempt(&mut self, detach: bool) -> Result<Option<Exit>> {
        let (sandbox, agent) = (self.request.sandbox.clone(), self.request.agent.clone());
        let request = AcknowledgeRequest { sandbox: sandbox.clone(), agent, ..Default::default() };
        self.epoch =
            self.client.acknowledge(request).await?.into_inner().sandbox.unwrap_or_default().epoch;
        let jobs = self
            .client
            .list_jobs(ListJobsRequest { sandbox: sandbox.clone() })
            .await?
            .into_inner()
            .jobs;
        // A restore may have gone back to before its start.
        self.job.take_if(|(command, _)| jobs.iter().all(|job| job.command != *command));
        if self.job.is_none() {
            let command = match self.request.raw_argv.is_empty() {
                true => {
                    jobs.iter()
                        .rfind(|it| it.is_agent)
                        .with_context(|| {
                            format!("{sandbox} has no agent; give its command after `--`")
                        })?
                        .command
                }
                false => exec::start(self.client.clone(), self.request.clone()).await?.0,
            };
            self.job = Some((command, Relay::new(&sandbox, command, 0, self.json)));
        }
        if detach {
            return self.save().await.map(|()| None);
        }
        let Some((command, relay)) = &mut self.job else { return Ok(None) };
        let request =
            AttachRequest { sandbox, command: *command, offset: relay.offset(), follow: true };
        let exit = relay.follow(&mut self.client.attach(request).await?.into_inner()).await?;
        let exit = exit.context("the daemon did not say how the agent ended")?;
        self.save().await.map(|()| Some(exit))
    }

    /// What it has seen counts only once a turn of the same epoch is durable.
    async fn save(&mut self) -> Result<()> {
        let (sandbox, agent) = (self.request.sandbox.clone(), self.request.agent.clone());
        let request = EndTurnRequest { sandbox: sandbox.clone(), agent, ..Default::default() };
        let turn = self.client.end_turn(request).await?.into_inner().turn;
        let turn = self
            .client
            .get_turn(GetTurnRequest { sandbox, turn, wait: true, ..Default::default() })
            .await?
            .into_inner();
        if turn.state() != TurnState::Durable || turn.epoch != self.epoch {
            bail!("turn {} was not saved: {}", turn.turn, turn.reason);
        }
        Ok(())
    }

    /// Whether a crash or a restore explains a failure.
    async fn has_moved_on(&mut self) -> bool {
        tokio::time::sleep(RETRY_PERIOD).await;
        match self
            .client
            .get_sandbox(GetSandboxRequest { sandbox: self.request.sandbox.clone() })
            .await
        {
            Ok(now) => {
                self.epoch != 0
                    && (now.get_ref().epoch != self.epoch || now.get_ref().init_pid == 0)
            }
            Err(status) => is_away(&status),
        }
    }
}
