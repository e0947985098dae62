"""A containerd with its own state and socket, beside a daemon."""

import json
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from rig import setting, wait_until

DEPLOY = Path(__file__).parents[3] / "deploy/kubernetes"
IMAGE = "docker.io/library/turnpoint:0.1.0"
RUNTIME = "io.containerd.turnpoint.v1"
SETTINGS = """version = 2
root = "{folder}/root"
state = "/run/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
"""


def count_at(address):
    """The example's server's next number, once it answers."""

    def ask():
        with suppress(OSError), socket.create_connection((address, 8000), 60) as server:
            return server.makefile().readline()

    return int(wait_until(ask))


class Node:
    def __init__(self, daemon, cgroup):
        self.daemon, self.cgroup, self.process = daemon, cgroup, None
        self.folder = folder = daemon.folder / "node"
        (folder / "cni").mkdir(parents=True)
        (folder / "containerd-shim-turnpoint-v1").symlink_to(setting("BIN"))
        manual = (DEPLOY.parents[1] / "docs/containerd.md").read_text()
        as_documented = manual.split("```toml\n")[1].split("```")[0]
        settings = SETTINGS.format(folder=folder, image=IMAGE) + as_documented
        (folder / "config.toml").write_text(settings)
        ipam = {"type": "host-local", "subnet": "10.99.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
        network = {"cniVersion": "0.4.0", "name": "pods", "type": "ptp", "ipam": ipam}
        (folder / "cni/pods.conf").write_text(json.dumps(network))
        os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
        os.environ["TURNPOINT_STATE_DIR"] = str(daemon.state_dir)
        os.environ["CONTAINERD_NAMESPACE"] = "k8s.io"
        self.restart()

    def restart(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        command = ["containerd", "--log-level", "warn", "--config", self.folder / "config.toml"]
        self.process = subprocess.Popen(command)
        wait_until(lambda: self.process.poll() is not None or not self.run("version").returncode)
        assert self.process.poll() is None

    def run(self, *words, **options):
        command = ["ctr", *map(str, words)]
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)

    def ctr(self, *words):
        ran = self.run(*words)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout

    def import_image(self, *options):
        archive = self.folder / "image.tar"
        subprocess.run([DEPLOY / "image", IMAGE, setting("DEMO_ROOTFS"), archive], check=True)
        self.ctr("image", "import", *options, archive)

    def task(self, name):
        """Its pid and its state."""
        rows = [line.split() for line in self.ctr("task", "ls").splitlines()]
        return next((int(pid), state) for task, pid, state in rows if task == name)

    def clear(self):
        for task in self.ctr("task", "ls", "-q").split():
            self.run("task", "rm", "--force", task)
        self.process.kill()
        self.process.wait()
        for line in reversed(Path("/proc/self/mounts").read_text().splitlines()):
            if line.split()[1].startswith(str(self.folder)):
                subprocess.run(["umount", "--lazy", line.split()[1]])
        root = Path("/sys/fs/cgroup")
        for made in [*root.glob(f"*/{self.cgroup}"), *root.glob(self.cgroup)]:
            for folder, _, _ in os.walk(made, topdown=False):
                os.rmdir(folder)
