//! The coordinator's types, as the API shows them.

use std::sync::atomic::Ordering;

use turnpoint_catalog::{JournalRecord, Outcome, Placed, Turn};
use turnpoint_engine::Engine;
use turnpoint_model::{
    Authority, Changes, CommandResult, Comparison, Host, Limits, Name, Network, PathChange,
    PathChangeKind, Policy, Port, ProcessChange, ProcessChangeKind, Remedy, Retention, Rule, Share,
    Spec, Symptom, Tenant, Traits, TurnNumber, Verdict, Watch, printable,
};
use turnpoint_proto::{
    MAX_CHUNK_BYTES,
    v1::{self, command_event},
};
use turnpoint_wire::{
    init::Stream,
    shim::{JobStatus, Role},
};

use crate::{
    Error,
    commands::{Event, result_of},
    lifecycle::{Health, LostCommand, MAX_LISTED, Restored},
    registry::Slot,
    sandbox::Sandbox,
    turns::layers,
};

pub fn slot(tenant: &Tenant, name: &Name, slot: &Slot) -> v1::Sandbox {
    match slot {
        Slot::Ready(ready) => sandbox(ready),
        Slot::Creating { spec, progress } => v1::Sandbox {
            name: name.to_string(),
            tenant: tenant.0.to_string(),
            state: v1::SandboxState::Creating.into(),
            limits: Some(limits(spec.limits)),
            labels: spec.labels.clone(),
            fetched_bytes: progress.fetched_bytes.load(Ordering::Relaxed),
            imported_files: progress.files.load(Ordering::Relaxed),
            imported_bytes: progress.bytes.load(Ordering::Relaxed),
            ..Default::default()
        },
    }
}

pub fn sandbox(sandbox: &Sandbox) -> v1::Sandbox {
    let run = sandbox.run();
    let init_pid = run.running().ok().map(|instance| instance.init_pid());
    let (state, not_recovered) = match run.running() {
        Ok(_) => (v1::SandboxState::Running, String::new()),
        Err(_) if run.is_asleep() => (v1::SandboxState::Asleep, String::new()),
        Err(Error::NotRecovered(why)) => (v1::SandboxState::Crashed, why),
        Err(_) if run.is_recovering() || run.is_superseded() => {
            (v1::SandboxState::Recovering, String::new())
        }
        Err(_) => (v1::SandboxState::Crashed, String::new()),
    };
    let known = sandbox.minutes.known.borrow();
    v1::Sandbox {
        escalation: known.open_escalation().map(|(id, _)| id),
        tokens: known.spent(Symptom::Tokens),
        state: state.into(),
        not_recovered,
        epoch: run.lease.epoch.0,
        head: run.board.borrow().head.0,
        init_pid: init_pid.unwrap_or(0),
        comparison: run.running().ok().and_then(|instance| instance.comparison().map(comparison)),
        host: sandbox.tenancy.host.as_ref().map(Name::to_string).unwrap_or_default(),
        ..as_made(&sandbox.key.tenant, &sandbox.name, &sandbox.spec, sandbox.created_unix_ms)
    }
}

/// One of another host's, as far as the catalog knows.
pub fn placed(Placed { record, host }: &Placed) -> v1::Sandbox {
    let state = match record.running {
        _ if !host.is_live() => v1::SandboxState::Stranded,
        true => v1::SandboxState::Running,
        false if record.asleep => v1::SandboxState::Asleep,
        false => v1::SandboxState::Crashed,
    };
    v1::Sandbox {
        state: state.into(),
        epoch: record.epoch.0,
        head: record.head.0,
        host: host.name.to_string(),
        ..as_made(&record.key.tenant, &record.name, &record.spec, record.created_unix_ms)
    }
}

