"""An environment for mini-swe-agent: `mini --environment-class turnpoint.minisweagent.Environment`.

Its SWE-bench runners give an instance's image only to environments that they know by name. For
those, `python -m turnpoint.minisweagent swebench ...` is `mini-extra` with this in Docker's place.
"""

from __future__ import annotations

import os
import platform
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from minisweagent.exceptions import Submitted
from pydantic import BaseModel

from . import (
    CreateOptions,
    Invalid,
    LostCommand,
    Mount,
    NotRunning,
    Restored,
    Result,
    Rewound,
    Sandbox,
    TurnpointError,
)

_SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_DEFAULT_IMAGE = "python:3.13"
_MAX_CRASHES = 3
# A crash undoes no more than the last turn or two.
_MAX_SHOWN = 8
_MAX_QUOTED = 2000
# So that the two streams keep their order.
_ONE_STREAM = ["/bin/sh", "-c", 'exec "$@" 2>&1', "sh"]
_WRAPPER = " ".join(_ONE_STREAM) + " "
_NO_PROCESSES = "The sandbox's background processes are gone."


class Config(BaseModel):
    """The keys under `environment:`. The first six mean what they do for Docker."""

    image: str = ""
    cwd: str = ""
    env: dict[str, str] = {}
    forward_env: list[str] = []
    """These are passed as secrets."""
    timeout: float = 30
    interpreter: list[str] = ["bash", "-lc"]
    rootfs: str = ""
    sandbox: str = ""
    """The name of one that exists, to work in and leave behind."""
    create: dict[str, Any] = {}
    """More options for `Sandbox.create`, such as `copy`, `allow` or `memory_bytes`."""


class Environment:
    """Each action is a turn, whose checkpoint is taken while the agent waits for its model."""

    def __init__(self, **settings: Any) -> None:
        self.config = config = Config(**settings)
        self._notes: list[str] = []
        self._shown: dict[int, Result] = {}
        self.sandbox = (
            Sandbox.open(config.sandbox) if config.sandbox else Sandbox.create(**self._options())
        )
        self._finalizer = weakref.finalize(self, _let_go, self.sandbox)
        if config.cwd:
            self._through_crashes(lambda: self.sandbox.exec(["mkdir", "-p", "--", config.cwd]))

    def _options(self) -> CreateOptions:
        config = self.config
        # The expiry is for a run that is killed before it can clean up.
        options: dict[str, Any] = {"network": True, "accept_files_only": True, "expire": 24 * 3600}
        if config.image or config.rootfs:
            options |= {"image": config.image, "rootfs": config.rootfs}
        else:
            # A user of the local environment expects the agent to work on this folder.
            config.cwd = os.path.abspath(config.cwd)
            options["image"] = os.environ.get("TURNPOINT_IMAGE", _DEFAULT_IMAGE)
            options["mounts"] = [Mount(config.cwd, config.cwd)]
        options |= config.create
        mounts = [Mount(**it) if isinstance(it, dict) else it for it in options.get("mounts", ())]
        return CreateOptions(**{**options, "mounts": mounts})  # type: ignore[typeddict-item]

    def execute(
        self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None
    ) -> dict[str, Any]:
        config, seconds = self.config, timeout or self.config.timeout
        forwarded = [name for name in config.forward_env if name not in config.env]

        def run() -> Result:
            self.sandbox.begin_turn()
            return self.sandbox.exec(
                [*_ONE_STREAM, *config.interpreter, action.get("command", "")],
                cwd=cwd or config.cwd,
                env=config.env,
                secrets={name: os.environ[name] for name in forwarded if name in os.environ},
                timeout=seconds,
            )

        try:
            result = self._through_crashes(run)
        except Invalid as error:
            self._notes.append(f"The command was not run: {error}")
            result = None
        if result is None:
            return self._observation("", -1)
        self._shown = dict([*self._shown.items(), (result.command, result)][-_MAX_SHOWN:])
        # The next action meets the crash again, and deals with it.
        with suppress(Rewound, NotRunning):
            self.sandbox.end_turn()

        output = result.stdout + result.stderr
        first, _, submission = output.lstrip().partition("\n")
        if first.strip() == _SUBMIT and result.code == 0:
            extra = {"exit_status": "Submitted", "submission": submission}
            raise Submitted({"role": "exit", "content": submission, "extra": extra})
        if result.timed_out:
            self._notes.append(f"The command timed out after {seconds:g} seconds.")
        return self._observation(output, -1 if result.timed_out else result.code)

    def _through_crashes(self, call: Callable[[], Result]) -> Result | None:
        """`None` if the model has to decide how to go on, and has a note that says so."""
        for crashes in range(_MAX_CRASHES):
            try:
                if crashes:
                    self._redo()
                return call()
            except Rewound as rewound:
                restored = rewound.restored
                if restored.files_only:
                    self._notes.append(_NO_PROCESSES)
                if restored.lost and restored.not_undone:
                    # Doing those again could write to the user's folder twice.
                    break
            except NotRunning:
                self._notes.append(_NO_PROCESSES)
                self._note_loss(self.sandbox.restore(files_only=True))
                return None
        self._note_loss(self.sandbox.acknowledge())
        return None

    def _redo(self) -> None:
        """Tells the model wherever the sandbox may not be as it was shown."""
        redone = self.sandbox.redo()
        for command, result in redone.results.items():
            shown, self._shown[result.command] = self._shown.pop(command, None), result
            if shown and (shown.code, shown.stdout) != (result.code, result.stdout):
                self._notes.append(
                    "After a crash an earlier command was run again, with another result: it "
                    f"exited with {result.code} and printed {result.stdout[-_MAX_QUOTED:]!r}."
                )
        if others := [it for it in redone.skipped if it.partly or it.agent != self.sandbox.agent]:
            self._notes.append(f"A crash undid all or part of {_listed(others)}.")

    def _note_loss(self, restored: Restored | None) -> None:
        self._notes.append("The sandbox crashed, so this command did not finish.")
        if restored and restored.lost:
            self._notes.append(f"These were undone: {_listed(restored.lost)}.")
        if restored and restored.not_undone:
            paths = ", ".join(restored.not_undone[:20])
            self._notes.append(f"Changes in shared folders were kept, so check them: {paths}.")

    def _observation(self, output: str, code: int) -> dict[str, Any]:
        notes, self._notes = self._notes, []
        return {"output": output, "returncode": code, "exception_info": " ".join(notes)}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return self.config.model_dump() | platform.uname()._asdict() | more

    def serialize(self) -> dict[str, Any]:
        described = {
            "environment": self.config.model_dump(mode="json"),
            "environment_type": "turnpoint.minisweagent.Environment",
        }
        return {"info": {"config": described}}

    def cleanup(self) -> None:
        self._finalizer()


def _listed(lost: list[LostCommand]) -> str:
    return ", ".join(f"`{it.summary.removeprefix(_WRAPPER)}`" for it in lost[:20])


def _let_go(sandbox: Sandbox) -> None:
    with suppress(TurnpointError):
        sandbox.__exit__()


def main() -> None:
    from minisweagent.environments import docker
    from minisweagent.run.utilities import mini_extra

    vars(docker)["DockerEnvironment"] = Environment
    mini_extra.main()  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
