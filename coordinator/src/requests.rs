//! Request ids. Calls with the same id take turns, and the catalog records an answer in the very
//! transaction that does the work, so a repeat finds either that answer or no trace of the first.

use tokio::sync::OwnedMutexGuard;
use turnpoint_catalog::{Answer, Scope, Ticket};
use turnpoint_model::{Digest, Tenant, excerpt};

use crate::{Coordinator, Error, Result, locks::Locks};

const MAX_ID_BYTES: usize = 256;

pub type Requests = Locks<(Tenant, Scope, String)>;

/// What identifies a call, before its scope is known.
pub struct Stamp(Option<(String, Digest)>);

/// The sole right to serve a request id.
#[derive(Default)]
pub struct Claim {
    held: Option<(Ticket, OwnedMutexGuard<()>)>,
    /// What an earlier call with this id was answered.
    pub earlier: Option<Answer>,
}

impl Stamp {
    pub fn of<M: prost::Message>(request_id: &str, request: &M) -> Result<Self> {
        if request_id.len() > MAX_ID_BYTES {
            return Err(Error::Invalid(format!(
                "a request id may have up to {MAX_ID_BYTES} bytes"
            )));
        }
        let method = std::any::type_name::<M>().rsplit("::").next().unwrap_or_default();
        let fingerprint =
            || Digest::of(&[method.as_bytes(), b"\0", &request.encode_to_vec()].concat());
        Ok(Self((!request_id.is_empty()).then(|| (request_id.to_owned(), fingerprint()))))
    }

    /// Of a call that has no id.
    pub fn none() -> Self {
        Self(None)
    }
}

impl Claim {
    pub fn ticket(&self) -> Option<&Ticket> {
        self.held.as_ref().map(|(ticket, _)| ticket)
    }
}

impl Coordinator {
    pub(crate) async fn claim(&self, tenant: &Tenant, scope: Scope, stamp: Stamp) -> Result<Claim> {
        let Some((request_id, fingerprint)) = stamp.0 else {
            return Ok(Claim { held: None, earlier: None });
        };
        let guard = self.requests.lock((tenant.clone(), scope.clone(), request_id.clone())).await;
        let earlier = match self.catalog.receipt(tenant, &scope, &request_id).await? {
            Some((first, _)) if first != fingerprint => return Err(reused(&request_id)),
            receipt => receipt.map(|(_, answer)| answer),
        };
        Ok(Claim { held: Some((Ticket { scope, request_id, fingerprint }, guard)), earlier })
    }
}

pub fn reused(request_id: &str) -> Error {
    let id = excerpt(request_id.as_bytes(), 80);
    Error::Invalid(format!("the request id \"{id}\" was used for a different request"))
}
