#!/usr/bin/env python3
"""Measures uploads, takeovers and the shared catalog. It needs root; see docs/benchmarks.md."""

import argparse
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median

from cluster import CATALOG_URL, Cluster, Host, output, running_cluster, wait_until

CACHE = Path("/var/cache/turnpoint-dev")
TURNS = 100
RECORDINGS = [
    "configure-git-webserver.coder",
    "fibonacci-server.gpt5",
    "git-multibranch.c4",
    "nginx-request-logging.c4",
]
SECONDS, ROUNDS = 5, 3
COUNTS = """SELECT txid_current() AS writes, xact_commit AS statements FROM pg_stat_database
    WHERE datname = 'postgres'"""


def uploaded(host: Host) -> int:
    wait_until(lambda: not host.uploads()["backlog"])
    return int(host.uploads()["uploaded_bytes"])


def times(host: Host, name: str, kind: str) -> list[float]:
    return [it["unix_ms"] / 1000 for it in host.json("journal", name) if it["kind"] == kind]


def uploads(cluster: Cluster, _: argparse.Namespace) -> bool:
    """The larger sandbox has ten copies of the smaller one's tree."""
    (host,), tree, means = cluster.start_hosts(1), cluster.folder / "tree", []
    print("Files | MiB | Bytes of a turn that writes 4,096: median | mean | Until remote: median")
    for copies in [[tree], [tree / f"copy{it}" for it in range(9)]]:
        for copy in copies:
            output("cp", "-a", CACHE / "demo-root", copy)
        host.json("create", "box", "--rootfs", tree)
        host.json("exec", "box", "-d", "--", "sleep", "999999")
        host.json("turn", "box", "--remote")
        sizes = []
        for turn in range(TURNS):
            before = uploaded(host)
            host.sh("box", f"head -c 4096 /dev/urandom >/root/file{turn % 10}")
            host.json("turn", "box", "--remote")
            sizes.append(uploaded(host) - before)
        durable, remote = (
            times(host, "box", it)[-TURNS:] for it in ["turn_durable", "turn_remote"]
        )
        lag_ms = 1000 * median(b - a for a, b in zip(durable, remote, strict=True))
        files, size = len(output("find", tree).splitlines()), output("du", "-sm", tree).split()[0]
        print(f"{files} | {size} | {median(sizes):.0f} | {mean(sizes):.0f} | {lag_ms:.0f} ms")
        means.append(mean(sizes))
        host.json("rm", "box")
    shutil.rmtree(tree)
    print(f"The means' ratio is {means[1] / means[0]:.2f}; the target is no growth")
    return means[1] < 1.05 * means[0]


def takeover(cluster: Cluster, options: argparse.Namespace) -> bool:
    """The runs are played side by side at their own pace, and are taken over all at once."""
    doomed, heir = cluster.start_hosts(2)
    for host in [doomed, heir]:
        host.json("create", host.name, "--rootfs", CACHE / "test-root")
        uploaded(host)
    doomed.json("rm", doomed.name)
    before, (counts,), start = uploaded(doomed), cluster.sql(COUNTS), time.time()
    time.sleep(10)
    (idle,) = cluster.sql(COUNTS)
    idle_rates = {it: (idle[it] - counts[it]) / (time.time() - start) / 2 for it in counts}
    start = time.time()

    def replay(name: str) -> float:
        words = ["--keep", "--name", name, "--rootfs", CACHE / "test-root"]
        doomed.json("replay", options.traces / f"{name}.json", *words)
        return times(doomed, name, "command_ended")[-1] - times(doomed, name, "created")[0]

    def resume(name: str) -> float:
        wait_until(lambda: not heir.run("restore", name).returncode)
        heir.sh(name, "true")
        return time.time()

    with ThreadPoolExecutor() as pool:
        replays = list(pool.map(replay, RECORDINGS))
        sent, (counts,), took = uploaded(doomed) - before, cluster.sql(COUNTS), time.time() - start
        turns = sum(len(doomed.json("log", it)) - 1 for it in RECORDINGS)
        objects = len(cluster.sql("SELECT 1 FROM parts"))
        killed = time.time()
        doomed.kill()
        lapsed = cluster.sql("SELECT extract(epoch FROM min(expires)) AS at FROM hosts")[0]["at"]
        doomed.destroy()
        resumed = list(pool.map(resume, RECORDINGS))

    print("Run | Replay | Takeover from the lapse | Ratio | From the kill | Ratio")
    for name, replayed, at in zip(RECORDINGS, replays, resumed, strict=True):
        cells = [f"{at - it:.2f} s | {replayed / (at - it):.1f}" for it in (lapsed, killed)]
        print(name, f"{replayed:.1f} s", *cells, sep=" | ")
    print(f"The target is 10; the lease is {cluster.lease_s} s")
    print(f"Each of {turns} turns: {sent / turns:.0f} bytes in {objects / turns:.2f} objects")
    for it, rate in idle_rates.items():
        each = (counts[it] - idle[it] - 2 * rate * took) / turns
        print(f"{it}: {each:.1f} for a turn, and {rate:.1f} a second for an idle host")

    (other,) = cluster.start_hosts(1)
    for name in RECORDINGS:
        start = time.time()
        heir.json("migrate", name, "--to", other.name)
        asleep = times(other, name, "woke")[-1] - times(other, name, "slept")[-1]
        print(f"A move of {name}: {time.time() - start:.2f} s, asleep for {asleep:.2f} s")
    return all(it >= 10 * (at - lapsed) for it, at in zip(replays, resumed, strict=True))


def catalog(cluster: Cluster, options: argparse.Namespace) -> bool:
    """Both run over TLS, and wait for the disk at each commit."""
    pgbench, ratios, turns = cluster.tools / "pgbench", [], 0.0
    cluster.start_catalog()
    output(pgbench, "--initialize", "--scale=16", CATALOG_URL)
    print("Connections | Turns a second | pgbench's transactions | Ratio")
    for clients in [1, 4, 16]:
        ours, theirs = [], []
        for _ in range(ROUNDS):
            said = output(pgbench, "-c", clients, "-j", min(clients, 2), "-T", SECONDS, CATALOG_URL)
            theirs.append(float(re.findall(r"tps = ([\d.]+)", said)[0]))
            program = options.bin.parent / "examples/commit_rate"
            ours.append(float(output(program, CATALOG_URL, clients, SECONDS)))
        ratios.append(median(ours) / median(theirs))
        turns += SECONDS * sum(ours)
        print(f"{clients} | {median(ours):.0f} | {median(theirs):.0f} | {ratios[-1]:.2f}")
    tables = "pg_stat_user_tables WHERE relname NOT LIKE 'pgbench%'"
    (size,) = cluster.sql(f"SELECT sum(pg_total_relation_size(relid)) AS bytes FROM {tables}")
    print(f"The target is 0.5; each turn took {size['bytes'] / turns:.0f} bytes of the database")
    return min(ratios) >= 0.5


def main() -> int:
    parts = {it.__name__: it for it in [uploads, takeover, catalog]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--bin", type=Path, default="target/release/turnpoint")
    parser.add_argument("--traces", type=Path, default="../shared/traces/terminal-bench")
    parser.add_argument("--lease", type=float, default=15, metavar="SECONDS")
    options = parser.parse_args()
    if os.geteuid():
        parser.error("it needs root")
    options.bin = options.bin.absolute()
    with running_cluster(options.bin, CACHE / "services", options.lease, fsync=True) as cluster:
        return 0 if parts[options.part](cluster, options) else 1


if __name__ == "__main__":
    sys.exit(main())
