"""`cargo xtask test containerd` runs these as root, each in namespaces of its own."""

import ctypes
import os
import subprocess

import pytest
from node import Node
from rig import running_daemon


@pytest.fixture
def node():
    assert ctypes.CDLL(None).unshare(0x40000000 | 0x20000) == 0
    apart = """mount --make-rprivate /; ip link set lo up; mount -t tmpfs run /run
        mkdir -p /var/lib/cni; mount -t tmpfs cni /var/lib/cni"""
    subprocess.run(["sh", "-ec", apart], check=True)
    for daemon in running_daemon("http://127.0.0.1:9"):
        node = Node(daemon, f"containerd-test-{os.getpid()}")
        yield node
        node.clear()
