import asyncio
import io
import os
import pickle
import re
import subprocess
import sys
import tarfile
import threading
import time
import uuid

import pytest
import turnpoint
from turnpoint import AsyncSandbox, Mount, Rewound, Sandbox, _archives


def test_the_readmes_example_runs(repository):
    example = re.search(r"```python\n(.*?)```", (repository / "README.md").read_text(), re.S)[1]
    assert len(example.splitlines()) <= 10
    ran = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("saved\nredone\n\n", "")


def test_commands(box):
    result = box.exec("echo out; printf '\\377' >&2; exit 3")
    assert (result.code, result.stdout, result.stderr_bytes) == (3, "out\n", b"\xff")
    assert box.exec(["echo", "$HOME; *"]).stdout == "$HOME; *\n"
    options = {"cwd": "/tmp", "env": {"A": "1"}, "secrets": {"B": "2"}, "user": "nobody"}
    assert box.exec("echo $PWD $A $B $USER", **options).stdout == "/tmp 1 2 nobody\n"
    box.exec("cd /etc; x=1", session="s")
    assert box.exec("echo $PWD $x", session="s").stdout == "/etc 1\n"
    data, heard = os.urandom(9 << 20), []
    assert (
        box.exec("cat", input=data, on_output=lambda _, it: heard.append(it)).stdout_bytes == data
    )
    assert b"".join(heard) == data
    assert [box.exec("wc -c", input="").stdout, box.exec("true", input=data).code] == ["0\n", 0]
    assert box.exec("sleep 999", timeout=0.1).timed_out

    job = box.start("echo up; exec sleep 999")
    while box.output(job) != "up\n":
        pass
    box.signal(job)
    assert box.wait(job).code == 143


def test_pins_undo_and_sleep(rootfs):
    with Sandbox.create(rootfs=rootfs, max_checkpoints=1, sleep_after=600) as box:
        box.write("/file", "pinned")
        box.end_turn()
        assert box.pin(label="first").label == "first"
        box.write("/file", "later")
        box.sleep()
        assert box.info().state == "asleep"
        with box.fork(turn="first") as fork:
            assert fork.read("/file") == b"pinned"
        assert box.restore("first").turn == 1
        box.restore(undo=True)
        assert box.read("/file") == b"later"
        box.unpin("first")
        box.restore()  # Turn 1 is no longer where an undo would go.
        deadline = time.monotonic() + 60
        while not box.turns()[1].collected:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_files(box, tmp_path):
    data = os.urandom(5 << 20)
    box.write("/new/big", data, mode=0o700)
    assert box.read("/new/big") == data
    box.exec("ln -s /etc/passwd /new/link; mkdir /new/empty; chmod u+s /new/big", check=True)
    box.copy_out("/new", tmp_path)
    box.copy_out("/new/big", tmp_path / "renamed")
    assert (tmp_path / "renamed").stat().st_mode & 0o7777 == 0o700
    box.copy_in(tmp_path / "new", "/back")
    box.copy_in(f"{tmp_path}/new/.", "/tmp")
    box.exec("diff -r --no-dereference /new /back && cmp /new/big /tmp/big", check=True)


def test_a_copy_replaces_no_symlink_or_special_file(box, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "link").symlink_to("elsewhere")
    for name in ("fifo", "link"):
        with pytest.raises(turnpoint.Refused, match="not a regular file"):
            box.copy_out("/etc/passwd", tmp_path / name)
    assert (tmp_path / "fifo").is_fifo() and (tmp_path / "link").is_symlink()


