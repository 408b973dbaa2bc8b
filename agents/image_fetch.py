"""Downloads, verifies and unpacks one image, in a process that the agent can kill.

It reads its request from stdin, as JSON. On failure it prints the cause and exits with 1.
"""

import hashlib
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from pwd import struct_passwd
from typing import IO, Any

from cellsched.agents.libc import PR_SET_PDEATHSIG, prctl
from cellsched.agents.unpack import ImageError, require_space, unpack
from cellsched.agents.users import groups_to_switch_to

_CHUNK_BYTES = 1 << 20
_CHUNK_TIMEOUT_SECONDS = 60


def _fetch_image(source: str, sha256: str | None, user: struct_passwd, root: Path) -> None:
    digest = hashlib.sha256()
    with tempfile.TemporaryFile(dir=root.parent) as archive:
        signal.signal(signal.SIGALRM, _raise_stalled)
        signal.alarm(_CHUNK_TIMEOUT_SECONDS)
        with _open_as(user, source) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                require_space(root.parent, len(chunk))
                digest.update(chunk)
                archive.write(chunk)
                signal.alarm(_CHUNK_TIMEOUT_SECONDS)
        signal.alarm(0)
        if sha256 not in (None, digest.hexdigest()):
            raise ImageError(f"its sha256 is {digest.hexdigest()}, not the job's")
        archive.seek(0)
        root.mkdir()
        root.chmod(0o755)
        unpack(archive, root)
    os.sync()  # before the rename, or a crash could leave an incomplete image in the cache


def _raise_stalled(*_: object) -> None:
    raise ImageError(f"less than 1Mi was received in {_CHUNK_TIMEOUT_SECONDS}s")


@contextmanager
def _open_as(user: struct_passwd, source: str) -> Iterator[IO[bytes]]:
    """A local file is read with the user's rights, not the agent's."""
    if not source.startswith("/"):
        with urllib.request.urlopen(source) as response:
            yield response
        return
    if not os.path.isfile(source):
        raise ImageError("it is neither a file nor a directory")
    groups = groups_to_switch_to(user)
    rights: Any = (
        {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups} if groups else {}
    )
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["/bin/cat", source], env={}, cwd="/", **pipes, **rights) as reader:
        assert reader.stdout
        yield reader.stdout
    if reader.returncode:
        raise ImageError(f'user "{user.pw_name}" cannot read it')


def main() -> None:
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    try:
        source, sha256, user, root = json.load(sys.stdin)  # empty if the agent has died
        _fetch_image(source, sha256, struct_passwd(user), Path(root))
    except Exception as error:  # each decompressor and protocol has its own types
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":")
        if isinstance(error, tarfile.ReadError):
            cause = f"it is not a whole tarball ({cause})"
        with suppress(BrokenPipeError):
            os.write(1, cause.encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    main()
