//! Each call checks its request, hands it to the coordinator, and shows the answer.

use std::{collections::BTreeMap, sync::Arc};

use tonic::{Request, Response, Status, Streaming};
use turnpoint_catalog::{Outcome, Pin};
use turnpoint_model::{
    AgentId, CommandId, EffectRoute, JournalPosition, Scrutiny, TurnNumber, Wish,
};
use turnpoint_proto::v1::{self, turnpoint_server::Turnpoint};

use super::{
    check,
    streams::{self, Stream},
    view,
};
use crate::{
    Coordinator, Error,
    access::Access,
    commands::{self, Caller, Input},
    fleet::Hop,
    lifecycle::{Choice, Restored},
    registry::Slot,
    requests::Stamp,
    run::Run,
    sandbox::Sandbox,
    sleep::Visit,
    to_the_end,
    turns::{Given, layers},
};

/// Made for one call: the coordinator, who is calling, the daemon's URL if it has one, and how the call came.
#[derive(Clone)]
pub struct Service(pub Arc<Coordinator>, pub Access, pub Arc<str>, pub Hop);

pub type Answer<T> = Result<Response<T>, Status>;

impl Service {
    pub fn find(&self, sandbox: &str) -> crate::Result<Arc<Sandbox>> {
        self.0.registry.find(&self.1, sandbox)
    }

    /// An agent may not wave its own effects through.
    fn route(&self, route: Option<EffectRoute>) -> crate::Result<Option<EffectRoute>> {
        self.1
            .only_if(!self.1.is_an_agents() || route != Some(EffectRoute::Accept), "accept effects")
            .map(|()| route)
    }

    pub async fn caller(&self, sandbox: &str, agent: &str) -> crate::Result<(Caller, Visit)> {
        let (agent, sandbox) = (check::seated(agent)?, self.find(sandbox)?);
        sandbox.minutes.check_seat(&agent.0, Some(agent.1))?;
        let visit = self.0.visit(&sandbox).await?;
        Ok((self.0.caller(sandbox, agent).await?, visit))
    }

    /// For a call that begins more work.
    async fn spender(&self, sandbox: &str, agent: &str) -> crate::Result<(Caller, Visit)> {
        self.0.enforce_budgets(&self.find(sandbox)?).await?;
        self.caller(sandbox, agent).await
    }

    /// Fails if it has been taken over.
    pub fn seated(&self, sandbox: &Sandbox, agent: &str) -> crate::Result<AgentId> {
        let (agent, seat) = check::seated(agent)?;
        sandbox.minutes.check_seat(&agent, Some(seat)).map(|()| agent)
    }

    /// For a call that needs the sandbox awake.
    pub async fn visit(&self, sandbox: &str) -> crate::Result<(Arc<Sandbox>, Visit)> {
        let sandbox = self.find(sandbox)?;
        self.0.visit(&sandbox).await.map(|visit| (sandbox, visit))
    }

    /// The turn that is named by its number or its label, if by either.
    pub async fn named(
        &self,
        sandbox: &str,
        turn: Option<u64>,
        label: &str,
    ) -> crate::Result<Option<TurnNumber>> {
        match (turn, check::label(label)?) {
            (turn, None) => Ok(turn.map(TurnNumber)),
            (None, Some(label)) => self.0.labelled(&*self.find(sandbox)?, &label).await.map(Some),
            (Some(_), Some(_)) => Err(Error::Invalid("give a turn or a label, not both".into())),
        }
    }

    pub async fn restored(&self, restored: Restored) -> Answer<v1::RestoreResponse> {
        let turn = self.0.turn(&restored.sandbox, restored.loss.turn).await?;
        Ok(Response::new(view::restored(restored, turn)))
    }
}

#[tonic::async_trait]
impl Turnpoint for Service {
    type ExecStream = Stream<v1::CommandEvent>;
    type AttachStream = Stream<v1::CommandEvent>;
    type ReadAgentStateStream = Stream<v1::DownloadResponse>;
    type DownloadStream = Stream<v1::DownloadResponse>;

