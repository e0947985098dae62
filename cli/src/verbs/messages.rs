use anyhow::Result;
use serde_json::json;
use turnpoint_proto::v1::{LoggedMessage, PinNoteRequest, ReadMessagesRequest};

use super::Context;
use crate::output;

/// Read or search the pinned notes, and all that has been said to and by the model
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint messages box
  turnpoint messages box --search 'port number' --json")]
pub struct Messages {
    /// The sandbox
    name: String,
    /// Only those that hold this text, in either case
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// Start after this message, and leave the notes out
    #[arg(long, value_name = "NUMBER", default_value_t = 0)]
    after: u64,
}

/// Pin a note, which outlasts any context window and any rewind
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint note box goal 'Keep the public API as it is'
  turnpoint note box goal --remove")]
pub struct Note {
    /// The sandbox
    name: String,
    /// The note's name; it replaces any that has the same
    note: String,
    /// Up to 64 KiB
    #[arg(required_unless_present = "remove", conflicts_with = "remove")]
    text: Option<String>,
    /// Take it off
    #[arg(long)]
    remove: bool,
}

impl Messages {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, mut notes, mut messages) =
            (context.oversee().await?, serde_json::Map::new(), Vec::new());
        let mut request = ReadMessagesRequest {
            sandbox: self.name,
            after: self.after,
            search: self.search.unwrap_or_default(),
        };
        let show = |title: String, text: &str| {
            output::line(&title)
                .and_then(|()| text.lines().try_for_each(|it| output::line(&format!("    {it}"))))
        };
        loop {
            let page = client.read_messages(request.clone()).await?.into_inner();
            for (name, text) in page.notes {
                match context.json {
                    true => drop(notes.insert(name, text.into())),
                    false => show(format!("note {name}"), &text)?,
                }
            }
            let Some(last) = page.messages.last() else { break };
            request.after = last.number;
            for LoggedMessage { role, text, number, agent, turn } in page.messages {
                match context.json {
                    true => messages.push(json!({"number": number, "agent": agent, "turn": turn, "role": role, "text": text})),
                    false => show(format!("{number}: {role}, at turn {turn}"), &text)?,
                }
            }
        }
        if context.json {
            output::json(&json!({"notes": notes, "messages": messages}))
        } else {
            Ok(())
        }
    }
}

impl Note {
    pub async fn run(self, context: &Context) -> Result<()> {
        let request =
            PinNoteRequest { sandbox: self.name, name: self.note.clone(), text: self.text };
        context.oversee().await?.pin_note(request).await?;
        let verb = if self.remove { "took off" } else { "pinned" };
        context.print(&json!({"note": self.note}), &format!("{verb} the note {}", self.note))
    }
}
