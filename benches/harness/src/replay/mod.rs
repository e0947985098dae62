//! Plays a trace in a sandbox of its own, as the recorded agent would have driven it.

mod options;
mod player;
mod report;

use std::{pin::pin, time::Duration};

pub use options::{BadCrashAt, BadSpeed, CrashAt, Options, Speed};
use player::Player;
pub use report::{Compared, Played, Report, Shares};
use tonic::Status;
use turnpoint_proto::{
    Client,
    v1::{CreateRequest, RemoveRequest},
};

use crate::{
    tools::Unready,
    trace::{Call, Trace},
};

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("cannot crash at turn {turn}: the trace has turns 1 to {turns}, and then `end`")]
    NoSuchTurn { turn: usize, turns: usize },
    #[error("cannot {what}")]
    Call { what: String, source: Box<Status> },
    #[error(transparent)]
    Unready(#[from] Unready),
    #[error("turn {turn} of the recording was not saved: {reason}")]
    NotSaved { turn: usize, reason: String },
    #[error("the restore went to the sandbox's turn {restored}, but turn {durable} was durable")]
    WrongTurn { restored: u64, durable: u64 },
    #[error("the restore of turn {0} did not hand back the agent state that was saved with it")]
    WrongState(u64),
    #[error("the replay was stopped")]
    Stopped,
}

/// For `map_err`: says what the call was for.
fn cannot(what: impl Into<String>) -> impl FnOnce(Status) -> ReplayError {
    |status| ReplayError::Call { what: what.into(), source: Box::new(status) }
}

/// What a replay is doing. `turn` is always a turn of the recording, counted from 1.
pub enum Event<'a> {
    Creating,
    /// The root tree lacked the agent's directory, so an empty one was made.
    MadeHome,
    Waiting {
        turn: usize,
        time: Duration,
    },
    AtGate {
        turn: usize,
    },
    Calling {
        turn: usize,
        call: &'a Call,
    },
    Saving {
        turn: usize,
    },
    /// A turn is durable, and its exposed time is known.
    Played(&'a Played<'a>),
    Crashing(CrashAt),
    /// The sandbox is back after `turn` (0 is its start), and so is the agent's state.
    Recovered {
        turn: usize,
        took: Duration,
    },
    /// A call that was redone after the crash succeeded only once of the two times.
    RedoDiffered {
        turn: usize,
        call: &'a Call,
    },
    Removing,
}

/// Makes a sandbox, plays `trace` in it, and removes it. If `stop` completes, the replay ends
/// early and still cleans up.
pub async fn replay<'t>(
    mut client: Client,
    trace: &'t Trace,
    options: &Options,
    stop: impl Future<Output = ()>,
    observe: &dyn Fn(Event<'_>),
) -> Result<Report<'t>, ReplayError> {
    let crash_at = options.crash_at.map(|at| at.within(trace)).transpose()?;
    let name = &options.name;

    // Not given up on `stop`: only its answer says whether the name is ours to remove.
    observe(Event::Creating);
    let rootfs = options.rootfs.clone();
    let request = CreateRequest {
        name: name.clone(),
        rootfs,
        runtime: options.runtime.into(),
        ..CreateRequest::default()
    };
    client.create(request).await.map_err(cannot("create the sandbox"))?;

    let player = Player::new(client.clone(), name, trace, observe);
    let result = tokio::select! {
        biased;
        () = pin!(stop) => Err(ReplayError::Stopped),
        result = player.play(options.speed, crash_at) => result,
    };
    if !options.keep {
        observe(Event::Removing);
        let request = RemoveRequest { sandbox: name.clone(), ..RemoveRequest::default() };
        match client.remove(request).await {
            Err(status) if result.is_ok() => return Err(cannot(format!("remove {name}"))(status)),
            Err(_) => {
                tracing::warn!("the sandbox may remain; remove it with `turnpoint rm {name}`")
            }
            Ok(_) => {}
        }
    }
    result
}
