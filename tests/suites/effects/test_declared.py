"""The ledger: rulings, epochs, routes and approvals."""

import asyncio
import time

import pytest
from rig import wait_until
from turnpoint import AsyncSandbox, Fenced, Held, InDoubt, Invalid, NotDone, Refused, Rewound


def never():
    raise AssertionError("it was done again")


def fails(kind):
    def action():
        raise kind("key=secret")

    return action


def test_a_repeat_is_told_what_became_of_the_first(daemon, bank, make):
    box = make()
    assert box.effect("a", {"x": 1, "y": 2}, lambda: [7]) == [7]
    daemon.restart()
    assert box.effect("a", {"y": 2, "x": 1}, never) == [7]
    with pytest.raises(Invalid, match="other arguments"):
        box.effect("a", {"x": 2}, never)
    assert [box.effect("r", None, lambda it=it: it, kind="read") for it in (1, 2)] == [1, 2]

    with pytest.raises(NotDone):
        box.effect("b", 1, fails(NotDone))
    with pytest.raises(TimeoutError):
        box.effect("b", 1, fails(TimeoutError))
    for key in ["b", "fresh"]:
        with pytest.raises(InDoubt) as doubt:
            box.effect(key, 1, never)
    news = wait_until(lambda: bank.news)[0]
    assert (news["choices"], news["findings"]) == (
        ["done", "not_done"],
        ["effect 5 (in_doubt): b 1"],
    )
    assert "TimeoutError" in news["why"] and "secret" not in news["why"]
    assert box.effect("c", 1, lambda: 3, group="mail") == 3 and box.exec("true").code == 0

    which = f"{box.name}/{doubt.value.escalation}"
    assert "done, not-done" in daemon.run("escalations", "resolve", which).stderr
    daemon.json("escalations", "resolve", which, "done", "--result", "ch_1")
    assert box.effect("b", 1, never) == "ch_1"
    assert daemon.json("effects", box.name, "show", 5)["result"] == "ch_1"


def test_a_superseded_instance_commits_nothing(daemon, make):
    box = make()
    first, again = box.declare("a", 1), box.declare("i", 1, kind="idempotent", group="i")
    other = daemon.open(box.name, "other")
    other.restore(effects="replay")
    for call in [lambda: box.finish(first), lambda: box.declare("b")]:
        with pytest.raises(Rewound):
            call()
    box.acknowledge()
    with pytest.raises(Refused, match="restored"):
        box.finish(first)
    assert [it.effects for it in box.escalations()] == [[first.effect]]
    assert box.declare("i", 1, kind="idempotent", group="i").effect == again.effect

    # What a runtime finds out under the new epoch settles it, and closes the question.
    box.finish(box.declare("a", 1), happened=False)
    assert box.escalations() == []
    second = box.declare("a", 1)
    heir = daemon.open(box.name, other.take_over() and box.take_over())
    with pytest.raises(Fenced):
        box.finish(second)
    assert (second.ruling, heir.declare("a", 1).ruling) == ("go_ahead", "in_doubt")


def test_going_back_needs_a_route(daemon, make):
    box = make()
    with box.turn():
        box.effect("a", 1, lambda: "first")
    box.restore()
    for verb in [["restore", box.name, "--to", 1], ["fork", box.name, "copy", "--from", 1]]:
        refused = daemon.run(*verb)
        assert refused.returncode and "effect 1 (done): a 1; state a route" in refused.stderr
    with pytest.raises(Refused, match="no compensation"):
        box.restore(1, effects="compensate")
    assert box.info().head == 2

    fork = box.fork(turn=1, effects="accept")
    assert [fork.effect("b", 1, lambda: "new"), fork.effect("a", 1, never)] == ["new", "first"]

    said = daemon.run("restore", box.name, "--to", 1, "--effects", "replay").stdout
    assert "not undone: effect 1 (done, owed): a 1" in said
    with pytest.raises(Held) as held:
        box.effect("b", 1, never)
    box.decide(held.value.escalation, "refuse")
    with pytest.raises(Refused, match="turned down"):
        box.effect("b", 1, never)
    # An undo goes to a state that knows of it.
    assert box.restore(undo=True).effects == [] and box.effect("b", 1, lambda: 2) == 2
    box.restore(1, effects="replay")
    box.accept("a", "b")
    assert box.effect("c", 1, lambda: 3) == 3


