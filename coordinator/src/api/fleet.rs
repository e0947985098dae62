//! The `Fleet` service, and the lists that take in every host.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Request, Response, Status};
use turnpoint_catalog::{Placed, Title};
use turnpoint_model::{Host, Name, heirs};
use turnpoint_proto::{
    Client, Link, MAX_MESSAGE_BYTES, Mover, Overseer,
    v1::{self, ReceiveStep, fleet_server::Fleet},
};

use super::{
    check,
    service::{Answer, Service},
    view,
};
use crate::{
    Error, Result,
    fleet::{Member, Place},
    registry::missing,
};

const LIST_PATIENCE: Duration = Duration::from_secs(5);
const RETRY_PERIOD: Duration = Duration::from_millis(100);

impl Service {
    /// Each other host that has sandboxes of this caller's, with those, and with its answer if it gives one.
    async fn ask_all<T, F: Future<Output = Answer<T>>>(
        &self,
        all_tenants: bool,
        ask: impl Fn(Link) -> F,
    ) -> Result<Vec<(Vec<Placed>, Option<T>)>> {
        let Some(member) = self.0.fleet.as_ref().filter(|_| self.3.is_first) else {
            return Ok(Vec::new());
        };
        let mut by_host = BTreeMap::<_, Vec<_>>::new();
        for placed in self.0.elsewhere(&self.1, all_tenants).await? {
            by_host.entry(placed.host.id).or_default().push(placed);
        }
        let ask = &ask;
        let asked = by_host.into_values().map(|placed| async move {
            let link = member
                .link(&placed[0].host, &self.1)
                .ok()
                .filter(|_| member.is_responsive(&placed[0].host));
            let answer = async { timeout(LIST_PATIENCE, ask(link?)).await.ok()?.ok() };
            (placed, answer.await.map(Response::into_inner))
        });
        Ok(join_all(asked).await)
    }

    /// Those of a host that does not answer are shown as the catalog has them.
    pub(super) async fn sandboxes_elsewhere(&self, all_tenants: bool) -> Result<Vec<v1::Sandbox>> {
        let request = || v1::ListSandboxesRequest { all_tenants, ..Default::default() };
        let ask = |link| async move {
            Client::new(link)
                .max_decoding_message_size(MAX_MESSAGE_BYTES)
                .list_sandboxes(request())
                .await
        };
        let shown = |(placed, answer): (Vec<Placed>, Option<v1::ListSandboxesResponse>)| {
            let told = answer.unwrap_or_default().sandboxes.into_iter();
            let mut told =
                BTreeMap::from_iter(told.map(|it| ((it.tenant.clone(), it.name.clone()), it)));
            Vec::from_iter(
                placed
                    .iter()
                    .map(view::placed)
                    .map(|it| told.remove(&(it.tenant.clone(), it.name.clone())).unwrap_or(it)),
            )
        };
        Ok(self.ask_all(all_tenants, ask).await?.into_iter().flat_map(shown).collect())
    }

    /// Nothing can be resolved on a host whose lease has lapsed, so its own are left out.
    pub(super) async fn escalations_elsewhere(
        &self,
        include_resolved: bool,
    ) -> Result<Vec<v1::Escalation>> {
        let request = || v1::ListEscalationsRequest { sandbox: String::new(), include_resolved };
        let ask = |link| async move {
            Overseer::new(link)
                .max_decoding_message_size(MAX_MESSAGE_BYTES)
                .list_escalations(request())
                .await
        };
        let mut all = Vec::new();
        for (placed, answer) in self.ask_all(false, ask).await? {
            match (&placed[0].host, answer) {
                (host, None) if host.is_live() && !host.url.is_empty() => {
                    return Err(Error::Unavailable(format!(
                        "{} does not answer; name a sandbox, or try again",
                        host.name
                    )));
                }
                (_, answer) => all.extend(answer.unwrap_or_default().escalations),
            }
        }
        Ok(all)
    }

    /// For a name that this host does not have.
    pub(super) async fn placed(&self, name: &Name) -> Result<Option<Placed>> {
        if self.3.is_first { self.0.locate(&self.1, name).await } else { Ok(None) }
    }

    async fn receive_here(
        &self,
        name: &Name,
        step: ReceiveStep,
        wake: bool,
    ) -> Result<v1::Sandbox> {
        let member = self.0.remote_for("a move").and(self.0.member_for("a move"))?;
        let placed = self.0.locate(&self.1, name).await?.ok_or_else(|| missing(name))?;
        let sandbox = match step {
            _ if placed.host.id == member.catalog.host => self.find(name.as_str())?,
            ReceiveStep::Unspecified => {
                return self.0.expect(placed.clone()).await.map(|()| view::placed(&placed));
            }
            ReceiveStep::Gift => self.0.take(placed, Title::Gift).await?,
            ReceiveStep::Lapse => self.0.take(placed, Title::Lapse).await?,
        };
        sandbox.recovered().await;
        if wake {
            self.0
                .visit(&sandbox)
                .await
                .map_err(|error| Error::Refused(format!("it has moved, but {error}")))?;
        }
        Ok(view::sandbox(&sandbox))
    }

