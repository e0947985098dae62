//! Whether a request is sent again, and when.

use std::time::{Duration, SystemTime};

use crate::Head;

const MAX_RETRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_millis(500);
/// A provider that asks for longer has its answer passed on.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const TRANSIENT: [u16; 7] = [408, 429, 500, 502, 503, 504, 529];

/// `head` is `None` if no answer came. `jitter` is from 0 to 1.
pub fn wait(head: Option<&Head>, retries: u32, jitter: f64, now: SystemTime) -> Option<Duration> {
    let backoff = (retries < MAX_RETRIES).then(|| FIRST_WAIT * (1 << retries))?;
    let backoff = backoff.mul_f64(0.5 + jitter / 2.0);
    let Some(head) = head else { return Some(backoff) };
    if !TRANSIENT.contains(&head.status) || head.text("x-should-retry") == Some("false") {
        return None;
    }
    let span = |text: &str, unit: f64| {
        let amount = text.parse::<f64>().ok().filter(|it| *it >= 0.0)?;
        Some(Duration::try_from_secs_f64(amount * unit).unwrap_or(Duration::MAX))
    };
    let until =
        |text| Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default());
    let asked = head.text("retry-after-ms").and_then(|it| span(it, 1e-3));
    match asked
        .or_else(|| head.text("retry-after").and_then(|it| span(it, 1.0).or_else(|| until(it))))
    {
        Some(asked) => (asked <= LONGEST_WAIT).then(|| asked.mul_f64(1.0 + jitter / 10.0)),
        None => Some(backoff),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_within_their_jitter_and_then_stop() {
        let waits_ms = |jitter| {
            let waits =
                (0..).map_while(|retries| wait(None, retries, jitter, SystemTime::UNIX_EPOCH));
            Vec::from_iter(waits.map(|it| it.as_millis()))
        };
        assert_eq!(waits_ms(0.0), [250, 500, 1000, 2000, 4000]);
        assert_eq!(waits_ms(1.0), [500, 1000, 2000, 4000, 8000]);
    }

    #[test]
    fn a_providers_word_is_kept() {
        for (status, name, value, expected_ms) in [
            (429, "retry-after", "7", Some(7000)),
            (529, "retry-after-ms", "125", Some(125)),
            (503, "retry-after", "Thu, 01 Jan 1970 00:00:09 GMT", Some(9000)),
            (503, "retry-after", "soon", Some(250)),
            (429, "retry-after", "61", None),
            (429, "retry-after", "1e99", None),
            (500, "x-should-retry", "false", None),
            (400, "retry-after", "1", None),
        ] {
            let head = Head { status, headers: vec![(name.into(), value.into())] };
            let waited = wait(Some(&head), 0, 0.0, SystemTime::UNIX_EPOCH);
            assert_eq!(waited.map(|it| it.as_millis()), expected_ms, "{status} {value}");
        }
    }
}
