"""Unpacks a root filesystem from a tarball that may be hostile.

A root filesystem is full of absolute links, which tarfile's own filters refuse or follow. Here no
link exists until every file and directory does, so nothing can be written through one.
"""

import os
import shutil
import tarfile
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import IO, Self

_DISK_RESERVE_BYTES = 1 << 30
_MEMBERS_MAX = 2_000_000


class ImageError(Exception):
    pass


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile would treat a corrupt or missing header as the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":  # not a public class
                raise
            raise tarfile.ReadError(f"{error} at offset {archive.offset}") from None


def unpack(archive: IO[bytes], root: Path) -> None:
    """Owners, devices and set-id bits are dropped. Everything is readable, and root's to write."""
    files: set[Path] = set()
    links: dict[Path, str] = {}
    # The "r|*" mode would skip checksums, and stop after the first compressed stream.
    with tarfile.open(fileobj=archive, mode="r:*", tarinfo=_StrictTarInfo) as tar:
        for number, member in enumerate(tar):
            if number > _MEMBERS_MAX:
                raise ImageError(f"it holds over {_MEMBERS_MAX:,} files")
            path = _inside(root, member.name)
            _make_directory(path if member.isdir() else path.parent)
            if member.isdir():
                continue
            links.pop(path, None)
            path.unlink(missing_ok=True)
            files.discard(path)
            if member.issym():
                links[path] = member.linkname
            elif member.islnk() and (target := _inside(root, member.linkname)) in links:
                links[path] = links[target]
            elif member.islnk():
                if target not in files:
                    raise ImageError(f"{member.name!r} links to a file that it does not hold")
                os.link(target, path)
                files.add(path)
            elif member.isfile() and (content := tar.extractfile(member)):
                require_space(root, member.size)
                with path.open("xb") as file:
                    shutil.copyfileobj(content, file)
                path.chmod(0o755 if member.mode & 0o111 else 0o644)
                files.add(path)
        while tar.fileobj.read(1 << 20):  # the checksum follows the end-of-archive marker
            pass
    if (root / "manifest.json").is_file() and not (root / "etc").exists():
        raise ImageError("it holds layers, as `docker save` writes them. Use `docker export`")
    for path, target_name in links.items():
        path.symlink_to(target_name)  # fails where a member was stored beneath it


def _make_directory(path: Path) -> None:
    missing = list(takewhile(lambda each: not each.is_dir(), (path, *path.parents)))
    for each in reversed(missing):
        each.mkdir()
        each.chmod(0o755)  # whatever the agent's umask


def _inside(root: Path, name: str) -> Path:
    if ".." in (parts := PurePosixPath(name.lstrip("/")).parts):
        raise ImageError(f"{name!r} leads out of it")
    return root.joinpath(*parts)


def require_space(directory: Path, size_bytes: int) -> None:
    if shutil.disk_usage(directory).free - size_bytes < _DISK_RESERVE_BYTES:
        raise ImageError("it would leave the machine under 1Gi of disk")