def test_an_heir_is_held_from_what_its_forerunner_did_since_its_last_turn(daemon, make):
    box = make()
    with box.turn():
        box.effect("saved", 1, lambda: 1)
    box.effect("a", 1, lambda: 1)
    heir = daemon.open(box.name, box.take_over())
    assert [it.owed for it in heir.effects()] == [False, True]
    assert heir.declare("fresh", 1).ruling == "held"


def test_a_result_that_cannot_be_recorded_leaves_a_doubt(make):
    box = make()
    with pytest.raises(Invalid, match="16 MiB"):
        box.effect("a", 1, lambda: "x" * (17 << 20))
    assert box.declare("fresh", 1).ruling == "in_doubt"


@pytest.mark.parametrize("state", [b"unpaid", None])
def test_another_agents_turn_does_not_stand_for_this_ones(daemon, make, state):
    box = make()
    box.end_turn(state)
    box.effect("a", 1, lambda: 1)
    daemon.open(box.name, "other").end_turn(wait=True)
    box.kill()
    back = box.restore()
    assert (back.state, [it.key for it in back.effects]) == (state, ["a"])
    assert box.declare("fresh", 1).ruling == "held"


def test_an_approval_is_spent_once_whatever_is_rewound_or_forked(daemon, make):
    box, order = make(), {"to": "acme", "amount": 5}
    approval = daemon.run("approve", box.name, '{"amount":5, "to":"acme"}').stdout.strip()
    early = box.fork()
    for wrong in [{"arguments": {**order, "amount": 50}}, {"arguments": order, "group": "other"}]:
        with pytest.raises(Refused, match="other arguments"):
            box.declare("a", approval=approval, **wrong)
    box.effect("a", order, lambda: 1, approval=approval)
    box.restore(1, effects="accept")
    daemon.restart()
    with pytest.raises(Refused, match="was spent on effect 1"):
        box.effect("b", order, never, approval=approval)
    for fork in [early, box.fork(turn=1)]:
        with pytest.raises(Refused, match="a fork inherits none"):
            fork.effect("b", order, never, approval=approval)
    assert [it["spent_on"] for it in daemon.json("approve", box.name)] == [1]

    brief = box.approve(order, expire=0.001)
    time.sleep(0.01)
    with pytest.raises(Refused, match="expired"):
        box.declare("c", order, approval=brief)


def test_bad_declarations_are_refused_and_leave_nothing(make):
    box = make()
    for words, key, arguments, options in [
        ("no name, key", "", 1, {}),
        ("64 KiB", "a", "x" * 70_000, {}),
        ("needs a compensation", "a", 1, {"kind": "compensable"}),
        ("only a compensable", "a", 1, {"kind": "read", "compensation": "true"}),
        ("none of", "a", 1, {"kind": "maybe"}),
        ("a read, idempotent", "a", 1, {"kind": "guarded"}),
        ("no name, key", "a", 1, {"approval": ""}),
    ]:
        with pytest.raises(Invalid, match=words):
            box.declare(key, arguments, **options)
    with pytest.raises(Invalid, match="no endpoint to guard"):
        make(guard="pay.test")
    assert box.effects() == []


def test_an_action_that_is_cancelled_is_in_doubt(daemon, make):
    async def story():
        async with AsyncSandbox.open(make().name, state_dir=daemon.state_dir) as box:
            assert await box.effect("a", 1, lambda: asyncio.sleep(0, "slept")) == "slept"
            began = asyncio.Event()
            task = asyncio.create_task(box.effect("b", 1, lambda: began.set() or asyncio.sleep(99)))
            await began.wait()
            task.cancel()
            await asyncio.wait([task])
            assert [it.state for it in await box.effects()] == ["done", "in_doubt"]

    asyncio.run(story())
