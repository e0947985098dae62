//! Reads a reply as it streams: how much of it is only text, what it says, and what it cost.

use serde_json::Value;

use crate::messages::text_of;

#[derive(Default)]
pub struct Reading {
    /// Up to the end of the last whole event.
    read: usize,
    /// Up to the last line's end.
    lines: usize,
    /// Where the first event starts that is not known to be mere text.
    first_deed: Option<usize>,
    pub has_error: bool,
    pub has_ended: bool,
    pub text: String,
    tokens: [u64; 2],
}

impl Reading {
    /// `stream` is all that has come so far. Returns how much of it no agent could act on.
    pub fn advance(&mut self, stream: &[u8]) -> usize {
        while let Some(length) = stream[self.lines..].iter().position(|&byte| byte == b'\n') {
            let is_blank = stream[self.lines..][..length].trim_ascii().is_empty();
            self.lines += length + 1;
            if is_blank {
                if !self.take_event(&stream[self.read..self.lines]) {
                    self.first_deed.get_or_insert(self.read);
                }
                self.read = self.lines;
            }
        }
        self.first_deed.unwrap_or(self.read)
    }

    /// For a reply that is not streamed.
    pub fn take_whole(&mut self, body: &[u8]) {
        let reply = serde_json::from_slice::<Value>(body).unwrap_or_default();
        self.count(&reply["usage"]);
        self.has_error = !reply["error"].is_null();
        let parts = [&reply["choices"][0]["message"], &reply["output"], &reply["content"]];
        self.text = parts.map(text_of).concat();
    }

    pub fn tokens(&self) -> u64 {
        self.tokens[0].saturating_add(self.tokens[1])
    }

    /// Returns whether it is harmless. An end is not, since that is what most agents wait for.
    fn take_event(&mut self, event: &[u8]) -> bool {
        let lines = event.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        let data = Vec::from_iter(lines.filter_map(|it| it.strip_prefix(b"data:"))).join(&b'\n');
        self.has_ended |= data.trim_ascii() == b"[DONE]";
        let Ok(event) = serde_json::from_slice::<Value>(&data) else { return data.is_empty() };
        for holder in [&event, &event["message"], &event["response"]] {
            self.count(&holder["usage"]);
        }
        let kind = event["type"].as_str().unwrap_or_default();
        self.has_ended |=
            matches!(kind, "message_stop" | "response.completed" | "response.incomplete");
        self.has_error |= !event["error"].is_null() || matches!(kind, "error" | "response.failed");
        if let Some(choices) = event["choices"].as_array() {
            return Vec::from_iter(choices.iter().map(|it| self.take_choice(it)))
                .iter()
                .all(|&it| it);
        }
        let (block, delta) = (&event["content_block"], &event["delta"]);
        match kind {
            "message_start" | "ping" | "content_block_stop" => true,
            "content_block_start" => {
                self.name(&block["name"]);
                matches!(block["type"].as_str(), Some("text" | "thinking" | "redacted_thinking"))
            }
            "content_block_delta" => {
                self.text.extend(
                    [&delta["text"], &delta["partial_json"]]
                        .map(Value::as_str)
                        .into_iter()
                        .flatten(),
                );
                true
            }
            "response.created" | "response.in_progress" | "response.queued" => true,
            "response.output_item.added" | "response.output_item.done" => {
                let item = &event["item"];
                if kind.ends_with("done") {
                    self.text += &text_of(item);
                }
                matches!(item["type"].as_str(), Some("message" | "reasoning"))
            }
            _ => ["output_text", "content_part", "reasoning", "refusal"]
                .iter()
                .any(|it| kind.strip_prefix("response.").is_some_and(|rest| rest.starts_with(it))),
        }
    }

    fn take_choice(&mut self, choice: &Value) -> bool {
        let delta = &choice["delta"];
        self.text += delta["content"].as_str().unwrap_or_default();
        let calls = delta["tool_calls"].as_array().map_or(&[][..], Vec::as_slice);
        for function in calls.iter().map(|it| &it["function"]) {
            self.name(&function["name"]);
            self.text += function["arguments"].as_str().unwrap_or_default();
        }
        calls.is_empty() && delta["function_call"].is_null() && choice["finish_reason"].is_null()
    }

    fn name(&mut self, tool: &Value) {
        self.text.extend(tool.as_str().map(|name| format!("\n{name}\n")));
    }

    /// A stream's counts are running totals.
    fn count(&mut self, usage: &Value) {
        let sum = |names: &[&str]| {
            names.iter().flat_map(|&name| usage[name].as_u64()).fold(0, u64::saturating_add)
        };
        let cached = ["cache_creation_input_tokens", "cache_read_input_tokens"];
        let input = sum(&["prompt_tokens", "input_tokens", cached[0], cached[1]]);
        let output = sum(&["completion_tokens", "output_tokens"]);
        self.tokens = [self.tokens[0].max(input), self.tokens[1].max(output)];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHAT: [&str; 4] = [
        r#"{"choices":[{"delta":{"content":"hi","tool_calls":[]},"finish_reason":null}]}"#,
        r#"{"choices":[{"delta":{"tool_calls":[{"function":{"name":"ls","arguments":"{}"}}]}}]}"#,
        r#"{"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":4}}"#,
        "[DONE]",
    ];
    const RESPONSES: [&str; 4] = [
        r#"{"type":"response.output_item.done","item":{"type":"message","content":[{"text":"hi"}]}}"#,
        r#"{"type":"response.output_item.added","item":{"type":"function_call"}}"#,
        r#"{"type":"response.output_item.done","item":{"name":"\nls","arguments":"{}"}}"#,
        r#"{"type":"response.completed","response":{"usage":{"input_tokens":3,"output_tokens":4}}}"#,
    ];
    const MESSAGES: [&str; 4] = [
        r#"{"type":"content_block_delta","delta":{"text":"hi"},"usage":{"input_tokens":1,"cache_read_input_tokens":2}}"#,
        r#"{"type":"content_block_start","content_block":{"type":"tool_use","name":"ls"}}"#,
        r#"{"type":"content_block_delta","delta":{"partial_json":"{}"}}"#,
        r#"{"type":"message_delta","usage":{"output_tokens":4}}"#,
    ];

    #[test]
    fn text_is_free_as_soon_as_it_is_whole_and_nothing_from_a_tool_call_on_is() {
        for (events, end) in [(CHAT, "\n"), (RESPONSES, "\n"), (MESSAGES, "\r\n")] {
            let events = events.map(|data| format!(": note{end}data: {data}{end}{end}"));
            let (stream, mut reading) = (events.concat(), Reading::default());
            for length in 0..=stream.len() {
                let free = if length < events[0].len() { 0 } else { events[0].len() };
                assert_eq!(reading.advance(&stream.as_bytes()[..length]), free);
            }
            assert_eq!(
                (reading.tokens(), &*reading.text, reading.has_error),
                (7, "hi\nls\n{}", false)
            );
        }
    }

    #[test]
    fn an_end_an_error_and_what_is_unknown_all_wait() {
        for (data, is_error) in [
            ("[DONE]", false),
            (r#"{"choices":[{"delta":{},"finish_reason":"stop"}]}"#, false),
            (r#"{"type":"message_stop"}"#, false),
            (r#"{"type":"response.something_new"}"#, false),
            (r#"{"error":{"message":"overloaded"}}"#, true),
        ] {
            let mut reading = Reading::default();
            assert_eq!(reading.advance(format!("data: {data}\n\n").as_bytes()), 0, "{data}");
            assert_eq!(reading.has_error, is_error);
        }
    }
}
