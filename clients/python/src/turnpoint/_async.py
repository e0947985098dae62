"""A sandbox. `Sandbox` is this class too, run over a transport that blocks."""

from __future__ import annotations

import os
import re
import signal as signals
from collections import deque
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from typing_extensions import Unpack

from ._commands import Follower, Listener
from ._effects import Accountable
from ._errors import CommandFailed, NotDurable, NotFound, NotRunning, Refused, Rewound, Untold
from ._layers import Layers
from ._options import (
    Address,
    Command,
    CommandOptions,
    CreateOptions,
    HostPath,
    Route,
    check_names,
    constant,
    create_request,
    exec_request,
    label_of,
    new_id,
    number_of,
)
from ._oversight import Overseen
from ._results import Info, Redone, Restored, Result, Turn
from ._transfers import Transfers
from ._transport import Concurrent, Transport
from .v1 import turnpoint_pb2 as pb

_T = TypeVar("_T")
# Something that changed the sandbox. Doing it gives its command's number, and any result.
_Step = Callable[[], Awaitable[tuple[int, Result | None]]]
_MAX_STEPS = 1000


@dataclass
class OpenTurn:
    """What `with sandbox.turn()` gives."""

    state: bytes | Layers | None = None
    """Set this to have it saved with the turn, and handed back by a restore."""
    number: int | None = None
    """Set as the block ends."""


class Opening:
    """A sandbox on its way: await it, or use it in `async with`."""

    def __init__(self, work: Coroutine[Any, Any, AsyncSandbox]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, AsyncSandbox]:
        return self._work.__await__()

    async def __aenter__(self) -> AsyncSandbox:
        self._sandbox = await self._work
        return self._sandbox

    async def __aexit__(self, *_: object) -> None:
        await self._sandbox.__aexit__()


