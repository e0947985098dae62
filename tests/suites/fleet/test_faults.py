"""Agents pay for orders through seeded rounds of faults, and a checker reads their journals."""

import json
import random
import re
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import checker
import pytest
from cluster import CATALOG, CLIENTS, STORE, WORLD, wait_until
from rig import IS_LONG
from turnpoint import (
    DaemonUnavailable,
    Held,
    InDoubt,
    NotDurable,
    NotFound,
    NotRunning,
    Refused,
    Rewound,
    Sandbox,
)
from world import PAY, World

LEASE_S = 1.5
SETBACKS = (DaemonUnavailable, Held, InDoubt, NotDurable, NotFound, NotRunning, Refused)
JOURNAL = """SELECT position, unix_ms, journal.epoch, entry, hosts.name AS writer
    FROM journal JOIN sandboxes USING (tenant, sandbox) LEFT JOIN hosts ON hosts.host = writer
    WHERE sandboxes.name = '{}' ORDER BY position"""


class Agent:
    """Each step pays for an order, and notes its number in a file and in a server's memory."""

    def __init__(self, box, world, declares):
        self.box, self.world, self.declares = box, world, declares
        self.steps, self.safe_steps, self.acknowledged, self.rewinds = 0, 0, set(), 0

    def step(self):
        number = self.steps + 1
        order = f"{self.box.name}-{number}"
        if self.declares:
            self.box.effect(order, order, lambda: self.world.charge(order))
        # It gives up by itself: one that is killed may have taken the answer, and not printed it.
        elif not self.box.exec(["sh", "-c", f"PATIENCE=2 {PAY}", order]).stdout.endswith("paid"):
            return
        noted = self.box.exec(f"echo {number} >>/log; tell {number}; cat /log", check=True)
        assert noted.stdout.split() == [str(it) for it in range(1, number + 1)] * 2
        turn = self.box.end_turn(str(number).encode(), remote=number % 2 == 0)
        self.steps = number
        if turn.remote:
            self.acknowledged.add(turn.number)
            self.safe_steps = number

    def work(self, over):
        is_unsure = False
        while not over.wait(0.2):
            try:
                if is_unsure:
                    restored = self.box.restore(effects="replay")
                    self.steps, is_unsure = int(restored.state or 0), False
                    assert self.steps >= self.safe_steps
                self.step()
            except (Held, InDoubt):
                pass
            except (Rewound, *SETBACKS):
                is_unsure, self.rewinds = True, self.rewinds + 1


def answer_truthfully(desk, world):
    with suppress(*SETBACKS):
        for asked in desk.escalations():
            if "done" in asked.choices:
                order = next(it for it in desk.effects() if it.id == asked.effects[0]).arguments
                is_paid = world.settle(order.strip().strip('"'))
                desk.decide(asked.id, "done" if is_paid else "not_done", result=b"paid" * is_paid)
            elif "send" in asked.choices:
                (order,) = re.findall(r"[a-z]+-\d+", asked.findings[0])
                desk.decide(asked.id, "same" if world.settle(order) else "send")


@contextmanager
def paused(server, with_children=True):
    server.signal(signal.SIGSTOP, with_children)
    yield
    server.signal(signal.SIGCONT, with_children)


@contextmanager
def between(begin, end):
    begin()
    yield
    end()


def faults(cluster, host, name):
    """By name: each lasts for a `with`, and may cost that host its lease."""
    peers = [it.address for it in cluster.hosts if it is not host]

    @contextmanager
    def paused_during_a_move():
        mover = threading.Thread(target=host.run, args=["migrate", name])
        mover.start()
        time.sleep(0.3)
        with paused(host.server, False):
            yield
        mover.join()

    return {
        "cut off from the catalog": (lambda: host.cut_off(CATALOG), True),
        "paused daemon": (lambda: paused(host.server, False), True),
        "crashed catalog": (lambda: between(cluster.catalog.kill, cluster.start_catalog), False),
        "paused store": (lambda: paused(cluster.store), False),
        "cut off from all": (lambda: host.cut_off(CATALOG, STORE, CLIENTS, *peers), True),
        "paused catalog": (lambda: paused(cluster.catalog), False),
        "cut off from the store": (lambda: host.cut_off(STORE), False),
        "cut off from its peers": (lambda: host.cut_off(*peers), False),
        "killed daemon": (lambda: between(host.kill, host.start), True),
        "paused during a move": (paused_during_a_move, True),
    }


