//! Which effects a checkpoint knows nothing of.

use std::collections::BTreeMap;

use turnpoint_catalog::Told;
use turnpoint_model::{
    AgentId, Effect, EffectId, EffectKind, Entry, JournalPosition, Jump, Ledger, RouteError,
    TurnNumber, descends,
};

use crate::{Coordinator, Error, Result, lifecycle::Chosen, sandbox::Sandbox};

const MAX_NAMED: usize = 3;

/// How much of the journal the state at some cut has seen.
struct Sight {
    jumps: Vec<Jump>,
    cut: JournalPosition,
    /// An agent's own state knows of nothing after the end of its last turn.
    horizons: BTreeMap<AgentId, JournalPosition>,
}

impl Sight {
    fn knows(&self, effect: &Effect) -> bool {
        let horizon = match effect.intent.kind {
            EffectKind::Guarded => self.cut,
            _ => self.horizons.get(&effect.intent.agent).copied().unwrap_or_default(),
        };
        effect.deliveries.iter().any(|&at| at <= horizon && descends(&self.jumps, self.cut, at))
    }
}

impl Coordinator {
    /// The entries for a restore, or else a fork, of that checkpoint.
    pub(crate) async fn route(
        &self,
        sandbox: &Sandbox,
        to: &Chosen,
        is_fork: bool,
    ) -> Result<Vec<Entry>> {
        let Some(sight) =
            self.sight(sandbox, to.manifest.journal_position, to.manifest.turn).await?
        else {
            return Ok(Vec::new());
        };
        let ledger = &sandbox.minutes.known.borrow().ledger;
        // A response may have been in a process's memory alone.
        let is_lost = |it: &Effect| to.files_only && it.intent.kind == EffectKind::Guarded;
        let unknown = ledger.unknown_to(|it| sight.knows(it) && !is_lost(it));
        let entries = if is_fork {
            ledger.bequeath(unknown, to.route)
        } else {
            ledger.go_past(unknown, to.route)
        };
        entries.map_err(|error| misrouted(ledger, error))
    }

    /// For a takeover: finds the effects that an agent has declared since its last turn.
    pub(crate) async fn forgetting(
        &self,
        sandbox: &Sandbox,
        agent: AgentId,
    ) -> Result<impl Fn(&Ledger) -> Option<Entry> + use<>> {
        let sight = self.sight(sandbox, JournalPosition(u64::MAX), TurnNumber(u64::MAX)).await?;
        Ok(move |ledger: &Ledger| {
            let is_its_own =
                |it: &Effect| it.intent.kind != EffectKind::Guarded && it.intent.agent == agent;
            let mut effects =
                ledger.unknown_to(|it| sight.as_ref().is_some_and(|sight| sight.knows(it)));
            effects.retain(|id| is_its_own(&ledger.effects[id]));
            (!effects.is_empty()).then_some(Entry::EffectsForgotten { effects })
        })
    }

    /// `None` if the sandbox has no effects.
    async fn sight(
        &self,
        sandbox: &Sandbox,
        cut: JournalPosition,
        last: TurnNumber,
    ) -> Result<Option<Sight>> {
        if sandbox.minutes.known.borrow().ledger.effects.is_empty() {
            return Ok(None);
        }
        let rewinds = self.catalog.rewinds(&sandbox.key, Told::since(JournalPosition(0))).await?;
        let jumps = Vec::from_iter(rewinds.iter().map(|it| it.jump));
        let ends = self.catalog.turn_ends(&sandbox.key).await?.into_iter();
        let horizons = ends.filter_map(|record| match record.entry {
            Entry::TurnEnded { turn, agent }
                if turn <= last && descends(&jumps, cut, record.position) =>
            {
                Some((agent, record.position))
            }
            _ => None,
        });
        Ok(Some(Sight { horizons: horizons.collect(), jumps, cut }))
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
