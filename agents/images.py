"""A host's cache of root filesystems, kept apart for each user that tasks run as."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pwd import struct_passwd
from typing import Any

from cellsched.agents.unpack import ImageError
from cellsched.agents.users import StartError, groups_to_switch_to
from cellsched.cellstate.units import format_seconds

UNUSED_SECONDS_MAX = 7 * 86400
FETCH_TIMEOUT_SECONDS = 3600
_FETCHES_PER_USER_MAX = 4


@dataclass
class _Fetch:
    task: asyncio.Task[None]
    waiter_count: int = 0


class ImageCache:
    """In `directory`, each image is UID.GID/KEY-VERSION."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._fetches: dict[Path, _Fetch] = {}
        self._semaphores: dict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_FETCHES_PER_USER_MAX)
        )

    def keys(self) -> list[str]:
        return sorted({path.name.partition("-")[0] for path in self._directory.glob("*/*-*")})

    async def root_of(self, image: Mapping[str, Any], user: struct_passwd) -> str:
        """Tasks that want one image at once share one fetch. Raises `StartError`."""
        source, sha256 = image["source"], image.get("sha256")
        try:
            if os.path.isdir(source):
                return str(source)
            root = self._shelf(user) / f"{image['key']}-{_version(source, sha256)}"
            if not root.exists():
                await self._wait_for_fetch(source, sha256, user, root)
            os.utime(root)
            return str(root)
        except (OSError, ImageError) as error:
            cause = getattr(error, "strerror", None) or error
            raise StartError(f"Cannot use the image {source.partition('?')[0]}: {cause}.") from None

    def _shelf(self, user: struct_passwd) -> Path:
        shelf = self._directory / f"{user.pw_uid}.{user.pw_gid}"
        shelf.mkdir(0o700, exist_ok=True)
        if user.pw_uid != os.geteuid():
            groups_to_switch_to(user)
            os.chown(shelf, -1, user.pw_gid)
            shelf.chmod(0o710)
        return shelf

    async def _wait_for_fetch(
        self, source: str, sha256: str | None, user: struct_passwd, root: Path
    ) -> None:
        """The fetch is cancelled with its last waiter."""
        if root not in self._fetches:
            task = asyncio.create_task(self._fetch_image(source, sha256, user, root))
            self._fetches[root] = _Fetch(task)
        fetch = self._fetches[root]
        fetch.waiter_count += 1
        try:
            await asyncio.shield(fetch.task)
        finally:
            fetch.waiter_count -= 1
            if not fetch.waiter_count:
                self._fetches.pop(root).task.cancel()

    async def _fetch_image(
        self, source: str, sha256: str | None, user: struct_passwd, root: Path
    ) -> None:
        async with self._semaphores[user.pw_uid]:
            staging = Path(tempfile.mkdtemp(prefix="partial_", dir=root.parent))
            try:
                request = [source, sha256, user, str(staging / "root")]
                await _run_fetch_process(json.dumps(request).encode())
                (staging / "root").rename(root)
            finally:
                await asyncio.to_thread(shutil.rmtree, staging, ignore_errors=True)

    async def sweep(self, in_use: Container[str | None]) -> None:
        for root in list(self._directory.glob("*/*")):
            with suppress(OSError):
                if str(root) in in_use:
                    os.utime(root)
                elif root.stat().st_mtime < time.time() - UNUSED_SECONDS_MAX:
                    gone = root.rename(root.with_name(f"gone_{os.urandom(8).hex()}"))
                    await asyncio.to_thread(shutil.rmtree, gone)


def _version(source: str, sha256: str | None) -> str:
    """A local file without a checksum is unpacked again when it has changed."""
    if sha256:
        return sha256
    stat = os.stat(source)
    return f"{stat.st_ino}.{stat.st_size}.{stat.st_mtime_ns}"


async def _run_fetch_process(request: bytes) -> None:
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "cellsched.agents.image_fetch"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(request), FETCH_TIMEOUT_SECONDS)
    except TimeoutError:
        raise ImageError(f"it took over {format_seconds(FETCH_TIMEOUT_SECONDS)}") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await asyncio.wait_for(process.wait(), 10)
    if process.returncode:
        cause = output.decode(errors="replace").strip()
        raise ImageError(cause or f"the fetch process exited with code {process.returncode}")
