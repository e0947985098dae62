"""The proxy's gate, retries and journal, for an agent on the host."""

import http.client
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from rig import ask, base_of, post, wait_until


@contextmanager
def no_checkpoint(daemon):
    """Every cut needs an answer from the sandbox's shim."""
    status = Path(f"/proc/{daemon.json('ls')[0]['init_pid']}/status").read_text()
    shim = int(status.split("PPid:")[1].split()[0])
    assert b"shim" in Path(f"/proc/{shim}/cmdline").read_bytes()
    os.kill(shim, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(shim, signal.SIGCONT)


def test_text_streams_at_once_and_a_tool_call_waits_for_the_gate(daemon, box):
    base = base_of(box)
    box.exec("echo 1 >/x")

    def rest(reply):
        first = next(line for line in reply if line.strip())
        return first, box.turns()[1].verdict, reply.read()

    with ThreadPoolExecutor() as pool, no_checkpoint(daemon):
        reply = post(base, stream=True, script={"command": "ls"})
        assert b"answer 1" in reply.readline()
        later = pool.submit(rest, reply)
        whole = pool.submit(lambda: (ask(base), box.turns()[2].verdict))
        wait_until(lambda: len(daemon.journal(box, "model_answered")) == 2)
        assert not later.done() and not whole.done()
    first, verdict, end = later.result()
    assert b"tool_calls" in first and end.endswith(b"[DONE]\n\n")
    assert (verdict, whole.result()) == ("filesystem", ("answer 2", "none"))


def test_parallel_calls_each_end_a_turn_and_helpers_end_none(daemon, box, provider):
    base = base_of(box)
    with ThreadPoolExecutor(16) as pool:
        held = pool.submit(ask, base, script={"hold": True})
        said = list(pool.map(lambda n: (box.exec(f"echo {n} >/x"), ask(base))[1], range(24)))
        provider.release.set()
    assert len({*said, held.result()}) == 25
    with no_checkpoint(daemon):
        assert ask(base, model="tiny-1") and ask(base, headers={"turnpoint-helper": "1"})
        assert post(base, "/embeddings").status == 200
    assert len(box.turns()) == 1 + 25


def test_only_transient_errors_are_retried(daemon, box, provider):
    base, soon = base_of(box), {"retry-after-ms": "1"}
    assert ask(base, script={"errors": [[429, {"retry-after": "0"}], [529, {}]]}) == "answer 3"
    for errors, tries in [([[503, soon]] * 9, 6), ([[429, {"retry-after": "999"}]], 1)]:
        provider.seen.clear()
        reply = post(base, script={"errors": errors})
        (status, headers), *_ = errors
        assert json.load(reply) == {"error": {"message": f"scripted {status}"}}
        assert (reply.status, len(provider.seen)) == (status, tries)
        assert all(reply.headers[name] == value for name, value in headers.items())
    for sent in (2, 3):
        with pytest.raises(http.client.IncompleteRead):
            post(base, stream=True, script={"cut": True}).read()
        assert len(provider.seen) == sent


def test_a_reply_that_was_paid_for_is_given_again_after_a_restore(daemon, box, provider):
    base = base_of(box)
    assert [ask(base), ask(base)] == ["answer 1", "answer 2"]
    wait_until(lambda: len(daemon.journal(box, "model_delivered")) == 2)
    daemon.restart()
    box.restore(2)
    assert ask(base, headers={"turnpoint-fresh": "1"}) == "answer 3"
    assert [ask(base), ask(base)] == ["answer 2", "answer 4"]

    # The agent dies with its call under way.
    held = {"stream": True, "script": {"hold": True}}
    with post(base, **held) as first:
        assert b"answer 5" in first.readline()
        box.kill()
        box.restore()
    second = post(base, **held)
    provider.release.set()
    assert b"answer 5" in second.read() and len(provider.seen) == 5


def test_a_sample_is_new_though_its_client_hangs_up_at_the_last_event(box, provider):
    base = base_of(box)
    for number in range(1, 21):
        with post(base, stream=True) as reply:
            assert f"answer {number}".encode() in reply.readline()
            assert b"data: [DONE]\n" in iter(reply)


def test_an_address_opens_only_its_own_sandbox_and_inference(daemon, box, provider):
    base, other = base_of(box), daemon.sandbox()
    token = base.split("/")[4]
    for wrong in [base.replace(box.name, other.name), base.replace(token, "A" * len(token))]:
        assert post(wrong).status == 404
    assert post(base, "/models/%2e%2e/files").status == 404
    assert post(base, headers={"content-length": str(1 << 40)}).status == 400
    assert provider.seen == []
    assert post(base, "/files", {"authorization": "Bearer own"}).status == 200
    assert provider.seen[0]["headers"]["authorization"] == "Bearer own"


def test_messages_and_notes_outlast_a_context_and_a_rewind(daemon, box):
    base, said = base_of(box), [{"role": "user", "content": "The Port is 8123, 100%"}]
    said += [{"role": "assistant", "content": ask(base, messages=said)}]
    ask(base, messages=[*said, {"role": "tool", "content": "ok"}])
    ask(base, messages=[{"role": "user", "content": "A summary"}])
    box.log("user", "by hand")
    box.pin_note("goal", "Keep the port")
    box.restore(0)
    daemon.restart()
    texts = ["The Port is 8123, 100%", "answer 1", "ok", "answer 2", "A summary", "answer 3"]
    assert sorted(it.text for it in box.messages()) == sorted([*texts, "by hand"])
    found = daemon.json("messages", box.name, "--search", "port")
    assert found["notes"] == {"goal": "Keep the port"}
    assert [it["text"] for it in found["messages"]] == [it.text for it in box.messages("%")]
    assert len(found["messages"]) == 1
    box.pin_note("goal", None)
    assert box.notes() == {}
