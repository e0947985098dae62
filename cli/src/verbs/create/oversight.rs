//! The options that say where a run may go on from, and what it is watched for.

use anyhow::{Context, Result, bail};
use turnpoint_proto::v1::{Authority, Remedy, Symptom, Watch};

use crate::units;

#[derive(clap::Args)]
pub struct Oversight {
    /// Recover only from a checkpoint that has evidence of this kind; may be repeated
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    require: Vec<String>,
    /// The same, with a shell script that gives it by passing on a copy of the files; may be repeated
    #[arg(long, value_name = "KIND=SCRIPT", value_parser = units::pair)]
    validate: Vec<(String, String)>,
    /// How long each of those may run [default: 10m]
    #[arg(long, value_name = "TIME", value_parser = units::duration_ms, requires = "validate")]
    validate_timeout: Option<u64>,
    /// How many checkpoints a recovery may pass over, before it escalates [default: no limit]
    #[arg(long, value_name = "N")]
    max_back: Option<u64>,
    /// heartbeat=TIME, command=TIME, oom=N, turns=N, tokens=N or retries=N; the remedy is retry, restore,
    /// go-back or escalate [default: escalate]; may be repeated
    #[arg(long, value_name = "SYMPTOM=LIMIT[:REMEDY]", value_parser = watch)]
    watch: Vec<Watch>,
}

impl Oversight {
    pub fn given(self) -> (Authority, Vec<Watch>) {
        let Self { require, validate, validate_timeout, max_back, watch } = self;
        let validations = validate.into_iter().collect();
        (
            Authority {
                required: require,
                validations,
                validation_timeout_ms: validate_timeout,
                max_back,
            },
            watch,
        )
    }
}

fn watch(text: &str) -> Result<Watch> {
    let (symptom, rest) = text.split_once('=').context("use SYMPTOM=LIMIT, such as turns=100")?;
    let (limit, remedy) = rest.split_once(':').unwrap_or((rest, "escalate"));
    let count = || limit.parse().ok().context("use a whole number as the limit");
    let (symptom, limit) = match symptom {
        "heartbeat" => (Symptom::Heartbeat, units::duration_ms(limit)?),
        "command" => (Symptom::Command, units::duration_ms(limit)?),
        "oom" => (Symptom::OutOfMemory, count()?),
        "turns" => (Symptom::Turns, count()?),
        "tokens" => (Symptom::Tokens, count()?),
        "retries" => (Symptom::Retries, count()?),
        _ => bail!("the symptom is heartbeat, command, oom, turns, tokens or retries"),
    };
    let remedy = match remedy {
        "retry" => Remedy::Retry,
        "restore" => Remedy::Restore,
        "go-back" => Remedy::GoBack,
        "escalate" => Remedy::Escalate,
        _ => bail!("the remedy is retry, restore, go-back or escalate"),
    };
    Ok(Watch { symptom: symptom.into(), limit, remedy: remedy.into() })
}
