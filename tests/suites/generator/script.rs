//! Draws an episode from a seed. An episode is words: the actor's steps, and the events below.
//!
//! | Word | Does |
//! |---|---|
//! | `turn` | Runs the steps before it as one command, and ends the turn |
//! | `crash` | Runs them, kills the sandbox, and recovers it |
//! | `rewind.N`, `fork.N` | Runs them, and goes on from the Nth turn back, or in a fork of it |
//! | `meddle` | Writes to a keeper's memory from the host, which no probe sees |

use std::{collections::BTreeMap, process::Command};

use turnpoint_tests::Run;

pub const ACTOR: &str = env!("CARGO_BIN_EXE_actor");

/// The actor's verbs, by group.
pub fn verbs() -> BTreeMap<String, Vec<String>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (group, verb) in Command::new(ACTOR).run().ok().lines().filter_map(|it| it.split_once(' '))
    {
        groups.entry(group.to_owned()).or_default().push(verb.to_owned());
    }
    groups
}

struct Writer {
    dice: blake3::OutputReader,
    verbs: BTreeMap<String, Vec<String>>,
    words: Vec<String>,
}

pub fn episode(seed: u64, turns: usize) -> Vec<String> {
    let dice = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
    let mut writer = Writer { dice, verbs: verbs(), words: Vec::new() };
    for _ in 0..3 {
        writer.step("p", "create");
    }
    let mut has_ipc = false;
    for turn in 1..=turns {
        writer.step("p", "calm");
        // While there are any, every turn saves processes.
        if has_ipc && writer.roll(3) == 0 {
            writer.step("p", "remove-ipc");
            has_ipc = false;
        }
        has_ipc |= writer.work(turn);
        writer.words.push("turn".into());
        if turn % 10 == 0 || writer.roll(50) == 0 {
            if writer.roll(2) == 0 {
                has_ipc |= writer.work(turn);
            }
            let back = writer.roll(8);
            let event =
                writer.pick(&["crash".into(), format!("rewind.{back}"), format!("fork.{back}")]);
            has_ipc |= event != "crash";
            writer.words.push(event);
        }
    }
    writer.words
}

impl Writer {
    fn roll(&mut self, sides: usize) -> usize {
        let mut bytes = [0; 8];
        self.dice.fill(&mut bytes);
        usize::from_le_bytes(bytes) % sides
    }

    fn pick<T: Clone>(&mut self, things: &[T]) -> T {
        things[self.roll(things.len())].clone()
    }

    fn step(&mut self, who: &str, verb: &str) {
        let (a, b) = (self.roll(1000), self.roll(1000));
        self.words.push(format!("{who}.{verb}.{a}.{b}"));
    }

    /// Up to `most` steps from these groups.
    fn steps(&mut self, who: &str, groups: &[&str], most: usize) {
        for _ in 0..=self.roll(most) {
            let group = self.pick(groups);
            let verb = self.pick(&self.verbs[group].clone());
            self.step(who, &verb);
        }
    }

    /// Returns whether it may have made System V objects.
    fn work(&mut self, turn: usize) -> bool {
        let keeper = self.pick(&["0", "1", "2"]);
        match if turn == 2 { 56 } else { self.roll(100) } {
            0..16 => self.steps("p", &["read"], 4),
            16..39 => self.steps("p", &["write", "write", "write", "read"], 3),
            39..50 => {
                self.steps(keeper, &["hold", "hold", "hold", "self"], 6);
                (0..self.roll(3)).for_each(|_| self.step(keeper, "put"));
            }
            50..55 => {
                self.steps(keeper, &["hold", "write"], 5);
                self.steps("p", &["write"], 2);
            }
            55..59 => {
                self.steps("p", &["hold"], 4);
                self.step("p", "start");
            }
            59..61 => self.step("p", "kill"),
            61..65 => {
                self.step("p", "take");
                self.steps("p", &["hold"], 3);
                self.step("p", "give");
            }
            65..76 => self.steps("p", &["reach"], 2),
            76..78 => {
                let who = self.pick(&["p", keeper]);
                self.steps(who, &["ipc"], 3);
                return true;
            }
            _ => {
                let who = self.pick(&["p", "p", keeper]);
                self.steps("p", &["read", "hold"], 3);
                self.step(who, "race");
            }
        }
        false
    }
}
