"""How one spec differs from another, in the words of a job file."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.units import format_bytes, format_cores, format_seconds

_DERIVED = "asks", "image_key", "required_capabilities"
_UNITS: dict[str, Any] = {
    "_millis": format_cores,
    "_bytes": format_bytes,
    "_seconds": format_seconds,
}
_FREE_FORM = {*JobSpec.sections, "secrets", "counters"} - {"resources"}
_SHOWN_MAX = 200


def differences(old: Mapping[str, Any], new: Mapping[str, Any], path: str = "") -> Iterator[str]:
    is_ours = not any(part in _FREE_FORM for part in path.split("."))
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        if before == after or (not path and key in _DERIVED) or not key.isprintable():
            continue
        if all(isinstance(each, dict | None) for each in (before, after)):
            yield from differences(before or {}, after or {}, f"{path}{key}.")
            continue
        unit = next((each for each in _UNITS if is_ours and key.endswith(each)), "")
        shown = (_show(value, _UNITS.get(unit)) for value in (before, after))
        yield f"{path}{key.removesuffix(unit)}: {' -> '.join(shown)}"


def _show(value: Any, formatter: Any) -> str:
    if value is None:
        return "(none)"
    if isinstance(value, list) and value[:2] == ["/bin/sh", "-c"] and len(value) == 3:
        value = value[2]
    text = formatter(value) if formatter else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_MAX else f"{text[:_SHOWN_MAX]}..."
