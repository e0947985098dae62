//! The catalog's transactions, in SQL that both databases take.

mod admitting;
mod change;
mod database;
mod keeping;
mod overseeing;
mod query;
pub mod rows;
mod sleeping;

use async_trait::async_trait;
use turnpoint_model::{
    Action, AgentId, Changes, CommandId, CommandResult, Digest, Entry, InstanceId, JournalPosition,
    Manifest, Parts, Tenant, TurnNumber,
};

pub use self::{
    change::Change,
    database::{Database, Session, blocking},
    query::{Query, Row},
};
use self::{
    change::TOLD,
    rows::{about, int, json, parsed, scope_text, to_json},
};
use crate::{
    Answer, Birth, Catalog, Checkpoint, Error, JournalRecord, Key, Lease, Outcome, Restoration,
    Result, Rewind, SandboxRecord, Scope, Ticket, Told, Turn,
};

impl Database {
    /// The row with this key and number, which is `?3`.
    async fn find(&self, key: &Key, number: u64, sql: &'static str) -> Result<Option<Row>> {
        self.read_one(about(key, sql).bind(int(number))).await
    }

    async fn is_named(&self, part: String) -> Result<bool> {
        let query = Query::new(
            "SELECT 1 FROM named_parts AS named WHERE (snapshot = ?1 OR image = ?1)
             AND ?2 = (SELECT host FROM sandboxes WHERE tenant = named.tenant AND sandbox = named.sandbox) LIMIT 1",
        );
        Ok(self.read_one(query.bind(part).bind(self.host.clone())).await?.is_some())
    }
}

#[async_trait]
impl Catalog for Database {
    async fn sandboxes(&self) -> Result<Vec<SandboxRecord>> {
        let query = Query::new(
            "SELECT *, EXISTS (SELECT 1 FROM sleeps WHERE tenant = s.tenant AND sandbox = s.sandbox) AS asleep
             FROM sandboxes AS s WHERE host = ?1",
        );
        self.read_many(query.bind(self.host.clone())).await?.iter().map(rows::sandbox).collect()
    }

    async fn create_sandbox(&self, birth: Birth, ticket: Option<&Ticket>) -> Result<()> {
        let Birth { sandbox, checkpoint, entry, resumed, legacy } = birth;
        self.change(&sandbox.key, |mut change| {
            let last_command = checkpoint.manifest.state.jobs.iter().map(|job| job.command.0).max();
            let insert = change
                .sql("INSERT INTO sandboxes VALUES (?1, ?2, ?3, ?4, ?5, ?6, 0, ?7, TRUE, -1, ?8, 0, ?9, 0, ?10) ON CONFLICT DO NOTHING RETURNING 1")
                .bind(sandbox.name.to_string())
                .bind(to_json(&sandbox.spec))
                .bind(int(sandbox.created_unix_ms))
                .bind(int(sandbox.epoch.0))
                .bind(sandbox.instance.to_string())
                .bind(int(last_command.unwrap_or(0)))
                .bind(self.host.clone())
                .bind(sandbox.spec.standby_host.as_ref().map(ToString::to_string));
            if change.run(insert)?.is_empty() {
                return Err(Error::Exists(sandbox.name));
            }
            change.add_turn(&AgentId::default(), None, false)?;
            change.add_checkpoint(&checkpoint);
            change.add_commands(&resumed);
            change.append(&entry);
            if let Some((source, entries)) = legacy {
                entries.iter().for_each(|entry| change.append_as(entry, true));
                let copy = "INSERT INTO results SELECT tenant, ?2, effect, result FROM results WHERE tenant = ?1 AND sandbox = ?3";
                change.queue(change.sql(copy).bind(source.to_string()));
            }
            change.commit_with(ticket, Answer::Sandbox(sandbox.key.id))
        })
        .await
    }

    async fn remove_sandbox(&self, key: &Key, ticket: Option<&Ticket>) -> Result<Parts> {
        self.change(key, |mut change| {
            let named = change.sql(
            "SELECT DISTINCT snapshot, image FROM named_parts WHERE tenant = ?1 AND sandbox = ?2",
        );
            let parts = rows::parts(&change.run(named)?)?;
            change.remove_sandbox(ticket).map(|()| parts)
        })
        .await
    }