    /// For one whose host's lease has lapsed.
    async fn rescue(
        &self,
        member: &Member,
        placed: Placed,
        to: Option<Host>,
    ) -> Result<v1::Sandbox> {
        let (hosts, record) = (member.catalog.hosts().await?, &placed.record);
        let candidates = match &to {
            Some(host) => vec![host],
            None => heirs(record.key.id, &record.spec, None, hosts.iter().map(|it| &it.0)),
        };
        let mut rescued = Err(Error::Refused(format!(
            "no host can take {} over unless it is named; `turnpoint hosts` lists them",
            record.name
        )));
        for host in candidates {
            rescued = match host.id == member.catalog.host {
                true => self.receive_here(&record.name, ReceiveStep::Lapse, false).await,
                false => member.offer(host, &self.1, &record.name, ReceiveStep::Lapse, false).await,
            };
            if rescued.is_ok() {
                break;
            }
        }
        rescued
    }

    async fn migrate_to(
        &self,
        member: &Member,
        name: &Name,
        to: Option<Host>,
    ) -> std::result::Result<v1::Sandbox, Status> {
        let deadline = member.patience();
        loop {
            let is_unused = |host: &Host| !host.is_live();
            let place = self.0.place_of(&self.1, name, deadline, is_unused).await?;
            let placed = self.0.locate(&self.1, name).await?.ok_or_else(|| missing(name))?;
            if to.as_ref().is_some_and(|it| it.id == placed.host.id) {
                return Ok(self
                    .find(name.as_str())
                    .map_or_else(|_| view::placed(&placed), |it| view::sandbox(&it)));
            }
            match place {
                Place::Here if placed.host.id == member.catalog.host => {
                    return Ok(self.0.migrate(self.find(name.as_str())?, to).await?);
                }
                Place::Here if !placed.host.is_live() => {
                    return Ok(self.rescue(member, placed, to).await?);
                }
                Place::There(host) if !self.3.is_from_a_peer => {
                    let to = to.as_ref().map(|it| it.name.to_string()).unwrap_or_default();
                    let request =
                        v1::MigrateRequest { sandbox: name.to_string(), to, for_container: false };
                    match Mover::new(member.link(&host, &self.1)?).migrate(request).await {
                        Err(status)
                            if turnpoint_proto::is_away(&status) && Instant::now() < deadline => {}
                        Err(status) if turnpoint_proto::is_disconnect(&status) => {
                            return Err(crate::fleet::refusal_of(&host, &status).into());
                        }
                        answer => return answer.map(Response::into_inner),
                    }
                }
                _ if self.3.is_from_a_peer => return Err(Error::Moved.into()),
                _ => {}
            }
            sleep(RETRY_PERIOD).await;
        }
    }
}

#[tonic::async_trait]
impl Fleet for Service {
    async fn list_hosts(&self, _: Request<v1::ListHostsRequest>) -> Answer<v1::ListHostsResponse> {
        let hosts = self.0.member_for("that")?.catalog.hosts().await.map_err(Error::from)?;
        Ok(Response::new(v1::ListHostsResponse {
            hosts: hosts.into_iter().map(view::host).collect(),
        }))
    }

    async fn migrate(&self, request: Request<v1::MigrateRequest>) -> Answer<v1::Sandbox> {
        let v1::MigrateRequest { sandbox, to, for_container } = request.into_inner();
        let name = check::name(&sandbox)?;
        if for_container && self.0.fleet.is_none() {
            return Ok(Response::new(view::sandbox(&*self.find(&sandbox)?)));
        }
        let member = self.0.member_for("a move")?;
        let placed = self.0.locate(&self.1, &name).await?.ok_or_else(|| missing(&name))?;
        if placed.record.spec.berth.is_some() != for_container && !self.3.is_from_a_peer {
            return Err(Error::Refused(match for_container {
                true => format!(
                    "there is a sandbox called {name} that is no container's; choose a new name"
                ),
                false => format!(
                    "{name} is a container's, and goes to the host on which that next starts"
                ),
            })
            .into());
        }
        let to = match (for_container, &*to) {
            (true, _) => Some(member.named(&member.name).await?),
            (false, "") => None,
            (false, to) => Some(member.named(&check::name(to)?).await?),
        };
        self.migrate_to(member, &name, to).await.map(Response::new)
    }

    async fn receive(&self, request: Request<v1::ReceiveRequest>) -> Answer<v1::Sandbox> {
        let request = request.into_inner();
        Ok(Response::new(
            self.receive_here(&check::name(&request.sandbox)?, request.step(), request.wake)
                .await?,
        ))
    }
}
