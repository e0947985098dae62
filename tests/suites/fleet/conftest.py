"""`cargo xtask test fleet` runs these as root. Each test has a fleet to itself."""

import shutil
import tempfile
from pathlib import Path

import pytest
from cluster import running_cluster
from rig import setting

PROGRAMS = "sh cat cp head ls mkdir mv rm sleep true perl"
LIBRARIES = "acl.so.1 attr.so.1 c.so.6 crypt.so.1 m.so.6 pcre2-8.so.0 selinux.so.1"


def pytest_configure(config):
    config.addinivalue_line("markers", "lease(seconds): that of every host")


@pytest.fixture
def cluster(request):
    (lease_s,) = getattr(request.node.get_closest_marker("lease"), "args", [4])
    with running_cluster(Path(setting("BIN")), Path(setting("SERVICES")), lease_s) as cluster:
        yield cluster
        logs = {it.name: it.read_text() for it in sorted(cluster.folder.glob("*.log"))}
        for name, log in logs.items():
            lines = [it for it in log.splitlines() if "a turn is durable" not in it]
            print(f"-- {name}", *lines[-25:], sep="\n")
        assert not any("panicked" in it for it in logs.values())


@pytest.fixture
def root():
    """A shell, Perl and this folder's programs, which take no time to import."""
    source = Path(setting("DEMO_ROOTFS")) / "usr"
    with tempfile.TemporaryDirectory(prefix="turnpoint-test-", dir="/var/tmp") as folder:
        root = Path(folder)
        shutil.copytree(Path(__file__).parent / "programs", root / "bin")
        for name in ["lib", "lib64"]:
            (root / name).mkdir()
        for name in PROGRAMS.split():
            shutil.copy(source / "bin" / name, root / "bin")
        for name in LIBRARIES.split():
            shutil.copy(source / f"lib/x86_64-linux-gnu/lib{name}", root / "lib")
        shutil.copy(source / "lib/x86_64-linux-gnu/ld-linux-x86-64.so.2", root / "lib64")
        root.chmod(0o755)
        yield root