    async fn mark_crashed(
        &self,
        key: &Key,
        instance: InstanceId,
        killed: bool,
        ticket: Option<&Ticket>,
    ) -> Result<()> {
        self.change(key, |mut change| {
            let update = change.sql(
                "UPDATE sandboxes SET running = FALSE
             WHERE tenant = ?1 AND sandbox = ?2 AND instance = ?3 AND running RETURNING 1",
            );
            if !change.run(update.bind(instance.to_string()))?.is_empty() {
                change.append(&Entry::Crashed { killed });
                change.lose_commands()?;
            }
            change.commit_with(ticket, Answer::Done)
        })
        .await
    }

    async fn restore(
        &self,
        lease: &Lease,
        restoration: Restoration,
        ticket: Option<&Ticket>,
    ) -> Result<Told> {
        let Restoration {
            turn,
            instance,
            left_behind: unsaved,
            resumed,
            cut,
            files_only,
            by,
            is_recovery,
            effects,
        } = restoration;
        self.change_under(lease, |mut change| {
            let mut left_behind = None;
            if let Some(mut checkpoint) = unsaved {
                checkpoint.manifest.turn = change.add_turn(&AgentId::default(), None, true)?.number;
                change.add_checkpoint(&checkpoint);
                left_behind = Some(checkpoint.manifest.turn);
            }
            change.lose_commands()?;
            change.queue(change.sql("DELETE FROM commands WHERE tenant = ?1 AND sandbox = ?2"));
            change.add_commands(&resumed);
            change.forget_requests(Some(lease.epoch));
            change.queue(change.sql("DELETE FROM sleeps WHERE tenant = ?1 AND sandbox = ?2"));
            let undeliver = change.sql("UPDATE replies SET delivered = NULL WHERE tenant = ?1 AND sandbox = ?2 AND delivered > ?3");
            change.queue(undeliver.bind(int(cut.0)));
            let head = change.sql("SELECT head FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2");
            let head = TurnNumber(change.one(head)?.first()?);
            let undo = (!is_recovery).then(|| int(left_behind.unwrap_or(head).0));
            let update = change.sql(
                "UPDATE sandboxes SET epoch = epoch + 1, head = ?3, instance = ?4, running = TRUE
             WHERE tenant = ?1 AND sandbox = ?2",
            );
            change.queue(update.bind(int(turn.0)).bind(instance.to_string()));
            let told = match &by {
                Some(agent) => change.told(agent)?,
                None => change.last_position()?,
            };
            effects.iter().for_each(|entry| change.append_as(entry, true));
            change.append(&Entry::Restored { turn, left_behind, by: by.clone() });
            let insert = change.sql(
                "INSERT INTO rewinds SELECT tenant, sandbox, last_position, ?3, ?4, ?5, ?6, ?7, ?8
             FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2",
            );
            let insert = insert.bind(int(cut.0)).bind(int(turn.0)).bind(files_only);
            change.queue(
                insert.bind(left_behind.map(|turn| int(turn.0))).bind(to_json(&resumed)).bind(undo),
            );
            if let Some(agent) = &by {
                change.tell(agent);
            }
            let told = Told { after: told, until: change.last_position()? };
            change.commit_with(ticket, Answer::Restored(told)).map(|()| told)
        })
        .await
    }

    async fn greet(&self, key: &Key, agent: &AgentId) -> Result<JournalPosition> {
        if let Some(row) = self.read_one(about(key, TOLD).bind(agent.0.clone())).await? {
            return Ok(JournalPosition(row.first()?));
        }
        self.change(key, |mut change| {
            let told = change.told(agent)?;
            change.commit().map(|()| told)
        })
        .await
    }

    async fn rewinds(&self, key: &Key, within: Told) -> Result<Vec<Rewind>> {
        let query = about(
            key,
            "SELECT * FROM rewinds WHERE tenant = ?1 AND sandbox = ?2
             AND position > ?3 AND position <= ?4 ORDER BY position",
        );
        let query = query.bind(int(within.after.0)).bind(int(within.until.0));
        self.read(query).await?.iter().map(rows::rewind).collect()
    }

