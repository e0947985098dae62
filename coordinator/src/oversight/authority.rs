//! Chooses where a run goes on from, at the time of a failure.

use std::sync::Arc;

use turnpoint_catalog::unix_ms;
use turnpoint_model::{Entry, Evidence, Manifest, Route, Subject, TurnNumber};

use crate::{Coordinator, Error, Result, lifecycle::Choice, sandbox::Sandbox};

const MAX_EVIDENCE: usize = 100_000;
const MAX_FINDINGS: usize = 100;

pub struct Search {
    pub source: Option<Manifest>,
    /// Why each later checkpoint would not do.
    pub findings: Vec<String>,
}

impl Coordinator {
    /// Returns its id.
    pub(crate) async fn give_evidence(&self, sandbox: &Sandbox, evidence: Evidence) -> Result<u64> {
        let mut id = 0;
        self.record(sandbox, |known| {
            if known.evidence.len() >= MAX_EVIDENCE {
                return Err(Error::Refused(format!(
                    "a sandbox may have up to {MAX_EVIDENCE} pieces of evidence"
                )));
            }
            id = known.evidence.len() as u64 + 1;
            Ok(vec![Entry::EvidenceGiven { id, evidence }])
        })
        .await?;
        Ok(id)
    }

    /// `usual` stands for a sandbox that requires no evidence. Call with the sandbox locked.
    pub(crate) async fn authorise(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        usual: Choice,
        why: &str,
    ) -> Result<Choice> {
        match sandbox.spec.authority.required.is_empty() {
            true => Ok(usual),
            false => self.decide(sandbox, 0, why).await,
        }
    }

    /// It passes over the newest `skipped` states. With no source, it escalates and fails.
    pub(super) async fn decide(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        skipped: usize,
        why: &str,
    ) -> Result<Choice> {
        let head = sandbox.run().board.borrow().head;
        if skipped == 0 {
            self.validate(sandbox, head).await;
        }
        let Search { source, findings } = self.search(sandbox, skipped, true).await?;
        let route = match &source {
            None => Route::Withheld,
            Some(manifest) if manifest.rule.is_files_only() => Route::FilesOnly,
            Some(manifest) if manifest.turn == head => Route::Head,
            Some(_) => Route::Earlier,
        };
        let Some(Manifest { turn, .. }) = source else {
            let decided =
                Entry::Decided { route, turn: None, why: why.into(), findings: findings.clone() };
            let why = format!("{why}, and no checkpoint may be used");
            self.escalate(sandbox, why, findings, Some(decided)).await?;
            sandbox.minutes.refuse_if_escalated()?;
            return Err(Error::superseded());
        };
        self.settle_on(sandbox, turn, route, why.into(), findings).await?;
        Ok(Choice { turn: Some(turn), files_only: false })
    }

    /// Journals where the run is about to go on from. Call with the sandbox locked.
    pub(super) async fn settle_on(
        &self,
        sandbox: &Sandbox,
        turn: TurnNumber,
        route: Route,
        why: String,
        findings: Vec<String>,
    ) -> Result<()> {
        let head = sandbox.run().board.borrow().head;
        let decided = Entry::Decided { route, turn: Some(turn), why, findings };
        self.record(sandbox, |_| Ok(vec![decided])).await?;
        if turn != head {
            // The same answers would lead the same way again.
            self.catalog.retire_replies(&sandbox.key).await?;
        }
        Ok(())
    }

    /// Goes back from the head. `is_bounded` keeps it to the sandbox's limit.
    pub(crate) async fn search(
        &self,
        sandbox: &Sandbox,
        skipped: usize,
        is_bounded: bool,
    ) -> Result<Search> {
        let (authority, now) = (&sandbox.spec.authority, unix_ms());
        let most = authority.max_back.filter(|_| is_bounded).unwrap_or(u64::MAX);
        let (mut findings, mut passed_over) = (Vec::new(), Vec::<Manifest>::new());
        for (turn, _) in self.lineage(sandbox).await?.into_iter().zip(0..=most) {
            let objection = match self.manifest(&sandbox.key, turn).await {
                Err(error @ Error::Unavailable(_)) => return Err(error),
                Err(error) => error.to_string(),
                Ok(it) if passed_over.iter().any(|later| later.state.is_like(&it.state)) => {
                    continue;
                }
                Ok(manifest) if passed_over.len() < skipped => {
                    passed_over.push(manifest);
                    "it is to go further back".into()
                }
                Ok(it) if it.rule.is_files_only() && !sandbox.spec.policy.accept_files_only => {
                    "its processes were not saved".into()
                }
                Ok(manifest) => {
                    let known = sandbox.minutes.known.borrow();
                    match known.objection(&authority.required, &Subject::both_of(&manifest), now) {
                        None => return Ok(Search { source: Some(manifest), findings }),
                        Some(objection) => objection,
                    }
                }
            };
            findings.extend(
                (findings.len() < MAX_FINDINGS).then(|| format!("turn {turn}: {objection}")),
            );
        }
        Ok(Search { source: None, findings })
    }

    /// Of its files, and of the whole of it.
    pub(crate) async fn subjects(
        &self,
        sandbox: &Sandbox,
        turn: TurnNumber,
    ) -> Result<[Subject; 2]> {
        sandbox.run().await_turn(turn).await;
        Ok(Subject::both_of(&self.checkpoint_of(sandbox, turn).await?))
    }
}
