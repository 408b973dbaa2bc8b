"""Settings as they are saved with results, and the files that those named then."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cellsched.lab.experiment import anchor

SETTINGS_FILE, MANIFEST_FILE = "experiment.json", "manifest.json"

Hashes = Mapping[str, str]
"""SHA-256, by path."""


def portable(settings: Any, directory: Path) -> Any:
    """With every path absolute, so that a copy works from any directory."""
    return _with_paths(settings, lambda path: anchor(path, directory))


def relocated(settings: Any, directory: Path) -> Any:
    """Results that were sent on find the files that are gone beside themselves."""

    def find(path: Path) -> Path:
        is_beside = not anchor(path, directory).exists() and (directory / path.name).exists()
        return directory / path.name if is_beside else path

    return _with_paths(settings, find)


def saved_hashes(experiment: Path) -> Hashes:
    """Empty unless the experiment was saved with results."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if experiment.name == SETTINGS_FILE:
            return dict(json.loads(experiment.with_name(MANIFEST_FILE).read_bytes())["sha256"])
    return {}


def changes(then: Hashes, now: Hashes) -> Iterator[str]:
    names = {Path(path).name for path in then}
    for path, content in now.items():
        if Path(path).name in names and content not in then.values():
            yield f"Warning: {path} has changed since the saved run, so the numbers may differ."


def _with_paths(value: Any, convert: Callable[[Path], Path], key: str = "") -> Any:
    if isinstance(value, dict) and key not in ("options", "hints", "labels", "constraints"):
        return {k: _with_paths(v, convert, str(k).rpartition(".")[2]) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_paths(each, convert, key) for each in value]
    if key == "policy" and isinstance(value, str | type):
        source, _, name = (reference := _reference(value)).rpartition(":")
        return f"{convert(Path(source))}:{name}" if source.endswith(".py") else reference
    is_path = key in ("trace", "snapshot", "jobs") and isinstance(value, str | Path)
    return str(convert(Path(value))) if is_path else value


def _reference(policy: str | type) -> str:
    if isinstance(policy, str):
        return policy
    # A lone file is importable only from its own directory; and loading a script would run it.
    module = inspect.getmodule(policy)
    is_lone_file = module and not module.__package__ and module.__name__ != "__main__"
    source = getattr(module, "__file__", None) if is_lone_file else None
    return f"{source or policy.__module__}:{policy.__name__}"
