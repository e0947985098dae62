"""The ledger of what a sandbox's agents do to the world."""

from __future__ import annotations

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from typing_extensions import TypedDict, Unpack

from ._errors import (
    CompensationFailed,
    Held,
    InDoubt,
    Invalid,
    NotDone,
    NotFound,
    Refused,
    Rewound,
    TurnpointError,
)
from ._options import check_names, constant, milliseconds, new_id
from ._results import Declared, Effect
from ._transport import Transport
from .v1 import turnpoint_pb2 as pb

_T = TypeVar("_T")


@dataclass(frozen=True)
class Compensation:
    """A shell script that undoes an effect. The daemon runs it in the sandbox until it passes."""

    script: str
    attempts: int = 5
    backoff: float = 1
    """In seconds, before the second attempt. It then doubles."""
    timeout: float = 600


class EffectOptions(TypedDict, total=False):
    kind: Literal["read", "idempotent", "compensable", "irreversible"]
    """The default is compensable if there is a compensation, and otherwise irreversible."""
    group: str
    """Only effects of one group are taken for each other's retries."""
    compensation: str | Compensation
    approval: str


class Accountable(ABC):
    name: str
    agent: str
    _transport: Transport
    # By effect: results that a restore kept this handle from recording.
    _unrecorded: dict[int, bytes]
    # Those whose `finish` failed, and which the daemon may take to be still under way.
    _abandoned: list[Declared]

    async def effect(
        self,
        key: str,
        arguments: object,
        action: Callable[[], object],
        **options: Unpack[EffectOptions],
    ) -> Any:
        """Calls `action` unless that has been done, and returns its result as JSON has it.

        If it raises `NotDone`, the effect may be tried again. Any other exception puts it in doubt.
        """
        while True:
            declared = await self.declare(key, arguments, **options)
            if declared.ruling == "done":
                return _decoded(declared.result)
            if declared.ruling == "held":
                raise Held(key, declared)
            if declared.ruling == "go_ahead":
                self._unrecorded[declared.effect] = await self._act(declared, action)
            elif declared.effect not in self._unrecorded:
                raise InDoubt(key, declared)
            result = self._unrecorded.pop(declared.effect)
            try:
                effect = await self.finish(declared, result)
            except BaseException as error:
                if not isinstance(error, Invalid):
                    self._unrecorded[declared.effect] = result
                raise
            if declared.ruling == "go_ahead" and not effect.owed:
                return _decoded(result)

    async def declare(
        self, key: str, arguments: object = None, **options: Unpack[EffectOptions]
    ) -> Declared:
        """The first half of `effect`. Act only if the ruling is `go_ahead`."""
        check_names(options, EffectOptions.__optional_keys__)
        while self._abandoned:
            # After a restore it is in doubt already.
            with suppress(Refused, Rewound, NotFound, Invalid):
                await self.finish(self._abandoned.pop(), b"its report failed", happened=None)
        undo = options.get("compensation")
        kind = options.get("kind", "irreversible" if undo is None else "compensable")
        request = pb.DeclareRequest(
            sandbox=self.name,
            agent=self.agent,
            key=key,
            arguments=json.dumps(arguments),
            kind=constant(pb.EffectKind, "EFFECT_KIND", kind),
            group=options.get("group"),
            compensation=None if undo is None else _compensation(undo),
            approval=options.get("approval"),
            request_id=new_id(),
        )
        call = self._transport.call("Effects/Declare", request, pb.DeclareResponse)
        return Declared._of(await self._told(call))

    async def finish(
        self, declared: Declared, result: bytes = b"", *, happened: bool | None = True
    ) -> Effect:
        """The second half. It also settles the effect of an `in_doubt` ruling."""
        outcomes = {True: pb.OUTCOME_DONE, False: pb.OUTCOME_NOT_DONE, None: pb.OUTCOME_UNSPECIFIED}
        request = pb.FinishRequest(
            sandbox=self.name,
            agent=self.agent,
            effect=declared.effect,
            epoch=declared.epoch,
            outcome=outcomes[happened],
            result=result,
        )
        call = self._transport.call("Effects/Finish", request, pb.Effect)
        try:
            return Effect._of(await self._told(call))
        except BaseException as error:
            if not isinstance(error, Refused | Rewound | NotFound) and (
                happened or not isinstance(error, Invalid)
            ):
                self._abandoned.append(declared)
            raise

    async def effects(self) -> list[Effect]:
        """The declared and guarded ones, oldest first."""
        found: list[Effect] = []
        while True:
            request = pb.ListEffectsRequest(sandbox=self.name, after=found[-1].id if found else 0)
            page = await self._transport.call(
                "Effects/ListEffects", request, pb.ListEffectsResponse
            )
            if not page.effects:
                return found
            found += map(Effect._of, page.effects)

    async def compensate(self, *effects: int | str) -> None:
        """Undoes these, by id or key and newest first, and waits for all that are being undone."""
        request, kind = await self._naming(effects), pb.CompensateResponse
        answer = await self._transport.call("Effects/Compensate", request, kind)
        if answer.HasField("escalation"):
            raise CompensationFailed(answer.escalation)

    async def accept(self, *effects: int | str) -> None:
        """Lets these stand, so that nothing more is held as a retry of them."""
        await self._transport.call("Effects/Accept", await self._naming(effects), pb.Done)

    async def approve(
        self, arguments: object, *, group: str = "", expire: float | None = None, note: str = ""
    ) -> str:
        """Gives leave for one effect with these arguments. Returns its `approval`."""
        request = pb.ApproveRequest(
            sandbox=self.name,
            group=group,
            arguments=json.dumps(arguments),
            lifetime_ms=milliseconds(expire),
            note=note,
        )
        return (await self._transport.call("Effects/Approve", request, pb.Approval)).id

    @abstractmethod
    async def _told(self, work: Awaitable[_T]) -> _T: ...

    async def _act(self, declared: Declared, action: Callable[[], object]) -> bytes:
        try:
            result = action()
            result = await result if inspect.isawaitable(result) else result
            return json.dumps(result, default=str).encode()
        except BaseException as error:
            # Its text may hold a key.
            why, happened = type(error).__name__, False if isinstance(error, NotDone) else None
            with suppress(TurnpointError):
                await self.finish(declared, why.encode(), happened=happened)
            raise

    async def _naming(self, effects: tuple[int | str, ...]) -> pb.EffectsRequest:
        keys = {it for it in effects if isinstance(it, str)}
        latest = {it.key: it.id for it in await self.effects() if it.kind != "read"} if keys else {}
        if unknown := keys - latest.keys():
            raise NotFound(f"no effect has the key {min(unknown)!r}")
        ids = [latest[it] if isinstance(it, str) else it for it in effects]
        return pb.EffectsRequest(sandbox=self.name, agent=self.agent, effects=ids)


def _compensation(given: str | Compensation) -> pb.Compensation:
    plan = Compensation(given) if isinstance(given, str) else given
    return pb.Compensation(
        script=plan.script,
        attempts=plan.attempts,
        backoff_ms=milliseconds(plan.backoff),
        timeout_ms=milliseconds(plan.timeout),
    )


def _decoded(result: bytes) -> Any:
    """One that a person gave need not be JSON."""
    try:
        return json.loads(result or b"null")
    except ValueError:
        return result.decode(errors="replace")
