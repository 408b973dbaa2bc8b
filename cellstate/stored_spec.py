"""A job's spec as the database stores it, in a form that adding a job key does not change.

A stored spec has every key of format 1, and a later key only where it differs from its default. So
a job file keeps its stored form, and a service its revision, in every release. For the same reason,
changing the default of a later key needs a migration.
"""

from collections.abc import Iterator
from copy import copy
from functools import cache
from typing import Any, get_args

from pydantic_core import to_jsonable_python

from cellsched.cellstate.spec import JobSpec
from cellsched.cellstate.validation import Model

type KeyPath = tuple[str, ...]

_FORMAT_1_KEYS = """
    name kind command simulate_seconds count priority scheduler env workdir labels constraints
    prefer spread max_per gang at_most_once within ports retries timeout_seconds grace_seconds
    max_processes hints secrets volumes max_running after cron timezone overlap
    resources resources.cpu_millis resources.memory_bytes resources.disk_bytes
    resources.gpu_millis resources.counters
    image image.source image.sha256
    health health.http health.port health.command health.interval_seconds health.timeout_seconds
    health.failures health.start_seconds
    update update.max_unavailable update.deadline_seconds update.on_failure update.settle_seconds
    update.linger_seconds
"""
_SERVER_KEYS = frozenset({"update"})
"""Top-level keys that no agent implements. Any other later key is a capability."""


def encode_spec(spec: JobSpec) -> dict[str, Any]:
    stored = spec.model_dump(mode="json", exclude_none=True)
    capabilities = []
    for path, default in _list_later_keys(type(spec)):
        if (section := _find_section(stored, path)) is None:
            continue
        # An explicit null is kept where it overrides a default.
        if section.setdefault(path[-1], None) == default:
            del section[path[-1]]
        elif path[0] not in _SERVER_KEYS and spec.command:
            capabilities.append(".".join(path))
    if capabilities:
        stored["required_capabilities"] = sorted(capabilities)
    return stored


def list_capabilities(spec: JobSpec) -> tuple[str, ...]:
    """The keys of `spec` that an older agent would ignore."""
    if _list_later_fields(type(spec)).isdisjoint(spec.model_fields_set):
        return ()
    return tuple(encode_spec(spec).get("required_capabilities", ()))


def fill_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """Adds each missing key that has a default, in place. Call it on every spec that is read."""
    for path, default in _list_defaults(JobSpec):
        if default is not None and (section := _find_section(stored, path)) is not None:
            section.setdefault(path[-1], copy(default))
    return stored


def _find_section(stored: dict[str, Any], path: KeyPath) -> dict[str, Any] | None:
    section: Any = stored
    for key in path[:-1]:
        if (section := section.get(key)) is None:
            break
    return section  # type: ignore[no-any-return]


@cache
def _list_defaults(model: type[Model]) -> list[tuple[KeyPath, Any]]:
    """Each section comes before its keys."""
    return list(_walk_defaults(model, ()))


@cache
def _list_later_keys(model: type[Model]) -> list[tuple[KeyPath, Any]]:
    """Each section comes after its keys, so that it is omitted once it is empty."""
    format_1 = {tuple(key.split(".")) for key in _FORMAT_1_KEYS.split()}
    return [entry for entry in reversed(_list_defaults(model)) if entry[0] not in format_1]


@cache
def _list_later_fields(model: type[Model]) -> set[str]:
    return {path[0] for path, _ in _list_later_keys(model)}


def _walk_defaults(model: type[Model], prefix: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for name, field in model.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        yield (*prefix, name), {} if isinstance(default, Model) else to_jsonable_python(default)
        for member in (field.annotation, *get_args(field.annotation)):
            if isinstance(member, type) and issubclass(member, Model):
                yield from _walk_defaults(member, (*prefix, name))
