use anyhow::{Context as _, Result, bail, ensure};
use tokio::task::JoinSet;
use turnpoint_proto::{
    Client,
    v1::{
        EndTurnRequest, ExecRequest, ForkRequest, GetSandboxRequest, GetTurnRequest,
        ListTurnsRequest, RestoreResponse, TurnState, command_event::Event,
    },
};

use super::{
    Agent, Context, RequestId, TurnName,
    effects::Route,
    restore::{StateOut, files_only_note, restored_json, warn_if_inexact},
};
use crate::{failure, output, progress::spin, view};

const AT_ONCE: usize = 8;
const MAX_COMPLAINT_BYTES: usize = 1024;

/// Make a second, independent sandbox from a checkpoint, or several
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint fork box copy
  turnpoint fork box second-try --from 3
  turnpoint fork box try --count 8 --reseed 'echo $TURNPOINT_SEED >/app/seed'")]
pub struct Fork {
    /// The sandbox
    name: String,
    /// The new sandbox's name
    new: String,
    /// The turn, by number or label, that becomes the new sandbox's turn 0 [default: the head]
    #[arg(long, value_name = "TURN")]
    from: Option<TurnName>,
    /// Make this many, called NEW-1, NEW-2 and so on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    count: Option<u16>,
    /// Run this with sh in each, and save that as its turn 1; it is given TURNPOINT_SANDBOX,
    /// TURNPOINT_FORK_INDEX and a random TURNPOINT_SEED
    #[arg(long, value_name = "SCRIPT")]
    reseed: Option<String>,
    /// Start with the files alone; needed for a turn whose processes could not be saved
    #[arg(long)]
    files_only: bool,
    /// What to do about the declared and guarded effects that came after that turn
    #[arg(long, value_enum, value_name = "ROUTE")]
    effects: Option<Route>,
    /// Allow it, and its own forks, no new declared or guarded effect
    #[arg(long)]
    deny_effects: bool,
    #[command(flatten)]
    state: StateOut,
    #[command(flatten)]
    agent: Agent,
    #[command(flatten)]
    request: RequestId,
}

impl Fork {
    pub async fn run(self, context: &Context) -> Result<()> {
        self.state.check()?;
        let mut client = context.connect().await?;
        let (name, TurnName { mut turn, label }) =
            (&self.name, self.from.clone().unwrap_or_default());
        if self.count.is_some() && self.from.is_none() {
            turn = Some(settled_head(&mut client, name).await?);
        }
        let from = turn.map_or(label.clone(), |turn| format!("turn {turn}"));
        let from = if from.is_empty() { "the head" } else { &from };
        let request = ForkRequest {
            sandbox: name.clone(),
            turn,
            label,
            agent: self.agent.id(),
            request_id: self.request.id(),
            files_only: self.files_only,
            name: String::new(),
            effects: Route::in_api(self.effects),
            deny_effects: self.deny_effects,
        };
        let mut made = spin(&format!("forking {name}"), self.make_all(&client, request)).await;
        if self.count.is_none() && made[0].1.is_err() {
            return made.remove(0).1.map(drop);
        }

        let forks = Vec::from_iter(made.iter().filter_map(|(_, fork)| fork.as_ref().ok()));
        if let Some(first) = forks.first() {
            self.state.save(&mut client, first, self.agent.id()).await?;
        }
        for (new, fork) in &made {
            match fork {
                Ok(fork) if !context.json => {
                    let ports = fork.sandbox.as_ref().map(view::ports_note).unwrap_or_default();
                    let note = files_only_note(fork);
                    output::line(&format!("forked {new} from {from} of {name}{note}{ports}"))?;
                }
                Ok(_) => {}
                Err(error) => output::note(&format!("{new}: {}", failure::describe(&**error))),
            }
        }
        forks.iter().for_each(|fork| warn_if_inexact(fork));
        match (context.json, self.count) {
            (true, None) => output::json(&restored_json(forks[0]))?,
            (true, _) => output::json(&Vec::from_iter(forks.iter().map(|it| restored_json(it))))?,
            (false, _) => {}
        }
        ensure!(
            forks.len() == made.len(),
            "{} of {} forks failed",
            made.len() - forks.len(),
            made.len()
        );
        Ok(())
    }

