use std::collections::BTreeMap;

use anyhow::Result;
use turnpoint_proto::v1::SetReferencesRequest;

use super::Context;
use crate::{output, units};

/// Say which version some outside things are at, so that what rests on an older one counts as stale
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint references box mailbox=41 memory=9f2c")]
pub struct References {
    /// The sandbox
    name: String,
    #[arg(required = true, value_name = "NAME=VERSION", value_parser = units::pair)]
    references: Vec<(String, String)>,
}

impl References {
    pub async fn run(self, context: &Context) -> Result<()> {
        let references = BTreeMap::from_iter(self.references);
        let request = SetReferencesRequest { sandbox: self.name, references: references.clone() };
        context.oversee().await?.set_references(request).await?;
        context.print(&references, &format!("set {}", output::count(references.len(), "reference")))
    }
}
