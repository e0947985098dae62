//! The tools that run commands.

use std::time::Duration;

use turnpoint_proto::v1::ExecRequest;

use super::{Failure, Memory, Outcome, Tools};
use crate::trace::{Format, Shell};

const SESSION: &str = "agent";
/// The limit for commands of our own.
const OWN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum Unready {
    #[error("the root tree cannot run bash, which a replay needs: {0}")]
    NoShell(String),
    #[error("cannot make {home} in the sandbox: {cause}")]
    NoHome { home: String, cause: String },
}

impl Tools<'_> {
    /// Checks that there is a shell, and makes the home directory if need be. Says whether it did.
    pub async fn prepare(self) -> Result<bool, Unready> {
        let home = &self.trace.home;
        if self.trace.format == Format::Journal {
            return Ok(false);
        }
        let script = r#"[ -d "$1" ] || { mkdir -p -- "$1" && printf made; } || exit 1"#;
        match self.machine.run(self.own_script(script, &[home]), &[]).await.map(Outcome::from) {
            Ok(Outcome { code: 0, output, .. }) => Ok(output.ends_with(b"made")),
            Ok(Outcome { code: 1, why, .. }) => {
                Err(Unready::NoHome { home: home.clone(), cause: why })
            }
            Ok(Outcome { why, .. }) | Err(Failure::Tool(why) | Failure::Missing(why)) => {
                Err(Unready::NoShell(why))
            }
            Err(Failure::Down(status)) => Err(Unready::NoShell(status.message().into())),
        }
    }

    pub(super) async fn exec(
        self,
        mut request: ExecRequest,
        input: &[u8],
        job: Option<&String>,
        memory: &mut Memory,
    ) -> Result<Outcome, Failure> {
        request.session = memory.session(&request.session);
        if !request.background {
            return self.machine.run(request, input).await.map(Outcome::from);
        }
        let started = self.machine.start(request, input).await?;
        memory.jobs.extend(job.map(|name| (name.clone(), started)));
        Ok(Outcome::default())
    }

    pub(super) fn own_script(self, script: &str, arguments: &[&str]) -> ExecRequest {
        limited(self.request(&[&["bash", "-c", script, "bash"], arguments].concat()), OWN_TIMEOUT)
    }

    /// A recorded script, in the agent's kind of shell.
    pub(super) fn script(self, script: &str) -> ExecRequest {
        let home = &self.trace.home;
        let word = match self.trace.shell {
            Shell::Fresh => {
                return ExecRequest {
                    directory: home.clone(),
                    ..self.request(&["bash", "-lc", script])
                };
            }
            Shell::Lasting => starting_in(home, script),
            Shell::Homing => kept_within(home, script),
        };
        ExecRequest { session: SESSION.to_owned(), ..self.request(&[&word]) }
    }

    fn request(self, argv: &[&str]) -> ExecRequest {
        ExecRequest {
            argv: argv.iter().map(|&word| word.to_owned()).collect(),
            environment: self.trace.environment.clone(),
            ..ExecRequest::default()
        }
    }
}

pub fn limited(request: ExecRequest, timeout: Duration) -> ExecRequest {
    ExecRequest { timeout_ms: (timeout.as_millis() as u64).max(1), ..request }
}

pub fn in_background(request: ExecRequest) -> ExecRequest {
    ExecRequest { background: true, ..request }
}

/// `script`, after a move to `home` if it is the session's first.
fn starting_in(home: &str, script: &str) -> String {
    let (home, script) = (quote(home), quote(script));
    format!(
        "[ -n \"${{REPLAY_BEGAN-}}\" ] || {{ export REPLAY_BEGAN=1; cd -- {home}; }}; eval -- {script}"
    )
}

/// `script`, after a return to `home` if the session is outside it. Checking before a call, not
/// after, also covers the first call and one that follows an `exit` or a timeout.
fn kept_within(home: &str, script: &str) -> String {
    let inside = quote(home.trim_end_matches('/'));
    let (home, script) = (quote(home), quote(script));
    let is_inside = format!(r#"[ "$PWD" = {home} ] || [ "${{PWD#{inside}/}}" != "$PWD" ]"#);
    format!("{is_inside} || cd -- {home}; eval -- {script}")
}

/// One shell word that stands for exactly `text`.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use std::{fs, process::Command};

    use super::*;

    /// Runs scripts of this file's own in one shell, which stands for a session.
    fn session(wrap: fn(&str, &str) -> String, scripts: &[&str]) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let root = fs::canonicalize(dir.path()).unwrap().into_os_string().into_string().unwrap();
        let home = format!("{root}/it's $(a) *");
        fs::create_dir_all(format!("{home}/sub")).unwrap();
        fs::create_dir(format!("{home}le")).unwrap();
        let words: Vec<_> = scripts.iter().map(|script| wrap(&home, script)).collect();
        let shell =
            Command::new("bash").current_dir(&root).arg("-c").arg(words.join("\n")).output();
        let printed = String::from_utf8(shell.unwrap().stdout).unwrap();
        printed.lines().map(|line| line.replace(&home, "HOME").replace(&root, "ROOT")).collect()
    }

    #[test]
    fn a_homing_shell_keeps_its_directory_only_inside_home() {
        let scripts =
            ["pwd", "cd sub", "pwd", "cd ../..; pwd", "pwd", r#"cd "$PWD"le; pwd"#, "pwd"];
        assert_eq!(
            session(kept_within, &scripts),
            ["HOME", "HOME/sub", "ROOT", "HOME", "HOMEle", "HOME"]
        );
    }

    #[test]
    fn a_lasting_shell_stays_where_it_was_left() {
        assert_eq!(session(starting_in, &["pwd", "cd ..", "pwd"]), ["HOME", "ROOT"]);
    }

    #[test]
    fn a_script_keeps_its_exit_code_and_cannot_swallow_what_follows() {
        let with_code = |home: &str, script: &str| kept_within(home, script) + "; echo $?";
        let scripts = ["echo 'open", "-x", "cat <<'E'\n$a 'b'\nE", "false # comment"];
        assert_eq!(session(with_code, &scripts), ["2", "127", "$a 'b'", "0", "1"]);
    }
}
