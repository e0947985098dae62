//! What a replay found.

use turnpoint_proto::v1::{self, Verdict};

use crate::{
    tools::Outcome,
    trace::{Call, Place, Turn},
};

#[derive(Default)]
pub struct Report<'t> {
    /// One for each turn of the recording.
    pub played: Vec<Played<'t>>,
    /// The calls whose outcome the recording gives. One that was redone counts once, as redone.
    pub compared: Vec<Compared<'t>>,
    /// The sandbox's own list of turns, from turn 0.
    pub log: Vec<v1::Turn>,
}

pub struct Played<'t> {
    /// Its number in the recording. The sandbox's can be higher, since what a crash leaves behind
    /// takes a number too.
    pub turn: usize,
    pub recorded: &'t Turn,
    pub saved: v1::Turn,
}

pub struct Compared<'t> {
    pub turn: usize,
    pub place: Place,
    pub call: &'t Call,
    pub outcome: Outcome,
}

impl Compared<'_> {
    pub fn agrees(&self) -> bool {
        self.call.expected() == Some(self.outcome.is_ok())
    }
}

/// How many turns got each verdict.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Shares {
    pub turns: usize,
    pub none: usize,
    pub filesystem: usize,
    pub process: usize,
    pub full: usize,
}

impl Report<'_> {
    pub fn shares(&self, counts: impl Fn(&Turn) -> bool) -> Shares {
        let mut shares = Shares::default();
        for played in self.played.iter().filter(|played| counts(played.recorded)) {
            shares.turns += 1;
            match played.saved.verdict() {
                Verdict::None => shares.none += 1,
                Verdict::Filesystem => shares.filesystem += 1,
                Verdict::Process => shares.process += 1,
                Verdict::Full => shares.full += 1,
                Verdict::Unspecified => {}
            }
        }
        shares
    }

    pub fn checkpoint_ms(&self) -> f64 {
        self.played.iter().map(|played| played.saved.checkpoint_ms).sum()
    }

    pub fn exposed_ms(&self) -> f64 {
        self.played.iter().map(|played| played.saved.exposed_ms).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::Trace;

    #[test]
    fn shares_can_leave_out_turns_that_never_reach_the_sandbox() {
        let scripted = br#"{"schema_version": "ATIF-v1.7", "steps": [
            {"source": "agent", "tool_calls": [{"function_name": "TodoWrite"}]},
            {"source": "agent", "tool_calls": [{"function_name": "Bash", "arguments": {"command": "ls"}}]},
            {"source": "agent", "tool_calls": [{"function_name": "Bash", "arguments": {"command": ">f"}}]},
            {"source": "agent"}
        ]}"#;
        let trace = Trace::parse(scripted).unwrap();
        let verdicts = [Verdict::None, Verdict::None, Verdict::Filesystem, Verdict::Process];
        let played =
            (1..).zip(&trace.turns).zip(verdicts).map(|((turn, recorded), verdict)| Played {
                turn,
                recorded,
                saved: v1::Turn { verdict: verdict.into(), ..Default::default() },
            });
        let report = Report { played: played.collect(), ..Report::default() };

        let shares = |turns, none, process| Shares { turns, none, filesystem: 1, process, full: 0 };
        assert_eq!(report.shares(|_| true), shares(4, 2, 1));
        assert_eq!(report.shares(|turn| !turn.is_todo_only()), shares(3, 1, 1));
        assert_eq!(report.shares(Turn::reaches_sandbox), shares(2, 1, 0));
    }
}
