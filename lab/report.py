"""`--out DIR`: the results as files, with all that is needed to repeat them."""

import base64
import csv
import json
import platform
from collections.abc import Iterable, Sequence
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any

import matplotlib

from cellsched.lab.figures import STYLE, figures
from cellsched.lab.repeating import MANIFEST_FILE, SETTINGS_FILE, portable
from cellsched.lab.results import Results, claim_directory
from cellsched.lab.summary import explain_table, summary_table

_CAPTIONS = {
    "conflict_fraction": "Transactions that lost a claim to a race, for each that did not.",
    "busyness": "The share of its time that a replica spends deciding. Near 1 it is saturated.",
    "wait_seconds": "From a job's submission to the start of the first attempt to place it.",
    "placed_seconds": "From a job's submission until its last task has found room.",
    "bounded_slowdown": "From a job's submission to its end, over its run time or 10 s.",
    "packing": "The share of free CPU that tasks of half a machine could use, over time.",
    "losses": "Who lost to whom. The winner is whoever last placed a task on the machine.",
}
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
figure { margin: 1.5rem 0 2.5rem } img { max-width: 100%; zoom: 1.25 }
figcaption, p { color: #4d4d4d } h2 { margin-top: 2.5rem }
.scroll, pre { overflow-x: auto } pre { background: #f5f5f5; padding: 1rem; font-size: 13px }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .2rem 1.1rem .2rem 0; text-align: left; white-space: nowrap;
         border-bottom: 1px solid #e6e6e6 }
"""


def save(results: Results, directory: Path) -> Path:
    claim_directory(directory)
    rows, per_seed = results.rows, results.per_seed
    settings = _json(portable(results.sweep.settings, results.sweep.directory))
    manifest = {
        "mode": "live" if results.is_live else "simulated",
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("cellsched", "numpy")},
        "sha256": results.files,
        "notes": results.notes,
    }
    for name, text in (
        (SETTINGS_FILE, settings),
        (MANIFEST_FILE, _json(manifest)),
        ("summary.json", _json(rows)),
    ):
        (directory / name).write_text(text, "utf-8")
    with (directory / "runs.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        for line in (per_seed[0], *(row.values() for row in per_seed)):
            writer.writerow(map(_inert, line))

    pictures = []
    with matplotlib.rc_context(STYLE):
        for name, figure in figures(rows):
            figure.savefig(directory / f"{name}.png", dpi=200)
            figure.savefig(svg := directory / f"{name}.svg", metadata={"Date": None})
            pictures.append(
                f'<figure><img alt="{name}" src="data:image/svg+xml;base64,'
                f'{base64.b64encode(svg.read_bytes()).decode()}">'
                f"<figcaption>{_CAPTIONS[name]}</figcaption></figure>"
            )

    notes = [*explain_table(rows), *results.notes]
    repeat = f"cellsched compare {SETTINGS_FILE}{' --live' if results.is_live else ''}"
    page = f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Scheduler comparison</title><style>{_CSS}</style>
<h1>Scheduler comparison</h1>
<p>{"Live" if results.is_live else "Simulated"} runs. {escape(" ".join(notes))}</p>
{"".join(pictures)}
<h2>Results</h2><div class="scroll">{_table(summary_table(rows))}</div>
<h2>To repeat it</h2><p>Run <code>{repeat}</code>, with these settings, versions and files.</p>
<pre>{escape(settings)}</pre><pre>{escape(_json(manifest))}</pre></html>
"""
    (report := directory / "report.html").write_text(page, "utf-8")
    return report


def _json(data: object) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False, default=str) + "\n"


def _inert(value: Any) -> Any:
    """A spreadsheet must not take text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def _table(lines: Sequence[Sequence[str]]) -> str:
    def row(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f"<table>{row('th', lines[0])}{''.join(row('td', line) for line in lines[1:])}</table>"
