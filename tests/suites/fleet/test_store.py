"""Uploads: an outage, the gate, keys, and collection."""

import secrets
import subprocess

from cluster import output, wait_until


def metric(host, name):
    token = host.json("token", "create", "--metrics")["secret"]
    address = [f"{host.url}/metrics", "-H", f"authorization: Bearer {token}"]
    lines = output("curl", "-sSf", *address).splitlines()
    return next(float(it.split()[1]) for it in lines if it.startswith(f"turnpoint_{name} "))


def stored(host, name):
    return [it["stored"] for it in host.json("log", name)]


def test_work_goes_on_while_the_store_is_down_and_the_backlog_drains(cluster, root):
    (host,), (strict,) = cluster.start_hosts(1), cluster.start_hosts(1, "--max-lag", "1ms")
    brief = ["--gate-deadline", "200ms"]
    sandboxes = [
        (host, "box", ["--max-checkpoints", 2]),
        (host, "waiter", ["--wait-for-remote"]),
        (host, "hasty", ["--wait-for-remote", *brief]),
        (host, "open", ["--wait-for-remote", "--fail-open", *brief]),
        (strict, "late", brief),
    ]
    for owner, name, options in sandboxes:
        owner.json("create", name, "--rootfs", root, *options)
        assert owner.json("turn", name, "--remote")["stored"] == "remote"
        owner.sh(name, "remember")

    cluster.store.kill()
    for word in "abcde":
        host.sh("box", f"tell {word}; echo {word} >>/log")
        assert host.json("turn", "box", "--wait")["stored"] == "local"
    host.json("gc", "box")
    # The last remote one stays, though it is past the limit.
    assert stored(host, "box") == [None, "remote"] + ["local"] * 5
    for owner, name, _ in sandboxes[1:]:
        owner.json("turn", name, "--wait")
    waiting = subprocess.Popen([*host.command, "exec", "waiter", "--", "true"])
    for owner, name in [(host, "hasty"), (strict, "late")]:
        assert "not in the remote store" in owner.run("exec", name, "--", "true").stderr
        owner.json("gate", name, "--waive")
        owner.sh(name, "true")
    host.sh("open", "true")
    assert "not all in the remote store" in host.run("migrate", "box").stderr
    host.kill()
    waiting.wait()
    host.start()
    waiting = subprocess.Popen([*host.command, "exec", "waiter", "--", "true"])
    wait_until(lambda: "cannot use the remote store" in host.uploads()["failure"])
    assert metric(host, "upload_backlog") == 8 and metric(host, "upload_lag_seconds") > 0
    assert waiting.poll() is None

    cluster.store.start()
    assert waiting.wait() == 0
    wait_until(lambda: not host.uploads()["backlog"] and not strict.uploads()["backlog"])
    assert metric(host, "upload_lag_seconds") == 0
    wait_until(lambda: stored(host, "box") == [None] * 5 + ["remote"] * 2)
    host.json("migrate", "box")
    assert host.sh("box", "tell; cat /log").split() == [*"abcde"] * 2


def test_objects_are_encrypted_checked_shared_and_collected(cluster, root):
    key = secrets.token_hex(32)
    (keys := cluster.folder / "keys").write_text(f"\ufeff{key}\r\n")
    options = ["--store-key-file", keys, "--upload-bandwidth", "100M"]
    first, second = cluster.start_hosts(2, *options)
    first.json("create", "box", "--rootfs", root)
    first.sh("box", "remember; head -c 300000 /dev/urandom >/noise")
    first.json("turn", "box", "--remote")
    before = set(cluster.objects())
    assert {cluster.s3(f"checkpoints/{it}", "-r0-0").stdout for it in before} == {"\x01"}

    # A host that has the same tree, and a fork, add next to nothing.
    second.json("create", "twin", "--rootfs", root)
    second.json("turn", "twin", "--remote")
    assert second.uploads()["uploaded_bytes"] < 20_000 < first.uploads()["uploaded_bytes"] / 50
    before = set(cluster.objects())
    first.json("fork", "box", "copy")
    first.json("turn", "copy", "--remote")
    first.json("rm", "box")

    # One without the key is told so, and puts nothing where the others would rely on it.
    (keyless,) = cluster.start_hosts(1)
    keyless.json("create", "plain", "--rootfs", root)
    wait_until(lambda: "a key that this host lacks" in keyless.uploads()["failure"])
    assert "a key that this host lacks" in first.run("migrate", "copy", "--to", "h3").stderr
    # Nor does a new key encrypt before every host has it.
    (rotated := cluster.folder / "rotated").write_text(f"{secrets.token_hex(32)}\n{key}")
    keyless.kill()
    keyless.start("--store-key-file", rotated)
    wait_until(lambda: "is missing on h1, h2;" in keyless.uploads()["failure"])
    assert set(cluster.objects()) >= before

    first.sh("copy", "echo late >/late")
    before = set(cluster.objects())
    first.json("turn", "copy", "--remote")
    (stream,) = set(cluster.objects()) - before
    cluster.s3(f"checkpoints/{stream}", "-o", f"{cluster.folder}/piece").check_returncode()
    cluster.s3(f"checkpoints/{stream}", "-XPUT", "-d", "\x01 not as it was").check_returncode()
    assert "is damaged" in first.run("migrate", "copy", "--to", "h2").stderr
    assert first.listed("copy")["host"] == "h1"
    cluster.s3(f"checkpoints/{stream}", "-T", f"{cluster.folder}/piece").check_returncode()
    first.json("migrate", "copy", "--to", "h2")
    assert first.sh("copy", "tell alive; cat /late") == "alive\nlate"

    for name in ["copy", "twin", "plain"]:
        first.json("rm", name)
    (base,) = cluster.sql("SELECT path FROM parts WHERE part LIKE 'base/%'")
    kept = ("fleet/marks/", f"fleet/{base['path']}/")
    wait_until(lambda: all(it.startswith(kept) for it in cluster.objects()))
    for host in cluster.hosts:
        wait_until(lambda host=host: not list(host.state_dir.glob("[ib][mln]*/*")))
        assert len(list(host.state_dir.glob("pool/snapshots/*"))) <= 1


def test_reflinks_cannot_fill_the_store_and_a_later_turn_is_uploaded(cluster, root):
    (host,) = cluster.start_hosts(1)
    host.json("create", "box", "--rootfs", root, "--disk", "16M")
    host.sh("box", "perl -e 'print 1 x 8e6' >/one; mkdir /copies")
    host.sh("box", "".join(f"cp --reflink=always /one /copies/{it};" for it in range(40)))
    host.json("turn", "box", "--wait")
    wait_until(lambda: (it := host.uploads())["failure"] or not it["backlog"])
    assert "16 times its disk's limit" in host.uploads()["failure"]
    host.sh("box", "rm -r /copies")
    host.json("turn", "box", "--remote")
    assert stored(host, "box") == ["remote", "local", "remote"]
