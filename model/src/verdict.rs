//! The rule that picks the smallest checkpoint that is still exact.

use serde::{Deserialize, Serialize};

/// What a turn needs saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    None,
    Filesystem,
    Process,
    Full,
}

impl Verdict {
    pub fn saving(files: bool, processes: bool) -> Self {
        match (files, processes) {
            (false, false) => Self::None,
            (true, false) => Self::Filesystem,
            (false, true) => Self::Process,
            (true, true) => Self::Full,
        }
    }

    /// Whether it saves all that `other` does.
    pub fn covers(self, other: Self) -> bool {
        self == Self::Full || self == other || other == Self::None
    }

    pub fn saves_files(self) -> bool {
        matches!(self, Self::Filesystem | Self::Full)
    }

    pub fn saves_processes(self) -> bool {
        matches!(self, Self::Process | Self::Full)
    }
}

/// What a caller asks of one cut.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wish {
    /// In place of the verdict.
    pub save: Option<Verdict>,
    pub scrutiny: Scrutiny,
}

/// What the oracle does at a cut, whether or not an audit is due. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scrutiny {
    #[default]
    None,
    /// It notes the sleepers on both sides of any freeze, so that a later fingerprint need excuse
    /// only what freezes did to them.
    Glance,
    Fingerprint,
    /// The cut fails if the oracle gives up.
    FingerprintOrFail,
}

/// What the probes say of a turn's files, once their events are netted out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probed {
    Silent,
    /// Only things that may have come to nothing, such as files that are gone again, or a `chmod`.
    Scratch,
    NetChange,
    /// Events were lost or named no file, or nothing was watching.
    Unknown,
}

/// What the two witnesses to files say together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Testimony {
    Unchanged,
    Changed,
    /// Only the filesystem's own diff can tell.
    Unsure,
}

/// `counter_moved` is the second witness: whether the filesystem recorded any write at all.
pub fn weigh(probed: Probed, counter_moved: bool) -> Testimony {
    match (probed, counter_moved) {
        (Probed::NetChange, _) => Testimony::Changed,
        (Probed::Silent, false) => Testimony::Unchanged,
        _ => Testimony::Unsure,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Files {
    Same,
    /// They were written to, but the filesystem's diff is empty.
    SameAgain,
    /// They differ only in ignored paths, which no survivor holds.
    Ignored,
    /// `held` names a changed file that the saved processes depend on, if there is one.
    Changed {
        held: Option<String>,
    },
}

/// Why the processes count as changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stir {
    Started,
    Ended,
    Ran,
    Reached,
    /// System V objects, or what init passes on to its children.
    Namespace,
    /// A running command's input, output or exit moved on.
    Streams,
    /// There is state that a passing command could have changed unseen.
    Opaque,
    /// The inspector did not see all that happened since the last checkpoint.
    Unwatched,
}

impl Stir {
    fn describe(self) -> &'static str {
        match self {
            Self::Started => "a new process is still running",
            Self::Ended => "a process ended",
            Self::Ran => "a surviving process ran",
            Self::Reached => "a command reached a sleeping process",
            Self::Namespace => "the sandbox's IPC objects or inherited limits changed",
            Self::Streams => "a running command's input or output moved",
            Self::Opaque => "a command ran beside shared state that cannot be watched",
            Self::Unwatched => "the processes were not watched throughout",
        }
    }
}

/// The rule that decided, with what it found.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Created,
    Forked(Verdict),
    Imported(Verdict),
    /// Unsaved files, kept by a restore, whose processes were gone or could not be saved.
    Salvaged,
    /// The processes had to be saved, and could not be, for this reason.
    Unsaveable(String),
    NothingChanged,
    NoNetChange,
    OnlyIgnored,
    FilesChanged,
    HeldFileChanged(String),
    ProcessesChanged(Stir),
    DumpLeftLink(Stir),
    BothChanged(Stir),
    /// An audit found a change that the verdict would have missed.
    Overruled,
    /// The caller chose it.
    Chosen(Verdict),
    /// Files changed beside a microVM's survivors, whose memory fits only the disk that it caches.
    CacheChanged,
    /// A microVM's guest did not answer in time, or answered with an error.
    GuestSilent,
}

pub fn decide(files: Files, processes: Option<Stir>) -> Rule {
    match (files, processes) {
        (Files::Same, None) => Rule::NothingChanged,
        (Files::SameAgain, None) => Rule::NoNetChange,
        (Files::Ignored, None) => Rule::OnlyIgnored,
        (Files::Changed { held: None }, None) => Rule::FilesChanged,
        (Files::Changed { held: Some(path) }, None) => Rule::HeldFileChanged(path),
        (Files::Same | Files::SameAgain | Files::Ignored, Some(stir)) => {
            Rule::ProcessesChanged(stir)
        }
        (Files::Changed { .. }, Some(stir)) => Rule::BothChanged(stir),
    }
}

