"""Who may see and do what in the web view, and what it makes of bad input."""

import json
import os
import re

import pytest

from cellsched.cellstate.access import Identity, Role
from cellsched.cellstate.settings import server_address
from cellsched.client import Client
from cellsched.transactions import tokens
from tests.cells import execute
from tests.commands import cellsched
from tests.waiting import until
from tests.web.browsers import Visitor, request, sign_in


async def test_each_role_sees_and_changes_what_the_api_lets_it(cell, served):
    machine = await cell.machine("rack/1", passive=True)
    for name, team in {"ours": "default", "theirs": "red"}.items():
        await cell.place(await cell.job(name, team=team, simulate="1h"), (0, machine))
    reader, member, admin = (
        Visitor(served.url, served.token(role, role=role))
        for role in (Role.READ_ONLY, Role.MEMBER, Role.ADMIN)
    )

    assert member.call("/calls/drains/rack%2F1", {}).status == 403
    assert admin.call("/calls/drains/rack%2F1", {}).status == 200
    for path in ("/", "/jobs", "/jobs/ours", "/jobs/ours/events", "/machines/rack%2F1"):
        page = member.get(path)
        assert page.status == 200
        assert "theirs" not in page.text
    assert "Another team" in page.text
    assert 'href="/ui/jobs/theirs?team=red"' in admin.get("/machines/rack%2F1").text
    assert member.get("/jobs/theirs").status == 404
    assert member.get("/jobs/theirs?team=red").status == 403
    assert member.call("/calls/jobs/theirs/stop?team=red").status == 403

    assert "/calls/jobs" not in reader.get("/jobs/ours").text
    assert reader.call("/calls/jobs/ours/stop").status == 403
    assert (await cell.status("ours")).state == "running"
    assert "/calls/jobs/theirs/stop?team=red" in admin.get("/jobs/theirs?team=red").text
    assert admin.call("/calls/jobs/theirs/stop?team=red").status == 200
    stops = execute(cell.url, "SELECT actor, team, job FROM action WHERE kind = 'stop'")
    assert stops == [("admin", "red", "theirs")]
    with Client(served.url, served.token("operator", role=Role.ADMIN), "red") as operator:
        assert "/ui/sign-in?team=red#" in operator.sign_in_link()
    assert sign_in(served.url, token=served.agent_token).status == 403


def test_sessions_and_codes_end(cell, served):
    url, token = served.url, served.token("reader", role=Role.READ_ONLY)
    with Client(url, token) as reader:
        used, expired, revoked = (reader.sign_in_link().partition("#")[2] for _ in range(3))
    first, second, third = (Visitor(url, token) for _ in range(3))
    assert request(f"{url}/ui/", Cellsched_Session=used).status == 401
    assert sign_in(url, code=first.session).status == 401
    assert [sign_in(url, code=used).status for _ in range(2)] == [200, 401]

    first.call("/calls/session", method="DELETE")
    for each in (expired, second.session):
        execute(
            cell.url,
            f"UPDATE browser_session SET expires_at = now() WHERE digest = sha256('{each}')",
        )
    assert sign_in(url, code=expired).status == 401
    assert [each.get("/").status for each in (first, second, third)] == [401, 401, 200]

    cell.administer(tokens.revoke, "reader")
    assert third.get("/").status == 401
    cell.administer(tokens.create, Identity("reader"), token)
    assert third.get("/").status == sign_in(url, code=revoked).status == 401

    fourth = Visitor(url, served.user_token)
    execute(cell.url, "UPDATE token SET expires_at = now() WHERE name = 'user'")
    until(lambda: fourth.get("/").status == 401)
    execute(cell.url, "UPDATE token SET expires_at = NULL")
    until(lambda: fourth.get("/").status == 200)


