//! A request's conversation as plain text, for the message log.

use serde_json::Value;
use turnpoint_model::{Digest, MODEL_ROLE, Message};

/// Those that hold what was said, in the order in which they are shown.
const FIELDS: [&str; 9] = [
    "text",
    "refusal",
    "content",
    "tool_calls",
    "function",
    "name",
    "arguments",
    "input",
    "output",
];

/// Images, signatures and the marks for a provider's cache are left out.
pub fn text_of(value: &Value) -> String {
    let parts = match value {
        Value::String(text) => return text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(text_of)),
        Value::Object(fields) => {
            let known = FIELDS.iter().filter_map(|&name| Some((name, fields.get(name)?)));
            let shown = |(name, field): (_, &Value)| match name {
                "input" if field.is_object() => field.to_string(),
                _ => text_of(field),
            };
            known.map(shown).collect()
        }
        _ => Vec::new(),
    };
    Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty())).join("\n")
}

/// A reply has the place that it will have when it comes back in the next request.
pub fn of(request: &Value, reply: String) -> Vec<Message> {
    let preamble = ["system", "instructions"].map(|name| ("system", text_of(&request[name])));
    let items = ["messages", "input"].iter().flat_map(|&name| match &request[name] {
        Value::Array(items) => items.iter().map(|it| (role(it), text_of(it))).collect(),
        Value::String(text) => vec![("user", text.clone())],
        _ => Vec::new(),
    });
    let mut place = Digest::of(request["previous_response_id"].to_string().as_bytes());
    let mut messages = Vec::<Message>::new();
    for (role, text) in preamble.into_iter().filter(|it| !it.1.is_empty()).chain(items) {
        match messages.last_mut().filter(|last| role == MODEL_ROLE && last.role == role) {
            Some(last) => last.text.extend(["\n", &text]),
            None => messages.push(Message::after(&mut place, role, text)),
        }
    }
    messages.push(Message::after(&mut place, MODEL_ROLE, reply));
    messages
}

fn role(item: &Value) -> &str {
    let is_output = item["type"].as_str().is_some_and(|kind| kind.ends_with("_output"));
    item["role"].as_str().unwrap_or(if is_output { "tool" } else { MODEL_ROLE })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_longer_conversation_starts_with_the_places_of_the_shorter() {
        let first = of(&json!({"instructions": "Be brief", "input": "List"}), "ls".into());
        let input = json!([
            {"role": "user", "content": [{"type": "input_text", "text": "List", "cache_control": {}}]},
            {"type": "reasoning"},
            {"type": "function_call", "name": "ls", "arguments": "{}"},
            {"type": "function_call_output", "output": "a b"},
        ]);
        let second = of(&json!({"instructions": "Be brief", "input": input}), "Two".into());
        assert!(first.iter().zip(&second).all(|(one, other)| one.place == other.place));
        let shown =
            Vec::from_iter(second.iter().map(|it| format!("{}: {}", it.role, it.text.trim())));
        assert_eq!(
            shown,
            ["system: Be brief", "user: List", "assistant: ls\n{}", "tool: a b", "assistant: Two"]
        );
    }
}