    async fn acknowledge(
        &self,
        lease: &Lease,
        agent: &AgentId,
        ticket: Option<&Ticket>,
    ) -> Result<Told> {
        self.change_under(lease, |mut change| {
            let after = change.told(agent)?;
            change.append(&Entry::Acknowledged { agent: agent.clone() });
            change.tell(agent);
            let told = Told { after, until: change.last_position()? };
            change.commit_with(ticket, Answer::Acknowledged(told)).map(|()| told)
        })
        .await
    }

    async fn end_turn(
        &self,
        lease: &Lease,
        agent: &AgentId,
        state: Option<Digest>,
        ticket: Option<&Ticket>,
    ) -> Result<Turn> {
        self.change_under(lease, |mut change| {
            let turn = change.add_turn(agent, state, false)?;
            change.append(&Entry::TurnEnded { turn: turn.number, agent: agent.clone() });
            change.commit_with(ticket, Answer::Turn(turn.number)).map(|()| turn)
        })
        .await
    }

    async fn commit_turn(&self, lease: &Lease, checkpoint: &Checkpoint) -> Result<()> {
        let Manifest { turn, parent, rule, .. } = &checkpoint.manifest;
        self.change_under(lease, |mut change| {
            change.add_checkpoint(checkpoint);
            let update = change.sql("UPDATE sandboxes SET head = ?3 WHERE tenant = ?1 AND sandbox = ?2 AND head = ?4 RETURNING 1");
            change.queue(update.bind(int(turn.0)).bind(parent.map(|parent| int(parent.0))).must_match());
            change.append(&Entry::TurnDurable { turn: *turn, verdict: rule.verdict() });
            change.commit()
        })
        .await
    }

    async fn fail_turn(&self, lease: &Lease, turn: TurnNumber, error: &str) -> Result<()> {
        self.change_under(lease, |mut change| {
            change.set_outcome(turn, &Outcome::Failed(error.to_owned()));
            change.append(&Entry::TurnFailed { turn, error: error.to_owned() });
            change.commit()
        })
        .await
    }

    async fn waive_turn(&self, lease: &Lease, turn: TurnNumber, agent: &AgentId) -> Result<()> {
        self.change_under(lease, |mut change| {
            let update = change.sql(
                "UPDATE turns SET waived = TRUE WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3",
            );
            change.queue(update.bind(int(turn.0)));
            change.append(&Entry::GateWaived { turn, agent: agent.clone() });
            change.commit()
        })
        .await
    }

    async fn record_exposed(&self, lease: &Lease, turn: TurnNumber, exposed_ms: f64) -> Result<()> {
        self.change_under(lease, |mut change| {
            let update = change.sql("UPDATE turns SET exposed_ms = ?4 WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3 AND exposed_ms < ?4");
            change.queue(update.bind(int(turn.0)).bind(exposed_ms));
            change.commit()
        })
        .await
    }

    async fn turn(&self, key: &Key, turn: TurnNumber) -> Result<Option<Turn>> {
        let sql = "SELECT * FROM turns WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3";
        self.find(key, turn.0, sql).await?.as_ref().map(rows::turn).transpose()
    }

    async fn turns(&self, key: &Key) -> Result<Vec<Turn>> {
        let query =
            about(key, "SELECT * FROM turns WHERE tenant = ?1 AND sandbox = ?2 ORDER BY turn");
        self.read_many(query).await?.iter().map(rows::turn).collect()
    }

    async fn manifest(&self, key: &Key, turn: TurnNumber) -> Result<Option<Manifest>> {
        let sql = "SELECT digest, manifest FROM checkpoints WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3";
        self.find(key, turn.0, sql).await?.map(|row| rows::manifest(&row, turn)).transpose()
    }

    async fn changes(&self, key: &Key, turn: TurnNumber) -> Result<Option<Changes>> {
        let sql =
            "SELECT changes FROM checkpoints WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3";
        self.find(key, turn.0, sql).await?.map(|row| json(&row, "changes")).transpose()
    }

    async fn unreferenced(&self, parts: Parts) -> Result<Parts> {
        let mut unused = Parts::default();
        for snapshot in parts.snapshots {
            unused.snapshots.extend((!self.is_named(snapshot.into()).await?).then_some(snapshot));
        }
        for image in parts.images {
            unused.images.extend((!self.is_named(image.into()).await?).then_some(image));
        }
        Ok(unused)
    }

