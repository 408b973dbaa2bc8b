"""Unpacking root filesystems, and running tasks in them."""

import asyncio
import bz2
import functools
import gzip
import hashlib
import http.server
import io
import lzma
import os
import shutil
import subprocess
import tarfile
import threading
from compression import zstd

import pytest

from cellsched.agents.sandbox import sandboxed
from cellsched.agents.unpack import ImageError, unpack
from cellsched.cellstate.attempts import Launch
from cellsched.client import Client, InputError
from tests.commands import cellsched
from tests.hosts import MI, supervised
from tests.waiting import until

needs_sandbox = pytest.mark.skipif(
    not (shutil.which("bwrap") and shutil.which("busybox")), reason="needs bwrap and static busybox"
)


def tarball(*members):
    """Each member is a name, a type, and its content or target."""
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w:gz", compresslevel=1) as tar:
        for name, kind, data in members:
            info = tarfile.TarInfo(name)
            info.type, info.mode = kind, 0o6777
            if kind == tarfile.REGTYPE:
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
            else:
                info.linkname = data
                tar.addfile(info)
    return archive.getvalue()


def file(name, data=b"x"):
    return name, tarfile.REGTYPE, data


def link(name, target):
    return name, tarfile.SYMTYPE, str(target)


@pytest.mark.parametrize(
    "members",
    [
        lambda outside: [file("../outside/victim")],
        lambda outside: [link("a", outside), file("a/victim")],
        lambda outside: [link("a", outside), link("a/new", "x")],
        lambda outside: [link("a/b", "x"), link("a", outside)],
        lambda outside: [("a", tarfile.LNKTYPE, "../outside/victim")],
        lambda outside: [link("a", outside), ("b", tarfile.LNKTYPE, "a/victim")],
    ],
    ids=range(6),
)
def test_a_tarball_that_reaches_outside_is_refused(tmp_path, members):
    root, outside = tmp_path / "root", tmp_path / "outside"
    root.mkdir(), outside.mkdir()
    (outside / "victim").write_text("whole")
    with pytest.raises((ImageError, OSError)):
        unpack(io.BytesIO(tarball(*members(outside))), root)
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("victim", "whole")]


def test_links_are_kept_and_privileges_are_not(tmp_path):
    members = [
        *(link("sh", "/bin/x"), file("/bin/x"), ("bin/y", tarfile.LNKTYPE, "bin/x")),
        *(link("replaced", "/etc/passwd"), file("replaced"), ("disk", tarfile.BLKTYPE, "")),
    ]
    unpack(io.BytesIO(tarball(*members)), tmp_path)
    assert os.readlink(tmp_path / "sh") == "/bin/x"
    assert (tmp_path / "bin/y").stat().st_mode & 0o7777 == 0o755
    assert not (tmp_path / "replaced").is_symlink()
    assert not (tmp_path / "disk").exists()


@pytest.mark.parametrize("codec", [gzip, bz2, lzma, zstd], ids=lambda codec: codec.__name__)
def test_multi_stream_archive_is_unpacked(tmp_path, codec):
    data = gzip.decompress(tarball(file("a", b"1" * 2000), file("b", b"2")))
    unpack(io.BytesIO(codec.compress(data[:1024]) + codec.compress(data[1024:])), tmp_path)
    assert [(tmp_path / name).read_text() for name in "ab"] == ["1" * 2000, "2"]


@pytest.mark.parametrize("fault", ["content", "header", "truncation"])
def test_corrupt_archive_is_rejected(tmp_path, fault):
    data = gzip.decompress(tarball(file("a", b"payload"), file("b")))
    archive = {
        "content": gzip.compress(data, compresslevel=0).replace(b"payload", b"pAyload"),
        "header": data[:1024] + b"c" + data[1025:],
        "truncation": data[:1024],
    }[fault]
    with pytest.raises((gzip.BadGzipFile, tarfile.ReadError)):
        unpack(io.BytesIO(archive), tmp_path)


@pytest.fixture
async def host(open_directory):
    async with supervised(open_directory, use_cgroups=False) as host:
        yield host


