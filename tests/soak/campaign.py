"""Runs the workload through the faults, and gathers the verdict."""

import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from cellsched.agents.hierarchy import delegated
from cellsched.client import Client
from tests.cells import execute
from tests.clusters import answers
from tests.hosts import cgroups_of
from tests.leftovers import processes_of
from tests.soak.checker import check
from tests.soak.downloads import StalledDownloads
from tests.soak.faults import menu, partitioned
from tests.soak.hosts import CORES, LEASE_SECONDS, Cell
from tests.soak.start_times import StartProbe
from tests.soak.workload import Workload, ticking
from tests.waiting import until

_SECONDS_BETWEEN_FAULTS = 0.8
_FINISH_SECONDS = 3600
_MINIMUM_DURATION_SECONDS = {"download": 3, "flood": 3}
_RECORD_LATE_PLACEMENTS = """
    CREATE TABLE public.late_placement (job_id bigint, index int, attempt int);
    CREATE FUNCTION public.record_late_placements() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        IF EXISTS (
            SELECT FROM history WHERE (job_id, index) = (NEW.job_id, NEW.index)
              AND exit_code = 0 AND state IN ('succeeded', 'lost')
        ) THEN
            INSERT INTO public.late_placement VALUES (NEW.job_id, NEW.index, NEW.attempt);
        END IF;
        RETURN NULL;
    END $$;
    CREATE TRIGGER record_late_placements AFTER INSERT ON placement
    FOR EACH ROW EXECUTE FUNCTION public.record_late_placements();
"""
"""Marks cannot show when a success reached the cell, so the database itself checks that order."""


def run(seed, faults, tasks, start_count, plant):
    """Returns the violations, as lines. The logs are kept if there are any."""
    directory, began = Path(tempfile.mkdtemp(prefix="cellsched-soak-")), time.monotonic()
    directory.chmod(0o755)
    (marks := directory / "marks").touch()
    marks.chmod(0o666)
    with delegated() as hierarchy:
        with ExitStack() as stack:
            cell = Cell(stack, directory)
            client = stack.enter_context(Client(cell.url, cell.token))
            until(lambda: answers(client) and len(client.machines()) == len(cell.hosts), 120)
            execute(cell.databases.primary.url, _RECORD_LATE_PLACEMENTS)
            downloads, probe = StalledDownloads(stack, client), StartProbe(cell, client)
            workload = Workload(client, marks, random.Random(seed))
            workload.submit("once-service", 3, ticking(10**6), kind="service", at_most_once=True)
            if plant:
                _plant_faults(cell, workload)
            choices, rng = list(menu(cell, downloads)), random.Random(seed)
            with probe.run_in_background():
                done = _inflict_while_working(cell, choices, workload, faults, tasks, rng)
            downloads.wait_until_cancelled()
            probe.run_without_faults(start_count)

            for job in client.jobs(100_000):
                job.ended_at or client.wait(client.stop(job.name).name, timeout=120)
            found, totals = check(marks.read_text().splitlines(), CORES, workload.interrupted())
            found["job failed"] = workload.failed + probe.list_failures()
            found["task placed after its success was recorded"] = execute(
                cell.databases.primary.url, "TABLE public.late_placement"
            )
            comparisons = probe.compare_percentiles() if start_count else []
            found["flood delayed starts"] = [each for each in comparisons if each.is_violation]
            totals["stalled downloads"] = downloads.request_count
            found["invariant broken"] = [each for each in client.check() if each.violations]
            cgroups = [path for host in cell.hosts for path in cgroups_of(hierarchy, host.state)]
            until(lambda: not processes_of(marks), 4 * LEASE_SECONDS)
        found["process left over"] = processes_of(directory)
        found["cgroup left over"] = [path for path in cgroups if path.exists()]
    logs = [path for path in directory.rglob("*.log") if path.name != "postgres.log"]
    found["unexpected error"] = [path for path in logs if "Traceback" in path.read_text()]

    print(f"Seed {seed}, {time.monotonic() - began:.0f} s: {done.total():,} faults {dict(done)}")
    print(", ".join(f"{number:,} {what}" for what, number in totals.items()))
    responses = Counter(cell.flood.log_path.read_text().split())
    found["flood got an internal error"] = ["500"] * responses["500"]
    print(*comparisons, f"The flood's responses by status: {dict(responses)}", sep="\n")
    violations = [f"{kind}: {len(all)}, such as {all[:3]}" for kind, all in found.items() if all]
    if violations and not plant:
        return [*violations, f"The logs are in {directory}."]
    shutil.rmtree(directory)
    return violations


def _inflict_while_working(cell, choices, workload, faults, tasks, rng):
    worker = threading.Thread(target=workload.run, args=[tasks], daemon=True)
    worker.start()
    done, repairs = Counter(), {}
    unseen = list({choice[1]: choice for choice in choices}.values())  # each kind comes once first
    while done.total() < faults or repairs:
        # The faults keep step with the work, so that neither is over long before the other.
        is_due = done.total() < faults and done.total() * tasks <= workload.tasks * faults
        [choice] = unseen[-1:] or rng.choices(choices, [weight for weight, *_ in choices])
        _, name, part, fault, *arguments = choice
        if is_due and part not in repairs:
            del unseen[-1:]
            (repair := ExitStack()).enter_context(fault(*arguments))
            seconds = rng.uniform(0, 3 * LEASE_SECONDS if rng.random() < 0.15 else 1)
            seconds += _MINIMUM_DURATION_SECONDS.get(part, 0)
            repairs[part] = time.monotonic() + seconds, repair
            done[name] += 1
        time.sleep(rng.uniform(0, 2 * _SECONDS_BETWEEN_FAULTS))
        for part in [part for part, (due, _) in repairs.items() if due <= time.monotonic()]:
            repairs.pop(part)[1].close()
        cell.restart_fallen(but=repairs)
        assert worker.is_alive()
    workload.enough.set()
    deadline = time.monotonic() + _FINISH_SECONDS
    while worker.is_alive():
        assert time.monotonic() < deadline, f"These jobs never ended: {workload.active}"
        cell.restart_fallen()
        worker.join(1)
    return done


def _plant_faults(cell, workload):
    """One for each of the checker's rules."""
    client, url = workload.client, cell.databases.primary.url
    workload.submit("once-unfenced", 1, ticking(10 * LEASE_SECONDS))
    workload.submit("dropped", 1, ":", scheduler="absent")
    workload.submit("repeated", 1, ":")
    client.wait("repeated")
    [first] = until(lambda: [each for each in client.tasks("once-unfenced") if each.started_at])
    with partitioned(next(host for host in cell.hosts if host.name == first.machine)):
        until(lambda: [each for each in client.tasks("once-unfenced")[1:] if each.started_at])
    execute(
        url,
        """
        DELETE FROM job WHERE name = 'dropped';
        UPDATE history SET attempt = 0 WHERE job_id = (SELECT id FROM job WHERE name = 'repeated');
        UPDATE job SET next_index = 0, succeeded = 0, ended_at = NULL WHERE name = 'repeated';
        SELECT settle_jobs(ARRAY(SELECT id FROM job));
        """,
    )
    understated = {"cpu": 1, "memory": "64Mi"}
    workload.submit("greedy", 8, "sleep 1", cores=CORES, resources=understated)
