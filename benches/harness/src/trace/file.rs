//! Loads a trace's file and works out its format.

use std::{borrow::Cow, fs::File, io::Read, path::Path};

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use serde_path_to_error::Segment;

use super::{Place, Trace, TraceError, atif, excerpt, mini_swe};

pub const MAX_TRACE_BYTES: u64 = 256 << 20;

/// The top-level fields of every format that we know. Steps and messages are left as text, to be
/// decoded one at a time: that bounds memory, and lets an error name the one at fault.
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
    trajectory: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct ListItem {
    action: Option<IgnoredAny>,
    observation: Option<IgnoredAny>,
    source: Option<IgnoredAny>,
    step_id: Option<IgnoredAny>,
}

impl Trace {
    pub fn read(path: &Path) -> Result<Self, TraceError> {
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_TRACE_BYTES {
            return Err(TraceError::TooLarge);
        }
        // A pipe has no length to check.
        let mut bytes = Vec::new();
        if file.take(MAX_TRACE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_TRACE_BYTES {
            return Err(TraceError::TooLarge);
        }
        Self::parse(&bytes)
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, TraceError> {
        let text = text(bytes)?;
        let text = text.trim_start_matches('\u{feff}');
        let trace = match text.trim_start().chars().next() {
            None => Err(TraceError::Empty),
            Some('{') => from_object(json(text)?),
            Some('[') => Err(name_list(json(text)?)),
            Some(_) => Err(other(&format!("not JSON (it starts {:?})", excerpt(text, 30)))),
        }?;
        if trace.turns.is_empty() {
            return Err(TraceError::NoTurns);
        }
        let unknown: Vec<_> = trace.unknown_tools().into_keys().collect();
        if !unknown.is_empty() && !trace.turns.iter().any(|turn| turn.reaches_sandbox()) {
            return Err(TraceError::NoKnownTools(excerpt(&unknown.join(", "), 120)));
        }
        Ok(trace)
    }
}

fn other(format: &str) -> TraceError {
    TraceError::OtherFormat(format.to_owned())
}

fn text(bytes: &[u8]) -> Result<Cow<'_, str>, TraceError> {
    match bytes {
        [0x1f, 0x8b, ..] => Err(other("a gzip file, which must be unpacked first")),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Err(other("a zstd file, which must be unpacked first")),
        [b'P', b'K', 3, 4, ..] => Err(other("a zip archive, which must be unpacked first")),
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => str::from_utf8(bytes).map(Cow::from).map_err(|error| {
            let breaks = bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n');
            TraceError::NotText { line: breaks.count() + 1 }
        }),
    }
}

/// What a redirection in Windows PowerShell writes.
fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Cow<'static, str>, TraceError> {
    let mut text = String::new();
    for c in char::decode_utf16(bytes.as_chunks().0.iter().map(|&pair| unit(pair))) {
        match c {
            Ok(c) => text.push(c),
            Err(_) => return Err(TraceError::NotText { line: text.matches('\n').count() + 1 }),
        }
    }
    Ok(text.into())
}

fn json<'a, T: Deserialize<'a>>(text: &'a str) -> Result<T, TraceError> {
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(explain)?;
    if let Err(error) = parser.end() {
        let values = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
        return Err(match values.take(2).flatten().count() {
            2 => other("JSON Lines, or several JSON documents in one file"),
            _ => TraceError::Malformed(format!("it is not valid JSON: {error}")),
        });
    }
    Ok(value)
}

fn explain(error: serde_path_to_error::Error<serde_json::Error>) -> TraceError {
    let inner = error.inner();
    let cause = match (inner.is_eof(), inner.is_syntax()) {
        (true, _) => format!("the file is cut short: {inner}"),
        (_, true) => format!("not valid JSON: {inner}"),
        _ => excerpt(&error.to_string(), 200),
    };
    let mut path = error.path().iter();
    let (Some(Segment::Map { key }), Some(Segment::Seq { index })) = (path.next(), path.next())
    else {
        return TraceError::Malformed(cause);
    };
    match key.as_str() {
        "steps" => Place::Step(*index as u64 + 1).broken(cause),
        "messages" => Place::Message(*index as u64 + 1).broken(cause),
        _ => TraceError::Malformed(cause),
    }
}

fn from_object(top: Top<'_>) -> Result<Trace, TraceError> {
    let missing = |field| TraceError::Malformed(format!("it has no `{field}`"));
    match (top.schema_version.as_deref(), top.trajectory_format.as_deref()) {
        (Some(version), _) if version.starts_with("ATIF-v1.") => {
            atif::read(top.agent, &top.steps.ok_or_else(|| missing("steps"))?)
        }
        (_, Some("mini-swe-agent-1")) => {
            mini_swe::read(top.info, &top.messages.ok_or_else(|| missing("messages"))?)
        }
        (_, Some(name)) | (Some(name), _) => {
            Err(other(&format!("in the format {:?}", excerpt(name, 40))))
        }
        _ if top.trajectory.is_some() => Err(other("a SWE-agent trajectory")),
        _ if top.steps.is_some() => Err(other("a list of steps with no `schema_version`")),
        _ if top.messages.is_some() => Err(other("a chat log with no `trajectory_format`")),
        _ => Err(other("JSON of an unknown kind")),
    }
}

fn name_list(items: Vec<&RawValue>) -> TraceError {
    match items.first().and_then(|item| serde_json::from_str(item.get()).ok()) {
        Some(ListItem { step_id: Some(_), .. }) => {
            other("a list of steps with no `schema_version`")
        }
        Some(ListItem { source: Some(_), action, observation, .. })
            if action.is_some() || observation.is_some() =>
        {
            other("an OpenHands event log")
        }
        _ => other("a JSON list, not one trace"),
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
            (b"{}\n{}\n", "JSON Lines"),
            (b"{} }", "not valid JSON: trailing characters"),
            (br#"{"trajectory": []}"#, "SWE-agent"),
            (br#"[{"source": "user", "action": "message"}]"#, "OpenHands"),
            (br#"{"schema_version": "ATIF-v2.0", "steps": []}"#, "ATIF-v2.0"),
            (br#"{"trajectory_format": "mini-swe-agent-1.1"}"#, "mini-swe-agent-1.1"),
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
    fn a_file_past_the_limit_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(MAX_TRACE_BYTES + 1).unwrap();
        assert!(matches!(Trace::read(file.path()), Err(TraceError::TooLarge)));
    }
}
