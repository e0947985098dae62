//! The `turnpoint` command. The verbs in `host` work on the host itself; those in `verbs` are
//! clients of the public API and nothing else.

mod command;
mod failure;
mod host;
mod local_file;
mod output;
mod progress;
mod signals;
mod units;
mod verbs;
mod view;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Context as _;
use clap::{CommandFactory, Parser};
use tracing_subscriber::EnvFilter;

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
}

type Helper = (&'static str, fn() -> ExitCode);

/// The parts that the daemon has this program play.
const HELPERS: [Helper; 3] = [
    (turnpoint_engine::SHIM_VERB, turnpoint_shim::main),
    (turnpoint_engine::MACHINE_SHIM_VERB, turnpoint_shim::machine_main),
    (turnpoint_engine::GUEST_VERB, turnpoint_engine::guest_main),
];

fn main() -> ExitCode {
    // A restore waits for them. They fork and enter namespaces, so no thread may exist yet.
    if let Some((_, run)) = HELPERS.iter().find(|(verb, _)| std::env::args_os().skip(1).eq([*verb]))
    {
        start_logs("warn,turnpoint_shim=info");
        return run();
    }
    let Cli { state_dir, json, verb } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    start_logs(if matches!(&verb, Verb::Host(verb) if verb.is_daemon()) { "info" } else { "warn" });
    let result = match verb {
        Verb::Host(verb) => verb.run(&state_dir, json),
        Verb::Client(verb) => run_client(*verb, &verbs::Context { state_dir, json }),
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

/// `usual` is the filter for when `TURNPOINT_LOG` gives none.
fn start_logs(usual: &str) {
    let chosen = std::env::var("TURNPOINT_LOG").ok().filter(|filter| !filter.is_empty());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(chosen.as_deref().unwrap_or(usual)))
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none())
        // Its report of a failed write would itself panic on a closed stderr.
        .log_internal_errors(false)
        .init();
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
