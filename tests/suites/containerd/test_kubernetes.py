"""The runtime, called as the kubelet calls it; and the manifests."""

import importlib
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import grpc
import pytest
import yaml
from grpc_tools import protoc
from node import DEPLOY, IMAGE, count_at
from rig import wait_until

EXAMPLE = yaml.safe_load((DEPLOY / "agent.yaml").read_text())
(AGENT,) = EXAMPLE["spec"]["containers"]


class Kubelet:
    def __init__(self, node):
        here = Path(__file__).parent
        protoc.main(["protoc", f"-I{here}", f"--python_out={node.folder}", "cri.proto"])
        sys.path.append(str(node.folder))
        self.node, self.cri, self.attempts = node, importlib.import_module("cri_pb2"), 0
        self.channel = grpc.insecure_channel("unix:///run/containerd/containerd.sock")

    def call(self, method, kind="Id", answer="Id", **fields):
        request = getattr(self.cri, kind)(**fields).SerializeToString()
        path = f"/runtime.v1.RuntimeService/{method}"
        said = self.channel.unary_unary(path)(request, 280, wait_for_ready=True)
        return getattr(self.cri, answer).FromString(said)

    def run_pod(self, uid, namespace="team", **annotations):
        self.pod = {
            "metadata": {"name": "counter", "uid": uid, "namespace": namespace},
            "hostname": "counter",
            "log_directory": str(self.node.folder),
            "dns": {"servers": ["10.99.0.1"], "searches": [f"{uid}.test"]},
            "annotations": {**EXAMPLE["metadata"]["annotations"], **annotations},
            "linux": {"cgroup_parent": f"/{self.node.cgroup}"},
        }
        handler = yaml.safe_load((DEPLOY / "runtimeclass.yaml").read_text())["handler"]
        self.pod_id = self.call("RunPodSandbox", "RunPodSandbox", pod=self.pod, handler=handler).id
        return self.call("PodSandboxStatus", answer="PodStatus", id=self.pod_id).status.network.ip

    def remove_pod(self):
        self.call("StopPodSandbox", id=self.pod_id)
        self.call("RemovePodSandbox", id=self.pod_id)

    def start(self, name, command, **more):
        self.attempts += 1
        metadata = {"name": name, "attempt": self.attempts}
        container = {"metadata": metadata, "image": {"id": IMAGE}, "command": command, **more}
        fields = {"pod_id": self.pod_id, "pod": self.pod}
        container["log_path"] = f"{self.attempts}.log"
        made = self.call("CreateContainer", "CreateContainer", container=container, **fields)
        self.call("StartContainer", id=made.id)
        return made.id

    def status(self, container):
        with suppress(grpc.RpcError):
            return self.call("ContainerStatus", answer="ContainerStatus", id=container).status

    def sh(self, container, script):
        ran = self.call("ExecSync", "ExecSync", "Ran", id=container, command=["sh", "-c", script])
        assert ran.exit_code == 0, ran
        return ran.stdout.decode()


