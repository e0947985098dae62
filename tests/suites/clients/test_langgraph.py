"""The checkpointer and the backend, under their frameworks' own suites and in harder graphs."""

import asyncio
import operator
import re
import subprocess
import sys
import time
from typing import Annotated, TypedDict

import pytest
from counting import run
from rig import IS_LONG
from turnpoint import Refused, Rewound

THREAD = {"configurable": {"thread_id": "one"}}
DURABILITIES = ["sync", "async", "exit"]


class State(TypedDict):
    log: Annotated[list, operator.add]


def saver_for(box):
    from langgraph.checkpoint.memory import InMemorySaver
    from turnpoint.langgraph import SandboxSaver

    class Slow(InMemorySaver):
        """So that with `async` a graph runs well ahead of its checkpoints."""

        def put(self, *arguments):
            time.sleep(0.05)
            return super().put(*arguments)

    return SandboxSaver(Slow(), box)


def graph_of(saver, edges, after=lambda name: None, checkpointer=None, **nodes):
    """Each node writes its name both to the sandbox and to the state."""
    from langgraph.graph import StateGraph

    def node(name):
        def write(_):
            saver.sandbox().exec(f"echo {name} >>/log", check=True)
            after(name)
            return {"log": [name]}

        return nodes.get(name, write)

    builder, pairs = (
        StateGraph(State),
        [edge.replace("^", "__start__").split(">") for edge in edges.split()],
    )
    for name in {to for _, to in pairs}:
        builder.add_node(name, node(name))
    for source, to in pairs:
        builder.add_edge(source, to)
    return builder.compile(checkpointer=checkpointer)


def log_of(box):
    return box.read("/log").decode().split()


def test_the_checkpointers_conformance_suite(box, tmp_path):
    from langgraph.checkpoint.conformance import checkpointer_test, validate
    from langgraph.checkpoint.sqlite import SqliteSaver
    from turnpoint.langgraph import SandboxSaver

    @checkpointer_test(name="SandboxSaver")
    async def make():
        with SqliteSaver.from_conn_string(":memory:") as store:
            yield SandboxSaver(store, box)

    results = asyncio.run(validate(make)).results.values()
    assert [failure for it in results for failure in it.failures] == []
    assert sum(it.tests_passed for it in results) == 58


@pytest.mark.parametrize("deepagents", ["pinned", "0.6.12"][: 1 + IS_LONG])
def test_the_sandbox_suite_of_langchain_tests(daemon, tmp_path, monkeypatch, deepagents):
    """It describes deepagents 0.6. Since then `BaseSandbox` overwrites files, and its globs give
    absolute paths, which its rules on permissions need."""
    if deepagents != "pinned":
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path]
        run(*pip, f"deepagents=={deepagents}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    plugins = ["-p", "pytest_asyncio.plugin", "-p", "no:cacheprovider", "--asyncio-mode=auto"]
    command = [sys.executable, "-B", "-m", "pytest", "-q", *plugins, "standard_sandbox.py"]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    counts = "7 failed, 79 passed" if deepagents == "pinned" else "86 passed"
    assert said.splitlines()[-1].startswith(counts), said[-3000:]
    assert "skipped" not in said.splitlines()[-1]
    for failed in re.findall(r"^FAILED \S+::(\w+)", said, re.MULTILINE):
        assert "glob" in failed or failed == "test_write_existing_file_fails"


@pytest.mark.parametrize("durability", DURABILITIES if IS_LONG else ["async"])
def test_time_travel_moves_both_and_reading_moves_neither(box, durability):
    saver = saver_for(box)
    graph = graph_of(saver, "^>a a>b b>c", checkpointer=saver)
    graph.invoke({"log": []}, THREAD, durability=durability)
    box.exec("echo kept >/between")
    asyncio.run(graph.ainvoke({"log": []}, THREAD, durability=durability))
    history = list(graph.get_state_history(THREAD))
    assert graph.get_state(history[-1].config) and log_of(box) == [*"abcabc"]
    assert (box.read("/between"), box.info().epoch) == (b"kept\n", 1)

    for past in history:
        with box.fork(turn=past.metadata["turnpoint_turn"]) as fork:
            assert fork.exec("cat /log").stdout.split() == past.values.get("log", [])
    past = next(it for it in reversed(history) if len(it.values.get("log", ())) >= 1)
    edited = graph.update_state(past.config, {"log": []})
    copied = graph.update_state(past.config, None, as_node="__copy__")
    for config in [past.config, edited, copied]:
        state = graph.invoke(None if past.next else {"log": []}, config, durability=durability)
        assert state["log"] == log_of(box) == [*"abc"] * (1 if past.next else 2)


@pytest.mark.parametrize("durability", DURABILITIES if IS_LONG else ["async"])
def test_a_step_that_fails_in_part_is_redone_whole(box, durability):
    from langgraph.types import Command, interrupt

    saver, faults = saver_for(box), ["crash", "bug"]

    def after(name):
        if name == "slow":
            time.sleep(0.2)
            if faults and faults.pop() == "bug":
                raise ValueError
            if len(faults) == 0 and not hasattr(after, "crashed"):
                after.crashed = box.kill()
                saver.sandbox().exec("true")
            interrupt("May I?")

    graph = graph_of(saver, "^>a a>quick a>slow slow>z", after, saver)
    for given, fault in [({"log": []}, ValueError), (None, Rewound)]:
        with pytest.raises(fault):
            graph.invoke(given, THREAD, durability=durability)
    assert graph.invoke(None, THREAD, durability=durability)["__interrupt__"]
    state = graph.invoke(Command(resume=True), THREAD, durability=durability)
    assert sorted(state["log"]) == sorted(log_of(box)) == ["a", "quick", "slow", "z"]


@pytest.mark.parametrize("durability", DURABILITIES if IS_LONG else ["async"])
def test_a_subgraph_goes_on_from_its_own_step(box, durability):
    saver, ran = saver_for(box), []

    def after(name):
        ran.append(name)
        if ran == ["x", "y"]:
            raise ValueError

    inner = graph_of(saver, "^>x x>y", after)
    graph = graph_of(saver, "^>inner inner>z", after, saver, inner=inner)
    with pytest.raises(ValueError):
        graph.invoke({"log": []}, THREAD, durability=durability)
    assert graph.invoke(None, THREAD, durability=durability)["log"] == log_of(box) == [*"xyz"]
    assert ran == [*"xyyz"]


@pytest.mark.parametrize("beside", ["a sibling", "its caller"])
def test_a_subgraph_that_shares_its_step_starts_again(box, beside):
    saver, ran = saver_for(box), []

    def after(name):
        ran.append(name)
        if name == "y" and ran.count("y") == 1:
            raise ValueError

    def caller(_):
        saver.sandbox().exec("echo w >>/log")
        return inner.invoke({"log": ["w"]})

    inner = graph_of(saver, "^>x x>y", after)
    edges, node = ("^>inner ^>w", inner) if beside == "a sibling" else ("^>inner", caller)
    graph = graph_of(saver, edges, after, saver, inner=node)
    with pytest.raises(ValueError):
        graph.invoke({"log": []}, THREAD, durability="sync")
    assert sorted(graph.invoke(None, THREAD)["log"]) == sorted(log_of(box)) == [*"wxy"]
    with pytest.raises(Refused, match="a sandbox of its own"):
        graph.invoke({"log": []}, {"configurable": {"thread_id": "two"}})
