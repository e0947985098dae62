"""A container's sandbox goes to the host on which that next starts."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.append(str(Path(__file__).parents[1] / "containerd"))
from node import RUNTIME, Node


def test_a_sandbox_follows_its_container_to_another_host(cluster, root):
    first, second = cluster.start_hosts(2)
    cgroup = f"containerd-test-{os.getpid()}"
    node = Node(SimpleNamespace(folder=cluster.folder, state_dir=first.state_dir), cgroup)

    def start_on(host, container):
        """One containerd stands for that of each host in turn."""
        os.environ["TURNPOINT_STATE_DIR"] = str(host.state_dir)
        node.restart()
        options = ["--runtime", RUNTIME, "--annotation", "turnpoint/sandbox=box", "--null-io"]
        node.ctr("run", "-d", *options, "--rootfs", root, container, "perl", "-e", "sleep")
        assert host.listed("box")["host"] == host.name
        host.json("restore", "box")

    try:
        start_on(first, "one")
        first.sh("box", "remember; tell one; echo one >/note")
        first.json("turn", "box", "--remote")
        assert "is a container's" in second.run("migrate", "box").stderr

        node.ctr("task", "rm", "--force", "one")
        start_on(second, "two")
        assert second.sh("box", "tell two; echo two >>/note") == "one two"
        second.json("turn", "box", "--remote")

        second.kill()
        try:
            start_on(first, "three")
        finally:
            second.start()
        # The end of the container that was left behind does not touch it.
        node.ctr("task", "rm", "--force", "two")
        assert first.sh("box", "tell; cat /note") == "one two\none\ntwo"
    finally:
        node.clear()
