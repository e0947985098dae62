//! Nets out one cgroup's events between two cuts. No I/O.

use std::collections::{BTreeSet, HashMap};

use turnpoint_inspector_common::{MAX_EVENTS, kind};
use turnpoint_model::{Inode, Probed};

/// The probes stop well before this, unless their count has fallen short.
const MAX_INODES: usize = 4 * MAX_EVENTS as usize;

#[derive(Clone, Default)]
pub struct Events {
    /// The kinds of event that each inode had, as bits.
    inodes: HashMap<Inode, u8>,
    /// Some files were touched that are not among those.
    is_partial: bool,
    /// By pid within the sandbox.
    pub ran: BTreeSet<u32>,
    pub reached: BTreeSet<u32>,
}

impl Events {
    pub fn add(&mut self, what: u64, subject: u64) {
        match what {
            kind::SURVIVOR_RAN => drop(self.ran.insert(subject as u32)),
            kind::SURVIVOR_REACHED => drop(self.reached.insert(subject as u32)),
            kind::SOME_FILE_TOUCHED => self.is_partial = true,
            _ if self.inodes.len() >= MAX_INODES => self.is_partial = true,
            _ => *self.inodes.entry(Inode(subject)).or_default() |= 1 << what,
        }
    }

    pub fn saw(&self, inode: Inode) -> bool {
        self.inodes.contains_key(&inode)
    }

    /// Whether a file that was there at the last cut, and had a name, was written to.
    pub fn altered(&self, inode: Inode) -> bool {
        let has = |what: u64| self.inodes.get(&inode).is_some_and(|kinds| kinds & 1 << what != 0);
        has(kind::FILE_TOUCHED) && !has(kind::INODE_BORN)
    }

    /// `unnamed` are the files that are deleted but still open.
    pub fn net(&self, unnamed: &BTreeSet<Inode>) -> Probed {
        let lasts = |(inode, kinds): (&Inode, &u8)| {
            let has = |what: u64| kinds & 1 << what != 0;
            // An old file that was only touched may be as it was, as after a `chmod` to its own mode.
            self.altered(*inode) && (has(kind::INODE_GONE) || unnamed.contains(inode))
                || has(kind::INODE_BORN) && !has(kind::INODE_GONE) && !unnamed.contains(inode)
        };
        match self.inodes.len() {
            _ if self.is_partial => Probed::Unknown,
            0 => Probed::Silent,
            _ if self.inodes.iter().any(lasts) => Probed::NetChange,
            _ => Probed::Scratch,
        }
    }
}

#[cfg(test)]
mod tests {
    use kind::{
        DELETED_TOUCHED as DELETED, FILE_TOUCHED as FILE, INODE_BORN as BORN, INODE_GONE as GONE,
        OTHER_TOUCHED as OTHER, SURVIVOR_RAN as RAN,
    };

    use super::*;

    #[test]
    fn only_what_lasts_is_a_net_change() {
        let still_open = BTreeSet::from([Inode(9)]);
        for (what, history, net) in [
            ("nothing", &[(RAN, 1)][..], Probed::Silent),
            ("a scratch file", &[(BORN, 1), (FILE, 1), (OTHER, 2), (GONE, 1)], Probed::Scratch),
            (
                "a scratch file that is still open",
                &[(BORN, 9), (FILE, 9), (DELETED, 9)],
                Probed::Scratch,
            ),
            ("a directory or FIFO", &[(OTHER, 2)], Probed::Scratch),
            ("a change on ZFS", &[(kind::SOME_FILE_TOUCHED, 0)], Probed::Unknown),
            ("a new file", &[(BORN, 1), (OTHER, 2)], Probed::NetChange),
            ("an old file touched", &[(FILE, 1)], Probed::Scratch),
            ("an old file removed", &[(FILE, 1), (GONE, 1)], Probed::NetChange),
            ("an old file removed while open", &[(FILE, 9)], Probed::NetChange),
        ] {
            let mut events = Events::default();
            history.iter().for_each(|&(kind, subject)| events.add(kind, subject));
            assert_eq!(events.net(&still_open), net, "{what}");
        }
    }
}
