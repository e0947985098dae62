//! The paths that a diff lists, as a tree. It is flat in memory, since a sandbox can nest without end.

use std::collections::BTreeMap;

use turnpoint_model::PathChange;

pub struct Suspects(Vec<Suspect>);

#[derive(Default)]
struct Suspect {
    is_listed: bool,
    below: BTreeMap<Vec<u8>, usize>,
}

/// Where to look in one directory.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Everywhere,
    Among(&'a Suspects, usize),
}

impl Suspects {
    pub fn among(changes: &[PathChange]) -> Self {
        let mut all = vec![Suspect::default()];
        for change in changes {
            let mut at = 0;
            for name in change.path.split(|&byte| byte == b'/').filter(|it| !it.is_empty()) {
                let next = all.len();
                at = *all[at].below.entry(name.into()).or_insert(next);
                all.extend((at == next).then(Suspect::default));
            }
            // The root is listed only for its own attributes, which are always compared.
            all[at].is_listed = at != 0;
        }
        Self(all)
    }

    /// A directory that is listed may be another than before, and what moved with it is not listed.
    pub fn scope(&self, at: usize) -> Scope<'_> {
        if self.0[at].is_listed { Scope::Everywhere } else { Scope::Among(self, at) }
    }

    pub fn below(&self, at: usize) -> Vec<(Vec<u8>, Scope<'_>)> {
        self.0[at].below.iter().map(|(name, &at)| (name.clone(), self.scope(at))).collect()
    }
}
