//! Agents that run inside their sandbox. They are never told of a restore, since they go back with it.

use std::sync::Arc;

use turnpoint_model::{Action, AgentId, CommandId, Word};
use turnpoint_proto::INSIDE_AGENT;
use turnpoint_wire::{
    ByteBuf,
    init::{Command, Program},
    relay,
    shim::{JobOptions, JobStatus, Reply, Request, Role},
};

use super::PERIODS;
use crate::{
    Coordinator, Result,
    commands::{self, Caller, Events, Order},
    requests::{Claim, Stamp},
    run::Run,
    sandbox::Sandbox,
    to_the_end,
};

impl Coordinator {
    pub(crate) async fn exec_agent(
        self: &Arc<Self>,
        caller: Caller,
        mut order: Order,
        stamp: Stamp,
    ) -> Result<Events> {
        let (this, inside) = (self.clone(), inside(&caller.sandbox, &caller.run));
        let starter = caller.clone();
        to_the_end(async move { this.link_up(&starter).await }).await?;
        // The caller's own variables come last, and so win.
        let variables = self.proxy.upstream.variables(&format!("http://{}", relay::ADDRESS));
        order.spec.environment.splice(..0, variables);
        order.options.role = Role::Agent;
        let events = self.exec(caller, order, stamp).await?;
        tokio::spawn(self.clone().see_off(inside, events.command));
        Ok(events)
    }

    /// Takes up any that an instance came with.
    pub(crate) async fn tend_agents(self: Arc<Self>, sandbox: Arc<Sandbox>, run: Arc<Run>) {
        for agent in running(&run, Role::Agent).await.unwrap_or_default() {
            tokio::spawn(self.clone().see_off(inside(&sandbox, &run), CommandId(agent.command)));
        }
    }

    /// Listens to the relay, and starts one if there is none.
    async fn link_up(self: &Arc<Self>, caller: &Caller) -> Result<()> {
        let mut has_link = caller.run.has_link.lock().await;
        if *has_link {
            return Ok(());
        }
        let (command, offset) = match running(&caller.run, Role::Relay).await?.pop() {
            Some(relay) => (CommandId(relay.command), relay.output_bytes),
            None => (
                self.start_command(caller.clone(), relay_order(), Claim::default())
                    .await?
                    .0
                    .command,
                0,
            ),
        };
        self.open_link(inside(&caller.sandbox, &caller.run), command, offset).await?;
        *has_link = true;
        Ok(())
    }

    /// The relay may be killed like any other process.
    async fn stay_linked(self: Arc<Self>, caller: Caller) {
        let mut wait = PERIODS.0;
        loop {
            let (this, linker) = (self.clone(), caller.clone());
            wait = match to_the_end(async move { this.link_up(&linker).await }).await {
                Ok(()) => PERIODS.0,
                Err(error) => {
                    tracing::debug!(sandbox = %caller.sandbox.name, %error, "an agent inside has no relay");
                    PERIODS.1.min(2 * wait)
                }
            };
            tokio::time::sleep(wait).await;
        }
    }

    /// Keeps the sandbox awake while an agent runs, and saves what it did last.
    async fn see_off(self: Arc<Self>, caller: Caller, command: CommandId) {
        let Caller { sandbox, run, agent, .. } = &caller;
        let saved = async {
            let _visit = sandbox.visits.begin().await;
            sandbox.pulse.beat(agent);
            let mut replies =
                run.running()?.shim().request(&Request::Wait { command: command.0 }).await?;
            let linking = tokio::spawn(self.clone().stay_linked(caller.clone()));
            let ended = replies.next().await;
            linking.abort();
            if let Reply::Exit(_) = ended? {
                if running(run, Role::Agent).await?.is_empty() {
                    sandbox.pulse.stop(agent);
                }
                self.end_turn_and_wait(&caller, true).await?;
            }
            Result::Ok(())
        };
        // The next instance has the agent too, and is tended in its turn.
        let _ = saved.await;
    }
}

fn inside(sandbox: &Arc<Sandbox>, run: &Arc<Run>) -> Caller {
    Caller {
        sandbox: sandbox.clone(),
        run: run.clone(),
        agent: AgentId(INSIDE_AGENT.into()),
        seat: None,
    }
}

async fn running(run: &Run, role: Role) -> Result<Vec<JobStatus>> {
    let jobs = commands::jobs(run.running()?.shim()).await?;
    Ok(jobs.into_iter().filter(|job| job.role == role && job.exit.is_none()).collect())
}

fn relay_order() -> Order {
    let (directory, user) = (Some("/".to_owned()), Some("0".to_owned()));
    let action = Action::Exec {
        argv: relay::COMMAND.map(|word| Word::Text(word.into())).into(),
        directory: directory.clone(),
        environment: Default::default(),
        secrets: Vec::new(),
        user: user.clone(),
        session: None,
        timeout_ms: None,
        background: true,
        terminal: false,
    };
    let program = Program::Argv(relay::COMMAND.map(ByteBuf::from).into());
    Order {
        spec: Command { directory, user, open_input: true, ..Command::new(program) },
        options: JobOptions {
            summary: action.summary(),
            background: true,
            role: Role::Relay,
            ..JobOptions::default()
        },
        action,
    }
}
