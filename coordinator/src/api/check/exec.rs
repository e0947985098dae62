//! A command, as the shim takes it and as the journal shows it.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use turnpoint_model::{Action, Name, excerpt};
use turnpoint_proto::v1;
use turnpoint_wire::{
    ByteBuf,
    init::{Command, MIN_SOUGHT_BYTES, Program, Secrets},
    shim::JobOptions,
};

use super::{require, terminal_size};
use crate::{Result, commands::Order};

/// Of a command's arguments and environment. The kernel's own limit is usually half of it.
const MAX_COMMAND_BYTES: usize = 4 << 20;
const MAX_SECRETS: usize = 256;

pub fn order(request: v1::ExecRequest) -> Result<Order> {
    let v1::ExecRequest {
        argv,
        raw_argv,
        environment,
        secrets,
        background,
        open_input,
        restartable,
        ..
    } = request;
    require(background || !restartable, || "only a background job can be restartable".into())?;
    require(!request.is_agent || !restartable, || "an agent cannot be restartable".into())?;
    check_secrets(&secrets, restartable)?;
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
        .chain(&secrets)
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
    let shown =
        |text: &String| String::from_utf8_lossy(&redacted(text.as_bytes(), &secrets)).into_owned();
    let action = Action::Exec {
        argv: words.iter().map(|word| redacted(word, &secrets).into()).collect(),
        directory: directory.as_ref().map(shown),
        environment: environment.iter().map(|(name, value)| (name.clone(), shown(value))).collect(),
        secrets: secrets.keys().cloned().collect(),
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
            has_secrets: !secrets.is_empty(),
            role: Default::default(),
        },
        spec: Command {
            directory,
            environment: environment.into_iter().collect(),
            user,
            terminal,
            open_input,
            secrets: Secrets(secrets.into_iter().collect()),
            ..Command::new(if session.is_some() {
                Program::InSession(arguments)
            } else {
                Program::Argv(arguments)
            })
        },
        action,
    })
}

fn check_secrets(secrets: &BTreeMap<String, String>, restartable: bool) -> Result<()> {
    require(secrets.is_empty() || !restartable, || {
        "a restartable job cannot have secrets, since they would have to be stored".into()
    })?;
    require(secrets.len() <= MAX_SECRETS, || {
        format!("a command may have up to {MAX_SECRETS} secrets")
    })?;
    let is_name = |name: &String| {
        name.starts_with(|c: char| !c.is_ascii_digit())
            && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_')
    };
    // A name that is wrong may be a value in the wrong place, so it is not quoted.
    require(secrets.keys().all(is_name), || {
        "a secret's name may have only letters, digits and '_', and not start with a digit".into()
    })
}

/// With `$NAME` wherever a caller has spelled a secret out.
fn redacted(text: &[u8], secrets: &BTreeMap<String, String>) -> Vec<u8> {
    let mut sought =
        Vec::from_iter(secrets.iter().filter(|(_, value)| value.len() >= MIN_SOUGHT_BYTES));
    sought.sort_by_key(|(_, value)| std::cmp::Reverse(value.len()));
    sought
        .into_iter()
        .fold(text.to_owned(), |text, (name, value)| text.replace(value, format!("${name}")))
}
