"""The agent's state directory.

    private/       this machine's identity, locks, the supervisor's socket and log, the teams'
                   user ids, and a journal for each attempt not yet forgotten
    work/ID/files  a directory for each attempt that names no workdir
    work/ID/scripts  its command and health command, if they start with #!
    images/        unpacked root filesystems

A journal is a line of JSON for each change, of which the last whole one counts.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from cellsched.cellstate.attempts import Attempt
from cellsched.cellstate.codec import decode_record, encode_record

FILES, SCRIPTS = "files", "scripts"


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work, self.images = path / "work", path / "images"
        self._private = path / "private"
        self.supervisor_log = self._private / "supervisor.log"
        self.team_ids = self._private / "team-ids"

    def create(self) -> None:
        # Tasks of other users must be able to reach their own directories, and list nothing.
        for directory in (self.path, self.work, self.images):
            directory.mkdir(0o711, parents=True, exist_ok=True)
        self._private.mkdir(0o700, exist_ok=True)

    def agent_id(self) -> str:
        path = self._private / "id"
        if not path.exists() or not path.read_text():
            path.write_text(os.urandom(8).hex())
        return path.read_text()

    def lock(self, owner: str) -> IO[str] | None:
        """An open file that holds the lock, or None if another process has it."""
        file = open(self._private / f"{owner}.lock", "a")  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    @contextmanager
    def socket_path(self) -> Iterator[str]:
        """A socket's path is limited to 107 bytes, so this one goes through a descriptor."""
        directory = os.open(self._private, os.O_PATH)
        try:
            yield f"/proc/self/fd/{directory}/supervisor.sock"
        finally:
            os.close(directory)

    def journal(self, attempt_id: int) -> Path:
        return self._private / f"{attempt_id}.journal"

    def record(self, attempt: Attempt, trace: dict[str, Any]) -> None:
        """For `at_most_once` it survives a power failure, or the attempt could start twice."""
        # Starting with the newline sets this line apart from a torn one before it.
        line = b"\n" + json.dumps({"attempt": encode_record(attempt), "trace": trace}).encode()
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        journal = os.open(f"{self._private}/{attempt.id}.journal", flags, 0o600)
        try:
            while line:
                line = line[os.write(journal, line) :]
            if attempt.at_most_once:
                os.fsync(journal)
        finally:
            os.close(journal)
        if attempt.at_most_once and attempt.started_at is None:
            directory = os.open(self._private, os.O_RDONLY)
            try:
                os.fsync(directory)
            finally:
                os.close(directory)

    def recall(self) -> Iterator[tuple[Attempt, dict[str, Any]]]:
        """Read-only, so any process may call it while the supervisor writes and deletes."""
        for journal in self._private.glob("*.journal"):
            entries, content = [], b""
            with suppress(FileNotFoundError):
                content = journal.read_bytes()
            for line in content.splitlines():
                with suppress(ValueError, LookupError, TypeError):
                    entry = json.loads(line)
                    entries.append((decode_record(Attempt, entry["attempt"]), entry["trace"]))
            yield from entries[-1:]

    def remove_empty_journals(self) -> None:
        """For a starting supervisor only: a running one may be about to write the first entry."""
        recorded = {self.journal(attempt.id) for attempt, _ in self.recall()}
        for journal in set(self._private.glob("*.journal")) - recorded:
            journal.unlink()

    def roots_in_use(self) -> set[str | None]:
        return {attempt.root for attempt, _ in self.recall()}

    def forget(self, attempt_id: int) -> None:
        directory = self.work / str(attempt_id)
        try:
            if os.path.isdir(directory / SCRIPTS):
                for name in os.listdir(directory / SCRIPTS):
                    (directory / SCRIPTS / name).unlink()
                (directory / SCRIPTS).rmdir()
            (directory / FILES).rmdir()
            directory.rmdir()
        except OSError:  # what a task left in it stays for a while
            with suppress(OSError):
                os.utime(directory, follow_symlinks=False)
        self.journal(attempt_id).unlink(missing_ok=True)
