//! The gRPC API, through a generated client and through `grpcurl`.

use std::{fs, process::Command, time::Duration};

use serde_json::Value;
use tonic::Status;
use turnpoint_proto::{Client, MAX_AGENT_STATE_BYTES, REASON_KEY, v1::*};
use turnpoint_tests::{Daemon, Run, Sandbox, setting, suite, tiny_root, wait_until};

suite![
    grpcurl_drives_the_turn_in_the_docs,
    health_and_reflection_answer,
    each_agents_state_comes_back_as_of_the_turn,
    the_largest_state_comes_back_and_a_larger_is_refused,
    a_repeated_request_does_nothing_twice,
    racing_repeats_run_once,
    repeated_input_is_fed_once,
    an_upload_that_is_cut_short_writes_nothing,
    malformed_requests_are_invalid,
    saving_less_needs_consent,
    a_turn_is_saved_though_its_fingerprint_cannot_be_taken,
    what_a_caller_leaves_out_is_saved_by_the_next_verdict,
];

fn with_client<T>(sandbox: &Sandbox, calls: impl AsyncFnOnce(&mut Client, String) -> T) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let mut client = turnpoint_proto::connect(&sandbox.daemon.state_dir).await.unwrap();
        let calls = tokio::time::timeout(
            Duration::from_secs(300),
            calls(&mut client, sandbox.name.clone()),
        );
        calls.await.expect("a call hung")
    })
}

fn reason<T: std::fmt::Debug>(result: Result<T, Status>) -> String {
    result.unwrap_err().metadata().get(REASON_KEY).unwrap().to_str().unwrap().to_owned()
}

fn shell(sandbox: &str, script: &str) -> ExecRequest {
    ExecRequest {
        sandbox: sandbox.into(),
        argv: ["sh", "-ec", script].map(Into::into).into(),
        ..Default::default()
    }
}

fn grpcurl_drives_the_turn_in_the_docs() {
    let page = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/api.md")).unwrap();
    let example = page.split("```sh\n").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    let (daemon, root) = (Daemon::start(&[]), tiny_root());
    let path = format!("{}:/usr/bin:/bin", setting("GRPCURL").parent().unwrap().display());
    let mut shell = Command::new("sh");
    shell.args(["-ec", example]).env("PATH", path).env("ROOTFS", root.path());
    let said = shell.env("TURNPOINT_STATE_DIR", &daemon.state_dir).run().ok();

    let answers: Vec<Value> =
        serde_json::Deserializer::from_str(&said).into_iter().map(Result::unwrap).collect();
    let find =
        |pointer: &str| answers.iter().find_map(|answer| answer.pointer(pointer)).expect(&said);
    assert_eq!(find("/last/verdict"), "VERDICT_FILESYSTEM");
    assert_eq!(find("/agentState"), "c3RlcCAx");
    assert_eq!(daemon.cli(&["exec", "box", "cat", "/note"]).ok(), "hello");
}

fn health_and_reflection_answer() {
    let daemon = Daemon::shared();
    let address = format!("unix://{}/turnpoint.sock", daemon.state_dir.display());
    let grpcurl =
        |what: &str| Command::new(setting("GRPCURL")).args(["-plaintext", &address, what]).run();
    assert!(grpcurl("list").ok().lines().any(|service| service == "turnpoint.v1.Turnpoint"));
    assert_eq!(grpcurl("grpc.health.v1.Health/Check").json()["status"], "SERVING");
}

fn each_agents_state_comes_back_as_of_the_turn() {
    with_client(&Sandbox::tiny(&Daemon::shared()), async |client, sandbox| {
        for (agent, state) in [("a", Some("a1")), ("b", Some("")), ("a", None), ("a", Some("a2"))] {
            let (sandbox, agent, agent_state) =
                (sandbox.clone(), agent.into(), state.map(Into::into));
            client
                .end_turn(EndTurnRequest { sandbox, agent, agent_state, ..Default::default() })
                .await
                .unwrap();
        }
        for (turn, agent, expected) in [
            (4, "a", Some("a2")),
            (3, "a", Some("a1")),
            (3, "b", Some("")),
            (1, "b", None),
            (0, "a", None),
        ] {
            let request = RestoreRequest {
                sandbox: sandbox.clone(),
                turn: Some(turn),
                agent: agent.into(),
                ..Default::default()
            };
            let state = client.restore(request).await.unwrap().into_inner().agent_state;
            assert_eq!(state, expected.map(Into::into), "{agent} at turn {turn}");
        }
    });
}