def test_a_pods_container_comes_back_exact_with_its_volume_and_address(node):
    node.import_image()
    kubelet, daemon = Kubelet(node), node.daemon

    def start_agent(volume):
        (ending := node.folder / "termination").touch()
        return kubelet.start(
            "agent",
            AGENT["command"] + AGENT["args"],
            environment=[{"key": "PASSWORD", "value": "in-no-journal"}],
            mounts=[
                {"path": "/work", "host": str(volume)},
                {
                    "path": "/var/run/secrets/token",
                    "host": str(node.folder / "cni"),
                    "read_only": True,
                },
                {"path": "/dev/termination-log", "host": str(ending)},
            ],
            linux={
                "resources": {"cpu_period": 100000, "cpu_quota": 150000, "memory_bytes": 256 << 20}
            },
        )

    address = kubelet.run_pod("one", **{"turnpoint/container": "agent"})
    (volume := node.folder / "volume").mkdir()
    agent = start_agent(volume)
    sidecar = kubelet.start("sidecar", ["python3", "-m", "http.server", "-b", "127.0.0.1", "9000"])
    assert [count_at(address) for _ in range(2)] == [1, 2]
    assert [it["name"] for it in daemon.json("ls", "--all-tenants")] == ["counter"]
    assert daemon.json("ls", "--tenant", "team")[0]["limits"]["cpus"] == 1.5

    # Its sidecar answers, closed ports refuse, and peers see the pod's address.
    kubelet.sh(agent, "curl -sf --retry 99 --retry-all-errors --retry-delay 1 192.0.0.1:9000")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((address, 8001))
    with socket.create_server(("10.99.0.1", 8002)) as peer:
        kubelet.sh(agent, "bash -c 'echo >/dev/tcp/10.99.0.1/8002'")
        assert peer.accept()[1][0] == address

    kubelet.sh(
        agent, "echo $PASSWORD >/saved; echo kept >/work/note; ls /run/secrets/token/pods.conf"
    )
    assert daemon.json("turn", "counter", "--tenant", "team", "--wait")["verdict"] == "full"
    assert "in-no-journal" not in str(daemon.json("journal", "counter", "--tenant", "team"))
    kubelet.sh(agent, "echo lost >/saved")

    node.restart()
    daemon.restart()
    assert wait_until(lambda: kubelet.status(agent)).state == kubelet.cri.ContainerStatus.RUNNING
    assert count_at(address) == 3
    wait_until(lambda: "stdout F counted 3" in (node.folder / "1.log").read_text())

    kubelet.call("StopContainer", "StopContainer", id=agent)
    assert kubelet.status(agent).exit_code == 137
    agent = start_agent(volume)
    assert count_at(address) == 3
    assert kubelet.sh(agent, "cat /saved /work/note") == "in-no-journal\nkept\n"
    wait_until(lambda: (node.folder / "3.log").read_text().split()[-1:] == ["3"])
    assert (node.folder / "3.log").read_text().count("counted") == 1
    assert kubelet.status(sidecar).state == kubelet.cri.ContainerStatus.RUNNING

    # A new pod has another address, and its volume at another path.
    kubelet.call("StopContainer", "StopContainer", id=agent, timeout=60)
    assert kubelet.status(agent).exit_code == 143
    kubelet.remove_pod()
    moved = kubelet.run_pod("two")
    agent = start_agent(volume.rename(node.folder / "moved"))
    assert moved != address and count_at(moved) == 3
    said = kubelet.sh(agent, "cat /work/note; grep search /etc/resolv.conf")
    assert said == "kept\nsearch two.test\n"
    kubelet.remove_pod()

    # Another namespace's pod of that name gets a sandbox of its own, and an agent gets the proxy.
    other = kubelet.run_pod("three", "rivals", **{"turnpoint/agent": "true"})
    ask = 'curl -s $OPENAI_BASE_URL/chat/completions -d \'{"messages": []}\' & exec "$@"'
    agent = kubelet.start("agent", ["sh", "-c", ask, "sh", *AGENT["command"], *AGENT["args"]])
    assert count_at(other) == 1
    turns = ["log", "counter", "--tenant", "rivals"]
    wait_until(lambda: any(it["agent"] == "inside" and it["verdict"] for it in daemon.json(*turns)))
    before = len(daemon.json(*turns))
    kubelet.call("StopContainer", "StopContainer", id=agent, timeout=60)
    assert (kubelet.status(agent).exit_code, len(daemon.json(*turns))) == (143, before)
    kubelet.remove_pod()


def test_the_manifests_fit_the_apis_types(tmp_path, monkeypatch):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target"]
    subprocess.run(
        [*pip, tmp_path, "kubernetes-validate==1.37.0", "importlib-resources"], check=True
    )
    monkeypatch.syspath_prepend(tmp_path)
    from kubernetes_validate.utils import ValidationError, validate

    manifests = [yaml.safe_load(it.read_text()) for it in DEPLOY.glob("*.yaml")]
    assert sorted(it["kind"] for it in manifests) == ["DaemonSet", "Pod", "RuntimeClass"]
    for manifest in manifests:
        validate(manifest, "1.37", strict=True)
    with pytest.raises(ValidationError):
        validate(
            {**EXAMPLE, "spec": {**EXAMPLE["spec"], "runtimeClass": "typo"}}, "1.37", strict=True
        )
    subprocess.run(["sh", "-n", DEPLOY / "node"], check=True)
