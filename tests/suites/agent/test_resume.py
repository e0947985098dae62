"""Each way in which a resume goes wrong, and the policy that keeps it from doing so."""

import os

import pytest
import turnpoint
from rig import base_of, post, wait_until
from turnpoint import Blob, Layers


def save(box, text, state=None):
    box.exec(f"echo {text} >/x", check=True)
    return box.end_turn(state, wait=True).number


def crash(box):
    """Where it comes back, by itself."""
    box.kill()
    turn = box.acknowledge().turn
    return turn, box.read("/x").decode().strip()


def test_a_layer_cannot_be_left_out(daemon, box, provider):
    whole = Layers({"chat": Blob(os.urandom(2 << 20)), "tools": Blob(b"1", 4)}, {"memory": "a"})
    first = save(box, 1, whole)
    assert post(base_of(box)).status == 200
    box.exec("echo 2 >/x")
    partial = Layers({"chat": Blob(b"2")}, {"memory": "b"})
    for is_restarted in (False, True):
        for state in (None, b"plain", partial):
            with pytest.raises(turnpoint.Invalid, match="leaves out the layer"):
                box.end_turn(state)
        assert post(base_of(box)).status == 400 and len(provider.seen) == 1
        if not is_restarted:
            daemon.restart()
    second = box.end_turn(partial, drop=["tools"]).number

    back = box.restore(first)
    assert (back.layers, back.stale, box.read("/x")) == (whole, {"memory": "b"}, b"1\n")
    box.end_turn(whole)
    back = box.restore(second)
    assert (back.layers, back.stale, box.read("/x")) == (partial, {}, b"2\n")
    box.set_references({"memory": "c"})
    assert box.restore(second).stale == {"memory": "c"}


def test_an_older_schema_is_migrated_and_is_not_corrupt(daemon, box):
    turn = save(box, 1, Layers({"tools": Blob(b"precious", schema=1)}))
    layers, migrations = box.restore(turn).layers, turnpoint.Migrations()
    migrations.register("tools", 1)(bytes.upper)
    with pytest.raises(turnpoint.OlderSchema, match="from 2 to 3"):
        migrations.load(layers, "tools", 3)
    with pytest.raises(turnpoint.NewerSchema):
        migrations.load(layers, "tools", 0)
    migrations.register("tools", 2)(lambda data: data[:3])
    assert migrations.load(layers, "tools", 3) == b"PRE"

    [stored] = [it for it in daemon.state_dir.glob("blobs/*/*") if b"precious" in it.read_bytes()]
    stored.write_bytes(stored.read_bytes().replace(b"precious", b"spoiled!"))
    with pytest.raises(turnpoint.Corrupt, match="does not match its digest"):
        box.restore(turn)


def test_a_clean_scan_does_not_follow_the_files_back(daemon):
    box = daemon.sandbox(require="scan")
    infected, clean = save(box, "infected"), save(box, "clean")
    box.give_evidence("scan", clean, files=True)
    later = box.end_turn(b"the same files", wait=True).number
    assert crash(box) == (later, "clean")

    box.restore(infected)
    assert [it.about_head for it in box.evidence()] == [False]
    box.kill()
    with pytest.raises(turnpoint.Escalated):
        box.exec("true")
    assert box.escalation().findings[0] == f"turn {infected}: it has no evidence of scan"


def test_an_approval_lapses_when_its_mailbox_changes(daemon):
    box = daemon.sandbox(require="approved")
    turn = save(box, "delete all", Layers(references={"mailbox": "41"}))
    box.give_evidence("approved", turn, references={"mailbox": "41"})
    assert crash(box) == (turn, "delete all")

    daemon.json("references", box.name, "mailbox=42")
    box.end_turn(Layers(references={"mailbox": "41"}), wait=True)
    box.kill()
    with pytest.raises(turnpoint.Escalated):
        box.restore()
    assert "is for an older version of mailbox" in box.escalation().findings[0]
    with pytest.raises(turnpoint.Refused, match="still no checkpoint"):
        box.resolve(1)
    box.give_evidence("approved", turn, references={"mailbox": "42"})
    box.resolve(1)
    assert box.acknowledge().stale == {"mailbox": "42"}


def test_a_decision_is_not_reused_for_a_rerun_that_differs(daemon):
    box = daemon.sandbox(require="approved")
    start, drafted = save(box, "start"), save(box, "pay 5", b"plan")
    approvals = [box.give_evidence("approved", turn) for turn in (start, drafted)]
    box.end_turn(b"another plan", wait=True)
    assert crash(box) == (drafted, "pay 5")

    box.restore(start)
    save(box, "pay 500", b"plan")
    assert crash(box) == (start, "start")
    box.revoke_evidence(approvals[0].id)
    box.kill()
    wait_until(box.escalation)
    box.resolve(1, start)
    box.kill()
    assert wait_until(box.escalation).id == 2
    with pytest.raises(turnpoint.NotFound, match="no open escalation 1"):
        box.resolve(1, start)


def test_recovery_picks_what_is_approved_and_else_escalates(daemon, provider):
    check = "echo spoiled >/mark; read x </x; echo saw $x; test $x != broken"
    box = daemon.sandbox(require="approved", validate={"tests": check}, max_checkpoints=9)
    good = save(box, "good")
    wait_until(lambda: any(it.about_head for it in box.evidence()))
    approval = box.give_evidence("approved", good)
    broken = save(box, "broken")
    box.give_evidence("approved", broken)
    daemon.json("gc", box.name, "--max-checkpoints", 1)
    assert crash(box) == (good, "good")
    assert box.exec("test -e /mark").code == 1
    [decided] = daemon.journal(box, "decided")
    assert decided["route"] == "earlier" and "of tests, is of a failure" in decided["findings"][0]
    assert "exit 1: saw broken" in [it.note for it in box.evidence()]

    box.revoke_evidence(approval.id)
    daemon.json("evidence", box.name, "give", "approved", "--turn", good, "--expire", "50ms")
    wait_until(lambda: box.evidence()[-1].standing == "expired")
    provider.takes_news = False
    box.kill()
    wait_until(lambda: provider.announced)
    daemon.kill()
    provider.announced, provider.takes_news = [], True
    daemon.restart()
    wait_until(lambda: daemon.journal(box, "escalation_announced"))
    [listed] = daemon.json("escalations")
    assert (provider.announced[-1]["id"], provider.announced[-1]["why"]) == (1, listed["why"])
    shown = daemon.json("escalations", "show", f"{box.name}/1")
    assert "has expired" in shown["findings"][0] and shown["evidence"][-1]["standing"] == "expired"
    with pytest.raises(turnpoint.Escalated):
        box.restore(good)

    daemon.json("escalations", "resolve", f"{box.name}/1", "--to", good, "--note", "Fine")
    daemon.restart()
    assert (box.acknowledge().turn, box.read("/x")) == (good, b"good\n")
    assert daemon.json("escalations") == []
    routes = [it["route"] for it in daemon.journal(box, "decided")]
    assert routes == ["earlier", "withheld", "head"]
