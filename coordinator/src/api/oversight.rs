//! The `Oversight` service.

use tonic::{Request, Response};
use turnpoint_catalog::{Logged, unix_ms};
use turnpoint_engine::random;
use turnpoint_model::{
    Entry, Escalation, Evidence, Message, Subject, TurnNumber, Validity, excerpt,
};
use turnpoint_proto::v1::{self, oversight_server::Oversight};

use super::{
    check, effects,
    service::{Answer, Service},
};
use crate::{
    Error, Result,
    lifecycle::{Choice, MAX_LISTED},
    registry::Slot,
    sandbox::Sandbox,
};

const MAX_NOTES: usize = 256;

impl Service {
    async fn shown(&self, sandbox: &Sandbox, only: Option<u64>) -> Result<Vec<v1::Evidence>> {
        let head = sandbox.run().board.borrow().head;
        let subjects = self.0.subjects(sandbox, head).await.ok();
        let (known, now) = (sandbox.minutes.known.borrow(), unix_ms());
        let wanted = known.evidence.range(only.unwrap_or(0)..=only.unwrap_or(u64::MAX));
        let shown = wanted.map(|(&id, it)| v1::Evidence {
            id,
            turn: it.turn.0,
            kind: it.kind.to_string(),
            files: matches!(it.subject, Subject::Files(_)),
            references: it.references.clone(),
            expires_unix_ms: it.expires_unix_ms,
            note: it.note.clone(),
            standing: match known.validity(id, now) {
                Validity::Holds => "holds",
                Validity::Failed => "failed",
                Validity::Expired => "expired",
                Validity::Revoked => "revoked",
                Validity::Stale(_) => "stale",
            }
            .into(),
            about_head: subjects.is_some_and(|subjects| subjects.contains(&it.subject)),
        });
        Ok(shown.collect())
    }

    async fn one_shown(&self, sandbox: &Sandbox, id: u64) -> Answer<v1::Evidence> {
        Ok(Response::new(self.shown(sandbox, Some(id)).await?.pop().unwrap_or_default()))
    }
}

#[tonic::async_trait]
impl Oversight for Service {
    async fn get_proxy(
        &self,
        request: Request<v1::GetProxyRequest>,
    ) -> Answer<v1::GetProxyResponse> {
        let v1::GetProxyRequest { sandbox, agent } = request.into_inner();
        let url =
            self.3.proxy_url.as_deref().or(self.0.proxy.url().filter(|_| !self.3.is_from_a_peer));
        let variables =
            self.0.proxy_variables(&self.1, &*self.find(&sandbox)?, check::seated(&agent)?, url)?;
        Ok(Response::new(v1::GetProxyResponse { variables: variables.into_iter().collect() }))
    }

    async fn read_messages(
        &self,
        request: Request<v1::ReadMessagesRequest>,
    ) -> Answer<v1::ReadMessagesResponse> {
        let v1::ReadMessagesRequest { sandbox, after, search } = request.into_inner();
        let sandbox = self.find(&sandbox)?;
        let page =
            self.0.catalog.messages(&sandbox.key, after, &search).await.map_err(Error::from)?;
        let shown = |Logged { number, agent, turn, role, text }| v1::LoggedMessage {
            role,
            text,
            number,
            agent: agent.0,
            turn: turn.0,
        };
        let (known, search) = (sandbox.minutes.known.borrow(), search.to_ascii_lowercase());
        let notes = known
            .notes
            .iter()
            .filter(|it| after == 0 && it.1.to_ascii_lowercase().contains(&search));
        let notes = notes.map(|(name, text)| (name.to_string(), text.clone())).collect();
        Ok(Response::new(v1::ReadMessagesResponse {
            messages: page.into_iter().map(shown).collect(),
            notes,
        }))
    }

