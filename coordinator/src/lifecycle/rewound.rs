//! Tells each agent what a restore has undone, so that none goes on unaware.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use turnpoint_catalog::{Answer, Key, Rewind, Scope, Told};
use turnpoint_engine::SharedChanges;
use turnpoint_model::{
    Action, AgentId, CommandId, EffectId, Entry, JournalPosition, TurnNumber, excerpt, undone,
};

use super::Restored;
use crate::{
    Coordinator, Error, Result, commands::Caller, requests::Stamp, sandbox::Sandbox, to_the_end,
};

pub const MAX_LISTED: usize = 1000;
/// An error's message travels in a header, which clients limit to 8 KiB.
const MAX_NAMED: usize = 8;

/// What one or more restores undid.
#[derive(Default)]
pub struct Loss {
    /// Where the last of them went.
    pub turn: TurnNumber,
    pub files_only: bool,
    pub left_behind: Option<TurnNumber>,
    pub commands: BTreeMap<CommandId, LostCommand>,
    pub has_more: bool,
    /// They were running at that turn's cut, and are running on from there.
    pub resumed: Vec<CommandId>,
    pub not_undone: SharedChanges,
    /// What was done to the world meanwhile.
    pub effects: BTreeSet<EffectId>,
    pub sent: Vec<String>,
}

#[derive(Default)]
pub struct LostCommand {
    pub agent: AgentId,
    pub summary: String,
    /// It had started by the cut.
    pub partly: bool,
}

impl Coordinator {
    /// Waits out a recovery, and fails if the agent has not acknowledged every restore.
    pub(crate) async fn caller(
        &self,
        sandbox: Arc<Sandbox>,
        (agent, seat): (AgentId, u64),
    ) -> Result<Caller> {
        sandbox.minutes.check_seat(&agent, Some(seat))?;
        // The run comes first. A restore after this is refused by the run, and one before it is in
        // the catalog.
        let run = sandbox.recovered().await;
        sandbox.minutes.refuse_if_escalated()?;
        match self.untold(&sandbox.key, &agent).await? {
            None => Ok(Caller { sandbox, run, agent, seat: Some(seat) }),
            Some(untold) => Err(Error::Rewound(self.loss(&sandbox, untold).await?.describe())),
        }
    }

    /// `None` if it has nothing to be told.
    pub(crate) async fn acknowledge(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        agent: AgentId,
        dry_run: bool,
        stamp: Stamp,
    ) -> Result<Option<Restored>> {
        let (this, claim) = (
            self.clone(),
            self.claim(&sandbox.key.tenant, Scope::Sandbox(sandbox.key.id), stamp).await?,
        );
        if let Some(Answer::Acknowledged(told)) = claim.earlier {
            return self.account(sandbox, &agent, told, true).await.map(Some);
        }
        sandbox.recovered().await;
        to_the_end(async move {
            let _lifecycle = sandbox.lock().await?;
            let Some(told) = this.untold(&sandbox.key, &agent).await? else { return Ok(None) };
            let restored = this.account(sandbox.clone(), &agent, told, true).await?;
            if !dry_run {
                this.catalog.acknowledge(&sandbox.run().lease, &agent, claim.ticket()).await?;
            }
            Ok(Some(restored))
        })
        .await
    }

    /// What the agent has yet to be told, if anything.
    pub(super) async fn untold(&self, key: &Key, agent: &AgentId) -> Result<Option<Told>> {
        let after = self.catalog.greet(key, agent).await?;
        let rewinds = self.catalog.rewinds(key, Told::since(after)).await?;
        Ok(rewinds.last().map(|last| Told { after, until: last.jump.position }))
    }