impl Rule {
    /// The rule once a dump has had to leave a link in the filesystem, which its image needs.
    pub fn with_link(self) -> Self {
        match self {
            Self::ProcessesChanged(stir) => Self::DumpLeftLink(stir),
            Self::Chosen(_) => Self::Chosen(Verdict::Full),
            other => other,
        }
    }

    pub fn verdict(&self) -> Verdict {
        match self {
            Self::Forked(verdict) | Self::Imported(verdict) | Self::Chosen(verdict) => *verdict,
            Self::NothingChanged | Self::NoNetChange | Self::OnlyIgnored => Verdict::None,
            Self::Created | Self::Salvaged | Self::Unsaveable(_) | Self::FilesChanged => {
                Verdict::Filesystem
            }
            Self::ProcessesChanged(_) => Verdict::Process,
            Self::HeldFileChanged(_)
            | Self::DumpLeftLink(_)
            | Self::BothChanged(_)
            | Self::CacheChanged
            | Self::GuestSilent
            | Self::Overruled => Verdict::Full,
        }
    }

    /// Whether it lacks processes that were there.
    pub fn is_files_only(&self) -> bool {
        matches!(self, Self::Salvaged | Self::Unsaveable(_))
    }

    /// A stable name, for programs.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Created => "created",
            Self::Forked(_) => "forked",
            Self::Imported(_) => "imported",
            Self::Salvaged => "salvaged",
            Self::Unsaveable(_) => "unsaveable",
            Self::NothingChanged => "nothing-changed",
            Self::NoNetChange => "no-net-change",
            Self::OnlyIgnored => "only-ignored",
            Self::Overruled => "overruled",
            Self::Chosen(_) => "chosen",
            Self::FilesChanged => "files-changed",
            Self::HeldFileChanged(_) => "held-file-changed",
            Self::ProcessesChanged(_) => "processes-changed",
            Self::DumpLeftLink(_) => "dump-left-link",
            Self::BothChanged(_) => "both-changed",
            Self::CacheChanged => "cache-changed",
            Self::GuestSilent => "guest-silent",
        }
    }

    pub fn reason(&self) -> String {
        match self {
            Self::Created => "the sandbox was created".into(),
            Self::Forked(_) => "the sandbox was forked".into(),
            Self::Imported(_) => "the sandbox was imported".into(),
            Self::Salvaged => "unsaved files, kept by a restore without their processes".into(),
            Self::Unsaveable(why) => format!("its processes cannot be saved: {why}"),
            Self::Chosen(Verdict::Full) => "the caller asked for everything".into(),
            Self::Chosen(_) => "the caller chose this verdict, so it may not be exact".into(),
            Self::NothingChanged => "nothing changed".into(),
            Self::NoNetChange => "files were written, but none differs now".into(),
            Self::OnlyIgnored => "only ignored paths changed".into(),
            Self::Overruled => "an audit found a change that the verdict had missed".into(),
            Self::FilesChanged => "files changed".into(),
            Self::CacheChanged => "files changed, and the microVM's memory has their cache".into(),
            Self::GuestSilent => "the microVM's guest did not say what had changed".into(),
            Self::HeldFileChanged(path) => {
                format!("a surviving process holds {path}, which changed")
            }
            Self::ProcessesChanged(stir) => stir.describe().into(),
            Self::DumpLeftLink(stir) => {
                format!("{}, and saving it left a link to an open file", stir.describe())
            }
            Self::BothChanged(stir) => format!("files changed, and {}", stir.describe()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_are_unchanged_only_when_both_witnesses_say_so() {
        for (probed, still, moved) in [
            (Probed::Silent, Testimony::Unchanged, Testimony::Unsure),
            (Probed::Scratch, Testimony::Unsure, Testimony::Unsure),
            (Probed::Unknown, Testimony::Unsure, Testimony::Unsure),
            (Probed::NetChange, Testimony::Changed, Testimony::Changed),
        ] {
            assert_eq!((weigh(probed, false), weigh(probed, true)), (still, moved), "{probed:?}");
        }
    }

    #[test]
    fn the_verdict_table() {
        let held = Files::Changed { held: Some("/app/log".into()) };
        for (files, asleep, stirred) in [
            (Files::Same, Verdict::None, Verdict::Process),
            (Files::SameAgain, Verdict::None, Verdict::Process),
            (Files::Ignored, Verdict::None, Verdict::Process),
            (Files::Changed { held: None }, Verdict::Filesystem, Verdict::Full),
            (held, Verdict::Full, Verdict::Full),
        ] {
            assert_eq!(decide(files.clone(), None).verdict(), asleep, "{files:?}");
            let rule = decide(files.clone(), Some(Stir::Ran));
            assert_eq!(rule.verdict(), stirred, "{files:?}");
            assert_eq!(rule.with_link().verdict(), Verdict::Full, "{files:?}");
        }
    }
}