    async fn log_messages(&self, request: Request<v1::LogMessagesRequest>) -> Answer<v1::Done> {
        let v1::LogMessagesRequest { sandbox, agent, messages } = request.into_inner();
        let (sandbox, mut place) = (self.find(&sandbox)?, random().into());
        let agent = self.seated(&sandbox, &agent)?;
        let messages = Vec::from_iter(
            messages.into_iter().map(|it| Message::after(&mut place, &it.role, it.text)),
        );
        self.0.catalog.add_messages(&sandbox.key, &agent, &messages).await.map_err(Error::from)?;
        Ok(Response::new(v1::Done {}))
    }

    async fn pin_note(&self, request: Request<v1::PinNoteRequest>) -> Answer<v1::Done> {
        let v1::PinNoteRequest { sandbox, name, text } = request.into_inner();
        let (name, text) = (check::name(&name)?, text.map(check::note).transpose()?);
        let sandbox = self.find(&sandbox)?;
        let pinned =
            self.0.record(&sandbox, |known| match (known.notes.contains_key(&name), &text) {
                (false, None) => Err(Error::NotFound(format!("there is no note called {name}"))),
                (false, _) if known.notes.len() >= MAX_NOTES => {
                    Err(Error::Refused(format!("a sandbox may have up to {MAX_NOTES} notes")))
                }
                _ => Ok(vec![Entry::NotePinned { name, text }]),
            });
        Ok(pinned.await.map(|_| Response::new(v1::Done {}))?)
    }

    async fn set_references(&self, request: Request<v1::SetReferencesRequest>) -> Answer<v1::Done> {
        let v1::SetReferencesRequest { sandbox, references } = request.into_inner();
        let sandbox = check::references(&references).and(self.find(&sandbox))?;
        let set = self.0.record(&sandbox, |known| {
            let moved = references
                .into_iter()
                .filter(|(name, version)| known.references.get(name) != Some(version));
            Ok(moved.map(|(name, version)| Entry::ReferenceMoved { name, version }).collect())
        });
        Ok(set.await.map(|_| Response::new(v1::Done {}))?)
    }

    async fn give_evidence(
        &self,
        request: Request<v1::GiveEvidenceRequest>,
    ) -> Answer<v1::Evidence> {
        let v1::GiveEvidenceRequest {
            sandbox,
            turn,
            kind,
            failed,
            files,
            references,
            lifetime_ms,
            note,
        } = request.into_inner();
        let (sandbox, turn) =
            (check::references(&references).and(self.find(&sandbox))?, TurnNumber(turn));
        let evidence = Evidence {
            kind: check::name(&kind)?,
            passed: !failed,
            turn,
            subject: self.0.subjects(&sandbox, turn).await?[usize::from(!files)],
            references,
            expires_unix_ms: lifetime_ms.map(|ms| unix_ms().saturating_add(ms)),
            note: check::note(note)?,
        };
        self.one_shown(&sandbox, self.0.give_evidence(&sandbox, evidence).await?).await
    }

    async fn revoke_evidence(
        &self,
        request: Request<v1::RevokeEvidenceRequest>,
    ) -> Answer<v1::Evidence> {
        let v1::RevokeEvidenceRequest { sandbox: name, id } = request.into_inner();
        let sandbox = self.find(&name)?;
        let revoked = self.0.record(&sandbox, |known| match known.evidence.contains_key(&id) {
            true => Ok(Vec::from_iter(
                (!known.revoked.contains(&id)).then_some(Entry::EvidenceRevoked { id }),
            )),
            false => Err(Error::NotFound(format!(
                "{} has no evidence {id}; `turnpoint evidence` lists it",
                excerpt(name.as_bytes(), 80)
            ))),
        });
        revoked.await?;
        self.one_shown(&sandbox, id).await
    }

    async fn list_evidence(
        &self,
        request: Request<v1::ListEvidenceRequest>,
    ) -> Answer<v1::ListEvidenceResponse> {
        let evidence = self.shown(&*self.find(&request.get_ref().sandbox)?, None).await?;
        Ok(Response::new(v1::ListEvidenceResponse { evidence }))
    }