fn the_largest_state_comes_back_and_a_larger_is_refused() {
    with_client(&Sandbox::tiny(&Daemon::shared()), async |client, sandbox| {
        let state: Vec<u8> = (0..=250).collect::<Vec<_>>().repeat(MAX_AGENT_STATE_BYTES / 250);
        let end = |length: usize| EndTurnRequest {
            sandbox: sandbox.clone(),
            agent_state: Some(state[..length].into()),
            ..Default::default()
        };
        client.end_turn(end(MAX_AGENT_STATE_BYTES)).await.unwrap();
        assert_eq!(reason(client.end_turn(end(MAX_AGENT_STATE_BYTES + 1)).await), "INVALID");
        let restored =
            client.restore(RestoreRequest { sandbox: sandbox.clone(), ..Default::default() }).await;
        let RestoreResponse { agent_state, agent_state_bytes, .. } = restored.unwrap().into_inner();
        assert_eq!((agent_state, agent_state_bytes), (None, Some(MAX_AGENT_STATE_BYTES as u64)));
        let request = ReadAgentStateRequest { sandbox, turn: 1, ..Default::default() };
        let (mut pieces, mut read) =
            (client.read_agent_state(request).await.unwrap().into_inner(), Vec::new());
        while let Some(piece) = pieces.message().await.unwrap() {
            read.extend(piece.data);
        }
        assert!(read == state[..MAX_AGENT_STATE_BYTES]);
    });
}

fn a_repeated_request_does_nothing_twice() {
    let (daemon, root) = (Daemon::start(&[]), tiny_root());
    let (sandbox, fork) = (Sandbox::reserve(&daemon), Sandbox::reserve(&daemon));
    let twice = |verb: &str, arguments: &[&str]| {
        let call = || {
            sandbox
                .command(verb, &["--request-id", verb])
                .args(arguments)
                .start_with(b"data")
                .finish()
                .ok()
        };
        let first = call();
        daemon.restart();
        assert_eq!(call(), first, "{verb}");
    };
    twice("create", &["--rootfs", root.path().to_str().unwrap()]);
    twice("exec", &["--", "sh", "-c", "cat >>/count; cat /count"]);
    twice("upload", &["-", "/file"]);
    twice("turn", &["--wait"]);
    sandbox.cli("exec", &["--request-id", "exec", "true"]).refused("a different request");
    twice("fork", &[&fork.name]);
    twice("kill", &[]);
    twice("restore", &[]);
    twice("kill", &[]);
    let count = |kind: &str| sandbox.events().iter().filter(|event| *event == kind).count();
    assert_eq!(["command_started", "turn_ended", "crashed", "restored"].map(count), [2, 1, 1, 1]);

    // The ids of calls that a restore may have undone are free again.
    twice("exec", &["--", "sh", "-c", "cat >>/count; cat /count"]);
    assert_eq!(sandbox.sh("cat /count"), "datadata");
    twice("rm", &[]);
}

fn racing_repeats_run_once() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    let calls = [(); 8].map(|()| {
        sandbox
            .command(
                "exec",
                &["--request-id", "r", "--", "sh", "-c", "echo x >>/count; cat /count"],
            )
            .start()
    });
    assert_eq!(calls.map(|call| call.finish().ok()), ["x"; 8]);
}

fn repeated_input_is_fed_once() {
    with_client(&Sandbox::tiny(&Daemon::shared()), async |client, sandbox| {
        let mut events = client
            .exec(ExecRequest { open_input: true, ..shell(&sandbox, "cat") })
            .await
            .unwrap()
            .into_inner();
        let calls = [("a", false, true), ("a", false, true), ("b", true, true), ("b", true, false)];
        for (id, close, accepted) in calls {
            let request = WriteInputRequest {
                sandbox: sandbox.clone(),
                command: 1,
                data: id.into(),
                close,
                request_id: id.into(),
                ..Default::default()
            };
            assert_eq!(client.write_input(request).await.unwrap().into_inner().accepted, accepted);
        }
        let mut output = Vec::new();
        while let Some(CommandEvent { event }) = events.message().await.unwrap() {
            if let Some(command_event::Event::Output(piece)) = event {
                output.extend(piece.data);
            }
        }
        assert_eq!(output, b"ab");
    });
}

fn an_upload_that_is_cut_short_writes_nothing() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    sandbox.sh("echo old >/file");
    sandbox.turn();
    with_client(&sandbox, async |client, sandbox| {
        let piece = UploadRequest {
            sandbox,
            path: "/file".into(),
            data: "half".into(),
            ..Default::default()
        };
        assert_eq!(reason(client.upload(tokio_stream::iter([piece])).await), "INVALID");
    });
    wait_until("the transfer has ended", || sandbox.events().last().unwrap() == "command_ended");
    assert_eq!((sandbox.sh("cat /file"), sandbox.verdict()), ("old".into(), "none".into()));
}

