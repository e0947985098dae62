//! Reads the values of options, and writes times for people.

use std::{
    net::{IpAddr, SocketAddr},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::Signal;

/// A size such as `512M` or `1.5GiB`, in powers of 1024.
pub fn bytes(text: &str) -> Result<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text);
    size.ok().filter(|&size| size > 0).context("use a size above zero, such as 512M or 2G")
}

pub fn share(text: &str) -> Result<f64> {
    let share = match text.strip_suffix('%') {
        Some(percent) => percent.parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    let share = share.ok().filter(|share| (0.0..=1.0).contains(share));
    share.context("use a share from 0 to 1, such as 0.05 or 5%")
}

pub fn cpus(text: &str) -> Result<f64> {
    let cpus = text.parse().ok().filter(|cpus: &f64| cpus.is_finite() && *cpus > 0.0);
    cpus.context("use a number above zero, such as 2 or 0.5")
}

/// A time such as `90`, `1.5s` or `2m`, rounded up so that only zero means "never".
pub fn duration_ms(text: &str) -> Result<u64> {
    let duration = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    let ms = duration.and_then(|time| time.as_nanos().div_ceil(1_000_000).try_into().ok());
    ms.context("use seconds, or a time such as 500ms, 30s or 2m")
}

pub fn mode(text: &str) -> Result<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777);
    mode.context("use octal permission bits, such as 644 or 755")
}

pub fn signal(text: &str) -> Result<i32> {
    if let Ok(number) = text.parse() {
        ensure!((1..=64).contains(&number), "a signal's number is 1 to 64");
        return Ok(number);
    }
    let name = text.to_ascii_uppercase();
    let signal = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse::<Signal>();
    Ok(signal.map_err(|_| anyhow!("use a signal's name or number, such as TERM or 15"))? as i32)
}

/// `NAME=VALUE`, or `NAME` for the value that it has here.
pub fn variable(text: &str) -> Result<(String, String)> {
    ensure!(!text.is_empty() && !text.starts_with('='), "use NAME=VALUE");
    match text.split_once('=') {
        Some((name, value)) => Ok((name.to_owned(), value.to_owned())),
        None => {
            Ok((text.to_owned(), std::env::var(text).map_err(|e| anyhow!("{e}; use NAME=VALUE"))?))
        }
    }
}

pub fn pair(text: &str) -> Result<(String, String)> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).context("it has no `=`")
}

pub fn name_server(text: &str) -> Result<SocketAddr> {
    let address = text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| (ip, 53).into()));
    address.map_err(|_| anyhow!("use an IP address, with an optional port"))
}

/// A path as the daemon needs it, since its working directory is not ours.
pub fn absolute(text: &str) -> Result<String> {
    let path = std::path::absolute(Path::new(text))?.into_os_string();
    path.into_string().map_err(|_| anyhow!("the current directory's path is not UTF-8"))
}

pub fn show_ms(ms: f64) -> String {
    if ms < 1000.0 { format!("{ms:.1} ms") } else { format!("{:.2} s", ms / 1000.0) }
}

pub fn show_time(unix_ms: u64) -> String {
    const YEAR_10000_MS: u64 = 253_402_300_800_000;
    let time = std::time::UNIX_EPOCH + Duration::from_millis(unix_ms.min(YEAR_10000_MS - 1));
    humantime::format_rfc3339_seconds(time).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary() {
        for (text, size) in [("512M", 512 << 20), ("1.5g", 3 << 29), ("2GiB", 2 << 30), ("9", 9)] {
            assert_eq!(bytes(text).unwrap(), size, "{text}");
        }
        for text in ["", "0", "-1", "M", "12X", "99999999999T"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_short_timeout_never_becomes_no_timeout() {
        for (text, ms) in [("2", 2000), ("0.5", 500), ("2m", 120_000), ("1us", 1), ("0", 0)] {
            assert_eq!(duration_ms(text).unwrap(), ms, "{text}");
        }
        for text in ["", "-1", "nan", "inf", "soon"] {
            assert!(duration_ms(text).is_err(), "{text}");
        }
    }

    #[test]
    fn signals_go_by_name_or_number() {
        for text in ["9", "KILL", "kill", "SIGKILL"] {
            assert_eq!(signal(text).unwrap(), 9, "{text}");
        }
        for text in ["0", "65", "SIG", "DIE"] {
            assert!(signal(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_variables_value_may_hold_equals_signs() {
        assert_eq!(variable("A=b=c").unwrap(), ("A".to_owned(), "b=c".to_owned()));
        assert!(variable("=x").is_err());
        assert!(variable("TURNPOINT_TEST_NEVER_SET").is_err());
    }
}
