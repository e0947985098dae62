//! Works out a trace's format from its content.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, value::RawValue};
use serde_path_to_error::Segment;

use super::{
    Place, Trace, TraceError, atif, claude, excerpt, journal, mini_swe, openhands, swe_agent, text,
};

/// The top-level fields of every format that is one object. Lists are left as text, to be decoded an
/// item at a time: that bounds memory, and lets an error name the one at fault.
#[derive(Deserialize)]
struct Top<'a> {
    schema_version: Option<String>,
    #[serde(borrow)]
    agent: Option<&'a RawValue>,
    #[serde(borrow)]
    steps: Option<Vec<&'a RawValue>>,
    trajectory_format: Option<String>,
    #[serde(borrow)]
    info: Option<&'a RawValue>,
    #[serde(borrow)]
    messages: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    trajectory: Option<Vec<&'a RawValue>>,
    #[serde(borrow)]
    history: Option<Vec<&'a RawValue>>,
}

type Reader = fn(&[&RawValue]) -> Result<Trace, TraceError>;

impl Trace {
    pub fn read(path: &Path) -> Result<Self, TraceError> {
        Self::parse(&text::load(path)?)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, TraceError> {
        let text = text::decode(bytes)?;
        let text = text.trim_start_matches('\u{feff}');
        let first = text.trim_start().chars().next().ok_or(TraceError::Empty)?;
        if !matches!(first, '{' | '[') {
            return Err(other(&format!("not JSON (it starts {:?})", excerpt(text, 30))));
        }
        text::check_shape(text)?;
        let documents = documents(text);
        let trace = match documents {
            Ok(lines) if lines.len() > 1 => from_list(&lines),
            Err(error @ TraceError::Broken { place: Place::Entry(2..), .. }) => Err(error),
            _ if first == '[' => from_list(&json::<Vec<_>>(text)?),
            documents => from_object(json(text)?, &documents?),
        }?;
        if trace.turns.is_empty() {
            return Err(TraceError::NoTurns);
        }
        let left_out = Vec::from_iter(
            trace.unplayable().into_keys().map(|(tool, why)| format!("{tool} ({why})")),
        );
        if !left_out.is_empty() && !trace.turns.iter().any(|turn| turn.reaches_sandbox()) {
            return Err(TraceError::NothingToPlay(excerpt(&left_out.join(", "), 200)));
        }
        Ok(trace)
    }
}

fn other(format: &str) -> TraceError {
    TraceError::OtherFormat(format.to_owned())
}

/// One, or those of JSON Lines.
fn documents(text: &str) -> Result<Vec<&RawValue>, TraceError> {
    let documents = (1..).zip(serde_json::Deserializer::from_str(text).into_iter());
    documents
        .map(|(number, it)| it.map_err(|error| Place::Entry(number).broken(syntax(&error))))
        .collect()
}

fn json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, TraceError> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(explain)
}

fn syntax(error: &serde_json::Error) -> String {
    format!("{}: {error}", if error.is_eof() { "the file is cut short" } else { "not valid JSON" })
}

fn explain(error: serde_path_to_error::Error<serde_json::Error>) -> TraceError {
    let cause = match error.inner() {
        inner if inner.is_data() => excerpt(&error.to_string(), 200),
        inner => syntax(inner),
    };
    let place = match Vec::from_iter(error.path().iter().take(2))[..] {
        [Segment::Seq { index }, ..] => Place::Entry(*index as u64 + 1),
        [Segment::Map { key }, Segment::Seq { index }] if key == "messages" => {
            Place::Message(*index as u64 + 1)
        }
        [Segment::Map { key }, Segment::Seq { index }] if key == "steps" || key == "trajectory" => {
            Place::Step(*index as u64 + 1)
        }
        _ => return TraceError::Malformed(cause),
    };
    place.broken(cause)
}

/// `whole` is the same object, as a list of one line.
fn from_object(top: Top<'_>, whole: &[&RawValue]) -> Result<Trace, TraceError> {
    let missing = |field| TraceError::Malformed(format!("it has no `{field}`"));
    match (top.schema_version.as_deref(), top.trajectory_format.as_deref()) {
        (Some(version), _) if version.starts_with("ATIF-v1.") => {
            atif::read(top.agent, &top.steps.ok_or_else(|| missing("steps"))?)
        }
        (_, Some("mini-swe-agent-1" | "mini-swe-agent-1.1")) => {
            mini_swe::read(top.info, &top.messages.ok_or_else(|| missing("messages"))?)
        }
        (_, Some(name)) | (Some(name), _) => {
            Err(other(&format!("in the format {:?}", excerpt(name, 40))))
        }
        _ if top.steps.is_some() => Err(other("a list of steps with no `schema_version`")),
        _ if top.messages.is_some() => Err(other("a chat log with no `trajectory_format`")),
        _ => {
            let inner = top.trajectory.as_deref().or(top.history.as_deref());
            match (inner.and_then(reader_of), &top.trajectory) {
                (Some(read), _) => read(inner.unwrap_or_default()),
                (None, Some(steps)) => swe_agent::read(top.info, steps),
                (None, None) => {
                    reader_of(whole).ok_or_else(|| other("JSON of an unknown kind"))?(whole)
                }
            }
        }
    }
}

