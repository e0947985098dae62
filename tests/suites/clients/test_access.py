"""Tokens, tenants, quotas, the socket's group and TLS."""

import ctypes
import json
import os
import re
import shutil
import ssl
import subprocess

import grpc
import pytest
from counting import REPOSITORY, fetch, run
from rig import running_daemon, setting
from turnpoint import Denied, Invalid, Mount, NotFound, Sandbox, Unauthenticated
from turnpoint.v1 import turnpoint_pb2 as pb

METHODS = [it for service in pb.DESCRIPTOR.services_by_name.values() for it in service.methods]
OPERATORS = {"Drain", "Observe", "CreateToken", "ListTokens", "RevokeToken"}
OPERATORS |= {"ListHosts", "Migrate", "Receive", "Import"}
# These name no sandbox, and answer for the caller's own tenant.
OWN = {"Status", "ListSandboxes", "Create"}
PAGES = re.findall(r'"(\w+)" => ask!', (REPOSITORY / "coordinator/src/api/page.rs").read_text())
FILES = ["", *(it.name for it in (REPOSITORY / "web").iterdir() if it.suffix in (".js", ".css"))]


def call(daemon, path, request, token, headers=()):
    """The reason that it is refused for, or its answer."""
    headers = [*headers, *[("authorization", f"Bearer {token}")] * bool(token)]
    with grpc.insecure_channel(
        daemon.url.removeprefix("http://"), [("grpc.enable_http_proxy", 0)]
    ) as channel:
        try:
            return b"".join(channel.stream_stream(path)(iter([request]), 60, headers))
        except grpc.RpcError as error:
            return dict(error.trailing_metadata()).get("turnpoint-reason", error.code().name)


def ask(daemon, method, sandbox, token, headers=()):
    plausible = {
        "sandbox": sandbox,
        "name": "made",
        "argv": ["true"],
        "path": "/f",
        "kind": "k",
        "key": "k",
        "signal": 9,
        "size": {},
    }
    fields = method.input_type.fields_by_name
    given = {k: v for k, v in plausible.items() if k in fields and not fields[k].enum_type}
    request = getattr(pb, method.input_type.name)(**given).SerializeToString()
    return call(
        daemon, f"/{method.containing_service.full_name}/{method.name}", request, token, headers
    )


def test_every_call_refuses_no_token_and_another_tenants(daemon):
    victim = Sandbox.create(
        "victim", url=daemon.url, token=daemon.token("--tenant", "a"), image="demo"
    )
    neighbour = Sandbox.create("neighbour", tenant="a", image="demo")
    before = daemon.json("journal", "victim", "--tenant", "a")
    other, brief = daemon.token("--tenant", "b"), daemon.token("--tenant", "a", "--expire", "1ms")
    revoked = daemon.json("token", "create", "--tenant", "a")
    daemon.json("token", "revoke", revoked["id"])
    narrow, metrics = (
        daemon.token("--tenant", "a", "--sandbox", neighbour.name),
        daemon.token("--metrics"),
    )
    daemon.restart()
    assert len(METHODS) >= 54
    for method in METHODS:
        for token in [None, "tp_guess", brief, revoked["secret"]]:
            assert ask(daemon, method, "victim", token) == "UNAUTHENTICATED", method.name
        assert ask(daemon, method, "victim", metrics) == "DENIED", method.name
        assert ask(daemon, method, "victim", other, [("turnpoint-tenant", "a")]) == "DENIED"
        theirs, narrows = (ask(daemon, method, "victim", token) for token in (other, narrow))
        if method.name in OWN:
            assert not any(isinstance(it, bytes) and b"victim" in it for it in (theirs, narrows))
        else:
            assert theirs == ("DENIED" if method.name in OPERATORS else "NOT_FOUND"), method.name
            assert narrows in ("DENIED", "NOT_FOUND"), method.name
    for path in ["health.v1.Health/Check", "reflection.v1.ServerReflection/ServerReflectionInfo"]:
        assert call(daemon, f"/grpc.{path}", b"", None) == "UNAUTHENTICATED"
    everyone = pb.ListSandboxesRequest(all_tenants=True).SerializeToString()
    assert call(daemon, "/turnpoint.v1.Turnpoint/ListSandboxes", everyone, other) == "DENIED"
    assert daemon.json("journal", "victim", "--tenant", "a") == before
    assert victim.exec("echo still").stdout == "still\n"
    assert daemon.run("ls", "--all-tenants", "-q").stdout == "a/neighbour\na/victim\n"


