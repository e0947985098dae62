//! How a trace is to be played.

use std::{str::FromStr, time::Duration};

use super::ReplayError;
use crate::trace::{Trace, Wait};

pub struct Options {
    /// The name of the sandbox to make.
    pub name: String,
    /// An absolute path on the daemon's host.
    pub rootfs: String,
    pub runtime: turnpoint_proto::v1::Runtime,
    pub speed: Speed,
    pub crash_at: Option<CrashAt>,
    /// Leave the sandbox in place, however the replay ends.
    pub keep: bool,
}

/// What the recorded waits are divided by.
#[derive(Clone, Copy, Debug)]
pub struct Speed(f64);

#[derive(Debug, thiserror::Error)]
#[error("use a number above zero, or `inf` for no waits")]
pub struct BadSpeed;

impl FromStr for Speed {
    type Err = BadSpeed;

    fn from_str(text: &str) -> Result<Self, BadSpeed> {
        Self::new(text.parse().or(Err(BadSpeed))?)
    }
}

impl Speed {
    pub fn new(speed: f64) -> Result<Self, BadSpeed> {
        if speed > 0.0 { Ok(Self(speed)) } else { Err(BadSpeed) }
    }

    /// How long to wait for the model, given how long the previous turn's calls took just now.
    pub fn scale(self, wait: Wait, calls_took: Duration) -> Duration {
        let time =
            if wait.includes_calls { wait.time.saturating_sub(calls_took) } else { wait.time };
        Duration::try_from_secs_f64(time.as_secs_f64() / self.0).unwrap_or(Duration::MAX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrashAt {
    /// In this turn of the recording, counted from 1, once its calls have run.
    Turn(usize),
    /// Once the last turn is durable.
    End,
}

#[derive(Debug, thiserror::Error)]
#[error("use a turn's number, or `end`")]
pub struct BadCrashAt;

impl FromStr for CrashAt {
    type Err = BadCrashAt;

    fn from_str(text: &str) -> Result<Self, BadCrashAt> {
        if text == "end" { Ok(Self::End) } else { text.parse().map(Self::Turn).or(Err(BadCrashAt)) }
    }
}

impl CrashAt {
    /// Checks that `trace` has such a turn. The one after the last is the end.
    pub fn within(self, trace: &Trace) -> Result<Self, ReplayError> {
        let turns = trace.turns.len();
        match self {
            Self::Turn(turn) if turn == turns + 1 => Ok(Self::End),
            Self::Turn(turn) if turn == 0 || turn > turns => {
                Err(ReplayError::NoSuchTurn { turn, turns })
            }
            _ => Ok(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_loses_the_time_of_the_calls_before_it_is_scaled() {
        let time = Duration::from_secs(10);
        for (speed, includes_calls, calls_s, expected_s) in [
            ("1", false, 4, 10),
            ("2", false, 4, 5),
            ("2", true, 4, 3),
            ("1", true, 60, 0),
            ("inf", false, 0, 0),
        ] {
            let speed: Speed = speed.parse().unwrap();
            let wait = speed.scale(Wait { time, includes_calls }, Duration::from_secs(calls_s));
            assert_eq!(wait, Duration::from_secs(expected_s), "{speed:?}");
        }
        for text in ["0", "-1", "nan", "fast"] {
            assert!(text.parse::<Speed>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_crash_must_fall_within_the_trace_or_just_after_it() {
        let two = br#"{"schema_version": "ATIF-v1.7", "steps": [{"source": "agent"}, {"source": "agent"}]}"#;
        let trace = Trace::parse(two).unwrap();
        let within = |text: &str| text.parse::<CrashAt>().unwrap().within(&trace).ok();
        let (first, last, end) =
            (Some(CrashAt::Turn(1)), Some(CrashAt::Turn(2)), Some(CrashAt::End));
        assert_eq!(
            ["0", "1", "2", "3", "4", "end"].map(within),
            [None, first, last, end, None, end]
        );
    }
}
