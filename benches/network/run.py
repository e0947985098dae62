#!/usr/bin/env python3
"""Downloads a gigabyte through a sandbox's gateway, and directly, in turns.

Usage, as root: benches/network/run.py TURNPOINT [ROOTFS]

The server and the daemon are each in a network namespace that this makes and removes.
Exits 0 if the targets are met, and 3 if one is missed.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

ROUNDS = 9
MEGABYTES = 1000
# It sends from memory with no copy, so that it is not what limits the direct download.
SERVER = """
import os, socket
block = os.memfd_create("block"); os.write(block, os.urandom(1_000_000))
server = socket.create_server(("", 80))
while client := server.accept()[0]:
    megabytes = int(client.recv(4096).split()[1][1:])
    client.sendall(b"HTTP/1.0 200 OK\\r\\nContent-Length: %d000000\\r\\n\\r\\n" % megabytes)
    for _ in range(megabytes):
        sent = 0
        while sent < 1_000_000:
            sent += os.sendfile(client.fileno(), block, sent, 1_000_000 - sent)
    client.close()
"""


def say(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def start(stack: ExitStack, *command: str) -> int:
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process.pid


def namespace(stack: ExitStack) -> int:
    holder = start(stack, "unshare", "--net", "sleep", "infinity")
    while Path(f"/proc/{holder}/comm").read_text() != "sleep\n":
        time.sleep(0.01)
    return holder


def status(pid: int, name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def download(wrapper: list[str], megabytes: int) -> float:
    """Megabytes a second, by curl's own clock."""
    curl = [
        "curl",
        "-sSf",
        "--noproxy",
        "*",
        "-o",
        "/dev/null",
        "-w",
        "%{size_download} %{time_total}",
    ]
    size, seconds = say(*wrapper, *curl, f"http://203.0.113.2/{megabytes}").split()
    assert int(size) == megabytes * 1_000_000
    return megabytes / float(seconds)


def measure(stack: ExitStack, program: str, rootfs: str) -> bool:
    state = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="turnpoint-bench-", dir="/var/tmp")
    )
    turnpoint = [program, "--state-dir", state]
    holders = namespace(stack), namespace(stack)
    host, internet = (["nsenter", f"--net=/proc/{pid}/ns/net"] for pid in holders)
    say(*host, *f"ip link add wire type veth peer name wire netns {holders[1]}".split())
    for number, inside in enumerate([host, internet], 1):
        say(
            *inside,
            "sh",
            "-ec",
            f"ip address add 203.0.113.{number}/24 dev wire; ip link set wire up",
        )
    start(stack, *internet, sys.executable, "-c", SERVER)
    stack.callback(say, *turnpoint, "purge", "--yes")
    daemon = start(stack, *host, *turnpoint, "serve", "--pool-size", "1G")
    while subprocess.run([*turnpoint, "status"], capture_output=True).returncode:
        if "zombie" in Path(f"/proc/{daemon}/status").read_text():
            sys.exit("the daemon did not start; `turnpoint doctor` says why")
        time.sleep(0.05)
    made = json.loads(say(*turnpoint, "create", "box", "--rootfs", rootfs, "--network", "--json"))
    shim, sandbox = status(made["init_pid"], "PPid"), [*turnpoint, "exec", "box", "--"]

    download(sandbox, 10)
    small_kib = status(shim, "VmHWM")
    rounds = [(download(host, MEGABYTES), download(sandbox, MEGABYTES)) for _ in range(ROUNDS)]
    large_kib = status(shim, "VmHWM")

    for title, speeds in zip(["direct", "gateway"], zip(*rounds, strict=True), strict=True):
        spread = f"{min(speeds):.0f} to {max(speeds):.0f}"
        print(f"{title}: median {statistics.median(speeds):.0f} MB/s ({spread})")
    ratio = statistics.median(it[1] for it in rounds) / statistics.median(it[0] for it in rounds)
    growth = large_kib / small_kib
    print(f"speed: {ratio:.2f} of direct; the target is 0.50 or more")
    print(f"peak memory: {large_kib} KiB, {growth:.2f} of that after 10 MB; the target is 1.10")
    return ratio >= 0.5 and growth <= 1.1


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    with ExitStack() as cleanups:
        tree = sys.argv[2] if sys.argv[2:] else "/var/cache/turnpoint-dev/demo-root"
        is_met = measure(cleanups, sys.argv[1], tree)
    sys.exit(0 if is_met else 3)
