//! The one program in the generator's sandboxes. Its arguments are steps, such as `p.rename.3.7`.
//!
//! A step is who takes it (`p` for this passing command, or a keeper's number), a verb, and two
//! numbers that choose among what there is. Any step may fail and none may block, so that any
//! sequence is a valid one, and a failure can be shrunk by leaving steps out.

mod channels;
mod files;
mod holding;
mod ipc;
mod keeper;
mod process;
mod reach;
mod state;

use state::{Action, State};

/// The names are those that the generator draws from.
const GROUPS: [(&str, &[(&str, Action)]); 8] = [
    ("read", files::READS),
    ("write", files::WRITES),
    ("hold", holding::VERBS),
    ("hold", channels::VERBS),
    ("self", process::VERBS),
    ("reach", reach::VERBS),
    ("ipc", ipc::VERBS),
    ("life", keeper::VERBS),
];

fn main() {
    let steps: Vec<_> = std::env::args().skip(1).collect();
    if steps.is_empty() {
        for (group, verbs) in GROUPS {
            verbs.iter().for_each(|(verb, _)| println!("{group} {verb}"));
        }
        return;
    }
    let mut state = State::default();
    for step in steps {
        let (who, order) = step.split_once('.').expect("a step");
        let taken = match who.parse() {
            Ok(number) => keeper::ask(number, order, None).map(drop),
            Err(_) => take(&mut state, order),
        };
        if taken.is_ok() {
            println!("{}", order.split('.').next().expect("a verb"));
        }
    }
}

fn take(state: &mut State, order: &str) -> std::io::Result<()> {
    let [verb, a, b] = order.split('.').collect::<Vec<_>>()[..] else { panic!("{order}") };
    let found = GROUPS.iter().flat_map(|group| group.1).find(|known| known.0 == verb);
    found.expect(verb).1(state, a.parse().expect(order), b.parse().expect(order))
}