def test_an_archive_cannot_write_beside_its_top(tmp_path):
    for entries in [
        [("other", "")],
        [("top/../other", "")],
        [("top", "."), ("top/other", "")],
        [("top/up", ".."), ("top/up/other", "")],
    ]:
        packed, folder = io.BytesIO(), tmp_path / uuid.uuid4().hex
        with tarfile.open(fileobj=packed, mode="w") as archive:
            if entries[0][0] == "top/up":
                archive.add(tmp_path, "top", recursive=False)
            for name, target in entries:
                member = tarfile.TarInfo(name)
                member.type, member.linkname = (
                    (tarfile.SYMTYPE, target) if target else (tarfile.REGTYPE, "")
                )
                archive.addfile(member)
        packed.seek(0)
        with pytest.raises(turnpoint.Refused):
            _archives.unpack(packed, "top", f"{folder}/")
        assert not (folder / "other").exists()


def test_turns_states_and_forks(box):
    large = os.urandom(32 << 20)
    for number, state in enumerate([b"", large], 1):
        with box.turn() as turn:
            box.write("/note", str(number))
            turn.state = state
        assert turn.number == number
    assert box.begin_turn().verdict == "filesystem"
    assert box.end_turn(wait=True).verdict == "none"
    with box.fork(turn=1) as fork:
        assert fork.read("/note") == b"1"
    assert [box.restore(turn).state for turn in (0, 1, 3)] == [None, b"", large]
    assert [turn.number for turn in box.turns()] == [0, 1, 2, 3]
    with pytest.raises(turnpoint.NotFound):
        Sandbox.open(fork.name)


def test_a_sandbox_is_made_as_asked(rootfs, tmp_path):
    (tmp_path / "file").write_text("host")
    labels = {"run": uuid.uuid4().hex}
    options = {"copy": {tmp_path: "/copy"}, "mounts": [Mount(tmp_path, "/shared")], "publish": [80]}
    with Sandbox.create(rootfs=rootfs, labels=labels, expire=3600, **options) as box:
        assert box.exec("cat /copy/file /shared/file; touch /shared/new").stdout == "hosthost"
        [info] = Sandbox.find(labels)
        assert info == box.info() and (info.name, info.state) == (box.name, "running")
        assert info.ports[80][0] == "127.0.0.1"
        assert (info.expires - info.created).total_seconds() == 3600
        assert "/shared/new" in box.restore(0).not_undone
        with Sandbox.open(box.name):
            pass
        assert Sandbox.find({"run": None, **labels})
    assert not Sandbox.find(labels)


def test_lost_commands_are_redone_in_order(box):
    box.exec("echo 0 >/log")
    box.end_turn(wait=True)
    other = Sandbox.open(box.name, agent="other")
    box.exec("echo $T >>/log; echo first", secrets={"T": "1"})
    other.exec("echo theirs >>/log")
    box.write("/two", "2\n")
    box.exec("cat /two - >>/log", input="3\n")
    job = box.start("sleep 999")
    box.kill()
    for _ in range(2):
        with pytest.raises(Rewound, match=r"went back to turn 1, .*redo\(\)") as caught:
            box.exec("echo never >>/log")
    assert len(pickle.loads(pickle.dumps(caught.value)).lost) == 5

    redone = box.redo()
    assert box.read("/log") == b"0\n1\n2\n3\n"
    assert [result.stdout for result in redone.results.values()] == ["first\n", ""]
    assert [lost.agent for lost in redone.skipped] == ["other"]
    box.signal(redone.commands[job])
    assert box.redo().commands == {} and box.acknowledge() is None

    with pytest.raises(Rewound):
        other.begin_turn()
    assert other.acknowledge().turn == 1
    assert other.read("/log") == b"0\n1\n2\n3\n"


def test_a_crash_in_a_command_or_in_a_redo_loses_nothing(rootfs, tmp_path):
    os.mkfifo(tmp_path / "gate")
    with Sandbox.create(rootfs=rootfs, mounts=[Mount(tmp_path, "/host")]) as box:
        box.exec("echo 1 >>/log")
        box.exec("echo 2 >>/log; [ ! -e /host/hold ] || { echo >/host/gate; sleep 999; }")
        box.exec("echo 3 >>/log")
        with pytest.raises(Rewound):
            box.exec("echo cut >>/log; echo; sleep 999", on_output=lambda *_: box.kill())

        def crash():
            (tmp_path / "gate").read_text()
            (tmp_path / "hold").unlink()
            box.kill()

        (tmp_path / "hold").touch()
        threading.Thread(target=crash).start()
        with pytest.raises(Rewound):
            box.redo()
        box.redo()
        assert box.read("/log") == b"1\n2\n3\n"


