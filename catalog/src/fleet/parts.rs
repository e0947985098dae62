//! What is in the remote store, and what may be deleted from it.
//!
//! Each upload has a path of its own, so deleting an old object never meets a new one. A part is listed only
//! once all of it is stored, and is taken off the list before any of it is deleted.

use std::collections::{BTreeSet, HashMap};

use turnpoint_model::{Digest, Entry, PartName, RemotePart, SnapshotId, Tenant, TurnNumber};

use super::Fleet;
use crate::{
    Key, Result, Turn,
    sql::{
        Query, Row,
        rows::{self, about, int, json, parsed, to_json},
    },
};

/// What becomes remote with an upload.
#[derive(Clone, Copy)]
pub enum Holder {
    Turn(TurnNumber),
    /// The sleep whose manifest has this digest.
    Sleep(Digest),
}

/// What a sandbox has on its host alone.
pub struct Unsent {
    /// Oldest first.
    pub turns: Vec<Turn>,
    pub sleep: bool,
}

impl Fleet {
    pub async fn unsent(&self, key: &Key) -> Result<Unsent> {
        let turns = about(
            key,
            "SELECT turns.* FROM checkpoints JOIN turns USING (tenant, sandbox, turn)
             WHERE tenant = ?1 AND sandbox = ?2 AND NOT remote ORDER BY turn",
        );
        let turns =
            self.database.read(turns).await?.iter().map(rows::turn).collect::<Result<_>>()?;
        let sleep =
            about(key, "SELECT 1 FROM sleeps WHERE tenant = ?1 AND sandbox = ?2 AND NOT remote");
        Ok(Unsent { turns, sleep: self.database.read_one(sleep).await?.is_some() })
    }

    /// Those of them that the store has.
    pub async fn parts(
        &self,
        tenant: &Tenant,
        names: &[PartName],
    ) -> Result<HashMap<PartName, RemotePart>> {
        let sql =
            "SELECT record FROM parts WHERE tenant = ?1 AND part = ANY (string_to_array(?2, ' '))";
        self.records(Query::new(sql).bind(tenant.0.to_string()).bind(spelled(names))).await
    }

