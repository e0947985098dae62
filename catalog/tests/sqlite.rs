//! The catalog, on a real database file.

use std::{collections::BTreeMap, path::PathBuf};

use turnpoint_catalog::{
    Answer, Birth, Catalog, Checkpoint, Error, Key, Lease, Outcome, Restoration, SandboxRecord,
    Scope, Sqlite, Ticket,
};
use turnpoint_model::{
    AgentId, Changes, Digest, Entry, Epoch, JournalPosition, Limits, MANIFEST_FORMAT, Manifest,
    ManifestError, Parts, Rule, SavedState, Spec, Tenant, TurnNumber,
};

struct Fixture {
    catalog: Sqlite,
    path: PathBuf,
    _folder: tempfile::TempDir,
}

impl Fixture {
    /// With one sandbox, which `lease(1, _)` names.
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("catalog");
        let catalog = Sqlite::open(&path).unwrap();
        catalog.create_sandbox(birth(1, "box"), None).await.unwrap();
        Self { catalog, path, _folder: folder }
    }

    fn tamper(&self, sql: &str) -> usize {
        rusqlite::Connection::open(&self.path).unwrap().execute(sql, []).unwrap()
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
    Key { tenant: Tenant::default(), id: [id; 12].into() }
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

#[tokio::test]
async fn what_was_committed_is_there_when_it_is_opened_again() {
    let fixture = Fixture::new().await;
    let saved = checkpoint(fixture.end_turn(1).await, Some(0));
    fixture.catalog.commit_turn(&lease(1, 1), &saved).await.unwrap();

    let again = Sqlite::open(&fixture.path).unwrap();
    assert_eq!(again.sandboxes().await.unwrap()[0].head, TurnNumber(1));
    assert_eq!(again.manifest(&key(1), TurnNumber(1)).await.unwrap(), Some(saved.manifest));
}

#[tokio::test]
async fn nothing_commits_under_an_old_epoch_and_no_turn_number_repeats() {
    let fixture = Fixture::new().await;
    let late = checkpoint(fixture.end_turn(1).await, Some(0));
    fixture.restore(1).await;
    let end = fixture.catalog.journal_end(&key(1)).await.unwrap();

    assert!(matches!(fixture.catalog.commit_turn(&lease(1, 1), &late).await, Err(Error::Stale)));
    assert_eq!(fixture.catalog.manifest(&key(1), TurnNumber(1)).await.unwrap(), None);
    assert_eq!(fixture.catalog.journal_end(&key(1)).await.unwrap(), end);
    assert_eq!(fixture.end_turn(2).await, 2);
}

#[tokio::test]
async fn a_checkpoint_must_descend_from_the_head_and_is_then_final() {
    let (fixture, lease) = (Fixture::new().await, lease(1, 1));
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

#[tokio::test]
async fn a_receipt_lasts_as_long_as_its_scope() {
    let fixture = Fixture::new().await;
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

#[tokio::test]
async fn a_name_is_unique_only_within_its_tenant() {
    let fixture = Fixture::new().await;
    let refused = fixture.catalog.create_sandbox(birth(2, "box"), None).await;
    assert!(matches!(refused, Err(Error::Exists(_))));

    let mut other = birth(2, "box");
    other.sandbox.key.tenant = Tenant("other".parse().unwrap());
    fixture.catalog.create_sandbox(other, None).await.unwrap();
    assert_eq!(fixture.catalog.turns(&key(2)).await.unwrap(), []);
}

#[tokio::test]
async fn a_part_is_unreferenced_only_when_its_last_sandbox_goes() {
    let fixture = Fixture::new().await;
    let catalog = &fixture.catalog;
    catalog.create_sandbox(birth(2, "fork"), None).await.unwrap();
    for (id, free) in [(1, Parts::default()), (2, checkpoint(0, None).manifest.state.parts())] {
        let named = catalog.remove_sandbox(&key(id), None).await.unwrap();
        assert_eq!(catalog.unreferenced(named).await.unwrap(), free);
    }
}

#[tokio::test]
async fn the_journal_comes_whole_in_bounded_pages() {
    let fixture = Fixture::new().await;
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

#[tokio::test]
async fn an_altered_manifest_is_refused() {
    let fixture = Fixture::new().await;
    assert_ne!(
        fixture.tamper("UPDATE checkpoints SET manifest = CAST(manifest || ' ' AS BLOB)"),
        0
    );
    let refused = fixture.catalog.manifest(&key(1), TurnNumber(0)).await;
    assert!(matches!(refused, Err(Error::Manifest(_, ManifestError::Corrupt(_)))));
}

#[tokio::test]
async fn a_catalog_from_a_newer_release_is_refused() {
    let fixture = Fixture::new().await;
    fixture.tamper("PRAGMA user_version = 999");
    assert!(matches!(Sqlite::open(&fixture.path), Err(Error::Newer)));
}
