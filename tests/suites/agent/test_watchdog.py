"""Each symptom and each remedy, and a takeover."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import turnpoint
from rig import ask, base_of, post, wait_until
from turnpoint import Watch


def test_a_hung_command_is_killed_or_undone(daemon):
    box = daemon.sandbox(watches=[Watch("command", 0.3, "retry")])
    job = box.start("sleep 999")
    assert box.exec("sleep 999").code == 137
    assert [it["exit"] for it in daemon.json("jobs", box.name) if it["command"] == job] == [None]

    box = daemon.sandbox(watches=[Watch("command", 0.3, "restore")])
    with pytest.raises(turnpoint.Rewound, match="sleep 999"):
        box.exec("sleep 999")


def test_a_silent_agent_is_taken_further_back_until_there_is_no_further(daemon):
    box = daemon.sandbox(watches=[Watch("heartbeat", 0.2, "go_back")])
    for script in ("echo 1 >/x", "echo 2 >/x", "true"):
        box.exec(script)
        box.end_turn(wait=True)
    box.heartbeat()
    assert "no sign of life" in wait_until(box.escalation).why
    assert [it["turn"] for it in daemon.journal(box, "restored")] == [1, 0]


def test_repeated_kills_for_memory_escalate(daemon):
    box = daemon.sandbox(memory_bytes=32 << 20, watches=[Watch("out_of_memory", 2)])
    hog = "x=y; while :; do x=$x$x; done"
    assert box.exec(hog).code == 137
    wait_until(lambda: daemon.journal(box, "out_of_memory"))
    assert box.escalation() is None
    box.start(hog)
    assert "lack of memory reached 2" in wait_until(box.escalation).why


def test_a_rewind_refills_no_budget_and_an_answer_resumes_where_it_was(daemon):
    box = daemon.sandbox(watches=[Watch("turns", 2)])
    box.end_turn(wait=True)
    box.restore(0)
    daemon.restart()
    box.end_turn(wait=True)
    box.write("/unsaved", "kept")
    with pytest.raises(turnpoint.Escalated, match="budget of 2 turns"):
        box.exec("true")
    wait_until(lambda: box.info().state == "asleep")
    box.resolve(1)
    assert box.exec("cat /unsaved").stdout == "kept"


def test_a_call_past_a_budget_waits_for_the_answer(daemon, provider):
    box = daemon.sandbox(watches=[Watch("retries", 2)])
    base = base_of(box)
    assert ask(base, script={"errors": [[500, {"retry-after": "0"}]] * 2}) == "answer 3"
    wait_until(lambda: daemon.journal(box, "model_delivered"))
    with ThreadPoolExecutor() as pool:
        later = pool.submit(ask, base)
        wait_until(lambda: box.info().state == "asleep")
        assert len(provider.seen) == 3
        box.resolve(1)
    assert later.result() == "answer 4"


def test_a_takeover_fences_the_first_client_and_keeps_its_state(daemon, box):
    base = base_of(box)
    box.end_turn(b"so far", wait=True)
    second = daemon.open(box.name, daemon.json("takeover", box.name)["agent"])
    daemon.restart()
    for call in (lambda: box.exec("true"), box.end_turn, box.restore, box.heartbeat):
        with pytest.raises(turnpoint.Fenced):
            call()
    assert post(base).status == 409
    assert second.restore(1).state == b"so far"
    assert ask(base_of(second)) == "answer 1"
    with second.fork() as fork:
        assert fork.exec("true").code == 0
