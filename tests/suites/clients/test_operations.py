"""The configuration file, metrics, logs, traces, the unit and completions."""

import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import grpc
from counting import REPOSITORY, fetch, run, tool
from rig import free_port, setting, wait_until
from turnpoint import Sandbox
from turnpoint.v1 import turnpoint_pb2 as pb

DEPLOY = REPOSITORY / "deploy"


def test_a_daemon_runs_from_its_file_and_reports_to_systemd_a_collector_and_its_log(
    daemon, tmp_path
):
    exported, config = [], tmp_path / "turnpoint.toml"
    collector = grpc.server(ThreadPoolExecutor(1))
    export = {
        "Export": grpc.unary_unary_rpc_method_handler(lambda it, _: exported.append(it) or b"")
    }
    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    collector.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, export)])
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    daemon.kill()

    command = [*daemon.command, "serve", "--config", config]
    config.write_text("pool-size = '1G'\n\nlog-fromat = 'json'\n")
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode == 2 and f"{config}:3: log-fromat: there is no such" in refused.stderr
    settings = {
        "log-format": "json",
        "otlp-endpoint": f"http://127.0.0.1:{port}",
    }
    config.write_text("\ufeff" + "".join(f"{key} = {it!r}\r\n" for key, it in settings.items()))
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
        open(tmp_path / "log", "w") as log,
    ):
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(280)
        daemon.process = subprocess.Popen(
            command,
            stderr=log,
            env={"NOTIFY_SOCKET": systemd.getsockname(), "PATH": os.environ["PATH"]},
        )
        assert systemd.recv(100) == b"READY=1"

    box, trace = Sandbox.create("box", rootfs=setting("DEMO_ROOTFS")), "ab" * 16
    with grpc.insecure_channel(f"unix:{daemon.state_dir}/turnpoint.sock") as channel:
        request, parent = (
            pb.EndTurnRequest(sandbox="box"),
            [("traceparent", f"00-{trace}-{'cd' * 8}-01")],
        )
        channel.unary_unary("/turnpoint.v1.Turnpoint/EndTurn")(
            request.SerializeToString(), metadata=parent
        )
    box.restore()
    daemon.process.terminate()
    assert daemon.process.wait() == 0
    spans = b"".join(exported)
    assert all(it in spans for it in [b"turnpoint.v1.Turnpoint/EndTurn", b"checkpoint", b"restore"])
    # The call and its checkpoint are in the caller's trace.
    assert spans.count(bytes.fromhex(trace)) == 2
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    assert [it["sandbox"] for it in lines if it["message"] == "a turn is durable"] == ["box"]


def test_prometheus_scrapes_it_and_every_panel_and_alert_finds_its_metrics(daemon, box, tmp_path):
    with box.turn():
        box.exec("echo >/new")
    box.begin_turn()
    box.kill()
    box.restore()
    box.declare("a"), box.declare("a")
    token, port = daemon.token("--metrics"), free_port()
    text = fetch(f"{daemon.url}/metrics", token)[1]
    for line in [
        'turnpoint_checkpoint_seconds_count{verdict="filesystem"} 1',
        'turnpoint_sandboxes{state="running"} 1',
        "turnpoint_crashes_total 1",
        "turnpoint_effects_in_doubt 1",
    ]:
        assert line in text.splitlines(), line
    for file in ["alerts.yml", "dashboard.json"]:
        for name in re.findall(r"turnpoint_\w+", (DEPLOY / file).read_text()):
            assert re.search(f"^{name}[ {{]", text, re.M), name

    job = {
        "job_name": "turnpoint",
        "authorization": {"credentials": token},
        "static_configs": [{"targets": [daemon.url[7:]]}],
    }
    times = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    settings = {"global": times, "rule_files": [f"{DEPLOY}/alerts.yml"], "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    server = subprocess.Popen(
        [tool("prometheus"), f"--web.listen-address=127.0.0.1:{port}"], cwd=tmp_path
    )

    def query(expression):
        try:
            status, text = fetch(f"http://127.0.0.1:{port}/api/v1/query?query={quote(expression)}")
        except OSError:
            return []
        assert status in (200, 503), text
        return json.loads(text)["data"]["result"] if status == 200 else []

    try:
        wait_until(lambda: query('ALERTS{alertname="TurnpointEscalationWaiting"}'))
        for panel in json.loads((DEPLOY / "dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                expression = (
                    target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
                )
                wait_until(lambda it=expression: query(it))
    finally:
        server.kill()
        server.wait()


def test_the_unit_is_sound_and_the_shell_completes(tmp_path):
    unit = (DEPLOY / "turnpoint.service").read_text().replace("/usr/bin/turnpoint", setting("BIN"))
    (tmp_path / "turnpoint.service").write_text(unit)
    checked = subprocess.run(
        ["systemd-analyze", "verify", "--man=no", tmp_path / "turnpoint.service"],
        capture_output=True,
    )
    assert checked.returncode == 0 and b"turnpoint.service" not in checked.stderr
    script = """source <("$0" completions bash); COMP_WORDS=(turnpoint restore --un); COMP_CWORD=2
        _turnpoint turnpoint --un restore; echo "${COMPREPLY[@]}" """
    assert run("bash", "-c", script, setting("BIN")) == "--undo\n"
