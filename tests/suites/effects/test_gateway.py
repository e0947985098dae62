"""Traffic that nobody declared: recorded, intercepted or guarded."""

import json
import subprocess

import pytest
from bank import ADDRESS
from rig import wait_until

GUARDS = ["http://pay.test/charges", "https://pay.test/charges"]


def pay(id, url="http://pay.test/charges"):
    return f"curl -sS -w ' %{{http_code}}' {url} -H 'Idempotency-Key: {id}' -d '{{}}'"


def test_a_restore_reports_the_traffic_that_it_went_back_past(daemon, bank, make):
    box = make(intercept="other.test", copy={bank.authority: "/ca.pem"})
    box.exec("curl -sf pay.test/kept -d x", check=True)
    talker = f"""exec 3<>/dev/tcp/{ADDRESS}/7
        while :; do printf A >&3; read -N1 <&3; echo >/echoed; read </go; done"""
    box.exec("mkfifo /go")
    box.start(["bash", "-c", talker])
    box.exec("until test -e /echoed; do sleep 0.01; done; rm /echoed")
    box.end_turn(wait=True)
    script = """
        curl -sf pay.test/read pay.test/a?key=secret \\
            --next -X PUT -T /bin/bash -H Transfer-Encoding:chunked pay.test/b \\
            --next -X DELETE pay.test/c?key=secret
        curl -sf https://other.test/d -d x; curl -sf https://other.test/read
        curl -sf --cacert /ca.pem https://pay.test/e -d x
        echo >/go; until test -e /echoed; do sleep 0.01; done"""
    box.exec(["sh", "-ec", script], check=True)
    assert bank.bodies("/b") == [box.read("/bin/bash")]
    # It needs no daemon.
    bank.at = lambda path: daemon.kill() if path == "/f" else None
    job = box.start("sleep 0.2; curl -sf pay.test/f -d x; curl -sf pay.test/g -d x")
    wait_until(lambda: bank.bodies("/g"))
    daemon.restart()
    box.wait(job)
    box.kill()
    assert box.restore().sent == [
        "PUT http://pay.test/b",
        "DELETE http://pay.test/c",
        "POST https://other.test/d",
        f"opaque traffic to {ADDRESS}:443",
        f"opaque traffic to {ADDRESS}:7",
        "POST http://pay.test/f",
        "POST http://pay.test/g",
    ]


@pytest.mark.parametrize("url", GUARDS)
def test_a_repeat_gets_its_response_once_and_in_order(daemon, bank, make, url):
    box = make(guard=GUARDS)
    receipts = [f'{{"charge": {number}}} 200' for number in (1, 2, 3)]
    secrets = " -H Authorization:secret-$$ -H X-Api-Key:secret-$$ -b secret=$$"
    assert [box.exec(pay("a", url) + secrets).stdout for _ in range(2)] == receipts[:2]
    assert all(bank.heard[0][2][name] for name in ["Authorization", "X-Api-Key", "Cookie"])
    box.kill()
    assert [it.key for it in box.restore().effects] == [f"POST {url} [a]"] * 2
    assert [box.exec(pay("a", url) + secrets).stdout for _ in range(3)] == receipts
    assert len(bank.charges) == 3

    # A checkpoint that has the response needs no route, and holds nothing.
    box.end_turn()
    assert box.restore().effects == []
    assert box.exec(pay("b", url)).stdout == '{"charge": 4} 200'
    sought = ["grep", "-rlaE", "secret[-=][0-9]|secret-of-the-bank", "--exclude=pool*"]
    found = subprocess.run([*sought, "--exclude-dir=pool", daemon.state_dir], capture_output=True)
    assert found.stdout == b""


@pytest.mark.parametrize(
    ("choice", "said", "charges"),
    [("same", '{"charge": 1} 200', 1), ("send", '{"charge": 2} 200', 2), ("refuse", " 403", 1)],
)
def test_a_different_request_is_held_for_a_decision(daemon, bank, make, choice, said, charges):
    box = make(guard=GUARDS)
    box.exec(pay("a"))
    box.restore(1, effects="replay")
    job = box.start(pay("b"))
    (asked,) = wait_until(box.escalations)
    assert asked.findings == [
        "held: POST http://pay.test/charges [b] {}",
        "effect 1 (done): POST http://pay.test/charges [a] {}",
    ]
    daemon.restart()
    box.exec("curl -sf pay.test/charges/1 && curl -sf pay.test/search -d x", check=True)
    assert len(bank.charges) == 1
    daemon.json("escalations", "resolve", f"{box.name}/{asked.id}", choice)
    assert box.wait(job).stdout.endswith(said) and len(bank.charges) == charges


def test_only_what_may_have_happened_stops_a_retry(bank, make):
    box = make(guard=GUARDS)
    for status in (402, 500):
        bank.at = lambda _, status=status: status
        assert box.exec(pay("a")).stdout.endswith(f" {status}")
    assert [it.state for it in box.effects()] == ["not_done", "in_doubt"]
    bank.at = lambda _: None
    assert box.exec(pay("a") + " -m 0.3").code == 28
    box.decide(box.escalations()[0].id, "not_done")
    assert box.exec(pay("a")).stdout == '{"charge": 1} 200'


