"""A task behaves as an ordinary process does, on the host and in an image."""

import os
import shutil
import zlib
from pathlib import Path

import pytest

from cellsched.agents.reconciler import Forget
from tests.hosts import MI, supervised

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
async def host(open_directory):
    async with supervised(open_directory, use_cgroups=False) as host:
        yield host


@pytest.fixture
def image(open_directory):
    if not (shutil.which("bwrap") and shutil.which("busybox")):
        pytest.skip("needs bwrap and static busybox")
    (root := open_directory / "image/bin").mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root / "busybox")
    for name in ("sh", "awk", "cat", "grep", "sleep", "touch"):
        (root / name).symlink_to("busybox")
    return {"source": str(root.parent)}


@pytest.fixture(params=["host", "image"])
def location(request):
    return {"workdir": None} | (
        {"image": request.getfixturevalue("image")} if request.param == "image" else {}
    )


@pytest.fixture(params=[str(os.geteuid()), pytest.param("nobody", marks=needs_root)])
def user(request):
    return request.param


async def test_task_can_open_its_output_by_path(host, location, user):
    id = (await host.run("echo a > /dev/stdout; echo b > /dev/stderr", user=user, **location)).id
    assert (host.output(id), host.output(id, "stderr")) == ("a\n", "b\n")


async def test_shebang_selects_the_interpreter(host, location, user):
    awk = "/bin/awk" if "image" in location else shutil.which("awk")
    attempt = await host.run(f"#!{awk} -f\nBEGIN {{ print 6 * 7 }}", user=user, **location)
    assert host.output(attempt.id) == "42\n"
    host.real.act(Forget(attempt.id))
    await host.until(lambda: not list(host.state.work.iterdir()))


async def test_health_command_runs_in_the_tasks_namespaces(host, location, user):
    name = f"/dev/shm/{host.directory.name}"
    describe = "grep -E '^(Uid|CapEff|NoNewPrivs)' /proc/$$/status"
    script = f"""#!/bin/sh
        [ -e {name} ] && [ -e marker ] || exit 1
        [ -s check ] || {describe} > check
    """
    check = {"command": ["/bin/sh", "-c", script], "port": None, "failures": 1000}
    check |= {"start_seconds": 600, "interval_seconds": 0.05, "timeout_seconds": 60}
    command = f"{describe}; touch {name} marker; sleep 600"
    id = host.start(command, watch={"check": check}, user=user, **location)
    try:
        await host.until(lambda: id in host.attempts and host.attempts[id].is_healthy)
    finally:
        Path(name).unlink(missing_ok=True)
    assert (host.state.work / f"{id}/files/check").read_text() == host.output(id)


async def test_kill_mode_main_signals_the_children_only_after_the_main_process(host, location):
    command = """
        (trap 'echo child; exit' TERM; echo ready; while :; do sleep 0.05; done) &
        trap 'sleep 0.3; echo main; exit 3' TERM; echo ready; while :; do sleep 0.05; done
    """
    id = host.start(command, kill_mode="main", grace_seconds=60, **location)
    await host.lines(id, 2)
    assert (await host.stop(id)).exit_code == 3
    assert host.output(id).split() == ["ready", "ready", "main", "child"]


async def test_rlimit_above_the_hard_limit_fails_to_start(host):
    attempt = await host.run("true", rlimits={"nofile": "unlimited"})
    assert attempt.reason == "start_failed"
    assert attempt.message.startswith("rlimits.nofile is unlimited, above the agent's hard limit")


@needs_root
async def test_shared_memory_is_freed_with_the_task(host):
    path = Path("/dev/shm", host.directory.name)
    attempt = await host.run(f"touch {path} && readlink /proc/self/ns/ipc")
    is_left = path.exists()
    path.unlink(missing_ok=True)
    assert (attempt.exit_code, is_left) == (0, False)
    assert host.output(attempt.id).strip() != os.readlink("/proc/self/ns/ipc")


@needs_root
async def test_task_sees_only_its_teams_command_lines(host):
    id = host.start("echo $$; sleep 600; echo private-argument", user="nobody", team="red")
    [pid] = await host.lines(id, 1)
    for team, expected in (("red", True), ("blue", False)):
        reader = await host.run(f"cat /proc/{pid}/cmdline", user="nobody", team=team)
        assert ("private-argument" in host.output(reader.id)) == expected


@pytest.mark.parametrize("files", [{}, {"hosts": ""}, {"hosts": "", "resolv.conf": ""}], ids=str)
async def test_image_has_the_hosts_name_resolution_files(host, image, files):
    (etc := Path(image["source"], "etc")).mkdir()
    for name, text in (files | {"motd": "inside\n"}).items():
        (etc / name).write_text(text)
    attempt = await host.run("cat /etc/motd /etc/hosts", image=image, workdir=None)
    assert host.output(attempt.id) == "inside\n" + Path("/etc/hosts").read_text()


@pytest.mark.integration
async def test_image_sees_its_own_limits_at_the_cgroup_root(open_directory, image, user):
    command = """
        cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes
        grep -E '^0::|:memory:' /proc/self/cgroup | grep -v ':/$'
        cat /sys/devices/system/cpu/online
    """
    async with supervised(open_directory, use_cgroups=True) as host:
        attempt = await host.run(command, memory=64 * MI, image=image, user=user, workdir=None)
        cpus = Path("/sys/devices/system/cpu/online").read_text()
        assert host.output(attempt.id) == f"{64 * MI}\n{cpus}"


@needs_root
async def test_teams_whose_names_have_one_hash_get_different_user_ids(host):
    teams = "plumless", "buckeroo", "plumless"
    attempts = [await host.run("id -u", user="nobody", team=team) for team in teams]
    expected = 0x7000_0000 + zlib.crc32(b"buckeroo") % 2**27
    assert [int(host.output(each.id)) for each in attempts] == [expected, expected + 1, expected]


@pytest.mark.integration
@pytest.mark.skipif(not (shutil.which("java") and shutil.which("bwrap")), reason="needs java")
async def test_jvm_in_an_image_finds_its_memory_limit(open_directory):
    command = [shutil.which("java"), "-XX:+PrintFlagsFinal", "-version"]
    async with supervised(open_directory, use_cgroups=True) as host:
        attempt = await host.run(command, memory=256 * MI, image={"source": "/"}, workdir=None)
        words = host.output(attempt.id).split()
        assert 0 < int(words[words.index("MaxHeapSize") + 2]) < 256 * MI