    async fn heartbeat(&self, request: Request<v1::HeartbeatRequest>) -> Answer<v1::Done> {
        let v1::HeartbeatRequest { sandbox, agent, last } = request.into_inner();
        let sandbox = self.find(&sandbox)?;
        let agent = self.seated(&sandbox, &agent)?;
        if last {
            sandbox.pulse.stop(&agent)
        } else {
            sandbox.pulse.beat(&agent)
        }
        Ok(Response::new(v1::Done {}))
    }

    async fn take_over(
        &self,
        request: Request<v1::TakeOverRequest>,
    ) -> Answer<v1::TakeOverResponse> {
        let v1::TakeOverRequest { sandbox, agent } = request.into_inner();
        let agent = check::agent(&agent)?;
        let seat = self.0.take_over(self.find(&sandbox)?, agent.clone()).await?;
        Ok(Response::new(v1::TakeOverResponse { agent: format!("{}~{seat}", agent.0) }))
    }

    async fn list_escalations(
        &self,
        request: Request<v1::ListEscalationsRequest>,
    ) -> Answer<v1::ListEscalationsResponse> {
        let v1::ListEscalationsRequest { sandbox, include_resolved } = request.into_inner();
        let sandboxes = match &*sandbox {
            "" => self.0.registry.within(&self.1).values().filter_map(Slot::ready).collect(),
            name => vec![self.find(name)?],
        };
        let all = sandboxes.iter().flat_map(|it| escalations(it));
        let mut escalations =
            Vec::from_iter(all.filter(|it| include_resolved || it.resolution.is_none()));
        if sandbox.is_empty() {
            escalations.extend(self.escalations_elsewhere(include_resolved).await?);
        }
        Ok(Response::new(v1::ListEscalationsResponse { escalations }))
    }

    async fn resolve(&self, request: Request<v1::ResolveRequest>) -> Answer<v1::Escalation> {
        let v1::ResolveRequest { sandbox, id, turn, files_only, note, decision, result, effect } =
            request.into_inner();
        let (sandbox, choice) =
            (self.find(&sandbox)?, Choice { turn: turn.map(TurnNumber), files_only });
        let (note, result) = (check::note(note)?, check::result(result)?);
        let question =
            sandbox.minutes.known.borrow().escalations.get(&id).map(|it| it.question.clone());
        match question {
            Some(Some(_)) if choice != Choice::HEAD => {
                return Err(Error::Invalid(format!(
                    "escalation {id} is about effects, and takes no turn"
                ))
                .into());
            }
            Some(Some(question)) => {
                let decision = check::decision(&question, decision, effect)?;
                self.0.decide_on(sandbox.clone(), id, decision, result, note).await?;
            }
            Some(None) if decision != 0 => {
                return Err(Error::Invalid(format!(
                    "escalation {id} is not about effects, and takes no decision"
                ))
                .into());
            }
            _ => self.0.resolve(sandbox.clone(), id, choice, note).await?,
        }
        Ok(Response::new(
            escalations(&sandbox).into_iter().find(|it| it.id == id).unwrap_or_default(),
        ))
    }
}

fn escalations(sandbox: &Sandbox) -> Vec<v1::Escalation> {
    let all = sandbox.minutes.known.borrow().escalations.clone();
    let shown = |(id, Escalation { unix_ms, why, head, findings, resolution, question, .. })| {
        v1::Escalation {
            choices: question
                .iter()
                .flat_map(|it| it.choices())
                .map(|it| effects::decision(it).into())
                .collect(),
            effects: question
                .iter()
                .flat_map(|it| it.effects())
                .take(MAX_LISTED)
                .map(|it| it.0)
                .collect(),
            sandbox: sandbox.name.to_string(),
            id,
            unix_ms,
            why,
            head: head.0,
            findings,
            resolution,
        }
    };
    all.into_iter().map(shown).collect()
}