def test_a_response_that_was_not_read_by_the_cut_is_given_again(bank, make):
    box = make(guard=GUARDS)
    client = """
import http.client, os, time
while True:
    connection = http.client.HTTPConnection("pay.test")
    connection.request("POST", "/charges", "{}")
    while not os.path.exists("/go"):
        time.sleep(0.01)
    try:
        exit(print(connection.getresponse().read().decode()))
    except OSError:
        pass
"""
    job = box.start(["python3", "-c", client])
    wait_until(lambda: [it for it in box.effects() if it.state == "done"])
    box.end_turn(wait=True)
    box.kill()
    box.restore()
    box.write("/go", "")
    assert json.loads(box.wait(job).stdout) == {"charge": 1} and len(bank.charges) == 1


def test_a_client_that_gave_up_gets_the_first_response(bank, make):
    box = make(guard=GUARDS)
    job = box.start(f"{pay('a')} -m 0.2 >/dev/null; touch /gave-up; {pay('a')}")
    bank.at = lambda _: box.exec("until test -e /gave-up; do sleep 0.01; done") and None
    assert box.wait(job).stdout == '{"charge": 1} 200' and len(bank.charges) == 1


def test_parallel_and_kept_alive_clients_are_not_taken_for_retries(bank, make):
    box = make(guard=GUARDS)
    client = """
import http.client, json, threading
def pay(number):
    connection = http.client.HTTPSConnection("pay.test")
    for method in ["GET", "POST", "GET", "POST"]:
        connection.request(method, "/charges", iter([b"{", b'"n": %d}' % number]))
        assert connection.getresponse().read()
for number in range(8):
    threading.Thread(target=pay, args=[number]).start()
"""
    assert box.exec(["python3", "-c", client]).stderr == ""
    assert sorted(it["n"] for it in bank.charges) == sorted([*range(8)] * 2)


@pytest.mark.parametrize("site", ["http://pay.test", "https://pay.test"])
def test_clones_and_graphql_reads_go_through_after_a_restore(bank, make, site):
    box = make(guard=site)

    def graphql(query):
        body = json.dumps({"query": query})
        return ["curl", "-sf", f"{site}/graphql", "--json", body]

    def read():
        cloned = box.exec(f"git clone -q {site}/repo /repo && cat /repo/file", check=True)
        return cloned.stdout, box.exec(graphql("query { balance }"), check=True).stdout

    first, paid = read(), box.exec(graphql("mutation { pay }"), check=True).stdout
    box.exec("git -C /repo push -q origin HEAD:other", check=True)
    commit = "echo second >file && git -c user.name=test -c user.email=t@test commit -qam second"
    subprocess.run(commit, shell=True, check=True, cwd=bank.folder / "repo")
    back = box.restore(1, effects="replay")
    assert [it.key.rsplit("/")[-1] for it in back.effects] == ["graphql", "git-receive-pack"]
    second = read()
    assert (first[0], second[0]) == ("first\n", "second\n") and int(second[1]) > int(paid)
    assert box.exec(graphql("mutation { pay }")).stdout == paid and box.escalations() == []


def test_a_fork_may_be_denied_guarded_effects(daemon, bank, make):
    box = make(guard=GUARDS)
    box.exec(pay("a"))
    daemon.json("fork", box.name, "denied", "--deny-effects")
    fork = daemon.open("denied")
    assert fork.exec(pay("a")).stdout == '{"charge": 1} 200'
    for denied in [fork, fork.fork(), make(guard=GUARDS, deny_fork_effects=True).fork()]:
        assert denied.exec(pay("b", GUARDS[1])).stdout.endswith("denied effects\n 403")
        denied.exec("curl -sf pay.test/charges", check=True)
    assert box.fork(effects="accept").exec(pay("b")).stdout == '{"charge": 2} 200'


def test_what_cannot_be_guarded_is_not_sent(daemon, bank, make):
    box = make(guard=[f"http://{ADDRESS}", "https://wrong.test"])
    large = "head -c 40M /dev/zero | curl -s -w %{http_code} -X POST pay.test/charges"
    for how in ["-T -", "--data-binary @-"]:
        assert box.exec(f"{large} {how}").stdout.endswith("413")
    assert box.exec(pay("a") + " --http2-prior-knowledge").code
    assert box.exec(pay("a", "https://wrong.test/charges")).code
    failures = [it["why"] for it in daemon.json("network", box.name)["failures"]]
    assert "only HTTP/1" in failures[0] and "certificate" in failures[1]
    assert bank.heard == [] and box.effects() == []


def test_only_a_client_that_could_read_its_response_counts_as_having_it(bank, make):
    box = make(guard=GUARDS)
    client = """
import select, socket
for how in ["resets", "half-closes", "half-closes"]:
    with socket.create_connection(("pay.test", 80)) as out:
        out.sendall(b"POST /charges HTTP/1.1\\r\\nHost: pay.test\\r\\n")
        out.sendall(b"Content-Length: 2\\r\\n\\r\\n{}")
        if how == "resets":
            select.select([out], [], [])
        else:
            out.shutdown(socket.SHUT_WR)
            print(out.makefile().read().split()[-1])
"""
    assert box.exec(["python3", "-c", client]).stdout == "1}\n2}\n"
    box.end_turn(wait=True)
    box.start("sleep infinity")
    box.end_turn(wait=True)
    assert box.restore().effects == []
    assert len(box.restore(files_only=True, effects="replay").effects) == 2
