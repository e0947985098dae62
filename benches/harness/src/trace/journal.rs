//! Reads what `turnpoint journal --json` prints. The trace is the line of turns that the sandbox last
//! descended from, with every agent's calls in the order in which they started.

use std::collections::{BTreeMap, HashMap};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use turnpoint_proto::v1::{ExecRequest, TerminalSize};

use super::{
    Action, Call, Format, Place, Shell, Skip, Trace, TraceError, Turn,
    error::{decode, decode_all, gap},
};

/// A command's end is journalled a little after its caller hears of it.
const LATE_END_MS: u64 = 500;
const NO_INPUT: Action = Action::Skip(Skip::Unplayable(
    "its input was not recorded; `create --record-input` keeps that",
));
const UNDONE: Action = Action::Skip(Skip::Unplayable("a restore undid it"));

#[derive(Deserialize)]
struct Entry {
    unix_ms: u64,
    kind: String,
    detail: Detail,
}

/// The fields of every kind that matters here.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Detail {
    command: u64,
    action: Value,
    result: Option<Ending>,
    bytes: u64,
    data: Option<String>,
    signal: i32,
    turn: u64,
    left_behind: Option<u64>,
}

#[derive(Clone, Copy, Deserialize)]
struct Ending {
    code: i32,
    input_bytes: u64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Exec {
    argv: Vec<Word>,
    directory: Option<String>,
    environment: BTreeMap<String, String>,
    secrets: Vec<String>,
    user: Option<String>,
    session: Option<String>,
    timeout_ms: Option<u64>,
    background: bool,
    terminal: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text, or a list of bytes")]
enum Word {
    Text(String),
    Bytes(Vec<u8>),
}

#[derive(Deserialize)]
struct Transfer {
    path: String,
    mode: Option<u32>,
    #[serde(default)]
    archive: bool,
}

/// What the journal says of a command after its start.
#[derive(Default)]
struct Course {
    ended: Option<(u64, Ending)>,
    input: Vec<u8>,
    input_bytes: u64,
}

pub(super) fn read(raw: &[&RawValue]) -> Result<Trace, TraceError> {
    let entries: Vec<(_, Entry)> = decode_all(raw, Place::Entry)?;
    let mut courses = courses(&entries)?;
    let is_a_step = |it: &&(_, Entry)| {
        ["command_started", "signal", "turn_ended", "restored"].contains(&&*it.1.kind)
    };
    let mut steps = entries.iter().filter(is_a_step).peekable();

    // Each turn has the index of the one that it descends from.
    let (mut turns, mut indexes) = (Vec::<(Option<usize>, Turn)>::new(), HashMap::new());
    let (mut head, mut open, mut since) = (None, None, None);
    while let Some(&(place, Entry { unix_ms, ref kind, ref detail })) = steps.next() {
        let (now, job) = (Some(unix_ms as f64 / 1e3), detail.command.to_string());
        let wait = gap(since, now, false).map_err(|cause| place.broken(cause))?;
        let turn = open.get_or_insert(Turn { place, wait, calls: Vec::new() });
        match kind.as_str() {
            "command_started" => {
                let next_ms = steps.peek().map_or(u64::MAX, |next| next.1.unix_ms);
                let course = courses.remove(&detail.command).unwrap_or_default();
                turn.calls.push(
                    call(&detail.action, course, job, next_ms)
                        .map_err(|cause| place.broken(cause))?,
                );
            }
            "signal" => {
                let action = Action::Signal { job, signal: detail.signal };
                turn.calls.push(Call { tool: "signal".into(), action, succeeded: None });
            }
            _ => {
                let is_restore = kind == "restored";
                turns.extend(open.take().map(|turn| (head, turn)));
                let number = if is_restore { detail.left_behind } else { Some(detail.turn) };
                indexes.extend(number.map(|number| (number, turns.len() - 1)));
                (head, since) = (indexes.get(&detail.turn).copied(), now);
            }
        }
    }
    if let Some(turn) = open {
        turns.push((head.replace(turns.len()), turn));
    }
    Ok(Trace::new(Format::Journal, "/".into(), Shell::Fresh, line_to(head, turns)))
}

fn courses(entries: &[(Place, Entry)]) -> Result<HashMap<u64, Course>, TraceError> {
    let mut courses = HashMap::<_, Course>::new();
    for (place, Entry { unix_ms, kind, detail }) in entries {
        let course = courses.entry(detail.command).or_default();
        if kind == "command_ended" {
            course.ended = detail.result.map(|result| (*unix_ms, result));
        } else if kind == "input" {
            let data = BASE64_STANDARD.decode(detail.data.as_deref().unwrap_or_default());
            course.input.extend(
                data.map_err(|cause| place.broken(format!("data is not base64: {cause}")))?,
            );
            course.input_bytes = course.input_bytes.saturating_add(detail.bytes);
        }
    }
    Ok(courses)
}

/// The calls of the other turns stay, as ones that are not played, in the next turn of the line.
fn line_to(head: Option<usize>, turns: Vec<(Option<usize>, Turn)>) -> Vec<Turn> {
    let mut is_kept = vec![false; turns.len()];
    std::iter::successors(head, |&index| turns[index].0).for_each(|index| is_kept[index] = true);
    let (mut line, mut undone) = (Vec::<Turn>::new(), Vec::new());
    for ((_, mut turn), is_kept) in turns.into_iter().zip(is_kept) {
        if is_kept {
            turn.calls.splice(..0, undone.drain(..));
            line.push(turn);
        } else {
            undone.extend(turn.calls.into_iter().map(|call| Call { action: UNDONE, ..call }));
        }
    }
    if let Some(last) = line.last_mut() {
        last.calls.append(&mut undone);
    }
    line
}

/// `next_ms` is when the next thing happened. A command that outlasted that is played as a job.
fn call(recorded: &Value, course: Course, job: String, next_ms: u64) -> Result<Call, String> {
    let (tool, fields) =
        recorded.as_object().and_then(|it| it.iter().next()).ok_or("it has no `action`")?;
    let taken_bytes =
        course.ended.map_or(0, |(_, ending)| ending.input_bytes).max(course.input_bytes);
    let lacks_input = (course.input.len() as u64) < taken_bytes;
    let mut succeeded = course.ended.map(|(_, ending)| ending.code == 0);
    let action = match tool.as_str() {
        "upload" if succeeded != Some(true) => Action::Skip(Skip::Failed),
        "exec" | "upload" if lacks_input => NO_INPUT,
        "upload" => {
            let Transfer { path, mode, archive } = decode(fields)?;
            Action::Write { path, content: course.input, mode, archive }
        }
        "download" => match decode(fields)? {
            Transfer { path, archive: true, .. } => Action::view(path),
            Transfer { path, .. } => Action::Read { path },
        },
        "exec" => {
            let mut exec: Exec = decode(fields)?;
            exec.background |=
                course.ended.is_none_or(|(ms, _)| ms.saturating_sub(LATE_END_MS) > next_ms);
            succeeded = succeeded.filter(|_| !exec.background);
            exec.action(course.input, job)
        }
        _ => Action::UNKNOWN,
    };
    Ok(Call { tool: tool.clone(), action, succeeded })
}

impl Exec {
    fn action(self, input: Vec<u8>, job: String) -> Action {
        if !self.secrets.is_empty() {
            return Action::Skip(Skip::Unplayable("its secrets were not recorded"));
        }
        let raw_argv = Vec::from_iter(self.argv.into_iter().map(|word| match word {
            Word::Text(text) => text.into_bytes(),
            Word::Bytes(bytes) => bytes,
        }));
        let line = String::from_utf8_lossy(&raw_argv.join(&b' ')).into();
        let request = ExecRequest {
            raw_argv,
            directory: self.directory.unwrap_or_default(),
            environment: self.environment,
            user: self.user.unwrap_or_default(),
            session: self.session.unwrap_or_default(),
            timeout_ms: self.timeout_ms.unwrap_or(0),
            background: self.background,
            terminal: self.terminal.then_some(TerminalSize { rows: 24, columns: 80 }),
            ..ExecRequest::default()
        };
        Action::Exec { request: request.into(), input, line, job: self.background.then_some(job) }
    }
}
