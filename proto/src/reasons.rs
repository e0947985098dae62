//! What a failed call says to programs.

use std::error::Error;

use tonic::Status;

use crate::REASON_KEY;

/// Empty unless the daemon answered.
pub fn reason(status: &Status) -> &str {
    status.metadata().get(REASON_KEY).and_then(|it| it.to_str().ok()).unwrap_or_default()
}

/// Whether the connection broke, as opposed to the daemon answering with an error.
pub fn is_disconnect(status: &Status) -> bool {
    reason(status).is_empty() && status.source().is_some()
}

/// Whether the same call is worth making again, as it is.
pub fn is_away(status: &Status) -> bool {
    is_disconnect(status) || matches!(reason(status), "MOVED" | "UNAVAILABLE")
}
