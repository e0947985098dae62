//! The verbs that are clients of the API, a file each.

mod approve;
mod attach;
mod bench;
mod cp;
mod create;
mod diff;
mod download;
mod drain;
mod effects;
mod escalations;
mod evidence;
mod exec;
mod export;
mod fork;
mod fsck;
mod gate;
mod gc;
mod heartbeat;
mod hosts;
mod import;
mod jobs;
mod journal;
mod kill;
mod log;
mod ls;
mod mcp;
mod messages;
mod migrate;
mod network;
mod page;
mod pin;
mod proxy;
mod references;
mod replay;
mod restore;
mod rm;
mod run;
mod signal;
mod sleep;
mod status;
mod takeover;
mod token;
mod turn;
mod upload;
mod verify;

use std::{process::ExitCode, str::FromStr};

use anyhow::Result;
use serde::Serialize;
use turnpoint_proto::{
    Address, Bookkeeper, Client, Overseer,
    v1::{ListSandboxesRequest, SandboxState},
};

use crate::output;

#[derive(clap::Subcommand)]
pub enum Verb {
    Status(status::Status),
    Create(Box<create::Create>),
    Run(Box<run::Run>),
    Ls(ls::Ls),
    Exec(exec::Exec),
    Jobs(jobs::Jobs),
    Attach(attach::Attach),
    Signal(signal::Signal),
    Network(network::Network),
    Cp(cp::Cp),
    Upload(upload::Upload),
    Download(download::Download),
    Turn(turn::Turn),
    Gate(gate::Gate),
    Log(log::Log),
    Journal(journal::Journal),
    Diff(diff::Diff),
    Verify(verify::Verify),
    Fsck(fsck::Fsck),
    Kill(kill::Kill),
    Restore(restore::Restore),
    Fork(fork::Fork),
    Pin(pin::Pin),
    Unpin(pin::Unpin),
    Gc(gc::Gc),
    Sleep(sleep::Sleep),
    Drain(drain::Drain),
    Hosts(hosts::Hosts),
    Migrate(migrate::Migrate),
    Export(export::Export),
    Import(import::Import),
    Rm(rm::Rm),
    Proxy(proxy::Proxy),
    Messages(messages::Messages),
    Note(messages::Note),
    References(references::References),
    Evidence(evidence::Evidence),
    Heartbeat(heartbeat::Heartbeat),
    Takeover(takeover::Takeover),
    Effects(effects::Effects),
    Approve(approve::Approve),
    Escalations(escalations::Escalations),
    Mcp(mcp::Mcp),
    Page(page::Page),
    Token(token::Token),
    Replay(replay::Replay),
    Bench(bench::Bench),
}

