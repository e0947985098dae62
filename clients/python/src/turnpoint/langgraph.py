"""A checkpointer for LangGraph that binds each of a graph's checkpoints to one of a sandbox's."""

from __future__ import annotations

import asyncio
import builtins
import copy
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, StructuredTool
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.config import get_config

from . import _shell
from ._blocking import Sandbox
from ._errors import NotFound, Refused
from ._lockstep import Lockstep, Origin

# In a checkpoint's metadata; and the mark on the writes of a task that used the sandbox.
_SANDBOX, _TURN, _MARK = "turnpoint_sandbox", "turnpoint_turn", "__turnpoint__"
# Only a run gives a checkpointer this; reading the state does not.
_IN_A_RUN = "__pregel_runtime"
_TRIGGERS, _SENDS = ("branch:", "join:", "__"), "__pregel_tasks"
_Writes = tuple[RunnableConfig, Sequence[tuple[str, Any]], str, str]


@dataclass
class _Thread:
    lockstep: Lockstep
    withheld: list[_Writes] = field(default_factory=list)
    """A task's result is stored only once the sandbox has its work, at the end of its step."""
    runs: dict[str, object] = field(default_factory=dict)
    """The latest in each namespace."""


class SandboxSaver(BaseCheckpointSaver[Any]):
    """Wraps another checkpointer. `sandbox` may be a function that gives each thread's, by its id.

    A run that resumes or travels in time takes the sandbox with it. Reading the state does not.
    """

    def __init__(
        self, saver: BaseCheckpointSaver[Any], sandbox: Sandbox | Callable[[str], Sandbox]
    ):
        super().__init__(serde=saver.serde)
        self.saver = saver
        self._sandbox_of = (lambda _: sandbox) if isinstance(sandbox, Sandbox) else sandbox
        self._threads: dict[str, _Thread] = {}
        self._owners: dict[str, str] = {}
        self._lock = threading.Lock()

    def sandbox(self) -> Sandbox:
        """For nodes and tools to call each time that they need it. It may block."""
        given = get_config()["configurable"]
        lockstep = self._thread(given["thread_id"]).lockstep
        tasks = [part.rpartition(":")[2] for part in given["checkpoint_ns"].split("|")]
        lockstep.turn_of(max(given["checkpoint_map"].values()), tasks)
        return lockstep.sandbox

    def shell_tool(self, *, timeout: float = 600) -> BaseTool:
        def shell(command: str) -> str:
            ran = self.sandbox().exec([command], session=_shell.SESSION, timeout=timeout)
            return _shell.report(ran)

        return StructuredTool.from_function(shell, description=_shell.DESCRIPTION)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        found, given = self.saver.get_tuple(config), config["configurable"]
        is_subgraph = bool(given.get("checkpoint_ns"))
        is_from_a_node = not is_subgraph and "__pregel_task_id" in given
        if not is_from_a_node and (found or not is_subgraph) and self._begins_a_run(given):
            thread = self._thread(given["thread_id"])
            origin = _origin(found, not given.get("checkpoint_id"), thread.lockstep.sandbox)
            if not is_subgraph:
                self._claim(thread.lockstep.sandbox.name, str(given["thread_id"]))
                thread.lockstep.load(origin)
                thread.withheld.clear()
                thread.runs = {"": given[_IN_A_RUN]}
            elif found and not thread.lockstep.load_subgraph(origin):
                if any(it[1] == "__interrupt__" for it in found.pending_writes or ()):
                    raise Refused("a subgraph that shares its step cannot go on from an interrupt")
                return None
        if found is None:
            return None
        # The sandbox goes back to the step's start, so those tasks must run again.
        writes = found.pending_writes or []
        undone = {task for task, channel, _ in writes if channel == _MARK}
        kept = [it for it in writes if it[0] not in undone or it[1] in WRITES_IDX_MAP]
        return found._replace(pending_writes=kept)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for found in self.saver.list(config, filter=filter, before=before, limit=limit):
            writes = [it for it in found.pending_writes or () if it[1] != _MARK]
            yield found._replace(pending_writes=writes)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        given, binding = config["configurable"], {}
        if _IN_A_RUN in given:
            thread = self._thread(given["thread_id"])
            box = thread.lockstep.sandbox
            binding = {_SANDBOX: box.name, _TURN: thread.lockstep.turn_of(checkpoint["id"])}
            box.begin_turn()
            for writes in thread.withheld.copy():
                its_own = writes[0]["configurable"]
                is_here = its_own["checkpoint_ns"] == given["checkpoint_ns"]
                if is_here and its_own["checkpoint_id"] < checkpoint["id"]:
                    self.saver.put_writes(*writes)
                    thread.withheld.remove(writes)
        elif metadata.get("source") == "fork":
            # A copy is stored beside its original, which has the same versions.
            wanted = checkpoint["channel_versions"]
            thread_only: RunnableConfig = {"configurable": {"thread_id": given["thread_id"]}}
            for other in builtins.list(self.saver.list(thread_only)):
                if other.checkpoint["channel_versions"] == wanted:
                    binding = _binding_of(other)
        elif given.get("checkpoint_id") and (parent := self.saver.get_tuple(config)):
            # An update of the state leaves the sandbox as its parent had it.
            binding = _binding_of(parent)
        bound = cast(CheckpointMetadata, {**metadata, **binding})
        return self.saver.put(config, checkpoint, bound, new_versions)

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        thread = self._threads.get(str(config["configurable"]["thread_id"]))
        is_a_result = any(channel not in WRITES_IDX_MAP for channel, _ in writes)
        if thread and is_a_result and task_id in thread.lockstep.tasks:
            thread.withheld.append((config, [*writes, (_MARK, None)], task_id, task_path))
        else:
            self.saver.put_writes(config, writes, task_id, task_path)

    def delete_thread(self, thread_id: str) -> None:
        self.saver.delete_thread(thread_id)
        with suppress(NotFound):
            lockstep = self._thread(thread_id).lockstep
            if self._owners.get(lockstep.sandbox.name) == str(thread_id):
                del self._owners[lockstep.sandbox.name]
            lockstep.sandbox.unpin(lockstep.start_label)
        self._threads.pop(str(thread_id), None)

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return self.saver.get_delta_channel_history(config=config, channels=channels)

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.saver.get_next_version(current, channel)

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> SandboxSaver:
        clone = copy.copy(self)
        clone.saver = self.saver.with_allowlist(extra_allowlist)
        clone.serde = clone.saver.serde
        return clone

    # From another thread, an asynchronous checkpointer's blocking methods work too.

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    async def alist(
        self, config: RunnableConfig | None, **options: Any
    ) -> AsyncIterator[CheckpointTuple]:
        for found in await asyncio.to_thread(builtins.list, self.list(config, **options)):
            yield found

    async def aput(self, *arguments: Any, **options: Any) -> RunnableConfig:
        return await asyncio.to_thread(self.put, *arguments, **options)

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await asyncio.to_thread(self.put_writes, config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        await asyncio.to_thread(self.delete_thread, thread_id)

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        history = self.get_delta_channel_history
        return await asyncio.to_thread(history, config=config, channels=channels)

    def _begins_a_run(self, given: dict[str, Any]) -> bool:
        """A run starts from the first checkpoint that it reads. It may then look at others."""
        if _IN_A_RUN not in given:
            return False
        runs, namespace = self._thread(given["thread_id"]).runs, given.get("checkpoint_ns", "")
        earlier, runs[namespace] = runs.get(namespace), given[_IN_A_RUN]
        return earlier is not runs[namespace]

    def _claim(self, sandbox: str, thread: str) -> None:
        if (owner := self._owners.setdefault(sandbox, thread)) != thread:
            raise Refused(
                f"{sandbox} follows the thread {owner}; give each thread a sandbox of its own"
            )

    def _thread(self, thread_id: object) -> _Thread:
        with self._lock:
            if (id := str(thread_id)) not in self._threads:
                self._threads[id] = _Thread(Lockstep(self._sandbox_of(id), id))
            return self._threads[id]


def _binding_of(found: CheckpointTuple) -> dict[str, Any]:
    return {name: it for name, it in found.metadata.items() if name in (_SANDBOX, _TURN)}


def _origin(found: CheckpointTuple | None, is_latest: bool, sandbox: Sandbox) -> Origin:
    if found is None:
        return Origin("", None, False)
    metadata: dict[str, Any] = dict(found.metadata)
    if (name := metadata.get(_SANDBOX, sandbox.name)) != sandbox.name:
        raise Refused(f"that checkpoint is bound to the sandbox {name}, and not {sandbox.name}")
    updated = found.checkpoint.get("updated_channels")
    if updated is None:
        return Origin(found.checkpoint["id"], metadata.get(_TURN), False)
    sent = found.checkpoint["channel_values"].get(_SENDS) or ()
    tasks = len(sent) + sum(it.startswith(_TRIGGERS) and it != _SENDS for it in updated)
    return Origin(found.checkpoint["id"], metadata.get(_TURN), is_latest and not tasks, tasks <= 1)