fn as_made(tenant: &Tenant, name: &Name, spec: &Spec, created_unix_ms: u64) -> v1::Sandbox {
    let Policy {
        manual_recovery,
        accept_files_only,
        gate_deadline_ms,
        fail_open,
        accept_inexact,
        deny_fork_effects,
        wait_for_remote,
    } = spec.policy;
    let gate_deadline_ms = Some(gate_deadline_ms);
    let (image, image_id) = spec.origin.clone().unwrap_or_default();
    let Retention { max_checkpoints, max_age_ms, max_bytes } = spec.retention;
    let mounts = spec.shares.iter().cloned();
    v1::Sandbox {
        authority: Some(authority(&spec.authority)),
        watches: spec.watches.iter().map(watch).collect(),
        effects_denied: spec.effects_denied,
        berth: spec.berth.clone().unwrap_or_default(),
        name: name.to_string(),
        tenant: tenant.0.to_string(),
        policy: Some(v1::Policy {
            manual_recovery,
            accept_files_only,
            gate_deadline_ms,
            fail_open,
            accept_inexact,
            deny_fork_effects,
            wait_for_remote,
        }),
        limits: Some(limits(spec.limits)),
        created_unix_ms,
        runtime: match spec.runtime {
            turnpoint_model::RuntimeKind::Container => v1::Runtime::Container.into(),
            turnpoint_model::RuntimeKind::Microvm => v1::Runtime::Microvm.into(),
        },
        ignored: spec.ignored.clone(),
        image,
        image_id,
        network: spec.network.clone().map(network),
        mounts: mounts
            .map(|Share { host, path, read_only }| v1::Mount { host, path, read_only })
            .collect(),
        labels: spec.labels.clone(),
        expires_unix_ms: spec.lifetime_ms.map(|it| created_unix_ms + it),
        retention: Some(v1::Retention { max_checkpoints, max_age_ms, max_bytes }),
        sleep_after_ms: spec.sleep_after_ms,
        standby_host: spec.standby_host.as_ref().map(Name::to_string).unwrap_or_default(),
        ..Default::default()
    }
}

pub fn host((host, sandboxes): (Host, u64)) -> v1::Host {
    let Traits { vendor, features, kernel, criu, firecracker, filesystem } = host.traits;
    let version = |[major, minor]: [u32; 2]| format!("{major}.{minor}");
    v1::Host {
        name: host.name.to_string(),
        url: host.url,
        lease_left_ms: host.lease_left_ms,
        drained: host.is_drained,
        sandboxes,
        processor: vendor,
        features: features.into_iter().collect(),
        kernel: version(kernel),
        criu: version(criu),
        firecracker: firecracker.map(version).unwrap_or_default(),
        filesystem,
    }
}

fn authority(authority: &Authority) -> v1::Authority {
    v1::Authority {
        required: authority.required.iter().map(Name::to_string).collect(),
        validations: authority
            .validations
            .iter()
            .map(|(kind, script)| (kind.to_string(), script.clone()))
            .collect(),
        validation_timeout_ms: Some(authority.validation_timeout_ms),
        max_back: authority.max_back,
    }
}

fn watch(&Watch { symptom, limit, remedy }: &Watch) -> v1::Watch {
    let symptom = match symptom {
        Symptom::Heartbeat => v1::Symptom::Heartbeat,
        Symptom::Command => v1::Symptom::Command,
        Symptom::OutOfMemory => v1::Symptom::OutOfMemory,
        Symptom::Turns => v1::Symptom::Turns,
        Symptom::Tokens => v1::Symptom::Tokens,
        Symptom::Retries => v1::Symptom::Retries,
    };
    let remedy = match remedy {
        Remedy::Retry => v1::Remedy::Retry,
        Remedy::Restore => v1::Remedy::Restore,
        Remedy::GoBack => v1::Remedy::GoBack,
        Remedy::Escalate => v1::Remedy::Escalate,
    };
    v1::Watch { symptom: symptom.into(), limit, remedy: remedy.into() }
}

fn network(Network { outbound, allow, deny, ports, guard, intercept, .. }: Network) -> v1::Network {
    let ports = ports.into_iter().map(|Port { host, sandbox }| v1::Port {
        port: sandbox.into(),
        host_address: host.ip().to_string(),
        host_port: host.port().into(),
    });
    v1::Network { outbound, allow, deny, ports: ports.collect(), guard, intercept }
}

fn limits(Limits { cpus, memory_bytes, pids, disk_bytes }: Limits) -> v1::Limits {
    v1::Limits { cpus, memory_bytes, pids: Some(pids), disk_bytes }
}

