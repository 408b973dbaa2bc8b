"""Who may do what."""

import pytest
from starlette.routing import Mount
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from cellsched.cellstate.access import Role
from cellsched.cellstate.settings import server_address
from cellsched.cellstate.wire import AGENT_PATH
from cellsched.client import AccessError, Client, InputError, NotFoundError, UnavailableError
from cellsched.server import app
from cellsched.server.services import Services, Settings
from tests.clusters import answers, free_port
from tests.commands import PROGRAM, cellsched, cellsched_json
from tests.replicas import certificate
from tests.requests import request
from tests.waiting import is_alive, pid_in, until

READERS = {"read-only", "member", "admin"}
WRITERS = {"member", "admin"}
ANYONE = {*READERS, "agent", "stranger", "nobody"}
ALLOWED = {
    "GET /openapi.json": ANYONE,
    "GET /healthz": ANYONE,
    "GET /readyz": ANYONE,
    "WEBSOCKET /v1/agent": {"agent"},
    "GET /": ANYONE,  # it leads to an empty page
    "GET /ui": ANYONE,  # it leads to an empty page
    "GET /metrics": READERS,
    "POST /v1/sign-in-codes": READERS,
    "GET /v1/check": READERS,
    "GET /v1/endpoints": READERS,
    "GET /v1/events": READERS,
    "GET /v1/machines": READERS,
    "GET /v1/quotas": READERS,
    "GET /v1/schedulers": READERS,
    "GET /v1/stats": READERS,
    "GET /v1/secrets": READERS,
    "PUT /v1/secrets/{name}": WRITERS,
    "DELETE /v1/secrets/{name}": WRITERS,
    "GET /v1/drains/{machine:path}": {"admin"},
    "POST /v1/drains/{machine:path}": {"admin"},
    "DELETE /v1/drains/{machine:path}": {"admin"},
    "GET /v1/jobs": READERS,
    "POST /v1/jobs": WRITERS,
    "POST /v1/dry-run": WRITERS,
    "POST /v1/stop": WRITERS,
    "GET /v1/jobs/{name}": READERS,
    "GET /v1/jobs/{name}/why": READERS,
    "GET /v1/jobs/{name}/events": READERS,
    "GET /v1/jobs/{name}/tasks": READERS,
    "GET /v1/jobs/{name}/tasks/{index}/attempts/{attempt}/{stream}": READERS,
    "POST /v1/jobs/{name}/stop": WRITERS,
    "POST /v1/jobs/{name}/retry": WRITERS,
    "POST /v1/jobs/{name}/rollback": WRITERS,
    "POST /v1/jobs/{name}/scale": WRITERS,
}
EXAMPLE = {"{name}": "probe", "{machine:path}": "none", "{index}": "0", "{attempt}": "1"}


def endpoints(routes):
    for route in routes:
        if inner := getattr(route, "original_router", None):
            yield from endpoints(inner.routes)
        elif not isinstance(route, Mount):  # the pages have tests of their own
            methods = getattr(route, "methods", None) or {"WEBSOCKET"}
            yield from (f"{method} {route.path}" for method in methods - {"HEAD"})


def status_of(endpoint, token):
    method, path = endpoint.replace("{stream}", "stdout").split()
    for name, value in EXAMPLE.items():
        path = path.replace(name, value)
    if method != "WEBSOCKET":
        return request(path, method, token=token)[0]
    url = server_address()[0][0].replace("http", "ws") + AGENT_PATH
    try:
        with connect(url, additional_headers={"Authorization": f"Bearer {token}"}, proxy=None):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


def new_token(name, *options):
    return cellsched("token", "create", name, "--replace", *options).stdout.strip()


def is_refused(client):
    try:
        client.jobs()
    except AccessError:
        return True
    return False


def test_every_endpoint_is_listed():
    assert set(endpoints(app.create_app(Services(None, Settings(""))).routes)) == ALLOWED.keys()


def test_every_endpoint_with_every_role(client):
    tokens = {role: new_token(role, "--role", role) for role in Role}
    tokens |= {"stranger": "guess", "nobody": None}
    client.wait(client.submit({"name": "probe", "command": ":"}).name)
    statuses = {e: {who: status_of(e, token) for who, token in tokens.items()} for e in ALLOWED}
    assert max(max(each.values()) for each in statuses.values()) < 500
    admitted = {
        endpoint: {who for who, status in each.items() if status not in (401, 403)}
        for endpoint, each in statuses.items()
    }
    assert admitted == ALLOWED


