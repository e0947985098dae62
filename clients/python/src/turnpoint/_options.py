"""What a sandbox or a command may be given, and the requests that say so. No I/O."""

from __future__ import annotations

import math
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from typing_extensions import TypedDict

from ._errors import Invalid
from .v1 import turnpoint_pb2 as pb

HostPath = str | os.PathLike[str]
Command = str | Sequence[str]
Route = Literal["replay", "accept", "compensate"]


@dataclass(frozen=True)
class Mount:
    """A folder of the host's that the sandbox shares. No restore rewinds it."""

    host: HostPath
    path: str
    read_only: bool = False


@dataclass(frozen=True)
class Watch:
    symptom: Literal["heartbeat", "command", "out_of_memory", "turns", "tokens", "retries"]
    limit: float
    """In seconds for a heartbeat or a command, and otherwise a count."""
    remedy: Literal["retry", "restore", "go_back", "escalate"] = "escalate"


class Address(TypedDict, total=False):
    state_dir: HostPath
    """The daemon's. The default is `TURNPOINT_STATE_DIR`, or /var/lib/turnpoint."""
    url: str
    """In place of that folder's socket. With no folder, the default is `TURNPOINT_URL`.

    Those of several hosts of a fleet have commas between them.
    """
    token: str
    """The default is `TURNPOINT_TOKEN`."""
    tenant: str
    """With no token, the tenant to act for. The default is `TURNPOINT_TENANT`."""
    agent: str
    """Which agent this is, if several share the sandbox."""


class CreateOptions(Address, total=False):
    """As for `turnpoint create`. Times are in seconds."""

    image: HostPath
    """A reference; or a layout or archive, as a `Path` or a string that starts with / or a dot."""
    rootfs: HostPath
    runtime: Literal["container", "microvm"]
    network: bool
    allow: Sequence[str]
    deny: Sequence[str]
    guard: Sequence[str]
    intercept: Sequence[str]
    deny_fork_effects: bool
    publish: Sequence[int] | Mapping[int, int | tuple[str, int]]
    """The sandbox's ports, or a mapping from each to the host's port, or address and port."""
    copy: Mapping[str, str] | Mapping[os.PathLike[str], str]
    """From the host's path to the sandbox's."""
    mounts: Sequence[Mount]
    labels: Mapping[str, str]
    expire: float
    sleep_after: float
    max_checkpoints: int
    max_age: float
    max_history_bytes: int
    cpus: float
    memory_bytes: int
    disk_bytes: int
    pids: int
    ignore: Sequence[str]
    manual_recovery: bool
    accept_files_only: bool
    gate_deadline: float
    fail_open: bool
    wait_for_remote: bool
    standby_host: str
    require: Sequence[str]
    validate: Mapping[str, str]
    """From a kind of evidence to the shell script that gives it."""
    validate_timeout: float
    max_back: int
    watches: Sequence[Watch]


class CommandOptions(TypedDict, total=False):
    """As for `turnpoint exec`."""

    cwd: str
    env: Mapping[str, str]
    secrets: Mapping[str, str]
    """Variables for this command alone, which the daemon never stores."""
    user: str
    session: str
    """The name of a shell whose directory, variables and functions carry on between commands."""
    timeout: float
    """In seconds."""


def resolved(address: Address) -> Address:
    """With all but the agent filled in."""
    usual = os.environ.get
    folder = address.get("state_dir") or usual("TURNPOINT_STATE_DIR") or "/var/lib/turnpoint"
    return Address(
        state_dir=os.path.abspath(folder),
        url=address.get("url", "" if "state_dir" in address else usual("TURNPOINT_URL", "")),
        token=address.get("token", usual("TURNPOINT_TOKEN", "")).strip(),
        tenant=address.get("tenant", usual("TURNPOINT_TENANT", "")),
    )


def new_id() -> str:
    return uuid.uuid4().hex


def number_of(turn: int | str | None) -> int | None:
    return None if isinstance(turn, str) else turn


def label_of(turn: int | str | None) -> str | None:
    if turn == "":
        raise Invalid("a label cannot be empty")
    return turn if isinstance(turn, str) else None


def constant(enum: Any, prefix: str, word: str | None) -> str:
    """The API's name for one of an enum's values."""
    words = [name.removeprefix(f"{prefix}_").lower() for name in enum.keys()[1:]]
    if word is not None and word not in words:
        raise Invalid(f"{word!r} is none of {', '.join(words)}")
    return f"{prefix}_{(word or 'unspecified').upper()}"


def check_names(options: Mapping[str, object], allowed: frozenset[str]) -> None:
    """A misspelt option must not pass for one that was left out."""
    if unknown := options.keys() - allowed:
        raise TypeError(f"there is no option {min(unknown)!r}; use {', '.join(sorted(allowed))}")


