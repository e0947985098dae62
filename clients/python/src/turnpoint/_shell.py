"""What the adapters' shell tools share."""

from __future__ import annotations

import hashlib

from ._results import Result

DESCRIPTION = "Run a shell command. Its directory, variables and background processes carry over."
SESSION = "shell"
_SHOWN_CHARACTERS = 30_000


def report(result: Result) -> str:
    """A command's result, as a model is to read it."""
    text, half = result.stdout + result.stderr, _SHOWN_CHARACTERS // 2
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters are left out]\n{text[-half:]}"
    end = "[timed out]" if result.timed_out else f"[exit code {result.code}]" * bool(result.code)
    return f"{text.rstrip()}\n{end}".strip()


def label(prefix: str, text: str) -> str:
    """A pin's, for any text."""
    return f"{prefix}-{hashlib.sha256(text.encode()).hexdigest()[:32]}"
