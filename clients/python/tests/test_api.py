"""The API as a user with only grpcio sees it, and the package as a type checker does."""

import os
import subprocess
import sys

from google.protobuf import descriptor_pb2
from turnpoint.v1 import turnpoint_pb2

PLAIN_CLIENT = """
import os, sys, grpc
from turnpoint.v1 import turnpoint_pb2 as pb, turnpoint_pb2_grpc as rpc

name, path = sys.argv[1], os.environ["TURNPOINT_STATE_DIR"] + "/turnpoint.sock"
for target in ["unix:" + path, "unix://" + path]:
    api, state = rpc.TurnpointStub(grpc.insecure_channel(target)), os.urandom(32 << 20)
    turn = api.EndTurn(pb.EndTurnRequest(sandbox=name, agent_state=state)).turn
    api.BeginTurn(pb.BeginTurnRequest(sandbox=name))
    api.Kill(pb.KillRequest(sandbox=name))
    restored = api.Restore(pb.RestoreRequest(sandbox=name))
    assert (restored.turn.turn, restored.agent_state_bytes) == (turn, len(state))
    pieces = api.ReadAgentState(pb.ReadAgentStateRequest(sandbox=name, turn=turn))
    assert b"".join(piece.data for piece in pieces) == state
    events = api.Exec(pb.ExecRequest(sandbox=name, argv=["echo", "hi"]))
    print(b"".join(event.output.data for event in events))
"""

TYPED_USE = """
from turnpoint import AsyncSandbox, Sandbox

with Sandbox.create(image="a", publish={80: 8080}, copy={".": "/app"}) as box, box.turn() as turn:
    text: str = box.exec("true", cwd="/", check=True).stdout
    number: int = box.exec("true").stdout  # wrong
    box.exec("true", timeout="long")  # wrong

async def main() -> None:
    async with AsyncSandbox.create(imaeg="a") as box:  # wrong
        data: bytes = await box.read("/a")
"""


def protoc(repository, *options):
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{repository}/proto", *options]
    subprocess.run([*command, "turnpoint/v1/turnpoint.proto"], check=True)


def test_plain_grpcio_works_with_32_mb_of_state(box, repository, tmp_path):
    protoc(repository, f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}")
    only_stubs = {**os.environ, "PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-c", PLAIN_CLIENT, box.name]
    assert subprocess.check_output(command, env=only_stubs, text=True) == "b'hi\\n'\n" * 2


def test_the_packages_messages_are_up_to_date(repository, tmp_path):
    protoc(repository, f"--descriptor_set_out={tmp_path}/set")
    [current] = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    kinds = list(current.message_type)
    for kind in kinds:
        kinds.extend(kind.nested_type)
        for field in kind.field:
            field.ClearField("json_name")
    packaged = descriptor_pb2.FileDescriptorProto.FromString(turnpoint_pb2.DESCRIPTOR.serialized_pb)
    assert packaged == current, "run clients/python/generate"


def test_a_type_checker_finds_a_users_mistakes(tmp_path):
    (tmp_path / "use.py").write_text(TYPED_USE)
    command = [sys.executable, "-m", "mypy", "--strict", "use.py"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in said.splitlines() if ": error:" in line}
    assert found == {n for n, line in enumerate(TYPED_USE.split("\n"), 1) if "wrong" in line}, said
