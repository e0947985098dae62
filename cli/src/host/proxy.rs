//! The daemon's options for its LLM proxy.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Result, anyhow, ensure};
use turnpoint_coordinator::{ProxyOptions, Tls};
use turnpoint_llm::{Provider, Upstream, Url};

#[derive(clap::Args)]
#[command(next_help_heading = "The LLM proxy")]
pub struct ProxyChoice {
    /// Serve agents on the host here; those that `run` starts need no address
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = super::access::address)]
    proxy: Option<SocketAddr>,
    /// The base URL of OpenAI's API, or of a server like it
    #[arg(long, value_name = "URL", default_value = "https://api.openai.com/v1", value_parser = base_url)]
    openai_url: Url,
    /// The same for Anthropic's
    #[arg(long, value_name = "URL", default_value = "https://api.anthropic.com", value_parser = base_url)]
    anthropic_url: Url,
    /// Send the key in this file to OpenAI, in place of an agent's own
    #[arg(long, value_name = "FILE")]
    openai_key_file: Option<PathBuf>,
    /// The same for Anthropic
    #[arg(long, value_name = "FILE")]
    anthropic_key_file: Option<PathBuf>,
    /// Calls to this model end no turn; `*` stands for any text; may be repeated
    #[arg(long, value_name = "PATTERN")]
    helper_model: Vec<String>,
}

impl ProxyChoice {
    pub fn options(self, tls: Option<Tls>) -> Result<ProxyOptions> {
        let openai = Provider { url: self.openai_url, key_file: self.openai_key_file };
        let anthropic = Provider { url: self.anthropic_url, key_file: self.anthropic_key_file };
        let upstream = Upstream::new(openai, anthropic).map_err(|why| anyhow!(why))?;
        Ok(ProxyOptions { address: self.proxy, tls, upstream, helpers: self.helper_model })
    }
}

pub fn web_address(text: &str) -> Result<Url> {
    let url = text.parse().ok().filter(|url: &Url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| anyhow!("use a URL that starts with http:// or https://"))
}

fn base_url(text: &str) -> Result<Url> {
    let url = web_address(text)?;
    ensure!(url.query().or(url.fragment()).is_none(), "a base URL has no `?` or `#`");
    Ok(url)
}
