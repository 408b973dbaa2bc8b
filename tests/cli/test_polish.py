"""Help, completion, watching, narrow terminals and schemas."""

import json
import os
import re
import shlex
import subprocess

import jsonschema
import pytest
from ruamel.yaml import YAML

from cellsched.cli.app import EXAMPLES, build_app
from tests.commands import PROGRAM, ROOT, cellsched, on_a_terminal


def commands(command, path=()):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from commands(each, (*path, name))


def test_every_help_text_has_an_example_and_every_example_parses():
    known = dict(commands(build_app([])))
    for path, command in known.items():
        assert command.epilog.startswith(" ".join(["Example: cellsched", *path]))
    for example in (e for each in EXAMPLES.values() for group in each.values() for e in group):
        words = shlex.split(example.partition(" <")[0].partition(" >")[0])
        path = tuple(words[:2]) if tuple(words[:2]) in known else tuple(words[:1])
        known[path].make_context(path[-1], words[len(path) :])


@pytest.mark.integration
def test_the_version_and_plain_help_in_a_pipe():
    assert cellsched("--version").stdout.startswith("cellsched 0.")
    assert cellsched("run", "--help").stdout.isascii()


def test_the_shell_completes_commands_and_job_names(client):
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(len(line.split()) - 1)}
        env = os.environ | words | {"_CELLSCHED_COMPLETE": "complete_bash"}
        return cellsched(env=env).stdout.split()

    client.submit({"name": "completed-name", "simulate": "0s"})
    assert complete("cellsched und") == ["undrain"]
    assert complete("cellsched logs completed-") == ["completed-name"]


def test_watch_shows_each_change(client):
    argv = [PROGRAM, "jobs", "--watch", "--label", "watched=yes"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as watcher:
        assert "No jobs" in watcher.stdout.readline()
        client.submit({"name": "appears", "simulate": "0s", "labels": {"watched": "yes"}})
        assert any("appears" in line for line in watcher.stdout)
        watcher.terminate()
    cellsched("jobs", "--watch", "--json", code=2)


def test_tables_fit_the_terminal_and_lose_nothing(client):
    name = "a-very-long-name-" * 3
    client.wait(client.submit({"name": name, "command": "exit 3", "ports": ["http"]}).name)
    for words in (
        "jobs",
        f"tasks {name}",
        f"status {name}",
        "events",
        "machines",
        "stats",
        "quota",
    ):
        narrow = on_a_terminal(*words.split())
        assert max(map(len, narrow.splitlines())) <= 80, narrow
    whole = cellsched("tasks", name).stdout
    wrapped = on_a_terminal("tasks", name, columns=60)
    assert (len(whole.splitlines()), sum(map(str.isalpha, whole))) == (
        2,
        sum(map(str.isalpha, wrapped)),
    )


@pytest.mark.parametrize(
    ("kind", "files", "wrong"),
    [
        ("job", "examples/*.yaml", {"name": "a", "comand": "b"}),
        ("experiment", "examples/experiments/*.yaml", {"cell": {}, "schedulers": {}, "seed": 1}),
    ],
)
@pytest.mark.integration
def test_the_schemas_accept_the_examples_and_refuse_a_typo(kind, files, wrong):
    validator = jsonschema.Draft202012Validator(json.loads(cellsched("schema", kind).stdout))
    paths = list(ROOT.glob(files))
    for document in (each for path in paths for each in YAML(typ="safe").load_all(path)):
        validator.validate(document)
    assert paths
    assert not validator.is_valid(wrong)


@pytest.mark.integration
def test_the_job_schema_knows_the_short_forms():
    job = {"name": "a", "command": "b", "image": "/a.tar", "resources": {"matlab": 1}, "env": None}
    jsonschema.validate([job], json.loads(cellsched("schema", "job").stdout))


@pytest.mark.parametrize("arguments", ["status absent --json", "run --detach --cpu 0 -- true"])
def test_client_commands_import_no_large_library(client, arguments):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = cellsched(*arguments.split(), env=environment, code=2).stderr
    assert "| typer" in imports
    assert not re.findall(r"\| +(pydantic|numpy|sqlalchemy|asyncio|rich)$", imports, re.MULTILINE)
