//! Which host has each sandbox, and the one transaction that changes that.

use turnpoint_model::{Entry, Host, Manifest, Name, SandboxId, Spec, Tenant, Tenure, TurnNumber};

use super::{
    Fleet,
    hosts::{host, host_columns},
};
use crate::{
    Error, Key, Outcome, Result, SandboxRecord, Ticket,
    sql::{
        Change, Query, Row,
        rows::{self, about, int, to_json},
    },
};

macro_rules! placed {
    ($condition:literal) => {
        concat!(
            "SELECT s.*, EXISTS (SELECT 1 FROM sleeps WHERE tenant = s.tenant AND sandbox = s.sandbox) AS asleep, ",
            host_columns!(),
            " FROM sandboxes AS s JOIN hosts AS h ON h.host = s.host WHERE ",
            $condition
        )
    };
}

#[derive(Clone)]
pub struct Placed {
    pub record: SandboxRecord,
    pub host: Host,
}

/// What another host can go on from.
#[derive(Clone, PartialEq)]
pub struct Refuge {
    /// The head, or else its nearest ancestor that is remote.
    pub head: Manifest,
    pub sleep: Option<Manifest>,
}

/// Why a host may take a sandbox.
#[derive(Clone, Copy, PartialEq)]
pub enum Title {
    /// The owner's lease has lapsed. What is not remote is lost.
    Lapse,
    /// The owner has stopped it, and has uploaded where it stands.
    Gift,
}

impl Fleet {
    async fn placed(&self, query: Query) -> Result<Vec<Placed>> {
        let placed = |row: &Row| Ok(Placed { record: rows::sandbox(row)?, host: host(row)? });
        self.database.read(query).await?.iter().map(placed).collect()
    }

    pub async fn locate(&self, tenant: &Tenant, name: &Name) -> Result<Option<Placed>> {
        let query = Query::new(placed!("tenant = ?1 AND s.name = ?2")).bind(tenant.0.to_string());
        Ok(self.placed(query.bind(name.to_string())).await?.pop())
    }

    /// One of this host's.
    pub async fn held(&self, sandbox: SandboxId) -> Result<Option<SandboxRecord>> {
        let query = self.own(placed!("s.host = ?1 AND sandbox = ?2")).bind(sandbox.to_string());
        Ok(self.placed(query).await?.pop().map(|it| it.record))
    }

    /// Those of other hosts, of one tenant or of all.
    pub async fn elsewhere(&self, tenant: Option<&Tenant>) -> Result<Vec<Placed>> {
        self.placed(match tenant {
            Some(tenant) => {
                self.own(placed!("s.host <> ?1 AND tenant = ?2")).bind(tenant.0.to_string())
            }
            None => self.own(placed!("s.host <> ?1")),
        })
        .await
    }

    /// Those of other hosts whose leases have lapsed.
    pub async fn orphans(&self) -> Result<Vec<Placed>> {
        self.placed(self.own(placed!(
            "s.host = ANY (ARRAY(SELECT host FROM hosts WHERE host <> ?1 AND expires < now()))"
        )))
        .await
    }

    /// Those of other hosts that have a host of this name as their standby.
    pub async fn wards(&self, name: &Name) -> Result<Vec<Placed>> {
        self.placed(self.own(placed!("s.host <> ?1 AND standby_host = ?2")).bind(name.to_string()))
            .await
    }

    /// `None` if nothing that it descends from is remote.
    pub async fn refuge(&self, key: &Key) -> Result<Option<Refuge>> {
        self.database.transact(|session| refuge(key, |query| session.run(vec![query]))).await
    }

    /// Makes a sandbox this host's, with that spec. Fails with `Moved` if it has changed hands since `placed`.
    pub async fn claim(
        &self,
        placed: &Placed,
        to: &Name,
        title: Title,
        spec: Spec,
    ) -> Result<SandboxRecord> {
        let (key, owner) = (&placed.record.key, &placed.host);
        let refused = |why: &str| Err(Error::Refused(format!("{} {why}", placed.record.name)));
        let claimed = self.database.change(key, |mut change| {
            let mut record = rows::sandbox(&change.one(change.sql(placed!("tenant = ?1 AND sandbox = ?2")))?)?;
            if title == Title::Lapse {
                check_lapse(&mut change, placed)?;
            }
            let refuge = refuge(key, |query| change.run(query))?;
            let (head, asleep) = refuge.map_or((None, false), |it| (Some(it.head.turn), it.sleep.is_some()));
            match title {
                Title::Gift if record.running || (head, asleep) != (Some(record.head), record.asleep) => {
                    return refused("has been used since it was offered");
                }
                Title::Lapse if head.is_none() => return refused("has no remote checkpoint"),
                _ => {}
            }
            let head = head.unwrap_or(record.head);
            let lost = give_up_what_is_local(&mut change, asleep)?;
            let update = change.sql(
                "UPDATE sandboxes SET host = ?3, tenure = tenure + 1, head = ?4, spec = ?5, running = FALSE
                 WHERE tenant = ?1 AND sandbox = ?2",
            );
            change.queue(update.bind(self.host.to_string()).bind(int(head.0)).bind(to_json(&spec)));
            change.append(&Entry::Moved { from: owner.name.clone(), to: to.clone(), head, lost });
            if record.running || record.asleep && !asleep {
                change.append(&Entry::Crashed { killed: false });
                change.lose_commands()?;
            }
            record.key.tenure = Tenure(key.tenure.0 + 1);
            change.commit().map(|()| SandboxRecord { spec, head, asleep, running: false, ..record })
        });
        claimed.await
    }

