//! Who is calling, and what they may do. The operator, who can open the socket, may do anything for any
//! tenant. Everyone else holds a token.

mod tenants;
mod tokens;

use std::sync::Arc;

pub use tenants::Offers;
pub use tokens::Tokens;
use turnpoint_model::{Reach, SandboxId, Spec, Tenant, Token};

use crate::{Error, Result, registry::Slot};

/// A call that is on neither list is the operator's alone. These are all that an agent's runtime needs, and
/// none of them lets it answer for itself.
const FOR_A_SANDBOX: &str = "Status GetSandbox ListSandboxes Kill Restore Acknowledge ReadAgentState Fork Remove Sleep \
    Pin EndTurn BeginTurn GetTurn ListTurns Diff Preview ReadJournal Exec Attach WriteInput Signal Resize ListJobs \
    ListNetworkFailures Upload Download GetProxy ReadMessages LogMessages PinNote ListEvidence Heartbeat TakeOver \
    ListEscalations Declare Finish GetEffect ListEffects Compensate";
const FOR_A_TENANT: &str = "Create Collect Verify Check SetReferences GiveEvidence RevokeEvidence Resolve Accept Approve ListApprovals Export";

#[derive(Clone)]
pub struct Access {
    pub tenant: Tenant,
    /// `None` for the operator.
    pub token: Option<Arc<Token>>,
}

impl Access {
    pub fn operator(tenant: Tenant) -> Self {
        Self { tenant, token: None }
    }

    pub fn may_call(&self, method: &str) -> Result<()> {
        let is_in = |list: &str| list.split(' ').any(|it| it == method);
        self.only_if(
            match self.reach() {
                None => true,
                Some(Reach::Tenant) => is_in(FOR_A_SANDBOX) || is_in(FOR_A_TENANT),
                Some(Reach::Sandbox { .. }) => is_in(FOR_A_SANDBOX),
                Some(Reach::Metrics) => false,
            },
            &format!("call {}", turnpoint_model::excerpt(method.as_bytes(), 80)),
        )
    }

    /// For a sandbox of its own tenant.
    pub fn reaches(&self, slot: &Slot) -> bool {
        match slot {
            Slot::Ready(it) => self.reaches_one(it.key.id, &it.spec),
            Slot::Creating { spec, .. } => {
                matches!(self.reach(), None | Some(Reach::Tenant)) || self.has_made(spec)
            }
        }
    }

    pub fn reaches_one(&self, sandbox: SandboxId, spec: &Spec) -> bool {
        match self.reach() {
            None | Some(Reach::Tenant) => true,
            Some(Reach::Metrics) => false,
            Some(Reach::Sandbox { id, .. }) => sandbox == *id || self.has_made(spec),
        }
    }

    pub fn has_made(&self, spec: &Spec) -> bool {
        spec.made_by.is_some() && spec.made_by == self.token_id()
    }

    pub fn token_id(&self) -> Option<String> {
        self.token.as_ref().map(|it| it.id.clone())
    }

    pub fn reach(&self) -> Option<&Reach> {
        self.token.as_ref().map(|it| &it.reach)
    }

    pub fn is_an_agents(&self) -> bool {
        matches!(self.reach(), Some(Reach::Sandbox { .. }))
    }

    pub fn only_if(&self, holds: bool, deed: &str) -> Result<()> {
        holds.then_some(()).ok_or_else(|| Error::Denied(format!("this token may not {deed}")))
    }

    /// `present` is how many it can reach already.
    pub fn has_room_for(&self, spec: &Spec, present: usize) -> Result<()> {
        let Some(quota) = self.token.as_ref().map(|it| it.quota) else { return Ok(()) };
        if let Some(most) = quota.sandboxes.filter(|&most| present >= most as usize) {
            return Err(Error::Denied(format!(
                "this token's quota of sandboxes is {most}; remove one"
            )));
        }
        quota
            .passed_by(&spec.limits)
            .map_or(Ok(()), |what| self.only_if(false, &format!("give a sandbox that much {what}")))
    }
}
