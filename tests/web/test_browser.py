"""What a person does in the web view, done in Chromium."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cellsched.cellstate.settings import server_address
from cellsched.client import Client
from tests.cells import execute
from tests.commands import cellsched
from tests.waiting import until
from tests.web.browsers import Browser

SCRIPT = "<script>document.title='run'</script><img src=x onerror=document.title='run'>"


@pytest.fixture(scope="module")
def chromium():
    with Browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    yield chromium
    chromium.execute_script("localStorage.clear()")
    chromium.get("about:blank")
    messages = [entry["message"] for entry in chromium.get_log("browser")]
    assert not [each for each in messages if "Failed to load resource" not in each]


def confirm(browser, button):
    browser.click(button)
    browser.switch_to.alert.accept()


def test_signing_in_by_link_and_by_token(browser, client):
    link = cellsched("ui", "--print").stdout.strip()
    browser.get(link)
    browser.shows("Machines by load")
    assert browser.current_url == link.partition("sign-in")[0]
    assert browser.get_cookies() == []

    browser.click("Sign out")
    browser.shows("Or paste a token")
    browser.get(link)
    browser.shows("This link has been used")

    browser.get(link.partition("sign-in")[0] + "machines")
    browser.type("token", "wrong\n")
    browser.shows("does not know the token")
    browser.type("token", server_address()[1] + "\n")
    browser.shows("fake-00005")


def test_finding_a_failing_job_reading_its_log_and_retrying_it(browser, client, open_directory):
    mended = open_directory / "mended"
    command = f'test -e {mended} && exit; echo "$WORDS"; echo no such table >&2; exit 3'
    client.submit({"name": "web-etl", "command": command, "env": {"WORDS": SCRIPT}})
    client.submit({"name": "web-fine", "command": "true"})
    assert [client.wait(name).exit_code for name in ("web-etl", "web-fine")] == [3, 0]

    browser.sign_in(client)
    browser.click("Jobs")
    browser.type("q", "WEB-\n")
    until(lambda: "q=WEB-" in browser.current_url)
    browser.shows("web-fine")
    browser.click("Failing")
    browser.shows("Failing", ".choices [aria-current]")
    assert "web-fine" not in browser.text()
    browser.click("web-etl")
    browser.shows("exited with code 3")
    browser.click("Read its log")
    browser.shows("no such table", "#stderr")
    browser.shows(SCRIPT, "#stdout")
    assert browser.title == "web-etl, task 0 · cellsched"

    mended.touch()
    browser.click("web-etl")
    browser.click("Retry")
    assert until(lambda: client.status("web-etl").state == "succeeded")


def test_a_log_grows_and_its_job_is_scaled_and_stopped(browser, client, open_directory):
    signal = open_directory / "go"
    command = f"echo one; until test -e {signal}; do sleep 0.05; done; echo två; exec sleep 600"
    client.submit({"name": "web-live", "command": command})
    until(lambda: client.status("web-live").tasks.running)
    browser.sign_in(client)
    browser.get(browser.current_url + "jobs/web-live/tasks/0")
    browser.shows("one", "#stdout")
    signal.touch()
    browser.shows("one\ntvå", "#stdout")

    browser.click("web-live")
    browser.type("count", "0\n")
    browser.shows("needs at least 1 task", "#refusal")
    browser.type("count", "2\n")
    browser.shows("2 tasks of")
    confirm(browser, "Stop")
    browser.shows("stopped", "h1")
    actors = {each.event: each.by for each in client.events("web-live")}
    assert actors["scale"] == actors["stop"] == "local-owner"


def test_why_a_job_waits_and_draining_a_machine(browser, client):
    whole_machines = {"count": 7, "simulate": "1h", "resources": {"cpu": 30}}
    client.submit({"name": "web-wide"} | whole_machines)
    until(lambda: client.status("web-wide").tasks.running == 6)
    browser.sign_in(client)
    browser.get(browser.current_url + "jobs/web-wide")
    browser.shows("No machine has 30 CPU free", "#troubles")
    browser.shows("rules out 6 of 6 ready machines", "#troubles")
    browser.shows("had priority 101, which would evict", "#troubles")

    browser.click("fake-00003")
    browser.shows("web-wide", "table")
    confirm(browser, "Drain")
    browser.shows('Job "web-wide" of team "default" is batch work')
    browser.click("Undrain")
    browser.shows("Drain", "#actions")
    assert not any(each.drain_deadline for each in client.machines())


async def test_conflicts_appear_and_names_stay_text(browser, cell, served):
    machine = await cell.machine(SCRIPT, cpu=1, passive=True)
    loser = await cell.job("loser", scheduler="slow", simulate="1h")
    winner = await cell.job("winner", scheduler="quick", simulate="1h")
    stale_plan = await cell.plan(loser, (0, machine))
    await cell.place(winner, (0, machine))
    browser.sign_in(served.client)
    browser.click("Schedulers")
    browser.shows("No race was lost")

    assert await cell.commit(stale_plan, "slow", snapshot_age_seconds=60) == ["conflict"]
    browser.shows("slow lost to quick", "#races")
    browser.shows("conflict for slow", "#rejections")
    browser.shows(SCRIPT, "#contested")

    # The API refuses such a name, so it is planted.
    execute(cell.url, f"UPDATE job SET name = '<script>' WHERE id = {winner}")
    browser.use("css selector", "#contested a", lambda link: link.click())
    browser.shows(SCRIPT, "h1")
    browser.click("<script>")
    browser.shows("<script>", "h1")
    assert browser.title == "<script> · cellsched"


def test_another_teams_jobs_and_another_sites_form(browser, cluster, tmp_path):
    cluster.server()
    cluster.client.submit({"name": "ours", "command": "true"})
    with Client(cluster.url, cluster.token("other", team="red")) as other:
        other.submit({"name": "theirs", "command": "true"})
    browser.sign_in(cluster.client)
    browser.click("Jobs")
    browser.shows("ours")
    assert "theirs" not in browser.page_source

    stop = f"{cluster.url}/ui/calls/jobs/ours/stop"
    (tmp_path / "index.html").write_text(f'<form method=post action="{stop}"><button>Win</button>')
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.02], daemon=True).start()
        for host in ("localhost", "127.0.0.1"):
            browser.get(f"http://{host}:{site.server_port}/")
            browser.click("Win")
            browser.shows("Not allowed", "h1")
        site.shutdown()
    assert cluster.client.status("ours").state == "pending"
