"""`cargo xtask test effects` runs these as root."""

import ctypes
import subprocess

import pytest
from bank import ADDRESS, Bank
from rig import running_daemon, setting

CLONE_NEWNET = 0x40000000


@pytest.fixture
def bank(tmp_path, monkeypatch):
    """In a new network namespace, which nothing can leave."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    script = f"ip link set lo up && ip address add {ADDRESS}/32 dev lo"
    subprocess.run(script, shell=True, check=True)
    bank = Bank(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(bank.authority))
    return bank


@pytest.fixture
def daemon(bank):
    yield from running_daemon(f"http://{ADDRESS}:81")


@pytest.fixture
def make(daemon):
    """Makes a sandbox that can reach the bank."""

    def make(**options):
        box = daemon.sandbox(rootfs=setting("IMAGE_ROOTFS"), network=True, allow=ADDRESS, **options)
        box.exec(f"echo {ADDRESS} pay.test other.test wrong.test >>/etc/hosts")
        box.end_turn(wait=True)
        return box

    return make
