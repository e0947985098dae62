//! Policies, layers, references and notes.

use std::collections::{BTreeMap, BTreeSet};

use turnpoint_model::{Authority, Remedy, Symptom, Watch, excerpt};
use turnpoint_proto::v1;

use super::{name, require};
use crate::{Error, Result};

const MAX_OF_EACH: usize = 256;
const MAX_WORD_BYTES: usize = 1024;
const MAX_NOTE_BYTES: usize = 64 << 10;
const VALIDATION_TIMEOUT_MS: u64 = 600_000;
pub const WEEK_MS: u64 = 7 * 24 * 3600 * 1000;

pub fn authority(given: v1::Authority) -> Result<Authority> {
    let v1::Authority { required, validations, validation_timeout_ms, max_back } = given;
    let required = required
        .iter()
        .chain(validations.keys())
        .map(|it| name(it))
        .collect::<Result<BTreeSet<_>>>()?;
    require(required.len() <= MAX_OF_EACH, || {
        format!("a sandbox may require up to {MAX_OF_EACH} kinds of evidence")
    })?;
    let validations = validations.into_iter().map(|(kind, script)| {
        let is_script =
            !script.trim().is_empty() && !script.contains('\0') && script.len() <= MAX_NOTE_BYTES;
        require(is_script, || format!("the validation {kind} must be a script of up to 64 KiB"))?;
        Ok((name(&kind)?, script))
    });
    let validation_timeout_ms = validation_timeout_ms.unwrap_or(VALIDATION_TIMEOUT_MS);
    require((1..=WEEK_MS).contains(&validation_timeout_ms), || {
        "a validation's time must be from 1 ms to a week".into()
    })?;
    let (required, validations) =
        (required.into_iter().collect(), validations.collect::<Result<_>>()?);
    Ok(Authority { required, validations, validation_timeout_ms, max_back })
}

pub fn watches(given: Vec<v1::Watch>) -> Result<Vec<Watch>> {
    let watch = |v1::Watch { symptom, limit, remedy }| {
        let symptom = match v1::Symptom::try_from(symptom) {
            Ok(v1::Symptom::Heartbeat) => Symptom::Heartbeat,
            Ok(v1::Symptom::Command) => Symptom::Command,
            Ok(v1::Symptom::OutOfMemory) => Symptom::OutOfMemory,
            Ok(v1::Symptom::Turns) => Symptom::Turns,
            Ok(v1::Symptom::Tokens) => Symptom::Tokens,
            Ok(v1::Symptom::Retries) => Symptom::Retries,
            _ => return Err(Error::Invalid(format!("{symptom} is no symptom"))),
        };
        let remedy = match v1::Remedy::try_from(remedy) {
            Ok(v1::Remedy::Retry) => Remedy::Retry,
            Ok(v1::Remedy::Restore) => Remedy::Restore,
            Ok(v1::Remedy::GoBack) => Remedy::GoBack,
            Ok(v1::Remedy::Escalate | v1::Remedy::Unspecified) => Remedy::Escalate,
            Err(_) => return Err(Error::Invalid(format!("{remedy} is no remedy"))),
        };
        require(limit > 0, || "a watch's limit must be above 0".into()).map(|()| Watch {
            symptom,
            limit,
            remedy,
        })
    };
    let watches = given.into_iter().map(watch).collect::<Result<Vec<_>>>()?;
    let symptoms = BTreeSet::from_iter(watches.iter().map(|it| it.symptom));
    require(symptoms.len() == watches.len(), || "a symptom may have only one watch".into())
        .map(|()| watches)
}

pub fn layers(layers: &v1::Layers) -> Result<()> {
    require(layers.blobs.len() <= MAX_OF_EACH, || {
        format!("an agent may have up to {MAX_OF_EACH} blobs")
    })?;
    layers.blobs.keys().try_for_each(|it| word(it)).and(references(&layers.references))
}

pub fn references(references: &BTreeMap<String, String>) -> Result<()> {
    require(references.len() <= MAX_OF_EACH, || {
        format!("a call may have up to {MAX_OF_EACH} references")
    })?;
    references.iter().try_for_each(|(name, version)| word(name).and(word(version)))
}

pub fn note(text: String) -> Result<String> {
    require(text.len() <= MAX_NOTE_BYTES, || "a note may have up to 64 KiB".into()).map(|()| text)
}

pub fn word(text: &str) -> Result<()> {
    require((1..=MAX_WORD_BYTES).contains(&text.len()) && !text.contains(char::is_control), || {
        let text = excerpt(text.as_bytes(), 80);
        format!(
            "\"{text}\" is no name, key or version: use 1 to {MAX_WORD_BYTES} bytes, and no control character"
        )
    })
}
