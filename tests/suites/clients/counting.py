"""Interrupts an example that counts to three, and checks what comes of it."""

import subprocess
import urllib.error
import urllib.request
from pathlib import Path

from rig import setting, wait_until

REPOSITORY = Path(__file__).parents[3]


def tool(name):
    return f"{setting('CLIENT_TOOLS')}/bin/{name}"


def package(pattern):
    (found,) = Path(setting("PACKAGES")).glob(pattern)
    return found


def run(*command, **options):
    ran = subprocess.run(command, capture_output=True, text=True, timeout=280, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def fetch(url, token=None, body=None, context=None):
    """Its status and its text."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    handlers = [urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)]
    try:
        response = urllib.request.build_opener(*handlers).open(
            urllib.request.Request(url, body, headers)
        )
    except urllib.error.HTTPError as refusal:
        response = refusal
    return response.status, response.read().decode()


def survives_two_kills(daemon, command, folder, starts=1, **options):
    """First the sandbox and the agent die together, and then the agent alone. Each time a number
    has been taken from the server and logged, which the conversation does not have."""
    holds = folder / "holds"
    holds.mkdir()
    for number in "23":
        (holds / number).touch()
    daemon.json("create", "box", "--rootfs", setting("DEMO_ROOTFS"), "--mount", f"{holds}:/hold:ro")

    def look(script):
        # As an agent that no restore has to tell.
        look.count = getattr(look, "count", 0) + 1
        return daemon.run("exec", "box", "--agent", look.count, "--", "sh", "-c", script).stdout

    for number, log in [("2", "1\n2\n"), ("3", "1\n2\n3\n")]:
        agent = subprocess.Popen(command, cwd=folder, **options)
        wait_until(lambda it=agent, log=log: it.poll() is not None or look("cat /log") == log)
        assert agent.poll() is None
        agent.kill()
        agent.wait()
        if number == "2":
            daemon.json("kill", "box")
        (holds / number).unlink()
    assert run(*command, cwd=folder, **options) == "counted 1, 2, 3\n"
    assert look("cat /log; echo >/ask; cat /answer") == "1\n2\n3\n4\n"
    # It went on from where it was, and did not start again.
    assert sum("mkfifo" in str(it) for it in daemon.json("journal", "box")) == starts
