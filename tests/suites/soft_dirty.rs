//! Dumps that have only the pages which were written.

use std::{
    fs,
    process::{Command, ExitCode},
};

use turnpoint_tests::{Daemon, Run, Sandbox, scratch, setting, skipped, trial};

fn main() -> ExitCode {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    turnpoint_tests::run(
        match maps.lines().any(|it| it.starts_with("VmFlags") && it.contains(" sd")) {
            true => vec![trial(
                "a dump leaves out what was not written, and is exact",
                is_short_and_exact,
            )],
            false => {
                vec![
                    trial("it is refused", is_refused),
                    skipped(
                        "a short dump",
                        "this kernel has no soft-dirty bits; run this suite in the lab",
                    ),
                ]
            }
        },
    )
}

fn is_refused() {
    let state = scratch();
    let mut serve = Command::new(setting("BIN"));
    serve.args(["serve", "--soft-dirty", "--state-dir"]).arg(state.path());
    serve.run().refused("without CONFIG_MEM_SOFT_DIRTY");
}

/// How many pages CRIU's last dump wrote: field 7 of the message that is field 1 of its statistics.
fn pages_dumped(daemon: &Daemon) -> u64 {
    #[derive(prost::Message)]
    struct Dump {
        #[prost(uint64, tag = "7")]
        pages_written: u64,
    }
    #[derive(prost::Message)]
    struct Statistics {
        #[prost(message, required, tag = "1")]
        dump: Dump,
    }
    let instance = fs::read_dir(daemon.state_dir.join("instances")).unwrap().next().unwrap();
    let file = fs::read(instance.unwrap().path().join("stats-dump")).unwrap();
    <Statistics as prost::Message>::decode(&file[12..]).unwrap().dump.pages_written
}

fn is_short_and_exact() {
    let daemon = Daemon::start(&["--soft-dirty", "--audit", "1"]);
    let sandbox = Sandbox::tiny(&daemon);
    sandbox.sh("mkfifo /request /reply
        while read -r line </request; do eval \"$line\" >/reply; done >/dev/null 2>&1 &");
    let ask = |line: &str| sandbox.sh(&format!("echo '{line}' >/request; cat /reply"));
    let save = |line: &str| {
        ask(line);
        sandbox.wait_until_idle();
        sandbox.turn();
        pages_dumped(&daemon)
    };
    let large = "large=x; while [ ${#large} -lt 4000000 ]; do large=$large$large; done; x=1";
    let pages = [large, "x=2", "x=3; sleep 9999 >/dev/null &", "large=y$large; x=4"].map(save);
    assert!(
        pages[0] > 1000 && pages[1] < 200 && pages[2] < pages[0] && pages[3] > 1000,
        "{pages:?}"
    );

    // Neither a new daemon nor a new instance knows when the bits were cleared.
    daemon.restart();
    assert!(save("x=5") > 1000);
    assert!(save("x=6") < 200);
    for turn in 1..=6 {
        let restored = sandbox.cli("restore", &["--json", "--to", &turn.to_string()]).json();
        assert_eq!(restored["sandbox"]["comparison"]["differing"], 0, "{restored}");
        let length = (4 << 20) + u32::from(turn >= 4);
        assert_eq!(ask("echo $x ${#large}"), format!("{turn} {length}"));
    }
    assert!(save("x=7") > 1000);
}
