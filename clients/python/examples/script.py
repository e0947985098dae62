"""A scripted model, so that the examples need no key. Put a real one in its place.

It starts a server that counts in its memory, and then asks it for three numbers. It adds each to
`/log`, and then waits for as long as `/hold/N` exists, which is the time to kill something.
"""

import sys

TASK = "Start a counter, and log three of its numbers."
NEXT = (
    "echo >/ask; cat /answer | tee -a /log; while test -e /hold/$(wc -l </log); do sleep 0.05; done"
)
COMMANDS = [
    "mkfifo /ask /answer; (n=0; while read _ </ask; do echo $((n += 1)) >/answer; done) >&- 2>&- &",
    *[NEXT] * 3,
]


def sandbox_name() -> str:
    if len(sys.argv) < 2:
        sys.exit("give the name of a sandbox, which `turnpoint create` makes")
    return sys.argv[1]


def next_command(results: list[str]) -> str | None:
    return COMMANDS[len(results)] if len(results) < len(COMMANDS) else None


def answer(results: list[str]) -> str:
    """All that it knows is its conversation."""
    return "counted " + ", ".join(result.split()[0] for result in results[1:])
