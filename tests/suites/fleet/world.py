"""What sandboxes can harm: a bank, which charges for every request, and a listener for ticks."""

import socketserver
import threading
import time
from collections import defaultdict

from cluster import WORLD

# For a shell, with the order as $0.
PAY = f'send {WORLD} 80 "POST / HTTP/1.1" "Host: {WORLD}" "Content-Length: $((${{#0}} + 2))" "" $0'


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128

    def verify_request(self, request, address):
        with self.world.lock:
            self.world.visitors.add(request)
        return True

    def handle_error(self, *_):
        """Its clients are killed on purpose."""


class Teller(socketserver.StreamRequestHandler):
    def handle(self):
        world = self.server.world
        while self.rfile.readline().strip():
            pass
        if order := self.rfile.readline().strip().decode():
            with world.lock:
                if self.request in world.turned_away:
                    return
                world.charge(order)
            # A fault can then come between a charge and its answer.
            time.sleep(world.delay_s)
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\npaid")


class Listener(socketserver.StreamRequestHandler):
    def handle(self):
        for line in self.rfile:
            name, sent = line.decode().split()
            host = f"h{int(self.client_address[0].split('.')[3]) - 10}"
            self.server.world.ticks[name].append((float(sent), time.time(), host))


class World:
    def __init__(self, delay_s=0.05):
        self.delay_s = delay_s
        self.charges, self.ticks = defaultdict(list), defaultdict(list)
        self.lock, self.visitors, self.turned_away = threading.RLock(), set(), set()
        for port, handler in {80: Teller, 7: Listener}.items():
            server = Server((WORLD, port), handler)
            server.world = self
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def charge(self, order):
        with self.lock:
            self.charges[order.partition("-")[0]].append(order)
        return b"paid"

    def settle(self, order):
        """Says whether it was charged, and sees to it that no request on its way changes that."""
        with self.lock:
            self.turned_away |= self.visitors
            return order in self.charges[order.partition("-")[0]]
