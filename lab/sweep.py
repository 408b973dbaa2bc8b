"""From an experiment file and the command line's overrides to the points that will be run."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cellsched.cellstate.errors import InputError, suggestion
from cellsched.cellstate.validation import explain
from cellsched.cellstate.yamlfile import Entry, read_entries
from cellsched.lab.experiment import Experiment, anchor_policy
from cellsched.lab.repeating import SETTINGS_FILE, Hashes, relocated, saved_hashes
from cellsched.schedulers import Scheduler

POINTS_MAX = 10_000

Source = str | Path | Mapping[str, Any] | None
Policy = str | type[Scheduler]

DEFAULT: dict[str, Any] = {
    "cell": {"machines": 200, "cpu": 16, "memory": "64Gi"},
    "workloads": {
        "batch": {
            "interarrival": "1s",
            "tasks": 8,
            "duration": "80s",
            "cpu": {"choice": [1, 2, 4]},
            "memory": "4Gi",
        },
        "service": {
            "interarrival": "20s",
            "tasks": 5,
            "duration": "10m",
            "cpu": 4,
            "memory": "16Gi",
        },
    },
    "schedulers": {"batch": {"replicas": 4, "job_time": "0.5s"}, "service": {"job_time": "2s"}},
    "duration": "40m",
    "warmup": "10m",
    "seeds": 5,
    "sweep": {"policy": ["random-fit", "batch", "service"]},
}


@dataclass(frozen=True)
class Point:
    values: dict[str, Any]
    """The swept keys and their values here."""
    experiment: Experiment


@dataclass(frozen=True)
class Sweep:
    settings: dict[str, Any]
    """The experiment as written, with the overrides applied."""
    directory: Path
    """What its paths are relative to."""
    points: list[Point]
    saved_hashes: Hashes
    """Of its files when it was run before, if it was saved with results."""


def load_sweep(
    source: Source = None,
    policies: Sequence[Policy] = (),
    duration: str | None = None,
    seeds: int | None = None,
) -> Sweep:
    entry = _read(Path(source)) if isinstance(source, str | Path) else None
    directory = (entry.path.parent if entry else Path()).resolve()
    written: Any = entry.content if entry else DEFAULT if source is None else source
    hashes = saved_hashes(entry.path) if entry else {}
    settings = _copy(relocated(written, directory) if hashes else written)
    if source is None and duration:
        del settings["warmup"]
    swept = settings["sweep"] = settings.get("sweep") or {}
    if not isinstance(swept, dict) or not all(isinstance(v, list) and v for v in swept.values()):
        raise InputError(f"{_place(entry, 'sweep')}give each key of the sweep a list of values.")
    for key, value in {"duration": duration, "seeds": seeds}.items():
        if value is not None:
            settings[key] = value
            swept.pop(key, None)
    if policies:
        policies = [policies] if isinstance(policies, str) else policies
        if any(key.endswith(".policy") for key in swept):
            raise InputError("The experiment already sweeps a policy. Remove that, or --policy.")
        swept["policy"] = [anchor_policy(policy, Path()) for policy in policies]
    if math.prod(map(len, swept.values())) > POINTS_MAX:
        raise InputError(f"The sweep has more than {POINTS_MAX:,} points. Shorten its lists.")

    labels = {key: _labels(key, values) for key, values in swept.items()}
    points = []
    for picks in itertools.product(*(range(len(values)) for values in swept.values())):
        chosen = dict(zip(swept, picks, strict=True))
        document = _copy(settings)
        if "policy" in chosen:
            _set_policy(document, swept["policy"][chosen["policy"]], directory)
        for key, pick in chosen.items():
            if key != "policy":
                _assign(document, key, swept[key][pick], _place(entry, "sweep", key))
        try:
            experiment = Experiment.model_validate(document, context=directory)
        except ValidationError as invalid:
            location, message = explain(invalid)
            path = ".".join(map(str, location))
            culprit = next((key for key in swept if f"{path}.".startswith(f"{key}.")), None)
            place = _place(entry, *(("sweep", culprit) if culprit else location))
            raise InputError(place + message.replace(".choice.0:", ":")) from None
        points.append(Point({key: labels[key][pick] for key, pick in chosen.items()}, experiment))
    return Sweep(settings, directory, points, hashes)


def _read(path: Path) -> Entry:
    entries = read_entries(path / SETTINGS_FILE if path.is_dir() else path)
    if len(entries) != 1 or not isinstance(entries[0].content, dict):
        raise InputError(f"{path} must hold one experiment, with a cell, workloads and schedulers.")
    return entries[0]


def _place(entry: Entry | None, *location: int | str) -> str:
    return f"{entry.place_of(location)}: " if entry else ""


def _copy(value: Any) -> Any:
    """Unlike `deepcopy`, this parts what a YAML alias shares, so a sweep changes one place only."""
    if isinstance(value, Mapping):
        return {key: _copy(each) for key, each in value.items()}
    return [_copy(each) for each in value] if isinstance(value, list | tuple) else value


def _set_policy(document: dict[str, Any], policy: Policy, directory: Path) -> None:
    schedulers = document.get("schedulers")
    for name, spec in schedulers.items() if isinstance(schedulers, dict) else ():
        if isinstance(spec := spec or {}, dict):
            # Options that were written for one policy mean nothing to another.
            own, new = (
                anchor_policy(each, directory) for each in (spec.get("policy", policy), policy)
            )
            options = spec.get("options") if own == new else None
            document["schedulers"][name] = spec | {"policy": policy, "options": options}


def _assign(section: Any, key: str, value: Any, place: str, depth: int = 0) -> None:
    parts = key.split(".")
    part, parent = parts[depth], parts[depth - 1]
    names: list[Any] = list(range(len(section)) if isinstance(section, list) else [])
    if isinstance(section, dict):
        names = list(section)
        if depth == 1 and parent in ("schedulers", "workloads") and part not in (*names, "*"):
            raise InputError(f'{place}"{key}" names no {parent[:-1]}. {suggestion(part, names)}')
        names = names if part == "*" else [part]
    if not (names := [name for name in names if part in ("*", str(name))]):
        raise InputError(f'{place}"{key}" matches nothing under "{parent}". Check each part of it.')
    for name in names:
        if depth == len(parts) - 1:
            section[name] = _copy(value)
        else:
            section[name] = (
                section.get(name) if isinstance(section, dict) else section[name]
            ) or {}
            _assign(section[name], key, value, place, depth + 1)


def _labels(key: str, values: list[Any]) -> list[Any]:
    """How each value appears in the results: briefly, and as a number if it is one."""

    def label(value: Any) -> Any:
        if isinstance(value, type):
            return value.__name__
        if isinstance(value, str) and key.endswith("policy"):
            return value.rpartition("/")[2]
        if isinstance(value, str) and value.replace(".", "", 1).isdecimal():
            return float(value) if "." in value else int(value)
        return json.dumps(value) if isinstance(value, dict | list) else value

    labels = [label(value) for value in values]
    if len(set(labels)) < len(labels):
        raise InputError(
            f'Two values of "{key}" would be reported under one name. Remove or rename one.'
        )
    return labels
