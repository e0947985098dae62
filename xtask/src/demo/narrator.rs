//! How the transcript looks.

use std::env;
use std::io::{self, IsTerminal};

const BOLD: u8 = 1;
const DIM: u8 = 2;
const GREEN: u8 = 32;
const CYAN: u8 = 36;

pub fn heading(text: &str) {
    println!("\n{}", paint(BOLD, text));
}

/// A command on the host.
pub fn host(line: &str) {
    println!("  {} {line}", paint(DIM, "host$"));
}

/// A command that the agent runs in its sandbox.
pub fn agent(line: &str) {
    println!("  {} {line}", paint(CYAN, "agent$"));
}

pub fn output(text: &str) {
    for line in text.lines() {
        println!("    {line}");
    }
}

/// Something that was checked, and is right.
pub fn confirmed(text: &str) {
    println!("  {}", paint(GREEN, &format!("=> {text}")));
}

fn paint(style: u8, text: &str) -> String {
    let plain = !io::stdout().is_terminal() || env::var_os("NO_COLOR").is_some();
    if plain { text.to_owned() } else { format!("\x1b[{style}m{text}\x1b[0m") }
}
