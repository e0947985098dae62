"""A single host's checkpoints go into a file, and its catalog into a fleet's."""

import json
import shutil
import subprocess

from cluster import CATALOG_URL, output, run, wait_until

VIEWS = [["log", "box", "--all"], ["journal", "box"], ["messages", "box"], ["token", "ls"]]


def altered(exported, change):
    """The same file, with a header that `change` has been given."""
    mark, _, frame = exported.partition(b"\n")
    plain = subprocess.check_output(["zstd", "-d"], input=frame)
    end = 4 + int.from_bytes(plain[:4], "little")
    change(header := json.loads(plain[4:end]))
    text = json.dumps(header).encode()
    plain = len(text).to_bytes(4, "little") + text + plain[end:]
    return mark + b"\n" + subprocess.check_output(["zstd"], input=plain)


def test_a_single_host_joins_with_all_that_it_had(cluster, root):
    single, (member,) = cluster.add_host().start("--audit", 0, alone=True), cluster.start_hosts(1)
    assert "needs a fleet" in single.run("migrate", "box").stderr
    refused = single.run("create", "box", "--rootfs", root, "--wait-for-remote")
    assert "needs a remote store" in refused.stderr
    for name in ["box", "clash"]:
        single.json("create", name, "--rootfs", root)
    member.json("create", "clash", "--rootfs", root)
    single.json("token", "create")
    for word in ["one", "two"]:
        single.sh("box", f"remember || true; tell {word}; echo {word} >>/log")
        single.json("turn", "box", "--wait")
    single.json("pin", "box", "--label", "kept")
    single.json("restore", "box", "--to", 1)
    single.json("note", "box", "plan", "naïve ☃")
    before = [single.json(*view) for view in VIEWS]

    def serve(*options):
        return run(*single.inside, *single.command, "serve", *options).stderr

    move = ["move-catalog", "--catalog", CATALOG_URL]
    assert "stop it first" in single.run(*move).stderr
    single.kill()
    assert "move-catalog" in serve(*single.options())
    assert "called clash already" in single.run(*move).stderr
    member.json("rm", "clash")
    assert single.json(*move) == {"sandboxes": 2}
    assert "belongs to a fleet already" in single.run(*move).stderr
    assert "give its `--catalog`" in serve()
    assert "give that as `--store`" in serve("--catalog", CATALOG_URL)
    output(cluster.tools / "psql", CATALOG_URL, "-c", "CREATE DATABASE other")
    assert "another fleet" in serve("--catalog", f"{CATALOG_URL.rpartition('/')[0]}/other")
    assert "hunter2" not in serve("--catalog", "mysql://test:hunter2@localhost")
    assert "another host is called h2" in serve("--host-name=h2", *single.options()[2:])

    with single.cut_off("10.77.0.3"):
        single.start("--audit", 0)
        assert [member.json(*view) for view in VIEWS] == before
    assert member.sh("box", "tell") == "one"
    wait_until(lambda: not single.uploads()["backlog"])
    member.json("migrate", "box")
    member.json("restore", "box", "--to", "kept")
    assert member.sh("box", "tell; cat /log") == "one two\none\ntwo"

    # Two daemons cannot be one host.
    (twin := cluster.add_host()).state_dir.mkdir(0o700)
    for name in ["fleet.json", "turnpoint.lock"]:
        shutil.copy(single.state_dir / name, twin.state_dir)
    twin.start()
    wait_until(lambda: not single.server.is_alive())
    assert "a copy of this state directory" in single.server.log.read_text()
    assert single.server.process.returncode == 2


def test_a_checkpoint_travels_as_one_file(cluster, root):
    source, target = (cluster.add_host().start("--audit", 1, alone=True) for _ in range(2))
    file, state = cluster.folder / "box.turnpoint", cluster.folder / "state"
    (shared := cluster.folder / "shared").mkdir()
    source.json("create", "box", "--rootfs", root, "--network", "--publish", "8000:8000")
    source.sh("box", "remember; tell saved; echo saved >/note")
    state.write_text("the agent's")
    source.json("turn", "box", "--state", state)
    source.sh("box", "tell unsaved")
    source.json("export", "box", file)
    assert file.stat().st_mode & 0o777 == 0o600
    state.unlink()

    imported = target.json("import", "copy", file, "--state-out", state)["sandbox"]
    assert imported["comparison"]["differences"] == [] and state.read_text() == "the agent's"
    assert not imported["network"]["outbound"]
    assert target.sh("copy", "tell; cat /note") == "saved\nsaved"
    network = target.json("import", "connected", file, "--connected")["sandbox"]["network"]
    assert (network["outbound"], network["ports"][0]["host_port"]) == (True, 8000)
    assert target.json("import", "bare", file, "--files-only")["files_only"]
    assert target.sh("bare", "remember; tell; cat /note") == "saved"
    assert "already" in target.run("import", "copy", file).stderr

    source.json("create", "mounted", "--rootfs", root, "--mount", f"{shared}:/shared")
    source.sh("mounted", "remember")
    source.json("turn", "mounted")
    source.json("export", "mounted", other := cluster.folder / "other")
    assert "--connected" in target.run("import", "mounted", other).stderr

    whole, before = file.read_bytes(), sorted(target.state_dir.glob("[ib][mln]*/*"))
    middle, mounted = len(whole) // 2, other.read_bytes()
    for content, cause in [
        (b"", "not one that"),
        (whole.replace(b"checkpoint 1", b"checkpoint 2", 1), "newer Turnpoint"),
        (whole[:40], "damaged"),
        (whole[:middle], "damaged"),
        (whole[:-1], "damaged"),
        (whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], "damaged"),
        (altered(whole, lambda it: it["blobs"].append(5 << 30)), "more than 4 GiB"),
        (altered(whole, lambda it: it["export"]["spec"].update(id_base=0)), "user ids"),
        (
            altered(mounted, lambda it: it["export"]["spec"]["shares"][0].update(path="/../up")),
            "outside its tree",
        ),
    ]:
        other.write_bytes(content)
        assert cause in target.run("import", "bad", other, "--connected").stderr, len(content)
    assert sorted(target.state_dir.glob("[ib][mln]*/*")) == before
    (token := cluster.folder / "token").write_text(target.json("token", "create")["secret"])
    assert "may not call Import" in target.run("--token-file", token, "import", "x", file).stderr
