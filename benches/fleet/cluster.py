"""A fleet on one machine, for its tests and its benchmarks. It needs root.

This process moves into namespaces of its own, with PostgreSQL, SeaweedFS and a bridge. Each host
is a daemon with its own state directory, in a network namespace on that bridge.
"""

from __future__ import annotations

import ctypes
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

CLIENTS, CATALOG, STORE, WORLD = "10.77.0.1", "10.77.0.2", "10.77.0.3", "203.0.113.2"
CATALOG_URL = f"postgres://test:secret@{CATALOG}/postgres"
STORE_URL = f"http://{STORE}:8333"
NOBODY = 65534
PATIENCE_S = 600
SET_UP = f"""
mount --make-rprivate /; mount -t tmpfs run /run
# Otherwise its address would change as hosts are added.
ip link add hub address 02:00:00:00:00:01 type bridge; ip link set hub up; ip link set lo up
for address in {CLIENTS}/24 {CATALOG}/24 {STORE}/24 {WORLD}/32; do
    ip address add $address dev hub
done
key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
openssl req -x509 $key -keyout ca.key -out ca.pem -subj /CN=authority
openssl req -x509 $key -keyout tls.key -out tls.pem -subj /CN=fleet -CA ca.pem -CAkey ca.key \\
    -addext "subjectAltName=$(seq -s, -f IP:10.77.0.%g 2 19)" -addext basicConstraints=CA:FALSE
echo secret >password; mkdir catalog store; chown {NOBODY} catalog tls.key; chmod 755 .
"""
PLUG_IN = f"""
ip netns add $0; ip link add $0 type veth peer name eth0 netns $0; ip link set $0 master hub up
ip -n $0 address add $1/24 dev eth0; ip -n $0 link set eth0 up; ip -n $0 link set lo up
ip -n $0 route add {WORLD} via {CLIENTS}
"""


def wait_until(holds: Callable[[], T | None]) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (found := holds()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


def run(*words: object, **options: Any) -> subprocess.CompletedProcess[str]:
    command = [str(word) for word in words]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **options)


def output(*words: object, **options: Any) -> str:
    ran = run(*words, **options)
    assert ran.returncode == 0, (words, ran.stdout, ran.stderr)
    return ran.stdout


