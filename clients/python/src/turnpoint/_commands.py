"""Runs a command, and follows it across a restart of the daemon."""

from __future__ import annotations

import signal
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Literal

from ._errors import TurnpointError
from ._options import new_id
from ._results import Result
from ._transport import Transport
from .v1 import turnpoint_pb2 as pb

Listener = Callable[[Literal["stdout", "stderr"], bytes], object]

CHUNK_BYTES = 1 << 20
# Of each stream. A listener hears all of it.
_KEPT_BYTES = 64 << 20


class Follower:
    """One command, from its start or from the start of its output."""

    def __init__(self, transport: Transport, sandbox: str, agent: str, command: int = 0) -> None:
        self._transport, self._sandbox, self._agent = transport, sandbox, agent
        self.command = command
        self._offset = 0
        self._kept = {pb.STREAM_STDOUT: bytearray(), pb.STREAM_STDERR: bytearray()}
        self._truncated = False
        self._feeding: object = None

    async def run(
        self, template: pb.ExecRequest, data: bytes | None, listener: Listener | None
    ) -> Result | None:
        """`None` for a background job. One that its caller gives up on is killed."""
        request = pb.ExecRequest(sandbox=self._sandbox, agent=self._agent, request_id=new_id())
        request.MergeFrom(template)
        request.open_input = data is not None

        async def attempt() -> Result | None:
            if not self.command:
                return await self._read("Exec", request, data, listener)
            return None if request.background else await self._attach(True, listener)

        try:
            return await self._transport.insist(attempt)
        except BaseException as error:
            if self.command and not isinstance(error, TurnpointError):
                with suppress(TurnpointError):
                    await self.signal(signal.SIGKILL)
            raise

    async def follow(self, wait: bool, listener: Listener | None) -> Result | None:
        return await self._transport.insist(lambda: self._attach(wait, listener))

    async def signal(self, number: int) -> None:
        request = pb.SignalRequest(
            sandbox=self._sandbox,
            agent=self._agent,
            command=self.command,
            signal=number,
            request_id=new_id(),
        )
        await self._transport.call("Signal", request, pb.SignalResponse)

    async def _attach(self, wait: bool, listener: Listener | None) -> Result | None:
        request = pb.AttachRequest(
            sandbox=self._sandbox, command=self.command, offset=self._offset, follow=wait
        )
        return await self._read("Attach", request, None, listener)

    async def _read(
        self,
        method: str,
        request: pb.ExecRequest | pb.AttachRequest,
        data: bytes | None,
        listener: Listener | None,
    ) -> Result | None:
        with closing(self._transport.stream(method, request, pb.CommandEvent)) as events:
            while (event := await events.next()) is not None:
                if event.HasField("started"):
                    self.command = event.started.command
                    if data is not None:
                        self._feeding = self._transport.beside(self._feed(data))
                elif event.HasField("output"):
                    self._hear(event.output, listener)
                elif event.HasField("exit"):
                    stdout, stderr = map(bytes, self._kept.values())
                    code, timed_out = event.exit.code, event.exit.timed_out
                    return Result(self.command, code, stdout, stderr, timed_out, self._truncated)
        return None

    def _hear(self, output: pb.Output, listener: Listener | None) -> None:
        kept = self._kept[output.stream]
        room = _KEPT_BYTES - len(kept)
        kept += output.data[:room]
        self._truncated |= output.offset != self._offset or len(output.data) > room
        self._offset = output.offset + len(output.data)
        if listener:
            listener("stdout" if output.stream == pb.STREAM_STDOUT else "stderr", output.data)

    async def _feed(self, data: bytes) -> None:
        # Whatever stops this also ends the command's own stream, which says why.
        with suppress(TurnpointError):
            for start in range(0, len(data) or 1, CHUNK_BYTES):
                request = pb.WriteInputRequest(
                    sandbox=self._sandbox,
                    agent=self._agent,
                    command=self.command,
                    data=data[start : start + CHUNK_BYTES],
                    close=start + CHUNK_BYTES >= len(data),
                    request_id=new_id(),
                )
                answer = await self._transport.call("WriteInput", request, pb.WriteInputResponse)
                if not answer.accepted:
                    return
