//! The catalog's contract, on both databases; and what only PostgreSQL has.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use turnpoint_catalog::{
    Answer, Birth, Catalog, Checkpoint, Database, Error, Fleet, Holder, Keeping, Key, Lease,
    Outcome, Restoration, SandboxRecord, Scope, Ticket, Title,
};
use turnpoint_model::{
    AgentId, Changes, Digest, Entry, Epoch, JournalPosition, Limits, MANIFEST_FORMAT, Manifest,
    ManifestError, Object, PartName, Parts, RemotePart, Rule, SavedState, Spec, Tenant, Tenure,
    TurnNumber,
};
use turnpoint_tests::{Trial, postgres, trial};

const LEASE: Duration = Duration::from_secs(3600);

pub fn trials() -> Vec<Trial> {
    macro_rules! on {
        ($place:ident: $($test:ident),*) => {
            vec![$(trial(concat!(stringify!($place), "::", stringify!($test)), || {
                tokio::runtime::Runtime::new().unwrap().block_on(async { $test(Fixture::new(Place::$place()).await).await })
            })),*]
        };
    }
    macro_rules! on_both {
        ($($test:ident),*) => { [on!(sqlite: $($test),*), on!(postgres: $($test),*)] };
    }
    let both = on_both!(
        what_was_committed_is_there_when_it_is_opened_again,
        nothing_commits_under_an_old_epoch_and_no_turn_number_repeats,
        a_checkpoint_must_descend_from_the_head_and_is_then_final,
        a_receipt_lasts_as_long_as_its_scope,
        a_name_is_unique_only_within_its_tenant,
        a_part_is_unreferenced_only_when_its_last_sandbox_goes,
        the_journal_comes_whole_in_bounded_pages,
        an_altered_manifest_is_refused,
        a_catalog_from_a_newer_release_is_refused
    );
    let own = on!(
        postgres: a_claim_needs_a_lapse_and_fences_the_old_host,
        a_late_renewal_is_unsteady_and_a_second_daemon_fences_the_first,
        a_part_goes_only_after_all_that_needs_it
    );
    both.into_iter().flatten().chain(own).collect()
}

enum Place {
    File(PathBuf, #[expect(dead_code, reason = "it holds the file")] tempfile::TempDir),
    Url(String),
}

impl Place {
    fn sqlite() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self::File(folder.path().join("catalog"), folder)
    }

    fn postgres() -> Self {
        Self::Url(postgres::database())
    }

    fn open(&self) -> Result<Database, Error> {
        match self {
            Self::File(path, _) => Database::sqlite(path),
            Self::Url(_) => self.connect(1).map(|it| it.catalog()),
        }
    }

    fn connect(&self, host: u8) -> Result<Fleet, Error> {
        let Self::Url(url) = self else { unreachable!("only PostgreSQL has hosts") };
        Fleet::connect(url.parse()?, [host; 12].into(), LEASE, 2)
    }

    async fn join(&self, host: u8) -> Fleet {
        let fleet = self.connect(host).unwrap();
        fleet
            .join(&format!("h{host}").parse().unwrap(), "secret", &Default::default(), &[])
            .await
            .unwrap();
        fleet
    }

    fn tamper(&self, on_sqlite: &str, on_postgres: &str) {
        match self {
            Self::File(path, _) => {
                rusqlite::Connection::open(path).unwrap().execute_batch(on_sqlite).unwrap()
            }
            Self::Url(url) => drop(postgres::run(url, on_postgres)),
        }
    }
}

struct Fixture {
    catalog: Database,
    place: Place,
}

impl Fixture {
    /// With one sandbox, which `lease(1, _)` names.
    async fn new(place: Place) -> Self {
        let catalog = place.open().unwrap();
        catalog.create_sandbox(birth(1, "box"), None).await.unwrap();
        Self { catalog, place }
    }

    /// Commits the next turn. With `is_remote`, its stream needs the last one's.
    async fn commit(&self, fleet: &Fleet, is_remote: bool) {
        let turn = self.end_turn(1).await;
        self.catalog.commit_turn(&lease(1, 1), &checkpoint(turn, Some(turn - 1))).await.unwrap();
        if is_remote {
            upload(fleet, turn).await.unwrap();
        }
    }

