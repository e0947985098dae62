//! What a sandbox is to be made from, and with.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    ops::RangeInclusive,
};

use turnpoint_engine::{Origin, Recipe};
use turnpoint_gateway::{Guards, Rules, new_signer};
use turnpoint_model::{
    Ignored, Limits, Network, Policy, Port, Retention, RuntimeKind, Share, Spec, excerpt,
};
use turnpoint_proto::v1;

use super::{oversight, path, require};
use crate::{Error, Result};

pub const DEFAULT_PIDS: u32 = 4096;
const CPUS: RangeInclusive<f64> = 0.01..=8192.0;
const SIZES: RangeInclusive<u64> = 8 << 20..=1 << 60;
/// Init and one command, up to the kernel's own ceiling.
const PIDS: RangeInclusive<u32> = 2..=1 << 22;
const GATE_DEADLINE_MS: RangeInclusive<u64> = 1..=7 * 24 * 3600 * 1000;
const LIFETIME_MS: RangeInclusive<u64> = 1..=100 * 365 * 24 * 3600 * 1000;
const SLEEP_AFTER_MS: RangeInclusive<u64> = 100..=365 * 24 * 3600 * 1000;
const MAX_LABELS: usize = 64;
const MAX_KEY_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 1024;
/// Of copies, of mounts and of ports.
const MAX_OF_EACH: usize = 256;

/// The spec still lacks what comes of making the sandbox.
pub fn blueprint(request: v1::CreateRequest) -> Result<(Recipe, Spec)> {
    let v1::CreateRequest { rootfs, image, docker_config, copies, mounts, lifetime_ms, .. } =
        request;
    require(rootfs.is_empty() != image.is_empty(), || {
        "give either an image or a root tree".into()
    })?;
    let ports = request.network.as_ref().map_or(0, |network| network.ports.len());
    require(copies.len().max(mounts.len()).max(ports) <= MAX_OF_EACH, || {
        format!("a sandbox may have up to {MAX_OF_EACH} each of copies, mounts and ports")
    })?;
    require(lifetime_ms.is_none_or(|ms| LIFETIME_MS.contains(&ms)), || {
        "a sandbox must expire after 1 ms to 100 years".into()
    })?;
    require(request.sleep_after_ms.is_none_or(|ms| SLEEP_AFTER_MS.contains(&ms)), || {
        "a sandbox must sleep after 100 ms to a year".into()
    })?;
    let logins = (!docker_config.is_empty()).then(|| path("Docker's configuration", docker_config));
    let origin = match image.is_empty() {
        true => Origin::Tree(path("the root tree", rootfs)?),
        false => Origin::Image { reference: image, logins: logins.transpose()?.map(Into::into) },
    };
    let paths =
        |host, inside| Ok((path("the host's path", host)?, path("the sandbox's path", inside)?));
    let copies =
        copies.into_iter().map(|copy| paths(copy.host, copy.path)).collect::<Result<_>>()?;
    let shares = mounts.into_iter().map(|v1::Mount { host, path, read_only }| {
        paths(host, path).map(|(host, path)| Share { host, path, read_only })
    });
    let spec = Spec {
        runtime: runtime(request.runtime)?,
        limits: limits(request.limits)?,
        policy: policy(request.policy)?,
        ignored: ignored(request.ignored)?,
        network: network(request.network.unwrap_or_default())?,
        shares: shares.collect::<Result<_>>()?,
        labels: labels(request.labels)?,
        lifetime_ms,
        record_input: request.record_input,
        retention: retention(request.retention.unwrap_or_default())?,
        sleep_after_ms: request.sleep_after_ms,
        authority: oversight::authority(request.authority.unwrap_or_default())?,
        watches: oversight::watches(request.watches)?,
        standby_host: Some(&*request.standby_host)
            .filter(|it| !it.is_empty())
            .map(super::name)
            .transpose()?,
        keeps_ids: !request.berth.is_empty(),
        berth: (!request.berth.is_empty()).then(|| path("the berth", request.berth)).transpose()?,
        ..Spec::default()
    };
    if spec.runtime == RuntimeKind::Microvm {
        fits_a_microvm(&spec)?;
    }
    Ok((Recipe { origin, copies }, spec))
}

fn runtime(number: i32) -> Result<RuntimeKind> {
    match v1::Runtime::try_from(number) {
        Ok(v1::Runtime::Unspecified | v1::Runtime::Container) => Ok(RuntimeKind::Container),
        Ok(v1::Runtime::Microvm) => Ok(RuntimeKind::Microvm),
        Err(_) => Err(Error::Invalid(format!("this daemon knows no runtime {number}"))),
    }
}

fn fits_a_microvm(Spec { limits, shares, berth, .. }: &Spec) -> Result<()> {
    require(berth.is_none(), || "a microVM cannot be a container of containerd's".into())?;
    require(shares.is_empty(), || "a microVM cannot share a folder; use `--copy`".into())?;
    require(limits.cpus.is_none_or(|cpus| cpus <= 32.0), || {
        "a microVM may have up to 32 cores".into()
    })?;
    require(
        limits.memory_bytes.is_none_or(|bytes| (256 << 20..=1 << 40).contains(&bytes)),
        || "a microVM's memory must be from 256 MiB to 1 TiB".into(),
    )?;
    require(limits.disk_bytes.is_none_or(|bytes| bytes <= 4 << 40), || {
        "a microVM's disk quota may be up to 4 TiB".into()
    })
}