def test_each_error_says_what_to_do(box, rootfs, tmp_path):
    manual = Sandbox.create(rootfs=rootfs, manual_recovery=True)
    manual.kill()
    for call, kind, words in [
        (lambda: Sandbox.find(state_dir=tmp_path), turnpoint.DaemonUnavailable, "turnpoint serve"),
        (lambda: Sandbox.open("none"), turnpoint.NotFound, "lists them"),
        (lambda: Sandbox.create(box.name, rootfs=rootfs), turnpoint.AlreadyExists, "another name"),
        (lambda: Sandbox.create(), turnpoint.Invalid, "an image or a root tree"),
        (lambda: Sandbox.create(rootfs=rootfs, netwrok=True), TypeError, "no option 'netwrok'"),
        (lambda: manual.exec("true"), turnpoint.NotRunning, r"call restore\(\)"),
        (lambda: box.exec("echo why >&2; false", check=True), turnpoint.CommandFailed, "1: 'why"),
        (lambda: box.exec("true", timeout=-1), turnpoint.Invalid, "above 0"),
        (lambda: box.read("/none"), turnpoint.NotFound, "No such file"),
        (lambda: box.write("/etc", b"x" * (9 << 20)), turnpoint.Refused, "not a regular file"),
        (lambda: box.end_turn(bytes(70 << 20)), turnpoint.Invalid, "too large"),
    ]:
        with pytest.raises(kind, match=words):
            call()
    manual.remove()
    with pytest.raises(turnpoint.TurnpointError, match="closed"):
        manual.info()


def test_a_command_is_followed_across_the_daemons_death(own_daemon, rootfs):
    def restart(_, data):
        if data == b"before\n":
            own_daemon.kill()
            threading.Thread(target=own_daemon.start).start()

    with Sandbox.create(rootfs=rootfs, state_dir=own_daemon.state_dir) as box:
        result = box.exec("echo once >>/log; echo before; sleep 1; cat /log", on_output=restart)
        assert result.stdout == "before\nonce\n"


def test_the_async_class_does_the_same(rootfs, tmp_path):
    async def main():
        async with AsyncSandbox.create(rootfs=rootfs) as box:
            async with box.turn() as turn:
                await box.exec("mkfifo /pipe")
                # Neither can end unless both are running.
                read, _ = await asyncio.gather(
                    box.exec("cat /pipe"), box.exec("cat >/pipe", input="hi")
                )
                turn.state = bytes(5 << 20)
            assert read.stdout == "hi"
            await box.write("/lost", "again")
            await box.kill()
            with pytest.raises(Rewound) as caught:
                await box.read("/lost")
            assert caught.value.restored.state == turn.state
            await box.redo()
            await box.copy_out("/lost", tmp_path)
            assert (tmp_path / "lost").read_text() == "again"

            started = asyncio.Event()
            task = asyncio.create_task(
                box.exec("echo $$ >/pid; echo; exec sleep 999", on_output=lambda *_: started.set())
            )
            await started.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await box.exec(
                "while kill -0 $(cat /pid); do sleep 0.01; done", timeout=250, check=True
            )

            fork = await box.fork()
            assert (await fork.exec("test -p /pipe")).code == 0
            await fork.remove()
        assert box.name not in [info.name for info in await AsyncSandbox.find()]

    asyncio.run(main())


def test_both_classes_have_the_same_methods():
    def methods(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert methods(Sandbox) == methods(AsyncSandbox)
