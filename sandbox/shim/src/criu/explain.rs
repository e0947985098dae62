//! Turns CRIU's log into a reason that names the process and the resource.

use turnpoint_model::excerpt;

use crate::mend::tasks::status;

/// The first errors are the cause; the rest are each caller giving up in turn.
const SHOWN: usize = 3;
/// CRIU calls this an error, and goes on.
const HARMLESS: &str = "RLIMIT_NOFILE for self";

pub fn errors(log: &str) -> String {
    let mut errors: Vec<_> = log.lines().filter_map(error).collect();
    errors.dedup();
    let process = errors.iter().find_map(|error| process(error));
    let shown: Vec<_> =
        errors.iter().take(SHOWN).map(|error| excerpt(error.as_bytes(), 300)).collect();
    let said = if shown.is_empty() { "it gave no reason".into() } else { shown.join("; ") };
    format!("CRIU failed{}: {said}", process.unwrap_or_default())
}

/// Whether a dump was turned down, as opposed to CRIU's dying or the host's running short.
pub fn blames_the_processes(log: &str) -> bool {
    const SHORTAGES: [&str; 6] = [
        "No space left",
        "quota exceeded",
        "Cannot allocate",
        "Too many open files",
        "Input/output error",
        "Read-only file system",
    ];
    // A full disk cuts the log short too.
    log.contains("Dumping FAILED") && !SHORTAGES.iter().any(|words| log.contains(words))
}

/// The words of a line such as `(00.01) 7: Error (criu/files.c:12): words`.
fn error(line: &str) -> Option<&str> {
    let (_, rest) = line.split_once("Error")?;
    Some(rest.split_once(": ")?.1.trim())
        .filter(|words| !words.is_empty() && !words.contains(HARMLESS))
}

/// The process that a dump's error names by its host pid.
fn process(error: &str) -> Option<String> {
    let pid = error.split_once("(pid: ")?.1.split(')').next()?.parse().ok()?;
    Some(format!(" on {}", describe_process(pid)?))
}

/// Its name, and its pid in the sandbox.
pub fn describe_process(pid: i32) -> Option<String> {
    let (name, inner_pid) = (status(pid, "Name:")?, status(pid, "NSpid:")?);
    Some(format!("{} (pid {inner_pid})", excerpt(name.as_bytes(), 64)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_reason_names_the_process_and_the_resource() {
        let pid = std::process::id();
        let log = format!(
            "Warn  (criu/kerndat.c:1): noise\n\
             Error (criu/files-ext.c:94): Can't dump file 3 of that type [600] (anon \x1b[0m)\n\
             Error (criu/cr-dump.c:1): Dump files (pid: {pid}) failed with -1\n"
        );
        let reason = super::errors(&log);
        assert!(
            reason.contains(&format!("(pid {pid}): Can't dump file 3 of that type")),
            "{reason}"
        );
        assert!(!reason.contains("noise") && !reason.contains('\x1b'), "{reason}");
    }
}
