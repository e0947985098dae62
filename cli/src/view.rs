//! How the API's messages look, to people and as JSON, wherever they are printed.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Value, json};
use turnpoint_proto::v1::{
    Comparison, Exit, Mount, Network, Port, Retention, Sandbox, SandboxState, Turn, TurnState,
    Verdict,
};

use crate::{output, units::show_ms};

#[derive(Serialize)]
pub struct TurnJson<'a> {
    turn: u64,
    verdict: Option<&'static str>,
    state: &'static str,
    rule: &'a str,
    reason: &'a str,
    parent: Option<u64>,
    epoch: u64,
    agent: &'a str,
    ended_unix_ms: u64,
    checkpoint_ms: f64,
    queued_ms: f64,
    frozen_ms: f64,
    exposed_ms: f64,
    file_bytes: u64,
    process_bytes: u64,
    left_behind: bool,
    files_only: bool,
    pinned: bool,
    label: Option<&'a str>,
    collected: bool,
    stored: Option<&'static str>,
}

pub fn turn_json(turn: &Turn) -> TurnJson<'_> {
    TurnJson {
        turn: turn.turn,
        verdict: verdict(turn.verdict()),
        state: turn_state(turn.state()),
        rule: &turn.rule,
        reason: &turn.reason,
        parent: turn.parent,
        epoch: turn.epoch,
        agent: &turn.agent,
        ended_unix_ms: turn.ended_unix_ms,
        checkpoint_ms: turn.checkpoint_ms,
        queued_ms: turn.queued_ms,
        frozen_ms: turn.frozen_ms,
        exposed_ms: turn.exposed_ms,
        file_bytes: turn.file_bytes,
        process_bytes: turn.process_bytes,
        left_behind: turn.left_behind,
        files_only: turn.files_only,
        pinned: turn.pinned,
        label: Some(&*turn.label).filter(|label| !label.is_empty()),
        collected: turn.collected,
        stored: stored(turn),
    }
}

/// Where its checkpoint is durable.
pub fn stored(turn: &Turn) -> Option<&'static str> {
    match turn.remote {
        _ if turn.lost => Some("lost"),
        _ if turn.collected || turn.state() != TurnState::Durable => None,
        true => Some("remote"),
        false => Some("local"),
    }
}

/// Prints the array that `log --json` and `replay --json` share.
pub fn print_log_json(turns: &[Turn]) -> Result<()> {
    output::json(&turns.iter().map(turn_json).collect::<Vec<_>>())
}

pub fn verdict(verdict: Verdict) -> Option<&'static str> {
    match verdict {
        Verdict::Unspecified => None,
        Verdict::None => Some("none"),
        Verdict::Filesystem => Some("filesystem"),
        Verdict::Process => Some("process"),
        Verdict::Full => Some("full"),
    }
}

fn turn_state(state: TurnState) -> &'static str {
    match state {
        TurnState::Unspecified | TurnState::Pending => "pending",
        TurnState::Durable => "durable",
        TurnState::Failed => "failed",
    }
}

/// A turn's verdict, or its state while it has none.
pub fn outcome(turn: &Turn) -> &'static str {
    verdict(turn.verdict()).unwrap_or_else(|| turn_state(turn.state()))
}

/// A turn's reason, with what else a reader must know before restoring it.
pub fn reason(turn: &Turn) -> String {
    let left_behind = if turn.left_behind { "[left behind] " } else { "" };
    let files_only = if turn.files_only { "[files only] " } else { "" };
    let keeping = match (turn.collected, turn.pinned, &*turn.label) {
        _ if turn.lost => "[lost with its host] ".into(),
        (true, ..) => "[collected] ".into(),
        (_, false, _) => String::new(),
        (_, true, "") => "[pinned] ".into(),
        (_, true, label) => format!("[pinned as {label}] "),
    };
    format!("{keeping}{left_behind}{files_only}{}", turn.reason)
}

pub fn turn_line(turn: &Turn) -> String {
    let start = format!("turn {}: {}", turn.turn, outcome(turn));
    match turn.state() {
        TurnState::Unspecified | TurnState::Pending => start,
        TurnState::Failed => format!("{start}: {}", reason(turn)),
        TurnState::Durable => {
            let (checkpoint, frozen) = (show_ms(turn.checkpoint_ms), show_ms(turn.frozen_ms));
            format!("{start}: {} (checkpoint {checkpoint}, frozen {frozen})", reason(turn))
        }
    }
}

pub fn sandbox_state(state: SandboxState) -> &'static str {
    match state {
        SandboxState::Unspecified => "unknown",
        SandboxState::Creating => "creating",
        SandboxState::Running => "running",
        SandboxState::Asleep => "asleep",
        SandboxState::Crashed => "crashed",
        SandboxState::Recovering => "recovering",
        SandboxState::Stranded => "stranded",
    }
}

