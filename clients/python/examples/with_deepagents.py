"""python with_deepagents.py SANDBOX"""

from typing import Any

import script
from deepagents import create_deep_agent
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver
from scripted_chat import ScriptedChat
from turnpoint import Sandbox
from turnpoint.deepagents import SandboxBackend
from turnpoint.langgraph import SandboxSaver

box = Sandbox.open(script.sandbox_name())
with SqliteSaver.from_conn_string("graph.db") as store:
    saver = SandboxSaver(store, box)
    backend = SandboxBackend(saver.sandbox)
    graph = create_deep_agent(ScriptedChat(tool="execute"), backend=backend, checkpointer=saver)

    thread: RunnableConfig = {"configurable": {"thread_id": box.name}}
    task: Any = None if graph.get_state(thread).values else {"messages": [script.TASK]}
    print(graph.invoke(task, thread)["messages"][-1].text)