def create_request(name: str | None, options: CreateOptions) -> pb.CreateRequest:
    check_names(options, CreateOptions.__optional_keys__)
    image, rootfs = options.get("image", ""), options.get("rootfs")
    if not isinstance(image, str) or image.startswith("."):
        image = os.path.abspath(image)
    logins = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    logins = "" if resolved(options)["token"] else os.path.abspath(f"{logins}/config.json")
    published = options.get("publish", ())
    hosts = published if isinstance(published, Mapping) else dict.fromkeys(published, 0)
    return pb.CreateRequest(
        name=name or f"py-{new_id():.12}",
        runtime=_runtime(options.get("runtime", "container")),
        image=image,
        rootfs=os.path.abspath(rootfs) if rootfs else "",
        docker_config=logins,
        network=pb.Network(
            outbound=options.get("network", False),
            allow=_many(options.get("allow", ())),
            deny=_many(options.get("deny", ())),
            guard=_many(options.get("guard", ())),
            intercept=_many(options.get("intercept", ())),
            ports=[_port(port, host) for port, host in hosts.items()],
        ),
        copies=[
            pb.Copy(host=os.path.abspath(host), path=path)
            for host, path in options.get("copy", {}).items()
        ],
        mounts=[
            pb.Mount(host=os.path.abspath(it.host), path=it.path, read_only=it.read_only)
            for it in options.get("mounts", ())
        ],
        labels=options.get("labels"),
        lifetime_ms=milliseconds(options.get("expire")),
        sleep_after_ms=milliseconds(options.get("sleep_after")),
        retention=pb.Retention(
            max_checkpoints=options.get("max_checkpoints"),
            max_age_ms=milliseconds(options.get("max_age")),
            max_bytes=options.get("max_history_bytes"),
        ),
        limits=pb.Limits(
            cpus=options.get("cpus"),
            memory_bytes=options.get("memory_bytes"),
            disk_bytes=options.get("disk_bytes"),
            pids=options.get("pids"),
        ),
        ignored=_many(options.get("ignore", ())),
        policy=pb.Policy(
            manual_recovery=options.get("manual_recovery", False),
            accept_files_only=options.get("accept_files_only", False),
            gate_deadline_ms=milliseconds(options.get("gate_deadline")),
            fail_open=options.get("fail_open", False),
            deny_fork_effects=options.get("deny_fork_effects", False),
            wait_for_remote=options.get("wait_for_remote", False),
        ),
        standby_host=options.get("standby_host"),
        authority=pb.Authority(
            required=_many(options.get("require", ())),
            validations=options.get("validate"),
            validation_timeout_ms=milliseconds(options.get("validate_timeout")),
            max_back=options.get("max_back"),
        ),
        watches=[_watch(it) for it in options.get("watches", ())],
        request_id=new_id(),
    )


def exec_request(command: Command, options: CommandOptions) -> pb.ExecRequest:
    check_names(options, CommandOptions.__optional_keys__)
    words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    return pb.ExecRequest(
        raw_argv=[os.fsencode(word) for word in words],
        directory=options.get("cwd"),
        environment=options.get("env"),
        secrets=options.get("secrets"),
        user=options.get("user"),
        session=options.get("session"),
        timeout_ms=milliseconds(options.get("timeout")),
    )


def _runtime(name: str) -> pb.Runtime:
    known = {"container": pb.RUNTIME_CONTAINER, "microvm": pb.RUNTIME_MICROVM}
    if name not in known:
        raise Invalid(f"there is no runtime {name!r}; use container or microvm")
    return known[name]


def _watch(watch: Watch) -> pb.Watch:
    is_time = watch.symptom in ("heartbeat", "command")
    limit = milliseconds(watch.limit) if is_time else math.ceil(watch.limit)
    symptom, remedy = f"SYMPTOM_{watch.symptom.upper()}", f"REMEDY_{watch.remedy.upper()}"
    try:
        return pb.Watch(symptom=symptom, limit=limit, remedy=remedy)
    except ValueError as cause:
        raise Invalid(f"cannot use {watch}: {cause}") from None


def _many(items: Sequence[str]) -> Sequence[str]:
    """One string would otherwise be taken for its letters."""
    return [items] if isinstance(items, str) else items


def _port(port: int, host: int | tuple[str, int]) -> pb.Port:
    address, number = ("", host) if isinstance(host, int) else host
    return pb.Port(port=port, host_address=address, host_port=number)


def milliseconds(seconds: float | None) -> int | None:
    if seconds is not None and not 0 < seconds < 2**53:
        raise Invalid(f"a time is a number of seconds above 0, not {seconds}")
    return None if seconds is None else math.ceil(seconds * 1000)
