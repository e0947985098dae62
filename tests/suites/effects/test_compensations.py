"""A booking in three steps, whose third fails."""

import pytest
from rig import wait_until
from turnpoint import Compensation, CompensationFailed, Held, NotDone

CANCEL = 'curl -sSf "pay.test/cancel/$TURNPOINT_EFFECT_KEY" -d "$TURNPOINT_EFFECT_RESULT"'


def book(box, **plan):
    def sold_out():
        raise NotDone

    undo = Compensation(CANCEL, **{"backoff": 0.01, **plan})
    box.effect("flight", "LIS", lambda: 11, compensation=undo)
    box.effect("hotel", "$(x) 'y'", lambda: 22, compensation=undo)
    with pytest.raises(NotDone):
        box.effect("car", "small", sold_out, compensation=undo)


def cancelled(bank):
    return [(path, body) for _, path, _, body in bank.heard if path.startswith("/cancel")]


@pytest.mark.parametrize("route", ["by_key", "by_restore"])
def test_it_is_compensated_once_across_crashes_of_the_daemon(daemon, bank, make, route):
    box = make()
    book(box)
    bank.at = lambda path: daemon.restart() if path.startswith("/cancel") else None
    if route == "by_restore":
        assert [it.key for it in box.restore(1, effects="compensate").effects] == [
            "flight",
            "hotel",
        ]
    for _ in range(2):
        box.compensate(*["flight", "hotel", "car"] * (route == "by_key"))
        assert cancelled(bank) == [("/cancel/hotel", b"22"), ("/cancel/flight", b"11")]
    assert [it.state for it in box.effects()] == ["compensated", "compensated", "not_done"]
    assert box.effect("flight", "OPO", lambda: 33) == 33


def test_a_failed_one_escalates_and_resumes_after_an_answer(daemon, bank, make):
    box = make()
    book(box, attempts=3)
    bank.at = lambda path: 503 if path == "/cancel/hotel" else None
    ran = daemon.run("restore", box.name, "--to", 1, "--effects", "compensate")
    assert ran.returncode and f"{box.name}/1" in ran.stderr
    daemon.restart()
    with pytest.raises(Held):
        box.effect("train", 1, lambda: 1)
    assert cancelled(bank) == [("/cancel/hotel", b"22")] * 3
    shown = daemon.run("escalations", "show", f"{box.name}/1").stdout
    assert all(it in shown for it in ["hotel", CANCEL, "503", "choices: retry, done, accept"])

    bank.at = lambda path: None
    box.decide(1, "retry")
    box.compensate()
    assert [path for path, _ in cancelled(bank)[3:]] == ["/cancel/hotel", "/cancel/flight"]


def test_one_that_a_crash_cuts_short_is_not_run_again_unasked(daemon, bank, make):
    box = make()
    book(box)
    bank.at = lambda path: box.kill() if path == "/cancel/hotel" else None
    with pytest.raises(CompensationFailed) as failed:
        box.compensate("flight", "hotel")
    assert "may have worked" in box.escalations()[0].findings[-1]
    box.decide(failed.value.escalation, "done")
    box.compensate()
    assert [path for path, _ in cancelled(bank)] == ["/cancel/hotel", "/cancel/flight"]


def test_a_breaker_spares_a_failing_service_from_every_sandbox(daemon, bank, make):
    bank.at = lambda path: 503
    first, second = make(), make()
    for box, group in [(first, "air"), (second, "air"), (make(), "rail")]:
        undo = Compensation(CANCEL, attempts=6 if group == "air" else 2, backoff=0.001)
        box.effect(box.name, 1, lambda: 1, group=group, compensation=undo)
        box.restore(1, effects="compensate")
        wait_until(lambda: daemon.journal(first, "breaker_opened"))
    wait_until(box.escalations)
    assert [len(bank.bodies(f"/cancel/{it.name}")) for it in (first, second, box)] == [5, 0, 2]


def test_no_checkpoint_has_one_that_is_running(daemon, bank, make):
    box = make()
    box.effect("a", 1, lambda: 1, compensation=f"curl -sf pay.test/began; sleep 0.5; {CANCEL}")
    box.restore(1, effects="compensate")
    wait_until(lambda: bank.heard)
    box.end_turn(wait=True)
    assert box.restore().resumed == [] and len(cancelled(bank)) == 1
