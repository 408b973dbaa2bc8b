"""The Python client. It needs only the standard library, so it imports quickly."""

from cellsched.cellstate.errors import (
    AccessError,
    CellError,
    InputError,
    NotFoundError,
    UnavailableError,
)
from cellsched.client.client import Client
from cellsched.client.output import Output

__all__ = [
    "AccessError",
    "CellError",
    "Client",
    "InputError",
    "NotFoundError",
    "Output",
    "UnavailableError",
]
