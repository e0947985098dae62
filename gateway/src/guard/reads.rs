//! Tells the reads that use POST, by their bodies, from requests that may change something. When unsure,
//! it is the second.

use graphql_parser::query::{Definition, OperationDefinition, parse_query};
use serde::{Deserialize, de::IgnoredAny};

use crate::http::Head;

const MAX_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Request {
    query: String,
    operation_name: Option<String>,
    #[serde(rename = "variables")]
    _variables: Option<IgnoredAny>,
    #[serde(rename = "extensions")]
    _extensions: Option<IgnoredAny>,
}

pub fn only_reads(head: &Head, body: &[u8]) -> bool {
    if head.place().1.ends_with("/info/lfs/objects/batch") {
        return serde_json::from_slice(body)
            .is_ok_and(|it: serde_json::Value| it["operation"] == "download");
    }
    // A server may take the query from the address instead.
    let has_other = head.target.split(['?', '&']).skip(1).any(|it| it.starts_with("query="));
    let kind = head.header("content-type").unwrap_or_default();
    head.method == "POST" && !has_other && body.len() <= MAX_BYTES && is_a_read(kind, body)
}

fn is_a_read(content_type: &str, body: &[u8]) -> bool {
    let reads = |it: &Request| has_no_mutation(&it.query, it.operation_name.as_deref());
    match body.trim_ascii_start() {
        _ if content_type.split(';').next() == Some("application/graphql") => {
            str::from_utf8(body).is_ok_and(|it| has_no_mutation(it, None))
        }
        [b'[', ..] => serde_json::from_slice::<Vec<Request>>(body)
            .is_ok_and(|it| !it.is_empty() && it.iter().all(reads)),
        _ => serde_json::from_slice(body).is_ok_and(|it| reads(&it)),
    }
}

fn has_no_mutation(document: &str, chosen: Option<&str>) -> bool {
    let Ok(document) = parse_query::<&str>(document) else { return false };
    let (mut has_chosen, mut may_change) = (false, false);
    for definition in &document.definitions {
        match definition {
            Definition::Operation(OperationDefinition::Query(it)) => {
                has_chosen |= chosen.is_some() && it.name == chosen
            }
            Definition::Operation(OperationDefinition::Mutation(it)) if it.name == chosen => {
                return false;
            }
            Definition::Operation(OperationDefinition::SelectionSet(_))
            | Definition::Fragment(_) => {}
            Definition::Operation(_) => may_change = true,
        }
    }
    has_chosen || !may_change
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_mutate_is_a_read() {
        let deep = format!(r#"{{"query": "{}"}}"#, "{a".repeat(100_000));
        for (body, expected) in [
            (r#"{"query": "{ a(b: \"mutation {\") }", "variables": {"c": 1}}"#, true),
            (r#"{"query": "query A { mutation } fragment F on T { b }"}"#, true),
            (r#"{"query": "query A { a } mutation B { b }", "operationName": "A"}"#, true),
            (r#"[{"query": "{a}"}, {"query": "{b}", "operationName": null}]"#, true),
            (r#"{"query": "query A { a } mutation B { b }", "operationName": "B"}"#, false),
            (r#"{"query": "query A { a } mutation B { b }"}"#, false),
            (r#"[{"query": "{a}"}, {"query": "mutation {b}"}]"#, false),
            (r#"{"query": "{a}", "query": "mutation {b}"}"#, false),
            (r#"{"query": "{a}", "amount": 5}"#, false),
            (r#"{"query": "DROP TABLE a"}"#, false),
            (r#"{"query": ""}"#, false),
            (r#"{"extensions": {"persistedQuery": {}}}"#, false),
            ("[]", false),
            (&deep, false),
        ] {
            assert_eq!(is_a_read("application/json", body.as_bytes()), expected, "{body:.80}");
        }
        assert!(is_a_read("application/graphql; charset=utf-8", b"{a}"));
    }
}
