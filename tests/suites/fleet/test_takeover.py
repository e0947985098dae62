"""A host is killed, and its disk deleted."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cluster import CATALOG_URL, STORE, output, wait_until
from rig import setting
from turnpoint import Rewound, Sandbox
from turnpoint._transport import Blocking, finish
from turnpoint.v1 import turnpoint_pb2 as pb

PROBE = (Path(__file__).parents[1] / "recordings/probe.py").read_text()
# Each with the programs that it leaves listening, and its host.
RECORDINGS = [
    ("configure-git-webserver.coder", {"nginx", "sshd"}, 0),
    ("fibonacci-server.gpt5", {"node"}, 0),
    ("git-multibranch.c4", {"nginx", "sshd"}, 0),
    ("nginx-request-logging.c4", {"nginx"}, 0),
    ("openssl-selfsigned-cert.coder", set(), 0),
    ("polyglot-rust-c.c4", set(), 0),
    ("fibonacci-server.c4", {"node"}, 1),
    ("polyglot-c-py.coder", set(), 1),
    ("nginx-request-logging.gpt5", {"nginx"}, 2),
    ("grid-pattern-transform.coder", set(), 2),
]


def fingerprinted_turn(host, name):
    """Its restores are compared with its cut. It is remote on return."""
    transport = Blocking({"state_dir": host.state_dir})
    ended = pb.EndTurnRequest(sandbox=name, fingerprint=True)
    turn = finish(transport.call("EndTurn", ended, pb.Turn)).turn
    asked = pb.GetTurnRequest(sandbox=name, turn=turn, wait=True, remote=True)
    assert finish(transport.call("GetTurn", asked, pb.Turn)).remote
    return turn


def assert_exact(host, name, turn):
    restored = host.json("restore", name)
    assert restored["already_restored"] and restored["turn"]["turn"] == turn
    comparison = restored["sandbox"]["comparison"]
    assert comparison["facts"] > 20 and comparison["differences"] == []


def test_sandboxes_go_on_elsewhere_from_their_last_remote_checkpoints(cluster, root):
    doomed, standby, other = cluster.start_hosts(3, "--max-lag", "1h")
    token = other.json("token", "create")["secret"]
    (cluster.folder / "shared").mkdir()
    kinds = {
        "box": [],
        "warded": ["--standby-host", standby.name],
        "sleeper": [],
        "behind": [],
        "mounted": ["--mount", f"{cluster.folder}/shared:/shared"],
    }
    turns = {}
    for name, options in kinds.items():
        doomed.json("create", name, "--rootfs", root, *options)
        doomed.sh(name, "remember; tell old; echo old >/note; mkdir /folder")
        doomed.json("turn", name)
        doomed.sh(name, "tell new; mv /note /folder; echo new >>/folder/note")
        turns[name] = fingerprinted_turn(doomed, name)
    doomed.sh("sleeper", "tell unsaved")
    doomed.json("sleep", "sleeper")
    wait_until(lambda: cluster.sql("SELECT 1 FROM sleeps WHERE remote"))
    wait_until(lambda: list(standby.state_dir.glob("images/*/*")))
    client = Sandbox.open("box", url=cluster.urls(), token=token)

    with doomed.cut_off(STORE):
        doomed.json("create", "unsent", "--rootfs", root)
        client.exec("tell lost; rm /folder/note")
        lost = client.end_turn(wait=True)
        assert not lost.remote
        for _ in range(3):
            doomed.sh("behind", "echo lost >>/note")
            doomed.json("turn", "behind", "--wait")
        first = turns["behind"] + 1
        behind = "sandbox = (SELECT sandbox FROM sandboxes WHERE name = 'behind')"
        long_ago = f"UPDATE turns SET ended_unix_ms = 0 WHERE {behind} AND turn = {first}"
        output(cluster.tools / "psql", CATALOG_URL, "-c", long_ago)
        doomed.destroy()

    with pytest.raises(Rewound) as rewound:
        client.exec("true")
    assert (rewound.value.turn, len(rewound.value.lost)) == (turns["box"], 1)
    for name in ["box", "warded"]:
        wait_until(lambda name=name: other.listed(name)["epoch"] == 2)
        assert_exact(other, name, turns[name])
        assert other.sh(name, "tell more; cat /folder/note") == "old new more\nold\nnew"
    assert other.listed("warded")["host"] == standby.name
    assert [it["stored"] for it in other.json("log", "box")] == ["remote"] * 3 + ["lost"]
    assert "had not been uploaded" in other.run("restore", "box", "--to", lost.number).stderr
    # A sleep that was uploaded loses nothing, and older turns come when they are wanted.
    assert other.sh("sleeper", "tell") == "old new unsaved"
    assert other.json("fsck", "sleeper")[0]["damaged"] == 0
    other.json("restore", "sleeper", "--to", 1)
    assert other.sh("sleeper", "tell; cat /note") == "old\nold"

    # These wait for a person.
    wait_until(lambda: any("lose 3 turns" in it.server.log.read_text() for it in [standby, other]))
    assert {other.listed(it)["state"] for it in ["behind", "mounted", "unsent"]} == {"stranded"}
    assert other.json("migrate", "behind")["head"] == turns["behind"]
    assert "no remote checkpoint" in other.run("migrate", "unsent").stderr
    assert "unless it is named" in other.run("migrate", "mounted").stderr
    other.json("rm", "unsent")
    other.json("migrate", "mounted", "--to", standby.name)
    assert_exact(other, "mounted", turns["mounted"])
    assert [it["name"] for it in other.json("hosts")] == [standby.name, other.name]


@pytest.mark.lease(10)
def test_the_recorded_runs_outlive_their_host(cluster):
    doomed, *others = hosts = cluster.start_hosts(3)
    folder = Path(setting("SHARED")) / "traces/terminal-bench"

    def probe(host, name):
        return output(*host.command, "exec", name, "--", "python3", "-c", PROBE)

    def play(recording):
        name, servers, host = recording[0], recording[1], hosts[recording[2]]
        options = ["--keep", "--speed", 100, "--name", name, "--rootfs", setting("LARGE_ROOTFS")]
        host.json("replay", folder / f"{name}.json", *options)
        answers = probe(host, name)
        assert {line.split()[1] for line in answers.splitlines()} == servers
        return name, answers, fingerprinted_turn(host, name) if host is doomed else None

    with ThreadPoolExecutor(3) as pool:
        played = list(pool.map(play, sorted(RECORDINGS, key=lambda it: it[0][::-1])))
    with doomed.cut_off(STORE):
        for name, _, turn in played:
            if turn:
                doomed.sh(name, "rm -rf /app /etc/nginx; kill -9 -1 || true")
                assert doomed.json("turn", name, "--wait")["stored"] == "local"
        doomed.destroy()

    for name, answers, turn in played:
        if turn:
            wait_until(lambda name=name: others[0].listed(name)["epoch"] == 2)
            assert_exact(others[0], name, turn)
        assert probe(others[1], name) == answers
        assert others[1].json("turn", name, "--remote")["stored"] == "remote"
        print(name, "is on", others[0].listed(name)["host"], answers.split())