    async fn start_command(
        &self,
        lease: &Lease,
        agent: &AgentId,
        action: Action,
        ticket: Option<&Ticket>,
    ) -> Result<CommandId> {
        self.change_under(lease, |mut change| {
            let next = change.sql(
                "UPDATE sandboxes SET last_command = last_command + 1
             WHERE tenant = ?1 AND sandbox = ?2 RETURNING last_command",
            );
            let command = CommandId(change.one(next)?.first()?);
            change.add_commands(&[command]);
            change.append(&Entry::CommandStarted { command, agent: agent.clone(), action });
            change.commit_with(ticket, Answer::Command(command)).map(|()| command)
        })
        .await
    }

    async fn end_command(
        &self,
        lease: &Lease,
        command: CommandId,
        result: Option<CommandResult>,
    ) -> Result<()> {
        self.change_under(lease, |mut change| {
            let update = change.sql(
                "UPDATE commands SET running = FALSE, result = ?4
             WHERE tenant = ?1 AND sandbox = ?2 AND command = ?3 AND running RETURNING 1",
            );
            if !change
                .run(update.bind(int(command.0)).bind(result.as_ref().map(to_json)))?
                .is_empty()
            {
                let ended = result.map(|result| Entry::CommandEnded { command, result });
                change.append(&ended.unwrap_or(Entry::CommandLost { command }));
            }
            change.commit()
        })
        .await
    }

    async fn command_result(&self, key: &Key, command: CommandId) -> Result<Option<CommandResult>> {
        let sql = "SELECT result FROM commands WHERE tenant = ?1 AND sandbox = ?2 AND command = ?3 AND result IS NOT NULL";
        self.find(key, command.0, sql).await?.map(|row| json(&row, "result")).transpose()
    }

    async fn start_of(&self, key: &Key, command: CommandId) -> Result<Option<Entry>> {
        let sql = "SELECT entry FROM journal WHERE tenant = ?1 AND sandbox = ?2
                   AND entry LIKE ?3 ORDER BY position DESC LIMIT 1";
        let start = format!(r#"{{"kind":"command_started","command":{command},%"#);
        self.read_one(about(key, sql).bind(start)).await?.map(|row| json(&row, "entry")).transpose()
    }

    async fn running_commands(&self, key: &Key) -> Result<Vec<CommandId>> {
        let query = about(
            key,
            "SELECT command FROM commands WHERE tenant = ?1 AND sandbox = ?2 AND running ORDER BY command",
        );
        self.read(query).await?.iter().map(|row| Ok(CommandId(row.first()?))).collect()
    }

    async fn append(&self, lease: &Lease, entry: Entry, ticket: Option<&Ticket>) -> Result<()> {
        self.change_under(lease, |mut change| {
            change.append(&entry);
            change.commit_with(ticket, Answer::Done)
        })
        .await
    }

    async fn journal(&self, key: &Key, after: JournalPosition) -> Result<Vec<JournalRecord>> {
        // Up to 1,000 entries, and none that starts past the first megabyte.
        let query = about(
            key,
            "SELECT * FROM (
                 SELECT *, sum(octet_length(entry)) OVER (ORDER BY position) - octet_length(entry) AS before
                 FROM journal WHERE tenant = ?1 AND sandbox = ?2 AND position > ?3 AND position <= ?4
             ) AS page WHERE before < 1048576 ORDER BY position",
        );
        self.read(query.bind(int(after.0)).bind(int(after.0.saturating_add(1000))))
            .await?
            .iter()
            .map(rows::journal_record)
            .collect()
    }

    async fn journal_end(&self, key: &Key) -> Result<JournalPosition> {
        let query =
            about(key, "SELECT last_position FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2");
        Ok(JournalPosition(self.read_one(query).await?.ok_or(Error::Stale)?.first()?))
    }

    async fn receipt(
        &self,
        tenant: &Tenant,
        scope: &Scope,
        request_id: &str,
    ) -> Result<Option<(Digest, Answer)>> {
        let query = Query::new(
            "SELECT fingerprint, answer FROM receipts WHERE tenant = ?1 AND scope = ?2 AND request_id = ?3",
        );
        let query =
            query.bind(tenant.0.to_string()).bind(scope_text(scope)).bind(request_id.to_owned());
        let row = self.read_one(query).await?;
        row.map(|row| Ok((parsed(&row, "fingerprint")?, json(&row, "answer")?))).transpose()
    }
}
