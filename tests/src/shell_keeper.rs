//! A shell that sleeps on a FIFO, and has a value in its memory and in a file.

use crate::Sandbox;

pub const KEEPER: &str = "mkfifo /request /reply
    while read -r line </request; do eval \"$line\" >/reply; done >/dev/null 2>&1 &";

pub fn ask(sandbox: &Sandbox, line: &str) -> String {
    sandbox.sh(&format!("echo '{line}' >/request; cat /reply"))
}

#[track_caller]
pub fn state(sandbox: &Sandbox) -> String {
    ask(sandbox, "read -r y </x; echo $x $y")
}
