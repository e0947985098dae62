//! Reads SWE-agent's `.traj` files. Each step is a turn, whose action is a line for its shell. The
//! commands of its own editor are not in the root tree, so they are played as the edits that they made.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    Action, Call, Format, Place, Shell, Skip, Trace, TraceError, Turn,
    call::DEFAULT_TIMEOUT,
    editor::Editor,
    error::{argument, decode_all, decode_raw, directory, path},
};

const DEFAULT_HOME: &str = "/testbed";
const SUBMIT: &str = "git add -A && git diff --cached";
/// How an answer of its editor starts, or what it has, if the file was changed.
const EDITED: [&str; 5] =
    ["[File: ", "File updated", "Text replaced", "File created successfully", "The file "];

#[derive(Default, Deserialize)]
struct Info {
    submission: Option<String>,
}

#[derive(Deserialize)]
struct Step {
    /// It may be null, but not missing.
    #[serde(deserialize_with = "Option::deserialize")]
    action: Option<String>,
    observation: Option<String>,
    /// An object, or in older files its JSON as text.
    #[serde(default)]
    state: Value,
}

impl Step {
    fn state(&self, field: &str) -> Option<String> {
        let parsed = self.state.as_str().and_then(|text| serde_json::from_str(text).ok());
        let text = parsed.as_ref().unwrap_or(&self.state)[field].as_str()?;
        text.starts_with('/').then(|| text.into())
    }
}

pub(super) fn read(info: Option<&RawValue>, raw: &[&RawValue]) -> Result<Trace, TraceError> {
    let bad = |cause| TraceError::Malformed(format!("info: {cause}"));
    let info: Info = info.map(decode_raw).transpose().map_err(bad)?.unwrap_or_default();
    let steps: Vec<(_, Step)> = decode_all(raw, Place::Step)?;
    let home =
        steps.iter().find_map(|(_, step)| step.state("working_dir")).unwrap_or(DEFAULT_HOME.into());
    let home = directory("working_dir", home).map_err(TraceError::Malformed)?;
    let turn = |&(place, ref step): &(Place, Step)| {
        let line = step.action.as_deref().unwrap_or_default().trim();
        let calls = (!line.is_empty()).then(|| call(line, step, &home)).transpose();
        Ok(Turn {
            place,
            wait: None,
            calls: Vec::from_iter(calls.map_err(|cause| place.broken(cause))?),
        })
    };
    let turns: Vec<_> = steps.iter().map(turn).collect::<Result<_, TraceError>>()?;
    let submits =
        turns.last().and_then(|turn| turn.calls.last()).is_some_and(|call| call.tool == "submit");
    let submission = info.submission.filter(|_| submits);
    Ok(Trace { submission, ..Trace::new(Format::SweAgent, home, Shell::Lasting, turns) })
}

fn call(line: &str, step: &Step, home: &str) -> Result<Call, String> {
    let name = line.split_whitespace().next().unwrap_or_default();
    let answer = step.observation.as_deref().unwrap_or_default().trim_start();
    let run = |script: &str| {
        argument("action", script.into())
            .map(|script| Action::Run { script, timeout: DEFAULT_TIMEOUT })
    };
    let (tool, action) = match name {
        "submit" => (name, run(SUBMIT)?),
        _ if name.starts_with("exit_") || line.starts_with("Exit due to") => {
            (name, Action::Skip(Skip::AgentOnly))
        }
        _ => match own_command(name, line, step, home) {
            Some(action) => (name, action),
            None => ("bash", run(line)?),
        },
    };
    let was_edited = EDITED.iter().any(|start| answer.starts_with(start));
    let action = action.unless_refused(!was_edited);
    let is_edit =
        matches!(action, Action::Write { .. } | Action::Edit { .. } | Action::Lines { .. });
    Ok(Call { tool: tool.into(), action, succeeded: is_edit.then_some(true) })
}

/// `None` if `name` is not one of SWE-agent's.
fn own_command(name: &str, line: &str, step: &Step, home: &str) -> Option<Action> {
    let directory = step.state("working_dir").unwrap_or_else(|| home.into());
    let words = shlex::split(line).unwrap_or_default();
    let word = |index: usize| argument("word", words.get(index)?.clone()).ok();
    let file = |index| path(&directory, "path", word(index)?).ok();
    let open = || argument("open_file", step.state("open_file")?).ok();
    let action = match name {
        "create" => file(1).map(|path| Action::write(path, "\n".into())),
        "open" | "filemap" => file(1).map(Action::view),
        "goto" | "scroll_up" | "scroll_down" => {
            Some(open().map_or(Action::Skip(Skip::Failed), Action::view))
        }
        "find_file" => word(1)
            .map(|name| Action::glob(file(2).unwrap_or(directory.clone()), format!("**/{name}"))),
        "search_dir" => {
            word(1).map(|term| Action::search(file(2).unwrap_or(directory.clone()), term))
        }
        "search_file" => {
            file(2).or_else(open).zip(word(1)).map(|(path, term)| Action::search(path, term))
        }
        "edit" => open().and_then(|path| {
            let all = word(3).is_some_and(|all| all.eq_ignore_ascii_case("true"));
            by_lines(line, &path).or_else(|| Some(Action::replace(path, word(1)?, word(2)?, all)))
        }),
        "insert" => open().zip(word(1)).map(|(path, text)| {
            let keep = word(2).and_then(|line| line.parse().ok()).unwrap_or(usize::MAX);
            Action::Lines { path, keep, drop: 0, text }
        }),
        "str_replace_editor" => editor(&words).and_then(|editor| editor.action(&directory).ok()),
        _ => return None,
    };
    Some(action.unwrap_or(Action::Skip(Skip::Unplayable("its arguments are not understood"))))
}

/// `edit FIRST:LAST`, the new lines, and `end_of_edit`.
fn by_lines(action: &str, path: &str) -> Option<Action> {
    let (head, text) = action.strip_suffix("end_of_edit")?.split_once('\n')?;
    let (first, last) = head.split_whitespace().nth(1)?.split_once(':')?;
    let (keep, last) = (first.parse::<usize>().ok()?.checked_sub(1)?, last.parse::<usize>().ok()?);
    Some(Action::Lines {
        path: path.into(),
        keep,
        drop: last.saturating_sub(keep),
        text: text.into(),
    })
}

fn editor(words: &[String]) -> Option<Editor> {
    let [_, command, path, options @ ..] = words else { return None };
    let option = |name: &str| Some(options.chunks(2).find(|pair| pair[0] == name)?.get(1)?.clone());
    Some(Editor {
        command: command.clone(),
        path: path.clone(),
        file_text: option("--file_text"),
        old_str: option("--old_str"),
        new_str: option("--new_str"),
        insert_line: option("--insert_line").and_then(|line| line.parse().ok()),
    })
}
