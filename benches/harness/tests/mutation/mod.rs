//! A seeded fuzzer. It alters a trace's values or its bytes; reading the result may fail, but not panic.

use fastrand::Rng;
use serde_json::{Value, json};
use turnpoint_harness::trace::Trace;

/// With `TURNPOINT_TEST_LONG`, a hundred times as many.
pub fn fuzz(sample: &[u8], rounds: u64) {
    let rounds =
        if std::env::var_os("TURNPOINT_TEST_LONG").is_some() { 100 * rounds } else { rounds };
    let documents: Vec<Value> =
        serde_json::Deserializer::from_slice(sample).into_iter().map(Result::unwrap).collect();
    for seed in 0..rounds {
        let (mut rng, mut documents) = (Rng::with_seed(seed), documents.clone());
        for _ in 0..rng.usize(1..8) {
            let index = rng.usize(..documents.len());
            mutate(&mut documents[index], &mut rng);
        }
        let mut bytes =
            String::from_iter(documents.iter().map(|it| format!("{it}\n"))).into_bytes();
        match (rng.usize(..8), rng.usize(..bytes.len())) {
            (0, at) => bytes.truncate(at),
            (1, at) => bytes[at] = rng.u8(..),
            _ => {}
        }
        let read = std::panic::catch_unwind(|| match Trace::parse(&bytes) {
            Ok(trace) => assert!(!trace.turns.is_empty() && trace.home.starts_with('/')),
            Err(error) => assert!((1..600).contains(&error.to_string().chars().count()), "{error}"),
        });
        assert!(read.is_ok(), "with seed {seed}");
    }
}

fn mutate(value: &mut Value, rng: &mut Rng) {
    let (is_leaf, pick) = (rng.usize(..12) == 0, rng.usize(..));
    match value {
        Value::Array(items) if !items.is_empty() => match (pick % items.len(), rng.usize(..20)) {
            (index, 0) => _ = items.remove(index),
            (index, 1) => items.push(items[index].clone()),
            (index, 2) => items.swap(0, index),
            (index, _) => mutate(&mut items[index], rng),
        },
        Value::Object(fields) if !fields.is_empty() => {
            let key = fields.keys().nth(pick % fields.len()).unwrap().clone();
            if is_leaf { _ = fields.remove(&key) } else { mutate(&mut fields[&key], rng) }
        }
        Value::String(text) if rng.bool() => {
            let at = text.floor_char_boundary(pick % (text.len() + 1));
            let insert = ["\0", "\n", "'", "é", ":", "99999999999999999999", &"x".repeat(999)]
                .map(String::from);
            if rng.bool() {
                text.truncate(at)
            } else {
                text.insert_str(at, rng.choice(&insert).unwrap())
            }
        }
        _ => {
            let odd = json!([null, true, -1, 0, 1, 2, u64::MAX, i64::MIN, 1e308, -0.5, "", "/", [], [[]], {}, {"": {}}]);
            *value = rng.choice(odd.as_array().unwrap()).unwrap().clone();
        }
    }
}
