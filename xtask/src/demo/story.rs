//! What the agent does, and what must come of it.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cli::Cli;
use super::narrator::{self, confirmed, heading};

const SANDBOX: &str = "demo";
const SERVER: &str = include_str!("counter.py");
const VISIT: &str = "curl -sS 127.0.0.1:8000";

pub fn tell(cli: &Cli, rootfs: &Path) -> Result<()> {
    heading("A new sandbox for the agent");
    on_host(cli, &["create", SANDBOX, "--rootfs", &rootfs.to_string_lossy()])?;

    heading("Turn 1: the agent only reads");
    in_sandbox(cli, "grep PRETTY_NAME /etc/os-release", "")?;
    end_turn(cli, "none", "nothing had to be saved")?;

    heading("Turn 2: it writes a small server, which counts its visits in memory");
    in_sandbox(cli, "cat > counter.py", SERVER)?;
    end_turn(cli, "filesystem", "a snapshot of the files")?;

    heading("Turn 3: it starts the server, and tries it");
    in_sandbox(cli, "python3 -B counter.py < /dev/null > /dev/null 2>&1", "")?;
    let first = in_sandbox(cli, VISIT, "")?;
    let secret = first.strip_prefix("visit 1, secret ");
    let secret = secret.with_context(|| format!("the server's first answer was {first:?}"))?;
    let answer = |visit: u32| format!("visit {visit}, secret {secret}");
    end_turn(cli, "process", "an image of the processes")?;

    heading("Turn 4: it visits again, and writes the answer down");
    expect(cli, &format!("{VISIT} | tee notes.txt"), &answer(2))?;
    end_turn(cli, "full", "files and processes, at one instant")?;

    heading("Turn 5 goes wrong, and the sandbox crashes before the turn ends");
    expect(cli, &format!("{VISIT}; {VISIT}"), &format!("{}\n{}", answer(3), answer(4)))?;
    expect(cli, "rm counter.py; echo garbage | tee notes.txt", "garbage")?;
    on_host(cli, &["kill", SANDBOX])?;

    heading("Recovery");
    let started = Instant::now();
    on_host(cli, &["restore", SANDBOX])?;
    confirmed(&format!("back in {} ms", started.elapsed().as_millis()));
    expect(cli, "ls", "counter.py\nnotes.txt")?;
    expect(cli, "cat notes.txt", &answer(2))?;
    confirmed("the files are as turn 4 left them");
    expect(cli, VISIT, &answer(3))?;
    confirmed("the server knows its secret and counts on from turn 4: its memory is intact");

    heading("The sandbox's history");
    on_host(cli, &["log", SANDBOX])
}

fn on_host(cli: &Cli, arguments: &[&str]) -> Result<()> {
    narrator::host(&format!("turnpoint {}", arguments.join(" ")));
    narrator::output(&cli.call(arguments)?);
    Ok(())
}

fn in_sandbox(cli: &Cli, line: &str, input: &str) -> Result<String> {
    narrator::agent(line);
    let script = format!("cd /app; {line}");
    let output = cli.call_with_input(&["exec", SANDBOX, "--", "sh", "-ec", &script], input)?;
    narrator::output(&output);
    Ok(output.trim_end().to_owned())
}

fn expect(cli: &Cli, line: &str, expected: &str) -> Result<()> {
    let output = in_sandbox(cli, line, "")?;
    ensure!(output == expected, "`{line}` printed {output:?}, not {expected:?}");
    Ok(())
}

fn end_turn(cli: &Cli, verdict: &str, meaning: &str) -> Result<()> {
    narrator::host(&format!("turnpoint turn {SANDBOX} --wait --json"));
    let json = cli.call(&["turn", SANDBOX, "--wait", "--json"])?;
    let turn: Value = serde_json::from_str(&json).with_context(|| format!("not JSON: {json}"))?;
    ensure!(
        turn["verdict"] == verdict,
        "the verdict should be `{verdict}`, but the turn is {turn}"
    );
    narrator::output(turn["reason"].as_str().unwrap_or_default());
    let took = turn["checkpoint_ms"].as_f64().map(|ms| format!(" ({ms:.0} ms)"));
    confirmed(&format!("verdict `{verdict}`: {meaning}{}", took.unwrap_or_default()));
    Ok(())
}
