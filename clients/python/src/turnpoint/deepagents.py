"""A sandbox backend for deepagents."""

from __future__ import annotations

from collections.abc import Callable

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ._blocking import Sandbox
from ._results import Result

# Files move by commands, so that they are read and written as the agent's own user.
_ERRORS = {90: "file_not_found", 91: "is_directory", 92: "permission_denied"}
_READ = '[ -e "$1" ] || exit 90; [ -d "$1" ] && exit 91; [ -r "$1" ] || exit 92; cat -- "$1"'
_WRITE = '[ -d "$1" ] && exit 91; mkdir -p -- "${1%/*}/" && touch -- "$1" || exit 92; cat >"$1"'


class SandboxBackend(BaseSandbox):
    """Give it `SandboxSaver.sandbox`, so that the agent's checkpoints and the sandbox's are one.

    The sandbox needs `python3`, which deepagents' file tools run.
    """

    def __init__(
        self, sandbox: Sandbox | Callable[[], Sandbox], *, user: str = "", timeout: float = 600
    ) -> None:
        self._sandbox = (lambda: sandbox) if isinstance(sandbox, Sandbox) else sandbox
        self._user, self._timeout = user, timeout

    @property
    def id(self) -> str:
        return self._sandbox().name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        script, limit = f"exec 2>&1\n{command}", timeout or self._timeout
        ran = self._sandbox().exec(script, user=self._user, timeout=limit)
        note = f"\n[timed out after {limit} seconds]" * ran.timed_out
        return ExecuteResponse(ran.stdout + ran.stderr + note, ran.code, ran.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [FileUploadResponse(path, self._move(_WRITE, path, data)[1]) for path, data in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [FileDownloadResponse(path, *self._move(_READ, path, None)) for path in paths]

    def _move(self, script: str, path: str, data: bytes | None) -> tuple[bytes | None, str | None]:
        if not path.startswith("/") or "\0" in path:
            return None, "invalid_path"
        command = ["/bin/sh", "-c", script, "sh", path]
        ran = self._sandbox().exec(command, input=data, user=self._user, timeout=self._timeout)
        return (None, _error(ran)) if ran.code or ran.truncated else (ran.stdout_bytes, None)


def _error(ran: Result) -> str:
    return (
        "it is over 64 MiB" if ran.truncated else _ERRORS.get(ran.code, ran.stderr or "it failed")
    )
