use anyhow::{Result, ensure};
use serde_json::json;
use turnpoint_proto::v1::{CreateTokenRequest, StatusRequest};

use super::Context;
use crate::units;

/// Print the address of the web page; whoever has it can do all that its token can
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint page
  turnpoint page --tenant acme --expire 1h")]
pub struct Page {
    /// How long the token that is made for it lasts; a caller that has one gets an address with that
    #[arg(long, value_name = "TIME", value_parser = units::duration_ms, default_value = "12h")]
    expire: u64,
}

impl Page {
    pub async fn run(self, context: &Context) -> Result<()> {
        let served = context.connect().await?.status(StatusRequest {}).await?.into_inner().url;
        ensure!(!served.is_empty(), "this daemon serves no page; start it with `--listen 7870`");
        let secret = match &context.address.token {
            Some(token) => token.clone(),
            None => {
                let request = CreateTokenRequest {
                    lifetime_ms: Some(self.expire),
                    note: "the page".into(),
                    ..Default::default()
                };
                context.address.doorkeeper().await?.create_token(request).await?.into_inner().secret
            }
        };
        let url = format!(
            "{}/page/{secret}/",
            context.address.url.as_ref().unwrap_or(&served).trim_end_matches('/')
        );
        context.print(&json!({"url": url}), &url)
    }
}
