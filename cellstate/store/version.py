"""The version of a cell's database: a revision of the tables, and a digest of the SQL functions."""

from functools import cache
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple

from cellsched.cellstate.errors import SchemaVersionError

SCHEMA_REVISION = "0006"


@cache
def compute_function_digest() -> str:
    """Reads the scripts as package data, since this layer cannot import `transactions`."""
    entries = sorted(files("cellsched.transactions.sql").iterdir(), key=lambda entry: entry.name)
    scripts = [entry.read_bytes() for entry in entries if entry.name.endswith(".sql")]
    return sha256(b"\0".join(scripts)).hexdigest()[:12]


class DatabaseVersion(NamedTuple):
    revision: str | None
    """None for a database without a cell."""
    function_digest: str | None = None
    """None unless `revision` is this release's."""

    @property
    def is_current(self) -> bool:
        return self == (SCHEMA_REVISION, compute_function_digest())

    def require_not_newer(self) -> None:
        if self.revision and self.revision > SCHEMA_REVISION:
            raise SchemaVersionError(
                f"The database holds schema {self.revision}, which is newer than this cellsched "
                f"({SCHEMA_REVISION}). Upgrade cellsched, and start it again."
            )

    def require_revision(self) -> None:
        self.require_not_newer()
        if self.revision != SCHEMA_REVISION:
            content = f"schema {self.revision}" if self.revision else "no cell"
            raise SchemaVersionError(
                f"The database holds {content}, and this cellsched needs schema {SCHEMA_REVISION}. "
                "Check CELLSCHED_DATABASE_URL, and run `cellsched db upgrade`."
            )

    def require_current(self) -> None:
        self.require_revision()
        if not self.is_current:
            raise SchemaVersionError(
                f"The database holds SQL functions of version {self.function_digest}, and this "
                f"cellsched needs {compute_function_digest()}. Install the newest cellsched here, "
                "and run `cellsched db upgrade`."
            )