def test_no_route_reaches_another_teams_job(client):
    outsider = new_token("outsider", "--team", "other")
    client.submit({"name": "probe", "simulate": "1h"})
    client.set_secret("probe", "x")
    for endpoint in ALLOWED:
        if "{name}" in endpoint and not endpoint.startswith("PUT"):
            assert status_of(endpoint, outsider) == 404, endpoint
    with Client(token=outsider) as other:
        assert other.jobs() == other.secrets() == other.endpoints() == []
        assert "probe" not in str(other.events())
    with pytest.raises(AccessError, match="admin"):
        Client(token=outsider, team="default").status("probe")


def test_an_admin_may_act_for_any_team_and_each_change_names_its_author(client):
    with Client(token=new_token("author", "--team", "writers")) as author:
        author.submit({"name": "draft", "simulate": "1h"})
        author.scale("draft", 2)
        author.set_secret("pen", "x")
        with pytest.raises(NotFoundError):
            client.stop("draft")
        Client(team="writers").stop("draft")
        with pytest.raises(InputError):
            author.scale("draft", 3)
        assert "Warning" not in cellsched("quota", "weight", "writers", "1").stderr
        changes = [(event.event, event.by) for event in author.events() if event.by]
    assert changes[-5:-1] == [
        ("job_submitted", "author"),
        ("scale", "author"),
        ("secret_set", "author"),
        ("stop", "local-owner"),
    ]
    assert changes[-1][1].endswith(" as cellsched")
    assert 'no token is of team "writer"' in cellsched("quota", "weight", "writer", "1").stderr


def test_a_token_ends_when_it_is_revoked_or_expires(client):
    secrets = new_token("revoked"), new_token("brief", "--expires", "3s")
    revoked, brief = (Client(token=secret) for secret in secrets)
    assert not is_refused(revoked)
    listed = cellsched_json("token", "list")
    assert not any(secret in str(listed) for secret in secrets)
    assert [each["name"] for each in listed if each["expires_at"]] == ["brief"]
    cellsched("token", "revoke", "revoked")
    until(lambda: is_refused(revoked) and is_refused(brief))


def test_an_agent_is_held_to_its_machine_and_cut_off_with_its_token(cluster):
    cluster.server(), cluster.scheduler()
    cluster.agent_token = cluster.token("pinned", role=Role.AGENT, machine="mine")
    impostor, agent = cluster.agent("theirs"), cluster.agent("mine")
    until(lambda: not impostor.is_running())
    assert 'for machine "mine"' in impostor.last_words()
    mark = cluster.directory / "pid"
    cluster.client.submit({"name": "task", "command": f"echo $$ > {mark}; exec sleep 600"})
    pid = pid_in(mark)

    cellsched("token", "revoke", "pinned", env=cluster.env())
    until(lambda: not agent.is_running())
    assert "refused the token" in agent.last_words()
    assert [(each.name, each.state) for each in cluster.client.machines()] == [("mine", "away")]
    assert is_alive(pid)


def test_a_token_past_its_rate_is_refused_and_others_are_not(cluster):
    cluster.server("--rate-limit=2")
    hasty = cluster.enter_context(Client(cluster.url, cluster.token("hasty"), retry_seconds=0))
    with pytest.raises(UnavailableError, match="2 requests a second"):
        [hasty.jobs() for _ in range(1000)]
    assert cluster.client.jobs() == []


def test_plain_http_stays_on_loopback(cluster):
    result = cellsched("server", "--listen", f"0.0.0.0:{free_port()}", env=cluster.env(), code=2)
    assert "--tls-cert" in result.stderr
    result = cellsched("server", "--listen=127.0.0.1:0", "--tls-cert=/", env=cluster.env(), code=2)
    assert "PEM" in result.stderr


def test_tls_is_verified_by_clients_and_agents(cluster, monkeypatch):
    address = cluster.url.removeprefix("http://")
    pem, other = (certificate(cluster.directory, "127.0.0.1") for _ in range(2))
    cluster.url = f"https://{address}"
    server = cluster.start("server", PROGRAM, "server", "--listen", address, "--tls-cert", str(pem))
    until(lambda: "listening" in server.log_path.read_text())
    assert "not trusted" in cellsched("jobs", env=cluster.env(), code=1).stderr
    monkeypatch.setenv("CELLSCHED_CA_CERT", str(other))
    wary = cluster.agent("wary")
    until(lambda: "not trusted" in wary.log_path.read_text())

    monkeypatch.setenv("CELLSCHED_CA_CERT", str(pem))
    misnamed = cluster.env() | {"CELLSCHED_URL": cluster.url.replace("127.0.0.1", "localhost")}
    assert "not trusted" in cellsched("jobs", env=misnamed, code=1).stderr
    cluster.agent(), cluster.scheduler()
    until(lambda: cellsched_json("machines", env=cluster.env()))
    assert cellsched("run", "--", "echo", "hi", env=cluster.env()).stdout == "hi\n"
    assert not answers(cluster.client)  # it speaks plain HTTP
