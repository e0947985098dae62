"""Judges a fleet by one sandbox's journal, and by what its agent and the world saw."""

from collections import Counter
from itertools import pairwise


def stale_commits(journal):
    """Each entry must be its owner's, and each checkpoint of the epoch in which its turn ended."""
    owner, epoch, ended = journal[0]["writer"], 1, {}
    for position, entry in enumerate(journal, 1):
        owner = entry["to"] if entry["kind"] == "moved" else owner
        epoch += entry["kind"] == "restored"
        if entry["kind"] == "turn_ended":
            ended[entry["turn"]] = (owner, epoch)
        # A restore's own lasting entries come just before it.
        is_of_a_restore = entry["kind"] in ("went_past", "effects_forgotten")
        if (
            (entry["position"], entry["writer"]) != (position, owner)
            or (entry["epoch"] != epoch and not (is_of_a_restore and entry["epoch"] == epoch + 1))
            or (entry["kind"] == "turn_durable" and ended[entry["turn"]][1] != epoch)
        ):
            yield f"{entry} was committed while {owner} had epoch {epoch}"


def lost_checkpoints(journal, acknowledged):
    """For a run that never chooses to go back."""
    remote = set()
    for entry in journal:
        if entry["kind"] == "turn_remote":
            remote.add(entry["turn"])
        elif entry["kind"] == "moved" and (
            remote & set(entry["lost"]) or entry["head"] not in remote
        ):
            yield f"{entry} does not agree with the remote turns"
        elif entry["kind"] == "restored" and entry["turn"] < max(acknowledged & remote, default=0):
            yield f"{entry} went back past turn {max(acknowledged & remote)}"
    if acknowledged - remote:
        yield f"turns {acknowledged - remote} were acknowledged, and are not on record"


def doubled_effects(journal, charges):
    """Each order that the world saw is on record as done, and each only once."""
    orders = {it["effect"]: it["intent"]["arguments"] for it in journal if "intent" in it}
    done = Counter(orders[it["effect"]].strip('"\r\n') for it in journal if it.get("happened"))
    for order in done.keys() | set(charges):
        if (done[order], charges.count(order)) != (1, 1):
            began = [it["position"] for it in journal if order in str(it.get("intent"))] or [1]
            story = journal[began[0] - 1 : began[-1] + 5]
            yield f"{order} has {done[order]} records and {charges.count(order)} charges: {story}"


def unleased_traffic(journal, ticks):
    """A tick is when it was sent, when it came, and from which host."""
    changes = [(0, journal[0]["writer"])]
    changes += [(it["unix_ms"] / 1000, it["to"]) for it in journal if it["kind"] == "moved"]
    stays = list(pairwise([*changes, (float("inf"), None)]))
    for sent, came, host in ticks:
        if not any(host == it and start <= came and sent <= end for (start, it), (end, _) in stays):
            yield f"{host} sent something at {sent}, when it was not the owner"
