"""Files and folders as the tar archives that `turnpoint cp` sends, with one name at the top."""

from __future__ import annotations

import os
import shutil
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import IO

from ._errors import Refused


def top_name(path: str) -> str:
    """As for `cp`, `folder/.` is what is in it."""
    name = path.rstrip("/").rpartition("/")[2]
    return "." if name in ("", "..") else name


def pack(path: str, to: IO[bytes]) -> None:
    with tarfile.open(fileobj=to, mode="w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(os.path.realpath(path), top_name(path))


def unpack(source: IO[bytes], top: str, to: str) -> None:
    """The archive is untrusted. It can write only below its top, and never through a symlink."""
    is_folder = os.path.isdir(to) or to.endswith("/")
    landing = Path(to, top) if is_folder else Path(to)
    (Path(to) if is_folder else landing.parent).mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=source, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts or not name.is_relative_to(top):
                raise Refused(f"the sandbox sent {member.name!r}, which was not asked for")
            below = name.relative_to(top)
            path = landing / below
            ways = [landing / above for above in below.parents] + [path] * member.isdir()
            if any(way.is_symlink() for way in ways if way != Path(to)):
                raise Refused(f"{member.name!r} would be written through a symlink; remove that")
            if member.isdir():
                path.mkdir(member.mode & 0o777 | 0o700, exist_ok=True)
            elif member.isfile() or member.issym():
                _place(archive, member, path, may_link=is_folder or path != landing)


def _place(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path, may_link: bool) -> None:
    is_replaceable = may_link if path.is_symlink() else path.is_file() or not path.exists()
    if not is_replaceable:
        raise Refused(f"{str(path)!r} is not a regular file, so it is not replaced")
    with tempfile.TemporaryDirectory(prefix=".turnpoint-", dir=path.parent) as scratch:
        draft = Path(scratch, "draft")
        if member.isfile() and (content := archive.extractfile(member)):
            with draft.open("wb") as file:
                shutil.copyfileobj(content, file)
            draft.chmod(member.mode & 0o777)
            os.utime(draft, (member.mtime, member.mtime))
        elif may_link:
            draft.symlink_to(member.linkname)
        else:
            raise Refused("the sandbox sent a symlink in place of a file or folder")
        draft.replace(path)
