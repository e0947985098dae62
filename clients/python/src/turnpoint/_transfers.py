"""Moves files, folders and large states between here and the daemon, in pieces."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterator
from contextlib import closing
from typing import IO

from google.protobuf.message import Message

from . import _archives
from ._commands import CHUNK_BYTES
from ._options import new_id
from ._transport import Transport
from .v1 import turnpoint_pb2 as pb


class Transfers:
    def __init__(self, transport: Transport, sandbox: str, agent: str) -> None:
        self._transport, self._sandbox, self._agent = transport, sandbox, agent

    async def write(self, path: str, content: bytes, mode: int | None) -> tuple[int, None]:
        return await self._upload(pb.UploadRequest(path=path, mode=mode), io.BytesIO(content))

    async def copy_in(self, local: str, path: str) -> tuple[int, None]:
        with tempfile.TemporaryFile() as archive:
            await self._transport.offload(lambda: _archives.pack(local, archive))
            return await self._upload(pb.UploadRequest(path=path, archive=True), archive)

    async def read(self, path: str) -> bytes:
        content = io.BytesIO()
        await self._download(path, False, content)
        return content.getvalue()

    async def copy_out(self, path: str, local: str) -> None:
        with tempfile.TemporaryFile() as archive:
            await self._download(path, True, archive)
            archive.seek(0)
            top = _archives.top_name(path)
            await self._transport.offload(lambda: _archives.unpack(archive, top, local))

    async def agent_state(self, answer: pb.RestoreResponse) -> bytes | None:
        if answer.HasField("agent_state"):
            return answer.agent_state
        has_data = any(blob.data for blob in answer.layers.blobs.values())
        if has_data or not answer.HasField("agent_state_bytes"):
            return None
        return await self.state_at(answer.turn.turn)

    async def state_at(self, turn: int) -> bytes:
        state = io.BytesIO()
        request = pb.ReadAgentStateRequest(sandbox=self._sandbox, agent=self._agent, turn=turn)
        await self._receive("ReadAgentState", request, state)
        return state.getvalue()

    async def _upload(self, first: pb.UploadRequest, content: IO[bytes]) -> tuple[int, None]:
        first.sandbox, first.agent, first.request_id = self._sandbox, self._agent, new_id()

        def pieces() -> Iterator[pb.UploadRequest]:
            content.seek(0)
            yield first
            while data := content.read(CHUNK_BYTES):
                yield pb.UploadRequest(data=data)
            yield pb.UploadRequest(last=True)

        async def attempt() -> pb.UploadResponse:
            return await self._transport.send("Upload", pieces(), pb.UploadResponse)

        return (await self._transport.insist(attempt)).command, None

    async def _download(self, path: str, archive: bool, to: IO[bytes]) -> None:
        request = pb.DownloadRequest(
            sandbox=self._sandbox, agent=self._agent, path=path, archive=archive
        )
        await self._receive("Download", request, to)

    async def _receive(self, method: str, request: Message, to: IO[bytes]) -> None:
        async def attempt() -> None:
            to.seek(0)
            to.truncate()
            with closing(self._transport.stream(method, request, pb.DownloadResponse)) as pieces:
                while (piece := await pieces.next()) is not None:
                    to.write(piece.data)

        await self._transport.insist(attempt)
