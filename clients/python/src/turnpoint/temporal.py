"""An activity interceptor for Temporal: each retry starts from where the first attempt did."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from temporalio import activity
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor
from typing_extensions import Unpack

from . import _shell
from ._async import AsyncSandbox
from ._errors import NotFound
from ._options import Address

_PIN = "temporal"
_current: ContextVar[AsyncSandbox] = ContextVar("turnpoint_sandbox")


def sandbox() -> AsyncSandbox:
    """The running activity's."""
    if (found := _current.get(None)) is None:
        raise NotFound("this is no activity that a SandboxInterceptor has given a sandbox")
    return found


class SandboxInterceptor(Interceptor):
    """`name_of` gives an activity's sandbox, or `None` to leave the activity alone.

    A sandbox serves one activity at a time. Each attempt fences all before it, even one that is
    still running on another worker.
    """

    def __init__(
        self, name_of: Callable[[ExecuteActivityInput], str | None], **address: Unpack[Address]
    ) -> None:
        self.name_of, self.address = name_of, address

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Attempts(next, self)


class _Attempts(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, owner: SandboxInterceptor) -> None:
        super().__init__(next)
        self._owner = owner

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        if (name := self._owner.name_of(input)) is None:
            return await super().execute_activity(input)
        address = self._owner.address.copy()
        async with AsyncSandbox.open(name, **address) as box:
            address["agent"] = await box.take_over()
        async with AsyncSandbox.open(name, **address) as box:
            await _go_to_start(box, activity.info())
            earlier = _current.set(box)
            try:
                result = await super().execute_activity(input)
            finally:
                _current.reset(earlier)
            # Temporal must not have the result before the sandbox has the work.
            await box.end_turn(wait=True)
            return result


async def _go_to_start(box: AsyncSandbox, info: activity.Info) -> None:
    """The head will not do: an attempt may have been saved, and its result then lost."""
    start = _shell.label(_PIN, repr((info.workflow_run_id, info.activity_run_id, info.activity_id)))
    pins = [it.label for it in await box.turns() if it.label and it.label.startswith(f"{_PIN}-")]
    if start in pins:
        await box.restore(start, effects="replay")
        return
    await box._carry_on()
    await box.pin((await box.end_turn(wait=True)).number, label=start)
    for pin in pins:
        await box.unpin(pin)
