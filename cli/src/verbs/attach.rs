use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde_json::json;
use turnpoint_proto::v1::{
    AttachRequest, ListTurnsRequest, ObserveRequest, Verdict, observe_request::Subject,
};

use super::Context;
use crate::command::Relay;

/// Read a job's output; or judge the turns of a container that another runtime started
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint attach box 4
  turnpoint attach box 4 --follow --offset 1024
  turnpoint attach web --container 3f2a9c1b7d10
  turnpoint attach web

With a job, it exits with the command's code if it has ended, 0 if it still runs, and 125 if
turnpoint itself failed. Ctrl-C leaves the command running.

With a container, `turn`, `log`, `diff` and `rm` then take the name, and nothing is saved. With a
name alone, it prints the share of checkpoints that the verdicts would have saved.")]
pub struct Attach {
    /// The sandbox, or a name for the container
    name: String,
    /// The number that `exec --detach` or `jobs` printed
    #[arg(group = "what")]
    job: Option<u64>,
    /// Keep reading until the command ends
    #[arg(short, long, requires = "job")]
    follow: bool,
    /// Start this many bytes in, counting stdout and stderr together
    #[arg(long, value_name = "BYTES", requires = "job")]
    offset: Option<u64>,
    /// The container of this id
    #[arg(long, value_name = "ID", group = "what")]
    container: Option<String>,
    /// The container that this process is in
    #[arg(long, group = "what")]
    pid: Option<u32>,
    /// The container that has this cgroup, in the v2 tree
    #[arg(long, value_name = "PATH", group = "what")]
    cgroup: Option<String>,
}

impl Attach {
    pub async fn run(self, context: &Context) -> Result<ExitCode> {
        let Self { name, job, follow, offset, container, pid, cgroup } = self;
        let Some(job) = job else {
            let subject = container
                .map(Subject::Container)
                .or(pid.map(Subject::Pid))
                .or(cgroup.map(Subject::Cgroup));
            return observe(name, subject, context).await.map(|()| ExitCode::SUCCESS);
        };
        let offset = offset.unwrap_or(0);
        let mut relay = Relay::new(&name, job, offset, context.json);
        let request = AttachRequest { sandbox: name, command: job, offset, follow };
        let mut events = context.connect().await?.attach(request).await?.into_inner();
        let exit = relay.run(&mut events).await?;
        ensure!(exit.is_some() || !follow, "the daemon did not say how the command ended");
        relay.finish(exit)
    }
}

async fn observe(sandbox: String, subject: Option<Subject>, context: &Context) -> Result<()> {
    let mut client = context.connect().await?;
    if subject.is_some() {
        client.observe(ObserveRequest { sandbox: sandbox.clone(), subject }).await?;
        let line = format!("attached as {sandbox}; end each turn with `turnpoint turn {sandbox}`");
        return context.print(&json!({"name": sandbox}), &line);
    }
    let all = client
        .list_turns(ListTurnsRequest { sandbox, include_left_behind: false })
        .await?
        .into_inner()
        .turns;
    let counts = [Verdict::None, Verdict::Filesystem, Verdict::Process, Verdict::Full]
        .map(|verdict| all.iter().filter(|it| it.turn > 0 && it.verdict() == verdict).count());
    let ([none, filesystem, process, full], turns) = (counts, counts.iter().sum::<usize>());
    let [saved, without_a_dump] =
        [none, none + filesystem].map(|it| it as f64 / turns.max(1) as f64);
    let line = format!(
        "{turns} turns: {none} none, {filesystem} filesystem, {process} process, {full} full; \
         {:.0}% need no checkpoint, and {:.0}% no dump of processes",
        100.0 * saved,
        100.0 * without_a_dump
    );
    context.print(&json!({"turns": turns, "none": none, "filesystem": filesystem, "process": process, "full": full, "share_saved": saved}), &line)
}
