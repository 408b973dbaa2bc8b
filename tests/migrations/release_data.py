"""The data that record_release.py recorded, and how a cell's user-visible values are read."""

import json
import re
import tarfile
from datetime import UTC, datetime
from pathlib import Path

from cellsched.client import Client
from tests.cells import execute

RELEASE_DIRECTORY = Path(__file__).with_name("releases")
CELL_PATHS = (
    "/jobs /events?limit=9999 /machines /quotas /schedulers /secrets /endpoints /stats /check"
)
MINUTE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d")
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+(Z|\+00:00)")


def read_api(url, token, path):
    with Client(url, token) as client:
        return client._call(object, "GET", path)


def read_visible_values(url, token, token_list):
    """By API path, as undecoded JSON, so that the client's own records hide no difference."""
    values = {"token list": token_list}

    def read(path):
        values[path] = read_api(url, token, path)
        if "/events" in path:  # simultaneous events have no defined order
            values[path].sort(key=lambda event: (datetime.fromisoformat(event["at"]), str(event)))
        return values[path]

    for path in CELL_PATHS.split():
        read(path)
    for scheduler in values["/stats"]:
        del scheduler["busyness"]  # a share of the time until now
    for job in values["/jobs"]:
        base = f"/jobs/{job['name']}"
        for run in range(min(job["run"], 1), job["run"] + 1):
            read(f"{base}?run={run}"), read(f"{base}/events?run={run}")
            for attempt in read(f"{base}/tasks?run={run}"):
                prefix = f"{base}/tasks/{attempt['index']}/attempts/{attempt['attempt']}"
                for stream in ("stdout", "stderr"):
                    read(f"{prefix}/{stream}?run={run}&or_kept=true")
    return values


class Release:
    """Its timestamps are shifted to the present, or retention would prune its history."""

    def __init__(self, archive_path, directory):
        with tarfile.open(archive_path) as archive:
            archive.extractall(directory, filter="data")
        self.directory = directory
        recorded = json.loads((directory / "recorded.json").read_text())
        self.token, self._values = recorded["token"], recorded["values"]
        self._age = datetime.now(UTC) - datetime.fromisoformat(recorded["at"])
        for path in directory.rglob("*"):
            path.touch()

    def restore_database(self, postgres):
        options = "--quiet", "--set=ON_ERROR_STOP=1", f"--file={self.directory}/database.sql"
        result = postgres._run(f"{postgres._binaries}/psql", *options, postgres.url)
        assert result.returncode == 0, result.stderr
        columns = execute(
            postgres.url,
            "SELECT table_name, column_name FROM information_schema.columns"
            " WHERE table_schema = 'cellsched' AND udt_name = 'timestamptz'",
        )
        offset = f"interval '{self._age.total_seconds()} seconds'"
        updates = (f"UPDATE {table} SET {name} = {name} + {offset};" for table, name in columns)
        execute(postgres.url, "".join(updates))

    def list_differences(self, values):
        """Fields that a later release added are no difference."""
        return list(self._compare(self._values, values, ""))

    def _compare(self, expected, actual, path):
        if isinstance(expected, dict) and isinstance(actual, dict) and expected:
            for key, value in expected.items():
                yield from self._compare(value, actual.get(key, "(missing)"), f"{path} {key}")
        elif (
            isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual)
        ):
            for index, pair in enumerate(zip(expected, actual, strict=True)):
                yield from self._compare(*pair, f"{path} {index}")
        elif isinstance(expected, str) and TIMESTAMP.fullmatch(expected) and actual:
            if datetime.fromisoformat(expected) + self._age != datetime.fromisoformat(actual):
                yield path, expected, actual
        elif isinstance(expected, str) and (match := MINUTE.search(expected)):
            shifted = f"{datetime.fromisoformat(match[0]) + self._age:%Y-%m-%d %H:%M}"
            if expected.replace(match[0], shifted) != actual:
                yield path, expected, actual
        elif expected != actual:
            yield path, expected, actual
