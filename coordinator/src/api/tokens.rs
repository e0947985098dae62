//! The `Tokens` service.

use tonic::{Request, Response};
use turnpoint_model::{Quota, Reach, Token};
use turnpoint_proto::v1::{self, tokens_server::Tokens};

use super::{
    check,
    service::{Answer, Service},
};
use crate::Error;

#[tonic::async_trait]
impl Tokens for Service {
    async fn create_token(
        &self,
        request: Request<v1::CreateTokenRequest>,
    ) -> Answer<v1::CreateTokenResponse> {
        let v1::CreateTokenRequest { sandbox, metrics, quota, lifetime_ms, note } =
            request.into_inner();
        let v1::Quota { mut sandboxes, each } = quota.unwrap_or_default();
        let reach = match (&*sandbox, metrics) {
            ("", false) => Reach::Tenant,
            ("", true) => Reach::Metrics,
            (name, false) => {
                sandboxes = sandboxes.or(Some(1));
                self.find(name).map(|it| Reach::Sandbox { id: it.key.id, name: it.name.clone() })?
            }
            _ => {
                return Err(Error::Invalid(
                    "a token is for a sandbox or for the metrics, not both".into(),
                )
                .into());
            }
        };
        let v1::Limits { cpus, memory_bytes, pids, disk_bytes } =
            check::limits(each).map(|_| each.unwrap_or_default())?;
        let grant = (
            self.1.tenant.clone(),
            reach,
            Quota { sandboxes, cpus, memory_bytes, disk_bytes, pids },
        );
        let (token, secret) = self.0.create_token(grant, lifetime_ms, check::note(note)?).await?;
        Ok(Response::new(v1::CreateTokenResponse { token: Some(shown(&token)), secret }))
    }

    async fn list_tokens(
        &self,
        _: Request<v1::ListTokensRequest>,
    ) -> Answer<v1::ListTokensResponse> {
        self.0.refresh_tokens().await?;
        Ok(Response::new(v1::ListTokensResponse {
            tokens: self.0.tokens.list().iter().map(|it| shown(it)).collect(),
        }))
    }

    async fn revoke_token(&self, request: Request<v1::RevokeTokenRequest>) -> Answer<v1::Done> {
        Ok(self.0.revoke_token(&request.get_ref().id).await.map(|()| Response::new(v1::Done {}))?)
    }
}

fn shown(token: &Token) -> v1::Token {
    let Quota { sandboxes, cpus, memory_bytes, disk_bytes, pids } = token.quota;
    v1::Token {
        id: token.id.clone(),
        tenant: token.tenant.0.to_string(),
        sandbox: if let Reach::Sandbox { name, .. } = &token.reach {
            name.to_string()
        } else {
            String::new()
        },
        metrics: token.reach == Reach::Metrics,
        quota: Some(v1::Quota {
            sandboxes,
            each: Some(v1::Limits { cpus, memory_bytes, pids, disk_bytes }),
        }),
        expires_unix_ms: token.expires_unix_ms,
        note: token.note.clone(),
    }
}