pub fn limits(limits: Option<v1::Limits>) -> Result<Limits> {
    let v1::Limits { cpus, memory_bytes, pids, disk_bytes } = limits.unwrap_or_default();
    let pids = pids.unwrap_or(DEFAULT_PIDS);
    require(cpus.is_none_or(|cpus| CPUS.contains(&cpus)), || {
        format!("the CPU limit must be from {} to {} cores", CPUS.start(), CPUS.end())
    })?;
    require(memory_bytes.is_none_or(|bytes| SIZES.contains(&bytes)), || {
        "the memory limit must be from 8 MiB to 1 EiB".into()
    })?;
    require(disk_bytes.is_none_or(|bytes| SIZES.contains(&bytes)), || {
        "the disk quota must be from 8 MiB to 1 EiB".into()
    })?;
    require(PIDS.contains(&pids), || {
        format!("the process limit must be from {} to {}", PIDS.start(), PIDS.end())
    })?;
    Ok(Limits { cpus, memory_bytes, pids, disk_bytes })
}

fn policy(policy: Option<v1::Policy>) -> Result<Policy> {
    let v1::Policy {
        manual_recovery,
        accept_files_only,
        gate_deadline_ms,
        fail_open,
        accept_inexact,
        deny_fork_effects,
        wait_for_remote,
    } = policy.unwrap_or_default();
    let gate_deadline_ms = gate_deadline_ms.unwrap_or(Policy::default().gate_deadline_ms);
    require(GATE_DEADLINE_MS.contains(&gate_deadline_ms), || {
        "the gate's deadline must be from 1 ms to a week".into()
    })?;
    Ok(Policy {
        manual_recovery,
        accept_files_only,
        gate_deadline_ms,
        fail_open,
        accept_inexact,
        deny_fork_effects,
        wait_for_remote,
    })
}

pub fn retention(rules: v1::Retention) -> Result<Retention> {
    let v1::Retention { max_checkpoints, max_age_ms, max_bytes } = rules;
    require([max_checkpoints, max_age_ms, max_bytes].iter().all(|&it| it != Some(0)), || {
        "a limit on checkpoints must be above 0; leave it out for none".into()
    })
    .map(|()| Retention { max_checkpoints, max_age_ms, max_bytes })
}

fn ignored(patterns: Vec<String>) -> Result<Vec<String>> {
    Ignored::new(&patterns).map(|_| patterns).map_err(|error| Error::Invalid(error.to_string()))
}

fn network(
    v1::Network { outbound, allow, deny, ports, guard, intercept }: v1::Network,
) -> Result<Option<Network>> {
    require(
        outbound || [&allow, &deny, &guard, &intercept].iter().all(|it| it.is_empty()),
        || "rules about the network need `--network`".into(),
    )?;
    Rules::new(outbound, &allow, &deny).map_err(|error| Error::Invalid(error.to_string()))?;
    let guards =
        Guards::new(&guard, &intercept).map_err(|error| Error::Invalid(error.to_string()))?;
    let signer = guards.need_a_signer().then(new_signer).transpose();
    let signer =
        signer.map_err(|cause| Error::Failed(format!("cannot make a certificate: {cause}")))?;
    let ports = ports.into_iter().map(port).collect::<Result<Vec<_>>>()?;
    Ok((outbound || !ports.is_empty()).then_some(Network {
        outbound,
        allow,
        deny,
        ports,
        guard,
        intercept,
        signer,
    }))
}

fn port(v1::Port { port, host_address, host_port }: v1::Port) -> Result<Port> {
    let address = match &*host_address {
        "" => Ok(Ipv4Addr::LOCALHOST.into()),
        text => text.parse::<IpAddr>(),
    };
    match (address, u16::try_from(host_port), u16::try_from(port)) {
        (Ok(address), Ok(host), Ok(sandbox @ 1..)) => {
            Ok(Port { host: (address, host).into(), sandbox })
        }
        (Ok(_), ..) => Err(Error::Invalid("a port is from 1 to 65535".into())),
        _ => Err(Error::Invalid(format!(
            "\"{}\" is not an IP address",
            excerpt(host_address.as_bytes(), 80)
        ))),
    }
}

fn labels(labels: BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    require(labels.len() <= MAX_LABELS, || {
        format!("a sandbox may have up to {MAX_LABELS} labels")
    })?;
    for (key, value) in &labels {
        label_key(key)?;
        require(value.len() <= MAX_VALUE_BYTES && !value.contains(char::is_control), || {
            format!(
                "the label {key} may have up to {MAX_VALUE_BYTES} bytes, and no control character"
            )
        })?;
    }
    Ok(labels)
}

/// A key, and the value that it must have, if any.
pub fn label_filter(text: &str) -> Result<(&str, Option<&str>)> {
    let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)));
    label_key(key).map(|()| (key, value))
}

fn label_key(key: &str) -> Result<()> {
    let is_plain = key.bytes().all(|c| c.is_ascii_alphanumeric() || b"._-/".contains(&c));
    require(is_plain && (1..=MAX_KEY_BYTES).contains(&key.len()), || {
        let key = excerpt(key.as_bytes(), 80);
        format!(
            "\"{key}\" is not a label's key: use 1 to {MAX_KEY_BYTES} letters, digits, '.', '_', '-' and '/'"
        )
    })
}
