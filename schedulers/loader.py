"""Finds a policy by name, entry point, module or file, and builds it."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from cellsched.cellstate.errors import InputError, suggestion
from cellsched.schedulers.policy import Scheduler

ENTRY_POINT_GROUP = "cellsched.schedulers"
_OUR_FOLDERS = ("cellstate", "lab", "local", "schedulers")


def installed_policies() -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}


def default_name(reference: str) -> str:
    """The name that jobs use for a policy: its own, or its class's in lower case."""
    return reference.rpartition(":")[2].lower() if ":" in reference else reference


def load_policy(source: str | type[Scheduler], options: Mapping[str, object]) -> Scheduler:
    policy = find_class(source)
    reference = source if isinstance(source, str) else source.__name__
    try:
        inspect.signature(policy).bind(**options)
    except TypeError as error:
        known = ", ".join(inspect.signature(policy).parameters) or "none"
        raise InputError(f"{reference}: {error}. Its options (--option K=V): {known}.") from None
    try:
        return policy(**options)
    except Exception as error:
        raise InputError(f"{reference} did not start: {describe(error)}") from None


def describe(error: BaseException) -> str:
    """An error in a policy, in one line, with the innermost location in the author's own code."""
    locations = _find_policy_locations(error)
    where = " ({}, line {})".format(*locations[-1]) if locations else ""
    text = f"{type(error).__name__}: {str(error)[:500]}{where}"
    # PostgreSQL stores neither NUL nor half a surrogate pair.
    return text.replace("\0", "").encode(errors="replace").decode()


def _find_policy_locations(error: BaseException) -> list[tuple[str, int]]:
    """The traceback's file names and lines, without those of cellsched and of libraries."""
    ours = tuple(str(Path(__file__).parents[1] / folder) + os.sep for folder in _OUR_FOLDERS)
    locations, policy_package = [], None
    for frame, line_number in traceback.walk_tb(error.__traceback__):
        path = Path(frame.f_code.co_filename)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if str(path).startswith((*ours, "<")) or package in sys.stdlib_module_names:
            continue
        # The outermost frame is the policy's, and its package may be installed like a library.
        policy_package = policy_package or package
        if package == policy_package or not {"site-packages", "dist-packages"} & {*path.parts}:
            locations.append((path.name, line_number))
    return locations


def find_class(reference: str | type[Scheduler]) -> type[Scheduler]:
    if not isinstance(reference, str):
        return reference
    if reference.endswith(".py"):
        raise InputError(f"Name the class too, as in {reference}:MyPolicy.")
    installed = installed_policies() if ":" not in reference else {}
    source, colon, name = installed.get(reference, reference).rpartition(":")
    if not colon:
        raise InputError(
            f'There is no policy "{reference}". {suggestion(reference, installed)} '
            "Give your own as file.py:Class or module:Class."
        )
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"There is no file {source}. Check the path.")
    try:
        module = _import(source)
    except Exception as error:
        raise InputError(f"Cannot load {source}: {describe(error)}") from None

    policies = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Scheduler) and value is not Scheduler
    }
    if name not in policies:
        advice = suggestion(name, policies) if policies else "Define one."
        raise InputError(f'{source} has no subclass of Scheduler named "{name}". {advice}')
    policy = policies[name]
    if all(getattr(policy, m) is getattr(Scheduler, m) for m in ("score", "place", "schedule")):
        raise InputError(f"{name} decides nothing. Define score(), place() or schedule().")
    return policy


def _import(source: str) -> ModuleType:
    # Last on the path, so that a neighbouring file cannot shadow a library.
    directory = str(Path(source).resolve().parent) if source.endswith(".py") else os.getcwd()
    if directory not in sys.path:
        sys.path.append(directory)
    if not source.endswith(".py"):
        return importlib.import_module(source)
    spec = importlib.util.spec_from_file_location(f"policy_{Path(source).stem}", source)
    assert spec
    assert spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
