"""python with_langgraph.py SANDBOX [sync|async|exit]"""

import sys
from typing import Any

import script
from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.sqlite import SqliteSaver
from scripted_chat import ScriptedChat
from turnpoint import Sandbox
from turnpoint.langgraph import SandboxSaver

box = Sandbox.open(script.sandbox_name())
with SqliteSaver.from_conn_string("graph.db") as store:
    saver = SandboxSaver(store, box)
    graph = create_agent(ScriptedChat(tool="shell"), [saver.shell_tool()], checkpointer=saver)

    thread: RunnableConfig = {"configurable": {"thread_id": box.name}}
    task: Any = None if graph.get_state(thread).values else {"messages": [script.TASK]}
    durability: Any = sys.argv[2] if sys.argv[2:] else "async"
    print(graph.invoke(task, thread, durability=durability)["messages"][-1].text)