class Server:
    """A program, with all that it starts."""

    def __init__(self, log: Path, command: list[object], user: int = 0) -> None:
        # Popen's own `user` would run gRPC's handlers for a fork, which crash beside busy threads.
        as_user = ["setpriv", f"--reuid={user}"] if user else []
        self.log, self.command = log, [str(word) for word in [*as_user, *command]]
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, cwd=self.log.parent
            )

    def is_alive(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def wait_until(self, holds: Callable[[], bool]) -> None:
        wait_until(lambda: not self.is_alive() or holds())
        assert self.is_alive(), self.log.read_text()[-4000:]

    def signal(self, number: int, with_children: bool = True) -> None:
        if self.process and self.is_alive():
            pid = self.process.pid
            os.kill(pid, signal.SIGSTOP if with_children else number)
            if with_children:
                for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                    with suppress(ProcessLookupError):
                        os.kill(int(child), number)
                os.kill(pid, number)

    def kill(self, with_children: bool = True) -> None:
        self.signal(signal.SIGKILL, with_children)
        if self.process:
            self.process.wait()


class Host:
    def __init__(self, cluster: Cluster, number: int) -> None:
        self.cluster, self.name, self.address = cluster, f"h{number}", f"10.77.0.{10 + number}"
        self.state_dir, self.url = cluster.folder / self.name, f"https://{self.address}:7870"
        self.command: list[object] = [cluster.binary, "--state-dir", self.state_dir]
        self.inside = ["nsenter", f"--net=/run/netns/{self.name}"]
        self.server = Server(cluster.folder / f"{self.name}.log", [])
        output("sh", "-ec", PLUG_IN, self.name, self.address)

    def options(self) -> list[object]:
        folder = self.cluster.folder
        options: list[object] = ["--host-name", self.name, "--listen", f"{self.address}:7870"]
        options += ["--tls-cert", folder / "tls.pem", "--tls-key", folder / "tls.key"]
        options += ["--catalog", CATALOG_URL, "--lease", self.cluster.lease_s]
        return [*options, "--store", "s3://checkpoints/fleet", "--store-endpoint", STORE_URL]

    def start(self, *options: object, alone: bool = False) -> Host:
        """With no options, those of its last start."""
        if options or not self.server.command:
            given = [*([] if alone else self.options()), *options]
            words = [*self.inside, *self.command, "serve", "--pool-size", "256M", *given]
            self.server.command = [str(word) for word in words]
        self.server.start()
        self.server.wait_until(lambda: not self.run("status").returncode)
        return self

    def kill(self) -> None:
        """Only its daemon."""
        self.server.kill(with_children=False)

    def destroy(self) -> None:
        """With its sandboxes and its disk."""
        self.kill()
        output(*self.command, "purge", "--yes")
        shutil.rmtree(self.state_dir, ignore_errors=True)

    def run(self, *words: object) -> subprocess.CompletedProcess[str]:
        return run(*self.command, *words)

    def json(self, *words: object) -> Any:
        return json.loads(output(*self.command, "--json", *words))

    def sh(self, sandbox: str, script: str) -> str:
        return output(*self.command, "exec", sandbox, "--", "sh", "-ec", script).strip()

    def listed(self, sandbox: str) -> Any:
        return next(it for it in self.json("ls") if it["name"] == sandbox)

    def uploads(self) -> Any:
        return self.json("status")["uploads"]

    @contextmanager
    def cut_off(self, *addresses: str) -> Iterator[None]:
        """Packets between it and those vanish."""

        def change(verb: str) -> None:
            for chain, side in [("INPUT", "-s"), ("OUTPUT", "-d")]:
                rule = [chain, side, ",".join(addresses), "-j", "DROP"]
                output(*self.inside, "iptables", "--wait", verb, *rule)

        change("-A")
        try:
            yield
        finally:
            change("-D")


class Cluster:
    def __init__(self, folder: Path, binary: Path, services: Path, lease_s: float, fsync: bool):
        self.folder, self.binary, self.tools = folder, binary, services / "bin"
        self.lease_s, self.hosts = lease_s, list[Host]()
        assert ctypes.CDLL(None).unshare(0x40000000 | 0x20000) == 0
        output("sh", "-ec", SET_UP, cwd=folder)
        for name in [it for it in os.environ if it.startswith("AWS_") or "proxy" in it.lower()]:
            del os.environ[name]
        os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"] = "test", "secret"
        os.environ["SSL_CERT_FILE"] = os.environ["CURL_CA_BUNDLE"] = str(folder / "ca.pem")
        os.environ.pop("SSL_CERT_DIR", None)

        # It makes sockets in /tmp, whose names come from its ports.
        weed: list[object] = [
            "unshare",
            "-m",
            "sh",
            "-ec",
            'mount -t tmpfs tmp /tmp; exec "$@"',
            "",
        ]
        weed += [self.tools / "weed", "server", "-s3", "-dir=store", f"-ip={STORE}"]
        weed += ["-master.telemetry=false", "-master.volumeSizeLimitMB=2000", "-volume.max=100"]
        weed += ["-master.raftHashicorp", "-master.electionTimeout=1s", "-volume.minFreeSpace=0"]
        weed += ["-s3.port.iceberg=0"]
        self.store = Server(folder / "store.log", weed)
        postgres: list[object] = [self.tools / "postgres", "-Dcatalog", "-h", CATALOG, "-k", ""]
        postgres += ["-l", f"--ssl_cert_file={folder}/tls.pem", f"--ssl_key_file={folder}/tls.key"]
        postgres += [f"--fsync={fsync}", "--shared_buffers=256MB"]
        self.catalog = Server(folder / "catalog.log", postgres, NOBODY)

    def start_catalog(self) -> None:
        if not self.catalog.process:
            initdb = ["-U", "test", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8"]
            initdb += ["--no-locale", "--no-sync", "catalog"]
            output(self.tools / "initdb", *initdb, user=NOBODY, cwd=self.folder)
            with (self.folder / "catalog/pg_hba.conf").open("a") as rules:
                rules.write("host all all 10.77.0.0/24 scram-sha-256\n")

        def is_ready() -> bool:
            # It ends at once while children of the last one are left.
            if not self.catalog.is_alive():
                self.catalog.start()
            return not run(self.tools / "pg_isready", "-h", CATALOG).returncode

        wait_until(is_ready)

    def s3(self, path: str, *options: str) -> subprocess.CompletedProcess[str]:
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "test:secret"]
        signed += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        return run("curl", "-sSf", *signed, *options, f"{STORE_URL}/{path}", errors="replace")

    def objects(self) -> list[str]:
        """Up to 1,000."""
        listing = self.s3("checkpoints?list-type=2&prefix=fleet")
        assert listing.returncode == 0, listing.stderr
        return [it.partition("<")[0] for it in listing.stdout.split("<Key>")[1:]]

    def sql(self, query: str) -> list[Any]:
        rows = f"SELECT coalesce(json_agg(it), '[]') FROM ({query}) AS it"
        return list(json.loads(output(self.tools / "psql", "-XAt", CATALOG_URL, "-c", rows)))

    def add_host(self) -> Host:
        self.hosts.append(Host(self, len(self.hosts) + 1))
        return self.hosts[-1]

    def start_hosts(self, count: int, *options: object) -> list[Host]:
        """The first call starts the services too."""
        if not self.store.process:
            self.store.start()
            self.start_catalog()
            self.store.wait_until(lambda: not self.s3("checkpoints", "-XPUT").returncode)
        with ThreadPoolExecutor() as pool:
            added = [self.add_host() for _ in range(count)]
            list(pool.map(lambda it: it.start(*options), added))
        # For its first 15 seconds it takes one object, and holds up the rest.
        for _ in range(2):
            self.store.wait_until(
                lambda: not self.s3("checkpoints/x", "-XPUT", "-dx", "-m1").returncode
            )
        return added

    def named(self, name: str) -> Host:
        return next(it for it in self.hosts if it.name == name)

    def urls(self) -> str:
        return ",".join(it.url for it in self.hosts)


@contextmanager
def running_cluster(
    binary: Path, services: Path, lease_s: float, fsync: bool = False
) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(prefix="turnpoint-test-", dir="/var/tmp") as folder:
        cluster = Cluster(Path(folder), binary, services, lease_s, fsync)
        try:
            yield cluster
        finally:
            for host in cluster.hosts:
                host.destroy()
            cluster.store.kill()
            # This lets it remove its shared memory.
            cluster.catalog.signal(signal.SIGCONT)
            cluster.catalog.signal(signal.SIGQUIT, with_children=False)
            wait_until(lambda: not cluster.catalog.is_alive())
