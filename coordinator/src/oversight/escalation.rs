//! Parks a sandbox whose fate the daemon cannot decide, tells someone, and takes their answer.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use serde_json::json;
use turnpoint_catalog::unix_ms;
use turnpoint_llm::Url;
use turnpoint_model::{Entry, Escalation, Route};

use crate::{Coordinator, Error, Result, lifecycle::Choice, sandbox::Sandbox, to_the_end};

/// The least and the most time between two tries at the webhook.
const PERIODS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(300));

impl Coordinator {
    /// It does nothing if one is open. `cause` is journalled along with it.
    pub(crate) async fn escalate(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        why: String,
        findings: Vec<String>,
        cause: Option<Entry>,
    ) -> Result<()> {
        let head = sandbox.run().board.borrow().head;
        let escalation =
            Escalation { unix_ms: unix_ms(), why, head, findings, ..Escalation::default() };
        let recorded = self.record(sandbox, |known| {
            let escalated = Entry::Escalated { id: known.escalations.len() as u64 + 1, escalation };
            Ok(cause
                .into_iter()
                .chain([escalated])
                .filter(|_| known.open_escalation().is_none())
                .collect())
        });
        if let Some(&Entry::Escalated { id, .. }) = recorded.await?.last() {
            self.make_known(sandbox, id);
            self.park(sandbox);
        }
        Ok(())
    }

    /// Only if it is open.
    pub(crate) fn make_known(self: &Arc<Self>, sandbox: &Arc<Sandbox>, id: u64) {
        let escalation = sandbox.minutes.known.borrow().escalations[&id].clone();
        if escalation.resolution.is_some() {
            return;
        }
        tracing::warn!(sandbox = %sandbox.name, id, why = escalation.why, "a sandbox waits for an answer");
        if let Some(url) = self.webhook.clone().filter(|_| !escalation.is_announced) {
            tokio::spawn(self.clone().announce(sandbox.clone(), url, id, escalation));
        }
    }

    /// Only if an escalation calls for that.
    pub(super) fn park(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        let (this, sandbox) = (self.clone(), sandbox.clone());
        tokio::spawn(async move {
            let (_no_answer, run) = (sandbox.minutes.resolving.lock().await, sandbox.run());
            if sandbox.minutes.refuse_if_escalated().is_err() && run.running().is_ok() {
                run.parked.store(true, Relaxed);
                if let Err(error) = this.put_to_sleep(&sandbox).await {
                    run.parked.store(false, Relaxed);
                    tracing::warn!(sandbox = %sandbox.name, %error, "it takes no calls, but is not asleep");
                }
            }
        });
    }

    async fn announce(
        self: Arc<Self>,
        sandbox: Arc<Sandbox>,
        url: Url,
        id: u64,
        escalation: Escalation,
    ) {
        let (mut news, mut wait) = (json!(escalation), PERIODS.0);
        (news["sandbox"], news["id"]) = (json!(sandbox.name), json!(id));
        news["tenant"] = json!(sandbox.key.tenant);
        if let Some((question, fields)) = escalation.question.zip(news.as_object_mut()) {
            fields.remove("question");
            fields.insert("effects".into(), json!(question.effects()));
            fields
                .insert("choices".into(), question.choices().iter().map(|it| it.name()).collect());
        }
        while let Err(error) = self.proxy.upstream.post(&url, news.to_string()).await {
            tracing::warn!(sandbox = %sandbox.name, error, "the webhook has not heard of an escalation");
            tokio::time::sleep(wait).await;
            wait = PERIODS.1.min(2 * wait);
            if sandbox.run().is_superseded()
                || sandbox.minutes.known.borrow().escalations[&id].resolution.is_some()
            {
                return;
            }
        }
        let _ = self.record(&sandbox, |_| Ok(vec![Entry::EscalationAnnounced { id }])).await;
    }

    /// After a failure it is still open.
    pub(crate) async fn resolve(
        self: &Arc<Self>,
        sandbox: Arc<Sandbox>,
        id: u64,
        choice: Choice,
        note: String,
    ) -> Result<()> {
        let this = self.clone();
        to_the_end(async move {
            let _alone = sandbox.minutes.resolving.lock().await;
            let run = sandbox.recovered().await;
            let lifecycle = sandbox.lock().await?;
            if sandbox.minutes.known.borrow().open_escalation().map(|it| it.0) != Some(id) {
                return Err(Error::NotFound(format!(
                    "{} has no open escalation {id}; `turnpoint escalations` lists them",
                    sandbox.name
                )));
            }
            this.refuse_if_drained()?;
            run.settled().await;
            let is_alive = run.running().is_ok() || run.is_asleep();
            let mut answer = "go on".to_owned();
            if choice != Choice::HEAD || !is_alive {
                let turn = this.restore_as_answered(&sandbox, id, choice).await?;
                answer += &format!(" from turn {turn}");
            }
            answer.extend([": ", &note].into_iter().filter(|_| !note.is_empty()));
            this.record(&sandbox, |_| {
                Ok(vec![Entry::EscalationResolved { id, answer, decision: None }])
            })
            .await?;
            sandbox.recoveries.store(0, Relaxed);
            drop(lifecycle);
            this.visit(&sandbox).await.map(drop)
        })
        .await
    }

    async fn restore_as_answered(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        id: u64,
        choice: Choice,
    ) -> Result<u64> {
        let (head, why) =
            (sandbox.run().board.borrow().head, format!("escalation {id} was answered"));
        let (turn, findings) = match choice.turn {
            Some(turn) => (turn, Vec::new()),
            None => {
                self.validate(sandbox, head).await;
                let search = self.search(sandbox, 0, true).await?;
                let source = search.source.ok_or_else(|| {
                    let first = search.findings.first().map_or("", String::as_str);
                    Error::Refused(format!("there is still no checkpoint that may be used ({first}); give evidence, or choose a turn"))
                })?;
                (source.turn, search.findings)
            }
        };
        self.turn_with_checkpoint(sandbox, turn).await?;
        let route = match turn == head {
            _ if choice.files_only => Route::FilesOnly,
            true => Route::Head,
            false => Route::Earlier,
        };
        self.settle_on(sandbox, turn, route, why, findings).await?;
        self.impose(sandbox, Choice { turn: Some(turn), ..choice }).await.map(|()| turn.0)
    }
}