def test_every_route_refuses_no_token_and_another_tenants(daemon):
    made = daemon.json("token", "create", "--tenant", "a")
    own, other, metrics = made["secret"], daemon.token("--tenant", "b"), daemon.token("--metrics")
    victim = Sandbox.create("victim", url=daemon.url, token=own, image="demo")
    body = json.dumps({"sandbox": "victim", "name": "made"}).encode()
    assert len(PAGES) >= 9 and len(FILES) >= 7
    for route, data in [*((it, None) for it in FILES), *((f"api/{it}", body) for it in PAGES)]:
        said = {
            token: fetch(f"{daemon.url}/page/{token}/{route}", None, data)
            for token in ["", "tp_guess", metrics, other]
        }
        assert [status for status, _ in said.values()][:3] == [401, 401, 403], route
        assert fetch(f"{daemon.url}/{route}", None, data)[0] == 401
        if route == "api/ListSandboxes":
            assert said[other] == (200, '{"sandboxes":[]}')
        elif data:
            assert said[other][0] == 404 and "no sandbox called victim" in said[other][1], route
    assert [fetch(f"{daemon.url}/metrics", it)[0] for it in (None, own, metrics)] == [401, 403, 200]

    # The proxy's address is a token too: for one sandbox, and for no longer than its maker's.
    ours = victim.proxy()["OPENAI_BASE_URL"]
    theirs = Sandbox.create("theirs", url=daemon.url, token=other, image="demo").proxy()[
        "OPENAI_BASE_URL"
    ]
    assert "no sandbox's address" not in fetch(ours.replace("openai/v1", "nowhere"))[1]
    daemon.json("token", "revoke", made["id"])
    for url in [
        ours,
        theirs.replace("/theirs/", "/victim/"),
        ours.split("/victim/")[0] + "/victim",
    ]:
        assert "no sandbox's address" in fetch(f"{url}/models")[1]


def test_a_tenant_names_nothing_of_the_hosts_and_keeps_to_its_quota(daemon, tmp_path):
    door = {
        "url": daemon.url,
        "token": daemon.token("--tenant", "a", "--sandboxes", 2, "--memory", "64M"),
    }
    for words, options in [
        ("a path", {"rootfs": tmp_path, "image": ""}),
        ("a path", {"image": tmp_path}),
        ("a path", {"mounts": [Mount(tmp_path, "/m")]}),
        ("a path", {"copy": {tmp_path: "/m"}}),
        ("that image", {"image": daemon.url.removeprefix("http://") + "/x"}),
        ("an address", {"network": True, "allow": "203.0.113.0/24"}),
        ("the host's address or port", {"publish": {80: 8080}}),
        ("that much memory", {"memory_bytes": 65 << 20}),
    ]:
        with pytest.raises(Denied, match=words):
            Sandbox.create(**door, **{"image": "demo", **options})
    request = pb.CreateRequest(name="x", image="demo", docker_config="/x").SerializeToString()
    assert call(daemon, "/turnpoint.v1.Turnpoint/Create", request, door["token"]) == "DENIED"

    # Tenants' names are their own.
    box, operators = (
        Sandbox.create("box", **door, image="demo"),
        Sandbox.create("box", image="demo"),
    )
    box.write("/mine", "")
    assert operators.exec("test -e /mine").code
    assert daemon.json("ls", "--tenant", "a")[0]["limits"]["memory_bytes"] == 64 << 20
    fork = box.fork()
    for more in [box.fork, lambda: Sandbox.create(**door, image="demo")]:
        with pytest.raises(Denied, match="quota"):
            more()
    fork.remove()
    box.fork()


