//! A transaction on one sandbox, and the steps that several transactions share.

use rusqlite::{Connection, Transaction, TransactionBehavior::Immediate};
use turnpoint_model::{AgentId, CommandId, Digest, Entry, Epoch, JournalPosition, TurnNumber};

use super::{
    query::{Query, Row},
    rows::{self, about, int, scope_text, to_json},
};
use crate::{Answer, Checkpoint, Error, Key, Outcome, Result, Ticket, Turn, unix_ms};

pub const TOLD: &str = "SELECT told FROM agents WHERE tenant = ?1 AND sandbox = ?2 AND agent = ?3";

/// Dropping it undoes it.
pub struct Change<'a> {
    transaction: Transaction<'a>,
    key: &'a Key,
}

impl<'a> Change<'a> {
    pub fn begin(writer: &'a mut Connection, key: &'a Key) -> Result<Self> {
        Ok(Self { transaction: writer.transaction_with_behavior(Immediate)?, key })
    }

    /// Fails unless the epoch is the sandbox's.
    pub fn under(mut self, epoch: Epoch) -> Result<Self> {
        let query =
            self.sql("SELECT 1 FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2 AND epoch = ?3");
        self.one(query.bind(int(epoch.0))).map(|_| self)
    }

    pub fn sql(&self, sql: &'static str) -> Query {
        about(self.key, sql)
    }

    pub fn run(&mut self, query: Query) -> Result<Vec<Row>> {
        query.run(&self.transaction)
    }

    pub fn one(&mut self, query: Query) -> Result<Row> {
        self.run(query)?.pop().ok_or(Error::Stale)
    }

    pub fn commit(self) -> Result<()> {
        Ok(self.transaction.commit()?)
    }

    pub fn commit_with(mut self, ticket: Option<&Ticket>, answer: Answer) -> Result<()> {
        if let Some(ticket) = ticket {
            let query = Query::new("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?, ?)")
                .bind(self.key.tenant.0.to_string())
                .bind(scope_text(&ticket.scope))
                .bind(ticket.request_id.clone())
                .bind(ticket.fingerprint.to_string())
                .bind(to_json(&answer))
                .bind(int(unix_ms()));
            self.run(query)?;
        }
        self.commit()
    }

    pub fn append(&mut self, entry: &Entry) -> Result<()> {
        self.append_as(entry, false)
    }

    pub fn append_as(&mut self, entry: &Entry, is_lasting: bool) -> Result<()> {
        let next = "UPDATE sandboxes SET last_position = last_position + 1 WHERE tenant = ?1 AND sandbox = ?2";
        self.run(self.sql(next))?;
        let insert = self.sql(
            "INSERT INTO journal SELECT tenant, sandbox, last_position, ?3, epoch, ?4, ?5
             FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2",
        );
        self.run(insert.bind(int(unix_ms())).bind(to_json(entry)).bind(is_lasting)).map(drop)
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
                self.tell(agent)?;
                self.last_position()
            }
        }
    }

    pub fn tell(&mut self, agent: &AgentId) -> Result<()> {
        let insert = self.sql(
            "INSERT OR REPLACE INTO agents SELECT tenant, sandbox, ?3, last_position
             FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2",
        );
        self.run(insert.bind(agent.0.clone())).map(drop)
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
        self.run(self.sql(next))?;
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
    pub fn set_outcome(&mut self, turn: TurnNumber, outcome: &Outcome) -> Result<()> {
        let update = self.sql(
            "UPDATE turns SET outcome = ?4 WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3
             AND NOT collected AND NOT EXISTS (SELECT 1 FROM checkpoints WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3)
             RETURNING 1",
        );
        self.one(update.bind(int(turn.0)).bind(to_json(outcome))).map(drop)
    }

    pub fn add_checkpoint(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let &Checkpoint { ref manifest, checkpoint_ms, frozen_ms, cost, .. } = checkpoint;
        let (parent, rule) = (manifest.parent, manifest.rule.clone());
        self.set_outcome(
            manifest.turn,
            &Outcome::Durable { parent, rule, checkpoint_ms, frozen_ms, cost },
        )?;
        let insert = self.sql("INSERT INTO checkpoints VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)");
        self.run(rows::with_content(insert.bind(int(manifest.turn.0)), checkpoint)).map(drop)
    }

    pub fn add_commands(&mut self, commands: &[CommandId]) -> Result<()> {
        for command in commands {
            let insert = self.sql("INSERT INTO commands VALUES (?1, ?2, ?3, TRUE, NULL)");
            self.run(insert.bind(int(command.0)))?;
        }
        Ok(())
    }

    /// Every running command went with its instance.
    pub fn lose_commands(&mut self) -> Result<()> {
        let update = self.sql(
            "UPDATE commands SET running = FALSE WHERE tenant = ?1 AND sandbox = ?2 AND running RETURNING command",
        );
        for row in self.run(update)? {
            self.append(&Entry::CommandLost { command: CommandId(row.first()?) })?;
        }
        Ok(())
    }

    /// Forgets the request ids of one epoch, or with `None` all of the sandbox's.
    pub fn forget_requests(&mut self, epoch: Option<Epoch>) -> Result<()> {
        let delete =
            self.sql("DELETE FROM receipts WHERE tenant = ?1 AND scope GLOB ?2 || '/' || ?3");
        self.run(delete.bind(epoch.map_or("*".into(), |epoch| epoch.to_string()))).map(drop)
    }
}