fn malformed_requests_are_invalid() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    with_client(&sandbox, async |client, sandbox| {
        let fine = || shell(&sandbox, "true");
        for request in [
            ExecRequest { argv: vec![], ..fine() },
            ExecRequest { raw_argv: vec!["true".into()], ..fine() },
            shell(&sandbox, "a\0b"),
            shell(&sandbox, &"x".repeat(5 << 20)),
            ExecRequest { environment: [("A=B".into(), "c".into())].into(), ..fine() },
            ExecRequest { terminal: Some(TerminalSize { rows: 1 << 16, columns: 80 }), ..fine() },
            ExecRequest { agent: "a".repeat(257), ..fine() },
            ExecRequest { request_id: "a".repeat(257), ..fine() },
        ] {
            assert_eq!(reason(client.exec(request).await), "INVALID");
        }
        let limits = Some(Limits { cpus: Some(f64::NAN), ..Default::default() });
        let create =
            CreateRequest { name: "new".into(), rootfs: "/nowhere".into(), ..Default::default() };
        for request in [
            CreateRequest { rootfs: "relative".into(), ..create.clone() },
            CreateRequest { limits, ..create },
        ] {
            assert_eq!(reason(client.create(request).await), "INVALID");
        }
        assert_eq!(
            reason(
                client
                    .get_turn(GetTurnRequest {
                        sandbox,
                        turn: u64::MAX,
                        wait: true,
                        ..Default::default()
                    })
                    .await
            ),
            "NOT_FOUND"
        );
    });
    assert_eq!(sandbox.events(), ["created"]);
}

fn end_turn_saving(sandbox: &Sandbox, save: Verdict, fingerprint: bool) -> Result<Turn, Status> {
    with_client(sandbox, async |client, sandbox| {
        let request = EndTurnRequest {
            sandbox: sandbox.clone(),
            save: save.into(),
            fingerprint,
            ..Default::default()
        };
        let turn = client.end_turn(request).await?.into_inner().turn;
        Ok(client
            .get_turn(GetTurnRequest { sandbox, turn, wait: true, ..Default::default() })
            .await?
            .into_inner())
    })
}

fn a_turn_is_saved_though_its_fingerprint_cannot_be_taken() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    sandbox.sh(&format!("mkdir -p {}", "/d".repeat(600)));
    assert_eq!(
        end_turn_saving(&sandbox, Verdict::Unspecified, true).unwrap().verdict(),
        Verdict::Filesystem
    );
}

fn saving_less_needs_consent() {
    let sandbox = Sandbox::tiny(&Daemon::shared());
    for save in [Verdict::None, Verdict::Filesystem, Verdict::Process] {
        assert_eq!(reason(end_turn_saving(&sandbox, save, false)), "REFUSED");
    }
    sandbox.sh("head -c 40960 /dev/urandom >/file; sleep 1000 &");
    let turn = end_turn_saving(&sandbox, Verdict::Full, false).unwrap();
    assert_eq!(
        (turn.turn, turn.verdict(), &*turn.rule, turn.file_bytes),
        (1, Verdict::Full, "chosen", 40960)
    );
    assert!(turn.process_bytes > 0);
}

fn what_a_caller_leaves_out_is_saved_by_the_next_verdict() {
    let (sandbox, root) = (Sandbox::reserve(&Daemon::shared()), tiny_root());
    with_client(&sandbox, async |client, name| {
        let policy = Some(Policy { accept_inexact: true, ..Default::default() });
        let rootfs = root.path().to_str().unwrap().into();
        client.create(CreateRequest { name, rootfs, policy, ..Default::default() }).await.unwrap();
    });
    for (save, fingerprint, left) in [
        (Verdict::None, false, Verdict::Full),
        (Verdict::None, true, Verdict::Full),
        (Verdict::Filesystem, false, Verdict::Process),
        (Verdict::Process, false, Verdict::Filesystem),
    ] {
        sandbox.sh("echo more >>/file; sleep 1000 >/dev/null 2>&1 &");
        sandbox.wait_until_idle();
        assert_eq!(end_turn_saving(&sandbox, save, fingerprint).unwrap().verdict(), save);
        let previewed = with_client(&sandbox, async |client, sandbox| {
            client.preview(PreviewRequest { sandbox }).await
        });
        assert_eq!(previewed.unwrap().get_ref().verdict(), left, "after {save:?}");
        assert_eq!(
            end_turn_saving(&sandbox, Verdict::Unspecified, true).unwrap().verdict(),
            left,
            "after {save:?}"
        );
        assert_eq!(
            sandbox.crash_and_restore()["sandbox"]["comparison"]["differing"],
            0,
            "after {save:?}"
        );
    }
}
