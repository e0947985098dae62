//! The tokens that have been given out. Only a digest of each secret is kept.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use turnpoint_catalog::unix_ms;
use turnpoint_engine::random;
use turnpoint_model::{CallId, Digest, Quota, Reach, Tenant, Token, excerpt};

use super::Access;
use crate::{Coordinator, Error, Result};

const MAX_TOKENS: usize = 100_000;

pub struct Tokens(Mutex<HashMap<Digest, Arc<Token>>>);

impl Tokens {
    pub fn new(stored: Vec<Token>) -> Self {
        Self(Mutex::new(stored.into_iter().map(|it| (it.digest, it.into())).collect()))
    }

    pub fn admit(&self, secret: &[u8]) -> Result<Access> {
        access_of(self.known().get(&Digest::of(secret)))
    }

    /// For a credential that was derived from it.
    pub fn admit_id(&self, id: &str) -> Result<Access> {
        access_of(self.known().values().find(|it| it.id == id))
    }

    pub fn list(&self) -> Vec<Arc<Token>> {
        let mut all = Vec::from_iter(self.known().values().filter(|it| !has_expired(it)).cloned());
        all.sort_by(|a, b| (&a.tenant, &a.id).cmp(&(&b.tenant, &b.id)));
        all
    }

    fn known(&self) -> MutexGuard<'_, HashMap<Digest, Arc<Token>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Coordinator {
    /// Returns it with its secret.
    pub(crate) async fn create_token(
        &self,
        (tenant, reach, quota): (Tenant, Reach, Quota),
        lifetime_ms: Option<u64>,
        note: String,
    ) -> Result<(Token, String)> {
        let expired =
            Vec::from_iter(self.tokens.known().values().filter(|it| has_expired(it)).cloned());
        for token in expired {
            self.forget_token(&token).await?;
        }
        if self.tokens.known().len() >= MAX_TOKENS {
            return Err(Error::Refused(format!("there may be up to {MAX_TOKENS} tokens")));
        }
        let (id, secret) =
            (CallId::from(random()).to_string(), format!("tp_{}", Digest::from(random())));
        let expires_unix_ms = lifetime_ms.map(|ms| unix_ms().saturating_add(ms));
        let token = Token {
            id,
            digest: Digest::of(secret.as_bytes()),
            tenant,
            reach,
            quota,
            expires_unix_ms,
            note,
        };
        self.catalog.add_token(&token).await?;
        self.tokens.known().insert(token.digest, token.clone().into());
        Ok((token, secret))
    }

    pub(crate) async fn revoke_token(&self, id: &str) -> Result<()> {
        let token = self.tokens.admit_id(id).ok().and_then(|it| it.token).ok_or_else(|| {
            Error::NotFound(format!(
                "no token has the id \"{}\"; `turnpoint token ls` lists them",
                excerpt(id.as_bytes(), 24)
            ))
        })?;
        self.forget_token(&token).await
    }

    async fn forget_token(&self, token: &Token) -> Result<()> {
        self.catalog.remove_token(&token.id).await?;
        self.tokens.known().remove(&token.digest);
        Ok(())
    }
}

fn access_of(token: Option<&Arc<Token>>) -> Result<Access> {
    let token = token.filter(|it| !has_expired(it)).ok_or(Error::Unauthenticated)?;
    Ok(Access { tenant: token.tenant.clone(), token: Some(token.clone()) })
}

fn has_expired(token: &Token) -> bool {
    token.expires_unix_ms.is_some_and(|at| at <= unix_ms())
}