    /// In the order of their names.
    async fn make_all(
        &self,
        client: &Client,
        request: ForkRequest,
    ) -> Vec<(String, Result<RestoreResponse>)> {
        let (mut making, mut made) = (JoinSet::new(), Vec::new());
        for index in 1..=self.count.unwrap_or(1) {
            if making.len() >= AT_ONCE {
                made.extend(making.join_next().await.map(|it| it.expect("a fork does not panic")));
            }
            let name = self.count.map_or(self.new.clone(), |_| format!("{}-{index}", self.new));
            let request = ForkRequest { name: name.clone(), ..request.clone() };
            let fork = make(client.clone(), request, index, self.reseed.clone());
            making.spawn(async move { (index, name, fork.await) });
        }
        made.extend(making.join_all().await);
        made.sort_by_key(|(index, ..)| *index);
        made.into_iter().map(|(_, name, fork)| (name, fork)).collect()
    }
}

/// So that all the forks are of one turn, though the sandbox works on.
async fn settled_head(client: &mut Client, name: &str) -> Result<u64> {
    let request = ListTurnsRequest { sandbox: name.into(), include_left_behind: false };
    let turns = client.list_turns(request).await?.into_inner().turns;
    for turn in turns.iter().filter(|turn| turn.state() == TurnState::Pending) {
        client.get_turn(saved(name, turn.turn)).await?;
    }
    Ok(client.get_sandbox(GetSandboxRequest { sandbox: name.into() }).await?.into_inner().head)
}

fn saved(sandbox: &str, turn: u64) -> GetTurnRequest {
    GetTurnRequest { sandbox: sandbox.into(), turn, wait: true, ..Default::default() }
}

async fn make(
    mut client: Client,
    request: ForkRequest,
    index: u16,
    script: Option<String>,
) -> Result<RestoreResponse> {
    let mut fork = client.fork(request.clone()).await?.into_inner();
    if let Some(script) = script {
        let reseeded = reseed(&mut client, &request, index, script).await;
        let head =
            reseeded.with_context(|| format!("{} was made, but not reseeded", request.name))?;
        fork.sandbox.iter_mut().for_each(|sandbox| sandbox.head = head);
    }
    Ok(fork)
}

/// Ends a turn too, or a crash would bring back the source's seed. Returns that turn.
async fn reseed(
    client: &mut Client,
    fork: &ForkRequest,
    index: u16,
    script: String,
) -> Result<u64> {
    let ForkRequest { name, agent, request_id, .. } = fork;
    let id =
        |step: &str| if request_id.is_empty() { String::new() } else { format!("reseed-{step}") };
    // The seed is drawn inside, so that a repeat of this request is the same request.
    let script = format!(
        "export TURNPOINT_SEED=$(read -r id </proc/sys/kernel/random/uuid; echo $((0x${{id%%-*}})))\n{script}"
    );
    let variables =
        [("TURNPOINT_SANDBOX", name.clone()), ("TURNPOINT_FORK_INDEX", index.to_string())];
    let request = ExecRequest {
        sandbox: name.clone(),
        agent: agent.clone(),
        argv: vec!["/bin/sh".into(), "-c".into(), script],
        environment: variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        request_id: id("script"),
        ..ExecRequest::default()
    };
    let (mut events, mut said) = (client.exec(request).await?.into_inner(), Vec::new());
    while let Some(event) = events.message().await? {
        match event.event {
            Some(Event::Output(output)) => {
                said.extend(output.data);
                said.drain(..said.len().saturating_sub(MAX_COMPLAINT_BYTES));
            }
            Some(Event::Exit(exit)) if exit.code != 0 => {
                let said = output::safe(String::from_utf8_lossy(&said).trim());
                bail!("the script exited with {}: {said}", exit.code)
            }
            _ => {}
        }
    }
    let request = EndTurnRequest {
        sandbox: name.clone(),
        agent: agent.clone(),
        request_id: id("turn"),
        ..EndTurnRequest::default()
    };
    let turn = client.end_turn(request).await?.into_inner().turn;
    let turn = client.get_turn(saved(name, turn)).await?.into_inner();
    ensure!(
        turn.state() == TurnState::Durable,
        "turn {} was not saved: {}",
        turn.turn,
        turn.reason
    );
    Ok(turn.turn)
}
