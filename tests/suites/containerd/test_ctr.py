"""The runtime, as `ctr` drives it."""

import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from node import DEPLOY, IMAGE, RUNTIME, count_at
from rig import IS_LONG, setting, wait_until

(EXAMPLE,) = yaml.safe_load((DEPLOY / "agent.yaml").read_text())["spec"]["containers"]
SERVER = EXAMPLE["command"] + EXAMPLE["args"]
# The cases' runner calls this as the binary. A crash is the container's death.
THROUGH_CTR = f"""#!/bin/sh -e
case $1 in
create) exec ctr run -d --null-io --runtime {RUNTIME} --rootfs "$4" "$2" perl -e sleep ;;
kill) exec ctr task rm --force "$2" ;;
restore) [ -n "$3" ] || ctr task start -d --null-io "$2" ;;
rm) ctr task rm --force "$2" || true; ctr container rm "$2" ;;
esac
exec "$TURNPOINT_TEST_BIN" "$@"
"""


@pytest.mark.parametrize("snapshotter", ["overlayfs", "native"][: 1 + IS_LONG])
def test_a_server_comes_back_exact_with_its_volume_and_address(node, snapshotter):
    node.import_image("--snapshotter", snapshotter)
    link = """ip netns add pod; ip link add out type veth peer name eth0 netns pod
        ip address add 10.98.0.1/24 dev out; ip link set out up
        ip -n pod address add 10.98.0.2/24 dev eth0; ip -n pod link set eth0 up"""
    subprocess.run(["sh", "-ec", link], check=True)
    (volume := node.folder / "volume").mkdir()
    log, daemon = node.folder / "log", node.daemon

    def start(name, *command, sandbox="box", more=()):
        options = ["--runtime", RUNTIME, "--annotation", f"turnpoint/sandbox={sandbox}", *more]
        options += ["--env", "A=b"]
        options += ["--with-ns", "network:/run/netns/pod", "--memory-limit", 200 << 20]
        options += ["--mount", f"type=bind,src={volume},dst=/work,options=rbind:rw"]
        options += ["--snapshotter", snapshotter, "--log-uri", f"file://{log}"]
        return node.run("run", "-d", *options, IMAGE, name, *command)

    def inside(script):
        if daemon.run("gate", "box").returncode:
            daemon.json("restore", "box")
        return daemon.json("exec", "box", "--", "sh", "-c", script)["stdout"]

    assert not start("first", *SERVER).stderr
    assert [count_at("10.98.0.2") for _ in range(2)] == [1, 2]
    inside("echo $A >/saved; echo kept >/work/note; chown 1234 /work/note")
    assert daemon.json("turn", "box", "--wait")["verdict"] == "full"
    assert daemon.json("ls")[0]["limits"]["memory_bytes"] == 200 << 20
    assert "another container has" in start("rival", *SERVER).stderr

    # Neither restart stops it, and it answers while they are down.
    daemon.kill()
    node.restart()
    assert count_at("10.98.0.2") == 3
    daemon.restart()
    assert count_at("10.98.0.2") == 4
    pid, _ = node.task("first")
    wait_until(lambda: "counted 4" in log.read_text())

    # Its sandbox crashes, and containerd sees nothing.
    inside("echo lost >/saved")
    os.kill(daemon.json("ls")[0]["init_pid"], signal.SIGKILL)
    wait_until(lambda: daemon.json("ls")[0]["epoch"] == 2)
    assert (count_at("10.98.0.2"), node.task("first")) == (3, (pid, "RUNNING"))
    wait_until(lambda: log.read_text().split()[1::2] == [*"12343"])

    # The container is killed, and made again.
    node.ctr("task", "kill", "-s", "KILL", "first")
    wait_until(lambda: node.task("first")[1] == "STOPPED")
    assert "exit code 137" in node.run("task", "rm", "first").stderr
    assert daemon.json("ls")[0]["state"] == "crashed"
    assert "containerd" in daemon.run("restore", "box").stderr
    assert "another image, command" in start("other", "sleep", "9").stderr
    assert not start("second", *SERVER).stderr
    assert count_at("10.98.0.2") == 3
    assert inside("cat /saved /work/note") == "b\nkept\n"
    assert (volume / "note").stat().st_uid == 1234
    assert daemon.json("verify", "box")["comparison"]["differing"] == 0
    daemon.json("fork", "box", "copy")
    assert count_at("10.98.0.2") == 4

    # So is its shim.
    status = Path(f"/proc/{node.task('second')[0]}/status").read_text()
    os.kill(int(status.split("PPid:")[1].split()[0]), signal.SIGKILL)
    wait_until(lambda: daemon.json("ls")[0]["state"] == "crashed")
    assert not start("third", *SERVER).stderr
    assert count_at("10.98.0.2") == 3

    # With its processes left out, the entry point starts afresh.
    daemon.json("restore", "box", "--files-only")
    assert count_at("10.98.0.2") == 1
    assert "another image" in start("on-a-fork", *SERVER, sandbox="copy").stderr

    inside("sleep 999 </work/note >&- 2>&- &")
    daemon.json("turn", "box", "--wait")
    node.ctr("task", "rm", "--force", "third")
    (volume / "note").unlink()
    assert "turnpoint/files-only" in start("fourth", *SERVER).stderr
    node.run("task", "rm", "--force", "fourth")
    assert not start("fifth", *SERVER, more=["--annotation", "turnpoint/files-only=true"]).stderr
    assert (count_at("10.98.0.2"), inside("cat /saved")) == (1, "b\n")


