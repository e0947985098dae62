//! Turns a request's fields into the coordinator's types, or says what is wrong with them.

use std::ops::RangeInclusive;

use turnpoint_model::{Action, AgentId, Ignored, Limits, Name, Policy, excerpt};
use turnpoint_proto::{MAX_CHUNK_BYTES, v1};
use turnpoint_wire::{
    ByteBuf,
    init::{Command, Program, TerminalSize},
    shim::JobOptions,
};

use crate::{Error, Result, commands::Order};

const MAX_AGENT_BYTES: usize = 256;
const MAX_PATH_BYTES: usize = 4095;
/// Of a command's arguments and environment. The kernel's own limit is usually half of it.
const MAX_COMMAND_BYTES: usize = 4 << 20;
const DEFAULT_PIDS: u32 = 4096;

const CPUS: RangeInclusive<f64> = 0.01..=8192.0;
const MEMORY_BYTES: RangeInclusive<u64> = 8 << 20..=1 << 60;
/// Init and one command, up to the kernel's own ceiling.
const PIDS: RangeInclusive<u32> = 2..=1 << 22;
const GATE_DEADLINE_MS: RangeInclusive<u64> = 1..=7 * 24 * 3600 * 1000;
const SIGNALS: RangeInclusive<i32> = 1..=64;

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Invalid(complaint())) }
}

pub fn name(name: &str) -> Result<Name> {
    Ok(name.parse()?)
}

pub fn agent(id: &str) -> Result<AgentId> {
    require(id.len() <= MAX_AGENT_BYTES, || {
        format!("an agent's id may have up to {MAX_AGENT_BYTES} bytes")
    })?;
    require(!id.contains(char::is_control), || {
        "an agent's id may not hold control characters".into()
    })?;
    Ok(AgentId(id.to_owned()))
}

pub fn path(what: &str, path: String) -> Result<String> {
    let shown = || excerpt(path.as_bytes(), 80);
    require(path.starts_with('/'), || {
        format!("{what} must be an absolute path, not \"{}\"", shown())
    })?;
    require(!path.contains('\0'), || format!("{what} holds a zero byte: \"{}\"", shown()))?;
    require(path.len() <= MAX_PATH_BYTES, || {
        format!("{what} may have up to {MAX_PATH_BYTES} bytes")
    })?;
    Ok(path)
}

pub fn mode(mode: Option<u32>) -> Result<Option<u32>> {
    require(mode.is_none_or(|mode| mode <= 0o7777), || "a mode is at most 07777".into())
        .map(|()| mode)
}

pub fn chunk(data: Vec<u8>) -> Result<Vec<u8>> {
    require(data.len() <= MAX_CHUNK_BYTES, || "a message may carry up to 1 MiB of data".into())
        .map(|()| data)
}

pub fn signal(signal: i32) -> Result<i32> {
    require(SIGNALS.contains(&signal), || format!("there is no signal {signal}")).map(|()| signal)
}

pub fn limits(limits: Option<v1::Limits>) -> Result<Limits> {
    let v1::Limits { cpus, memory_bytes, pids } = limits.unwrap_or_default();
    let pids = pids.unwrap_or(DEFAULT_PIDS);
    require(cpus.is_none_or(|cpus| CPUS.contains(&cpus)), || {
        format!("the CPU limit must be from {} to {} cores", CPUS.start(), CPUS.end())
    })?;
    require(memory_bytes.is_none_or(|bytes| MEMORY_BYTES.contains(&bytes)), || {
        "the memory limit must be from 8 MiB to 1 EiB".into()
    })?;
    require(PIDS.contains(&pids), || {
        format!("the process limit must be from {} to {}", PIDS.start(), PIDS.end())
    })?;
    Ok(Limits { cpus, memory_bytes, pids })
}

pub fn policy(policy: Option<v1::Policy>) -> Result<Policy> {
    let v1::Policy { manual_recovery, accept_files_only, gate_deadline_ms, fail_open } =
        policy.unwrap_or_default();
    let gate_deadline_ms = gate_deadline_ms.unwrap_or(Policy::default().gate_deadline_ms);
    require(GATE_DEADLINE_MS.contains(&gate_deadline_ms), || {
        "the gate's deadline must be from 1 ms to a week".into()
    })?;
    Ok(Policy { manual_recovery, accept_files_only, gate_deadline_ms, fail_open })
}

pub fn ignored(patterns: Vec<String>) -> Result<Vec<String>> {
    Ignored::new(&patterns).map(|_| patterns).map_err(|error| Error::Invalid(error.to_string()))
}

pub fn terminal_size(size: v1::TerminalSize) -> Result<TerminalSize> {
    match (size.rows.try_into(), size.columns.try_into()) {
        (Ok(rows), Ok(columns)) => Ok(TerminalSize { rows, columns }),
        _ => Err(Error::Invalid("a terminal may have up to 65,535 rows and columns".into())),
    }
}

pub fn order(request: v1::ExecRequest) -> Result<Order> {
    let v1::ExecRequest {
        argv, raw_argv, environment, background, open_input, restartable, ..
    } = request;
    require(background || !restartable, || "only a background job can be restartable".into())?;
    require(argv.is_empty() || raw_argv.is_empty(), || {
        "give `argv` or `raw_argv`, not both".into()
    })?;
    let words: Vec<_> = argv.into_iter().map(String::into_bytes).chain(raw_argv).collect();
    require(!words.is_empty(), || "there is no command to run".into())?;
    for name in environment.keys() {
        let complaint =
            || format!("\"{}\" cannot be a variable's name", excerpt(name.as_bytes(), 80));
        require(!name.is_empty() && !name.contains('='), complaint)?;
    }
    let others = environment
        .iter()
        .flat_map(|(name, value)| [name, value])
        .chain([&request.directory, &request.user]);
    let texts: Vec<_> =
        words.iter().map(Vec::as_slice).chain(others.map(String::as_bytes)).collect();
    let size: usize = texts.iter().map(|text| text.len() + size_of::<usize>()).sum();
    require(size <= MAX_COMMAND_BYTES, || {
        "a command and its environment may have up to 4 MiB".into()
    })?;
    require(texts.iter().all(|text| !text.contains(&0)), || {
        "a command and its environment may not hold a zero byte".into()
    })?;

    let given = |text: String| Some(text).filter(|text| !text.is_empty());
    let (directory, user) = (given(request.directory), given(request.user));
    let session = given(request.session).map(|name| name.parse::<Name>()).transpose()?;
    let terminal = request.terminal.map(terminal_size).transpose()?;
    let timeout_ms = Some(request.timeout_ms).filter(|&ms| ms > 0);
    let arguments = words.iter().cloned().map(ByteBuf::from).collect();
    let action = Action::Exec {
        argv: words.into_iter().map(Into::into).collect(),
        directory: directory.clone(),
        environment: environment.clone().into_iter().collect(),
        user: user.clone(),
        session: session.clone(),
        timeout_ms,
        background,
        terminal: terminal.is_some(),
    };
    Ok(Order {
        options: JobOptions {
            summary: action.summary(),
            session: session.as_ref().map(Name::to_string),
            timeout_ms,
            background,
            restartable,
        },
        spec: Command {
            program: if session.is_some() {
                Program::InSession(arguments)
            } else {
                Program::Argv(arguments)
            },
            directory,
            environment: environment.into_iter().collect(),
            user,
            terminal,
            open_input,
        },
        action,
    })
}