class AsyncSandbox(Overseen, Accountable):
    """One agent's handle on a sandbox.

    As a context manager, one that came from `create` or `fork` removes its sandbox at the end.
    """

    def __init__(self, transport: Transport, name: str, agent: str, owns: bool) -> None:
        self.name, self.agent = name, agent
        self._transport, self._owns = transport, owns
        self._transfers = Transfers(transport, name, agent)
        # What a crash could still undo, by command; and how much of it the last turn covers.
        self._steps: dict[int, _Step] = {}
        self._ended_through = 0
        self._owed: deque[tuple[int, _Step]] = deque()
        self._unrecorded, self._abandoned = {}, []

    def __repr__(self) -> str:
        return f"<sandbox {self.name}>"

    @classmethod
    def create(cls, name: str | None = None, **options: Unpack[CreateOptions]) -> Opening:
        """Starts a sandbox from an `image` or a `rootfs`. With no name, one is made up."""
        return Opening(cls._connect(Concurrent, options, create_request(name, options)))

    @classmethod
    def open(cls, name: str, **address: Unpack[Address]) -> Opening:
        """Finds a sandbox that exists."""
        check_names(address, Address.__optional_keys__)
        return Opening(cls._connect(Concurrent, address, pb.GetSandboxRequest(sandbox=name)))

    @classmethod
    async def find(
        cls, labels: Mapping[str, str | None] | None = None, **address: Unpack[Address]
    ) -> list[Info]:
        """The sandboxes that have all these labels. A value of `None` matches any."""
        return await cls._find(Concurrent(address), labels)

    @classmethod
    async def _connect(
        cls,
        kind: type[Transport],
        address: Address,
        request: pb.CreateRequest | pb.GetSandboxRequest,
    ) -> AsyncSandbox:
        transport, owns = kind(address), isinstance(request, pb.CreateRequest)
        try:
            found = await transport.call("Create" if owns else "GetSandbox", request, pb.Sandbox)
        except BaseException:
            await transport.close()
            raise
        return cls(transport, found.name, address.get("agent", ""), owns)

    @staticmethod
    async def _find(transport: Transport, labels: Mapping[str, str | None] | None) -> list[Info]:
        wanted = [
            key if value is None else f"{key}={value}" for key, value in (labels or {}).items()
        ]
        try:
            request = pb.ListSandboxesRequest(labels=wanted)
            found = await transport.call("ListSandboxes", request, pb.ListSandboxesResponse)
        finally:
            await transport.close()
        return [Info._of(sandbox) for sandbox in found.sandboxes]

    async def __aenter__(self) -> AsyncSandbox:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._owns and not self._transport.is_closed:
                with suppress(NotFound):
                    await self.remove()
        finally:
            await self.close()

    async def close(self) -> None:
        """Lets go of the daemon, and leaves the sandbox as it is."""
        await self._transport.close()

    async def remove(self) -> None:
        """Removes the sandbox and its checkpoints, and closes this handle."""
        request = pb.RemoveRequest(sandbox=self.name, request_id=new_id())
        await self._transport.call("Remove", request, pb.RemoveResponse)
        await self.close()

    async def info(self) -> Info:
        request = pb.GetSandboxRequest(sandbox=self.name)
        return Info._of(await self._transport.call("GetSandbox", request, pb.Sandbox))

    async def exec(
        self,
        command: Command,
        *,
        input: bytes | str | None = None,
        check: bool = False,
        on_output: Listener | None = None,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Passes the gate and runs a command: a string with the shell, or a list as it is."""
        request = exec_request(command, options)
        data = input.encode() if isinstance(input, str) else input
        _, result = await self._do(
            self._running(request, data, on_output), self._running(request, data, None)
        )
        assert result is not None
        if check and result.code:
            raise CommandFailed(result)
        return result

    async def start(
        self, command: Command, *, restartable: bool = False, **options: Unpack[CommandOptions]
    ) -> int:
        """Starts a background job, and returns its number."""
        request = exec_request(command, options)
        request.background, request.restartable = True, restartable
        return (await self._do(self._running(request, None, None)))[0]

    async def wait(self, job: int, *, on_output: Listener | None = None) -> Result:
        """Waits for a job to end."""
        result = await self._told(self._follower(job).follow(True, on_output))
        assert result is not None
        return result

    async def output(self, job: int) -> str:
        """What a job has printed so far, on both streams."""
        pieces: list[bytes] = []
        await self._told(self._follower(job).follow(False, lambda _, data: pieces.append(data)))
        return b"".join(pieces).decode(errors="replace")

    async def signal(self, job: int, number: int = signals.SIGTERM) -> None:
        """Signals a job's process group."""
        await self._told(self._follower(job).signal(number))

    async def write(self, path: str, data: bytes | str, *, mode: int | None = None) -> None:
        """Writes one file, whole or not at all."""
        content = data.encode() if isinstance(data, str) else bytes(data)
        await self._do(lambda: self._transfers.write(path, content, mode))

    async def read(self, path: str) -> bytes:
        """Reads one regular file."""
        return await self._told(self._transfers.read(path))

    async def copy_in(self, local: HostPath, path: str) -> None:
        """Copies a file or folder into the sandbox, as `cp -r` would."""
        source = os.path.join(os.getcwd(), local)
        await self._do(lambda: self._transfers.copy_in(source, path))

    async def copy_out(self, path: str, local: HostPath) -> None:
        """Copies a file or folder out of the sandbox, as `cp -r` would."""
        await self._told(self._transfers.copy_out(path, os.fspath(local)))

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[OpenTurn]:
        """Wraps the tool calls between two calls to the model.

        It passes the gate, and ends the turn unless the block raises.
        """
        await self.begin_turn()
        turn = OpenTurn()
        yield turn
        turn.number = (await self.end_turn(turn.state)).number

    async def begin_turn(self, *, waive: bool = False) -> Turn | None:
        """Waits until this agent's last turn is durable, and returns it.

        With `waive`, it goes on even if that could not be saved.
        """
        request = pb.BeginTurnRequest(sandbox=self.name, agent=self.agent, waive=waive)
        through = self._ended_through
        answer = await self._told(self._transport.call("BeginTurn", request, pb.BeginTurnResponse))
        if answer.last.state == pb.TURN_STATE_DURABLE:
            self._steps = {number: step for number, step in self._steps.items() if number > through}
        return Turn._of(answer.last) if answer.HasField("last") else None

    async def end_turn(
        self,
        state: bytes | Layers | None = None,
        *,
        wait: bool = False,
        remote: bool = False,
        drop: Sequence[str] = (),
    ) -> Turn:
        """Starts the checkpoint. Call it just before the model; `state` is up to 64 MiB.

        `remote` waits for the upload too. `drop` names the layers that are left out on purpose.
        """
        request = pb.EndTurnRequest(
            sandbox=self.name,
            agent=self.agent,
            agent_state=None if isinstance(state, Layers) else state,
            layers=state._message() if isinstance(state, Layers) else None,
            dropped=[drop] if isinstance(drop, str) else drop,
            request_id=new_id(),
        )
        through = max(self._steps, default=0)
        turn = await self._told(self._transport.call("EndTurn", request, pb.Turn))
        self._ended_through = through
        if wait or remote:
            asked = pb.GetTurnRequest(sandbox=self.name, turn=turn.turn, wait=True, remote=remote)
            turn = await self._transport.call("GetTurn", asked, pb.Turn)
            if turn.state != pb.TURN_STATE_DURABLE or turn.lost:
                await self._raise_any_rewind()
                why = "it was lost with its host" if turn.lost else turn.reason
                raise NotDurable(
                    f"turn {turn.turn} was not saved: {why}; the next call tries again"
                )
        return Turn._of(turn)

    async def turns(self) -> list[Turn]:
        """Oldest first."""
        request = pb.ListTurnsRequest(sandbox=self.name)
        return [
            Turn._of(turn)
            for turn in (
                await self._transport.call("ListTurns", request, pb.ListTurnsResponse)
            ).turns
        ]

    async def kill(self) -> None:
        """Destroys the running instance, as a crash would."""
        await self._transport.call(
            "Kill", pb.KillRequest(sandbox=self.name, request_id=new_id()), pb.Sandbox
        )

    async def sleep(self) -> None:
        """Saves it as it stands, and gives back its memory. The next command wakes it."""
        await self._transport.call("Sleep", pb.SleepRequest(sandbox=self.name), pb.Sandbox)

    async def pin(self, turn: int | None = None, *, label: str | None = None) -> Turn:
        """Keeps a turn's checkpoint, or the head's, from being collected."""
        request = pb.PinRequest(sandbox=self.name, turn=turn, label=label)
        return Turn._of(await self._transport.call("Pin", request, pb.Turn))

    async def unpin(self, turn: int | str) -> None:
        request = pb.PinRequest(
            sandbox=self.name, turn=number_of(turn), label=label_of(turn), remove=True
        )
        await self._transport.call("Pin", request, pb.Turn)

    async def restore(
        self,
        turn: int | str | None = None,
        *,
        files_only: bool = False,
        undo: bool = False,
        effects: Route | None = None,
    ) -> Restored:
        """Goes back to a turn or a label, or to the head; or acknowledges that it is back there.

        With `undo`, it goes to where it was just before the last restore. `effects` is the route
        past any declared or guarded ones; compensations run on after it returns.
        """
        request = pb.RestoreRequest(
            sandbox=self.name,
            agent=self.agent,
            turn=number_of(turn),
            label=label_of(turn),
            undo=undo,
            effects=constant(pb.EffectRoute, "EFFECT_ROUTE", effects),
            files_only=files_only,
            request_id=new_id(),
        )
        answer = await self._transport.call("Restore", request, pb.RestoreResponse)
        self._steps.clear()
        self._owed.clear()
        return await self._restored(answer)

    async def saved_state(self) -> bytes | None:
        """What this agent had last given to `end_turn`, as of the head. It changes nothing."""
        try:
            return await self._transfers.state_at((await self.info()).head)
        except NotFound:
            await self.info()
            return None

    async def resume(self, only_if: Callable[[bytes], bool] | None = None) -> Restored | None:
        """For an agent that starts, perhaps after a crash: goes back to its last turn.

        `None` if it has no state, or `only_if` turns that down. The sandbox is then left as it is.
        """
        with suppress(Rewound, NotRunning):
            await self.begin_turn(waive=True)
        state = await self.saved_state()
        if state is not None and (only_if is None or only_if(state)):
            return await self.restore(effects="replay")
        await self._carry_on()
        return None

    async def _carry_on(self) -> None:
        """From wherever a crash has left it."""
        await self.acknowledge()
        if (await self.info()).state == "crashed":
            await self.restore()

    def fork(
        self,
        name: str | None = None,
        turn: int | str | None = None,
        *,
        files_only: bool = False,
        effects: Route | None = None,
        deny_effects: bool = False,
    ) -> Opening:
        """Makes a second, independent sandbox from a turn, or from the head."""
        return Opening(self._fork(name, turn, files_only, effects, deny_effects))

    async def acknowledge(self) -> Restored | None:
        """Goes on after `Rewound` without what was lost. `None` if there was no rewind."""
        restored = await self._acknowledge(dry_run=False)
        if restored:
            self._steps.clear()
            self._owed.clear()
        return restored

    async def redo(self) -> Redone:
        """Goes on after `Rewound`, and does again, in order, this handle's calls that were lost.

        What they did in a mount, or to an endpoint that is not guarded, is done twice. If it raises
        `Rewound` itself, call it again.
        """
        restored = await self._acknowledge(dry_run=True)
        if restored and not restored.more_lost:
            restored = await self._acknowledge(dry_run=False)
        if restored and restored.more_lost:
            raise Refused(f"over {_MAX_STEPS} commands were lost: too many to redo; acknowledge()")
        redone, again = Redone({}, {}, []), []
        for lost in restored.lost if restored else ():
            step = self._steps.pop(lost.command, None)
            if step and not lost.partly:
                again.append((lost.command, step))
            else:
                redone.skipped.append(lost)
        self._owed.extendleft(reversed(again))
        while self._owed:
            old, step = self._owed[0]
            redone.commands[old], result = await self._do(step)
            self._owed.popleft()
            if result:
                redone.results[old] = result
        return redone

    async def _do(self, step: _Step, again: _Step | None = None) -> tuple[int, Result | None]:
        command, result = await self._told(step())
        self._steps[command] = again or step
        if len(self._steps) > _MAX_STEPS:
            del self._steps[min(self._steps)]
        return command, result

    async def _told(self, work: Awaitable[_T]) -> _T:
        """A call that a crash cut short waits for the recovery, and is told of it like the next."""
        try:
            return await work
        except (Untold, NotRunning, Refused):
            await self._raise_any_rewind()
            raise

    async def _raise_any_rewind(self) -> None:
        if restored := await self._acknowledge(dry_run=True):
            raise Rewound(restored) from None

    async def _acknowledge(self, dry_run: bool) -> Restored | None:
        request = pb.AcknowledgeRequest(
            sandbox=self.name, agent=self.agent, dry_run=dry_run, request_id=new_id()
        )
        answer = await self._transport.call("Acknowledge", request, pb.RestoreResponse)
        return await self._restored(answer) if answer.HasField("turn") else None

    async def _restored(self, answer: pb.RestoreResponse) -> Restored:
        return Restored._of(answer, await self._transfers.agent_state(answer))

    async def _fork(
        self,
        name: str | None,
        turn: int | str | None,
        files_only: bool,
        effects: Route | None,
        deny_effects: bool,
    ) -> AsyncSandbox:
        request = pb.ForkRequest(
            sandbox=self.name,
            agent=self.agent,
            name=name or f"py-{new_id():.12}",
            effects=constant(pb.EffectRoute, "EFFECT_ROUTE", effects),
            deny_effects=deny_effects,
            turn=number_of(turn),
            label=label_of(turn),
            files_only=files_only,
            request_id=new_id(),
        )
        await self._transport.call("Fork", request, pb.RestoreResponse)
        # Nobody has taken the fork over.
        transport = type(self._transport)(self._transport.address)
        return AsyncSandbox(transport, request.name, re.sub(r"~[0-9]+$", "", self.agent), owns=True)

    def _follower(self, command: int = 0) -> Follower:
        return Follower(self._transport, self.name, self.agent, command)

    def _running(
        self, request: pb.ExecRequest, data: bytes | None, listener: Listener | None
    ) -> _Step:
        async def step() -> tuple[int, Result | None]:
            follower = self._follower()
            result = await follower.run(request, data, listener)
            return follower.command, result

        return step
