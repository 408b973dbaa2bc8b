"""Typer validates values with pydantic, whose import takes as long as the rest of a command."""

from collections.abc import Callable
from functools import partial
from inspect import unwrap
from typing import Any, get_type_hints

from typer import Context


def skip_trivial_validation(command: Any) -> Callable[..., None]:
    """Makes `command` and its subcommands accept strings, flags and defaults as they are."""
    annotations = get_type_hints(unwrap(command.callback)) if command.callback else {}
    for parameter in command.get_params(Context(command)):  # which adds --help
        annotation = None if parameter.callback else annotations.get(parameter.name)
        parameter.process_value = partial(_process_value, parameter, annotation)
    for subcommand in getattr(command, "commands", {}).values():
        skip_trivial_validation(subcommand)
    return command  # type: ignore[no-any-return]


def _process_value(parameter: Any, annotation: object, context: object, value: object) -> object:
    if value is parameter.default and not parameter.required:
        return value
    if isinstance(value, str | bool) and annotation in (type(value), type(value) | None):
        return value
    if isinstance(value, list | tuple) and value and annotation in (list[str], list[str] | None):
        return list(value)
    return type(parameter).process_value(parameter, context, value)