pub fn restored(restored: Restored, to: Turn) -> v1::RestoreResponse {
    let Restored { agent_state, loss, already, .. } = restored;
    let lost =
        loss.commands.into_iter().map(|(command, LostCommand { agent, summary, partly })| {
            v1::LostCommand { command: command.0, agent: agent.0, summary, partly }
        });
    let agent_state_bytes = agent_state.as_ref().map(|state| layers::unmarked(state).len() as u64);
    let fits = agent_state_bytes <= Some(MAX_CHUNK_BYTES as u64);
    let mut layers = agent_state.as_deref().and_then(layers::decode);
    layers
        .iter_mut()
        .filter(|_| !fits)
        .flat_map(|it| it.blobs.values_mut())
        .for_each(|it| it.data.clear());
    let moved = |(name, version): (&String, &String)| {
        Some((
            name.clone(),
            restored.sandbox.minutes.known.borrow().moved_from(name, version)?.to_owned(),
        ))
    };
    let stale = layers.iter().flat_map(|it| &it.references).filter_map(moved).collect();
    let effects = {
        let ledger = &restored.sandbox.minutes.known.borrow().ledger;
        loss.effects
            .iter()
            .take(MAX_LISTED)
            .map(|id| super::effects::shown(*id, &ledger.effects[id]))
            .collect()
    };
    v1::RestoreResponse {
        effects,
        sent: loss.sent,
        turn: Some(turn(to)),
        sandbox: Some(sandbox(&restored.sandbox)),
        agent_state_bytes,
        agent_state: agent_state.filter(|_| fits && layers.is_none()),
        layers,
        stale,
        not_undone: loss.not_undone.paths.into_iter().map(path_change).collect(),
        more_not_undone: loss.not_undone.has_more,
        left_behind: loss.left_behind.map(|turn| turn.0),
        already_restored: already,
        files_only: loss.files_only,
        lost: lost.collect(),
        more_lost: loss.has_more,
        resumed: loss.resumed.iter().map(|command| command.0).collect(),
    }
}

pub fn turn(turn: Turn) -> v1::Turn {
    let pending = v1::Turn {
        turn: turn.number.0,
        state: v1::TurnState::Pending.into(),
        epoch: turn.epoch.0,
        agent: turn.agent.0,
        ended_unix_ms: turn.ended_unix_ms,
        exposed_ms: turn.exposed_ms,
        left_behind: turn.left_behind,
        pinned: turn.pin.is_some(),
        label: turn.pin.and_then(|pin| pin.label).map(|it| it.to_string()).unwrap_or_default(),
        collected: turn.collected,
        remote: turn.remote,
        lost: turn.lost,
        ..Default::default()
    };
    match turn.outcome {
        Outcome::Pending => pending,
        Outcome::Failed(reason) => {
            v1::Turn { state: v1::TurnState::Failed.into(), reason, ..pending }
        }
        Outcome::Durable { parent, rule, checkpoint_ms, frozen_ms, cost } => v1::Turn {
            state: v1::TurnState::Durable.into(),
            verdict: verdict(rule.verdict()).into(),
            rule: rule.name().into(),
            reason: rule.reason(),
            parent: parent.map(|parent| parent.0),
            checkpoint_ms,
            frozen_ms,
            file_bytes: cost.file_bytes,
            process_bytes: cost.process_bytes,
            queued_ms: cost.queued_ms,
            oracle_ms: cost.oracle_ms,
            oracle_frozen_ms: cost.oracle_frozen_ms,
            files_only: rule.is_files_only(),
            ..pending
        },
    }
}

pub fn health(health: Health) -> v1::CheckResponse {
    let damage = |(turn, reason): (TurnNumber, _)| v1::Damage { turn: turn.0, reason };
    v1::CheckResponse {
        checkpoints: health.checkpoints as u64,
        damaged: health.damaged.len() as u64,
        damage: health.damaged.into_iter().take(MAX_LISTED).map(damage).collect(),
        newest_sound_turn: health.newest_sound.map(|turn| turn.0),
    }
}

pub fn verdict(verdict: Verdict) -> v1::Verdict {
    match verdict {
        Verdict::None => v1::Verdict::None,
        Verdict::Filesystem => v1::Verdict::Filesystem,
        Verdict::Process => v1::Verdict::Process,
        Verdict::Full => v1::Verdict::Full,
    }
}

fn path_change(change: PathChange) -> v1::PathChange {
    let kind = match change.kind {
        PathChangeKind::Added => v1::PathChangeKind::Added,
        PathChangeKind::Modified => v1::PathChangeKind::Modified,
        PathChangeKind::Removed => v1::PathChangeKind::Removed,
    };
    v1::PathChange { kind: kind.into(), path: printable(&change.path), raw_path: change.path }
}

