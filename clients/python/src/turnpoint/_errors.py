"""One exception for each thing that a caller can do about a failure."""

from __future__ import annotations

from ._results import Declared, Restored, Result


class TurnpointError(Exception):
    """Any failure. Raised as itself, it is one of the daemon's host: see the daemon's log."""


class DaemonUnavailable(TurnpointError):
    """No daemon answers, or none can serve the sandbox for now. Sandboxes run on without one."""


class Invalid(TurnpointError, ValueError):
    """An argument, an image or a root tree is not usable as it is."""


class NotFound(TurnpointError, LookupError):
    """There is no such sandbox, image, turn, command or file."""


class AlreadyExists(TurnpointError):
    """The name is taken."""


class NotRunning(TurnpointError):
    """The sandbox has crashed, and is not coming back by itself."""


class Drained(TurnpointError):
    """The host is about to shut down. Try again when it is back."""


class NotDurable(TurnpointError):
    """The last turn could not be saved, so the gate is closed."""


class NoSpace(TurnpointError):
    """The daemon's disk or pool is full."""


class Refused(TurnpointError):
    """A limit was reached, a login was turned down, or a restore might not be right."""


class Denied(TurnpointError):
    """The token does not allow this, or has used up its quota."""


class Unauthenticated(TurnpointError):
    """There is no token, or it is unknown, revoked or expired."""


class Corrupt(Refused):
    """Something stored is not as it was written. No migration can mend that."""


class OlderSchema(TurnpointError):
    """A blob is sound, but was written by a schema that there is no migration from."""


class NewerSchema(TurnpointError):
    """A blob is sound, but was written by a later schema than its reader's."""


class Fenced(TurnpointError):
    """Another client has taken this agent over. Stop."""


class Escalated(TurnpointError):
    """The sandbox is parked until someone answers. The call had no effect; repeat it then."""


class Rewound(TurnpointError):
    """The sandbox went back to an earlier turn, and the call that raised this had no effect.

    Every call that could change it raises this until you call its `redo` or `acknowledge`.
    """

    def __init__(self, restored: Restored) -> None:
        super().__init__(restored)
        self.restored = restored
        self.turn = restored.turn
        self.lost = restored.lost

    def __str__(self) -> str:
        named = [f"`{lost.summary:.60}`" for lost in self.lost[:8]]
        undone = ", ".join(named + ["and more"] * (len(self.lost) > 8)) or "no command"
        kept = self.restored.not_undone
        mounts = f" Changes in its mounts stay, such as to {kept[0]}." if kept else ""
        return (
            f"the sandbox went back to turn {self.turn}, which undid {undone}.{mounts} Call the "
            "sandbox's redo() to do that again, or acknowledge() to go on without it; then repeat "
            "this call"
        )


class CommandFailed(TurnpointError):
    """A command that was run with `check=True` did not exit with 0."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        how = "timed out; give it longer" if result.timed_out else f"exited with {result.code}"
        return f"command {result.command} {how}: {(result.stderr or result.stdout)[-500:]!r}"


class NotDone(Exception):
    """For an effect's action to raise, when it is sure that nothing happened."""


class InDoubt(TurnpointError):
    """An effect may or may not have happened. Find out and `finish` it, or await the escalation."""

    def __init__(self, key: str, declared: Declared) -> None:
        super().__init__(key, declared)
        self.key, self.declared, self.escalation = key, declared, declared.escalation

    def __str__(self) -> str:
        effect = self.declared.effect
        return f"{self.key!r} waits for effect {effect}, in doubt in escalation {self.escalation}"


class Held(TurnpointError):
    """An effect waits for an answer, and was not done. Repeat the call once there is one."""

    def __init__(self, key: str, declared: Declared) -> None:
        super().__init__(key, declared)
        self.key, self.escalation = key, declared.escalation

    def __str__(self) -> str:
        return f"{self.key!r} is held until escalation {self.escalation} is resolved"


class CompensationFailed(TurnpointError):
    """It has used up its attempts. It and the older ones go on after an answer."""

    def __init__(self, escalation: int) -> None:
        super().__init__(escalation)
        self.escalation = escalation

    def __str__(self) -> str:
        return f"a compensation has failed; escalation {self.escalation} says why"


class Untold(TurnpointError):
    """The daemon's word that there was a rewind, before its details have been fetched."""


_RESTORE = "; in Python, call restore()"
_BY_REASON: dict[str, tuple[type[TurnpointError], str]] = {
    "INVALID": (Invalid, ""),
    "NOT_FOUND": (NotFound, ""),
    "EXISTS": (AlreadyExists, "; choose another name, or use open()"),
    "NOT_RUNNING": (NotRunning, _RESTORE),
    "NOT_RECOVERED": (NotRunning, _RESTORE),
    "NOT_DURABLE": (NotDurable, "; in Python, begin_turn(waive=True)"),
    "DRAINED": (Drained, ""),
    "MOVED": (DaemonUnavailable, ""),
    "UNAVAILABLE": (DaemonUnavailable, ""),
    "NO_SPACE": (NoSpace, ""),
    "REFUSED": (Refused, ""),
    "DENIED": (Denied, ""),
    "UNAUTHENTICATED": (Unauthenticated, ""),
    "CORRUPT": (Corrupt, ""),
    "FENCED": (Fenced, ""),
    "ESCALATED": (Escalated, ""),
    "REWOUND": (Untold, ""),
}


def from_reason(reason: str, message: str) -> TurnpointError:
    kind, advice = _BY_REASON.get(reason, (TurnpointError, ""))
    return kind(message + advice)