    async fn end_turn(&self, epoch: u64) -> u64 {
        let (lease, agent) = (lease(1, epoch), AgentId::default());
        self.catalog.end_turn(&lease, &agent, None, None).await.unwrap().number.0
    }

    async fn restore(&self, epoch: u64) {
        let restoration = Restoration {
            effects: Vec::new(),
            is_recovery: false,
            turn: TurnNumber(0),
            instance: [9; 12].into(),
            left_behind: None,
            resumed: Vec::new(),
            cut: JournalPosition(0),
            files_only: false,
            by: None,
        };
        self.catalog.restore(&lease(1, epoch), restoration, None).await.unwrap();
    }
}

fn key(id: u8) -> Key {
    Key { tenant: Tenant::default(), id: [id; 12].into(), tenure: Tenure(0) }
}

fn lease(id: u8, epoch: u64) -> Lease {
    Lease { key: key(id), epoch: Epoch(epoch) }
}

/// Its snapshot is named after its turn.
fn checkpoint(turn: u64, parent: Option<u64>) -> Checkpoint {
    let manifest = Manifest {
        format: MANIFEST_FORMAT,
        turn: TurnNumber(turn),
        parent: parent.map(TurnNumber),
        state: SavedState::of_files([turn as u8; 12].into()),
        agents: BTreeMap::new(),
        journal_position: JournalPosition(0),
        rule: Rule::FilesChanged,
    };
    Checkpoint {
        manifest,
        changes: Changes::default(),
        checkpoint_ms: 2.0,
        frozen_ms: 1.0,
        cost: Default::default(),
    }
}

fn birth(id: u8, name: &str) -> Birth {
    let limits = Limits { disk_bytes: None, cpus: None, memory_bytes: None, pids: 64 };
    Birth {
        legacy: None,
        sandbox: SandboxRecord {
            key: key(id),
            name: name.parse().unwrap(),
            spec: Spec { hostname: name.into(), id_base: 1 << 30, limits, ..Spec::default() },
            created_unix_ms: 1,
            epoch: Epoch(1),
            head: TurnNumber(0),
            instance: [id; 12].into(),
            running: true,
            asleep: false,
        },
        checkpoint: checkpoint(0, None),
        entry: Entry::Created { rootfs: "/tree".into() },
        resumed: Vec::new(),
    }
}

async fn what_was_committed_is_there_when_it_is_opened_again(fixture: Fixture) {
    let saved = checkpoint(fixture.end_turn(1).await, Some(0));
    fixture.catalog.commit_turn(&lease(1, 1), &saved).await.unwrap();

    let again = fixture.place.open().unwrap();
    assert_eq!(again.sandboxes().await.unwrap()[0].head, TurnNumber(1));
    assert_eq!(again.manifest(&key(1), TurnNumber(1)).await.unwrap(), Some(saved.manifest));
}

async fn nothing_commits_under_an_old_epoch_and_no_turn_number_repeats(fixture: Fixture) {
    let late = checkpoint(fixture.end_turn(1).await, Some(0));
    fixture.restore(1).await;
    let end = fixture.catalog.journal_end(&key(1)).await.unwrap();

    assert!(matches!(fixture.catalog.commit_turn(&lease(1, 1), &late).await, Err(Error::Stale)));
    assert_eq!(fixture.catalog.manifest(&key(1), TurnNumber(1)).await.unwrap(), None);
    assert_eq!(fixture.catalog.journal_end(&key(1)).await.unwrap(), end);
    assert_eq!(fixture.end_turn(2).await, 2);
}

async fn a_checkpoint_must_descend_from_the_head_and_is_then_final(fixture: Fixture) {
    let lease = lease(1, 1);
    let (first, second) = (fixture.end_turn(1).await, fixture.end_turn(1).await);
    let catalog = &fixture.catalog;
    catalog.commit_turn(&lease, &checkpoint(first, Some(0))).await.unwrap();

    let refused = catalog.commit_turn(&lease, &checkpoint(second, Some(0))).await;
    assert!(matches!(refused, Err(Error::Stale)));
    assert!(matches!(catalog.fail_turn(&lease, TurnNumber(first), "no").await, Err(Error::Stale)));
    let outcomes: Vec<_> =
        catalog.turns(&key(1)).await.unwrap().into_iter().map(|turn| turn.outcome).collect();
    assert!(matches!(outcomes[1..], [Outcome::Durable { .. }, Outcome::Pending]), "{outcomes:?}");
}

