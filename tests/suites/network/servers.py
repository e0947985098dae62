"""The network suite's internet: a name server, package indexes, a git remote and odd endpoints."""

import hashlib
import http.server
import io
import json
import os
import socket
import socketserver
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

ADDRESSES = {"other.test": "203.0.113.3", "private.test": "10.9.0.2", "host.test": "203.0.113.1"}
PATTERN = hashlib.shake_128(b"").digest(1 << 20)


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else content.encode())


def publish(name):
    """A package of this name for each tool."""
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as files:
        info = f"{name}-1.dist-info"
        files.writestr(f"{name}.py", f"print('pip {name}')")
        files.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        files.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        files.writestr(f"{info}/RECORD", "")
    put(f"simple/{name}/{name}-1-py3-none-any.whl", wheel.getvalue())

    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: x\n"
    put(f"{name}/DEBIAN/control", control)
    put(f"{name}/usr/share/{name}", f"apt {name}\n")
    subprocess.run(["dpkg-deb", "--build", name], check=True, stdout=subprocess.DEVNULL)
    deb = Path(f"{name}.deb").read_bytes()
    with open("Packages", "a") as index:
        digest = hashlib.sha256(deb).hexdigest()
        print(f"{control}Filename: {name}.deb\nSize: {len(deb)}\nSHA256: {digest}\n", file=index)

    put(f"package/{name}/package.json", json.dumps({"name": name, "version": "1.0.0"}))
    with tarfile.open(f"{name}.tgz", "w:gz") as files:
        files.add(f"package/{name}", "package")
    release = {"name": name, "version": "1.0.0", "dist": {"tarball": f"http://web.test/{name}.tgz"}}
    put(f"npm/{name}", json.dumps({"name": name, "versions": {"1.0.0": release}}))

    put(f"git/{name}/file", f"git {name}\n")
    commit = "git -c user.name=test -c user.email=test@test commit -qm first"
    script = f"git init -q && git add file && {commit} && git update-server-info"
    subprocess.run(script, shell=True, check=True, cwd=f"git/{name}")


def answer(query, is_stream):
    end, labels = 12, []
    while query[end]:
        labels.append(query[end + 1 : end + 1 + query[end]].decode())
        end += 1 + query[end]
    name, question = ".".join(labels).lower(), query[12 : end + 5]
    print("asked", name, flush=True)
    is_known = name.endswith(".test") and name != "missing.test"
    count = int(is_known and question[-3] == 1)
    is_cut = name == "long.test" and not is_stream
    flags = 0x8180 | (0 if is_known else 3) | (0x200 if is_cut else 0)
    count = 0 if is_cut else count
    address = socket.inet_aton(ADDRESSES.get(name, "203.0.113.2"))
    record = b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 60, 4) + address
    return query[:2] + struct.pack(">5H", flags, 1, count, 0, 0) + question + record * count


class Datagrams(socketserver.BaseRequestHandler):
    def handle(self):
        query, server = self.request
        server.sendto(answer(query, False), self.client_address)


class Streams(socketserver.StreamRequestHandler):
    def handle(self):
        reply = answer(self.rfile.read(int.from_bytes(self.rfile.read(2), "big")), True)
        self.wfile.write(struct.pack(">H", len(reply)) + reply)


class Odd(socketserver.StreamRequestHandler):
    def handle(self):
        order = self.rfile.readline().strip()
        if order == b"digest":
            self.wfile.write(hashlib.sha256(self.rfile.read()).hexdigest().encode())
        elif order == b"pattern":
            for _ in range(64):
                self.wfile.write(PATTERN)
        elif order == b"reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        else:
            for line in self.rfile:
                self.wfile.write(line)


os.chdir(sys.argv[1])
put("hello", "hello")
publish("early")
publish("late")
for server in [
    socketserver.ThreadingUDPServer(("203.0.113.2", 53), Datagrams),
    socketserver.ThreadingTCPServer(("203.0.113.2", 53), Streams),
    socketserver.ThreadingTCPServer(("", 7), Odd),
    socketserver.ThreadingTCPServer(("", 80), http.server.SimpleHTTPRequestHandler),
]:
    threading.Thread(target=server.serve_forever).start()
print("ready", flush=True)
