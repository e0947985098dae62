"""A daemon, and a plain client of its proxy."""

import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

from turnpoint import Sandbox

KEY = "sk-only-the-host-has-this"
PORTS = iter(range(20000 + os.getpid() % 500 * 20, 32768))
IS_LONG = "TURNPOINT_TEST_LONG" in os.environ
RUNTIME = "microvm" if "TURNPOINT_TEST_MICROVMS" in os.environ else "container"


def setting(name):
    return os.environ[f"TURNPOINT_TEST_{name}"]


def free_port():
    """Below those that the kernel hands out, so that no connection takes it meanwhile."""
    for port in PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(holds):
    deadline = time.monotonic() + 280
    while not (found := holds()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


class Daemon:
    def __init__(self, folder, upstream, *options):
        self.folder, self.process = Path(folder), None
        self.state_dir = self.folder / "state"
        self.command = [setting("BIN"), "--state-dir", self.state_dir]
        (self.folder / "key").write_text(f"\ufeff{KEY}\r\n")
        self.options = ["--proxy", f"127.0.0.1:{free_port()}", "--pool-size", "1G"]
        self.options += ["--helper-model", "tiny-*"]
        self.options += ["--openai-key-file", self.folder / "key"]
        self.options += ["--anthropic-key-file", self.folder / "key"]
        self.options += options
        self.restart(upstream)
        self.url = self.json("status")["url"]

    def restart(self, upstream=None):
        self.kill()
        self.upstream = url = upstream or self.upstream
        urls = ["--openai-url", f"{url}/v1", "--anthropic-url", url]
        urls += ["--escalation-webhook", f"{url}/webhook"]
        self.process = subprocess.Popen([*self.command, "serve", *self.options, *urls])
        wait_until(lambda: self.process.poll() is not None or not self.run("status").returncode)
        assert self.process.poll() is None

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def run(self, *words):
        command = [*self.command, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=280)

    def start(self, *words):
        return subprocess.Popen([*self.command, *words], stdout=subprocess.PIPE, text=True)

    def json(self, *words):
        ran = self.run("--json", *words)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    def sandbox(self, **options):
        options["rootfs"] = options.get("rootfs") or setting("TINY_ROOTFS")
        return Sandbox.create(state_dir=self.state_dir, runtime=RUNTIME, **options)

    def token(self, *options):
        return self.json("token", "create", *options)["secret"]

    def open(self, name, agent=""):
        return Sandbox.open(name, state_dir=self.state_dir, agent=agent)

    def journal(self, box, kind):
        return [it["detail"] for it in self.json("journal", box.name) if it["kind"] == kind]


def running_daemon(upstream, *options):
    """For a fixture."""
    with tempfile.TemporaryDirectory(prefix="turnpoint-test-", dir="/var/tmp") as folder:
        daemon = Daemon(folder, upstream, *options)
        yield daemon
        daemon.kill()
        assert daemon.run("purge", "--yes").returncode == 0


def post(base, path="/chat/completions", headers=None, **body):
    """The response, whatever its status."""
    body = {"model": "scripted", "messages": [{"role": "user", "content": "Go"}], **body}
    request = urllib.request.Request(base + path, json.dumps(body).encode(), headers or {})
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, None, 280)
    except urllib.error.HTTPError as refusal:
        return refusal


def ask(base, **body):
    return json.load(post(base, **body))["choices"][0]["message"]["content"]


def base_of(box):
    return box.proxy()["OPENAI_BASE_URL"]
