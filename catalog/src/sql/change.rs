//! A transaction on one sandbox, and the steps that several transactions share. A statement whose rows
//! are not wanted waits for the next one that is, and goes to the database with that.

use turnpoint_model::{AgentId, CommandId, Digest, Entry, Epoch, JournalPosition, TurnNumber};

use super::{
    Query, Row, Session,
    rows::{self, about, int, scope_text, to_json},
};
use crate::{Answer, Checkpoint, Error, Key, Outcome, Result, Scope, Ticket, Turn, unix_ms};

const NAME_RECEIPT_MS: u64 = 7 * 24 * 3600 * 1000;
pub const TOLD: &str = "SELECT told FROM agents WHERE tenant = ?1 AND sandbox = ?2 AND agent = ?3";

/// Dropping it undoes it.
pub struct Change<'a> {
    session: &'a mut dyn Session,
    key: &'a Key,
    queued: Vec<Query>,
}

impl<'a> Change<'a> {
    /// It has the sandbox to itself, and fails unless the tenure and any epoch are the sandbox's.
    pub fn begin(session: &'a mut dyn Session, key: &'a Key, epoch: Option<Epoch>) -> Self {
        let tenure = key.tenure.0;
        let fence = about(key, "SELECT tenure, epoch FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2")
            .or_on_postgres(
                "SELECT tenure, epoch FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2 FOR NO KEY UPDATE",
            )
            .checked_by(move |rows| {
                let found = rows.first();
                if found.map(|it| it.get("tenure")).transpose()?.is_some_and(|it: u64| it != tenure) {
                    return Err(Error::Moved);
                }
                let present = found.map(|it| it.get("epoch")).transpose()?.map(Epoch);
                (epoch.is_none() || epoch == present).then_some(()).ok_or(Error::Stale)
            });
        Self { session, key, queued: vec![fence] }
    }

    pub fn sql(&self, sql: &'static str) -> Query {
        about(self.key, sql)
    }

    pub fn queue(&mut self, query: Query) {
        self.queued.push(query);
    }

    pub fn run(&mut self, query: Query) -> Result<Vec<Row>> {
        self.queue(query);
        self.session.run(std::mem::take(&mut self.queued))
    }

    pub fn one(&mut self, query: Query) -> Result<Row> {
        self.run(query)?.pop().ok_or(Error::Stale)
    }

    pub fn commit(self) -> Result<()> {
        self.session.commit(self.queued)
    }

    pub fn commit_with(mut self, ticket: Option<&Ticket>, answer: Answer) -> Result<()> {
        if let Some(ticket) = ticket {
            let query = Query::new(
                "INSERT INTO receipts VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (tenant, scope, request_id)
                 DO UPDATE SET fingerprint = ?4, answer = ?5, unix_ms = ?6",
            )
            .bind(self.key.tenant.0.to_string())
            .bind(scope_text(&ticket.scope))
            .bind(ticket.request_id.clone())
            .bind(ticket.fingerprint.to_string())
            .bind(to_json(&answer))
            .bind(int(unix_ms()));
            self.queue(query);
        }
        self.commit()
    }

    /// It commits.
    pub fn remove_sandbox(mut self, ticket: Option<&Ticket>) -> Result<()> {
        let delete =
            self.sql("DELETE FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2 RETURNING 1");
        self.queue(delete.must_match());
        self.forget_requests(None);
        let expired = Query::new(
            "DELETE FROM receipts WHERE tenant = ?1 AND scope BETWEEN 'name/' AND 'name/~' AND unix_ms < ?2",
        );
        let before = int(unix_ms().saturating_sub(NAME_RECEIPT_MS));
        self.queue(expired.bind(self.key.tenant.0.to_string()).bind(before));
        self.commit_with(ticket, Answer::Done)
    }

    pub fn append(&mut self, entry: &Entry) {
        self.append_as(entry, false);
    }

    pub fn append_as(&mut self, entry: &Entry, is_lasting: bool) {
        let next = "UPDATE sandboxes SET last_position = last_position + 1 WHERE tenant = ?1 AND sandbox = ?2";
        self.queue(self.sql(next));
        let insert = self.sql(
            "INSERT INTO journal SELECT tenant, sandbox, last_position, ?3, epoch, ?4, ?5
             FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2",
        );
        self.queue(insert.bind(int(unix_ms())).bind(to_json(entry)).bind(is_lasting));
    }