    pub(super) async fn loss(&self, sandbox: &Sandbox, told: Told) -> Result<Loss> {
        let key = &sandbox.key;
        let rewinds = self.catalog.rewinds(key, Told { after: JournalPosition(0), ..told }).await?;
        let Rewind { turn, files_only, resumed, .. } =
            rewinds.last().ok_or_else(Error::superseded)?.clone();
        let news = rewinds.iter().filter(|rewind| rewind.jump.position > told.after);
        let left_behind =
            news.rev().find_map(|rewind| rewind.left_behind).filter(|&kept| kept != turn);
        let mut loss = Loss { turn, files_only, left_behind, resumed, ..Loss::default() };

        let since = self.turn(sandbox, turn).await?.ended_unix_ms;
        loss.not_undone =
            sandbox.with_shares(move |known, shares| known.changes_since(shares, since)).await;

        let passes = sandbox
            .minutes
            .known
            .borrow()
            .ledger
            .passes
            .range(told.after..told.until)
            .flat_map(|it| it.1.clone())
            .collect();
        loss.effects = passes;

        let jumps: Vec<_> = rewinds.iter().map(|rewind| rewind.jump).collect();
        let mut downloads = Vec::new();
        for mut range in undone(&jumps, told.after) {
            while !range.is_empty() && !loss.has_more {
                let page = self.catalog.journal(key, JournalPosition(range.start - 1)).await?;
                range.start = page.last().map_or(range.end, |record| record.position.0 + 1);
                for record in page.into_iter().filter(|record| record.position.0 < range.end) {
                    let (command, start) = match record.entry {
                        start @ Entry::CommandStarted { command, .. } => (command, Some(start)),
                        Entry::CommandLost { command } if loss.resumed.contains(&command) => {
                            continue;
                        }
                        Entry::CommandLost { command }
                        | Entry::CommandEnded { command, .. }
                        | Entry::Input { command, .. }
                        | Entry::Signal { command, .. } => (command, None),
                        Entry::Sent { traffic, .. } if loss.sent.len() < MAX_LISTED => {
                            loss.sent.push(traffic.to_string());
                            continue;
                        }
                        _ => continue,
                    };
                    if !loss.commands.contains_key(&command) && !downloads.contains(&command) {
                        match self.lost_command(key, command, start).await? {
                            Some(_) if loss.commands.len() >= MAX_LISTED => loss.has_more = true,
                            Some(lost) => drop(loss.commands.insert(command, lost)),
                            None => downloads.push(command),
                        }
                    }
                }
            }
        }
        Ok(loss)
    }

    /// `None` for a download, which changed nothing. `start` is given if that was undone too.
    async fn lost_command(
        &self,
        key: &Key,
        command: CommandId,
        start: Option<Entry>,
    ) -> Result<Option<LostCommand>> {
        let partly = start.is_none();
        let start = if partly { self.catalog.start_of(key, command).await? } else { start };
        Ok(match start {
            Some(Entry::CommandStarted { action: Action::Download { .. }, .. }) => None,
            Some(Entry::CommandStarted { agent, action, .. }) => {
                Some(LostCommand { agent, summary: action.summary(), partly })
            }
            // It started in the sandbox that this one was forked from.
            _ => Some(LostCommand { partly, ..LostCommand::default() }),
        })
    }
}

impl Loss {
    fn describe(&self) -> String {
        let named = self.commands.iter().take(MAX_NAMED).map(|(command, lost)| {
            let part = if lost.partly { "part of " } else { "" };
            format!("{part}command {command} ({:.60})", lost.summary)
        });
        let more = (self.commands.len() > MAX_NAMED).then(|| "more".into());
        let undone: Vec<_> = named.chain(more).collect();
        let undone = if undone.is_empty() { "no command".into() } else { undone.join(", ") };
        let how = if self.files_only { ", with its files but no processes" } else { "" };
        let kept = match &self.not_undone.paths[..] {
            [] => String::new(),
            [first, rest @ ..] => {
                let more = if rest.is_empty() { "" } else { " and more" };
                format!(", but not the writes to {}{more} in its mounts", excerpt(&first.path, 100))
            }
        };
        let world = match self.effects.len() + self.sent.len() {
            0 => "",
            _ => ", and not what it had done to the world",
        };
        format!(
            "the sandbox went back to turn {}{how}, which undid {undone}{kept}{world}; `turnpoint restore` \
             acknowledges that",
            self.turn
        )
    }
}
