//! Starts commands, and keeps the journal's record of them.

mod control;
mod events;
mod transfer;

use std::sync::{Arc, PoisonError};

pub use control::Input;
pub use events::{Event, Events};
pub use transfer::{Download, Upload};
use turnpoint_catalog::{
    Answer,
    Error::{Moved, Stale, Unreachable},
};
use turnpoint_engine::{Replies, Shim, berth_of};
use turnpoint_model::{Action, AgentId, CommandId, CommandResult};
use turnpoint_wire::{
    init::Command,
    shim::{Exit, JobOptions, JobStatus, Reply, Request},
};

use crate::{
    Coordinator, Error, Result,
    requests::{Claim, Stamp},
    run::Run,
    sandbox::Sandbox,
    to_the_end,
    turns::Admission,
};

/// An agent, and the epoch that it is calling in.
#[derive(Clone)]
pub struct Caller {
    pub sandbox: Arc<Sandbox>,
    pub run: Arc<Run>,
    pub agent: AgentId,
    /// How often the agent had been taken over when this client got it. `None` for the daemon itself.
    pub seat: Option<u64>,
}

/// A command, as the shim takes it and as the journal shows it.
pub struct Order {
    pub spec: Command,
    pub options: JobOptions,
    pub action: Action,
}

impl Coordinator {
    pub(crate) async fn exec(
        self: &Arc<Self>,
        caller: Caller,
        order: Order,
        stamp: Stamp,
    ) -> Result<Events> {
        let claim = self.claim(&caller.sandbox.key.tenant, caller.run.scope(), stamp).await?;
        let background = order.options.background;
        let events = match claim.earlier {
            Some(Answer::Command(command)) => {
                self.attach(caller.run, command, 0, !background).await?
            }
            _ => self.start_command(caller, order, claim).await?.0,
        };
        Ok(if background { events.without_output() } else { events })
    }

    /// Passes the gate. A caller that hangs up while it waits there has started nothing.
    pub(crate) async fn start_command(
        self: &Arc<Self>,
        caller: Caller,
        order: Order,
        claim: Claim,
    ) -> Result<(Events, Claim)> {
        let (this, admission) = (self.clone(), self.admit(&caller).await?);
        let Caller { sandbox, run, agent, .. } = caller;
        to_the_end(async move {
            let Order { mut spec, options, action } = order;
            let defaults = berth_of(&sandbox.spec)
                .map_or_else(|| sandbox.spec.defaults.clone(), |it| it.defaults);
            (spec.base_environment, spec.base_directory) =
                (defaults.environment, defaults.directory);
            spec.user = spec.user.or(defaults.user);
            if !matches!(action, Action::Download { .. }) {
                run.board.send_modify(|board| board.layers.acted(&agent));
            }
            let has_secrets =
                matches!(&action, Action::Exec { secrets, .. } if !secrets.is_empty());
            let command =
                this.catalog.start_command(&run.lease, &agent, action, claim.ticket()).await?;
            if sandbox.spec.record_input && !has_secrets {
                run.recorded.lock().unwrap_or_else(PoisonError::into_inner).insert(command);
            }
            let shim = admission.shim.clone();
            let replies = send(
                &run,
                admission,
                command,
                &Request::Start { command: command.0, spec: spec.into(), options },
            )
            .await;
            tokio::spawn(this.clone().record_result(run.clone(), shim, command));
            Ok((Events::new(this, run, command, replies?), claim))
        })
        .await
    }

    /// Waits for a command to end, whether or not its client does.
    pub(crate) async fn record_result(
        self: Arc<Self>,
        run: Arc<Run>,
        shim: Shim,
        command: CommandId,
    ) {
        let reply =
            async { shim.request(&Request::Wait { command: command.0 }).await?.next().await };
        let result = match reply.await {
            Ok(Reply::Exit(exit)) => Some(result_of(exit)),
            Ok(_) => None,
            // A crash marks all its commands as lost, and a new daemon waits for them again.
            Err(_) => return,
        };
        self.record_end(&run, command, result).await;
    }

    async fn record_end(&self, run: &Run, command: CommandId, result: Option<CommandResult>) {
        run.recorded.lock().unwrap_or_else(PoisonError::into_inner).remove(&command);
        loop {
            match self.catalog.end_command(&run.lease, command, result.clone()).await {
                Ok(()) | Err(Stale | Moved) => return,
                // Each try waits for the catalog.
                Err(Unreachable(_)) if run.running().is_ok() => {}
                Err(error) => {
                    return tracing::warn!(%command, %error, "a command's result is not on record");
                }
            }
        }
    }
}

/// Gives up the admission as soon as the shim has the request in its place.
async fn send(
    run: &Run,
    admission: Admission,
    command: CommandId,
    request: &Request,
) -> Result<Replies> {
    let replies = ask(&admission.shim, command, request).await;
    drop(admission);
    match replies {
        Err(error) => Err(run.explain(error).await),
        replies => replies,
    }
}

pub(crate) async fn ask(shim: &Shim, command: CommandId, request: &Request) -> Result<Replies> {
    let mut replies = shim.request(request).await?;
    match replies.next().await? {
        Reply::Admitted => Ok(replies),
        Reply::NoSuchCommand => Err(Error::NotFound(format!(
            "the sandbox has no command {command}; `turnpoint jobs` lists them"
        ))),
        Reply::Refused(limit) => Err(Error::Refused(limit)),
        other => Err(turnpoint_engine::Error::unexpected(&other).into()),
    }
}

pub async fn jobs(shim: &Shim) -> Result<Vec<JobStatus>> {
    match shim.request(&Request::Jobs).await?.next().await? {
        Reply::Jobs(jobs) => Ok(jobs),
        other => Err(turnpoint_engine::Error::unexpected(&other).into()),
    }
}

pub fn result_of(
    Exit { code, signal, timed_out, input_bytes, output_bytes }: Exit,
) -> CommandResult {
    CommandResult { code, signal, timed_out, input_bytes, output_bytes }
}
