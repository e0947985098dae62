//! Pins, and the removal of checkpoints.

use async_trait::async_trait;
use turnpoint_model::{Entry, Kept, Name, Parts, TurnNumber};

use super::{
    Database,
    query::Row,
    rows::{self, about, int, json, to_json},
};
use crate::{Catalog, Error, Keeping, Key, Lease, Outcome, Pin, Result, Turn};

/// An agent that has yet to hear of a restore will be handed its state as of that turn.
const KEPT: &str = "
    SELECT kept.turn, ended_unix_ms, outcome, pinned OR kept.turn = head OR kept.turn IS NOT DISTINCT FROM (
        SELECT turn FROM rewinds WHERE tenant = ?1 AND sandbox = ?2
        AND position > (SELECT min(told) FROM agents WHERE tenant = ?1 AND sandbox = ?2)
        ORDER BY position DESC LIMIT 1
    ) OR kept.turn IS NOT DISTINCT FROM (
        SELECT undo FROM rewinds WHERE tenant = ?1 AND sandbox = ?2 AND undo IS NOT NULL
        ORDER BY position DESC LIMIT 1
    ) AS is_needed, kept.turn = head AS is_head
    FROM (SELECT turn FROM checkpoints WHERE tenant = ?1 AND sandbox = ?2) AS kept
    CROSS JOIN turns CROSS JOIN sandboxes
    WHERE (turns.tenant, turns.sandbox, turns.turn) = (?1, ?2, kept.turn)
    AND (sandboxes.tenant, sandboxes.sandbox) = (?1, ?2) ORDER BY kept.turn";

#[async_trait]
impl Keeping for Database {
    async fn pin(&self, key: &Key, turn: TurnNumber, pin: Option<Pin>) -> Result<()> {
        self.change(key, |mut change| {
            let update = change.sql(
                "UPDATE turns SET pinned = ?4, label = ?5 WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3
                 AND EXISTS (SELECT 1 FROM checkpoints WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3)
                 RETURNING 1",
            );
            let update = update.bind(int(turn.0)).bind(pin.is_some());
            change.queue(update.bind(pin.and_then(|pin| pin.label).map(|it| it.to_string())).must_match());
            change.commit()
        })
        .await
    }

    async fn labelled(&self, key: &Key, label: &Name) -> Result<Option<TurnNumber>> {
        let query =
            about(key, "SELECT turn FROM turns WHERE tenant = ?1 AND sandbox = ?2 AND label = ?3");
        let row = self.read_one(query.bind(label.to_string())).await?;
        Ok(row.map(|row| row.first()).transpose()?.map(TurnNumber))
    }

    async fn kept(&self, key: &Key) -> Result<Vec<Kept>> {
        let rows = self.read_many(about(key, KEPT)).await?;
        let mut all = rows.iter().map(kept).collect::<Result<Vec<_>>>()?;
        let mut way_back =
            rows.iter().position(|row| row.get("is_head").unwrap_or(false)).map(|at| all[at].turn);
        while let Some(turn) = way_back
            && let Some(Turn { outcome: Outcome::Durable { parent, rule, .. }, .. }) =
                self.turn(key, turn).await?
            && rule.is_files_only()
        {
            way_back = parent;
        }
        all.iter_mut().for_each(|it| it.is_needed |= Some(it.turn) == way_back);
        Ok(all)
    }

    async fn collect(&self, lease: &Lease, turns: &[TurnNumber]) -> Result<Parts> {
        self.change_under(lease, |mut change| {
            for row in change.run(change.sql(KEPT))? {
                if row.get("is_needed")? && turns.contains(&TurnNumber(row.get("turn")?)) {
                    return Err(Error::Stale);
                }
            }
            let delete = change
                .sql(
                    "DELETE FROM checkpoints WHERE tenant = ?1 AND sandbox = ?2
                     AND turn IN (SELECT value FROM json_each(?3)) RETURNING snapshot, image",
                )
                .or_on_postgres(
                    "DELETE FROM checkpoints WHERE tenant = ?1 AND sandbox = ?2
                     AND turn IN (SELECT json_array_elements_text(?3::TEXT::JSON)::BIGINT) RETURNING snapshot, image",
                );
            let parts = rows::parts(&change.run(delete.bind(to_json(&turns)))?)?;
            for turn in turns {
                let update = change.sql(
                    "UPDATE turns SET collected = TRUE, remote = FALSE WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3",
                );
                change.queue(update.bind(int(turn.0)));
            }
            change.append(&Entry::Collected { turns: turns.into() });
            change.commit().map(|()| parts)
        })
        .await
    }
}

fn kept(row: &Row) -> Result<Kept> {
    let Outcome::Durable { cost, .. } = json(row, "outcome")? else {
        return Err(Error::Database("a turn that is not durable has a checkpoint".into()));
    };
    Ok(Kept {
        turn: TurnNumber(row.get("turn")?),
        ended_unix_ms: row.get("ended_unix_ms")?,
        bytes: cost.file_bytes + cost.process_bytes,
        is_needed: row.get("is_needed")?,
    })
}
