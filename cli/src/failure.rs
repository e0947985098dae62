//! Turns an error into one line on stderr and an exit code.

use std::{error::Error, process::ExitCode};

use nix::sys::signal::Signal;
use tonic::Status;
use turnpoint_proto::is_disconnect;

use crate::{
    output::{self, Closed},
    signals::Interrupted,
};

/// Starting again would do harm, so it has the exit code of wrong settings.
#[derive(Debug)]
pub struct Final(pub String);

impl std::fmt::Display for Final {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.0)
    }
}

impl Error for Final {}

pub fn report(error: &anyhow::Error, code: u8) -> ExitCode {
    // As quiet as a program that SIGPIPE ends: `turnpoint log box | head` is no mistake.
    if error.is::<Closed>() {
        return (128 + Signal::SIGPIPE as u8).into();
    }
    output::note(&describe(error.as_ref()));
    let code = if error.is::<Final>() { 2 } else { code };
    error.downcast_ref().map_or(code, |&Interrupted(signal)| 128 + signal as u8).into()
}

/// The error and its causes, each said once.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let mut line = String::new();
    for cause in std::iter::successors(Some(error), |&error| error.source()) {
        let status = cause.downcast_ref::<Status>();
        let text = match status {
            Some(status) if is_disconnect(status) => "lost the connection to the daemon".to_owned(),
            Some(status) if status.message().is_empty() => status.code().description().to_owned(),
            Some(status) => status.message().to_owned(),
            None => cause.to_string(),
        };
        if line.is_empty() {
            line = text;
        } else if !line.contains(&text) {
            line = format!("{line}: {text}");
        }
        if let Some(status) = status {
            tracing::debug!(?status, "a call failed");
            break;
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use std::io;

    use anyhow::anyhow;

    use super::*;

    #[test]
    fn a_status_is_its_message_alone() {
        let error = anyhow!(Status::not_found("no sandbox is named box")).context("turn 3");
        assert_eq!(describe(error.as_ref()), "turn 3: no sandbox is named box");
    }

    #[test]
    fn a_broken_connection_is_named_as_such() {
        let status = Status::from_error(Box::new(io::Error::from(io::ErrorKind::BrokenPipe)));
        assert_eq!(describe(&status), "lost the connection to the daemon");
    }

    #[test]
    fn a_cause_that_was_already_quoted_is_not_repeated() {
        let error = anyhow!("disk full").context("cannot save: disk full");
        assert_eq!(describe(error.as_ref()), "cannot save: disk full");
    }
}
