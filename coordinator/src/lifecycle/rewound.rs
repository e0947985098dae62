//! Tells each agent what a restore has undone, so that none goes on unaware.

use std::sync::Arc;

use turnpoint_catalog::{Key, Rewind, Told};
use turnpoint_model::{Action, AgentId, CommandId, Entry, JournalPosition, TurnNumber};

use crate::{Coordinator, Error, Result, commands::Caller, sandbox::Sandbox};

const MAX_LISTED: usize = 1000;
/// An error's message travels in a header, which clients limit to 8 KiB.
const MAX_NAMED: usize = 8;

/// What one or more restores undid.
#[derive(Default)]
pub struct Loss {
    /// Where the last of them went.
    pub turn: TurnNumber,
    pub left_behind: Option<TurnNumber>,
    /// Oldest first.
    pub commands: Vec<LostCommand>,
    pub has_more: bool,
    /// They were running at that turn's cut, and are running on from there.
    pub resumed: Vec<CommandId>,
}

pub struct LostCommand {
    pub command: CommandId,
    pub agent: AgentId,
    pub summary: String,
}

impl Coordinator {
    /// Waits out a recovery, and fails if the agent has not acknowledged every restore.
    pub(crate) async fn caller(&self, sandbox: Arc<Sandbox>, agent: AgentId) -> Result<Caller> {
        // The run comes first. A restore after this is refused by the run, and one before it is in
        // the catalog.
        let run = sandbox.recovered().await;
        let rewinds = self.untold(&sandbox.key, &agent).await?.1;
        if rewinds.is_empty() {
            return Ok(Caller { sandbox, run, agent });
        }
        let loss = self.loss(&sandbox.key, &rewinds).await?;
        let files_only = self.manifest(&sandbox.key, loss.turn).await?.rule.is_files_only();
        Err(Error::Rewound(loss.describe(files_only)))
    }

    /// How far the agent has been told, and the rewinds after that.
    pub(super) async fn untold(
        &self,
        key: &Key,
        agent: &AgentId,
    ) -> Result<(JournalPosition, Vec<Rewind>)> {
        let after = self.catalog.greet(key, agent).await?;
        let rewinds = self.catalog.rewinds(key, Told { after, until: JournalPosition(u64::MAX) });
        Ok((after, rewinds.await?))
    }

    pub(super) async fn loss(&self, key: &Key, rewinds: &[Rewind]) -> Result<Loss> {
        let mut loss = Loss::default();
        for rewind in rewinds {
            (loss.turn, loss.resumed) = (rewind.turn, rewind.resumed.clone());
            loss.left_behind = rewind.left_behind.or(loss.left_behind);
            let mut after = rewind.undone_after;
            while after < rewind.position && !loss.has_more {
                let page = self.catalog.journal(key, after).await?;
                after = page.last().map_or(rewind.position, |record| record.position);
                for record in page.into_iter().filter(|record| record.position < rewind.position) {
                    loss.add(record.entry);
                }
            }
        }
        loss.commands.sort_by_key(|lost| lost.command);
        Ok(loss)
    }
}

impl Loss {
    fn add(&mut self, entry: Entry) {
        let Entry::CommandStarted { command, agent, action } = entry else { return };
        let is_listed = self.commands.iter().any(|lost| lost.command == command);
        if is_listed || matches!(action, Action::Download { .. }) {
            return;
        }
        match self.commands.len() {
            MAX_LISTED.. => self.has_more = true,
            _ => self.commands.push(LostCommand { command, agent, summary: action.summary() }),
        }
    }

    fn describe(&self, files_only: bool) -> String {
        let named = self.commands.iter().take(MAX_NAMED);
        let mut undone: Vec<_> =
            named.map(|lost| format!("command {} ({:.60})", lost.command, lost.summary)).collect();
        undone.extend((self.commands.len() > MAX_NAMED).then(|| "more".into()));
        let undone = if undone.is_empty() { "no command".into() } else { undone.join(", ") };
        let how = if files_only { ", with its files but no processes" } else { "" };
        format!(
            "the sandbox went back to turn {}{how}, which undid {undone}; `turnpoint restore` \
             acknowledges that",
            self.turn
        )
    }
}
