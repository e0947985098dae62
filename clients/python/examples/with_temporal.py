"""python with_temporal.py SANDBOX [SERVER], beside `temporal server start-dev`"""

import asyncio
import sys
from datetime import timedelta

import script
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    from turnpoint.temporal import SandboxInterceptor, sandbox


@activity.defn
async def shell(command: str) -> str:
    return (await sandbox().exec(command)).stdout


@workflow.defn
class Counting:
    @workflow.run
    async def run(self) -> str:
        results: list[str] = []
        while command := script.next_command(results):
            limit = timedelta(seconds=8)
            results += [
                await workflow.execute_activity(shell, command, start_to_close_timeout=limit)
            ]
        return script.answer(results)


async def main() -> None:
    name = script.sandbox_name()
    client = await Client.connect(sys.argv[2] if sys.argv[2:] else "localhost:7233")
    interceptors = [SandboxInterceptor(lambda _: activity.info().workflow_id)]
    async with Worker(
        client,
        task_queue=name,
        workflows=[Counting],
        activities=[shell],
        interceptors=interceptors,
        max_cached_workflows=0,
    ):
        rejoin = WorkflowIDConflictPolicy.USE_EXISTING
        run = client.execute_workflow(
            Counting.run, id=name, task_queue=name, id_conflict_policy=rejoin
        )
        print(await run)


if __name__ == "__main__":
    asyncio.run(main())