@pytest.mark.lease(LEASE_S)
def test_no_fault_commits_stale_doubles_an_effect_or_loses_a_remote_checkpoint(cluster, root):
    hosts, world, over = cluster.start_hosts(3), World(), threading.Event()
    address = {"url": cluster.urls(), "token": hosts[0].json("token", "create")["secret"]}
    agents, tally = [], Counter()
    kinds = {"guarded": [], "waiting": ["--wait-for-remote"], "declaring": ["--standby-host", "h1"]}
    for host, (name, options) in zip(hosts, kinds.items(), strict=True):
        network = ["--network", "--allow", WORLD, "--guard", f"http://{WORLD}/"]
        host.json("create", name, "--rootfs", root, *network, *options)
        host.sh(name, "remember")
        host.json("exec", name, "-d", "--", "tick", WORLD, name)
        host.json("turn", name, "--remote")
        agents.append(Agent(Sandbox.open(name, **address), world, name == "declaring"))
    desks = [Sandbox.open(name, **address) for name in kinds]

    def owner(name):
        query = "SELECT hosts.name FROM sandboxes JOIN hosts USING (host) WHERE sandboxes.name ="
        return cluster.sql(f"{query} '{name}'")[0]["name"]

    def await_progress():
        goals = [it.safe_steps + 1 for it in agents]

        def has_got_further():
            for desk, task in zip(desks, working, strict=True):
                assert not task.done(), task.result()
                answer_truthfully(desk, world)
            return all(it.safe_steps >= goal for it, goal in zip(agents, goals, strict=True))

        wait_until(has_got_further)

    with ThreadPoolExecutor() as pool:
        working = [pool.submit(it.work, over) for it in agents]
        try:
            for seed in range(100 if IS_LONG else 4):
                await_progress()
                chance = random.Random(seed)
                name = chance.choice(list(kinds))
                host = cluster.named(owner(name))
                choices = list(faults(cluster, host, name).items())
                kind, (fault, may_lapse) = choices[seed % len(choices)]
                time.sleep(chance.uniform(0, 0.3))
                with fault():
                    if may_lapse and (seed < len(choices) or chance.random() < 0.6):
                        wait_until(lambda name=name, host=host: owner(name) != host.name)
                    time.sleep(chance.uniform(0, 1.5 * LEASE_S))
                tally[kind] += 1
            await_progress()
        finally:
            over.set()
    for task in working:
        task.result()

    for agent, desk in zip(agents, desks, strict=True):
        name = agent.box.name
        wait_until(lambda desk=desk: answer_truthfully(desk, world) or not desk.escalations())
        rows = cluster.sql(JOURNAL.format(name))
        journal = [{**json.loads(row.pop("entry")), **row} for row in rows]
        findings = [
            *checker.stale_commits(journal),
            *checker.lost_checkpoints(journal, agent.acknowledged),
            *checker.doubled_effects(journal, world.charges[name]),
            *checker.unleased_traffic(journal, world.ticks[name]),
        ]
        assert not findings, "\n".join(findings)
        assert hosts[0].json("fsck", name)[0]["damaged"] == 0
        turns = {it["turn"]: it["stored"] for it in hosts[0].json("log", name)}
        assert {turns[it] for it in agent.acknowledged} == {"remote"}
        tally.update(it["kind"] for it in journal if it["kind"] in ("moved", "effect_doubted"))
        tally["lost turns"] += sum(len(it.get("lost", ())) for it in journal)
        tally.update(entries=len(journal), charges=len(world.charges[name]), rewinds=agent.rewinds)
        tally.update(ticks=len(world.ticks[name]), acknowledged=len(agent.acknowledged))
    print(dict(tally))
    assert tally["moved"] >= 2 and tally["ticks"] and tally["charges"]


def test_the_checker_finds_each_kind_of_fault():
    def journal(*entries):
        usual = {"writer": "h1", "epoch": 1, "unix_ms": 5000}
        return [{**usual, "position": at, **it} for at, it in enumerate(entries, 1)]

    ended, remote = ({"kind": kind, "turn": 1} for kind in ["turn_ended", "turn_remote"])
    durable = {"kind": "turn_durable", "turn": 1}
    moved = {"kind": "moved", "writer": "h2", "to": "h2", "head": 1, "lost": []}
    restored = {"kind": "restored", "turn": 0, "epoch": 2}
    began = {"kind": "effect_began", "effect": 1, "intent": {"arguments": "a"}}
    paid = journal(began, {"kind": "effect_ended", "effect": 1, "happened": True})
    sound = journal(ended, durable, remote, moved)
    for findings, count in [
        (checker.stale_commits(sound), 0),
        (checker.stale_commits(journal(ended, moved, durable)), 1),
        (checker.stale_commits(journal(ended, restored, {**durable, "epoch": 2})), 1),
        (checker.lost_checkpoints(sound, {1}), 0),
        (checker.lost_checkpoints(journal(remote, {**moved, "lost": [1]}), set()), 1),
        (checker.lost_checkpoints(journal(remote, restored), {1}), 1),
        (checker.lost_checkpoints(sound, {2}), 1),
        (checker.doubled_effects(paid, ["a"]), 0),
        (checker.doubled_effects(paid, ["a", "a", "b"]), 2),
        (checker.unleased_traffic(sound, [(4, 6, "h1"), (4, 6, "h2")]), 0),
        (checker.unleased_traffic(sound, [(6, 7, "h1"), (3, 4, "h2")]), 2),
    ]:
        assert len(list(findings)) == count
