//! Finds a sandbox by its tenant and name. One that a caller may not reach is not there for it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use tokio::sync::Notify;
use turnpoint_engine::Progress;
use turnpoint_model::{Name, Spec, Tenant};

use crate::{Coordinator, Error, Result, access::Access, locks::lock, sandbox::Sandbox};

pub type Slots = BTreeMap<(Tenant, Name), Slot>;

#[derive(Default)]
pub struct Registry {
    slots: Mutex<Slots>,
    /// Told when the catalog should be asked again which sandboxes are this host's.
    pub recount: Notify,
}

#[derive(Clone)]
pub enum Slot {
    Creating { spec: Arc<Spec>, progress: Arc<Progress> },
    Ready(Arc<Sandbox>),
}

/// A name that is kept for a sandbox in the making. It is free again if that never arrives.
pub struct Reservation<'a> {
    registry: &'a Registry,
    place: Option<(Tenant, Name)>,
}

impl Registry {
    pub fn slot(&self, access: &Access, name: &Name) -> Result<Slot> {
        self.slots()
            .get(&(access.tenant.clone(), name.clone()))
            .filter(|it| access.reaches(it))
            .cloned()
            .ok_or_else(|| missing(name))
    }

    pub fn find(&self, access: &Access, name: &str) -> Result<Arc<Sandbox>> {
        match self.slot(access, &name.parse()?)? {
            Slot::Ready(sandbox) => Ok(sandbox),
            Slot::Creating { .. } => Err(Error::Refused(format!("{name} is still being created"))),
        }
    }

    /// Of every tenant.
    pub fn list(&self) -> Slots {
        self.slots().clone()
    }

    /// The same, but for those that are being created.
    pub fn ready(&self) -> Vec<Arc<Sandbox>> {
        self.slots().values().filter_map(Slot::ready).collect()
    }

    pub fn get(&self, tenant: &Tenant, name: &Name) -> Option<Arc<Sandbox>> {
        self.slots().get(&(tenant.clone(), name.clone()))?.ready()
    }

    pub fn has(&self, sandbox: &Arc<Sandbox>) -> bool {
        self.get(&sandbox.key.tenant, &sandbox.name).is_some_and(|it| Arc::ptr_eq(&it, sandbox))
    }

    pub fn within(&self, access: &Access) -> Slots {
        reached(&self.slots(), access)
    }

    /// `elsewhere` is how many that caller has on other hosts.
    fn reserve(
        &self,
        access: &Access,
        name: &Name,
        spec: &Spec,
        (progress, elsewhere): (Arc<Progress>, usize),
    ) -> Result<Reservation<'_>> {
        let (mut slots, place) = (self.slots(), (access.tenant.clone(), name.clone()));
        if slots.contains_key(&place) {
            return Err(turnpoint_catalog::Error::Exists(name.clone()).into());
        }
        if access.token.is_some() {
            access.has_room_for(spec, reached(&slots, access).len() + elsewhere)?;
        }
        slots.insert(place.clone(), Slot::Creating { spec: spec.clone().into(), progress });
        Ok(Reservation { registry: self, place: Some(place) })
    }

    pub fn insert(&self, sandbox: Arc<Sandbox>) {
        self.slots().insert(place_of(&sandbox), Slot::Ready(sandbox));
        self.recount.notify_one();
    }

    pub fn remove(&self, sandbox: &Sandbox) {
        self.slots().remove(&place_of(sandbox));
    }

    fn slots(&self) -> MutexGuard<'_, Slots> {
        lock(&self.slots)
    }
}

impl Coordinator {
    pub(crate) async fn reserve(
        &self,
        access: &Access,
        name: &Name,
        spec: &Spec,
        progress: Arc<Progress>,
    ) -> Result<Reservation<'_>> {
        let has_quota = access.token.as_ref().is_some_and(|it| it.quota.sandboxes.is_some());
        let elsewhere = if has_quota { self.elsewhere(access, false).await?.len() } else { 0 };
        if self.locate(&Access::operator(access.tenant.clone()), name).await?.is_some() {
            return Err(turnpoint_catalog::Error::Exists(name.clone()).into());
        }
        self.registry.reserve(access, name, spec, (progress, elsewhere))
    }
}

impl Slot {
    pub fn ready(&self) -> Option<Arc<Sandbox>> {
        if let Self::Ready(sandbox) = self { Some(sandbox.clone()) } else { None }
    }
}

impl Reservation<'_> {
    pub fn fill(mut self, sandbox: Arc<Sandbox>) {
        self.place = None;
        self.registry.insert(sandbox);
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        // One of that name may have come from another host.
        if let Some(place) = &self.place
            && let mut slots = self.registry.slots()
            && slots.get(place).is_some_and(|it| it.ready().is_none())
        {
            slots.remove(place);
        }
    }
}

pub fn missing(name: &Name) -> Error {
    Error::NotFound(format!("there is no sandbox called {name}; `turnpoint ls` lists them"))
}

fn reached(slots: &Slots, access: &Access) -> Slots {
    let own =
        slots.iter().filter(|((tenant, _), slot)| *tenant == access.tenant && access.reaches(slot));
    own.map(|(place, slot)| (place.clone(), slot.clone())).collect()
}

fn place_of(sandbox: &Sandbox) -> (Tenant, Name) {
    (sandbox.key.tenant.clone(), sandbox.name.clone())
}
