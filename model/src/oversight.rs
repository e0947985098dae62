//! What is known of a run that no rewind takes back. It is the sum of the journal's lasting entries.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    AgentId, Decision, Entry, Evidence, JournalPosition, Ledger, Name, Question, Remedy, Symptom,
    TurnNumber, Watch,
};

#[derive(Debug, Default)]
pub struct Oversight {
    pub evidence: BTreeMap<u64, Evidence>,
    pub revoked: BTreeSet<u64>,
    /// Evidence that rests on a version which was once not current, with that thing's name.
    pub lapsed: BTreeMap<u64, String>,
    /// The current version of each outside thing.
    pub references: BTreeMap<String, String>,
    /// Each name with a version that it has had.
    seen: BTreeSet<(String, String)>,
    pub notes: BTreeMap<Name, String>,
    pub escalations: BTreeMap<u64, Escalation>,
    pub ledger: Ledger,
    /// How often each agent has been taken over.
    seats: BTreeMap<AgentId, u64>,
    tallies: BTreeMap<Symptom, Tally>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Escalation {
    pub unix_ms: u64,
    pub why: String,
    pub head: TurnNumber,
    /// What was found against each checkpoint, newest first; or the effects that it is about.
    pub findings: Vec<String>,
    /// With none, it parks the sandbox.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub question: Option<Question>,
    /// Until it has been used.
    #[serde(skip)]
    pub decision: Option<Decision>,
    #[serde(skip)]
    pub is_announced: bool,
    #[serde(skip)]
    pub resolution: Option<String>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    spent: u64,
    /// What had been spent when its watch last tripped.
    answered: u64,
    /// Since the last escalation.
    remedies: u32,
}

impl Oversight {
    pub fn apply_at(&mut self, position: JournalPosition, entry: &Entry) {
        self.ledger.apply(position, entry);
        self.apply(entry);
    }

    /// For an entry that is not about effects.
    pub fn apply(&mut self, entry: &Entry) {
        match entry.clone() {
            Entry::EvidenceGiven { id, evidence } => {
                for (name, version) in &evidence.references {
                    if self.references.entry(name.clone()).or_insert(version.clone()) != version {
                        self.lapsed.insert(id, name.clone());
                    }
                }
                self.seen.extend(
                    evidence
                        .references
                        .clone()
                        .into_iter()
                        .filter(|it| self.references[&it.0] == it.1),
                );
                self.evidence.insert(id, evidence);
            }
            Entry::EvidenceRevoked { id } => drop(self.revoked.insert(id)),
            Entry::ReferenceMoved { name, version } => {
                let rests_on_another =
                    |it: &Evidence| it.references.get(&name).is_some_and(|it| *it != version);
                let lapsed = self.evidence.iter().filter(|it| rests_on_another(it.1));
                self.lapsed.extend(lapsed.map(|(&id, _)| (id, name.clone())));
                self.references.insert(name.clone(), version.clone());
                self.seen.insert((name, version));
            }
            Entry::NotePinned { name, text: Some(text) } => drop(self.notes.insert(name, text)),
            Entry::NotePinned { name, text: None } => drop(self.notes.remove(&name)),
            Entry::TakenOver { agent, seat } => drop(self.seats.insert(agent, seat)),
            Entry::ModelAnswered { tokens, retries, .. }
            | Entry::ModelFailed { tokens, retries, .. } => {
                self.spend(Symptom::Tokens, tokens);
                self.spend(Symptom::Retries, retries.into());
            }
            Entry::OutOfMemory { kills } => self.spend(Symptom::OutOfMemory, kills),
            Entry::WatchTripped { symptom, spent, remedy, .. } => {
                let tally = self.tallies.entry(symptom).or_default();
                let is_remedy = remedy != Remedy::Escalate;
                (tally.answered, tally.remedies) =
                    (spent, if is_remedy { tally.remedies + 1 } else { 0 });
                self.spend(Symptom::Retries, (is_remedy && symptom != Symptom::Retries).into());
            }
            Entry::Escalated { id, escalation } => drop(self.escalations.insert(id, escalation)),
            Entry::EscalationAnnounced { id } => {
                self.escalations.entry(id).and_modify(|it| it.is_announced = true);
            }
            Entry::EscalationResolved { id, answer, decision } => {
                let resolve =
                    |it: &mut Escalation| (it.resolution, it.decision) = (Some(answer), decision);
                self.escalations.entry(id).and_modify(resolve);
            }
            Entry::DecisionUsed { id } => {
                self.escalations.entry(id).and_modify(|it| it.decision = None);
            }
            _ => {}
        }
    }

    /// The current version of an outside thing, if that is known to be another.
    pub fn moved_from(&self, name: &str, version: &str) -> Option<&str> {
        self.references.get(name).map(String::as_str).filter(|&current| current != version)
    }

    /// Versions have no order. One that was never seen is taken for the newest; a restored agent
    /// that names an old one moves nothing.
    pub fn news_among(&self, references: &BTreeMap<String, String>) -> Vec<Entry> {
        let new = references.clone().into_iter().filter(|it| !self.seen.contains(it));
        new.map(|(name, version)| Entry::ReferenceMoved { name, version }).collect()
    }

    /// The one that the sandbox is parked for.
    pub fn open_escalation(&self) -> Option<(u64, &Escalation)> {
        let (&id, last) = self.escalations.iter().rfind(|it| it.1.question.is_none())?;
        last.resolution.is_none().then_some((id, last))
    }

    pub fn seat(&self, agent: &AgentId) -> u64 {
        self.seats.get(agent).copied().unwrap_or(0)
    }

    pub fn spend(&mut self, symptom: Symptom, amount: u64) {
        let tally = self.tallies.entry(symptom).or_default();
        tally.spent = tally.spent.saturating_add(amount);
    }

    pub fn spent(&self, symptom: Symptom) -> u64 {
        self.tally(symptom).spent
    }

    /// Once a watch has tripped, it allows as much again.
    pub fn is_past(&self, watch: &Watch) -> bool {
        let Tally { spent, answered, .. } = self.tally(watch.symptom);
        spent.saturating_sub(answered) >= watch.limit
    }

    pub fn remedies(&self, symptom: Symptom) -> u32 {
        self.tally(symptom).remedies
    }

    fn tally(&self, symptom: Symptom) -> Tally {
        self.tallies.get(&symptom).copied().unwrap_or_default()
    }
}
