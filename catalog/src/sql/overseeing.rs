//! The journal's lasting entries, effects' results, models' replies, and the message log.

use async_trait::async_trait;
use turnpoint_model::{
    AgentId, CallId, Digest, EffectId, Entry, InstanceId, JournalPosition, Message, TurnNumber,
};

use super::{
    Database,
    change::Change,
    rows::{about, int, journal_record, parsed},
};
use crate::{Beside, JournalRecord, Key, Lease, Logged, Overseeing, Reply, Result};

const PAGE_BYTES: usize = 1 << 20;

#[async_trait]
impl Overseeing for Database {
    async fn record(
        &self,
        key: &Key,
        entries: &[Entry],
        beside: Beside,
    ) -> Result<JournalPosition> {
        self.transact(|session| {
            let mut change = Change::begin(session, key, beside.epoch);
            // This fails if the sandbox is gone.
            let before = change.last_position()?;
            for entry in entries {
                change.append_as(entry, !matches!(entry, Entry::Sent { .. }));
            }
            if let Some((effect, result)) = beside.result {
                let insert = change.sql("INSERT INTO results VALUES (?1, ?2, ?3, ?4) ON CONFLICT (tenant, sandbox, effect) DO UPDATE SET result = ?4");
                change.queue(insert.bind(int(effect.0)).bind(result));
            }
            if let Some((instance, bytes)) = beside.logged {
                let insert =
                    change.sql("INSERT INTO gateway_logs VALUES (?1, ?2, ?3, ?4) ON CONFLICT (tenant, sandbox) DO UPDATE SET instance = ?3, bytes = ?4");
                change.queue(insert.bind(instance.to_string()).bind(int(bytes)));
            }
            change.commit().map(|()| before)
        })
        .await
    }

    async fn result(&self, key: &Key, effect: EffectId) -> Result<Vec<u8>> {
        let sql = "SELECT result FROM results WHERE tenant = ?1 AND sandbox = ?2 AND effect = ?3";
        self.read_many(about(key, sql).bind(int(effect.0)))
            .await?
            .pop()
            .map_or(Ok(Vec::new()), |row| row.first())
    }

    async fn logged(&self, key: &Key, instance: InstanceId) -> Result<u64> {
        let sql =
            "SELECT bytes FROM gateway_logs WHERE tenant = ?1 AND sandbox = ?2 AND instance = ?3";
        self.read_one(about(key, sql).bind(instance.to_string()))
            .await?
            .map_or(Ok(0), |row| row.first())
    }

    async fn turn_ends(&self, key: &Key) -> Result<Vec<JournalRecord>> {
        let sql = "SELECT * FROM journal WHERE tenant = ?1 AND sandbox = ?2
                   AND entry LIKE '{\"kind\":\"turn_ended\"%' ORDER BY position";
        self.read_many(about(key, sql)).await?.iter().map(journal_record).collect()
    }

    async fn lasting(&self, key: &Key) -> Result<Vec<(JournalPosition, Entry)>> {
        let sql = "SELECT * FROM journal INDEXED BY lasting_entries
                   WHERE tenant = ?1 AND sandbox = ?2 AND lasting ORDER BY position";
        let plain = "SELECT * FROM journal WHERE tenant = ?1 AND sandbox = ?2 AND lasting ORDER BY position";
        self.read_many(about(key, sql).or_on_postgres(plain))
            .await?
            .iter()
            .map(|row| journal_record(row).map(|it| (it.position, it.entry)))
            .collect()
    }

    async fn add_reply(&self, key: &Key, reply: Reply, entry: &Entry) -> Result<()> {
        let Reply { call, agent, request, bytes, messages } = reply;
        self.change(key, |mut change| {
            change.last_position()?;
            let insert = change.sql("INSERT INTO replies VALUES (?1, ?2, ?3, ?4, ?5, NULL, ?6)");
            let insert = insert.bind(call.to_string()).bind(agent.0.clone());
            change.queue(insert.bind(request.to_string()).bind(bytes));
            // A place stands for all that came before it.
            let mut known = messages.len().saturating_sub(1);
            while known > 0 && !change.has_message(&agent, messages[known - 1].place)? {
                known -= 1;
            }
            change.add_messages(&agent, &messages[known..]);
            change.append_as(entry, true);
            change.commit()
        })
        .await
    }