def test_streams_signals_and_exit_codes(node):
    def words(name, *options):
        return ["run", "--runtime", RUNTIME, *options, "--rootfs", setting("DEMO_ROOTFS"), name]

    ran = node.run(*words("brief", "--rm"), "sh", "-c", "echo out; echo err >&2; exit 7")
    assert (ran.returncode, ran.stdout, ran.stderr) == (7, "out\n", "err\n"), ran.stderr
    assert node.run(*words("missing", "--rm"), "no-such-program").returncode == 127
    for option, cause in [("--privileged", "privileged"), ("--read-only", "read-only root")]:
        assert cause in node.run(*words("refused", "--rm", option), "true").stderr

    script = "trap 'exit 5' TERM; touch /ready; sleep 999 & wait"
    node.ctr(*words("box", "-d", "--null-io"), "sh", "-c", script)
    execute = ["task", "exec", "--exec-id", "one"]
    wait_until(lambda: not node.run(*execute, "box", "test", "-e", "/ready").returncode)
    ran = node.run(*execute, "box", "sh", "-c", "head -c 9000000 /dev/zero; exit 3")
    assert (ran.returncode, len(ran.stdout)) == (3, 9000000)
    assert (
        node.ctr(*execute, "--user", "12:34", "--cwd", "/tmp", "box", "sh", "-c", "id -g; pwd")
        == "34\n/tmp\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["ctr", *execute, "box", "cat"], **pipes) as cat:
        os.write(cat.stdin.fileno(), b"typed\n")
        assert cat.stdout.readline() == b"typed\n"
    assert cat.returncode == 0
    screen, terminal = pty.openpty()
    assert not node.run(*execute, "-t", "box", "tty", stdin=terminal).returncode
    assert b"/dev/pts/" in os.read(screen, 100)

    node.ctr("task", "kill", "box")
    wait_until(lambda: node.task("box")[1] == "STOPPED")
    assert "exit code 5" in node.run("task", "rm", "box").stderr


@pytest.mark.parametrize("half", [1, 0][: 1 + IS_LONG])
def test_the_cases(node, half):
    (program := node.folder / "through-ctr").write_text(THROUGH_CTR)
    program.chmod(0o755)
    folder = Path(setting("SHARED")) / "cases"
    files = sorted(folder.glob("*.toml"))[half::2]
    command = [sys.executable, folder / "run", "--bin", program, "--rootfs", setting("ROOTFS")]
    ran = subprocess.run([*command, *files], capture_output=True, text=True)
    cases = sum(it.read_text().count("[[case]]") for it in files)
    assert ran.stdout == f"{2 * cases} passed, 0 failed\n"
