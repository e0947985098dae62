"""Keeps one sandbox in step with one LangGraph thread.

LangGraph may store a checkpoint while the next step is already running, or only at the end. So a
checkpoint is bound to a turn by whichever comes first: its storing, or the first use of the sandbox
by the step that starts from it. Checkpoints' ids sort by time.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from . import _shell
from ._blocking import Sandbox
from ._errors import NotFound


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a run has loaded."""

    id: str
    """Empty for a thread that has none."""
    turn: int | None
    is_at_rest: bool
    """It is the thread's latest, and has no next step."""
    is_alone: bool = False
    """Its next step has no tasks that run side by side."""


class Lockstep:
    def __init__(self, sandbox: Sandbox, thread: str) -> None:
        self.sandbox, self.lock = sandbox, threading.RLock()
        self.start_label = _shell.label("langgraph", thread)
        self.tasks: set[str] = set()
        """Those of this run that have used the sandbox."""
        self._origin: Origin | None = None
        self._has_moved = True
        self._turns: dict[str, int] = {}

    def load(self, origin: Origin) -> None:
        """Nothing moves until the run acts, since a subgraph may have got further than it."""
        with self.lock:
            self._origin, self._has_moved = origin, False
            self._turns, self.tasks = {}, set()

    def load_subgraph(self, origin: Origin) -> bool:
        """`False` if the sandbox cannot go on from there, so that the subgraph must start again."""
        with self.lock:
            outer, is_known = self._origin, origin.turn in (None, *self._turns.values())
            if outer is None or is_known or origin.id <= outer.id:
                return True
            if self._has_moved or not outer.is_alone:
                return False
            self._origin = origin
            return True

    def turn_of(self, checkpoint: str, tasks: Iterable[str] = ()) -> int:
        """Ends a turn for it, unless it or a later one has one."""
        with self.lock:
            self._move()
            self.tasks.update(tasks)
            later = [it for it in self._turns if it >= checkpoint]
            if not later:
                self._turns[checkpoint] = self.sandbox.end_turn(checkpoint.encode()).number
            return self._turns[min(later, default=checkpoint)]

    def _move(self) -> None:
        origin, box = self._origin, self.sandbox
        if self._has_moved or origin is None:
            return
        if not origin.id:
            self._go_to_start()
        elif origin.turn is None or (origin.is_at_rest and self._is_at(origin)):
            # What was done to the sandbox between two runs stays.
            box._carry_on()
        else:
            box.restore(origin.turn, effects="replay")
            self._turns[origin.id] = origin.turn
        self._has_moved = True

    def _is_at(self, origin: Origin) -> bool:
        # A run that died may have left a turn on its way to the disk.
        self.sandbox._carry_on()
        self.sandbox.begin_turn(waive=True)
        return self.sandbox.saved_state() == origin.id.encode()

    def _go_to_start(self) -> None:
        """A first run may have died with no checkpoint stored."""
        with suppress(NotFound):
            self.sandbox.restore(self.start_label, effects="replay")
            return
        self.sandbox._carry_on()
        self.sandbox.pin(self.sandbox.end_turn(b"", wait=True).number, label=self.start_label)
