"""Agents that run inside their sandbox."""

import json
import random
import time
from pathlib import Path

from rig import IS_LONG, KEY, RUNTIME, setting, wait_until

AGENT = """
import json, os, sys, urllib.request
for step, script in enumerate(sys.argv[1:]):
    body = {"model": "m", "stream": True, "step": step, "script": json.loads(script)}
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    lines = []
    for line in filter(bytes.strip, urllib.request.urlopen(url, json.dumps(body).encode())):
        lines.append(line)
        print(len(lines), file=open("/lines", "w"), flush=True)
    print(json.loads(lines[0][6:])["choices"][0]["delta"]["content"], len(lines), flush=True)
exit(7)
"""


def test_an_agent_comes_back_in_the_middle_of_a_reply(daemon, provider):
    new = ["--rootfs", setting("IMAGE_ROOTFS"), "--runtime", RUNTIME]
    scripts = ["{}", '{"hold": true}', "{}"]
    run = daemon.start("run", "box", *new, "--", "python3", "-c", AGENT, *scripts)
    wait_until(lambda: len(provider.seen) == 2)
    box = daemon.open("box")
    wait_until(lambda: box.exec("cat /lines").stdout == "1\n")
    box.end_turn(wait=True)
    box.kill()
    box.restore()
    provider.release.set()
    assert run.communicate()[0] == "answer 1 4\nanswer 2 4\nanswer 3 4\n"
    assert run.returncode == 7
    assert [it["headers"]["authorization"] for it in provider.seen] == [f"Bearer {KEY}"] * 3
    # The first reply came at once, and none of it is in that call's checkpoint.
    assert box.fork(turn=1, files_only=True).exec("test -e /lines").code == 1


def test_an_agent_waits_out_a_restart_of_the_daemon(daemon, provider):
    provider.script = lambda _: {"hold": True}
    new = ["--rootfs", setting("IMAGE_ROOTFS"), "--runtime", RUNTIME]
    call = "curl -sf -d {} $OPENAI_BASE_URL/chat/completions"
    run = daemon.start("run", "box", *new, "--", "sh", "-c", call)
    wait_until(lambda: provider.seen)
    daemon.restart()
    wait_until(lambda: len(provider.seen) == 2)
    provider.release.set()
    assert "answer 2" in run.communicate()[0] and run.returncode == 0


def test_a_parked_agent_goes_on_from_its_call_after_a_restart(daemon, provider):
    new = ["--rootfs", setting("IMAGE_ROOTFS"), "--runtime", RUNTIME, "--watch", "tokens=80"]
    daemon.json("run", "box", *new, "-d", "--", "python3", "-c", AGENT, "{}", "{}", "{}")
    wait_until(lambda: daemon.json("ls")[0]["state"] == "asleep")
    daemon.restart()
    assert len(provider.seen) == 2
    run = daemon.start("run", "box")
    daemon.json("escalations", "resolve", "box/1")
    assert run.communicate()[0] == "answer 1 4\nanswer 2 4\nanswer 3 4\n"
    assert "name a sandbox" in daemon.run("run", "--", "true").stderr
    assert daemon.run("run", "box", "--memory", "1G", "--", "true").returncode == 125


def test_an_agent_outlives_its_relay_and_a_flood_of_calls_and_a_hung_tool(daemon, provider):
    agent = """if True:
        import json, os, subprocess, time, urllib.request
        from concurrent.futures import ThreadPoolExecutor
        def ask(text):
            url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
            body = json.dumps({"model": "tiny-1", "text": str(text) * 30_000}).encode()
            while True:
                try:
                    return json.load(urllib.request.urlopen(url, body))["id"]
                except OSError:
                    time.sleep(0.1)
        subprocess.run("kill -9 $(grep -l 'rela[y]$' -z /proc/*/cmdline | cut -d/ -f3)", shell=True)
        print(len(list(ThreadPoolExecutor(150).map(ask, range(150)))))
    """
    provider.script = lambda _: {"hold": True}
    new = ["--rootfs", setting("IMAGE_ROOTFS"), "--runtime", RUNTIME]
    run = daemon.start("run", "box", *new, "--", "python3", "-c", agent)
    wait_until(lambda: len(provider.seen) == 128)
    provider.release.set()
    assert (run.communicate()[0], len(provider.seen)) == ("150\n", 150)
    assert [it["exit"]["code"] for it in daemon.json("jobs", "box") if it["exit"]] == [137, 0]

    daemon.json("run", "hung", *new, "--watch", "command=300ms", "-d", "--", "sleep", "999")
    assert "ran for over" in wait_until(daemon.open("hung").escalation).why


def test_mini_swe_agent_is_killed_at_random_and_ends_the_same(daemon, provider):
    kills, steps = (50, 40) if IS_LONG else (8, 8)
    commands = [
        "mkfifo /in; setsid -f sh -c 'while read n; do t=$((t+n)); echo $t >total; done' "
        "0<>/in >/dev/null 2>&1",
        *(f"echo {n} >>log; echo {n} >/in; sleep 0.1; cksum log >>sums" for n in range(steps)),
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
    ]

    def step_of(body):
        return sum(it["role"] == "assistant" for it in body["messages"])

    def script(body):
        time.sleep(0.1)
        return {"command": commands[step_of(body)], "hold": step_of(body) == steps + 1}

    def start(name):
        packages = Path(setting("PYTHON")).parents[1]
        new = ["--rootfs", setting("IMAGE_ROOTFS"), "--mount", f"{packages}:/packages:ro"]
        daemon.json("create", name, *new)
        daemon.open(name).exec("mkdir /project", check=True)
        daemon.json("turn", name, "--wait")
        variables = ["MSWEA_CONFIGURED=1", "MSWEA_COST_TRACKING=ignore_errors"]
        variables += ["LITELLM_LOCAL_MODEL_COST_MAP=True", "PYTHONDONTWRITEBYTECODE=1"]
        mini = ["/packages/bin/python", "-m", "minisweagent.run.mini", "-m", "openai/scripted"]
        mini += ["-t", "Count", "-y", "-l", "0", "--exit-immediately", "-o", "/run.json"]
        options = ["-w", "/project", *(f"--env={it}" for it in variables)]
        return daemon.start("run", name, *options, "--", *mini)

    def finish(name, run):
        provider.release.set()
        said = run.communicate()[0]
        assert run.returncode == 0, said
        assert [step_of(it["body"]) for it in provider.seen] == list(range(steps + 2))
        provider.seen.clear()
        provider.release.clear()
        box = daemon.open(name)
        assert json.loads(box.read("/run.json"))["info"]["exit_status"] == "Submitted"
        return box.exec("cd /project; tail -n +1 *", check=True).stdout

    provider.script = script
    undisturbed = finish("calm", start("calm"))
    assert f"\n{sum(range(steps))}\n" in undisturbed

    run, chance = start("stormy"), random.Random(1)
    box = daemon.open("stormy")
    for calls in sorted([0, *(chance.randint(1, steps + 2) for _ in range(kills - 1))]):
        wait_until(lambda calls=calls: len(provider.seen) >= calls or run.poll() is not None)
        time.sleep(chance.uniform(0, 0.8))
        box.kill()
        box.restore()
    assert finish("stormy", run) == undisturbed
    assert len(daemon.journal(box, "crashed")) == kills
