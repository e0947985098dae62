//! Plays an episode through the API of a daemon that audits every turn.

use std::{collections::BTreeMap, fs, os::unix::fs::FileExt, path::Path, sync::Arc};

use turnpoint_proto::{Client, v1::*};
use turnpoint_tests::{Daemon, Sandbox};

/// How many there were of each verdict, event and verb that worked.
pub type Tally = BTreeMap<String, u64>;

#[derive(Debug)]
pub struct Failure {
    pub kind: &'static str,
    pub detail: String,
    /// How many words had been played.
    pub played: usize,
}

struct Player<'a> {
    client: Client,
    sandbox: Sandbox,
    /// Those of this sandbox, oldest first.
    turns: Vec<u64>,
    /// Whether its turn 0 is only a copy of the root tree, which has no fingerprint.
    began_as_a_copy: bool,
    tally: &'a mut Tally,
}

type Outcome = Result<(), (&'static str, String)>;

fn failed(status: tonic::Status) -> (&'static str, String) {
    ("a call failed", status.message().to_owned())
}

fn require(holds: bool, kind: &'static str, detail: impl std::fmt::Debug) -> Outcome {
    if holds { Ok(()) } else { Err((kind, format!("{detail:#?}"))) }
}

pub fn play(
    daemon: &Arc<Daemon>,
    root: &Path,
    words: &[String],
    tally: &mut Tally,
) -> Result<(), Failure> {
    let sandbox = Sandbox::create(daemon, root, &["--accept-files-only"]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client = turnpoint_proto::connect(&daemon.state_dir).await.unwrap();
        let (mut player, mut played) =
            (Player { client, sandbox, turns: vec![0], began_as_a_copy: true, tally }, 0);
        for scene in words.split_inclusive(|word| !is_step(word)) {
            played += scene.len();
            let outcome =
                tokio::time::timeout(std::time::Duration::from_secs(600), player.play(scene)).await;
            let outcome = outcome.unwrap_or(Err(("a hang", String::new())));
            outcome.map_err(|(kind, detail)| Failure { kind, detail, played })?;
        }
        Ok(())
    })
}

fn is_step(word: &str) -> bool {
    word.matches('.').count() == 3
}

impl Player<'_> {
    fn count(&mut self, what: impl Into<String>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    async fn play(&mut self, scene: &[String]) -> Outcome {
        let (steps, event): (Vec<_>, Vec<_>) = scene.iter().cloned().partition(|it| is_step(it));
        if !steps.is_empty() {
            self.act(steps).await?;
        }
        let Some(event) = event.first() else { return Ok(()) };
        let (event, back) = event.split_once('.').unwrap_or((event, "0"));
        let turn =
            Some(self.turns[self.turns.len().saturating_sub(1 + back.parse::<usize>().unwrap())]);
        let sandbox = self.sandbox.name.clone();
        let restored = match event {
            "turn" => return self.end_turn().await,
            "meddle" => return self.meddle(),
            "crash" => {
                let kill = KillRequest { sandbox: sandbox.clone(), ..Default::default() };
                self.client.kill(kill).await.map_err(failed)?;
                self.client.restore(RestoreRequest { sandbox, ..Default::default() }).await
            }
            "rewind" => {
                self.client.restore(RestoreRequest { sandbox, turn, ..Default::default() }).await
            }
            "fork" => {
                let fork = Sandbox::reserve(&self.sandbox.daemon);
                let request =
                    ForkRequest { sandbox, name: fork.name.clone(), turn, ..Default::default() };
                let forked = self.client.fork(request).await;
                (self.sandbox, self.turns) = (fork, vec![0]);
                forked
            }
            _ => panic!("there is no event {event}"),
        };
        let restored = restored.map_err(|status| ("a restore failed", status.message().into()))?;
        let RestoreResponse { sandbox, files_only, .. } = restored.into_inner();
        let is_a_copy = self.began_as_a_copy && turn == Some(0);
        if event == "fork" {
            self.began_as_a_copy = is_a_copy;
        }
        let Some(comparison) = sandbox.unwrap().comparison else {
            return require(is_a_copy, "a restore was not compared", event);
        };
        self.count(if files_only { "restores of files only" } else { "restores" });
        self.count(format!("event {event}"));
        require(comparison.differing + comparison.unchecked == 0, "an inexact restore", comparison)
    }

    async fn act(&mut self, steps: Vec<String>) -> Outcome {
        let argv = [vec!["/actor".into()], steps].concat();
        let request =
            ExecRequest { sandbox: self.sandbox.name.clone(), argv, ..Default::default() };
        let (mut events, mut said) =
            (self.client.exec(request).await.map_err(failed)?.into_inner(), Vec::new());
        while let Some(CommandEvent { event }) = events.message().await.map_err(failed)? {
            match event.unwrap() {
                command_event::Event::Output(output) => said.extend(output.data),
                // A racer can shorten a file under its mapping.
                command_event::Event::Exit(exit) if exit.signal != Some(7) => require(
                    exit.code == 0,
                    "the actor failed",
                    (exit, String::from_utf8_lossy(&said)),
                )?,
                _ => {}
            }
        }
        String::from_utf8_lossy(&said).lines().for_each(|verb| self.count(format!("verb {verb}")));
        Ok(())
    }

    async fn end_turn(&mut self) -> Outcome {
        let sandbox = self.sandbox.name.clone();
        let request = EndTurnRequest { sandbox: sandbox.clone(), ..Default::default() };
        let number = self.client.end_turn(request).await.map_err(failed)?.into_inner().turn;
        let diff = self.client.diff(DiffRequest { sandbox, turn: number }).await.map_err(failed)?;
        let DiffResponse { turn, audit, missed_by_probes, processes, paths, .. } =
            diff.into_inner();
        let turn = turn.unwrap();
        require(turn.state() == TurnState::Durable, "a checkpoint failed", &turn.reason)?;
        self.turns.push(number);
        if turn.files_only {
            let reason = turn.reason.replace(|c: char| c.is_ascii_digit(), "");
            self.count(format!("files only, since {reason:.150}"));
            self.count("files only");
            return Ok(());
        }
        let paths = Vec::from_iter(paths.iter().map(|it| format!("{:?} {}", it.kind(), it.path)));
        require(missed_by_probes == 0, "only the second witness saw a change", paths)?;
        // The turn after one that had only files has nothing to be compared with, and saves all.
        let Some(audit) = audit else {
            self.count("not judged");
            return Ok(());
        };
        self.count("turns");
        self.count(audit.given().as_str_name());
        if audit.needless {
            self.count("needless");
            self.count(format!(
                "needless {}, since {}",
                audit.given().as_str_name(),
                turn.reason.split('/').next().unwrap()
            ));
        }
        if processes.iter().any(|it| it.name == "racer" && it.kind() != ProcessChangeKind::Ended) {
            self.count("raced");
        }
        require(!audit.missed, "a miss", audit)
    }

    fn meddle(&self) -> Outcome {
        self.sandbox.wait_until_idle();
        for pid in fs::read_to_string(self.sandbox.cgroup().join("cgroup.procs")).unwrap().lines() {
            if fs::read_to_string(format!("/proc/{pid}/comm")).unwrap().starts_with("keeper") {
                let memory =
                    fs::File::options().write(true).open(format!("/proc/{pid}/mem")).unwrap();
                memory.write_all_at(b"meddled", 0x7000_0000).unwrap();
            }
        }
        Ok(())
    }
}
