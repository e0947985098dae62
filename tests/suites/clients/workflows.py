from datetime import timedelta

from temporalio import workflow


@workflow.defn
class Once:
    @workflow.run
    async def run(self):
        await workflow.execute_activity("work", start_to_close_timeout=timedelta(seconds=5))