fn from_list(items: &[&RawValue]) -> Result<Trace, TraceError> {
    let unknown = || match first_of(items) {
        first if first.get("step_id").is_some() => {
            other("a list of steps with no `schema_version`")
        }
        first if first.get("history").is_some() => {
            other("several runs in one file, which must be split first")
        }
        _ => other("a list of an unknown kind"),
    };
    reader_of(items).ok_or_else(unknown)?(items)
}

fn first_of(items: &[&RawValue]) -> Value {
    items.first().and_then(|item| serde_json::from_str(item.get()).ok()).unwrap_or_default()
}

fn reader_of(items: &[&RawValue]) -> Option<Reader> {
    let first = first_of(items);
    let has = |field| first.get(field).is_some();
    match () {
        () if has("source") && (has("action") || has("observation")) => Some(openhands::read),
        () if has("kind") && has("detail") => Some(journal::read),
        () if first["type"].is_string() => Some(claude::read),
        () => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SCRIPTED: &str = r#"{
"schema_version": "ATIF-v1.7",
"steps": [
  {"source": "agent"},
  {"source": "agent", "tool_calls": [{"function_name": "Bash", "arguments": {"command": "echo é"}}]}
]}"#;

    #[test]
    fn how_a_file_was_saved_makes_no_difference() {
        let marked = format!("\u{feff}{SCRIPTED}");
        let variants: [Vec<u8>; 6] = [
            marked.clone().into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            SCRIPTED.replace('\n', "\r\n").into(),
            format!("\n\n{}\n\n", SCRIPTED.replace('\n', "\n\n")).into(),
            SCRIPTED.replace('{', r#"{"later": [1, {}], "#).into(),
        ];
        let clean = Trace::parse(SCRIPTED.as_bytes()).unwrap();
        for variant in variants {
            assert_eq!(Trace::parse(&variant).unwrap(), clean);
        }
    }

    #[test]
    fn a_refusal_names_the_format_or_the_fault() {
        let cut_short = &SCRIPTED.as_bytes()[..SCRIPTED.len() - 30];
        let table: [(&[u8], &str); 13] = [
            (b" \n", "the file is empty"),
            (b"hello", "not JSON"),
            (b"\x1f\x8b\x08", "gzip"),
            (b"{\n\"a\": \"\xe9\"}", "line 2 is not UTF-8"),
            (b"{}\n{}\n", "a list of an unknown kind"),
            (b"{} }", "entry 2: not valid JSON"),
            (b"{\"type\": \"system\"}\n{\"type\": \"ass", "entry 2: the file is cut short"),
            (br#"[{"step_id": 1}]"#, "no `schema_version`"),
            (br#"{"schema_version": "ATIF-v2.0", "steps": []}"#, "ATIF-v2.0"),
            (br#"{"trajectory_format": "mini-swe-agent-2"}"#, "mini-swe-agent-2"),
            (br#"{"schema_version": "ATIF-v1.7"}"#, "it has no `steps`"),
            (br#"{"schema_version": "ATIF-v1.7", "steps": []}"#, "no turn"),
            (cut_short, "step 2: the file is cut short"),
        ];
        for (bytes, expected) in table {
            let error = Trace::parse(bytes).unwrap_err().to_string();
            assert!(error.contains(expected), "{error:?} lacks {expected:?}");
        }
    }

    #[test]
    fn nesting_is_limited_but_not_in_strings() {
        let with = |extra: String| {
            Trace::parse(SCRIPTED.replacen('{', &format!("{{\n\"x\": {extra},"), 1).as_bytes())
        };
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(with(nested(99)).is_ok() && with(format!(r#""\"{}""#, "[".repeat(500))).is_ok());
        assert!(matches!(with(nested(100)), Err(TraceError::TooDeep { line: 2 })));
    }

    #[test]
    fn a_file_past_the_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(text::MAX_TRACE_BYTES + 1).unwrap();
        assert!(matches!(Trace::read(file.path()), Err(TraceError::TooLarge)));
    }
}