async fn a_receipt_lasts_as_long_as_its_scope(fixture: Fixture) {
    let (catalog, tenant, fingerprint) = (&fixture.catalog, Tenant::default(), Digest::of(b"x"));
    let scopes = [Scope::Epoch(key(1).id, Epoch(1)), Scope::Sandbox(key(1).id)];
    for scope in scopes.clone() {
        let ticket = Ticket { scope, request_id: "r".into(), fingerprint };
        catalog.end_turn(&lease(1, 1), &AgentId::default(), None, Some(&ticket)).await.unwrap();
    }
    let receipts = async || {
        let of = async |scope| catalog.receipt(&tenant, scope, "r").await.unwrap();
        [of(&scopes[0]).await, of(&scopes[1]).await]
    };
    let turn = |number| Some((fingerprint, Answer::Turn(TurnNumber(number))));

    assert_eq!(receipts().await, [turn(1), turn(2)]);
    fixture.restore(1).await;
    assert_eq!(receipts().await, [None, turn(2)]);
    catalog.remove_sandbox(&key(1), None).await.unwrap();
    assert_eq!(receipts().await, [None, None]);
}

async fn a_name_is_unique_only_within_its_tenant(fixture: Fixture) {
    let refused = fixture.catalog.create_sandbox(birth(2, "box"), None).await;
    assert!(matches!(refused, Err(Error::Exists(_))));

    let mut other = birth(2, "box");
    other.sandbox.key.tenant = Tenant("other".parse().unwrap());
    fixture.catalog.create_sandbox(other, None).await.unwrap();
    assert_eq!(fixture.catalog.turns(&key(2)).await.unwrap(), []);
}

async fn a_part_is_unreferenced_only_when_its_last_sandbox_goes(fixture: Fixture) {
    let catalog = &fixture.catalog;
    catalog.create_sandbox(birth(2, "fork"), None).await.unwrap();
    for (id, free) in [(1, Parts::default()), (2, checkpoint(0, None).manifest.state.parts())] {
        let named = catalog.remove_sandbox(&key(id), None).await.unwrap();
        assert_eq!(catalog.unreferenced(named).await.unwrap(), free);
    }
}

async fn the_journal_comes_whole_in_bounded_pages(fixture: Fixture) {
    for _ in 0..3 {
        let entry = Entry::TurnFailed { turn: TurnNumber(0), error: "e".repeat(1 << 20) };
        fixture.catalog.append(&lease(1, 1), entry, None).await.unwrap();
    }
    let mut pages: Vec<Vec<u64>> = Vec::new();
    while pages.last() != Some(&vec![]) {
        let after = JournalPosition(pages.concat().last().copied().unwrap_or(0));
        let page = fixture.catalog.journal(&key(1), after).await.unwrap();
        pages.push(page.iter().map(|record| record.position.0).collect());
    }
    assert_eq!(pages, [vec![1, 2], vec![3], vec![4], vec![]]);
}

async fn an_altered_manifest_is_refused(fixture: Fixture) {
    fixture.place.tamper(
        "UPDATE checkpoints SET manifest = CAST(manifest || ' ' AS BLOB)",
        "UPDATE checkpoints SET manifest = manifest || ' '",
    );
    let refused = fixture.catalog.manifest(&key(1), TurnNumber(0)).await;
    assert!(matches!(refused, Err(Error::Manifest(_, ManifestError::Corrupt(_)))));
}

async fn a_catalog_from_a_newer_release_is_refused(fixture: Fixture) {
    fixture.place.tamper("PRAGMA user_version = 999", "INSERT INTO version VALUES (999)");
    assert!(matches!(fixture.place.open(), Err(Error::Newer)));
}

fn files(turn: u64) -> PartName {
    PartName::Files(checkpoint(turn, None).manifest.state.snapshot)
}

async fn upload(fleet: &Fleet, turn: u64) -> Result<(), Error> {
    let path = format!("up{turn}");
    let object = Object { path: format!("{path}/0"), bytes: 0, digest: Digest::of(b"") };
    let needs = turn.checked_sub(1).map(files).into_iter().collect();
    let part = RemotePart { name: files(turn), object, needs, chain: None, saved_on: None };
    fleet.begin_upload(&path).await?;
    fleet
        .finish_upload(
            &key(1),
            Some((&path, &[part])),
            Some((Holder::Turn(TurnNumber(turn)), &[files(turn)])),
        )
        .await
}

