import os
import subprocess

import pytest

from cellsched.cellstate.errors import CellError
from cellsched.cellstate.sealing import Seal
from cellsched.cellstate.settings import database_url
from cellsched.client import Client, InputError
from tests.cells import execute
from tests.commands import cellsched
from tests.waiting import until

VALUE = "hunter2-é-" + os.urandom(8).hex()


def test_a_secret_reaches_its_task_and_shows_nowhere_else(client, shared_home, tmp_path):
    refusal = cellsched("secret", "set", "db-pass", VALUE, code=2).stderr
    assert ("type the value" in refusal, VALUE in refusal) == (True, False)
    cellsched("secret", "set", "db-pass", input=f"{VALUE}\r\n")
    command = f'printf %s "$PASSWORD" > {tmp_path}/got; echo "it is $PASSWORD" >&2; sleep 600'
    client.submit({"name": "user", "command": command, "secrets": {"PASSWORD": "db-pass"}})
    until(lambda: list(client.logs("user")))
    assert (tmp_path / "got").read_text() == VALUE
    assert "uses secret" in cellsched("secret", "rm", "db-pass", code=2).stderr

    cellsched("snapshot", tmp_path / "cell.json")
    listings = ["secret list", "jobs", "status user", "tasks user", "why user", "events"]
    shown = [cellsched(*words.split(), "--json").stdout for words in listings]
    shown += [(tmp_path / "cell.json").read_bytes()]
    client.wait(client.stop("user").name)
    for (table,) in execute(database_url(), "SELECT relname FROM pg_stat_user_tables"):
        shown += execute(database_url(), f"SELECT t::text FROM {table} AS t")
    mark = VALUE[-16:]
    assert not [each for each in shown if mark in str(each) or mark.encode().hex() in str(each)]
    holders = subprocess.run(["grep", "-rlD", "skip", mark, shared_home], capture_output=True)
    assert [line.rpartition(b"/")[2] for line in holders.stdout.split()] == [b"stderr.0"]
    cellsched("secret", "rm", "db-pass")


def test_a_team_cannot_use_anothers_secret(client):
    client.set_secret("ours", "x")
    token = cellsched("token", "create", "outsider", "--team", "outside").stdout.strip()
    with Client(token=token) as other:
        assert other.secrets() == []
        with pytest.raises(InputError, match="fills A from a secret"):
            other.submit({"name": "thief", "command": "env", "secrets": {"A": "ours"}})


def test_a_task_does_not_start_without_its_secret(client, tmp_path):
    client.set_secret("brief", "x")
    gate = {"name": "gate", "command": f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"}
    user = {"name": "late", "command": ":", "secrets": {"A": "brief"}, "after": "gate"}
    client.submit_many([gate, user])
    client.remove_secret("brief", force=True)
    (tmp_path / "go").touch()
    assert "is gone" in client.wait("late").failure


def test_a_sealed_value_opens_only_under_its_key_team_and_name():
    seal, other = Seal("k" * 32), Seal("l" * 32)
    sealed = seal.close("team", "name", VALUE)
    assert seal.open("team", "name", sealed) == VALUE
    for opener, *where in ((other, "team", "name"), (seal, "x", "name"), (Seal(None), "a", "b")):
        with pytest.raises(CellError, match="CELLSCHED_SECRET_KEY"):
            opener.open(*where, sealed)
