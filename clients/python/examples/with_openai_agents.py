"""python with_openai_agents.py SANDBOX"""

import asyncio
from typing import Any

import script
from agents import Agent, Runner, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from turnpoint import AsyncSandbox
from turnpoint.openai_agents import SandboxHooks, shell_tool


def respond(call: Any) -> Any:
    results = [it["output"] for it in call.input if it.get("type") == "function_call_output"]
    if command := script.next_command(results):
        return [function_call("shell", {"command": command}, call_id=f"call-{len(results)}")]
    return [assistant_message(script.answer(results))]


async def main() -> None:
    set_tracing_disabled(True)
    model = ScriptedModel([ModelStep.respond(respond)] * 5)

    async with AsyncSandbox.open(script.sandbox_name()) as box:
        agent, hooks = Agent("counter", model=model, tools=[shell_tool(box)]), SandboxHooks(box)
        result = await Runner.run(agent, await hooks.resume(script.TASK), hooks=hooks)
    print(result.final_output)


asyncio.run(main())
