"""Counts its visits, in memory only. Its secret tells this process from a restarted one."""

import itertools
import os
import socket

secret = os.urandom(4).hex()
server = socket.create_server(("127.0.0.1", 8000))
# Go into the background only now, so that the caller finds the port open.
if os.fork():
    os._exit(0)
os.setsid()

for visit in itertools.count(1):
    peer, _ = server.accept()
    with peer, peer.makefile("rb") as request:
        while request.readline().strip():
            pass
        peer.sendall(f"HTTP/1.0 200 OK\r\n\r\nvisit {visit}, secret {secret}\n".encode())
