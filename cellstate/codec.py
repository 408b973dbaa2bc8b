"""Flat dataclasses to and from JSON objects, for the supervisor, which cannot import msgspec.

Another release may read or write these objects, so both functions follow the rule in `wire`.
"""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any


@cache
def _get_defaults(record_type: type) -> dict[str, object]:
    return {field.name: field.default for field in fields(record_type)}


def encode_record(record: object) -> dict[str, Any]:
    """Omits defaults, so a new field appears only where it is used."""
    return {
        name: value
        for name, default in _get_defaults(type(record)).items()  # type: ignore[arg-type]
        if (value := getattr(record, name)) != default
    }


def decode_record[Record](record_type: type[Record], payload: Mapping[str, Any]) -> Record:
    names = _get_defaults(record_type)  # type: ignore[arg-type]
    return record_type(**{name: value for name, value in payload.items() if name in names})
