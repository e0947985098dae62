"""What the calls return."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal, cast

from ._layers import Layers
from .v1 import turnpoint_pb2 as pb

Verdict = Literal["none", "filesystem", "process", "full"]
Ruling = Literal["go_ahead", "done", "in_doubt", "held"]
State = Literal["creating", "running", "asleep", "recovering", "crashed", "stranded"]


def _word(enum_name: str) -> str:
    return enum_name.rsplit("_", 1)[-1].lower()


def _time(unix_ms: int) -> datetime:
    return datetime.fromtimestamp(unix_ms / 1000, timezone.utc)


@dataclass(frozen=True)
class Result:
    """A command that has ended. All of its output is untrusted."""

    command: int
    code: int
    """As a shell reports it; 124 after a timeout."""
    stdout_bytes: bytes
    stderr_bytes: bytes
    timed_out: bool = False
    truncated: bool = False
    """Some of its output is missing."""

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


@dataclass(frozen=True)
class Turn:
    number: int
    verdict: Verdict | None
    """`None` unless it is durable."""
    reason: str
    """Why it got that verdict, or why it failed."""
    parent: int | None
    files_only: bool
    checkpoint_ms: float
    exposed_ms: float
    pinned: bool
    label: str | None
    collected: bool
    """Its checkpoint has been removed, or was lost with its host."""
    remote: bool
    """Its checkpoint is in the remote store, and so outlives the host."""

    @classmethod
    def _of(cls, turn: pb.Turn) -> Turn:
        verdict = cast(Verdict, _word(pb.Verdict.Name(turn.verdict))) if turn.verdict else None
        parent = turn.parent if turn.HasField("parent") else None
        return cls(
            number=turn.turn,
            verdict=verdict,
            reason=turn.reason,
            parent=parent,
            files_only=turn.files_only,
            checkpoint_ms=turn.checkpoint_ms,
            exposed_ms=turn.exposed_ms,
            pinned=turn.pinned,
            label=turn.label or None,
            collected=turn.collected,
            remote=turn.remote,
        )


@dataclass(frozen=True)
class Info:
    """A sandbox, as it was when it was asked about."""

    name: str
    state: State
    head: int
    epoch: int
    labels: dict[str, str]
    ports: dict[int, tuple[str, int]]
    """For each published port, the host's address and port."""
    created: datetime
    expires: datetime | None
    host: str | None
    """In a fleet."""

    @classmethod
    def _of(cls, box: pb.Sandbox) -> Info:
        return cls(
            name=box.name,
            state=cast(State, _word(pb.SandboxState.Name(box.state))),
            head=box.head,
            epoch=box.epoch,
            labels=dict(box.labels),
            ports={it.port: (it.host_address, it.host_port) for it in box.network.ports},
            created=_time(box.created_unix_ms),
            expires=_time(box.expires_unix_ms) if box.HasField("expires_unix_ms") else None,
            host=box.host or None,
        )


@dataclass(frozen=True)
class LostCommand:
    """A command or an upload that a restore undid."""

    command: int
    agent: str
    summary: str
    partly: bool
    """It had started by the checkpoint, so only the rest of it was undone."""


@dataclass(frozen=True)
class Effect:
    """Something done to the world. Its key and arguments are untrusted."""

    id: int
    kind: str
    group: str
    key: str
    arguments: str
    """Up to 1,000 characters of them."""
    state: str
    """open, in_doubt, done, not_done, compensating or compensated."""
    owed: bool
    """The sandbox's present state knows nothing of it."""

    @classmethod
    def _of(cls, it: pb.Effect) -> Effect:
        kind = _word(pb.EffectKind.Name(it.kind))
        return cls(it.id, kind, it.group, it.key, it.arguments, it.state, it.owed)


@dataclass(frozen=True)
class Declared:
    ruling: Ruling
    effect: int
    """If it is in doubt, this may be another, of which it could be a retry."""
    epoch: int
    result: bytes = field(repr=False)
    escalation: int | None

    @classmethod
    def _of(cls, it: pb.DeclareResponse) -> Declared:
        ruling = cast(Ruling, pb.Ruling.Name(it.ruling).removeprefix("RULING_").lower())
        return cls(ruling, it.effect, it.epoch, it.result, it.escalation or None)


@dataclass(frozen=True)
class Restored:
    """Where a sandbox went back to, and what that undid."""

    turn: int
    lost: list[LostCommand]
    more_lost: bool
    resumed: list[int]
    """Commands that were running at that turn, and run on from there."""
    not_undone: list[str]
    """Paths in its mounts that have changed since that turn."""
    files_only: bool
    """The processes of that turn were not brought back."""
    state: bytes | None = field(repr=False)
    """What this agent last gave to `end_turn`, as of that turn."""
    layers: Layers | None
    """The same, if that was in layers."""
    stale: dict[str, str]
    """Those of its references that have moved on, each with its current version."""
    effects: list[Effect]
    """The declared and guarded effects that it went back past."""
    sent: list[str]
    """The other traffic since that turn that may have changed something."""

    @classmethod
    def _of(cls, answer: pb.RestoreResponse, state: bytes | None) -> Restored:
        layers = None
        if answer.HasField("layers"):
            whole = answer.layers if state is None else pb.Layers.FromString(state)
            layers, state = Layers._of(whole), None
        return cls(
            turn=answer.turn.turn,
            lost=[LostCommand(it.command, it.agent, it.summary, it.partly) for it in answer.lost],
            more_lost=answer.more_lost,
            resumed=list(answer.resumed),
            not_undone=[change.path for change in answer.not_undone],
            files_only=answer.files_only,
            state=state,
            layers=layers,
            stale=dict(answer.stale),
            effects=[Effect._of(it) for it in answer.effects],
            sent=list(answer.sent),
        )


@dataclass(frozen=True)
class Redone:
    """What `redo` did."""

    commands: dict[int, int]
    """For each lost command that was done again, its new number."""
    results: dict[int, Result]
    """By its old number, the new result of each that came from `exec`. It may differ."""
    skipped: list[LostCommand]
    """Those of other clients, those that run on by themselves, and any that the crash cut short."""


@dataclass(frozen=True)
class Evidence:
    id: int
    turn: int
    kind: str
    standing: str
    """holds, failed, expired, revoked or stale."""
    about_head: bool
    """The sandbox's head is in the very state that this is about."""
    note: str

    @classmethod
    def _of(cls, it: pb.Evidence) -> Evidence:
        return cls(it.id, it.turn, it.kind, it.standing, it.about_head, it.note)


@dataclass(frozen=True)
class Escalation:
    id: int
    why: str
    findings: list[str]
    """What was found against each checkpoint, newest first; or the effects that it is about."""
    choices: list[str]
    """One that has none parks the sandbox."""
    effects: list[int]

    @classmethod
    def _of(cls, it: pb.Escalation) -> Escalation:
        choices = [pb.Decision.Name(one).removeprefix("DECISION_").lower() for one in it.choices]
        return cls(it.id, it.why, list(it.findings), choices, list(it.effects))


@dataclass(frozen=True)
class Message:
    """An entry of the message log. Its text is untrusted."""

    number: int
    agent: str
    turn: int
    role: str
    text: str
