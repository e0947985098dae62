#!/usr/bin/env python3
"""Measures what the LLM proxy adds to a streamed reply. It needs root; see docs/benchmarks.md."""

import argparse
import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from urllib.parse import urlsplit

TARGET_PERCENT = 1.0
PIECES = 100
PROMPT = "word " * 4000


def event(delta: dict[str, object], finish: str | None = None) -> bytes:
    data = (
        b"data: %s\n\n"
        % json.dumps({"choices": [{"delta": delta, "finish_reason": finish}]}).encode()
    )
    return b"%x\r\n%s\r\n" % (len(data), data)


async def provide(listener: socket.socket, seconds: float) -> None:
    """Text at an even pace, and then a tool call, which the proxy holds for the gate."""
    text, call = event({"content": "word "}), event({"tool_calls": [{"index": 0}]}, "tool_calls")

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
        start = time.monotonic()
        writer.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
            b"connection: close\r\ntransfer-encoding: chunked\r\n\r\n"
        )
        for piece in range(1, PIECES + 1):
            writer.write(text)
            await asyncio.sleep(start + seconds * piece / PIECES - time.monotonic())
        writer.write(call + b"0\r\n\r\n")
        writer.close()

    await (await asyncio.start_server(answer, sock=listener, backlog=1024)).serve_forever()


async def stream(base: str, number: int, delay: float) -> float:
    await asyncio.sleep(delay)
    url, messages = urlsplit(base), [{"role": "user", "content": f"{number} {PROMPT}"}]
    body = json.dumps({"model": "scripted", "stream": True, "messages": messages})
    head = f"POST {url.path}/chat/completions HTTP/1.1\r\nhost: {url.netloc}\r\nconnection: close"
    start = time.monotonic()
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    writer.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    reply = await reader.read()
    took = time.monotonic() - start
    writer.close()
    if reply.count(b"word ") != PIECES or b"tool_calls" not in reply:
        sys.exit(f"a reply is not whole: {reply[-300:]!r}")
    return took


async def at_once(bases: list[str], number: int, spread: float) -> list[float]:
    delays = random.Random(number)
    return await asyncio.gather(*(stream(it, number, delays.uniform(0, spread)) for it in bases))


def measure(command: list[str], upstream: str, options: argparse.Namespace) -> list[list[float]]:
    def run(*words: str) -> str:
        return subprocess.check_output([*command, *words], text=True)

    names = [f"box{number}" for number in range(options.streams)]
    for name in names:
        run("create", name, "--rootfs", options.rootfs)
    bases = [json.loads(run("proxy", name, "--json"))["OPENAI_BASE_URL"] for name in names]
    times: list[list[float]] = [[], []]
    for number in range(options.rounds):
        for name in names:
            run("exec", name, "--", "sh", "-c", f"echo {number} >/changed")
        times[0] += asyncio.run(at_once([upstream] * len(names), number, options.spread))
        times[1] += asyncio.run(at_once(bases, number, options.spread))
    verdicts = [turn["verdict"] for turn in json.loads(run("log", names[-1], "--json"))[1:]]
    if verdicts != ["filesystem"] * options.rounds:
        sys.exit(f"the calls did not end the turns that they should: {verdicts}")
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", default="target/release/turnpoint")
    parser.add_argument("--rootfs", default="/var/cache/turnpoint-dev/image-root")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--spread", type=float, default=1.0, help="seconds over which they start")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    listener = socket.create_server(("127.0.0.1", 0))
    upstream = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    provider = get_context("fork").Process(
        target=lambda: asyncio.run(provide(listener, options.seconds)), daemon=True
    )
    provider.start()
    with tempfile.TemporaryDirectory(prefix="turnpoint-proxy-", dir="/var/tmp") as folder:
        command = [options.bin, "--state-dir", folder]
        serve = [*command, "serve", "--proxy", "127.0.0.1:0", "--openai-url", upstream]
        daemon = subprocess.Popen(serve, env={**os.environ, "TURNPOINT_LOG": "warn"})
        try:
            while subprocess.run([*command, "status"], capture_output=True).returncode:
                if daemon.poll() is not None:
                    return 1
                time.sleep(0.1)
            direct, proxied = map(sorted, measure(command, upstream, options))
        finally:
            daemon.terminate()
            daemon.wait()
            subprocess.run([*command, "purge", "--yes"], stdout=subprocess.DEVNULL)

    for name, share in [("median", 0.5), ("p95", 0.95), ("slowest", 1.0)]:
        plain, through = (times[round(share * (len(times) - 1))] for times in (direct, proxied))
        added = 100 * (through / plain - 1)
        print(f"{name:8} direct {plain:.4f} s, proxied {through:.4f} s: {added:+.2f}%")
    added = 100 * (statistics.mean(proxied) / statistics.mean(direct) - 1)
    print(f"mean     {added:+.2f}%; the target is under {TARGET_PERCENT}%")
    return 0 if added < TARGET_PERCENT else 3


if __name__ == "__main__":
    sys.exit(main())