    async fn status(&self, _: Request<v1::StatusRequest>) -> Answer<v1::StatusResponse> {
        let (registry, inspector, is_operator) =
            (&self.0.registry, &self.0.engine.inspector, self.1.token.is_none());
        let slots = if is_operator { registry.list() } else { registry.within(&self.1) };
        let count = |counts: fn(&Run) -> bool| {
            let is_one = |slot: &&Slot| matches!(slot, Slot::Ready(it) if counts(&it.run()));
            slots.values().filter(is_one).count() as u32
        };
        let own = v1::StatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            url: self.2.to_string(),
            sandboxes: slots.len() as u32,
            running: count(|run| run.running().is_ok()),
            asleep: count(Run::is_asleep),
            drained: self.0.is_drained(),
            ..Default::default()
        };
        if !is_operator {
            return Ok(Response::new(own));
        }
        let standbys = self.0.standbys.counts();
        Ok(Response::new(v1::StatusResponse {
            standbys: standbys.ready,
            standby_bytes: standbys.bytes,
            standbys_used: standbys.used,
            standbys_due: standbys.due,
            pid: std::process::id(),
            host: self.0.host_name().map(|it| it.to_string()).unwrap_or_default(),
            leased: self.0.has_lease(),
            uploads: self.0.uploads(),
            hooks: inspector.hooks().iter().map(|&hook| hook.into()).collect(),
            missing_hooks: inspector.missing_hooks().iter().map(|&hook| hook.into()).collect(),
            counters: Some(view::counters(&self.0.engine)),
            ..own
        }))
    }

    async fn create(&self, request: Request<v1::CreateRequest>) -> Answer<v1::Sandbox> {
        let request = request.into_inner();
        let stamp = Stamp::of(&request.request_id, &request)?;
        let (name, no_logins) =
            (check::name(&request.name)?, self.0.engine.store.state.path().join("no-logins"));
        self.refuse_if_observed(&name)?;
        let (recipe, spec) = self.0.offers.blueprint(&self.1, request, no_logins)?;
        let sandbox = self.0.create(self.1.clone(), name, recipe, spec, stamp).await?;
        Ok(Response::new(view::sandbox(&sandbox)))
    }

    async fn observe(&self, request: Request<v1::ObserveRequest>) -> Answer<v1::Turn> {
        Ok(Response::new(self.begin_observing(request.into_inner()).await?))
    }

    async fn get_sandbox(&self, request: Request<v1::GetSandboxRequest>) -> Answer<v1::Sandbox> {
        let name = check::name(&request.get_ref().sandbox)?;
        Ok(Response::new(match self.0.registry.slot(&self.1, &name) {
            Ok(slot) => view::slot(&self.1.tenant, &name, &slot),
            Err(missing) => view::placed(&self.placed(&name).await?.ok_or(missing)?),
        }))
    }

    async fn list_sandboxes(
        &self,
        request: Request<v1::ListSandboxesRequest>,
    ) -> Answer<v1::ListSandboxesResponse> {
        let v1::ListSandboxesRequest { labels, state, all_tenants } = request.into_inner();
        self.1.only_if(!all_tenants || self.1.token.is_none(), "see other tenants")?;
        let labels =
            labels.iter().map(|it| check::label_filter(it)).collect::<crate::Result<Vec<_>>>()?;
        let is_wanted = |sandbox: &v1::Sandbox| {
            let has = |&(key, wanted): &(&str, Option<&str>)| {
                sandbox
                    .labels
                    .get(key)
                    .is_some_and(|value| wanted.is_none_or(|wanted| wanted == value))
            };
            labels.iter().all(has) && [0, sandbox.state].contains(&state)
        };
        let slots =
            if all_tenants { self.0.registry.list() } else { self.0.registry.within(&self.1) };
        let here = slots.iter().map(|((tenant, name), slot)| view::slot(tenant, name, slot));
        // The catalog's word comes last, and so stands.
        let all = here.chain(self.sandboxes_elsewhere(all_tenants).await?);
        let all = BTreeMap::from_iter(all.map(|it| ((it.tenant.clone(), it.name.clone()), it)));
        let sandboxes = all.into_values().filter(is_wanted).collect();
        Ok(Response::new(v1::ListSandboxesResponse { sandboxes }))
    }

    async fn kill(&self, request: Request<v1::KillRequest>) -> Answer<v1::Sandbox> {
        let request = request.into_inner();
        let sandbox = self.find(&request.sandbox)?;
        self.0.kill(&sandbox, Stamp::of(&request.request_id, &request)?).await?;
        Ok(Response::new(view::sandbox(&sandbox)))
    }

    async fn restore(&self, request: Request<v1::RestoreRequest>) -> Answer<v1::RestoreResponse> {
        let request = request.into_inner();
        let sandbox = self.find(&request.sandbox)?;
        let agent = self.seated(&sandbox, &request.agent)?;
        let stamp = Stamp::of(&request.request_id, &request)?;
        let turn = self.named(&request.sandbox, request.turn, &request.label).await?;
        if request.undo && turn.is_some() {
            return Err(Error::Invalid("an undo takes no turn or label".into()).into());
        }
        let choice = Choice { turn, files_only: request.files_only };
        self.restored(
            self.0
                .restore(
                    sandbox,
                    choice,
                    request.undo,
                    self.route(check::route(request.effects)?)?,
                    agent,
                    stamp,
                )
                .await?,
        )
        .await
    }

    async fn acknowledge(
        &self,
        request: Request<v1::AcknowledgeRequest>,
    ) -> Answer<v1::RestoreResponse> {
        let request = request.into_inner();
        let sandbox = self.find(&request.sandbox)?;
        let agent = self.seated(&sandbox, &request.agent)?;
        let stamp = Stamp::of(&request.request_id, &request)?;
        match self.0.acknowledge(sandbox.clone(), agent, request.dry_run, stamp).await? {
            Some(restored) => self.restored(restored).await,
            None => Ok(Response::new(v1::RestoreResponse {
                sandbox: Some(view::sandbox(&sandbox)),
                ..Default::default()
            })),
        }
    }

    async fn read_agent_state(
        &self,
        request: Request<v1::ReadAgentStateRequest>,
    ) -> Answer<Self::ReadAgentStateStream> {
        let v1::ReadAgentStateRequest { sandbox, agent, turn } = request.into_inner();
        let (sandbox, agent) = (self.find(&sandbox)?, check::agent(&agent)?);
        let mut state = self.0.state_at(&sandbox, TurnNumber(turn), &agent).await?;
        state.drain(..state.len() - layers::unmarked(&state).len());
        Ok(Response::new(streams::pieces(state)))
    }

    async fn fork(&self, request: Request<v1::ForkRequest>) -> Answer<v1::RestoreResponse> {
        let request = request.into_inner();
        let stamp = Stamp::of(&request.request_id, &request)?;
        let (name, agent) = (check::name(&request.name)?, check::agent(&request.agent)?);
        let turn = self.named(&request.sandbox, request.turn, &request.label).await?;
        self.refuse_if_observed(&name)?;
        if self.1.is_an_agents() {
            self.0.enforce_budgets(&self.find(&request.sandbox)?).await?;
        }
        let choice = Choice { turn, files_only: request.files_only };
        let effects = (self.route(check::route_of_a_fork(request.effects)?)?, request.deny_effects);
        self.restored(
            self.0
                .fork((self.1.clone(), request.sandbox), name, choice, effects, agent, stamp)
                .await?,
        )
        .await
    }

    async fn remove(&self, request: Request<v1::RemoveRequest>) -> Answer<v1::RemoveResponse> {
        let request = request.into_inner();
        let name = check::name(&request.sandbox)?;
        if !self.stop_observing(&name) {
            let stranded = self
                .placed(&name)
                .await?
                .filter(|it| !it.host.is_live() && self.find(name.as_str()).is_err());
            self.0
                .remove(&self.1, name, stranded, Stamp::of(&request.request_id, &request)?)
                .await?;
        }
        Ok(Response::new(v1::RemoveResponse {}))
    }

    async fn sleep(&self, request: Request<v1::SleepRequest>) -> Answer<v1::Sandbox> {
        let sandbox = self.find(&request.get_ref().sandbox)?;
        self.0.sleep(sandbox.clone()).await?;
        Ok(Response::new(view::sandbox(&sandbox)))
    }

    async fn drain(&self, request: Request<v1::DrainRequest>) -> Answer<v1::DrainResponse> {
        if request.get_ref().cancel {
            self.0.cancel_drain();
            return Ok(Response::new(v1::DrainResponse::default()));
        }
        Ok(Response::new(v1::DrainResponse { sandboxes: self.0.drain().await? }))
    }

    async fn pin(&self, request: Request<v1::PinRequest>) -> Answer<v1::Turn> {
        let v1::PinRequest { sandbox, turn, label, remove } = request.into_inner();
        let (turn, pin) = match remove {
            true => (self.named(&sandbox, turn, &label).await?, None),
            false => (turn.map(TurnNumber), Some(Pin { label: check::label(&label)? })),
        };
        Ok(Response::new(view::turn(self.0.pin(&*self.find(&sandbox)?, turn, pin).await?)))
    }

    async fn collect(&self, request: Request<v1::CollectRequest>) -> Answer<v1::CollectResponse> {
        let v1::CollectRequest { sandbox, retention, dry_run } = request.into_inner();
        let sandbox = self.find(&sandbox)?;
        let rules = retention.map_or(Ok(sandbox.spec.retention), check::retention)?;
        let collection = match dry_run {
            true => self.0.surplus(&sandbox, rules).await?,
            false => self.0.collect(sandbox, rules).await?,
        };
        let removed = collection.removed.iter().map(|turn| turn.0).collect();
        Ok(Response::new(v1::CollectResponse { removed, kept: collection.kept as u64 }))
    }

    async fn end_turn(&self, request: Request<v1::EndTurnRequest>) -> Answer<v1::Turn> {
        let mut request = request.into_inner();
        if let Some(observed) = self.observed(&request.sandbox) {
            return Ok(Response::new(observed.end_turn(request).await?));
        }
        let (caller, _visit) = self.caller(&request.sandbox, &request.agent).await?;
        let scrutiny = match (request.fingerprint, request.glance) {
            (true, _) => Scrutiny::Fingerprint,
            (false, true) => Scrutiny::Glance,
            (false, false) => Scrutiny::None,
        };
        let wish = Wish { save: check::verdict(request.save)?, scrutiny };
        let (plain, layers, dropped) =
            (request.agent_state.take(), request.layers.take(), request.dropped.clone());
        layers.iter().try_for_each(check::layers)?;
        let given = match plain.is_some() || layers.is_some() {
            true => tokio::task::spawn_blocking(|| Given::new(plain, layers, dropped))
                .await
                .map_err(Error::from)??,
            false => Given::default(),
        };
        // Its digest stands for it, so that a large state is hashed only once.
        request.agent_state =
            given.state.as_ref().map(|state| state.digest.to_string().into_bytes());
        let turn =
            self.0.end_turn(caller, given, wish, Stamp::of(&request.request_id, &request)?).await?;
        Ok(Response::new(view::turn(turn)))
    }

    async fn begin_turn(
        &self,
        request: Request<v1::BeginTurnRequest>,
    ) -> Answer<v1::BeginTurnResponse> {
        let request = request.into_inner();
        if let Some(observed) = self.observed(&request.sandbox) {
            return Ok(Response::new(v1::BeginTurnResponse {
                last: observed.last(),
                ..Default::default()
            }));
        }
        let (Caller { sandbox, run, agent, .. }, _visit) =
            self.spender(&request.sandbox, &request.agent).await?;
        let passage = self.0.pass_gate(&sandbox, &run, &agent, request.waive).await?;
        let last = match passage.last {
            Some(turn) => Some(view::turn(self.0.turn(&sandbox, turn).await?)),
            None => None,
        };
        let (held, exposed_ms) = (passage.exposed_ms.is_some(), passage.exposed_ms.unwrap_or(0.0));
        Ok(Response::new(v1::BeginTurnResponse { last, held, exposed_ms }))
    }

    async fn get_turn(&self, request: Request<v1::GetTurnRequest>) -> Answer<v1::Turn> {
        let request = request.into_inner();
        if let Some(observed) = self.observed(&request.sandbox) {
            return Ok(Response::new(observed.turn(request.turn)?));
        }
        let (sandbox, turn) = (self.find(&request.sandbox)?, TurnNumber(request.turn));
        match (request.wait, request.patient) {
            (true, true) => sandbox.run().wait_for(|board| !board.is_queued(turn)).await,
            (true, false) => sandbox.run().await_turn(turn).await,
            (false, _) => {}
        }
        if request.wait && request.remote {
            self.0.await_remote(&sandbox, turn).await?;
        }
        Ok(Response::new(view::turn(self.0.turn(&sandbox, turn).await?)))
    }

    async fn list_turns(
        &self,
        request: Request<v1::ListTurnsRequest>,
    ) -> Answer<v1::ListTurnsResponse> {
        let request = request.into_inner();
        if let Some(observed) = self.observed(&request.sandbox) {
            return Ok(Response::new(v1::ListTurnsResponse { turns: observed.turns() }));
        }
        let turns = self.0.turns(&*self.find(&request.sandbox)?).await?;
        let listed =
            turns.into_iter().filter(|turn| request.include_left_behind || !turn.left_behind);
        Ok(Response::new(v1::ListTurnsResponse { turns: listed.map(view::turn).collect() }))
    }

    async fn diff(&self, request: Request<v1::DiffRequest>) -> Answer<v1::DiffResponse> {
        let request = request.into_inner();
        if let Some(observed) = self.observed(&request.sandbox) {
            return Ok(Response::new(observed.diff(request.turn)?));
        }
        let (sandbox, number) = (self.find(&request.sandbox)?, TurnNumber(request.turn));
        sandbox.run().await_turn(number).await;
        let turn = self.0.turn(&sandbox, number).await?;
        let changes = self.0.catalog.changes(&sandbox.key, number).await.map_err(Error::from)?;
        if changes.is_none() && matches!(turn.outcome, Outcome::Durable { .. }) {
            return Err(Error::collected(number).into());
        }
        Ok(Response::new(view::diff(view::turn(turn), changes.unwrap_or_default())))
    }

    async fn preview(&self, request: Request<v1::PreviewRequest>) -> Answer<v1::PreviewResponse> {
        let (sandbox, _visit) = self.visit(&request.get_ref().sandbox).await?;
        let (rule, changes) = self.0.preview(sandbox).await?;
        Ok(Response::new(view::preview(&rule, changes)))
    }

    async fn verify(&self, request: Request<v1::VerifyRequest>) -> Answer<v1::VerifyResponse> {
        let request = request.into_inner();
        let (sandbox, turn) = (self.find(&request.sandbox)?, request.turn.map(TurnNumber));
        let (rule, comparison) = self.0.verify(sandbox, turn, request.running).await?;
        Ok(Response::new(view::verified(&rule, &comparison)))
    }

    async fn check(&self, request: Request<v1::CheckRequest>) -> Answer<v1::CheckResponse> {
        let sandbox = self.find(&request.get_ref().sandbox)?;
        Ok(Response::new(view::health(self.0.check(&sandbox).await?)))
    }

    async fn read_journal(
        &self,
        request: Request<v1::ReadJournalRequest>,
    ) -> Answer<v1::ReadJournalResponse> {
        let request = request.into_inner();
        let sandbox = self.find(&request.sandbox)?;
        // What is on record can be read even if no more can be written.
        let _ = self.0.collect_notes(&sandbox, &sandbox.run()).await;
        let page = self
            .0
            .catalog
            .journal(&sandbox.key, JournalPosition(request.after))
            .await
            .map_err(Error::from)?;
        Ok(Response::new(v1::ReadJournalResponse {
            entries: page.into_iter().map(view::journal_entry).collect(),
        }))
    }

    async fn exec(&self, request: Request<v1::ExecRequest>) -> Answer<Self::ExecStream> {
        let request = request.into_inner();
        let ((caller, visit), request_id) =
            (self.spender(&request.sandbox, &request.agent).await?, request.request_id.clone());
        let (order, mut stamped) = (check::order(request.clone())?, request);
        if order.options.has_secrets {
            // A digest of a weak secret would be enough to guess it, so the journal's form stands in.
            (stamped.secrets, stamped.environment, stamped.raw_argv, stamped.directory) =
                Default::default();
            stamped.argv = vec![serde_json::json!(order.action).to_string()];
        }
        let stamp = Stamp::of(&request_id, &stamped)?;
        let rejoin = v1::AttachRequest {
            sandbox: stamped.sandbox.clone(),
            follow: true,
            ..Default::default()
        };
        let events = match stamped.is_agent {
            true => self.0.exec_agent(caller, order, stamp).await?,
            false => self.0.exec(caller, order, stamp).await?,
        };
        Ok(Response::new(self.follow(events, visit, rejoin)))
    }

    async fn attach(&self, request: Request<v1::AttachRequest>) -> Answer<Self::AttachStream> {
        let request = request.into_inner();
        let (events, visit) = self.rejoin(&request).await?;
        Ok(Response::new(self.follow(events, visit, request)))
    }

    async fn write_input(
        &self,
        request: Request<v1::WriteInputRequest>,
    ) -> Answer<v1::WriteInputResponse> {
        let request = request.into_inner();
        let ((caller, _visit), stamp) = (
            self.caller(&request.sandbox, &request.agent).await?,
            Stamp::of(&request.request_id, &request)?,
        );
        let input = Input {
            command: CommandId(request.command),
            data: check::chunk(request.data)?,
            close: request.close,
        };
        Ok(Response::new(v1::WriteInputResponse {
            accepted: self.0.write_input(caller, input, stamp).await?,
        }))
    }

    async fn signal(&self, request: Request<v1::SignalRequest>) -> Answer<v1::SignalResponse> {
        let request = request.into_inner();
        let ((caller, _visit), stamp) = (
            self.caller(&request.sandbox, &request.agent).await?,
            Stamp::of(&request.request_id, &request)?,
        );
        self.0
            .signal(caller, CommandId(request.command), check::signal(request.signal)?, stamp)
            .await?;
        Ok(Response::new(v1::SignalResponse {}))
    }

    async fn resize(&self, request: Request<v1::ResizeRequest>) -> Answer<v1::ResizeResponse> {
        let request = request.into_inner();
        let size =
            check::terminal_size(request.size.ok_or(Error::Invalid("no size was given".into()))?)?;
        let (caller, _visit) = self.caller(&request.sandbox, &request.agent).await?;
        self.0.resize(caller, CommandId(request.command), size).await?;
        Ok(Response::new(v1::ResizeResponse {}))
    }

    async fn list_jobs(
        &self,
        request: Request<v1::ListJobsRequest>,
    ) -> Answer<v1::ListJobsResponse> {
        let (sandbox, _visit) = self.visit(&request.get_ref().sandbox).await?;
        let instance = sandbox.run().running()?;
        let jobs = commands::jobs(instance.shim()).await?;
        Ok(Response::new(v1::ListJobsResponse { jobs: jobs.into_iter().map(view::job).collect() }))
    }

    async fn list_network_failures(
        &self,
        request: Request<v1::ListNetworkFailuresRequest>,
    ) -> Answer<v1::ListNetworkFailuresResponse> {
        let failures = self.find(&request.get_ref().sandbox)?.network_failures().await?;
        let failures = failures.into_iter().map(|(unix_ms, target, why)| v1::NetworkFailure {
            unix_ms,
            target,
            why,
        });
        Ok(Response::new(v1::ListNetworkFailuresResponse { failures: failures.collect() }))
    }

    async fn upload(
        &self,
        request: Request<Streaming<v1::UploadRequest>>,
    ) -> Answer<v1::UploadResponse> {
        let mut pieces = request.into_inner();
        let mut first = streams::next_piece(&mut pieces).await?;
        let data = std::mem::take(&mut first.data);
        let header = v1::UploadRequest { last: false, ..first.clone() };
        let ((caller, _visit), stamp) = (
            self.caller(&header.sandbox, &header.agent).await?,
            Stamp::of(&header.request_id, &header)?,
        );
        let upload = self
            .0
            .upload(
                caller,
                check::path("the file", header.path)?,
                check::mode(header.mode)?,
                header.archive,
                stamp,
            )
            .await?;
        let command = upload.command().0;
        let size_bytes =
            to_the_end(streams::upload(upload, v1::UploadRequest { data, ..first }, pieces))
                .await?;
        Ok(Response::new(v1::UploadResponse { size_bytes, command }))
    }

    async fn download(
        &self,
        request: Request<v1::DownloadRequest>,
    ) -> Answer<Self::DownloadStream> {
        let request = request.into_inner();
        let (caller, visit) = self.caller(&request.sandbox, &request.agent).await?;
        Ok(Response::new(streams::download(
            self.0
                .download(caller, check::path("the file", request.path)?, request.archive)
                .await?,
            visit,
        )))
    }
}
