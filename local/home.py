"""A local cell's directory, and the lock that says whether the cell is up."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.settings import ADDRESS_FILE, LocalAddress


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.logs, self.postgres, self.agent = path / "logs", path / "postgres", path / "agent"
        self.backups = path / "backups"
        self._lock = path / "keeper.lock"

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._lock.exists() and any(self.path.iterdir()):
                raise InputError(
                    f"{self.path} holds files that are not a cell's. "
                    "Set CELLSCHED_HOME to a new or empty directory."
                )
            self._lock.touch(0o600)
            # Under root, PostgreSQL and tasks run as other users, who must pass through.
            self.path.chmod(0o711 if os.geteuid() == 0 else 0o700)
            self.logs.mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot keep a cell in {self.path}: {error.strerror}. Set CELLSCHED_HOME."
            ) from None

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Held by the one process that keeps the cell."""
        with self._lock.open("r+") as lock:
            deadline = time.monotonic() + 0.5  # a look by `keeper_pid` holds it for an instant
            while not _try_lock(lock.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise CellError(f"A cell is already up in {self.path}. See `cellsched down`.")
                time.sleep(0.01)
            lock.truncate()
            print(os.getpid(), file=lock, flush=True)
            try:
                yield
            finally:
                lock.truncate(0)

    def secret_key(self) -> str:
        """Beside the database, not in it, so that a dump holds no secret that can be read."""
        if not (path := self.path / "secret.key").exists():
            with open(
                os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_SYNC, 0o600), "w"
            ) as file:
                file.write(os.urandom(32).hex())
            os.rename(f"{path}.new", path)
        return path.read_text().strip()

    def list_backups(self) -> set[Path]:
        return set(self.backups.glob("*-schema-*"))

    def keeper_pid(self) -> int | None:
        if not self._lock.exists():
            return None
        with self._lock.open() as lock:
            if _try_lock(lock.fileno(), fcntl.LOCK_SH):
                return None
            return int(lock.read() or 0) or None

    @contextmanager
    def publishing(self, address: LocalAddress) -> Iterator[None]:
        """Lets every command find the cell."""
        unfinished = self.path / f"{ADDRESS_FILE}.new"
        unfinished.touch(0o600)
        with unfinished.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            print(json.dumps(asdict(address)), file=file, flush=True)
            published = unfinished.rename(self.path / ADDRESS_FILE)
            try:
                yield
            finally:
                published.unlink(missing_ok=True)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