async fn a_claim_needs_a_lapse_and_fences_the_old_host(fixture: Fixture) {
    let (old, new) = (fixture.place.join(1).await, fixture.place.join(2).await);
    let placed = new.elsewhere(None).await.unwrap().remove(0);
    let claim = async |title| {
        new.claim(&placed, &"h2".parse().unwrap(), title, placed.record.spec.clone()).await
    };
    let lapse = || fixture.place.tamper("", "UPDATE hosts SET expires = now() WHERE name = 'h1'");
    let refusal = async |title| claim(title).await.unwrap_err().to_string();
    lapse();
    assert!(refusal(Title::Lapse).await.contains("no remote checkpoint"));
    upload(&old, 0).await.unwrap();
    fixture.commit(&old, true).await;
    fixture.commit(&old, false).await;
    assert_eq!(old.renew("secret", "", false).await.unwrap().held.len(), 1);
    assert!(refusal(Title::Lapse).await.contains("renewed its lease"));
    assert!(refusal(Title::Gift).await.contains("has been used"));

    lapse();
    let late = checkpoint(fixture.end_turn(1).await, Some(2));
    assert_eq!(claim(Title::Lapse).await.unwrap().head, TurnNumber(1));
    let (catalog, end) = (&fixture.catalog, fixture.catalog.journal_end(&key(1)).await.unwrap());
    for refused in [
        catalog.commit_turn(&lease(1, 1), &late).await,
        catalog.remove_sandbox(&key(1), None).await.map(drop),
        upload(&old, 2).await,
        claim(Title::Lapse).await.map(drop),
    ] {
        assert!(matches!(refused, Err(Error::Moved)), "{refused:?}");
    }
    assert_eq!(catalog.journal_end(&key(1)).await.unwrap(), end);
    let stored = catalog.turns(&key(1)).await.unwrap().into_iter().map(|it| (it.remote, it.lost));
    assert_eq!(
        Vec::from_iter(stored),
        [(true, false), (true, false), (false, true), (false, false)]
    );
    assert!(old.renew("secret", "", false).await.unwrap().held.is_empty());
    assert_eq!(old.take_leftovers().await.unwrap().snapshots.len(), 3);
    assert!(matches!(old.renew("a twin's", "", false).await, Err(Error::Refused(_))));
}

async fn a_late_renewal_is_unsteady_and_a_second_daemon_fences_the_first(fixture: Fixture) {
    let fleet = fixture.place.join(1).await;
    for (minutes_left, is_steady) in [(40, true), (20, false)] {
        let times = format!(
            "since = now() - INTERVAL '1 day', expires = now() + INTERVAL '{minutes_left} min'"
        );
        fixture.place.tamper("", &format!("UPDATE hosts SET {times}"));
        fleet.renew("secret", "", false).await.unwrap();
        assert_eq!(fleet.hosts().await.unwrap()[0].0.steady_ms > 1_000_000, is_steady);
    }
    let late = checkpoint(fixture.end_turn(1).await, Some(0));
    fixture.place.join(1).await;
    assert!(matches!(fixture.catalog.commit_turn(&lease(1, 1), &late).await, Err(Error::Moved)));
}

async fn a_part_goes_only_after_all_that_needs_it(fixture: Fixture) {
    let fleet = fixture.place.join(1).await;
    let garbage = async || {
        while fleet.unlist_unused().await.unwrap() {}
        let mut paths = fleet.take_garbage().await.unwrap();
        paths.sort();
        paths
    };
    upload(&fleet, 0).await.unwrap();
    fixture.commit(&fleet, true).await;
    fixture.catalog.collect(&lease(1, 1), &[TurnNumber(0)]).await.unwrap();
    assert_eq!(garbage().await, [""; 0]);

    fixture.commit(&fleet, false).await;
    fixture.catalog.collect(&lease(1, 1), &[TurnNumber(1)]).await.unwrap();
    assert_eq!(garbage().await, ["up0/0", "up1/0"]);
    assert!(upload(&fleet, 2).await.is_err(), "its stream starts from one that has gone");
    assert!(!fixture.catalog.turn(&key(1), TurnNumber(2)).await.unwrap().unwrap().remote);
}
