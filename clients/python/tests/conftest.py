"""`cargo xtask test python` runs these as root, and gives them a daemon."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from turnpoint import Sandbox


@pytest.fixture
def repository():
    return Path(__file__).parents[3]


@pytest.fixture
def rootfs():
    return os.environ["TURNPOINT_TEST_IMAGE_ROOTFS"]


@pytest.fixture
def box(rootfs):
    with Sandbox.create(rootfs=rootfs) as sandbox:
        yield sandbox


class Daemon:
    def __init__(self, folder):
        self.state_dir = f"{folder}/{'deep' * 30}"
        self.command = [os.environ["TURNPOINT_TEST_BIN"], "--state-dir", self.state_dir]

    def start(self):
        self.process = subprocess.Popen([*self.command, "serve", "--pool-size", "1G"])
        while subprocess.run([*self.command, "status"], capture_output=True).returncode:
            assert self.process.poll() is None
            time.sleep(0.05)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def own_daemon():
    with tempfile.TemporaryDirectory(prefix="turnpoint-test-", dir="/var/tmp") as folder:
        daemon = Daemon(folder)
        daemon.start()
        yield daemon
        daemon.kill()
        subprocess.run([*daemon.command, "purge", "--yes"], check=True)
