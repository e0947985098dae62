"""Run hooks and a shell tool for the OpenAI Agents SDK."""

from __future__ import annotations

import json
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    TResponseInputItem,
    function_tool,
)

from . import _shell
from ._async import AsyncSandbox

Input = str | list[TResponseInputItem]


class SandboxHooks(RunHooks[Any]):
    """Saves the sandbox and the conversation together, while the model thinks."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self.sandbox = sandbox
        self.agent_name: str | None = None
        """After `resume`, the agent that had the run, if there were handoffs."""
        self._task = ""

    async def resume(self, task: Input) -> Input:
        """What to give the runner: the saved conversation if it is about this task, or the task."""
        self._task, self.agent_name = _shell.label("task", json.dumps(task, default=_plain)), None
        back = await self.sandbox.resume(lambda state: self._task.encode() in state)
        if not (back and back.state):
            return task
        saved = json.loads(back.state)
        self.agent_name = saved["agent"]
        return list(saved["input"])

    async def on_llm_start(
        self,
        context: RunContextWrapper[Any],
        agent: Agent[Any],
        system_prompt: str | None,
        input_items: list[TResponseInputItem],
    ) -> None:
        state = {"task": self._task, "agent": agent.name, "input": input_items}
        await self.sandbox.end_turn(json.dumps(state, default=_plain).encode())

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Agent[Any], response: ModelResponse
    ) -> None:
        await self.sandbox.begin_turn()


def shell_tool(sandbox: AsyncSandbox, *, timeout: float = 600) -> FunctionTool:
    """A crash of the sandbox ends the run, and is not shown to the model as a command's failure."""

    async def shell(command: str) -> str:
        return _shell.report(await sandbox.exec([command], session=_shell.SESSION, timeout=timeout))

    return function_tool(
        shell, description_override=_shell.DESCRIPTION, failure_error_function=None
    )


def _plain(item: Any) -> Any:
    return item.model_dump(mode="json", exclude_unset=True)