    pub fn last_position(&mut self) -> Result<JournalPosition> {
        let query =
            self.sql("SELECT last_position FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2");
        Ok(JournalPosition(self.one(query)?.first()?))
    }

    /// How far an agent has been told. A new one is added, as knowing all so far.
    pub fn told(&mut self, agent: &AgentId) -> Result<JournalPosition> {
        match self.run(self.sql(TOLD).bind(agent.0.clone()))?.pop() {
            Some(row) => Ok(JournalPosition(row.first()?)),
            None => {
                self.tell(agent);
                self.last_position()
            }
        }
    }

    pub fn tell(&mut self, agent: &AgentId) {
        let insert = self.sql(
            "INSERT INTO agents SELECT tenant, sandbox, ?3, last_position
             FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2
             ON CONFLICT (tenant, sandbox, agent) DO UPDATE SET told = excluded.told",
        );
        self.queue(insert.bind(agent.0.clone()));
    }

    /// Adds a pending turn with the next number.
    pub fn add_turn(
        &mut self,
        agent: &AgentId,
        state: Option<Digest>,
        left_behind: bool,
    ) -> Result<Turn> {
        let next =
            "UPDATE sandboxes SET last_turn = last_turn + 1 WHERE tenant = ?1 AND sandbox = ?2";
        self.queue(self.sql(next));
        let insert = self.sql(
            "INSERT INTO turns (tenant, sandbox, turn, epoch, agent, agent_state, ended_unix_ms, outcome, left_behind)
             SELECT tenant, sandbox, last_turn, epoch, ?3, ?4, ?5, ?6, ?7
             FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2 RETURNING *",
        );
        let insert =
            insert.bind(agent.0.clone()).bind(state.map(String::from)).bind(int(unix_ms()));
        rows::turn(&self.one(insert.bind(to_json(&Outcome::Pending)).bind(left_behind))?)
    }

    /// A durable turn's outcome is final.
    pub fn set_outcome(&mut self, turn: TurnNumber, outcome: &Outcome) {
        let update = self.sql(
            "UPDATE turns SET outcome = ?4 WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3
             AND outcome NOT LIKE '{\"durable\"%' RETURNING 1",
        );
        self.queue(update.bind(int(turn.0)).bind(to_json(outcome)).must_match());
    }

    pub fn add_checkpoint(&mut self, checkpoint: &Checkpoint) {
        let &Checkpoint { ref manifest, checkpoint_ms, frozen_ms, cost, .. } = checkpoint;
        let (parent, rule) = (manifest.parent, manifest.rule.clone());
        self.set_outcome(
            manifest.turn,
            &Outcome::Durable { parent, rule, checkpoint_ms, frozen_ms, cost },
        );
        let insert = self.sql("INSERT INTO checkpoints VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)");
        self.queue(rows::with_content(insert.bind(int(manifest.turn.0)), checkpoint));
    }

    pub fn add_commands(&mut self, commands: &[CommandId]) {
        for command in commands {
            let insert = self.sql("INSERT INTO commands VALUES (?1, ?2, ?3, TRUE, NULL)");
            self.queue(insert.bind(int(command.0)));
        }
    }

    /// Every running command went with its instance.
    pub fn lose_commands(&mut self) -> Result<()> {
        let update = self.sql(
            "UPDATE commands SET running = FALSE WHERE tenant = ?1 AND sandbox = ?2 AND running RETURNING command",
        );
        let mut lost = self.run(update)?.iter().map(Row::first).collect::<Result<Vec<u64>>>()?;
        lost.sort_unstable();
        lost.into_iter().for_each(|it| self.append(&Entry::CommandLost { command: CommandId(it) }));
        Ok(())
    }

    /// Forgets the request ids of one epoch, or with `None` all of the sandbox's.
    pub fn forget_requests(&mut self, epoch: Option<Epoch>) {
        let id = self.key.id;
        let one = epoch.map(|epoch| scope_text(&Scope::Epoch(id, epoch)));
        let delete =
            Query::new("DELETE FROM receipts WHERE tenant = ?1 AND scope BETWEEN ?2 AND ?3")
                .bind(self.key.tenant.0.to_string())
                .bind(one.clone().unwrap_or(format!("{id}/")));
        self.queue(delete.bind(one.unwrap_or(format!("{id}/~"))));
    }
}
