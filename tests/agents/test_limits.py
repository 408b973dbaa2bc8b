"""Limits on real processes. `make test-cgroup2` runs this file on a cgroup v2 kernel as well."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from cellsched.agents.hierarchy import own_hierarchy
from tests.hosts import MI, supervised
from tests.waiting import is_alive

# `tail` keeps its input in memory until it sees a newline, and the pipe stays open.
HOG = "{ head -c 134217728 /dev/zero; sleep $PAUSE; } | tail -n 1 >/dev/null"
TREE = """
sleep 1000 & echo $!
(setsid sh -c 'trap "" TERM; echo $$; exec sleep 1000' &)
trap "" TERM; echo $$; exec sleep 1000
"""


@pytest.fixture
async def cgroups(open_directory):
    async with supervised(open_directory, use_cgroups=True) as host:
        yield host


@pytest.fixture(params=["cgroups", "watchdog"])
async def host(request, open_directory):
    async with supervised(open_directory, use_cgroups=request.param == "cgroups") as host:
        yield host


@pytest.mark.alone
async def test_a_half_core_task_measures_half_a_core(cgroups):
    spin = "while :; do :; done"
    attempt = await cgroups.run(f"({spin}) & {spin}", cpu_millis=500, timeout_seconds=3)
    assert attempt.reason == "timeout"
    cores = attempt.cpu_seconds / (attempt.ended_at - attempt.started_at)
    print(f"measured {cores:.3f} cores")
    assert 0.4 < cores < 0.56


async def test_a_task_is_in_its_cgroup_from_its_first_instruction(cgroups):
    attempt = await cgroups.run(["/bin/cat", "/proc/self/cgroup"])
    assert f"/cellsched-{cgroups.state.agent_id()}/{attempt.id}\n" in cgroups.output(attempt.id)
    assert attempt.memory_peak_bytes < 8 * MI, "the supervisor's memory is not charged to it"


async def test_a_child_that_passes_the_memory_limit_ends_the_whole_task(host):
    attempt = await host.run(f"{HOG}; sleep 1000", memory=64 * MI, env={"PAUSE": "1000"})
    assert (attempt.reason, attempt.exit_code) == ("oom", 137)
    assert "64Mi" in attempt.message


async def test_running_out_of_memory_is_not_hidden_by_exit_code_0(cgroups):
    assert (await cgroups.run(f"{HOG}; exit 0", memory=64 * MI, env={"PAUSE": "0"})).reason == "oom"


async def test_a_kill_is_not_mistaken_for_running_out_of_memory(host):
    attempt = await host.run("kill -9 $$")
    assert (attempt.reason, attempt.exit_code) == ("error", 137)


async def test_a_task_cannot_pass_its_process_limit(cgroups):
    attempt = await cgroups.run(
        "for n in $(seq 20); do sleep 1000 & echo $!; done", max_processes=5
    )
    assert attempt.reason == "error"
    assert "fork" in cgroups.output(attempt.id, "stderr")
    pids = cgroups.output(attempt.id).split()
    assert len(pids) == 4
    assert not any(is_alive(int(pid)) for pid in pids)


async def test_stopping_kills_the_whole_tree_after_the_grace(host):
    id = host.start(TREE, grace_seconds=0.5)
    pids = list(map(int, await host.lines(id, 3)))
    attempt = await host.stop(id)
    assert (attempt.reason, attempt.exit_code) == ("stopped", 137)
    assert not any(map(is_alive, pids))


async def test_sigterm_comes_first_and_a_clean_exit_after_it_is_still_a_stop(host):
    id = host.start("trap 'echo bye; exit 0' TERM; echo up; while :; do sleep 0.1; done")
    await host.lines(id, 1)
    attempt = await host.stop(id)
    assert (attempt.reason, attempt.exit_code, host.output(id)) == ("stopped", 0, "up\nbye\n")


async def test_what_a_finished_task_leaves_running_is_ended_too(host):
    attempt = await host.run("setsid sleep 1000 & echo $!", grace_seconds=0.5)
    assert (attempt.reason, attempt.exit_code) == (None, 0)
    assert not is_alive(int(host.output(attempt.id)))


async def test_a_running_task_reports_what_it_uses(host):
    id = host.start(HOG, env={"PAUSE": "1000"})
    await host.until(
        lambda: (use := host.real.heartbeat().attempts.get(id)) and use.memory_bytes > 128 * MI
    )
    assert (await host.stop(id)).memory_peak_bytes > 128 * MI


async def test_tasks_of_a_killed_supervisor_are_ended_and_reported_lost(host):
    id = host.start(f"echo $PPID; {TREE}")
    supervisor, *pids = map(int, await host.lines(id, 4))
    await host.until(lambda: id in host.attempts)
    assert str(host.state.path) in psutil.Process(supervisor).cmdline()
    os.kill(supervisor, 9)
    await host.detach()
    await host.until(lambda: not is_alive(supervisor))
    await host.attach()
    assert (await host.ended(id)).reason == "lost"
    assert not any(map(is_alive, pids))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch users")
async def test_a_task_runs_as_its_user_in_a_directory_of_its_own(host):
    attempt = await host.run(
        "id -un; id -G; touch mine; pwd; ls ../../../private", user="nobody", workdir=None
    )
    user, groups, directory = host.output(attempt.id).splitlines()
    assert (user, "0" in groups.split()) == ("nobody", False)
    assert Path(directory, "mine").exists()
    assert "Permission denied" in host.output(attempt.id, "stderr")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can write to its task's cgroup")
async def test_a_process_in_a_cgroup_that_the_task_made_is_ended_too(cgroups):
    id = cgroups.start("sleep 1000 & echo $!; wait", grace_seconds=0.5)
    (child,) = await cgroups.lines(id, 1)
    ((_, trace),) = cgroups.state.recall()
    (inner := Path(trace["paths"]["pids"], "inner")).mkdir()
    (inner / "cgroup.procs").write_text(child)
    await cgroups.stop(id)
    assert not is_alive(int(child))


async def test_production_gets_the_cpu_that_it_asked_for_and_batch_is_only_slowed(cgroups):
    cpu = min(os.sched_getaffinity(0))
    spin = ["taskset", "-c", str(cpu), "sh", "-c", "while :; do :; done"]
    ids = [
        cgroups.start(spin, cpu_millis=800, priority=priority, timeout_seconds=3)
        for priority in (100, 100, 100, 200)
    ]
    *batch, production = [await cgroups.ended(id) for id in ids]
    assert {each.reason for each in (*batch, production)} == {"timeout"}
    assert production.cpu_seconds > 2 * sum(each.cpu_seconds for each in batch) > 0


def holding(mebibytes, after=":"):
    return (
        f"{after}; {{ head -c {mebibytes * MI} /dev/zero; echo >&2 held; sleep 1000; }} | tail -n 1"
    )


async def test_lent_memory_is_taken_back_from_the_lowest_priority_up(host):
    await host.detach()
    host.memory_bytes = 110 * MI
    await host.attach()
    signal = host.directory / "grow"
    production = host.start(
        holding(48, f"until [ -e {signal} ]; do sleep .1; done"), memory=60 * MI, priority=200
    )
    batch, best_effort = (host.start(holding(28), memory=40 * MI, priority=p) for p in (100, 0))
    await host.until(lambda: host.output(batch, "stderr") and host.output(best_effort, "stderr"))
    signal.touch()
    assert (await host.ended(best_effort)).reason == "preempted"
    await host.until(lambda: host.output(production, "stderr"))
    assert not host.attempts[batch].ended_at
    assert not host.attempts[production].ended_at


async def test_if_the_kernel_must_choose_it_spares_production_and_no_retry_is_spent(cgroups):
    await cgroups.detach()
    cgroups.memory_bytes = 139 * MI  # more than the cgroup below allows, so the agent is too late
    await cgroups.attach()
    batch = cgroups.start(holding(24), memory=60 * MI)
    await cgroups.until(lambda: cgroups.output(batch, "stderr"))
    parent = Path(own_hierarchy().child(f"cellsched-{cgroups.state.agent_id()}").paths["memory"])
    for name in ("memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
        if (parent / name).exists():
            (parent / name).write_text(str(72 * MI))
    production = cgroups.start(holding(56, "sleep 1"), memory=80 * MI, priority=200)
    assert (await cgroups.ended(batch)).reason == "preempted"
    await cgroups.until(lambda: cgroups.output(production, "stderr"))
    assert not cgroups.attempts[production].ended_at


async def test_peak_memory_excludes_the_page_cache(cgroups, tmp_path):
    file_system = subprocess.check_output(["stat", "-fc", "%T", tmp_path], text=True).strip()
    if file_system in ("tmpfs", "overlayfs"):
        pytest.skip(f"files in {file_system} may be shared memory")
    path = tmp_path / "file"
    id = cgroups.start(f"head -c 100M /dev/zero > {path}; cksum {path} {path}; sleep 600")
    await cgroups.lines(id, 2)
    await cgroups.until(lambda: id in cgroups.real.heartbeat().peaks)
    assert cgroups.real.heartbeat().peaks[id].memory_bytes < 20 * MI
    assert 0 < (await cgroups.stop(id)).memory_peak_bytes < 20 * MI
    path.unlink()


async def test_peak_memory_of_a_brief_task_is_reported(cgroups):
    brief = await cgroups.run("head -c 40M /dev/zero | tail -n 1 > /dev/null")
    assert 40 * MI < brief.memory_peak_bytes < 50 * MI


@pytest.mark.parametrize("ending", ["exit 0", "wait"])
async def test_health_command_leaves_no_process_descriptor_or_cgroup(host, ending):
    command = ["sh", "-c", f"setsid sleep 600 & echo $! >> pids; {ending}"]
    check = {"command": command, "port": None, "failures": 1000, "start_seconds": 600}
    check |= {"interval_seconds": 0.05, "timeout_seconds": 0.3}
    id = host.start("echo $PPID; exec sleep 600", watch={"check": check})
    supervisor = psutil.Process(int(*await host.lines(id, 1)))
    descriptor_count, path = supervisor.num_fds(), host.directory / "pids"
    await host.until(lambda: path.exists() and len(path.read_text().split()) >= 3)
    await host.detach()  # which ends the checks
    await host.until(lambda: not any(is_alive(int(pid)) for pid in path.read_text().split()))
    await host.until(lambda: supervisor.num_fds() <= descriptor_count)
    ((_, trace),) = host.state.recall()
    for directory in trace.get("paths", {}).values():
        await host.until(lambda: not list(Path(directory).glob("*/")))  # noqa: B023
    await host.attach()


async def test_suspended_task_is_resumed_to_handle_sigterm(host):
    id = host.start("trap 'exit 3' TERM; echo $$; kill -STOP $$; sleep 600", grace_seconds=20)
    process = psutil.Process(int(*await host.lines(id, 1)))
    await host.until(lambda: process.status() == psutil.STATUS_STOPPED)
    assert (await host.stop(id)).exit_code == 3
