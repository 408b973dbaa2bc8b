"""Every command, under its heading and with an example. Only the one that is called is loaded."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Annotated, Any
lazy from importlib.metadata import version

import typer

from cellsched.cli.validation import skip_trivial_validation

# By heading and module: an example of each command, which begins with its name.
EXAMPLES = {
    "Trying it": {
        "local": ["demo", "up --detach --fake-machines 100", "down"],
        "ui": ["ui --print"],
    },
    "Jobs": {
        "submit": [
            "run --cpu 0.5 --count 4 -- python sweep.py",
            "submit web.yaml --wait",
            "validate web.yaml",
            "schema job > job.schema.json",
        ],
        "jobs": [
            "jobs --label tier=front --watch",
            "status web",
            "tasks web",
            "logs web --task 0 --follow",
            "why web",
            "wait sweep --timeout 1h",
            "stop web",
            "scale web 5",
            "retry sweep",
            "events web",
        ],
        "secret": ["secret set db-pass < password.txt", "secret list", "secret rm db-pass"],
    },
    "Services": {"services": ["rollback web --wait", "endpoints web", "proxy web --listen 8080"]},
    "Research": {
        "lab": [
            "compare --policy batch --policy mine.py:Mine --out results",
            "pack gpus.yaml --policy batch",
            "snapshot cell.json",
        ],
        "schedulers": [
            "scheduler new mine.py",
            "scheduler test mine.py:Mine",
            "scheduler run mine.py:Mine --shadow",
            "scheduler list",
            "scheduler grant mine",
            "scheduler revoke mine",
        ],
    },
    "The cell": {
        "cell": ["machines --watch", "stats --since 10m", "check", "doctor"],
        "services": ["drain host-7 --deadline 30m", "undrain host-7"],
        "quota": [
            "quota set analytics production --cpu 64",
            "quota revoke analytics production",
            "quota weight analytics 2",
            "quota pool matlab 10",
        ],
        "operate": [
            "server --listen 0.0.0.0:7460 --tls-cert cell.pem --tls-key cell.key",
            "agent --label zone=a",
            "db upgrade",
        ],
        "token": [
            "token create ci --team analytics --expires 90d",
            "token list",
            "token revoke ci",
        ],
    },
}


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"cellsched {version('cellsched')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print it.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """A shared-state cluster scheduler."""


def build_app(arguments: Sequence[str]) -> Callable[..., None]:
    commands: dict[str, tuple[str, str, list[str]]] = {}
    for heading, modules in EXAMPLES.items():
        for module, examples in modules.items():
            for example in examples:
                commands.setdefault(example.split()[0], (heading, module, []))[2].append(example)
    called = [name for name in arguments[:1] if name in commands]
    is_plain = os.environ.get("NO_COLOR") or not sys.stdout.isatty()
    app = typer.Typer(
        callback=_root,
        epilog=_epilog("demo"),
        no_args_is_help=True,
        add_completion=not called,
        rich_markup_mode=None if is_plain else "markdown",
        pretty_exceptions_enable=False,
    )
    for name in called or commands:
        _add(app, name, *commands[name])
    return skip_trivial_validation(typer.main.get_command(app))


def _add(app: typer.Typer, name: str, heading: str, module: str, examples: list[str]) -> None:
    found = getattr(import_module(f"cellsched.cli.{module}"), name)
    shown: dict[str, Any] = {"rich_help_panel": heading, "epilog": _epilog(examples[0])}
    if isinstance(found, typer.Typer):
        by_name = {example.split()[1]: example for example in examples}
        for command in found.registered_commands:
            command.epilog = _epilog(by_name[command.name or command.callback.__name__])  # type: ignore[union-attr]
        app.add_typer(found, name=name, no_args_is_help=not found.registered_callback, **shown)
    else:
        # Everything after the program's name belongs to the program, with or without `--`.
        settings = {"allow_interspersed_args": name != "run"}
        app.command(name, context_settings=settings, **shown)(found)


def _epilog(example: str) -> str:
    return f"Example: cellsched {example}"