def test_a_sandboxs_token_cannot_answer_for_itself(daemon, box):
    door = {"url": daemon.url, "token": daemon.token("--sandbox", box.name, "--sandboxes", 2)}
    agent = Sandbox.open(box.name, **door)
    agent.effect("a", 1, lambda: 1)
    unsure = pb.FinishRequest(sandbox=box.name, effect=agent.declare("b", 2).effect, epoch=1)
    for unsure.outcome, is_denied in [(pb.OUTCOME_UNSPECIFIED, False), (pb.OUTCOME_NOT_DONE, True)]:
        said = call(
            daemon, "/turnpoint.v1.Effects/Finish", unsure.SerializeToString(), door["token"]
        )
        assert (said == "DENIED") == is_denied
    box.decide(box.escalations()[0].id, "not_done")
    for deed in [
        agent.remove,
        lambda: agent.approve(1),
        lambda: agent.accept(1),
        lambda: agent.decide(1, "send"),
        lambda: agent.give_evidence("approved", 0),
        lambda: agent.restore(0, effects="accept"),
        lambda: agent.fork(effects="accept"),
        lambda: Sandbox.create(**door, image="demo"),
    ]:
        with pytest.raises(Denied):
            deed()
    with pytest.raises(NotFound):
        Sandbox.open(box.fork(effects="replay").name, **door)
    with agent.fork(effects="replay") as fork:
        assert fork.exec("true").code == 0 and len(Sandbox.find(**door)) == 2
    box.remove()
    with pytest.raises(NotFound):
        Sandbox.open(Sandbox.create(box.name, image="demo").name, **door)


def test_the_socket_is_for_root_and_one_group(daemon):
    program = shutil.copy(setting("BIN"), daemon.folder)
    daemon.folder.chmod(0o755)

    def as_nobody(group, *command):
        options = {"user": 65534, "group": 65534, "extra_groups": [group]}
        return subprocess.run(command, capture_output=True, text=True, **options)

    assert "only root" in as_nobody(4242, program, "ls").stderr
    daemon.options += ["--group", "4242"]
    daemon.restart()
    assert as_nobody(4242, program, "create", "box", "--image", "demo").returncode == 0
    assert "only root" in as_nobody(4243, program, "ls").stderr
    for name in set(os.listdir(daemon.state_dir)) - {"turnpoint.sock"}:
        assert as_nobody(4242, "test", "-r", daemon.state_dir / name).returncode, name


def test_beyond_loopback_it_takes_tls(tmp_path, monkeypatch):
    assert ctypes.CDLL(None).unshare(0x40000000) == 0
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    script = f"""ip link set lo up; ip address add 203.0.113.1/32 dev lo
        openssl req -x509 {key} -keyout ca.key -out ca.pem -subj /CN=authority
        openssl req -x509 {key} -keyout key.pem -out cert.pem -subj /CN=host -CA ca.pem \\
            -CAkey ca.key -addext subjectAltName=IP:203.0.113.1 -addext basicConstraints=CA:FALSE"""
    run("sh", "-ec", script, cwd=tmp_path)
    for option in ["--listen", "--proxy"]:
        command = [setting("BIN"), "serve", "--check", option, "0.0.0.0:7870"]
        assert "needs `tls-cert`" in subprocess.run(command, capture_output=True, text=True).stderr
    with pytest.raises(Invalid, match="https"):
        Sandbox.find(url="http://203.0.113.1:7870", token="t")

    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    tls = [
        "--listen",
        "203.0.113.1:7870",
        "--tls-cert",
        tmp_path / "cert.pem",
        "--tls-key",
        tmp_path / "key.pem",
    ]
    for daemon in running_daemon(
        "http://127.0.0.1:9", *tls, "--offer", f"demo={setting('DEMO_ROOTFS')}"
    ):
        daemon.options[1] = "203.0.113.1:7878"
        daemon.restart()
        (tmp_path / "token").write_text(f"\ufeff{(token := daemon.token())}\r\n")
        door = ["--url", daemon.url, "--token-file", tmp_path / "token"]
        daemon.json("create", "box", "--image", "demo", *door)
        box = Sandbox.open("box", url="https://203.0.113.1:7870", token=token)
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        assert fetch(daemon.json("page", *door)["url"], context=context)[0] == 200
        proxy = box.proxy()["OPENAI_BASE_URL"]
        assert proxy.startswith("https://203.0.113.1:7878/")
        assert fetch(proxy.replace("openai/v1", "nowhere"), context=context)[0] == 404
        with pytest.raises(Unauthenticated):
            Sandbox.find(url=daemon.url)
