"""Crash recovery and rewind for AI-agent sandboxes: the client of a Turnpoint daemon."""

from ._async import AsyncSandbox, OpenTurn
from ._blocking import Sandbox
from ._errors import (
    AlreadyExists,
    CommandFailed,
    DaemonUnavailable,
    Drained,
    Invalid,
    NoSpace,
    NotDurable,
    NotFound,
    NotRunning,
    Refused,
    Rewound,
    TurnpointError,
)
from ._options import CommandOptions, CreateOptions, Mount
from ._results import Info, LostCommand, Redone, Restored, Result, Turn

__all__ = [
    "AlreadyExists",
    "AsyncSandbox",
    "CommandFailed",
    "CommandOptions",
    "CreateOptions",
    "DaemonUnavailable",
    "Drained",
    "Info",
    "Invalid",
    "LostCommand",
    "Mount",
    "NoSpace",
    "NotDurable",
    "NotFound",
    "NotRunning",
    "OpenTurn",
    "Redone",
    "Refused",
    "Restored",
    "Result",
    "Rewound",
    "Sandbox",
    "Turn",
    "TurnpointError",
]