async def test_stalled_downloads_are_bounded_and_cancelled_and_do_not_delay_disk_limits(host):
    connections, closed = [], []

    async def stall(reader, writer):
        connections.append(writer)
        await reader.read()
        closed.append(writer)
        writer.close()

    async with await asyncio.start_server(stall, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        images = [{"source": url, "sha256": f"{index:064}", "key": "k"} for index in range(40)]
        ids = [host.start("true", image=image) for image in images]
        try:
            await host.until(lambda: len(connections) >= 4)
            writer = "head -c 2M /dev/zero > file; sleep 600"
            attempt = await host.run(writer, watch={"disk_bytes": MI}, workdir=None)
            assert (attempt.reason, len(connections)) == ("disk", 4)
            for id in reversed(ids):
                assert (await host.stop(id)).reason == "stopped"
            await host.until(lambda: len(closed) == 4 and not list(host.state.images.glob("*/*")))
        finally:
            server.abort_clients()


@pytest.fixture
def image(open_directory):
    with open(shutil.which("busybox"), "rb") as busybox:
        members = [file("bin/busybox", busybox.read()), file("etc/motd", b"inside\n")]
    members += [link(f"bin/{name}", "/bin/busybox") for name in ("sh", "ls", "cat", "sleep")]
    (path := open_directory / "image.tar.gz").write_bytes(tarball(*members))
    return path


def run(client, command, image, **more):
    client.submit({"name": "boxed", "command": command, "image": image} | more)
    job = client.wait("boxed")
    return job, b"".join(each.data for each in client.logs("boxed")).decode()


@needs_sandbox
def test_a_task_in_an_image_sees_none_of_the_hosts_files_or_processes(client, image):
    command = f"""
        echo /* /tmp/* /proc/[0-9]*; cat /etc/motd; echo kept > note; cat /work/note
        for path in {image} /etc/passwd /proc/1/root{image} /proc/{os.getpid()}; do
            [ ! -e $path ] || echo sees $path
        done
        (echo x > /bin/new || echo x > /new || echo x > /etc/motd) 2> /dev/null || echo read-only
    """
    job, output = run(client, command, str(image))
    assert job.state == "succeeded", output
    top = "/bin /dev /etc /proc /sys /tmp /work /tmp/* /proc/1 /proc/2"
    assert output.splitlines() == [top, "inside", "kept", "read-only"]


@needs_sandbox
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run tasks as other users")
def test_a_team_that_shares_nobody_cannot_look_into_anothers_sandbox(client, image):
    red, blue = (
        Client(token=cellsched("token", "create", team, "--team", team).stdout.strip())
        for team in ("red", "blue")
    )
    boxed = {"name": "boxed", "command": "echo up; sleep 600", "image": str(image)}
    red.submit(boxed | {"env": {"PRIVATE": "of-red"}})
    until(lambda: list(red.logs("boxed")))
    spy = {"name": "spy", "command": "grep -qs PRIVATE=of-re[d] /proc/*/environ"}
    assert blue.wait(blue.submit(spy).name).exit_code in (1, 2)
    red.wait(red.stop("boxed").name)


@needs_sandbox
def test_volumes_and_a_directory_as_the_image(client, image, tmp_path):
    root, source, sink = folders = [tmp_path / name for name in ("root", "source", "sink")]
    for folder in folders:
        folder.mkdir()
    with image.open("rb") as archive:
        unpack(archive, root)
    (source / "data").write_text("hi")
    command = "cat /in/data > /out/copy; echo no > /in/data; exit 5"
    job, _ = run(client, command, str(root), volumes=[f"{source}:/in:ro", f"{sink}:/out"])
    assert (job.exit_code, (sink / "copy").read_text()) == (5, "hi")
    assert (source / "data").read_text() == "hi"


@needs_sandbox
@pytest.mark.parametrize(
    ("visible", "seen"), [("", "/dev/nv*"), ("1", "/dev/nvidia0 /dev/nvidia3 /dev/nvidiactl")]
)
@pytest.mark.integration
def test_a_task_with_a_gpu_gets_every_gpus_file_so_that_its_number_holds(
    image, tmp_path, monkeypatch, visible, seen
):
    root, devices = tmp_path / "root", tmp_path / "dev"
    root.mkdir(), devices.mkdir()
    with image.open("rb") as archive:
        unpack(archive, root)
    for name in ("nvidia0", "nvidia3", "nvidiactl", "nvme0"):
        (devices / name).touch()
    monkeypatch.setattr("cellsched.agents.sandbox._HOST_DEVICES", devices)
    env = {"CUDA_VISIBLE_DEVICES": visible}
    launch = Launch(["/bin/sh", "-c", "echo /dev/nv*"], env, "root", root=str(root))
    assert subprocess.check_output(sandboxed(launch, "bwrap", tmp_path), text=True) == f"{seen}\n"


@needs_sandbox
def test_what_the_sandbox_lacks_is_a_failure_to_start(client, image):
    job, _ = run(client, ["python3"], str(image))
    assert (job.exit_code, client.tasks("boxed")[0].reason) == (127, "start_failed")
    assert "/no/such" in run(client, ":", str(image), volumes="/no/such")[0].failure


@needs_sandbox
def test_a_task_in_an_image_gets_its_grace(client, image):
    command = "trap 'sleep 0.3; echo tidy; exit' TERM; echo up; while :; do sleep 0.1; done"
    client.submit({"name": "boxed", "command": command, "image": str(image)})
    until(lambda: list(client.logs("boxed")))
    client.wait(client.stop("boxed").name)
    assert b"tidy" in b"".join(each.data for each in client.logs("boxed"))


@needs_sandbox
def test_a_url_is_fetched_once_and_checked(client, image):
    fetches = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            fetches.append(self.path)

    handler = functools.partial(Handler, directory=image.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{image.name}"
        with pytest.raises(InputError, match="checksum"):
            run(client, ":", url)
        digest = hashlib.sha256(image.read_bytes()).hexdigest()
        for _ in range(2):
            job, _ = run(client, ":", {"source": url, "sha256": digest}, count=3)
            assert (job.state, len(fetches)) == ("succeeded", 1)
        job, _ = run(client, ":", {"source": url, "sha256": "0" * 64})
        server.shutdown()
    assert f"its sha256 is {digest}" in job.failure


@needs_sandbox
@pytest.mark.parametrize(
    "content", [None, b"", b"not a tarball", tarball(file("a", b"1" * 9999))[:60]], ids=range(4)
)
def test_a_broken_image_fails_the_task_with_the_cause(client, open_directory, content):
    path = open_directory / "broken.tar"
    if content is not None:
        path.write_bytes(content)
    job, _ = run(client, ":", str(path))
    assert job.failure.startswith(f"Task 0: Cannot use the image {path}: ")
