//! A few connections to PostgreSQL, and transactions whose outcome is always known.

mod address;
mod link;
mod values;

use std::{
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use tokio::sync::Semaphore;
use turnpoint_model::HostId;

pub use self::address::Address;
use self::link::Link;
use crate::{
    Error, Result,
    sql::{Query, Row, Session, blocking},
};

/// The table `version` has how many of them the database has had.
const MIGRATIONS: [&str; 1] = [include_str!("../../migrations/postgres/0001_fleet.sql")];
const RETRY_PERIOD: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Settings {
    pub address: Address,
    pub host: HostId,
    pub lease: Duration,
    /// For an answer, and for a server that is away.
    pub patience: Duration,
}

pub struct Postgres {
    settings: Settings,
    idle: Mutex<Vec<Slot>>,
    /// A caller waits here as a future, so that few threads are ever blocked.
    room: Semaphore,
}

struct Slot {
    /// Of its row in `marks`.
    number: i64,
    link: Option<Link>,
}

struct Transaction<'a> {
    settings: &'a Settings,
    slot: &'a mut Slot,
    deadline: Instant,
    /// Set while it is open.
    mark: Option<i64>,
}

impl Postgres {
    /// No two that one host has may share a number.
    pub fn new(settings: Settings, numbers: std::ops::Range<i64>) -> Self {
        let idle = Vec::from_iter(numbers.map(|number| Slot { number, link: None }));
        Self { settings, room: Semaphore::new(idle.len()), idle: idle.into() }
    }

    /// Brings the schema up to date, and waits for any transaction of this host's last daemon to end.
    pub fn prepare(settings: &Settings, slots: i64) -> Result<()> {
        blocking(|| {
            let mut link =
                Link::open(&Settings { patience: 3 * settings.patience, ..settings.clone() })?;
            link.run_script(
                "BEGIN; SELECT pg_advisory_xact_lock(hashtext('turnpoint'));
                 CREATE TABLE IF NOT EXISTS version (migrations BIGINT NOT NULL)",
            )?;
            let had =
                link.run(&[Query::new("SELECT coalesce(max(migrations), 0) FROM version")])?;
            let due = MIGRATIONS.get(had[0].first::<usize>()?..).ok_or(Error::Newer)?;
            if !due.is_empty() {
                let (due, all) = (due.join(";"), MIGRATIONS.len());
                link.run_script(&format!("{due}; INSERT INTO version VALUES ({all})"))?;
            }
            let host = || settings.host.to_string();
            let marks = Query::new(
                "INSERT INTO marks SELECT ?1, generate_series(0, ?2::BIGINT), 0 ON CONFLICT DO NOTHING",
            );
            let wait = Query::new("UPDATE marks SET mark = 0 WHERE host = ?1").bind(host());
            link.run(&[Query::new("COMMIT"), marks.bind(host()).bind(slots), wait]).map(drop)
        })
    }

    pub async fn read(&self, query: Query) -> Result<Vec<Row>> {
        self.with_slot(|slot, deadline| slot.insist(&self.settings, deadline, &[query])).await
    }

    pub async fn transact<T>(&self, work: impl FnOnce(&mut dyn Session) -> Result<T>) -> Result<T> {
        let settings = &self.settings;
        self.with_slot(|slot, deadline| {
            work(&mut Transaction { settings, slot, deadline, mark: None })
        })
        .await
    }

    async fn with_slot<T>(&self, work: impl FnOnce(&mut Slot, Instant) -> Result<T>) -> Result<T> {
        let deadline = Instant::now() + self.settings.patience;
        let room = tokio::time::timeout_at(deadline.into(), self.room.acquire()).await;
        let _room =
            room.map_err(|_| Error::Unreachable("every connection to it is waiting".into()))?;
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let mut slot =
            idle().pop().ok_or_else(|| Error::Database("a connection was lost to a bug".into()))?;
        let done = blocking(|| work(&mut slot, deadline));
        idle().push(slot);
        done
    }
}

impl Slot {
    /// For what is safe to send again on a new connection.
    fn insist(
        &mut self,
        settings: &Settings,
        deadline: Instant,
        batch: &[Query],
    ) -> Result<Vec<Row>> {
        loop {
            let was_open = self.link.is_some();
            let opened =
                if was_open { Ok(()) } else { Link::open(settings).map(|it| self.link = Some(it)) };
            match opened.and_then(|()| self.run(batch)) {
                Err(Error::Unreachable(_)) if Instant::now() < deadline => {
                    thread::sleep(if was_open { Duration::ZERO } else { RETRY_PERIOD });
                }
                other => return other,
            }
        }
    }

    fn run(&mut self, batch: &[Query]) -> Result<Vec<Row>> {
        let link =
            self.link.as_mut().ok_or_else(|| Error::Unreachable("the connection was lost".into()));
        let rows = link?.run(batch);
        self.link.take_if(|_| matches!(rows, Err(Error::Unreachable(_))));
        rows
    }
}

impl Transaction<'_> {
    fn about_its_mark(&self, sql: &'static str) -> Query {
        Query::new(sql).bind(self.settings.host.to_string()).bind(self.slot.number)
    }

    /// The commit's answer was lost. A caller told of a failure would undo what the catalog may rely on, so
    /// this waits for as long as it takes. The row's lock makes it wait for that transaction too.
    fn has_committed(&mut self, mark: i64) -> bool {
        let query =
            [self
                .about_its_mark("SELECT mark FROM marks WHERE host = ?1 AND slot = ?2 FOR UPDATE")];
        loop {
            match self.slot.insist(self.settings, Instant::now() + self.settings.patience, &query) {
                Ok(rows) => {
                    return rows
                        .first()
                        .is_some_and(|it| it.first().is_ok_and(|it: i64| it == mark));
                }
                Err(error) => {
                    tracing::warn!(%error, "a commit is in doubt until the catalog is back")
                }
            }
            thread::sleep(RETRY_PERIOD);
        }
    }
}

impl Session for Transaction<'_> {
    fn run(&mut self, mut batch: Vec<Query>) -> Result<Vec<Row>> {
        if self.mark.is_some() {
            return self.slot.run(&batch);
        }
        let mark = *self.mark.insert(fastrand::i64(1..));
        let marking =
            self.about_its_mark("UPDATE marks SET mark = ?3 WHERE host = ?1 AND slot = ?2");
        batch.splice(..0, [Query::new("BEGIN"), marking.bind(mark)]);
        self.slot.insist(self.settings, self.deadline, &batch)
    }

    fn commit(&mut self, mut batch: Vec<Query>) -> Result<()> {
        if self.mark.is_none() || batch.iter().any(Query::has_check) {
            self.run(std::mem::take(&mut batch))?;
        }
        // After a statement that fails, the server takes this for a rollback.
        batch.push(Query::new("COMMIT"));
        match (self.slot.run(&batch), self.mark) {
            (Err(Error::Unreachable(_)), Some(mark)) if self.has_committed(mark) => {}
            (ended, _) => drop(ended?),
        }
        self.mark = None;
        Ok(())
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        if self.mark.is_some() && self.slot.run(&[Query::new("ROLLBACK")]).is_err() {
            self.slot.link = None;
        }
    }
}
