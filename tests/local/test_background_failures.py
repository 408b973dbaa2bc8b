"""A database error in a server's background work is logged, and stops no other item."""

from tests.cells import execute
from tests.waiting import until


def inject_deadlock(cluster, event, condition="true"):
    execute(
        cluster.database_url,
        f"""CREATE FUNCTION public.raise_error() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN RAISE 'injected error' USING ERRCODE = 'deadlock_detected'; END $$;
        CREATE TRIGGER raise_error BEFORE {event} FOR EACH ROW WHEN ({condition})
        EXECUTE FUNCTION public.raise_error()""",
    )


def test_rollout_that_raises_stops_no_other_and_is_logged(cluster):
    server, client = cluster.server(), cluster.client
    inject_deadlock(cluster, "UPDATE ON job", "OLD.name = 'a' AND NEW.rollout = 'done'")
    for version in "12":
        service = {"kind": "service", "count": 0, "command": "true", "env": {"V": version}}
        client.submit_many([service | {"name": name} for name in "ab"])
    until(lambda: client.status("b").rollout.state == "done")
    assert client.status("a").rollout.state == "rolling"
    until(lambda: all(text in server.log_path.read_text() for text in ("default/a", "injected")))


def test_deadlock_in_a_periodic_task_is_logged(cluster):
    inject_deadlock(cluster, "INSERT ON sample")
    server = cluster.server()
    until(lambda: "injected error" in server.log_path.read_text())
