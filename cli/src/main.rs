//! The `turnpoint` command. The verbs in `host` work on the host itself; those in `verbs` are
//! clients of the public API and nothing else.

mod command;
mod config;
mod failure;
mod host;
mod local_file;
mod logs;
mod output;
mod progress;
mod signals;
mod units;
mod verbs;
mod view;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Context as _;
use clap::{CommandFactory, Parser};
use turnpoint_proto::Address;

/// Crash recovery and rewind for AI-agent sandboxes
#[derive(Parser)]
#[command(name = "turnpoint", version, max_term_width = 100)]
#[command(after_help = "Examples:
  turnpoint serve &
  turnpoint create box --rootfs ./debian
  turnpoint exec box -- sh -c 'echo hello > /note'
  turnpoint turn box --wait
  turnpoint kill box && turnpoint restore box

Set TURNPOINT_LOG=debug for logs on stderr.")]
struct Cli {
    /// Where the daemon keeps its sandboxes and its socket
    #[arg(long, global = true, value_name = "DIR", help_heading = "Global options")]
    #[arg(env = "TURNPOINT_STATE_DIR", default_value = "/var/lib/turnpoint")]
    state_dir: PathBuf,
    /// Call the daemon here, and not on its socket; several hosts of a fleet have commas between them
    #[arg(long, global = true, env = "TURNPOINT_URL", help_heading = "Global options")]
    url: Option<String>,
    /// Call with the token in this file [default: any in TURNPOINT_TOKEN]
    #[arg(long, global = true, value_name = "FILE", help_heading = "Global options")]
    token_file: Option<PathBuf>,
    /// With no token: the tenant to act for [default: default]
    #[arg(
        long,
        global = true,
        value_name = "NAME",
        env = "TURNPOINT_TENANT",
        help_heading = "Global options"
    )]
    tenant: Option<String>,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Global options")]
    json: bool,
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    #[command(flatten)]
    Host(Box<host::Verb>),
    #[command(flatten)]
    Client(Box<verbs::Verb>),
    /// Print a script that completes this command in a shell
    #[command(after_help = "Examples:\n  source <(turnpoint completions bash)")]
    Completions { shell: clap_complete::Shell },
}

type Helper = (&'static str, fn() -> ExitCode);

/// The parts that the daemon has this program play.
const HELPERS: [Helper; 3] = [
    (turnpoint_engine::SHIM_VERB, turnpoint_shim::main),
    (turnpoint_engine::MACHINE_SHIM_VERB, turnpoint_shim::machine_main),
    (turnpoint_engine::GUEST_VERB, turnpoint_engine::guest_main),
];

fn main() -> ExitCode {
    if turnpoint_containerd::is_called() {
        return turnpoint_containerd::main();
    }
    // A restore waits for them. They fork and enter namespaces, so no thread may exist yet.
    if let Some((_, run)) = HELPERS.iter().find(|(verb, _)| std::env::args_os().skip(1).eq([*verb]))
    {
        logs::start("warn,turnpoint_shim=info");
        return run();
    }
    let arguments = match config::with_file(Cli::command(), std::env::args_os().collect()) {
        Ok(arguments) => arguments,
        Err(error) => return failure::report(&error, 2),
    };
    let Cli { state_dir, url, token_file, tenant, json, verb } =
        match Cli::try_parse_from(arguments) {
            Ok(cli) => cli,
            Err(error) => return usage(&error),
        };
    if !matches!(&verb, Verb::Host(verb) if verb.is_daemon()) {
        logs::start("warn");
    }
    let result = match verb {
        Verb::Host(verb) => verb.run(&state_dir, json),
        Verb::Client(verb) => token(token_file).and_then(|token| {
            let [url, tenant] = [url, tenant].map(|it| it.filter(|it| !it.is_empty()));
            run_client(
                *verb,
                &verbs::Context {
                    address: Address { state_dir, url, token, tenant, is_local: false },
                    json,
                },
            )
        }),
        Verb::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "turnpoint", &mut script);
            output::write(std::io::stdout(), &script).map(|()| ExitCode::SUCCESS)
        }
    };
    result.unwrap_or_else(|error| failure::report(&error, own_failure_code().unwrap_or(1)))
}

fn run_client(verb: verbs::Verb, context: &verbs::Context) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.context("cannot start")?;
    let result = runtime.block_on(verb.run(context));
    // A read of stdin cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    result
}

fn usage(error: &clap::Error) -> ExitCode {
    let _ = error.print();
    if error.use_stderr() { own_failure_code().unwrap_or(2).into() } else { ExitCode::SUCCESS }
}

/// Verbs that pass a command's exit code through keep one code for failures of their own.
fn own_failure_code() -> Option<u8> {
    let matches = Cli::command().ignore_errors(true).try_get_matches().ok()?;
    matches!(matches.subcommand_name()?, "exec" | "attach" | "run").then_some(125)
}

/// From a file, or else from the environment. It is never an argument, which others could see.
fn token(file: Option<PathBuf>) -> anyhow::Result<Option<String>> {
    let text = match file {
        Some(file) => std::fs::read_to_string(&file)
            .with_context(|| format!("cannot read {}", file.display()))?,
        None => return Ok(std::env::var("TURNPOINT_TOKEN").ok().filter(|it| !it.is_empty())),
    };
    Ok(Some(text.trim_start_matches('\u{feff}').trim().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn global_options_go_before_or_after_the_verb() {
        for line in ["t --json --state-dir /s log box", "t log box --state-dir /s --json"] {
            let cli = Cli::try_parse_from(line.split(' ')).unwrap();
            assert_eq!((cli.json, cli.state_dir), (true, PathBuf::from("/s")), "{line}");
        }
    }

    #[test]
    fn a_commands_options_are_its_own() {
        for line in ["t exec box -- ls --json", "t exec box ls --json"] {
            assert!(!Cli::try_parse_from(line.split(' ')).unwrap().json, "{line}");
        }
    }

    #[test]
    fn every_example_parses() {
        Cli::command().debug_assert();
        let verbs = <verbs::Verb as clap::Subcommand>::augment_subcommands(clap::Command::new("t"));
        for verb in verbs.get_subcommands() {
            let help = verb.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> = help.lines().filter(|l| l.starts_with("  turnpoint ")).collect();
            assert!(!examples.is_empty(), "{} has no example", verb.get_name());
            for example in examples {
                // A secret with no value is read from the environment.
                let example = example.replace("GH_TOKEN", "GH_TOKEN=x");
                let words = shlex::split(&example).unwrap();
                let parsed = Cli::try_parse_from(words.iter().take_while(|word| *word != "&&"));
                assert_eq!(parsed.err().map(|error| error.to_string()), None, "{example}");
            }
        }
    }
}
