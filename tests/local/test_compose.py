"""compose.yaml, as far as it can be tried without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from cellsched.agents.state import StateDirectory
from cellsched.agents.supervisor_link import shut_down
from cellsched.cellstate.units import parse_seconds
from cellsched.client import Client
from cellsched.local.process import Process
from tests.clusters import answers, free_port
from tests.commands import PROGRAM, ROOT, cellsched
from tests.hosts import cgroups_or_skip
from tests.waiting import is_alive, until

SECRETS = {"POSTGRES_PASSWORD": "p" * 32, "AGENT_TOKEN": "a" * 32, "SECRET_KEY": "k" * 32}


@pytest.mark.skipif(
    not shutil.which("docker-compose") and not os.environ.get("CI"), reason="needs docker-compose"
)
@pytest.mark.integration
def test_it_is_valid_has_no_default_secret_and_publishes_only_on_loopback():
    def config(secrets):
        argv = ["docker-compose", "--env-file", os.devnull, "config", "--format", "json"]
        env = {"PATH": os.environ["PATH"]} | secrets
        return subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, text=True)

    for missing in SECRETS:
        result = config({name: value for name, value in SECRETS.items() if name != missing})
        assert result.returncode
        assert missing in result.stderr
    services = json.loads(config(SECRETS).stdout)["services"]
    assert [port["host_ip"] for each in services.values() for port in each.get("ports", ())] == [
        "127.0.0.1"
    ]
    assert SECRETS["POSTGRES_PASSWORD"] not in json.dumps(services["agent"])


def test_its_commands_make_a_working_cell(new_database, open_directory):
    """Each service's own command and environment, with only addresses and paths made local."""
    database, address = new_database("template0"), f"127.0.0.1:{free_port()}"
    state = StateDirectory(open_directory / "agent")
    text = re.sub(r"\$\{(\w+):\?.*\}", lambda m: SECRETS[m[1]], (ROOT / "compose.yaml").read_text())
    for theirs, ours in {
        "postgresql://cellsched@postgres/cellsched": database,
        "0.0.0.0:7460": address,
        "server:7460": address,
        "/var/lib/cellsched-agent": str(state.path),
    }.items():
        assert theirs in text
        text = text.replace(theirs, ours)
    services = YAML(typ="safe").load(text)["services"]

    def env(name):
        return {"PATH": f"{Path(PROGRAM).parent}:{os.defpath}"} | services[name]["environment"]

    with ExitStack() as stack:
        cgroups_or_skip(stack)
        for _ in range(2):  # every `compose up` runs it
            subprocess.run(services["migrate"]["command"], env=env("migrate"), check=True)
        state.create()
        processes = {}
        stack.callback(shut_down, state, use_cgroups=True)
        for name in services.keys() - {"postgres", "migrate"}:
            process = Process(name, services[name]["command"], open_directory, env(name))
            processes[name] = process
            stack.callback(process.stop)
            process.start()

        user = [] if os.geteuid() == 0 else ["--run-as", os.geteuid()]
        token = cellsched("token", "create", "me", *user, env=env("server")).stdout.strip()
        client = stack.enter_context(Client(f"http://{address}", token))
        until(lambda: answers(client))
        for kind in ("batch", "service"):
            client.submit({"name": kind, "kind": kind, "command": "env", "resources": {"cpu": 0.1}})
            output = until(lambda: b"".join(each.data for each in client.logs(kind)))  # noqa: B023
            assert SECRETS["AGENT_TOKEN"].encode() not in output

        # Docker signals only the container's first process, and kills the rest when that exits.
        command = "trap 'echo saved; exit' TERM; echo $$; sleep 600 & wait"
        client.submit({"name": "graceful", "command": command, "resources": {"cpu": 0.1}})
        pid = int(until(lambda: list(client.logs("graceful")))[0].data)
        processes["agent"].stop()
        assert not is_alive(pid)
        assert f"{pid}\nsaved\n" in [log.read_text() for log in state.path.glob("logs/*/stdout.0")]
        assert parse_seconds(services["agent"]["stop_grace_period"]) > 300
