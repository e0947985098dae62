"""A sandbox, for code with no event loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Concatenate, ParamSpec, TypeVar

from typing_extensions import Unpack

from ._async import AsyncSandbox, OpenTurn
from ._options import Address, CreateOptions, Route, check_names, create_request
from ._results import Info
from ._transport import Blocking, finish
from .v1 import turnpoint_pb2 as pb

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _blocking(
    method: Callable[Concatenate[AsyncSandbox, _P], Coroutine[Any, Any, _T]],
) -> Callable[Concatenate[Sandbox, _P], _T]:
    def call(self: Sandbox, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        return finish(method(self._inner, *arguments, **options))

    functools.update_wrapper(call, method)
    return call


class Sandbox:
    """One agent's handle on a sandbox.

    As a context manager, one that came from `create` or `fork` removes its sandbox at the end.
    """

    def __init__(self, inner: AsyncSandbox) -> None:
        self._inner = inner
        self.name, self.agent = inner.name, inner.agent

    def __repr__(self) -> str:
        return repr(self._inner)

    @classmethod
    def create(cls, name: str | None = None, **options: Unpack[CreateOptions]) -> Sandbox:
        """Starts a sandbox from an `image` or a `rootfs`. With no name, one is made up."""
        return cls(finish(AsyncSandbox._connect(Blocking, options, create_request(name, options))))

    @classmethod
    def open(cls, name: str, **address: Unpack[Address]) -> Sandbox:
        """Finds a sandbox that exists."""
        check_names(address, Address.__optional_keys__)
        return cls(
            finish(AsyncSandbox._connect(Blocking, address, pb.GetSandboxRequest(sandbox=name)))
        )

    @staticmethod
    def find(
        labels: Mapping[str, str | None] | None = None, **address: Unpack[Address]
    ) -> list[Info]:
        """The sandboxes that have all these labels. A value of `None` matches any."""
        return finish(AsyncSandbox._find(Blocking(address), labels))

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        finish(self._inner.__aexit__())

    def fork(
        self,
        name: str | None = None,
        turn: int | str | None = None,
        *,
        files_only: bool = False,
        effects: Route | None = None,
        deny_effects: bool = False,
    ) -> Sandbox:
        """Makes a second, independent sandbox from a turn, or from the head."""
        return Sandbox(finish(self._inner._fork(name, turn, files_only, effects, deny_effects)))

    @contextmanager
    def turn(self) -> Iterator[OpenTurn]:
        """Wraps the tool calls between two calls to the model.

        It passes the gate, and ends the turn unless the block raises.
        """
        self.begin_turn()
        turn = OpenTurn()
        yield turn
        turn.number = self.end_turn(turn.state).number

    close = _blocking(AsyncSandbox.close)
    remove = _blocking(AsyncSandbox.remove)
    info = _blocking(AsyncSandbox.info)
    exec = _blocking(AsyncSandbox.exec)
    start = _blocking(AsyncSandbox.start)
    wait = _blocking(AsyncSandbox.wait)
    output = _blocking(AsyncSandbox.output)
    signal = _blocking(AsyncSandbox.signal)
    write = _blocking(AsyncSandbox.write)
    read = _blocking(AsyncSandbox.read)
    copy_in = _blocking(AsyncSandbox.copy_in)
    copy_out = _blocking(AsyncSandbox.copy_out)
    begin_turn = _blocking(AsyncSandbox.begin_turn)
    end_turn = _blocking(AsyncSandbox.end_turn)
    turns = _blocking(AsyncSandbox.turns)
    kill = _blocking(AsyncSandbox.kill)
    sleep = _blocking(AsyncSandbox.sleep)
    pin = _blocking(AsyncSandbox.pin)
    unpin = _blocking(AsyncSandbox.unpin)
    restore = _blocking(AsyncSandbox.restore)
    acknowledge = _blocking(AsyncSandbox.acknowledge)
    redo = _blocking(AsyncSandbox.redo)
    proxy = _blocking(AsyncSandbox.proxy)
    messages = _blocking(AsyncSandbox.messages)
    log = _blocking(AsyncSandbox.log)
    notes = _blocking(AsyncSandbox.notes)
    pin_note = _blocking(AsyncSandbox.pin_note)
    set_references = _blocking(AsyncSandbox.set_references)
    give_evidence = _blocking(AsyncSandbox.give_evidence)
    revoke_evidence = _blocking(AsyncSandbox.revoke_evidence)
    evidence = _blocking(AsyncSandbox.evidence)
    heartbeat = _blocking(AsyncSandbox.heartbeat)
    take_over = _blocking(AsyncSandbox.take_over)
    escalation = _blocking(AsyncSandbox.escalation)
    resolve = _blocking(AsyncSandbox.resolve)
    escalations = _blocking(AsyncSandbox.escalations)
    decide = _blocking(AsyncSandbox.decide)
    effect = _blocking(AsyncSandbox.effect)
    declare = _blocking(AsyncSandbox.declare)
    finish = _blocking(AsyncSandbox.finish)
    effects = _blocking(AsyncSandbox.effects)
    compensate = _blocking(AsyncSandbox.compensate)
    accept = _blocking(AsyncSandbox.accept)
    approve = _blocking(AsyncSandbox.approve)
    saved_state = _blocking(AsyncSandbox.saved_state)
    resume = _blocking(AsyncSandbox.resume)
    _carry_on = _blocking(AsyncSandbox._carry_on)