fn process_change(change: ProcessChange) -> v1::ProcessChange {
    let kind = match change.kind {
        ProcessChangeKind::Started => v1::ProcessChangeKind::Started,
        ProcessChangeKind::Ran => v1::ProcessChangeKind::Ran,
        ProcessChangeKind::Reached => v1::ProcessChangeKind::Reached,
        ProcessChangeKind::Ended => v1::ProcessChangeKind::Ended,
    };
    v1::ProcessChange { kind: kind.into(), pid: change.pid, name: change.name }
}

pub fn preview(rule: &Rule, changes: Changes) -> v1::PreviewResponse {
    v1::PreviewResponse {
        verdict: verdict(rule.verdict()).into(),
        reason: rule.reason(),
        paths: changes.paths.into_iter().map(path_change).collect(),
        paths_omitted: changes.paths_omitted,
        processes: changes.processes.into_iter().map(process_change).collect(),
    }
}

pub fn diff(of: v1::Turn, changes: Changes) -> v1::DiffResponse {
    v1::DiffResponse {
        turn: Some(of),
        paths: changes.paths.into_iter().map(path_change).collect(),
        paths_omitted: changes.paths_omitted,
        processes: changes.processes.into_iter().map(process_change).collect(),
        missed_by_probes: changes.missed_by_probes,
        audit: changes.audit.map(|audit| v1::Audit {
            given: verdict(audit.given).into(),
            needed: verdict(audit.needed).into(),
            missed: audit.is_miss(),
            needless: audit.is_needless(),
            differences: audit.differences,
        }),
    }
}

fn comparison(comparison: &Comparison) -> v1::Comparison {
    let Comparison { facts, unchecked, differing, differences, oracle_ms } = comparison.clone();
    v1::Comparison { facts, unchecked, differing, differences, oracle_ms }
}

pub fn verified(rule: &Rule, compared: &Comparison) -> v1::VerifyResponse {
    v1::VerifyResponse {
        verdict: verdict(rule.verdict()).into(),
        reason: rule.reason(),
        files_only: rule.is_files_only(),
        comparison: Some(comparison(compared)),
    }
}

pub fn counters(engine: &Engine) -> v1::Counters {
    let (counts, overload) = (*engine.store.counters.lock(), engine.inspector.overload());
    v1::Counters {
        events_lost: overload.events_lost,
        limits_reached: overload.limits_reached,
        missed_by_probes: counts.missed_by_probes,
        verdicts_audited: counts.verdicts_audited,
        verdicts_missed: counts.verdicts_missed,
        verdicts_needless: counts.verdicts_needless,
        restores_audited: counts.restores_audited,
        restores_inexact: counts.restores_inexact,
        audits_failed: counts.audits_failed,
    }
}

pub fn journal_entry(record: JournalRecord) -> v1::JournalEntry {
    let mut detail = serde_json::json!(record.entry);
    let kind = detail.as_object_mut().and_then(|fields| fields.remove("kind")).unwrap_or_default();
    v1::JournalEntry {
        position: record.position.0,
        unix_ms: record.unix_ms,
        epoch: record.epoch.0,
        kind: kind.as_str().unwrap_or_default().into(),
        detail_json: detail.to_string(),
    }
}

pub fn event(event: Event) -> v1::CommandEvent {
    let event = match event {
        Event::Exit(result) => command_event::Event::Exit(exit(result)),
        Event::Output { stream, offset, data } => {
            let stream =
                if stream == Stream::Stdout { v1::Stream::Stdout } else { v1::Stream::Stderr };
            command_event::Event::Output(v1::Output { stream: stream.into(), offset, data })
        }
    };
    v1::CommandEvent { event: Some(event) }
}

fn exit(CommandResult { code, signal, timed_out, .. }: CommandResult) -> v1::Exit {
    v1::Exit { code, signal, timed_out }
}

pub fn job(job: JobStatus) -> v1::Job {
    let JobStatus { command, summary, background, restartable, terminal, output_bytes, .. } = job;
    v1::Job {
        command,
        summary,
        background,
        restartable,
        is_agent: job.role == Role::Agent,
        terminal,
        exit: job.exit.map(result_of).map(exit),
        output_bytes,
        restored_bytes: job.restored_bytes,
    }
}
