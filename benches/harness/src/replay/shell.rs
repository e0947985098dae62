//! The tools that run commands.

use std::time::Duration;

use tonic::{Status, Streaming};
use turnpoint_proto::v1::{AttachRequest, CommandEvent, ExecRequest, Exit, command_event::Event};

use super::{
    ReplayError, cannot,
    tools::{Job, Outcome, Tools},
};
use crate::trace::{Shell, excerpt};

const SESSION: &str = "agent";
/// The limit for commands of our own.
const OWN_TIMEOUT: Duration = Duration::from_secs(60);
/// The most time that a silent job gets to start up.
const JOB_START: Duration = Duration::from_secs(2);
/// How much of a command's last output is kept, to say why it failed.
const TAIL_BYTES: usize = 1024;

struct Ended {
    exit: Exit,
    tail: Vec<u8>,
}

impl Ended {
    fn outcome(&self) -> Outcome {
        let tail = String::from_utf8_lossy(&self.tail);
        match (self.exit, tail.trim_end().lines().next_back()) {
            (Exit { timed_out: true, .. }, _) => Err("timed out".to_owned()),
            (Exit { code: 0, .. }, _) => Ok(()),
            (Exit { code, .. }, Some(line)) => Err(format!("exit {code}: {}", excerpt(line, 120))),
            (Exit { code, .. }, None) => Err(format!("exit {code}")),
        }
    }
}

impl Tools<'_> {
    /// Checks that there is a shell, and makes the home directory if need be. Says whether it did.
    pub async fn prepare(&mut self) -> Result<bool, ReplayError> {
        let home = &self.trace.home;
        let script = r#"[ -d "$1" ] || { mkdir -p -- "$1" && printf made; } || exit 1"#;
        let request = self.request(&["bash", "-c", script, "bash", home]);
        let ended = self.exec(request, OWN_TIMEOUT).await.map_err(cannot("run bash"))?;
        match (ended.outcome(), ended.exit.code) {
            (Ok(()), _) => Ok(ended.tail.ends_with(b"made")),
            (Err(cause), 1) => Err(ReplayError::NoHome { home: home.clone(), cause }),
            (Err(cause), _) => Err(ReplayError::NoShell(cause)),
        }
    }

    pub async fn run(&mut self, script: &str, timeout: Duration) -> Result<Outcome, Status> {
        Ok(self.exec(self.script_request(script), timeout).await?.outcome())
    }

    pub async fn glob(&mut self, directory: &str, pattern: &str) -> Result<Outcome, Status> {
        let script = r#"shopt -s globstar; cd -- "$1" || exit; compgen -G "$2" || true"#;
        let request = self.request(&["bash", "-c", script, "bash", directory, pattern]);
        Ok(self.exec(request, OWN_TIMEOUT).await?.outcome())
    }

    /// Starts a background job, and returns its id.
    pub async fn start(&mut self, script: &str) -> Result<u64, Status> {
        let request = ExecRequest { background: true, ..self.script_request(script) };
        let mut events = self.client.exec(request).await?.into_inner();
        let Some(Event::Started(started)) = next(&mut events).await? else {
            return Err(Status::internal("the daemon did not say that the job had started"));
        };
        // In the recording a server had a model call's time to come up. At a high speed it has
        // none, and the next call would race it; its first output is the best sign there is.
        let first_sign = async {
            let mut events = self.attach(started.command, 0, true).await?;
            while let Some(Event::Started(_)) = next(&mut events).await? {}
            Ok::<_, Status>(())
        };
        tokio::time::timeout(JOB_START, first_sign).await.unwrap_or(Ok(()))?;
        Ok(started.command)
    }

    pub async fn read_job(&mut self, job: &mut Job) -> Result<(), Status> {
        let mut events = self.attach(job.command, job.offset, false).await?;
        while let Some(event) = next(&mut events).await? {
            if let Event::Output(output) = event {
                job.offset = output.offset + output.data.len() as u64;
            }
        }
        Ok(())
    }

    async fn attach(
        &mut self,
        command: u64,
        offset: u64,
        follow: bool,
    ) -> Result<Streaming<CommandEvent>, Status> {
        let request = AttachRequest { sandbox: self.sandbox.clone(), command, offset, follow };
        Ok(self.client.attach(request).await?.into_inner())
    }

    async fn exec(&mut self, request: ExecRequest, timeout: Duration) -> Result<Ended, Status> {
        let timeout_ms = (timeout.as_millis() as u64).max(1);
        let mut events =
            self.client.exec(ExecRequest { timeout_ms, ..request }).await?.into_inner();
        let mut tail = Vec::new();
        while let Some(event) = next(&mut events).await? {
            match event {
                Event::Started(_) => {}
                Event::Output(output) => {
                    tail.extend(output.data);
                    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                }
                Event::Exit(exit) => return Ok(Ended { exit, tail }),
            }
        }
        Err(Status::internal("the daemon did not say how the command ended"))
    }

    fn request(&self, argv: &[&str]) -> ExecRequest {
        ExecRequest {
            sandbox: self.sandbox.clone(),
            argv: argv.iter().map(|&word| word.to_owned()).collect(),
            environment: self.trace.environment.clone().into_iter().collect(),
            ..ExecRequest::default()
        }
    }

    fn script_request(&self, script: &str) -> ExecRequest {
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
}

async fn next(events: &mut Streaming<CommandEvent>) -> Result<Option<Event>, Status> {
    while let Some(message) = events.message().await? {
        if message.event.is_some() {
            return Ok(message.event);
        }
    }
    Ok(None)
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
fn quote(text: &str) -> String {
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
