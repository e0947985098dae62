//! Tokens.

use async_trait::async_trait;
use turnpoint_model::Token;

use super::{
    Database,
    query::Query,
    rows::{json, to_json},
};
use crate::{Admitting, Result};

#[async_trait]
impl Admitting for Database {
    async fn tokens(&self) -> Result<Vec<Token>> {
        self.read_many(Query::new("SELECT token FROM tokens"))
            .await?
            .iter()
            .map(|row| json(row, "token"))
            .collect()
    }

    async fn add_token(&self, token: &Token) -> Result<()> {
        let insert =
            Query::new("INSERT INTO tokens VALUES (?1, ?2, ?3)").bind(token.tenant.0.to_string());
        self.write(insert.bind(token.id.clone()).bind(to_json(token))).await.map(drop)
    }

    async fn remove_token(&self, id: &str) -> Result<()> {
        self.write(Query::new("DELETE FROM tokens WHERE id = ?1").bind(id.to_owned()))
            .await
            .map(drop)
    }
}
