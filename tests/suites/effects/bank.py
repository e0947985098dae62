"""A mock payment service, with a git remote and a GraphQL endpoint. It ignores idempotency keys, so
each request that reaches it is a charge."""

import http.server
import json
import os
import socketserver
import ssl
import subprocess
import threading
import urllib.request

ADDRESS = "203.0.113.2"
SET_UP = """
key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
openssl req -x509 $key -keyout ca.key -out ca.pem -subj /CN=authority
openssl req -x509 $key -keyout bank.key -out bank.pem -subj /CN=bank -CA ca.pem -CAkey ca.key \\
    -addext subjectAltName=DNS:pay.test,DNS:other.test -addext basicConstraints=CA:FALSE
git init -q repo && cd repo && echo first >file && git add file
git -c user.name=test -c user.email=test@test commit -qm first
"""


class Bank:
    def __init__(self, folder):
        subprocess.run(["sh", "-ec", SET_UP], cwd=folder, check=True, capture_output=True)
        self.folder, self.authority = folder, folder / "ca.pem"
        self.heard, self.charges, self.news = [], [], []
        # Called with each step of a charge. It may return a status to answer with, or 0 for none.
        self.at = lambda step: None
        self.busy = threading.Lock()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "bank.pem", folder / "bank.key")
        for port, handler in {80: Teller, 81: Teller, 443: Teller, 7: Echo}.items():
            server = Server((ADDRESS, port), handler)
            server.bank = self
            if port == 443:
                server.socket = context.wrap_socket(server.socket, True, False)
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def bodies(self, path):
        return [body for _, where, _, body in self.heard if where.startswith(path)]

    def charge(self, order):
        """As a runtime on the host would."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return json.load(opener.open(f"http://{ADDRESS}/charges", json.dumps(order).encode()))


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128

    def handle_error(self, *_):
        """Its clients are killed on purpose."""


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        while data := self.connection.recv(100):
            self.wfile.write(data)


class Teller(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        bank, body = self.server.bank, self.body()
        bank.heard.append((self.command, self.path, self.headers, body))
        if self.path == "/webhook":
            bank.news.append(json.loads(body))
        if self.path.startswith("/repo/"):
            return self.serve_git(body)
        if self.command == "GET" or not self.path.startswith("/charges"):
            return self.answer(bank.at(self.path) or 200, str(len(bank.heard)).encode())
        with bank.busy:
            status, receipt = bank.at("received"), {"charge": len(bank.charges) + 1}
            if status is None:
                bank.charges.append({**json.loads(body), **receipt})
                status = bank.at("charged")
        self.close_connection |= status == 0
        if status != 0:
            self.answer(status or 200, json.dumps(receipt).encode())

    do_GET = do_PUT = do_DELETE = do_POST

    def body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def answer(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(body))
        self.send_header("Set-Cookie", "session=secret-of-the-bank")
        self.end_headers()
        self.wfile.write(body)

    def serve_git(self, body):
        path, _, query = self.path.partition("?")
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": self.server.bank.folder,
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "test",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("content-type", ""),
            "GIT_PROTOCOL": self.headers.get("git-protocol", ""),
        }
        ran = subprocess.run(
            ["git", "http-backend"], input=body, env=variables, capture_output=True
        )
        head, _, body = ran.stdout.partition(b"\r\n\r\n")
        self.answer(200, body, head.decode().partition("Content-Type: ")[2].split()[0])

    def log_message(self, *_):
        pass