    /// The same, with all that they need.
    pub async fn parts_with_needs(
        &self,
        tenant: &Tenant,
        names: &[PartName],
    ) -> Result<HashMap<PartName, RemotePart>> {
        let sql = r#"WITH RECURSIVE wanted (part) AS (
                         SELECT unnest(string_to_array(?2, ' ')) COLLATE "C"
                         UNION SELECT needs.part FROM wanted JOIN needs ON tenant = ?1 AND needer = wanted.part
                     ) SELECT record FROM parts WHERE tenant = ?1 AND part = ANY (ARRAY(SELECT part FROM wanted))"#;
        self.records(Query::new(sql).bind(tenant.0.to_string()).bind(spelled(names))).await
    }

    async fn records(&self, query: Query) -> Result<HashMap<PartName, RemotePart>> {
        let record = |row: &Row| json(row, "record").map(|it: RemotePart| (it.name, it));
        self.database.read(query).await?.iter().map(record).collect()
    }

    /// Of every tenant.
    pub async fn bases(&self) -> Result<BTreeSet<SnapshotId>> {
        let query = Query::new("SELECT substr(part, 6) AS id FROM parts WHERE part LIKE 'base/%'");
        self.database.read(query).await?.iter().map(|row| parsed(row, "id")).collect()
    }

    /// Call before anything is stored under that path. It is deleted in a week unless it is finished.
    pub async fn begin_upload(&self, path: &str) -> Result<()> {
        let insert =
            Query::new("INSERT INTO garbage VALUES (?1, now() + INTERVAL '7 days', FALSE)");
        self.database.write(insert.bind(path.to_owned())).await.map(drop)
    }

    /// Has it deleted soon, once any request that is still on its way has landed.
    pub async fn abandon_upload(&self, path: &str) -> Result<()> {
        let update = Query::new(
            "UPDATE garbage SET due = now() + ?2 * INTERVAL '1 second', doomed = TRUE WHERE path = ?1",
        );
        self.database
            .write(update.bind(path.to_owned()).bind(self.lease.as_secs_f64()))
            .await
            .map(drop)
    }

    /// Lists the parts of any upload, each after those that it needs, and makes a holder remote. It fails if
    /// something that they count on has been collected.
    pub async fn finish_upload(
        &self,
        key: &Key,
        upload: Option<(&str, &[RemotePart])>,
        holder: Option<(Holder, &[PartName])>,
    ) -> Result<()> {
        let finished = self.database.change(key, |mut change| {
            if let Some((path, parts)) = upload {
                let delete = Query::new("DELETE FROM garbage WHERE path = ?1 AND NOT doomed RETURNING 1");
                change.queue(delete.bind(path.to_owned()).must_match());
                parts.iter().for_each(|part| change.queue(listing(&key.tenant, part)));
            }
            match holder {
                Some((Holder::Turn(turn), names)) => {
                    let update = "UPDATE turns SET remote = TRUE WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3 AND NOT collected RETURNING 1";
                    change.queue(change.sql(update).bind(int(turn.0)).must_match());
                    let hold = "INSERT INTO holds SELECT ?1, ?2, ?3, NULL, unnest(string_to_array(?4, ' '))";
                    change.queue(change.sql(hold).bind(int(turn.0)).bind(spelled(names)));
                    change.append(&Entry::TurnRemote { turn });
                }
                Some((Holder::Sleep(digest), names)) => {
                    let update = "UPDATE sleeps SET remote = TRUE WHERE tenant = ?1 AND sandbox = ?2 AND digest = ?3 RETURNING 1";
                    change.queue(change.sql(update).bind(digest.to_string()).must_match());
                    let hold = "INSERT INTO holds SELECT ?1, NULL, NULL, ?2, unnest(string_to_array(?3, ' '))";
                    change.queue(change.sql(hold).bind(spelled(names)));
                }
                None => {}
            }
            change.commit()
        });
        finished.await
    }

    /// Turns some parts that nothing uses into garbage. Returns whether there may be more.
    pub async fn unlist_unused(&self) -> Result<bool> {
        let statement = Query::new(
            "WITH taken AS (
                 DELETE FROM loose WHERE number IN (SELECT number FROM loose WHERE due <= now() LIMIT 500 FOR UPDATE SKIP LOCKED)
                 RETURNING tenant, part
             ), unused AS (
                 DELETE FROM parts AS p WHERE (tenant, part) IN (SELECT tenant, part FROM taken)
                 AND NOT EXISTS (SELECT 1 FROM holds WHERE tenant = p.tenant AND part = p.part)
                 AND NOT EXISTS (SELECT 1 FROM needs WHERE tenant = p.tenant AND part = p.part) RETURNING path
             ), listed AS (INSERT INTO garbage SELECT path, now(), TRUE FROM unused)
             SELECT count(*) > 0 FROM taken",
        );
        self.database.write(statement).await?[0].first()
    }

    /// Some paths to delete, which no other host is given for a few leases.
    pub async fn take_garbage(&self) -> Result<Vec<String>> {
        let update = Query::new(
            "UPDATE garbage SET doomed = TRUE, due = now() + ?1 * INTERVAL '4 seconds'
             WHERE path IN (SELECT path FROM garbage WHERE due <= now() LIMIT 200 FOR UPDATE SKIP LOCKED) RETURNING path",
        );
        self.database
            .write(update.bind(self.lease.as_secs_f64()))
            .await?
            .iter()
            .map(Row::first)
            .collect()
    }

    pub async fn forget_garbage(&self, paths: &[String]) -> Result<()> {
        let delete = Query::new("DELETE FROM garbage WHERE path = ANY (string_to_array(?1, ' '))");
        self.database.write(delete.bind(paths.join(" "))).await.map(drop)
    }
}

/// If another upload has listed that part meanwhile, this one's object is garbage.
fn listing(tenant: &Tenant, part: &RemotePart) -> Query {
    Query::new(
        "WITH new AS (INSERT INTO parts VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING RETURNING 1),
         needing AS (INSERT INTO needs SELECT ?1, ?2, unnest(string_to_array(?5, ' ')) FROM new)
         INSERT INTO garbage SELECT ?3, now(), TRUE WHERE NOT EXISTS (SELECT 1 FROM new)",
    )
    .bind(tenant.0.to_string())
    .bind(part.name.to_string())
    .bind(part.object.path.clone())
    .bind(to_json(part))
    .bind(spelled(&part.needs))
}

fn spelled(names: &[PartName]) -> String {
    Vec::from_iter(names.iter().map(ToString::to_string)).join(" ")
}
