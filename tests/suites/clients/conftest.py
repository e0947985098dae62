"""`cargo xtask test clients` runs these as root."""

import pytest
from rig import free_port, running_daemon, setting


@pytest.fixture
def daemon(monkeypatch):
    options = ["--listen", str(free_port()), "--offer", f"demo={setting('DEMO_ROOTFS')}"]
    for daemon in running_daemon(f"http://127.0.0.1:{free_port()}", *options):
        monkeypatch.setenv("TURNPOINT_STATE_DIR", str(daemon.state_dir))
        yield daemon


@pytest.fixture
def box(daemon):
    return daemon.sandbox(rootfs=setting("DEMO_ROOTFS"))
