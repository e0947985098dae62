use anyhow::{Result, bail};
use serde_json::{Value, json};
use turnpoint_proto::v1::{
    Effect, EffectRoute, EffectsRequest, GetEffectRequest, ListEffectsRequest,
};

use super::{Agent, Context};
use crate::{output, progress::spin, units::show_time, view};

/// List, show, compensate or accept what a sandbox has done to the world
#[derive(clap::Args)]
#[command(after_help = "Examples:
  turnpoint effects box
  turnpoint effects box show 3
  turnpoint effects box compensate 1 2
  turnpoint effects box accept 3")]
pub struct Effects {
    /// The sandbox
    name: String,
    #[command(flatten)]
    agent: Agent,
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Print one, with its result
    Show { id: u64 },
    /// Undo these, newest first; with none, only wait for those that are being undone
    Compensate { id: Vec<u64> },
    /// Let these stand, so that nothing more is held as a retry of them
    Accept {
        #[arg(required = true)]
        id: Vec<u64>,
    },
}

/// What to do about the effects that a restore or a fork goes back past.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Route {
    /// A repeat gets its recorded result, and what may be a retry is held
    Replay,
    /// They stand, and nothing is held
    Accept,
    /// Undo them, newest first; not for a fork
    Compensate,
}

impl Route {
    pub fn in_api(route: Option<Self>) -> i32 {
        let route = route.map(|it| match it {
            Self::Replay => EffectRoute::Replay,
            Self::Accept => EffectRoute::Accept,
            Self::Compensate => EffectRoute::Compensate,
        });
        route.unwrap_or_default().into()
    }
}

impl Effects {
    pub async fn run(self, context: &Context) -> Result<()> {
        let (mut client, sandbox, agent) =
            (context.keep_books().await?, self.name, self.agent.id());
        match self.action {
            None => {}
            Some(Action::Show { id }) => {
                let found =
                    client.get_effect(GetEffectRequest { sandbox, effect: id }).await?.into_inner();
                let (effect, result) =
                    (found.effect.unwrap_or_default(), String::from_utf8_lossy(&found.result));
                if context.json {
                    let mut shown = as_json(&effect);
                    shown["result"] = json!(result);
                    return output::json(&shown);
                }
                output::line(&line(&effect))?;
                return result.lines().try_for_each(|line| output::line(&format!("  {line}")));
            }
            Some(Action::Compensate { id: effects }) => {
                compensate(context, EffectsRequest { sandbox: sandbox.clone(), agent, effects })
                    .await?;
            }
            Some(Action::Accept { id: effects }) => {
                client.accept(EffectsRequest { sandbox: sandbox.clone(), agent, effects }).await?;
            }
        }
        let mut all = Vec::<Effect>::new();
        loop {
            let request = ListEffectsRequest {
                sandbox: sandbox.clone(),
                after: all.last().map_or(0, |it| it.id),
            };
            match client.list_effects(request).await?.into_inner().effects {
                page if page.is_empty() => break,
                page => all.extend(page),
            }
        }
        if context.json {
            return output::json(&Vec::from_iter(all.iter().map(as_json)));
        }
        let row = |it: &Effect| {
            let what = format!("{} {:.60}", it.key, it.arguments);
            [
                it.id.to_string(),
                show_time(it.unix_ms),
                view::kind(it.kind().as_str_name()),
                state(it),
                what,
            ]
        };
        output::table(["ID", "TIME", "KIND", "STATE", "WHAT"], all.iter().map(row))
    }
}

pub async fn compensate(context: &Context, request: EffectsRequest) -> Result<()> {
    let (mut client, name) = (context.keep_books().await?, request.sandbox.clone());
    if let Some(id) =
        spin("compensating", client.compensate(request)).await?.into_inner().escalation
    {
        bail!("a compensation has failed; `turnpoint escalations show {name}/{id}` says why");
    }
    Ok(())
}

pub fn line(effect: &Effect) -> String {
    format!("effect {} ({}): {} {}", effect.id, state(effect), effect.key, effect.arguments)
}

pub fn as_json(effect: &Effect) -> Value {
    let Effect {
        id,
        group,
        key,
        arguments,
        agent,
        unix_ms,
        state,
        owed,
        accepted,
        compensable,
        ..
    } = effect;
    json!({
        "id": id, "kind": view::kind(effect.kind().as_str_name()), "group": group, "key": key, "arguments": arguments,
        "agent": agent, "unix_ms": unix_ms, "state": state, "owed": owed, "accepted": accepted, "compensable": compensable,
    })
}

fn state(effect: &Effect) -> String {
    let more =
        [(effect.owed, ", owed"), (effect.accepted, ", accepted")].into_iter().find(|it| it.0);
    effect.state.replace('_', " ") + more.map_or("", |it| it.1)
}
