//! Finds the runtime of a sandbox, and deals with instances whose kind is not known.

use turnpoint_model::{Changes, InstanceId, RuntimeKind, SavedState};

use crate::{Cut, Plan, Result, Runtime, container::Containers, microvm::MicroVms, remains};

pub struct Runtimes {
    pub(crate) containers: Containers,
    pub(crate) microvms: MicroVms,
}

impl Runtimes {
    pub fn of(&self, plan: &Plan) -> &dyn Runtime {
        match plan.spec.runtime {
            RuntimeKind::Container => &self.containers,
            RuntimeKind::Microvm => &self.microvms,
        }
    }

    /// Ends an instance's processes at once, as a crash would. Its files stay.
    pub fn kill(&self, instance: InstanceId) -> Result<()> {
        Ok(self.containers.cgroup.child(instance).remove()?)
    }

    /// Saves the files of an instance that was launched or last cut at `parent`, if they differ.
    pub fn salvage(&self, instance: InstanceId, parent: &SavedState) -> Result<Option<Cut>> {
        let cut = remains::salvage(&self.containers.store, instance, parent)?;
        // Only a guest may read a microVM's disk.
        let unlisted = |cut| Cut { changes: Changes::default(), ..cut };
        Ok(if self.microvms.has(instance) { cut.map(unlisted) } else { cut })
    }

    /// Removes all that there is of an instance. Succeeds if it is gone already.
    pub fn discard(&self, instance: InstanceId) -> Result<()> {
        match self.microvms.has(instance) {
            true => self.microvms.discard(instance),
            false => self.containers.discard(instance),
        }
    }

    /// Every instance of which anything is left.
    pub fn instances(&self) -> Result<Vec<InstanceId>> {
        remains::list(&self.containers.store, &self.containers.cgroup)
    }
}
