use anyhow::Result;
use turnpoint_proto::v1::SleepRequest;

use super::Context;
use crate::{progress::spin, view};

/// Save a sandbox as it stands and give back its memory; the next command wakes it
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint sleep box

`create --sleep-after` has that done whenever it is idle.")]
pub struct Sleep {
    /// The sandbox
    name: String,
}

impl Sleep {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, name) = (context.connect().await?, self.name);
        let request = SleepRequest { sandbox: name.clone() };
        let sandbox = spin(&format!("saving {name}"), client.sleep(request)).await?.into_inner();
        context.print(&view::sandbox_json(&sandbox), &format!("{name} is asleep"))
    }
}