    /// Removes a sandbox whose host's lease has lapsed.
    pub async fn remove_orphan(&self, placed: &Placed, ticket: Option<&Ticket>) -> Result<()> {
        let removed = self.database.change(&placed.record.key, |mut change| {
            check_lapse(&mut change, placed)?;
            give_up_what_is_local(&mut change, false)?;
            change.remove_sandbox(ticket)
        });
        removed.await
    }
}

/// That host cannot renew its lease before the transaction ends.
fn check_lapse(change: &mut Change, Placed { record, host }: &Placed) -> Result<()> {
    let lapsed =
        Query::new("SELECT expires < clock_timestamp() FROM hosts WHERE host = ?1 FOR SHARE");
    change.one(lapsed.bind(host.id.to_string()))?.first::<bool>()?.then_some(()).ok_or_else(|| {
        Error::Refused(format!("{} is on {}, which has renewed its lease", record.name, host.name))
    })
}

/// Returns the turns that had their checkpoints on the old host alone.
fn give_up_what_is_local(change: &mut Change, keeps_sleep: bool) -> Result<Vec<TurnNumber>> {
    change.queue(change.sql(
        "INSERT INTO leftovers SELECT DISTINCT host, snapshot, image
         FROM named_parts JOIN sandboxes USING (tenant, sandbox) WHERE tenant = ?1 AND sandbox = ?2",
    ));
    if !keeps_sleep {
        change.queue(change.sql("DELETE FROM sleeps WHERE tenant = ?1 AND sandbox = ?2"));
    }
    let lost = change.run(change.sql(
        "WITH gone AS (
             DELETE FROM checkpoints WHERE tenant = ?1 AND sandbox = ?2
             AND turn IN (SELECT turn FROM turns WHERE tenant = ?1 AND sandbox = ?2 AND NOT remote) RETURNING turn
         ), marked AS (
             UPDATE turns SET collected = TRUE, lost = TRUE, pinned = FALSE, label = NULL
             WHERE tenant = ?1 AND sandbox = ?2 AND turn IN (SELECT turn FROM gone)
         ) SELECT turn FROM gone ORDER BY turn",
    ))?;
    lost.iter().map(|row| row.first().map(TurnNumber)).collect()
}

fn refuge(key: &Key, mut run: impl FnMut(Query) -> Result<Vec<Row>>) -> Result<Option<Refuge>> {
    let query = about(
        key,
        "SELECT head, digest, manifest FROM sandboxes LEFT JOIN (SELECT * FROM sleeps WHERE remote) AS uploaded
         USING (tenant, sandbox) WHERE tenant = ?1 AND sandbox = ?2",
    );
    let sandbox = run(query)?.pop().ok_or(Error::Stale)?;
    let head = TurnNumber(sandbox.get("head")?);
    let mut next = Some(head);
    while let Some(turn) = next {
        let query = about(
            key,
            "SELECT turns.*, digest, manifest FROM turns LEFT JOIN checkpoints USING (tenant, sandbox, turn)
             WHERE tenant = ?1 AND sandbox = ?2 AND turn = ?3",
        );
        let row = run(query.bind(int(turn.0)))?.pop().ok_or(Error::Stale)?;
        let found = rows::turn(&row)?;
        if found.remote {
            let has_sleep = turn == head && sandbox.get::<Option<String>>("digest")?.is_some();
            let sleep = has_sleep.then(|| rows::manifest(&sandbox, head)).transpose()?;
            return Ok(Some(Refuge { head: rows::manifest(&row, turn)?, sleep }));
        }
        next = if let Outcome::Durable { parent, .. } = found.outcome { parent } else { None };
    }
    Ok(None)
}
