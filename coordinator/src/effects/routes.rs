//! Which effects a checkpoint knows nothing of.

use std::collections::BTreeMap;

use turnpoint_catalog::Told;
use turnpoint_model::{
    EffectId, EffectKind, EffectRoute, Entry, JournalPosition, Ledger, Manifest, RouteError,
    descends,
};

use crate::{Coordinator, Error, Result, sandbox::Sandbox};

const MAX_NAMED: usize = 3;

impl Coordinator {
    /// The entries for a restore, or else a fork, of that checkpoint.
    pub(crate) async fn route(
        &self,
        sandbox: &Sandbox,
        to: &Manifest,
        route: Option<EffectRoute>,
        is_fork: bool,
    ) -> Result<Vec<Entry>> {
        if sandbox.minutes.known.borrow().ledger.effects.is_empty() {
            return Ok(Vec::new());
        }
        let rewinds = self.catalog.rewinds(&sandbox.key, Told::since(JournalPosition(0))).await?;
        let jumps = Vec::from_iter(rewinds.iter().map(|it| it.jump));
        let is_kept = |position| descends(&jumps, to.journal_position, position);
        // An agent's state may be older than the cut, and then knows of nothing after its own turn.
        let mut horizons =
            BTreeMap::from_iter(to.agents.keys().map(|it| (it.clone(), JournalPosition(0))));
        let ends = if horizons.is_empty() {
            Vec::new()
        } else {
            self.catalog.turn_ends(&sandbox.key).await?
        };
        for record in ends.into_iter().filter(|it| is_kept(it.position)) {
            if let Entry::TurnEnded { turn, agent } = record.entry
                && turn <= to.turn
            {
                horizons.entry(agent).and_modify(|it| *it = record.position);
            }
        }
        let ledger = &sandbox.minutes.known.borrow().ledger;
        let unknown = ledger.unknown_to(|effect| {
            let horizon = horizons
                .get(&effect.intent.agent)
                .filter(|_| effect.intent.kind != EffectKind::Guarded);
            effect
                .deliveries
                .iter()
                .any(|at| is_kept(*at) && horizon.is_none_or(|horizon| at <= horizon))
        });
        let entries =
            if is_fork { ledger.bequeath(unknown, route) } else { ledger.go_past(unknown, route) };
        entries.map_err(|error| misrouted(ledger, error))
    }
}

pub fn misrouted(ledger: &Ledger, error: RouteError) -> Error {
    let named = |id: &EffectId| format!("{:.120}", ledger.effects[id].describe(*id));
    Error::Refused(match error {
        RouteError::Unstated(effects) => {
            let more =
                (effects.len() > MAX_NAMED).then(|| format!("{} more", effects.len() - MAX_NAMED));
            let list =
                Vec::from_iter(effects.iter().take(MAX_NAMED).map(named).chain(more)).join("; ");
            format!(
                "that goes back past {list}; state a route with `--effects`: replay, accept or compensate"
            )
        }
        RouteError::NoCompensation(id) => format!("there is no compensation for {}", named(&id)),
        RouteError::Unsettled(id) => format!("the outcome of {} must be settled first", named(&id)),
    })
}
