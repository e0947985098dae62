"""`cargo xtask test agent` runs these as root."""

import tempfile

import pytest
from provider import Provider
from rig import Daemon


@pytest.fixture
def provider():
    return Provider()


@pytest.fixture
def daemon(provider):
    with tempfile.TemporaryDirectory(prefix="turnpoint-test-", dir="/var/tmp") as folder:
        daemon = Daemon(folder, provider.url)
        yield daemon
        daemon.kill()
        assert daemon.run("purge", "--yes").returncode == 0


@pytest.fixture
def box(daemon):
    return daemon.sandbox()
