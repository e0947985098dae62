"""One payment, with the sandbox or the daemon killed at each of its steps."""

import itertools
import json
import random
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest
from rig import IS_LONG, wait_until
from turnpoint import Held, InDoubt, NotDurable, NotFound, NotRunning, Refused, Rewound

# `racing` is a random moment, which finds the steps inside the gateway and the daemon.
STEPS = ["before", "racing", "declared", "received", "charged", "answered", "recorded", "ending"]
RUNS_A_SANDBOX = 16


class Died(BaseException):
    """The runtime's process is gone."""


class Run:
    def __init__(self, daemon, bank, name, seed, plan):
        self.daemon, self.bank, self.box = daemon, bank, daemon.open(name)
        self.order, self.random = seed, random.Random(seed)
        self.mode, self.step, self.victims, self.retry = plan
        self.tries, self.struck, self.over = 0, threading.Event(), threading.Event()
        self.runtime_dies = self.mode == "declared" and self.random.random() < 0.5
        self.is_dropped, self.delay = self.random.random() < 0.5, self.random.uniform(0, 0.03)
        self.answers = Counter()

    def at(self, step):
        if step != self.step or self.struck.is_set():
            return None
        if "sandbox" in self.victims:
            self.daemon.run("kill", self.box.name)
        if "daemon" in self.victims:
            self.daemon.restart()
        self.struck.set()
        return 0 if step == "received" and self.is_dropped else None

    def answer_truthfully(self):
        """As a person would, by looking at the bank."""
        with self.daemon.open(self.box.name) as desk:
            while not self.over.wait(0.02):
                for asked in desk.escalations():
                    with self.bank.busy, suppress(NotFound, Refused):
                        paid = [it for it in self.bank.charges if it["order"] == self.order]
                        choice = (
                            "same" if "same" in asked.choices else "done" if paid else "not_done"
                        )
                        receipt = json.dumps({"charge": paid[0]["charge"]}) if paid else ""
                        desk.decide(asked.id, choice, result=receipt.encode() * (choice == "done"))
                        self.answers[choice] += 1

    def pay(self):
        self.tries += 1
        order = {"order": self.order, "id": f"{self.order}-{self.tries * (self.retry == 'fresh')}"}
        if self.mode != "declared":
            ran = self.box.exec(["curl", "-sf", "pay.test/charges", "-d", json.dumps(order)])
            self.at("answered")
            return json.loads(ran.stdout) if ran.code == 0 else None
        if self.runtime_dies and self.tries == 1:
            declared = self.box.declare(order["id"], order)
            receipt = self.act(order)
            self.box.finish(declared, json.dumps(receipt).encode())
            return receipt
        while True:
            with suppress(Held, InDoubt):
                return self.box.effect(order["id"], order, lambda: self.act(order))
            time.sleep(0.02)

    def act(self, order):
        self.mortal("declared")
        receipt = self.bank.charge(order)
        self.mortal("answered")
        return receipt

    def mortal(self, step):
        self.at(step)
        if self.runtime_dies and self.tries == 1 and self.struck.is_set():
            raise Died

    def attempt(self):
        """Returns whether the receipt is in a checkpoint."""
        self.at("before")
        if self.box.exec(f"test -s /{self.order}").code and (receipt := self.pay()):
            self.box.write(f"/{self.order}", json.dumps(receipt))
            self.mortal("recorded")
            self.box.end_turn()
            self.mortal("ending")
        assert self.struck.wait(280)
        self.box.end_turn(wait=True)
        return self.box.exec(f"test -s /{self.order}").code == 0

    def play(self):
        self.bank.at, person = self.at, threading.Thread(target=self.answer_truthfully)
        person.start()
        threading.Timer(self.delay, self.at, ["racing"]).start()
        try:
            while True:
                try:
                    if self.attempt():
                        return json.loads(self.box.read(f"/{self.order}"))
                # NotFound is a command that the daemon died before it could start.
                except (Died, NotFound, NotRunning, Rewound, NotDurable, OSError):
                    assert self.struck.wait(280)
                    if self.runtime_dies:
                        self.box.close()
                        self.box = self.daemon.open(self.box.name)
                    self.box.restore(effects="replay")
                assert self.tries < 5
        finally:
            self.over.set()
            person.join()
            self.box.close()


@pytest.mark.parametrize("retry", ["same", "fresh"] if IS_LONG else ["fresh"])
@pytest.mark.parametrize("mode", ["declared", "guarded"])
def test_no_charge_is_doubled_or_unrecorded(daemon, bank, make, mode, retry):
    steps = [it for it in STEPS if mode == "declared" or it != "declared"]
    faults = list(itertools.product(steps, ["sandbox", "daemon", "sandbox and daemon"]))
    runs, answers = 250 if IS_LONG else len(faults), Counter()
    first = 1000 * (mode == "guarded") + 500 * (retry == "fresh")
    for start in range(0, runs, RUNS_A_SANDBOX):
        bank.charges.clear()
        with make(guard="http://pay.test/charges", manual_recovery=True) as box:
            for index in range(start, min(start + RUNS_A_SANDBOX, runs)):
                plan = (mode, *faults[index % len(faults)], retry)
                run = Run(daemon, bank, box.name, first + index, plan)
                receipt = run.play()
                paid = [it["charge"] for it in bank.charges if it["order"] == run.order]
                assert paid == [receipt["charge"]], (run.order, plan)
                answers += run.answers
            began = {it["effect"]: it["intent"] for it in daemon.journal(box, "effect_began")}
            ended = [it["effect"] for it in daemon.journal(box, "effect_ended") if it["happened"]]
            on_record = [json.loads(began[it]["arguments"])["id"] for it in ended]
            assert on_record == [it["id"] for it in bank.charges]
            wait_until(lambda: not box.escalations())
    print(mode, retry, runs, "runs; answers:", dict(answers))
    assert answers["done"] and bool(answers["same"]) == (retry == "fresh")


def test_with_no_guard_the_same_crash_does_charge_twice(daemon, bank, make):
    box = make(manual_recovery=True)
    Run(daemon, bank, box.name, 1, ("unguarded", "recorded", "sandbox", "same")).play()
    assert len(bank.charges) == 2
