"""Prints each listening port, the program behind it, and the first line of its answer."""

import glob
import os
import socket
from contextlib import suppress
from pathlib import Path

owners = {}
for link in glob.glob("/proc/[0-9]*/fd/*"):
    with suppress(OSError):
        owners[os.readlink(link)] = (Path(link).parents[1] / "comm").read_text().strip()
tables = "".join(Path("/proc/net", it).read_text() for it in ("tcp", "tcp6"))
rows = [row for row in map(str.split, tables.splitlines()) if row[3] == "0A"]
ports = {int(row[1].split(":")[1], 16): owners[f"socket:[{row[9]}]"] for row in rows}
for port, program in sorted(ports.items()):
    with socket.create_connection(("localhost", port), timeout=60) as server:
        server.sendall(b"GET /fib?n=10 HTTP/1.0\r\n\r\n")
        print(port, program, server.makefile().readline().strip())
