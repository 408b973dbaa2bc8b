"""The commands under `scheduler`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.names import checked_name
from cellsched.cellstate.records import FALLBACKS, HOME_BIAS, SAMPLE_MACHINES, Commit, Conflicts
from cellsched.cellstate.settings import database_url
from cellsched.cli.operate import run_daemon
from cellsched.cli.options import Json, pairs, seconds
from cellsched.cli.policy_output import redirect_stdout_to_stderr
from cellsched.cli.printing import print_json, say, show
from cellsched.cli.watching import watchable
from cellsched.client import Client
lazy from cellsched.cellstate.store.admin import admin_transaction
lazy from cellsched.cellstate.store.database import with_login
lazy from cellsched.schedulers.loader import default_name, find_class, load_policy
lazy from cellsched.schedulers.properties import check_policy
lazy from cellsched.schedulers.runtime import Runtime, Settings
lazy from cellsched.schedulers.scaffold import create_policy
lazy from cellsched.schedulers.shadow import Shadow
lazy from cellsched.transactions import scheduler_roles

scheduler = typer.Typer(name="scheduler", description="Write, test, run and list schedulers.")

Policy = Annotated[
    str, typer.Argument(help="A built-in or entry-point name, file.py:Class or module:Class.")
]
Options = Annotated[
    list[str] | None, typer.Option(metavar="K=V", help="A keyword for its constructor.")
]


@scheduler.command()
def run(
    policy: Policy,
    name: Annotated[
        str | None,
        typer.Option(help="What jobs call it; by default POLICY, or its class in lower case."),
    ] = None,
    option: Options = None,
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Plan the jobs of --name (batch), and commit nothing.")
    ] = False,
    conflicts: Annotated[
        Conflicts, typer.Option(help="Lose a claim if it no longer fits, or on any change.")
    ] = Conflicts.FIT,
    commit: Annotated[
        Commit, typer.Option(help="Keep the claims that pass, or all of a job's or none.")
    ] = Commit.INCREMENTAL,
    sample: Annotated[
        int, typer.Option(min=0, help="How many machines to try before the whole cell; 0 is all.")
    ] = SAMPLE_MACHINES,
    home_bias: Annotated[
        float, typer.Option(min=0, max=1, help="How much a replica favours its own machines.")
    ] = HOME_BIAS,
    fallbacks: Annotated[
        int, typer.Option(min=0, max=16, help="Spare machines for claims that lose a race.")
    ] = FALLBACKS,
    repair: Annotated[
        bool, typer.Option(help="Just before the commit, move the claims that no longer fit.")
    ] = True,
    time_limit: Annotated[
        str, typer.Option(metavar="DURATION", help="Interrupt a policy that takes longer.")
    ] = "2m",
    seed: Annotated[int | None, typer.Option(min=0, help="For `context.rng`.")] = None,
) -> None:
    """Run a scheduler. Start the same command again for another replica."""
    instance = load_policy(policy, _keywords(option))
    name = ("batch" if shadow else default_name(policy)) if name is None else name
    checked_name(name, f'--name: "{name}"')
    if shadow and conflicts is Conflicts.VERSION:
        raise InputError("The real placement of a job moves versions too. Use --conflicts fit.")
    shown = f"{default_name(policy)} (shadow of {name})" if shadow else name
    limit = seconds("--time-limit", time_limit)
    techniques = sample, home_bias, repair, fallbacks
    settings = Settings(shown, policy, conflicts, commit, limit, seed, *techniques)
    runtime = Shadow(instance, settings, of=name) if shadow else Runtime(instance, settings)
    url = database_url()
    run_daemon(lambda: runtime.run(url), graceful=False)


@scheduler.command()
def new(file: Path) -> None:
    """Write a policy and its test, to start from."""
    policy, test_file = create_policy(file)
    say(f"Wrote {file} and {test_file}. Next:")
    for step in (
        f"pytest {test_file}",
        f"cellsched scheduler test {policy}",
        f"cellsched compare --policy {policy} --policy batch",
        f"cellsched scheduler run {policy}",
    ):
        say(f"  {step}")


@scheduler.command("test")
def try_out(
    policy: Policy,
    option: Options = None,
    seed: Annotated[int, typer.Option(help="For the random cells.")] = 0,
    as_json: Json = False,
) -> None:
    """Try a policy on random cells, and show the smallest on which it goes wrong."""
    with redirect_stdout_to_stderr():
        found, keywords = find_class(policy), _keywords(option)
        load_policy(found, keywords)
        findings = check_policy(lambda: load_policy(found, keywords), seed)
    if as_json:
        print_json(findings)
    for each in () if as_json else findings:
        print(f"{'FAILED' if each.failure else 'ok':8}{each.property}")
        if each.failure:
            print(f"{'':8}{each.failure}\n{'':8}on: {each.cell}")
    if any(each.failure for each in findings):
        raise CellError(
            "The policy failed. run, machine and job are in cellsched.schedulers.testing."
        )


def _keywords(options: list[str] | None) -> dict[str, object]:
    return {key: _typed(text) for key, text in pairs("--option", options).items()}


def _typed(text: str) -> object:
    """Numbers, booleans, lists and maps are written as in JSON. Anything else is text."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


@scheduler.command("list")
@watchable
def list_schedulers(as_json: Json = False) -> None:
    """List the schedulers that run, and those that jobs are waiting for."""
    show(
        Client().schedulers(),
        {
            "NAME": lambda each: each.name,
            "POLICY": lambda each: each.policy,
            "REPLICAS": lambda each: each.replicas,
            "WAITING JOBS": lambda each: each.waiting_jobs,
            "ERRORS": lambda each: each.errors,
            "LAST ERROR": lambda each: each.last_error or "",
        },
        as_json,
        empty="No scheduler is running. Start one with: cellsched scheduler run batch",
    )


@scheduler.command()
def grant(name: str, as_json: Json = False) -> None:
    """Print a database URL that can read the cell and act as this scheduler, and nothing else."""
    with admin_transaction(url := database_url()) as connection:
        url = with_login(url, *scheduler_roles.grant(connection, checked_name(name)))
    print_json({"name": name, "url": url}) if as_json else print(url)


@scheduler.command()
def revoke(name: str) -> None:
    """Drop the database role that `grant` made, and end its connections."""
    with admin_transaction(database_url()) as connection:
        scheduler_roles.revoke(connection, name)
    say(f'Revoked the role of scheduler "{name}".')