async def test_in_a_large_cell_why_leaves_evictions_to_the_command(cell, served):
    machine = await cell.machine(passive=True)
    await cell.place(await cell.job("holder", cpu=4, simulate="1h"), (0, machine))
    await cell.job("waiter", simulate="1h")
    assert "would evict" in served.client.why("waiter").advice
    large = """levels || '{"running": 500000}'"""
    execute(cell.url, f"INSERT INTO sample SELECT at + '1h', {large}, '{{}}', '{{}}' FROM sample")
    page = Visitor(served.url, served.user_token).get("/jobs/waiter").text
    assert "rules out 1 of 1" in page
    assert "<code>cellsched why waiter</code>" in page
    assert "would evict" not in page


@pytest.fixture
def visitor(client):
    (url,), token = server_address()
    return Visitor(url, token)


def test_a_session_is_good_for_pages_only_and_they_tell_nothing_without_one(visitor):
    (url,), token = server_address()
    assert request(f"{url}/ui/calls/session", "POST", {"token": token}).status == 403
    pages = {request(f"{url}/ui/{path}").text for path in ("", "machines", "jobs/none")}
    assert ['id="empty"' in page for page in pages] == [True]

    for path in ("/v1/jobs", "/metrics", "/ui/../v1/jobs"):
        assert request(url + path, Cellsched_Session=visitor.session).status in (401, 404)
    stop = f"{url}/ui/calls/jobs/none/stop"
    assert request(stop, "POST", Cellsched_Session="guess").status == 401
    assert visitor.call("/calls/jobs/none/stop").status == 404
    assert "default-src 'none'" in visitor.get("/").headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/?window=7d&by=memory", 200),
        ("/?window=ever", 422),
        ("/jobs?q=%00%25%22%3E%3Cscript%3E+a%3D%3Cscript%3E", 200),
        ("/jobs?before=99999999999999999999", 422),
        ("/jobs?team=%3Cscript%3E", 422),
        ("/jobs/%3Cscript%3E%60%3Cscript%3E%60%60", 404),
        ("/jobs/%00", 404),
        ("/machines?first=%00", 422),
        ("/machines/%3Cscript%3E%00", 404),
        ("/nothing", 404),
    ],
)
def test_odd_addresses_get_a_page(visitor, path, status):
    page = visitor.get(path)
    assert (page.status, page.headers.get_content_type()) == (status, "text/html")
    assert "<script>" not in page.text


def test_paging_reaches_every_job_and_attempt(client, visitor):
    def collect(path, pattern):
        page = visitor.get(path).text
        following = re.search(r'class="next" href="/ui(.*?)"', page)
        rest = collect(following[1].replace("&amp;", "&"), pattern) if following else []
        return re.findall(pattern, page) + rest

    job = {"simulate": "10ms", "labels": {"paged": "yes"}}
    names = [f"paged-{number}" for number in range(60)]
    client.submit_many([job | {"name": name} for name in names[1:]])
    client.submit(job | {"name": names[0], "count": 120})
    client.wait(names[0])
    assert sorted(collect("/jobs?q=paged%3Dyes", r'href="/ui/jobs/(.*?)"')) == sorted(names)
    assert collect("/jobs/paged-0", r"/tasks/(\d+)") == list(map(str, range(120)))


def test_a_job_that_has_yet_to_run_has_pages(client, visitor):
    client.submit({"name": "web-cron", "cron": "0 3 1 1 *", "command": "true"})
    assert "web-cron</a>" in visitor.get("/jobs?q=CRON").text
    for part in ("", "/events"):
        assert "It has a schedule" in visitor.get(f"/jobs/web-cron{part}").text
    assert json.loads(visitor.call("/calls/jobs/web-cron/stop").text)["affected"] == ["web-cron"]


def test_ui_keeps_the_link_off_the_browsers_command_line(client, tmp_path):
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/arguments')
    browser.chmod(0o755)
    settings = {"BROWSER": str(browser), "XDG_CACHE_HOME": str(tmp_path)}
    link = cellsched("ui", env=os.environ | settings).stdout.strip()
    page = tmp_path / "cellsched/sign-in.html"
    assert (tmp_path / "arguments").read_text().strip() == page.as_uri()
    assert link in page.read_text()
    assert page.stat().st_mode & 0o777 == 0o600
