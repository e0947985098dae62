"""The script as one of LangChain's models."""

from typing import Any

import script
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class ScriptedChat(BaseChatModel):
    tool: str

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, *_: Any, **__: Any) -> "ScriptedChat":
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        results = [str(it.text) for it in messages if it.type == "tool"]
        if command := script.next_command(results):
            call = {"id": f"call-{len(results)}", "name": self.tool, "args": {"command": command}}
            message = AIMessage("", tool_calls=[call])
        else:
            message = AIMessage(script.answer(results))
        return ChatResult(generations=[ChatGeneration(message=message)])