pub fn sandbox_json(sandbox: &Sandbox) -> Value {
    let (limits, policy) = (sandbox.limits.unwrap_or_default(), sandbox.policy.unwrap_or_default());
    let Retention { max_checkpoints, max_age_ms, max_bytes } =
        sandbox.retention.unwrap_or_default();
    json!({
        "name": sandbox.name,
        "tenant": sandbox.tenant,
        "state": sandbox_state(sandbox.state()),
        "runtime": if sandbox.runtime() == turnpoint_proto::v1::Runtime::Microvm { "microvm" } else { "container" },
        "epoch": sandbox.epoch,
        "head": sandbox.head,
        "limits": {"cpus": limits.cpus, "memory_bytes": limits.memory_bytes, "pids": limits.pids, "disk_bytes": limits.disk_bytes},
        "policy": {
            "manual_recovery": policy.manual_recovery,
            "accept_files_only": policy.accept_files_only,
            "gate_deadline_ms": policy.gate_deadline_ms,
            "fail_open": policy.fail_open,
            "accept_inexact": policy.accept_inexact,
            "deny_fork_effects": policy.deny_fork_effects,
            "wait_for_remote": policy.wait_for_remote,
        },
        "host": Some(&sandbox.host).filter(|it| !it.is_empty()),
        "standby_host": Some(&sandbox.standby_host).filter(|it| !it.is_empty()),
        "effects_denied": sandbox.effects_denied,
        "requires": sandbox.authority.as_ref().map(|it| &it.required),
        "watches": Vec::from_iter(sandbox.watches.iter().map(|it| {
            let word = |name: &str| name.split_once('_').map(|it| it.1.to_lowercase());
            json!({"symptom": word(it.symptom().as_str_name()), "limit": it.limit, "remedy": word(it.remedy().as_str_name())})
        })),
        "escalation": sandbox.escalation,
        "tokens": sandbox.tokens,
        "not_recovered": Some(&sandbox.not_recovered).filter(|why| !why.is_empty()),
        "created_unix_ms": sandbox.created_unix_ms,
        "init_pid": (sandbox.init_pid != 0).then_some(sandbox.init_pid),
        "ignored": sandbox.ignored,
        "comparison": sandbox.comparison.as_ref().map(comparison_json),
        "image": Some(&sandbox.image).filter(|image| !image.is_empty()),
        "image_id": Some(&sandbox.image_id).filter(|id| !id.is_empty()),
        "network": sandbox.network.as_ref().map(network_json),
        "mounts": Vec::from_iter(sandbox.mounts.iter().map(|Mount { host, path, read_only }| {
            json!({"host": host, "path": path, "read_only": read_only})
        })),
        "labels": sandbox.labels,
        "expires_unix_ms": sandbox.expires_unix_ms,
        "sleep_after_ms": sandbox.sleep_after_ms,
        "retention": {"max_checkpoints": max_checkpoints, "max_age_ms": max_age_ms, "max_bytes": max_bytes},
    })
}

pub fn network_json(Network { outbound, allow, deny, ports, guard, intercept }: &Network) -> Value {
    let ports = ports.iter().map(|Port { port, host_address, host_port }| {
        json!({"port": port, "host_address": host_address, "host_port": host_port})
    });
    json!({"outbound": outbound, "allow": allow, "deny": deny, "guard": guard, "intercept": intercept, "ports": Vec::from_iter(ports)})
}

pub fn ports(sandbox: &Sandbox) -> Vec<String> {
    let show = |Port { port, host_address: address, host_port }: &Port| match address.contains(':')
    {
        true => format!("[{address}]:{host_port}->{port}"),
        false => format!("{address}:{host_port}->{port}"),
    };
    sandbox.network.iter().flat_map(|network| &network.ports).map(show).collect()
}

pub fn ports_note(sandbox: &Sandbox) -> String {
    let ports = ports(sandbox);
    if ports.is_empty() { String::new() } else { format!(", at {}", ports.join(" and ")) }
}

pub fn comparison_json(comparison: &Comparison) -> Value {
    let Comparison { facts, unchecked, differing, differences, .. } = comparison;
    json!({"facts": facts, "unchecked": unchecked, "differing": differing, "differences": differences})
}

pub fn exit_json(exit: &Exit) -> Value {
    json!({"code": exit.code, "signal": exit.signal, "timed_out": exit.timed_out})
}

/// `PATH_CHANGE_KIND_ADDED` is `added`.
pub fn kind(proto_name: &str) -> String {
    proto_name.rsplit('_').next().unwrap_or(proto_name).to_ascii_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turns_json_keeps_the_contract() {
        let mut turn = Turn { turn: 3, parent: Some(2), epoch: 1, ..Turn::default() };
        turn.set_state(TurnState::Pending);
        let mut expected = json!({
            "turn": 3, "verdict": null, "state": "pending", "rule": "", "reason": "", "parent": 2,
            "epoch": 1, "agent": "", "ended_unix_ms": 0, "checkpoint_ms": 0.0, "frozen_ms": 0.0,
            "queued_ms": 0.0, "exposed_ms": 0.0, "file_bytes": 0, "process_bytes": 0, "left_behind": false, "files_only": false,
            "pinned": false, "label": null, "collected": false, "stored": null,
        });
        assert_eq!(json!(turn_json(&turn)), expected);

        turn.set_state(TurnState::Durable);
        turn.set_verdict(Verdict::None);
        (expected["state"], expected["verdict"]) = (json!("durable"), json!("none"));
        expected["stored"] = json!("local");
        assert_eq!(json!(turn_json(&turn)), expected);
    }
}
