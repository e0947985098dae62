"""Each example, with its real framework."""

import asyncio
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta

import pytest
from counting import REPOSITORY, survives_two_kills, tool
from rig import IS_LONG, free_port, wait_until

EXAMPLES = REPOSITORY / "clients/python/examples"


@pytest.mark.parametrize(
    "example", ["langgraph async", "deepagents", "openai_agents"] + ["langgraph sync"] * IS_LONG
)
def test_a_killed_run_resumes_in_step(daemon, tmp_path, example):
    name, *options = example.split()
    command = [sys.executable, "-B", EXAMPLES / f"with_{name}.py", "box", *options]
    survives_two_kills(daemon, command, tmp_path)


def test_a_killed_run_that_saves_only_at_its_exit_starts_again_in_step(daemon, tmp_path):
    command = [sys.executable, "-B", EXAMPLES / "with_langgraph.py", "box", "exit"]
    survives_two_kills(daemon, command, tmp_path, starts=3)


@pytest.fixture
def temporal():
    port = free_port()
    options = ["--headless", "--ip", "127.0.0.1", "--port", str(port), "--log-level", "error"]
    server = subprocess.Popen([tool("temporal"), "server", "start-dev", *options])

    def is_up():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    wait_until(is_up)
    yield f"127.0.0.1:{port}"
    server.kill()
    server.wait()


def test_a_killed_worker_resumes_in_step(daemon, tmp_path, temporal):
    command = [sys.executable, "-B", EXAMPLES / "with_temporal.py", "box", temporal]
    survives_two_kills(daemon, command, tmp_path)


def test_a_retry_undoes_even_saved_work_and_fences_the_attempt_before(daemon, box, temporal):
    from temporalio import activity
    from temporalio.client import Client
    from temporalio.worker import UnsandboxedWorkflowRunner, Worker
    from turnpoint import Fenced
    from turnpoint.temporal import SandboxInterceptor, sandbox
    from workflows import Once

    async def story():
        retried, fenced = asyncio.Event(), asyncio.Event()

        @activity.defn
        async def work():
            await sandbox().exec(f"echo {activity.info().attempt} >>/log")
            await sandbox().end_turn(wait=True)
            if activity.info().attempt == 1:
                await retried.wait()
                with pytest.raises(Fenced):
                    await sandbox().exec("echo late >>/log")
                fenced.set()
            retried.set()
            await fenced.wait()

        client, runner = await Client.connect(temporal), UnsandboxedWorkflowRunner()
        options = {
            "interceptors": [SandboxInterceptor(lambda _: box.name)],
            "workflow_runner": runner,
        }
        async with Worker(client, task_queue="q", workflows=[Once], activities=[work], **options):
            await client.execute_workflow(
                Once.run, id="w", task_queue="q", run_timeout=timedelta(minutes=4)
            )

    box.exec("echo before >/log")
    asyncio.run(story())
    assert daemon.open(box.name, "reader").read("/log") == b"before\n2\n"


def test_a_new_task_undoes_nothing(box):
    from turnpoint import AsyncSandbox
    from turnpoint.openai_agents import SandboxHooks

    async def resume():
        async with AsyncSandbox.open(box.name) as same:
            return await SandboxHooks(same).resume("the second")

    box.end_turn(b'{"task": "the first"}', wait=True)
    box.write("/input", "given")
    assert asyncio.run(resume()) == "the second"
    assert box.read("/input") == b"given"