impl Verb {
    pub async fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Exec(verb) => return verb.run(context).await,
            Self::Attach(verb) => return verb.run(context).await,
            Self::Bench(verb) => return verb.run(context).await,
            Self::Run(verb) => return verb.run(context).await,
            Self::Proxy(verb) => verb.run(context).await?,
            Self::Messages(verb) => verb.run(context).await?,
            Self::Note(verb) => verb.run(context).await?,
            Self::References(verb) => verb.run(context).await?,
            Self::Evidence(verb) => verb.run(context).await?,
            Self::Heartbeat(verb) => verb.run(context).await?,
            Self::Takeover(verb) => verb.run(context).await?,
            Self::Effects(verb) => verb.run(context).await?,
            Self::Approve(verb) => verb.run(context).await?,
            Self::Escalations(verb) => verb.run(context).await?,
            Self::Status(verb) => verb.run(context).await?,
            Self::Create(verb) => verb.run(context).await?,
            Self::Ls(verb) => verb.run(context).await?,
            Self::Jobs(verb) => verb.run(context).await?,
            Self::Signal(verb) => verb.run(context).await?,
            Self::Network(verb) => verb.run(context).await?,
            Self::Cp(verb) => verb.run(context).await?,
            Self::Upload(verb) => verb.run(context).await?,
            Self::Download(verb) => verb.run(context).await?,
            Self::Turn(verb) => verb.run(context).await?,
            Self::Gate(verb) => verb.run(context).await?,
            Self::Log(verb) => verb.run(context).await?,
            Self::Journal(verb) => verb.run(context).await?,
            Self::Diff(verb) => verb.run(context).await?,
            Self::Verify(verb) => verb.run(context).await?,
            Self::Fsck(verb) => verb.run(context).await?,
            Self::Kill(verb) => verb.run(context).await?,
            Self::Restore(verb) => verb.run(context).await?,
            Self::Fork(verb) => verb.run(context).await?,
            Self::Pin(verb) => verb.run(context).await?,
            Self::Unpin(verb) => verb.run(context).await?,
            Self::Gc(verb) => verb.run(context).await?,
            Self::Sleep(verb) => verb.run(context).await?,
            Self::Drain(verb) => verb.run(context).await?,
            Self::Hosts(verb) => verb.run(context).await?,
            Self::Migrate(verb) => verb.run(context).await?,
            Self::Export(verb) => verb.run(context).await?,
            Self::Import(verb) => verb.run(context).await?,
            Self::Rm(verb) => verb.run(context).await?,
            Self::Mcp(verb) => verb.run(context).await?,
            Self::Page(verb) => verb.run(context).await?,
            Self::Token(verb) => verb.run(context).await?,
            Self::Replay(verb) => verb.run(context).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// The global options.
pub struct Context {
    pub address: Address,
    pub json: bool,
}

impl Context {
    async fn connect(&self) -> Result<Client> {
        Ok(self.address.client().await?)
    }

    async fn oversee(&self) -> Result<Overseer> {
        Ok(self.address.overseer().await?)
    }

    async fn keep_books(&self) -> Result<Bookkeeper> {
        Ok(self.address.bookkeeper().await?)
    }

    /// Prints a result that is one line for people.
    fn print(&self, json: &impl Serialize, line: &str) -> Result<()> {
        if self.json { output::json(json) } else { output::line(line) }
    }
}

#[derive(clap::Args)]
struct Agent {
    /// Which agent this is, if several share the sandbox; each has its own state and gate
    #[arg(long, value_name = "ID")]
    agent: Option<String>,
}

impl Agent {
    fn id(&self) -> String {
        self.agent.clone().unwrap_or_default()
    }
}

#[derive(clap::Args)]
struct RequestId {
    /// Makes this safe to repeat: a second call with the same id gets the first one's answer
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
}

impl RequestId {
    fn id(&self) -> String {
        self.request_id.clone().unwrap_or_default()
    }
}

/// A turn's number, or else a pin's label.
#[derive(Clone, Default)]
struct TurnName {
    turn: Option<u64>,
    label: String,
}

impl FromStr for TurnName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(turn) => Ok(Self { turn: Some(turn), label: String::new() }),
            Err(_) if text.contains(|c: char| !c.is_ascii_digit()) => {
                Ok(Self { turn: None, label: text.into() })
            }
            Err(_) => Err("give a turn's number, or a label".into()),
        }
    }
}

/// The sandboxes that are named; or with no name, all that have been made.
async fn named_or_all(client: &mut Client, names: Vec<String>) -> Result<Vec<String>> {
    if !names.is_empty() {
        return Ok(names);
    }
    let all = client.list_sandboxes(ListSandboxesRequest::default()).await?.into_inner();
    let made = all.sandboxes.into_iter().filter(|it| it.state() != SandboxState::Creating);
    Ok(made.map(|sandbox| sandbox.name).collect())
}

/// What a new sandbox runs in.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Runtime {
    Container,
    /// Firecracker, with one core and 1G unless its limits say otherwise
    Microvm,
}

impl Runtime {
    fn in_api(self) -> turnpoint_proto::v1::Runtime {
        match self {
            Self::Container => turnpoint_proto::v1::Runtime::Container,
            Self::Microvm => turnpoint_proto::v1::Runtime::Microvm,
        }
    }
}
