"""`turnpoint mcp`, with MCP's own client."""

import asyncio

import pytest


@pytest.mark.parametrize("has_token", [False, True])
def test_an_agent_runs_rewinds_and_forks_within_its_bounds(daemon, box, has_token):
    from mcp import ClientSession, StdioServerParameters, stdio_client

    token = daemon.token("--sandbox", box.name, "--sandboxes", 2) if has_token else ""
    program, *words = map(str, [*daemon.command, "mcp", box.name, "--forks", 1 + has_token])
    server = StdioServerParameters(command=program, args=words, env={"TURNPOINT_TOKEN": token})

    async def story(session):
        async def use(name, fails=False, **arguments):
            result = await session.call_tool(name, arguments)
            assert bool(result.is_error) == fails, result
            return result.content[0].text

        await session.initialize()
        names = {it.name for it in (await session.list_tools()).tools}
        assert names == {"run", "checkpoints", "diff", "rewind", "fork", "remove_fork"}
        assert (
            await use("run", command="cd /srv; echo one >f; cat f")
            == "one\n[exit code 0; checkpoint 1]"
        )
        assert await use("run", command="echo two >f; false") == "\n[exit code 1; checkpoint 2]"
        assert await use("diff", turn=2) == "modified /srv/f"
        assert (await use("checkpoints")).endswith("descends from 2.")
        assert "undone: echo two" in await use("rewind", turn=1)
        assert (await use("run", command="cat f")).startswith("one")

        assert "fork 1" in await use("fork", turn=2)
        assert (await use("run", command="cat f", fork=1)).startswith("two")
        assert ("quota" if has_token else "1 forks at once") in await use("fork", fails=True)
        assert [it["effects_denied"] for it in daemon.json("ls")] == [False, True]
        await use("run", fails=True, command="true", fork=9)
        await use("remove_fork", fails=True)
        await use("remove_fork", fork=1)

        assert "bytes are left out" in await use("run", command="seq 100000")
        assert "timed out" in await use("run", command="sleep 99", timeout=1)
        box.kill()
        assert "back at checkpoint" in await use("run", fails=True, command="touch never")
        assert (await use("run", command="ls")).startswith("f\n[")

    async def main():
        async with stdio_client(server) as streams, ClientSession(*streams) as session:
            await story(session)

    asyncio.run(main())
