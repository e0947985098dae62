"""The real mini-swe-agent, with its own scripted model."""

import json
import os
import subprocess
import sys
import uuid

import pytest
from turnpoint import Sandbox

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


@pytest.fixture(autouse=True)
def settings(monkeypatch, tmp_path):
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path / "settings"))
    monkeypatch.setenv("MSWEA_CONFIGURED", "true")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")


def test_mini_finishes_a_task_through_two_crashes(rootfs, tmp_path):
    host, labels = tmp_path / "host", {"run": uuid.uuid4().hex}
    host.mkdir()
    os.mkfifo(host / "gate")
    commands = [
        "echo 'def add(a, b): return a - b' >calc.py",
        "setsid -f python3 -m http.server 8000 >/dev/null 2>&1; echo $TOKEN | wc -c >&2; "
        "curl -s --retry 30 --retry-delay 1 --retry-connrefused -o /dev/null localhost:8000",
        "sed -i 's/a - b/a + b/' calc.py; echo fixed >>notes; "
        "test -e /host/again || { echo >/host/gate; sleep 999; }",
        "echo tested >>notes; (sleep 1; echo >/host/gate) >/dev/null 2>&1 &",
        "/sleep 4",
        f"{SUBMIT}; python3 -Bc 'import calc; print(calc.add(2, 3))'; curl -s localhost:8000/notes",
    ]
    outputs = [
        {"role": "assistant", "content": "", "extra": {"actions": [{"command": it}]}}
        for it in commands
    ]
    create = {"labels": labels, "network": False, "mounts": [{"host": str(host), "path": "/host"}]}
    create["mounts"][0]["read_only"] = True
    config = {
        "agent": {"system_template": "{{system}}", "instance_template": "{{task}} in {{cwd}}"},
        "model": {"model_name": "scripted", "model_class": "deterministic", "outputs": outputs},
        "environment": {
            "rootfs": rootfs,
            "cwd": "/project",
            "forward_env": ["TOKEN"],
            "timeout": 250,
            "create": create,
        },
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    mini = [
        sys.executable,
        "-m",
        "minisweagent.run.mini",
        "-t",
        "Fix add",
        "-y",
        "-l",
        "0",
        "--exit-immediately",
    ]
    mini += ["-c", "config.yaml", "-o", "run.json"]
    mini += ["--environment-class", "turnpoint.minisweagent.Environment"]
    run = subprocess.Popen(
        mini, cwd=tmp_path, env={**os.environ, "TOKEN": "hunter2"}, stdin=subprocess.DEVNULL
    )
    # First in the middle of a command, and then while the model thinks.
    for epoch in (1, 2):
        subprocess.run(["cat", host / "gate"], timeout=250, check=True)
        (host / "again").touch()
        [info] = Sandbox.find(labels)
        assert info.epoch == epoch
        with Sandbox.open(info.name, agent="saboteur") as sandbox:
            sandbox.kill()
    assert run.wait(250) == 0

    trajectory = (tmp_path / "run.json").read_text()
    info, messages = (json.loads(trajectory)[key] for key in ("info", "messages"))
    assert (info["exit_status"], info["submission"]) == ("Submitted", "5\nfixed\ntested\n")
    assert "<output>\n8\n" in messages[5]["content"] and "hunter2" not in trajectory
    assert not Sandbox.find(labels)


def test_the_model_is_told_what_went_wrong(box):
    from turnpoint.minisweagent import Environment

    environment = Environment(sandbox=box.name, interpreter=["sh", "-c"], run_args=["--rm"])
    result = environment.execute({"command": "echo a; echo b >&2; echo c; exit 2"})
    assert result == {"output": "a\nb\nc\n", "returncode": 2, "exception_info": ""}
    assert (
        "timed out" in environment.execute({"command": "sleep 999"}, timeout=0.1)["exception_info"]
    )
    assert "zero byte" in environment.execute({"command": "echo \0"})["exception_info"]
    environment.cleanup()
    assert box.info().state == "running"


def crash_before_the_turn_ends(environment, monkeypatch, command):
    with monkeypatch.context() as patch:
        patch.setattr(environment.sandbox, "end_turn", environment.sandbox.kill)
        return environment.execute({"command": command})


def test_the_model_is_told_if_a_redone_command_went_otherwise(box, monkeypatch):
    from turnpoint.minisweagent import Environment

    environment = Environment(sandbox=box.name)
    first = crash_before_the_turn_ends(environment, monkeypatch, "mktemp -d")["output"]
    result = environment.execute({"command": "ls -d /tmp/tmp.*"})
    assert result["output"] != first and repr(result["output"]) in result["exception_info"]
    crash_before_the_turn_ends(environment, monkeypatch, "echo same >/file")
    result = environment.execute({"command": "cat /file"})
    assert (result["output"], result["exception_info"]) == ("same\n", "")


def test_a_write_to_the_users_folder_is_not_done_twice(monkeypatch, rootfs, tmp_path):
    from turnpoint.minisweagent import Environment

    monkeypatch.chdir(tmp_path)
    environment = Environment(create={"image": "", "rootfs": rootfs, "network": False})
    crash_before_the_turn_ends(environment, monkeypatch, "echo line >>notes")
    note = environment.execute({"command": "true"})["exception_info"]
    assert "undone: " in note and "echo line >>notes" in note and f"{tmp_path}/notes" in note
    assert (tmp_path / "notes").read_text() == "line\n"

    environment.execute({"command": "sleep 999 >log 2>&1 &"})
    crash_before_the_turn_ends(environment, monkeypatch, "rm log")
    assert "processes are gone" in environment.execute({"command": "true"})["exception_info"]
    assert environment.execute({"command": "ls -d log notes 2>/dev/null"})["output"] == "notes\n"
    environment.cleanup()


def test_with_no_settings_it_works_on_the_current_folder(monkeypatch, rootfs, tmp_path):
    from turnpoint.minisweagent import Environment

    monkeypatch.chdir(tmp_path)
    environment = Environment(create={"image": "", "rootfs": rootfs, "network": False})
    environment.execute({"command": "echo edited >file"})
    environment.cleanup()
    assert (tmp_path / "file").read_text() == "edited\n"


def test_it_can_stand_in_for_docker_in_the_swebench_runner(monkeypatch, rootfs):
    from minisweagent.environments import get_environment
    from turnpoint import minisweagent

    monkeypatch.setattr(sys, "argv", ["mini-extra", "--help"])
    minisweagent.main()
    environment = get_environment(
        {"environment_class": "docker", "rootfs": rootfs, "create": {"network": False}}
    )
    assert environment.sandbox.info().state == "running"
    environment.cleanup()
