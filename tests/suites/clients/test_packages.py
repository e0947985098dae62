"""What users install, each outside the checkout."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from counting import REPOSITORY, package, run, survives_two_kills, tool
from rig import setting, wait_until

HERE = Path(__file__).parent
# A Debian with no CRIU and nothing of ours, in namespaces of its own but for the network's.
INSTALL = """
mount -t tmpfs changes "$1" && cd "$1" && mkdir upper work root
mount -t overlay -o "lowerdir=$2,upperdir=upper,workdir=work" fresh root
mkdir -p root/old root/tree root/var/lib/turnpoint "$3/state"
for each in dev proc sys; do mount --rbind /$each root/$each; done
mount -t tmpfs run root/run && mount --bind "$2" root/tree
mount --bind "$3/state" root/var/lib/turnpoint
cp "$4" root/turnpoint.deb && cp "$5" root/main-job.sh
cp --remove-destination /etc/resolv.conf /etc/hosts root/etc
cd root && pivot_root . old && umount -l /old
apt-get update -qq && apt-get install -qqy --no-install-recommends /turnpoint.deb
test ! -e /usr/local/lib/turnpoint && test -s /usr/share/bash-completion/completions/turnpoint
unshare --net sh -c 'ip link set lo up && sh /main-job.sh /tree /etc/turnpoint/turnpoint.toml'
apt-get purge -qqy turnpoint && test ! -e /etc/turnpoint
"""


def test_the_deb(tmp_path):
    (tmp_path / "changes").mkdir()
    given = [
        tmp_path / "changes",
        setting("DEMO_ROOTFS"),
        tmp_path,
        package("*.deb"),
        HERE / "main-job.sh",
    ]
    variables = {
        **os.environ,
        "DEBIAN_FRONTEND": "noninteractive",
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
    }
    said = run(
        "unshare",
        "--mount",
        "sh",
        "-ec",
        INSTALL.replace(" && ", "; "),
        "sh",
        *given,
        env=variables,
    )
    assert "the server says 2" in said and "/usr/lib/turnpoint/criu" in said


def test_cargo_install_from_git(tmp_path):
    install = [
        setting("CARGO"),
        "install",
        "--locked",
        "--git",
        f"file://{REPOSITORY}",
        "--root",
        tmp_path,
        "turnpoint",
    ]
    variables = {name: it for name, it in os.environ.items() if not name.startswith("CARGO_TARGET")}
    subprocess.run(install, cwd=tmp_path, env=variables, check=True)
    variables |= {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "TURNPOINT_STATE_DIR": f"{tmp_path}/state",
    }
    assert "the server says 2" in run(
        "sh", HERE / "main-job.sh", setting("DEMO_ROOTFS"), cwd=tmp_path, env=variables
    )


def test_the_wheel(daemon, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    python = tmp_path / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", package("*.whl")
    )
    example = (REPOSITORY / "README.md").read_text().split("```python\n")[1].split("```")[0]
    assert run(python, "-c", example, cwd=tmp_path).split() == ["saved", "redone"]


def test_the_npm_tarball(daemon, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tool('')}:{os.environ['PATH']}")
    (tmp_path / "package.json").write_text('{"type": "module"}')
    ours = REPOSITORY / "clients/typescript"
    run(
        "npm",
        "install",
        "--prefer-offline",
        "--no-audit",
        package("*.tgz"),
        "ai@7",
        "zod@4",
        cwd=tmp_path,
    )
    for script in [HERE / "client.mjs", ours / "examples/with-ai-sdk.ts"]:
        shutil.copy(script, tmp_path)
    types = ["--types", "node", "--typeRoots", ours / "node_modules/@types", "--skipLibCheck"]
    run(
        ours / "node_modules/.bin/tsc",
        "--strict",
        "--noEmit",
        "--module",
        "nodenext",
        *types,
        "with-ai-sdk.ts",
        cwd=tmp_path,
    )

    # The first of its URLs has no daemon.
    unserved = socket.socket()
    unserved.bind(("127.0.0.1", 0))
    urls = f"http://127.0.0.1:{unserved.getsockname()[1]}, {daemon.url}"
    variables = {**os.environ, "TURNPOINT_URL": urls, "TURNPOINT_TOKEN": daemon.token()}
    client = subprocess.Popen(
        ["node", "client.mjs"], cwd=tmp_path, env=variables, stdout=subprocess.PIPE
    )
    assert client.stdout.readline() == b"restart the daemon\n"
    name = daemon.json("ls")[0]["name"]
    wait_until(lambda: len(daemon.json("jobs", name)) == 2)
    daemon.restart()
    daemon.json("exec", name, "--", "touch", "/go")
    assert client.wait(280) == 0

    for mode in ["generate", "stream"]:
        (tmp_path / mode).mkdir()
        survives_two_kills(daemon, ["node", "../with-ai-sdk.ts", "box", mode], tmp_path / mode)
        daemon.json("rm", "box")
