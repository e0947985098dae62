//! Declarations, approvals, routes and decisions.

use std::collections::BTreeMap;

use serde_json::{Value, value::RawValue};
use turnpoint_catalog::unix_ms;
use turnpoint_model::{
    AgentId, Approval, Compensation, Decision, Digest, EffectId, EffectKind, EffectRoute, Intent,
    Question,
};
use turnpoint_proto::v1;

use super::{
    note,
    oversight::{WEEK_MS, word},
    require,
};
use crate::{Error, Result, api::effects, requests::Stamp};

const MAX_TEXT_BYTES: usize = 64 << 10;
const MAX_RESULT_BYTES: usize = 16 << 20;

pub fn intent(request: v1::DeclareRequest, agent: AgentId) -> Result<Intent> {
    let v1::DeclareRequest { key, approval, request_id, .. } = request;
    Stamp::of(&request_id, &())?;
    word(&key)?;
    let (group, arguments) = (group(request.group)?, arguments(request.arguments)?);
    let compensation = request.compensation.map(compensation).transpose()?;
    let kind = match (v1::EffectKind::try_from(request.kind), &compensation) {
        (Ok(v1::EffectKind::Read), None) => Ok(EffectKind::Read),
        (Ok(v1::EffectKind::Idempotent), _) => Ok(EffectKind::Idempotent),
        (Ok(v1::EffectKind::Compensable), Some(_)) => Ok(EffectKind::Compensable),
        (Ok(v1::EffectKind::Irreversible | v1::EffectKind::Unspecified), None) => {
            Ok(EffectKind::Irreversible)
        }
        (Ok(v1::EffectKind::Guarded) | Err(_), _) => {
            Err("an effect is a read, idempotent, compensable or irreversible")
        }
        (_, None) => Err("a compensable effect needs a compensation"),
        (_, Some(_)) => Err("only a compensable or idempotent effect has a compensation"),
    };
    let kind = kind.map_err(|why| Error::Invalid(why.into()))?;
    let fingerprint =
        Digest::of(serde_json::json!([kind, group, arguments]).to_string().as_bytes());
    approval.as_deref().map(word).transpose()?;
    Ok(Intent {
        kind,
        group,
        key,
        arguments,
        fingerprint,
        agent,
        compensation,
        approval,
        request_id,
    })
}

pub fn approval(request: v1::ApproveRequest) -> Result<Approval> {
    Ok(Approval {
        group: group(request.group)?,
        arguments: arguments(request.arguments)?,
        expires_unix_ms: request.lifetime_ms.map(|ms| unix_ms().saturating_add(ms)),
        note: note(request.note)?,
        spent_on: None,
    })
}

pub fn result(bytes: Vec<u8>) -> Result<Vec<u8>> {
    require(bytes.len() <= MAX_RESULT_BYTES, || "an effect's result may have up to 16 MiB".into())
        .map(|()| bytes)
}

pub fn route(number: i32) -> Result<Option<EffectRoute>> {
    match v1::EffectRoute::try_from(number) {
        Ok(v1::EffectRoute::Unspecified) => Ok(None),
        Ok(v1::EffectRoute::Replay) => Ok(Some(EffectRoute::Replay)),
        Ok(v1::EffectRoute::Accept) => Ok(Some(EffectRoute::Accept)),
        Ok(v1::EffectRoute::Compensate) => Ok(Some(EffectRoute::Compensate)),
        Err(_) => Err(Error::Invalid(format!("{number} is no route"))),
    }
}

pub fn route_of_a_fork(number: i32) -> Result<Option<EffectRoute>> {
    let route = route(number)?;
    require(route != Some(EffectRoute::Compensate), || {
        "a fork cannot compensate, since its source still counts on those effects".into()
    })
    .map(|()| route)
}

pub fn decision(question: &Question, number: i32, effect: Option<u64>) -> Result<Decision> {
    let choices = question.choices();
    match (choices.iter().find(|it| effects::decision(**it) as i32 == number), effect.map(EffectId))
    {
        (Some(Decision::Same(_)), Some(effect)) if question.effects().contains(&effect) => {
            Ok(Decision::Same(Some(effect)))
        }
        (Some(&decision), None) => Ok(decision),
        (Some(_), Some(_)) => Err(Error::Invalid(
            "only `same` takes an effect, and it must be one of the escalation's".into(),
        )),
        (None, _) => {
            let names =
                Vec::from_iter(choices.iter().map(|it| it.name().replace('_', "-"))).join(", ");
            Err(Error::Invalid(format!("this escalation needs one of these decisions: {names}")))
        }
    }
}

fn group(name: String) -> Result<String> {
    (!name.is_empty()).then(|| word(&name)).transpose().map(|_| name)
}

fn compensation(given: v1::Compensation) -> Result<Compensation> {
    let v1::Compensation { script, attempts, backoff_ms, timeout_ms } = given;
    require(!script.trim().is_empty() && is_text(&script), || {
        "a compensation must be a script of up to 64 KiB".into()
    })?;
    let (attempts, backoff_ms, timeout_ms) =
        (attempts.unwrap_or(5), backoff_ms.unwrap_or(1000), timeout_ms.unwrap_or(600_000));
    require((1..=1000).contains(&attempts), || {
        "a compensation may have 1 to 1,000 attempts".into()
    })?;
    require([backoff_ms, timeout_ms].iter().all(|it| (1..=WEEK_MS).contains(it)), || {
        "a compensation's times must be from 1 ms to a week".into()
    })?;
    Ok(Compensation { script, attempts, backoff_ms, timeout_ms })
}

fn is_text(text: &str) -> bool {
    text.len() <= MAX_TEXT_BYTES && !text.contains('\0')
}

fn arguments(text: String) -> Result<String> {
    require(is_text(&text), || {
        "an effect's arguments may have up to 64 KiB, and no zero byte".into()
    })?;
    // Reading it as a value first bounds its depth.
    let json = text.trim_start_matches('\u{feff}').trim();
    Ok(if serde_json::from_str::<Value>(json).is_ok() { canonical(json) } else { text })
}

/// Numbers stay as they were written, since two long ones may be the same float.
fn canonical(json: &str) -> String {
    if let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(json) {
        let fields = fields
            .into_iter()
            .map(|(name, it)| format!("{}:{}", Value::from(name), canonical(it.get())));
        format!("{{{}}}", Vec::from_iter(fields).join(","))
    } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json) {
        format!("[{}]", Vec::from_iter(items.iter().map(|it| canonical(it.get()))).join(","))
    } else {
        serde_json::from_str::<String>(json)
            .map_or(json.into(), |text| Value::from(text).to_string())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_spelling_of_json_is_lost() {
        for (given, expected) in [
            ("\u{feff}{ \"b\": [1, \"\\u00e9\"],\r\n \"a\": {} }\r\n", r#"{"a":{},"b":[1,"é"]}"#),
            ("[100000000000000000000001, 1.0]", "[100000000000000000000001,1.0]"),
            (" pay  5", " pay  5"),
        ] {
            assert_eq!(super::arguments(given.into()).unwrap(), expected);
        }
    }
}
