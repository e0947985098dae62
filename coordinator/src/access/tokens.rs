//! The tokens that have been given out. Only a digest of each secret is kept.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
};

use turnpoint_catalog::unix_ms;
use turnpoint_engine::random;
use turnpoint_model::{CallId, Digest, Quota, Reach, Tenant, Token, excerpt};

use super::Access;
use crate::{Coordinator, Error, Result, locks::lock};

const MAX_TOKENS: usize = 100_000;

#[derive(Default)]
pub struct Tokens {
    known: Mutex<HashMap<Digest, Arc<Token>>>,
    /// In a fleet, where other hosts change them: the version that was last read. It is locked during a read.
    version: tokio::sync::Mutex<Option<String>>,
}

impl Tokens {
    pub fn are_as_of(&self, version: &str) -> bool {
        self.version.try_lock().ok().is_none_or(|it| it.as_deref() == Some(version))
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
        lock(&self.known)
    }
}

impl Coordinator {
    /// It has the digest of a secret.
    pub(crate) async fn admit_token(&self, digest: Digest) -> Result<Access> {
        if self.fleet.is_some() && !self.tokens.known().contains_key(&digest) {
            self.refresh_tokens().await?;
        }
        access_of(self.tokens.known().get(&digest))
    }

    pub(crate) async fn refresh_tokens(&self) -> Result<()> {
        let mut known = self.tokens.version.lock().await;
        let version = match &self.fleet {
            Some(member) => member.catalog.setting("tokens").await?,
            None => None,
        };
        if version.is_none() || version != *known {
            let stored = self.catalog.tokens().await?;
            (*self.tokens.known(), *known) =
                (stored.into_iter().map(|it| (it.digest, it.into())).collect(), version);
        }
        Ok(())
    }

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
        let _no_read = self.tokens.version.lock().await;
        self.catalog.add_token(&token).await?;
        self.tokens.known().insert(token.digest, token.clone().into());
        Ok((token, secret))
    }

    pub(crate) async fn revoke_token(&self, id: &str) -> Result<()> {
        self.refresh_tokens().await?;
        let token = self.tokens.admit_id(id).ok().and_then(|it| it.token).ok_or_else(|| {
            Error::NotFound(format!(
                "no token has the id \"{}\"; `turnpoint token ls` lists them",
                excerpt(id.as_bytes(), 24)
            ))
        })?;
        self.forget_token(&token).await
    }

    async fn forget_token(&self, token: &Token) -> Result<()> {
        let _no_read = self.tokens.version.lock().await;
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
