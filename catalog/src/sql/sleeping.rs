//! What sleeping sandboxes wake from.

use async_trait::async_trait;
use turnpoint_model::{Entry, InstanceId, TurnNumber};

use super::{
    Database,
    rows::{self, about, json, to_json},
};
use crate::{Checkpoint, Key, Lease, Result, Sleeping};

#[async_trait]
impl Sleeping for Database {
    async fn fall_asleep(&self, lease: &Lease, checkpoint: &Checkpoint) -> Result<()> {
        self.change_under(lease, |mut change| {
            let update = change.sql(
                "UPDATE sandboxes SET running = FALSE WHERE tenant = ?1 AND sandbox = ?2 AND running RETURNING 1",
            );
            change.queue(update.must_match());
            let insert = change.sql("INSERT INTO sleeps VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)");
            let &Checkpoint { checkpoint_ms, frozen_ms, cost, .. } = checkpoint;
            let cost = to_json(&(checkpoint_ms, frozen_ms, cost));
            change.queue(rows::with_content(insert, checkpoint).bind(cost));
            change.append(&Entry::Slept);
            change.commit()
        })
        .await
    }

    async fn sleep(&self, key: &Key) -> Result<Option<Checkpoint>> {
        let query = about(
            key,
            "SELECT sleeps.*, head FROM sleeps JOIN sandboxes USING (tenant, sandbox)
             WHERE tenant = ?1 AND sandbox = ?2",
        );
        let Some(row) = self.read_one(query).await? else { return Ok(None) };
        let manifest = rows::manifest(&row, TurnNumber(row.get("head")?))?;
        let (changes, (checkpoint_ms, frozen_ms, cost)) =
            (json(&row, "changes")?, json(&row, "cost")?);
        Ok(Some(Checkpoint { manifest, changes, checkpoint_ms, frozen_ms, cost }))
    }

    async fn wake(&self, lease: &Lease, instance: InstanceId) -> Result<()> {
        self.change_under(lease, |mut change| {
            let delete =
                change.sql("DELETE FROM sleeps WHERE tenant = ?1 AND sandbox = ?2 RETURNING 1");
            change.queue(delete.must_match());
            let update = change.sql(
            "UPDATE sandboxes SET instance = ?3, running = TRUE WHERE tenant = ?1 AND sandbox = ?2",
        );
            change.queue(update.bind(instance.to_string()));
            change.append(&Entry::Woke);
            change.commit()
        })
        .await
    }
}
