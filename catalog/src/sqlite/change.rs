//! A transaction on one sandbox, and the steps that several transactions share.

use sqlx::{Row, SqlitePool, Transaction, sqlite::SqliteRow};
use turnpoint_model::{AgentId, CommandId, Digest, Entry, Epoch, JournalPosition, TurnNumber};

use super::rows::{self, Query, about, int, scope_text, to_json};
use crate::{Answer, Checkpoint, Error, Key, Lease, Outcome, Result, Ticket, Turn, unix_ms};

pub const TOLD: &str = "SELECT told FROM agents WHERE tenant = ?1 AND sandbox = ?2 AND agent = ?3";

pub struct Change {
    transaction: Transaction<'static, sqlx::Sqlite>,
    key: Key,
}

impl Change {
    pub async fn begin(writer: &SqlitePool, key: &Key) -> Result<Self> {
        Ok(Self { transaction: writer.begin_with("BEGIN IMMEDIATE").await?, key: key.clone() })
    }

    /// Fails unless the lease's epoch is the sandbox's.
    pub async fn under(writer: &SqlitePool, lease: &Lease) -> Result<Self> {
        let mut change = Self::begin(writer, &lease.key).await?;
        let query =
            change.sql("SELECT 1 FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2 AND epoch = ?3");
        change.one(query.bind(int(lease.epoch.0))).await.map(|_| change)
    }

    pub fn sql(&self, sql: &'static str) -> Query {
        about(&self.key, sql)
    }

    pub async fn run(&mut self, query: Query) -> Result<Vec<SqliteRow>> {
        Ok(query.fetch_all(&mut *self.transaction).await?)
    }

    pub async fn one(&mut self, query: Query) -> Result<SqliteRow> {
        self.run(query).await?.pop().ok_or(Error::Stale)
    }

    pub async fn commit(self) -> Result<()> {
        Ok(self.transaction.commit().await?)
    }

    pub async fn commit_with(mut self, ticket: Option<&Ticket>, answer: Answer) -> Result<()> {
        if let Some(ticket) = ticket {
            let query = sqlx::query("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?, ?)")
                .bind(self.key.tenant.0.to_string())
                .bind(scope_text(&ticket.scope))
                .bind(ticket.request_id.clone())
                .bind(ticket.fingerprint.to_string())
                .bind(to_json(&answer))
                .bind(int(unix_ms()));
            self.run(query).await?;
        }
        self.commit().await
    }

    pub async fn append(&mut self, entry: &Entry) -> Result<()> {
        let next = "UPDATE sandboxes SET last_position = last_position + 1 WHERE tenant = ?1 AND sandbox = ?2";
        self.run(self.sql(next)).await?;
        let insert = self.sql(
            "INSERT INTO journal SELECT tenant, sandbox, last_position, ?3, epoch, ?4
             FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2",
        );
        self.run(insert.bind(int(unix_ms())).bind(to_json(entry))).await.map(drop)
    }

    pub async fn last_position(&mut self) -> Result<JournalPosition> {
        let query =
            self.sql("SELECT last_position FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2");
        Ok(JournalPosition(self.one(query).await?.try_get(0)?))
    }

    /// How far an agent has been told. A new one is added, as knowing all so far.
    pub async fn told(&mut self, agent: &AgentId) -> Result<JournalPosition> {
        match self.run(self.sql(TOLD).bind(agent.0.clone())).await?.pop() {
            Some(row) => Ok(JournalPosition(row.try_get(0)?)),
            None => {
                self.tell(agent).await?;
                self.last_position().await
            }
        }
    }

    pub async fn tell(&mut self, agent: &AgentId) -> Result<()> {
        let insert = self.sql(
            "INSERT OR REPLACE INTO agents SELECT tenant, sandbox, ?3, last_position
             FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2",
        );
        self.run(insert.bind(agent.0.clone())).await.map(drop)
    }

    /// Adds a pending turn with the next number.
    pub async fn add_turn(
        &mut self,
        agent: &AgentId,
        state: Option<Digest>,
        left_behind: bool,
    ) -> Result<Turn> {
        let next =
            "UPDATE sandboxes SET last_turn = last_turn + 1 WHERE tenant = ?1 AND sandbox = ?2";
        self.run(self.sql(next)).await?;
        let insert = self.sql(
            "INSERT INTO turns (tenant, sandbox, turn, epoch, agent, agent_state, ended_unix_ms, outcome, left_behind)
             SELECT tenant, sandbox, last_turn, epoch, ?3, ?4, ?5, ?6, ?7
             FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2 RETURNING *",
        );
        let insert =
            insert.bind(agent.0.clone()).bind(state.map(String::from)).bind(int(unix_ms()));
        rows::turn(&self.one(insert.bind(to_json(&Outcome::Pending)).bind(left_behind)).await?)
    }

    /// A durable turn's outcome is final.
    pub async fn set_outcome(&mut self, turn: TurnNumber, outcome: &Outcome) -> Result<()> {
        let update = self.sql(
            "UPDATE turns SET outcome = ?4 WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3
             AND NOT collected AND NOT EXISTS (SELECT 1 FROM checkpoints WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3)
             RETURNING 1",
        );
        self.one(update.bind(int(turn.0)).bind(to_json(outcome))).await.map(drop)
    }

    pub async fn add_checkpoint(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let &Checkpoint { ref manifest, checkpoint_ms, frozen_ms, cost, .. } = checkpoint;
        let (parent, rule) = (manifest.parent, manifest.rule.clone());
        self.set_outcome(
            manifest.turn,
            &Outcome::Durable { parent, rule, checkpoint_ms, frozen_ms, cost },
        )
        .await?;
        let insert = self.sql("INSERT INTO checkpoints VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)");
        self.run(rows::with_content(insert.bind(int(manifest.turn.0)), checkpoint)).await.map(drop)
    }

    pub async fn add_commands(&mut self, commands: &[CommandId]) -> Result<()> {
        for command in commands {
            let insert = self.sql("INSERT INTO commands VALUES (?1, ?2, ?3, TRUE, NULL)");
            self.run(insert.bind(int(command.0))).await?;
        }
        Ok(())
    }

    /// Every running command went with its instance.
    pub async fn lose_commands(&mut self) -> Result<()> {
        let update = self.sql(
            "UPDATE commands SET running = FALSE WHERE tenant = ?1 AND sandbox = ?2 AND running RETURNING command",
        );
        for row in self.run(update).await? {
            self.append(&Entry::CommandLost { command: CommandId(row.try_get(0)?) }).await?;
        }
        Ok(())
    }

    /// Forgets the request ids of one epoch, or with `None` all of the sandbox's.
    pub async fn forget_requests(&mut self, epoch: Option<Epoch>) -> Result<()> {
        let delete =
            self.sql("DELETE FROM receipts WHERE tenant = ?1 AND scope GLOB ?2 || '/' || ?3");
        self.run(delete.bind(epoch.map_or("*".into(), |epoch| epoch.to_string()))).await.map(drop)
    }
}
