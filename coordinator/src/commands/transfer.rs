//! Uploads and downloads. Each is a command that init runs inside the sandbox, so a path resolves
//! there and no link can lead out. It is killed when its `Events` are dropped.

use std::sync::Arc;

use turnpoint_catalog::Answer;
use turnpoint_model::{Action, CommandId, CommandResult, excerpt};
use turnpoint_wire::{
    init::{Command, Program, Stream, transfer_code},
    shim::JobOptions,
};

use super::{Caller, Event, Events, Input, Order, control::taken, send};
use crate::{
    Coordinator, Error, Result,
    requests::{Claim, Stamp, reused},
};

const MAX_COMPLAINT_BYTES: usize = 4096;

pub struct Upload {
    coordinator: Arc<Coordinator>,
    caller: Caller,
    claim: Claim,
    size_bytes: u64,
    course: Course,
}

enum Course {
    Writing(Download),
    /// An earlier call with this id wrote a file of this size.
    Repeat(CommandId, u64),
}

/// The output of a transfer.
pub struct Download {
    events: Events,
    complaint: Vec<u8>,
}

impl Coordinator {
    pub(crate) async fn upload(
        self: &Arc<Self>,
        caller: Caller,
        path: String,
        mode: Option<u32>,
        is_archive: bool,
        stamp: Stamp,
    ) -> Result<Upload> {
        let mut claim = self.claim(&caller.sandbox.key.tenant, caller.run.scope(), stamp).await?;
        let earlier = match claim.earlier {
            Some(Answer::Command(command)) => self
                .catalog
                .command_result(&caller.sandbox.key, command)
                .await?
                .map(|it| (command, it)),
            _ => None,
        };
        // One that did not finish may be tried again.
        let course = match earlier.filter(|(_, result)| result.code == 0) {
            Some((command, result)) => Course::Repeat(command, result.input_bytes),
            None => {
                let order = order(
                    "upload",
                    match is_archive {
                        true => Program::Unpack { path: path.clone() },
                        false => Program::Upload { path: path.clone(), mode },
                    },
                    Action::Upload { path: path.clone(), mode, archive: is_archive },
                    &path,
                );
                let events;
                (events, claim) = self.start_command(caller.clone(), order, claim).await?;
                Course::Writing(Download { events, complaint: Vec::new() })
            }
        };
        Ok(Upload { coordinator: self.clone(), caller, claim, size_bytes: 0, course })
    }

    pub(crate) async fn download(
        self: &Arc<Self>,
        caller: Caller,
        path: String,
        as_archive: bool,
    ) -> Result<Download> {
        let order = order(
            "download",
            match as_archive {
                true => Program::Pack { path: path.clone() },
                false => Program::Download { path: path.clone() },
            },
            Action::Download { path: path.clone(), archive: as_archive },
            &path,
        );
        let claim =
            self.claim(&caller.sandbox.key.tenant, caller.run.scope(), Stamp::none()).await?;
        Ok(Download {
            events: self.start_command(caller, order, claim).await?.0,
            complaint: Vec::new(),
        })
    }
}

fn order(verb: &str, program: Program, action: Action, path: &str) -> Order {
    let open_input = matches!(action, Action::Upload { .. });
    Order {
        spec: Command { open_input, ..Command::new(program) },
        options: JobOptions {
            summary: format!("{verb} {}", excerpt(path.as_bytes(), 200)),
            ..JobOptions::default()
        },
        action,
    }
}

impl Upload {
    pub fn command(&self) -> CommandId {
        match &self.course {
            Course::Writing(output) => output.events.command,
            Course::Repeat(command, _) => *command,
        }
    }

    /// After the last piece, returns the size of the file, which is then in place.
    pub async fn write(&mut self, data: Vec<u8>, last: bool) -> Result<Option<u64>> {
        self.size_bytes += data.len() as u64;
        match &mut self.course {
            Course::Repeat(_, size) if last && *size != self.size_bytes => {
                return Err(reused(self.claim.ticket().map_or("", |ticket| &ticket.request_id)));
            }
            Course::Writing(output) if last || !data.is_empty() => {
                let (Caller { sandbox, run, .. }, command) = (&self.caller, output.events.command);
                let admission = self.coordinator.admit(&self.caller).await?;
                let input = Input { command, data, close: last };
                if sandbox.spec.record_input {
                    self.coordinator.catalog.append(&run.lease, input.entry(run), None).await?;
                }
                let replies = send(run, admission, command, &input.request()).await?;
                if !taken(run, replies).await? || last {
                    while output.next().await?.is_some() {}
                }
            }
            _ => {}
        }
        Ok(last.then_some(self.size_bytes))
    }
}

impl Download {
    /// `None` once the transfer has succeeded.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            match self.events.next().await? {
                Some(Event::Output { stream: Stream::Stdout, data, .. }) => return Ok(Some(data)),
                Some(Event::Output { data, .. }) => {
                    self.complaint.extend(data);
                    self.complaint.truncate(MAX_COMPLAINT_BYTES);
                }
                Some(Event::Exit(CommandResult { code: 0, .. })) => return Ok(None),
                Some(Event::Exit(CommandResult { code, .. })) => return Err(self.failure(code)),
                None => return Err(Error::Failed("the transfer ended without a result".into())),
            }
        }
    }

    fn failure(&self, code: i32) -> Error {
        let words = self.complaint.trim_ascii();
        let words =
            excerpt(words.strip_prefix(b"turnpoint: ").unwrap_or(words), MAX_COMPLAINT_BYTES);
        match code {
            _ if words.is_empty() => {
                Error::Failed(format!("the transfer was ended with code {code}"))
            }
            transfer_code::REFUSED => Error::Refused(words),
            transfer_code::NOT_FOUND => Error::NotFound(words),
            transfer_code::NO_SPACE => Error::NoSpace(words),
            _ => Error::Failed(words),
        }
    }
}
