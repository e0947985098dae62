"""`migrate` and `drain`, and calls that find a sandbox wherever it is."""

import json
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cluster import CATALOG_URL, CLIENTS, WORLD, output, run, wait_until
from world import PAY, World


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        names = " ".join(sorted(it for it in self.headers if "turnpoint" in it.lower()))
        message = {"role": "assistant", "content": f"{self.headers['authorization']}{names}"}
        body = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


@contextmanager
def following(host, name):
    """A command that echoes its input, through that host."""
    command = [*host.command, "exec", name, "--", "cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as cat:

        def echo(word):
            cat.stdin.write(b"%s\n" % word)
            assert cat.stdout.readline() == b"%s\n" % word

        echo(b"first")
        yield echo
    assert cat.returncode == 0


def test_sandboxes_move_with_their_processes_and_calls_follow(cluster, root):
    model = ThreadingHTTPServer((CLIENTS, 80), Model)
    threading.Thread(target=model.serve_forever, daemon=True).start()
    options = ["--proxy", 7878, "--openai-url", f"http://{CLIENTS}/v1", "--offer", f"small={root}"]
    first, second, third = cluster.start_hosts(3, *options)
    first.json("create", "box", "--rootfs", root, "--publish", "8000:8000")
    first.sh("box", "remember; tell saved")
    first.json("turn", "box")
    third.sh("box", "tell unsaved; echo unsaved >/note")

    with following(first, "box") as near, following(third, "box") as far:
        for host in [second, first, second]:
            assert third.json("migrate", "box", "--to", host.name)["host"] == host.name
            near(host.name.encode())
            far(host.name.encode())
    listed = first.listed("box")
    assert (listed["host"], listed["epoch"], listed["head"]) == ("h2", 1, 1)
    tell = [*second.inside, "perl", root / "bin/send", "127.0.0.1", 8000, "outside"]
    assert output(*tell) == "saved unsaved outside\n"
    # Its next turn is compared with a head that was made on another host.
    assert first.json("turn", "box", "--wait")["verdict"] == "full"
    assert [it["path"] for it in first.json("diff", "box", 2)["paths"]] == ["/note"]
    first.json("upload", "box", root / "bin/perl", "/copy")
    wait_until(lambda: not list(first.state_dir.glob("[ib][mln]*/*")))

    # Tokens, quotas, the page and the proxy hold on any host.
    made = first.json("token", "create", "--tenant", "team", "--sandboxes", 1)
    (token := cluster.folder / "token").write_text(made["secret"])

    def call(urls, *words):
        return run(cluster.binary, "--url", urls, "--token-file", token, *words)

    assert not call(f"https://{CLIENTS}:9,{second.url}", "create", "box", "--image", "small").stderr
    assert "quota" in call(third.url, "create", "more", "--image", "small").stderr
    assert "may not" in call(third.url, "migrate", "box").stderr
    assert "No such file" in call(third.url, "exec", "box", "--", "cat", "/note").stderr
    page = f"{third.url}/page/{made['secret']}/api/ListTurns"
    assert len(json.loads(output("curl", "-sSf", page, "-d", '{"sandbox": "box"}'))["turns"]) == 1
    # A caller cannot have its token dropped on the way, and so pass for the operator.
    sly = ["--http1.1", "-H", "Connection: turnpoint-token", "-d", '{"sandbox": "box"}']
    assert len(json.loads(output("curl", "-sSf", page, *sly))["turns"]) == 1
    assert [it["host"] for it in third.json("ls", "--all-tenants")] == ["h2", "h2"]
    second.json("token", "revoke", made["id"])
    wait_until(lambda: "needs a token" in call(third.url, "ls").stderr)
    base = third.json("proxy", "box")["OPENAI_BASE_URL"]
    request = ["-H", "authorization: key", "-d", '{"model": "m", "messages": []}']
    answer = output(*third.inside, "curl", "-sSf", f"{base}/chat/completions", *request)
    assert json.loads(answer)["choices"][0]["message"]["content"] == "key"
    assert third.listed("box")["head"] == 3

    # A host that lacks something which the processes may use is refused.
    def demand(feature):
        path = "'{saved_on,features,0}'"
        change = f"record = jsonb_set(record::jsonb, {path}, '\"{feature}\"')::text"
        update = f"UPDATE parts SET {change} WHERE part LIKE 'image/%'"
        output(cluster.tools / "psql", CATALOG_URL, "-c", update)

    wait_until(lambda: not second.uploads()["backlog"])
    demand("telepathy")
    assert "lacks telepathy" in first.run("migrate", "box", "--to", "h3").stderr
    demand(first.json("hosts")[0]["features"][0])
    first.json("create", "fallen", "--rootfs", root, "--manual-recovery")
    first.json("kill", "fallen")
    assert "restore it first" in first.run("migrate", "fallen").stderr
    first.json("rm", "fallen")
    assert "no host called h9" in first.run("migrate", "box", "--to", "h9").stderr

    with following(first, "box") as echo:
        drained = second.json("drain")
        echo(b"drained")
    assert sorted(it["sandbox"] for it in drained if it["moved_to"]) == ["box", "team/box"]
    assert "drained" in first.run("migrate", "box", "--to", "h2").stderr
    second.destroy()
    assert first.sh("box", "tell; cat /note") == "saved unsaved outside\nunsaved"
    assert {(it["state"], it["epoch"]) for it in first.json("ls", "--all-tenants")} == {
        ("running", 1)
    }

    # A stream that was passed on ends with a status, not a reset, when its far end dies.
    first.json("migrate", "box", "--to", "h3")
    command = [*first.command, "exec", "box", "--", "sh", "-c", "echo up; sleep 9999"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as cut:
        assert cut.stdout.readline() == b"up\n"
        third.kill()
        assert b"h3 does not answer" in cut.stderr.read()


def test_a_move_lets_a_guarded_request_end(cluster, root):
    (first, second), world = cluster.start_hosts(2), World(delay_s=2)
    network = ["--network", "--allow", WORLD, "--guard", f"http://{WORLD}/"]
    first.json("create", "box", "--rootfs", root, *network)
    first.json("turn", "box", "--remote")
    command = [*first.command, "exec", "box", "--", "sh", "-c", PAY, "box-1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as paying:
        wait_until(lambda: world.charges)
        first.json("migrate", "box")
        assert paying.stdout.read().endswith(b"paid")
    assert [(it["state"], it["owed"]) for it in second.json("effects", "box")] == [("done", False)]
