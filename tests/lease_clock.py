"""A lease clock that moves only when the test advances it, so a slow host expires no lease."""

import os

from tests.cells import execute
from tests.commands import ROOT


class LeaseClock:
    """Applies to the processes that are started after it. Its value is a symbolic link's target."""

    def __init__(self, directory, monkeypatch):
        self._link, self._seconds = directory / "lease-clock", 0
        self.advance(1000)
        monkeypatch.setenv("TEST_LEASE_CLOCK", str(self._link))
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/clock"), prepend=os.pathsep)

    def advance(self, seconds):
        self._seconds += seconds
        (staging := self._link.with_suffix(".new")).symlink_to(str(self._seconds))
        staging.replace(self._link)


def expire_lease(database_url, machine_name):
    """Does what a server does for a silent machine. The database's own clock is the real one."""
    execute(
        database_url,
        f"""UPDATE heartbeat SET seen_at = now() - interval '2h'
        WHERE machine_id = (SELECT id FROM machine WHERE name = '{machine_name}');
        SELECT expire_leases('1h')""",
    )
