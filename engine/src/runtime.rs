//! What a kind of sandbox must be able to do. A runtime owns the whole cut, because how files and
//! memory are caught at one instant is different for each.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use turnpoint_model::{
    Changes, Comparison, Cost, Ignored, InstanceId, Rule, SandboxId, SavedState, Spec, Tenant, Wish,
};
use turnpoint_wire::shim::Network;

use crate::{Error, Result, Shim};

#[derive(Clone)]
pub struct Plan {
    pub tenant: Tenant,
    pub sandbox: SandboxId,
    pub instance: InstanceId,
    pub spec: Spec,
}

impl Plan {
    pub(crate) fn ignored(&self) -> Result<Ignored> {
        Ignored::new(&self.spec.ignored).map_err(|error| Error::Corrupt(error.to_string()))
    }

    pub(crate) fn network(&self, resolvers: &[SocketAddr]) -> Option<Network> {
        let network = self.spec.network.clone()?;
        let turnpoint_model::Network { outbound, allow, deny, guard, intercept, .. } = network;
        let signer = network.signer.map(|it| (it.certificate, it.key));
        Some(Network {
            outbound,
            allow,
            deny,
            guard,
            intercept,
            signer,
            resolvers: resolvers.into(),
            pod: None,
        })
    }
}

/// A checkpoint's content, all of it on disk.
pub struct Cut {
    pub state: SavedState,
    pub rule: Rule,
    pub changes: Changes,
    pub frozen: Duration,
    pub cost: Cost,
    /// The size of any dump before it was packed.
    pub dump_bytes: u64,
}

/// The rest of a cut, which can be done while the sandbox runs on. If it fails or is dropped,
/// nothing of the cut is left.
pub type Unstored = Box<dyn FnOnce() -> Result<Cut> + Send>;

/// Keeps an instance still until it is dropped.
pub type Stillness = Box<dyn Send>;

pub trait Runtime: Send + Sync {
    /// Verifies a saved state and runs a copy of it. A failure leaves nothing behind.
    fn launch(&self, plan: &Plan, from: &SavedState) -> Result<Arc<dyn Instance>>;

    /// The same, but the copy needs nothing of the saved state once this returns.
    fn launch_whole(&self, plan: &Plan, from: &SavedState) -> Result<Arc<dyn Instance>>;

    /// The memory that a standby of this state would hold.
    fn standby_bytes(&self, from: &SavedState) -> Result<u64>;

    /// The first part of a launch: builds a copy that runs nothing, and is tracked by nobody.
    fn stand_by(&self, plan: &Plan, from: &SavedState) -> Result<()>;

    /// The rest of it. The plan may be for another sandbox that would have been built alike; and if
    /// there is no image, `renamed` gives it another hostname.
    fn call_up(&self, plan: &Plan, from: &SavedState, renamed: bool) -> Result<Arc<dyn Instance>>;

    /// Compares a copy of a saved state with its fingerprints. The copy never runs, and is removed.
    fn verify(&self, plan: &Plan, from: &SavedState) -> Result<Comparison>;

    /// Takes over an instance that an earlier daemon left running.
    fn adopt(&self, plan: &Plan) -> Result<Arc<dyn Instance>>;

    /// Removes all that there is of an instance. Succeeds if it is gone already.
    fn discard(&self, instance: InstanceId) -> Result<()>;
}

/// Discards the instance after a failure.
pub fn or_discard<T>(runtime: &dyn Runtime, plan: &Plan, launched: Result<T>) -> Result<T> {
    launched.inspect_err(|_| {
        if let Err(error) = runtime.discard(plan.instance) {
            tracing::warn!(instance = %plan.instance, %error, "a failed launch was not cleaned up");
        }
    })
}

/// In each kind of cut, `parent` is the state that the instance was launched from, or that of one
/// of its own cuts. No command may be admitted during one.
pub trait Instance: Send + Sync {
    /// On the host. For a microVM it is that of Firecracker.
    fn init_pid(&self) -> u32;

    /// The way to its commands.
    fn shim(&self) -> &Shim;

    /// How it compared with the cut that it was launched from, if that was audited.
    fn comparison(&self) -> Option<&Comparison>;

    /// A `none` cut, if that can be proved with no freeze.
    fn cut_if_unchanged(&self, parent: &SavedState) -> Result<Option<Unstored>>;

    /// For a caller that chose to save nothing. It looks at nothing, so all changes stay pending.
    fn cut_nothing(&self, parent: &SavedState) -> Result<Unstored>;

    /// Freezes, settles the verdict, saves what it calls for, and thaws.
    fn cut(&self, parent: &SavedState, wish: Wish) -> Result<Unstored>;

    /// For an instance that is about to end, and go on from this cut. So it leaves nothing out,
    /// ignored paths included, and fails if it cannot save the processes.
    fn last_cut(&self, parent: &SavedState) -> Result<(Unstored, Stillness)>;

    /// The processor time that it has used.
    fn cpu_time(&self) -> Result<Duration>;

    /// How many processes the kernel has killed for lack of memory. It may not start at 0.
    fn oom_kills(&self) -> Result<u64>;

    /// Whether it has a connection to the outside.
    fn is_connected(&self) -> Result<bool>;

    /// What a cut would find, by a look with no freeze. It keeps nothing, and resets nothing.
    fn preview(&self, parent: &SavedState) -> Result<(Rule, Changes)>;

    /// Freezes it for a moment, and compares it with the fingerprints of a cut.
    fn compare_with(&self, cut: &SavedState) -> Result<Comparison>;
}
