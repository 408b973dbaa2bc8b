"""compare, pack and snapshot."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated
lazy import asyncio

import typer
lazy from joblib import parallel_config

from cellsched.cellstate.errors import InputError, UnavailableError
from cellsched.cellstate.settings import database_url
from cellsched.cellstate.units import format_seconds
from cellsched.cellstate.words import count_of
from cellsched.cli.local import exit_cleanly_on_signals
from cellsched.cli.options import Json
from cellsched.cli.policy_output import redirect_stdout_to_stderr
from cellsched.cli.printing import print_json, print_rows, say
lazy from cellsched.cellstate.snapshot_file import SavedCell
lazy from cellsched.cellstate.store.deltas import read_whole_cell
lazy from cellsched.lab import packing
lazy from cellsched.lab.results import claim_directory
lazy from cellsched.lab.runner import in_parallel, run_sweep
lazy from cellsched.lab.summary import explain_table, summary_table
lazy from cellsched.lab.sweep import load_sweep
lazy from cellsched.local.live import estimate_seconds, run_live


def compare(
    experiment: Annotated[
        Path | None, typer.Argument(help="By default, the built-in policies under contention.")
    ] = None,
    policy: Annotated[
        list[str] | None, typer.Option(help="Give every scheduler each of these in turn.")
    ] = None,
    duration: Annotated[str | None, typer.Option(help="In place of the experiment's.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="In place of the experiment's.")] = None,
    live: Annotated[
        bool, typer.Option("--live", help="In real time, on PostgreSQL and real processes.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new directory for CSV, figures, report.")
    ] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="By default, one per core.")] = None,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare schedulers by conflicts, waits and packing. Needs no cell."""
    sweep = load_sweep(experiment, policy or (), duration, seeds)
    if live and (dask or workers):
        raise InputError("Live runs go one at a time, on this host. Remove --workers and --dask.")
    if out:
        claim_directory(out)
    with redirect_stdout_to_stderr(), ExitStack() as stack:
        execute = in_parallel(workers)
        if live:
            say(f"In real time, this will take about {format_seconds(estimate_seconds(sweep))}.")
            exit_cleanly_on_signals()
            execute = run_live
        elif dask:
            _use_dask(dask, stack)
        results = run_sweep(sweep, execute, live)

    for note in results.notes:
        say(note)
    if as_json:
        print_json(results.rows)
    else:
        print_rows(summary_table(results.rows))
        say("\n".join([*explain_table(results.rows), "--json has every metric."]))
    if out:
        say(f"The report is in {results.save(out)}.")


def pack(
    experiment: Annotated[
        Path | None, typer.Argument(help="By default, the built-in policies on a mixed workload.")
    ] = None,
    policy: Annotated[
        list[str] | None, typer.Option(help="Give every scheduler each of these in turn.")
    ] = None,
    demand: Annotated[float, typer.Option(help="How many times the cell is asked for.")] = 1.3,
    seeds: Annotated[int | None, typer.Option(min=1, help="In place of the experiment's.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="By default, one per core.")] = None,
    as_json: Json = False,
) -> None:
    """Measure how much of a cell a policy can fill. Needs no cell.

    The experiment's jobs are offered one at a time, shuffled and then repeated at random. Nothing
    ends, and what does not fit is dropped.
    """
    with redirect_stdout_to_stderr():
        rows = packing.pack(experiment, policy or (), demand, seeds, workers)
    if as_json:
        return print_json(rows)

    def percent(estimate: dict[str, float | None]) -> str | None:
        mean, ci95 = estimate["mean"], estimate["ci95"]
        return None if mean is None else f"{mean:.2%}" + (f" ±{100 * ci95:.2f}" if ci95 else "")

    headings = [key.upper().replace("_", " ") for key in (*rows[0]["point"], *packing.METRICS)]
    figures = ([*r["point"].values(), *(percent(r[m]) for m in packing.METRICS)] for r in rows)
    print_rows([headings, *figures])
    return say("Shares of the cell allocated, and of the tasks offered: means, ± 95% intervals.")


def _use_dask(address: str, stack: ExitStack) -> None:
    try:
        from distributed import Client

        stack.enter_context(Client(address, timeout=10))  # type: ignore[no-untyped-call]
    except ImportError:
        raise InputError("--dask needs Dask. Run `pip install distributed`.") from None
    except (OSError, ValueError) as error:
        raise UnavailableError(f"Cannot reach Dask at {address}: {error}. Check it.") from None
    stack.enter_context(parallel_config(backend="dask"))


def snapshot(file: Path) -> None:
    """Save the cell's machines and jobs for `compare`, without commands or environments."""
    saved = SavedCell.of(asyncio.run(read_whole_cell(database_url())))
    saved.write(file)
    sizes = count_of(len(saved.machines), "machine"), count_of(len(saved.jobs), "active job")
    say(f"Saved {' and '.join(sizes)}. Start an experiment from it: cell: {{snapshot: {file}}}")
