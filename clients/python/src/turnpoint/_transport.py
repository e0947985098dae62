"""The two ways to reach the daemon.

All the logic above this is written once, as coroutines. Over `Blocking` they never suspend, so
`finish` runs them with no event loop.
"""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
import ssl
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

import grpc
from google.protobuf.message import Message

from ._errors import DaemonUnavailable, Invalid, TurnpointError, from_reason
from ._options import Address, resolved

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Message)

_PACKAGE = "/turnpoint.v1."
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
]
# A host that has died says nothing.
_OVER_TCP = [
    *_OPTIONS,
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
# A daemon that is restarted or upgraded is back well within this.
_PATIENCE_S = 30


def finish(work: Coroutine[Any, Any, _T]) -> _T:
    try:
        work.send(None)
    except StopIteration as done:
        result: _T = done.value
        return result
    raise RuntimeError("a blocking call was suspended")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Stream(Generic[_M]):
    def __init__(self, transport: Transport, call: Any) -> None:
        self._transport, self._call = transport, call

    async def next(self) -> _M | None:
        with self._transport.translating():
            message: _M | None = await self._transport.read(self._call)
        return message

    def close(self) -> None:
        self._call.cancel()


class Transport(ABC):
    channels: Any

    def __init__(self, address: Address) -> None:
        self.address = resolved(address)
        given = {
            "authorization": self.address["token"] and f"Bearer {self.address['token']}",
            "turnpoint-tenant": self.address["tenant"],
        }
        self._headers = [(name, value) for name, value in given.items() if value]
        if not all(value.isascii() and value.isprintable() for _, value in self._headers):
            raise Invalid("a token or a tenant is one line of plain text")
        self._folder: int | None = None
        self._urls = [url.strip() for url in self.address["url"].split(",") if url.strip()]
        # Calls go to the first. The others are for hosts of a fleet.
        self._channels: deque[Any] = deque()
        try:
            self._channels.extend(
                map(self._dial, self._urls) if self._urls else [self._open_socket()]
            )
        except OSError as cause:
            self._release()
            raise self._unavailable(cause) from None
        self.is_closed = False

    def _open_socket(self) -> Any:
        # A socket's address holds 107 bytes, so the folder is named by a descriptor.
        self._folder = os.open(self.address["state_dir"], os.O_PATH)
        path = f"/proc/self/fd/{self._folder}/turnpoint.sock"
        with socket.socket(socket.AF_UNIX) as trial:
            trial.connect(path)
        return self.channels.insecure_channel(f"unix:{path}", _OPTIONS)

    def _dial(self, address: str) -> Any:
        url = urlsplit(address)
        host, is_secure = url.hostname or "", url.scheme == "https"
        if not is_secure and not (url.scheme == "http" and _is_loopback(host)):
            raise Invalid("the daemon's URL must start with https://, or with http:// for loopback")
        port = url.port or (443 if is_secure else 80)
        target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        if not is_secure:
            if len(self._urls) == 1:
                socket.create_connection((host, port), 10).close()
            return self.channels.insecure_channel(
                target, [*_OVER_TCP, ("grpc.enable_http_proxy", 0)]
            )
        roots = os.environ.get("SSL_CERT_FILE") or ssl.get_default_verify_paths().cafile
        trusted = grpc.ssl_channel_credentials(Path(roots).read_bytes() if roots else None)
        return self.channels.secure_channel(target, trusted, _OVER_TCP)

    def _release(self) -> None:
        if self._folder is not None:
            os.close(self._folder)

    def _unavailable(self, cause: object) -> DaemonUnavailable:
        if self.address["url"]:
            return DaemonUnavailable(f"cannot reach a daemon at {self.address['url']} ({cause})")
        advice = "start one with `turnpoint serve`, or set TURNPOINT_STATE_DIR"
        if isinstance(cause, PermissionError):
            advice = "only root and the daemon's group may use its socket"
        folder = self.address["state_dir"]
        return DaemonUnavailable(f"cannot reach a daemon in {folder} ({cause}); {advice}")

    @contextmanager
    def translating(self) -> Iterator[None]:
        if self.is_closed:
            raise TurnpointError("this handle is closed; use open() for another")
        channel = self._channels[0]
        try:
            yield
        except grpc.RpcError as error:
            failure: Any = error
            trailers = {key: value for key, value in failure.trailing_metadata() or ()}
            reason = trailers.get("turnpoint-reason")
            if failure.code() == grpc.StatusCode.UNAVAILABLE and self._channels[0] is channel:
                self._channels.rotate(-1)
            if reason is None and failure.code() == grpc.StatusCode.UNAVAILABLE:
                raise self._unavailable(failure.details()) from None
            if failure.code() == grpc.StatusCode.OUT_OF_RANGE:
                reason = "INVALID"
            raise from_reason(reason or "", failure.details()) from None

    async def insist(self, attempt: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        """Rides out a restart of the daemon, or a takeover. `attempt` must be safe to repeat."""
        since = None
        while True:
            began = time.monotonic()
            try:
                return await attempt()
            except DaemonUnavailable:
                now = time.monotonic()
                # An attempt that lasted had a daemon, so this is a new absence.
                since = now if since is None or now - began > 1 else since
                if now - since > _PATIENCE_S:
                    raise
                await self.sleep(0.1)

    async def call(self, method: str, request: Message, answer: type[_M]) -> _M:
        async def attempt() -> _M:
            return await self._answer("unary_unary", method, request, answer)

        return await self.insist(attempt)

    async def send(self, method: str, requests: Iterator[Message], answer: type[_M]) -> _M:
        return await self._answer("stream_unary", method, requests, answer)

    def stream(self, method: str, request: Message, answer: type[_M]) -> Stream[_M]:
        with self.translating():
            return Stream(self, self._start("unary_stream", method, request, answer))

    async def _answer(self, kind: str, method: str, request: object, answer: type[_M]) -> _M:
        with self.translating():
            message: _M = await self.settle(self._start(kind, method, request, answer))
        return message

    def _start(self, kind: str, method: str, request: object, answer: type[Message]) -> Any:
        def encode(message: Message) -> bytes:
            return message.SerializeToString()

        path = _PACKAGE + (method if "/" in method else f"Turnpoint/{method}")
        return getattr(self._channels[0], kind)(path, encode, answer.FromString)(
            request, metadata=self._headers
        )

    async def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            for channel in self._channels:
                await self.settle(channel.close())
            self._release()

    @abstractmethod
    async def settle(self, outcome: Any) -> Any: ...

    @abstractmethod
    async def read(self, call: Any) -> Any: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def offload(self, work: Callable[[], _T]) -> _T:
        """Runs work that blocks."""

    @abstractmethod
    def beside(self, work: Coroutine[Any, Any, None]) -> object:
        """Starts work that nobody waits for. The result must be kept while it matters."""


class Blocking(Transport):
    channels = grpc

    async def settle(self, outcome: Any) -> Any:
        return outcome

    async def read(self, call: Any) -> Any:
        with suppress(StopIteration):
            return next(call)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, work: Callable[[], _T]) -> _T:
        return work()

    def beside(self, work: Coroutine[Any, Any, None]) -> object:
        thread = threading.Thread(target=finish, args=[work], daemon=True)
        thread.start()
        return thread


class Concurrent(Transport):
    channels = grpc.aio

    async def settle(self, outcome: Any) -> Any:
        return await outcome

    async def read(self, call: Any) -> Any:
        message = await call.read()
        return message if isinstance(message, Message) else None

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], _T]) -> _T:
        return await asyncio.to_thread(work)

    def beside(self, work: Coroutine[Any, Any, None]) -> object:
        return asyncio.create_task(work)