    async fn undelivered(
        &self,
        key: &Key,
        agent: &AgentId,
        request: Digest,
    ) -> Result<Vec<CallId>> {
        let sql = "SELECT call FROM replies WHERE tenant = ?1 AND sandbox = ?2
                   AND delivered IS NULL AND request = ?3 AND agent = ?4 ORDER BY rowid";
        let query = about(key, sql).bind(request.to_string()).bind(agent.0.clone());
        self.read(query).await?.iter().map(|row| parsed(row, "call")).collect()
    }

    async fn reply(&self, key: &Key, call: CallId) -> Result<Option<Vec<u8>>> {
        let sql = "SELECT reply FROM replies WHERE tenant = ?1 AND sandbox = ?2 AND call = ?3";
        self.read_many(about(key, sql).bind(call.to_string()))
            .await?
            .pop()
            .map(|row| row.first())
            .transpose()
    }

    async fn deliver(&self, lease: &Lease, call: CallId, replayed: bool) -> Result<()> {
        self.change_under(lease, |mut change| {
            change.append(&Entry::ModelDelivered { call, replayed });
            let position = change.last_position()?;
            let update = change.sql("UPDATE replies SET delivered = ?4 WHERE tenant = ?1 AND sandbox = ?2 AND call = ?3");
            change.queue(update.bind(call.to_string()).bind(int(position.0)));
            change.commit()
        })
        .await
    }

    async fn retire_replies(&self, key: &Key) -> Result<()> {
        self.change(key, |mut change| {
            // No cut is before that position.
            let update = "UPDATE replies SET delivered = 0 WHERE tenant = ?1 AND sandbox = ?2 AND delivered IS DISTINCT FROM 0";
            change.queue(change.sql(update));
            change.commit()
        })
        .await
    }

    async fn add_messages(&self, key: &Key, agent: &AgentId, messages: &[Message]) -> Result<()> {
        self.change(key, |mut change| {
            change.add_messages(agent, messages);
            change.commit()
        })
        .await
    }

    async fn messages(&self, key: &Key, after: u64, text: &str) -> Result<Vec<Logged>> {
        let sql = "SELECT * FROM messages WHERE tenant = ?1 AND sandbox = ?2 AND number > ?3
                   AND instr(lower(text), ?4) > 0 ORDER BY number LIMIT 100";
        let (mut page, mut bytes) = (Vec::new(), 0);
        for row in
            self.read_many(about(key, sql).bind(int(after)).bind(text.to_ascii_lowercase())).await?
        {
            let (agent, turn) = (AgentId(row.get("agent")?), TurnNumber(row.get("turn")?));
            let text = row.get::<String>("text")?;
            bytes += text.len();
            if bytes > PAGE_BYTES && !page.is_empty() {
                break;
            }
            page.push(Logged {
                number: row.get("number")?,
                agent,
                turn,
                role: row.get("role")?,
                text,
            });
        }
        Ok(page)
    }
}

impl Change<'_> {
    fn has_message(&mut self, agent: &AgentId, place: Digest) -> Result<bool> {
        let sql = "SELECT 1 FROM messages WHERE tenant = ?1 AND sandbox = ?2 AND place = ?3 AND agent = ?4 LIMIT 1";
        Ok(!self.run(self.sql(sql).bind(place.to_string()).bind(agent.0.clone()))?.is_empty())
    }

    fn add_messages(&mut self, agent: &AgentId, messages: &[Message]) {
        for Message { place, role, text } in messages {
            let insert = self.sql(
                "INSERT INTO messages SELECT tenant, sandbox,
                     (SELECT coalesce(max(number), 0) + 1 FROM messages WHERE tenant = ?1 AND sandbox = ?2),
                     ?3, ?4, last_turn, ?5, ?6
                 FROM sandboxes WHERE tenant = ?1 AND sandbox = ?2",
            );
            let insert = insert.bind(agent.0.clone()).bind(place.to_string());
            self.queue(insert.bind(role.clone()).bind(text.clone()));
        }
    }
}
