"""Shared plumbing for the peer drivers: isolation, child processes, HTTP and statistics."""

import argparse
import http.client
import json
import math
import os
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

Result = dict[str, Any]
LOOPBACK = "127.0.0.1"
MIB = 1 << 20


def isolate() -> None:
    """Re-run this program in fresh namespaces: only loopback exists, and no child outlives it."""
    if os.environ.get("PEER_BENCH_ISOLATED") != "1":
        env = {k: v for k, v in os.environ.items() if k in ("PATH", "TMPDIR")}
        flags = ["--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        # The shell stays as process 1 and reaps orphans, as init would on a real host.
        init = ["sh", "-c", '"$@"; exit $?', "init"]
        argv = ["unshare", *flags, *init, sys.executable, *sys.argv]
        os.execvpe("unshare", argv, env | {"PEER_BENCH_ISOLATED": "1"})
    if any(name != "lo" for name, nic in psutil.net_if_stats().items() if nic.isup):
        sys.exit("refusing to run: this network namespace has more than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    socket.sethostname("localhost")


def require_loopback_listeners() -> None:
    for conn in psutil.net_connections("tcp"):
        if conn.status == psutil.CONN_LISTEN and conn.laddr and conn.laddr.ip != LOOPBACK:
            raise RuntimeError(f"a peer listens on {conn.laddr}, not on {LOOPBACK}")


def arguments(
    doc: str | None, *, placement: bool, binaries: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc)
    if binaries:
        parser.add_argument("bin", type=lambda p: Path(p).resolve(), help="the peer's binaries")
    if placement:
        parser.add_argument("--machines", type=int, default=1000)
        parser.add_argument("--gogc", type=int, default=400, help="Go's heap growth, in percent")
    else:
        parser.add_argument("--samples", type=int, default=30, help="single jobs timed when idle")
    parser.add_argument("--jobs", type=int, default=200 if placement else 1)
    parser.add_argument("--tasks", type=int, default=100 if placement else 500, help="per job")
    parser.add_argument("--timeout", type=float, default=170, help="seconds, for the timed part")
    return parser


class Sandbox:
    """A temporary directory and the daemons started in it."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.procs: dict[str, subprocess.Popen[bytes]] = {}

    def write(self, name: str, content: str | dict[str, Any]) -> Path:
        path = self.root / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    def start(self, name: str, *argv: str | Path) -> None:
        with open(self.root / f"{name}.log", "wb") as log:
            self.procs[name] = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=self.root
            )

    def log(self, name: str) -> str:
        return (self.root / f"{name}.log").read_text(errors="replace")

    def wait(self, probe: Callable[[], object], timeout: float = 60, every: float = 0.05) -> bool:
        """Poll until `probe` is true. False on timeout; an error if a daemon has exited."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            for name, proc in self.procs.items():
                if proc.poll() is not None:
                    raise RuntimeError(f"{name} exited with status {proc.returncode}")
            try:
                if probe():
                    return True
            except OSError:
                pass
            time.sleep(every)
        return False

    def expect(self, what: str, probe: Callable[[], object], every: float = 0.05) -> None:
        if not self.wait(probe, every=every):
            raise TimeoutError(f"timed out waiting for {what}")

    def rss_mib(self, *, peak: bool = False) -> dict[str, int]:
        key = "VmHWM:" if peak else "VmRSS:"
        return {
            name: int(Path(f"/proc/{proc.pid}/status").read_text().split(key)[1].split()[0]) // 1024
            for name, proc in self.procs.items()
        }

    def cpu_seconds(self) -> dict[str, float]:
        pids = {name: proc.pid for name, proc in self.procs.items()} | {"driver": os.getpid()}
        used = {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}
        host = psutil.cpu_times()
        return used | {"whole_host": host.user + host.nice + host.system + host.softirq}

    def cpu_since(self, before: dict[str, float]) -> dict[str, float]:
        return {k: round(v - before.get(k, 0), 1) for k, v in self.cpu_seconds().items()}


@contextmanager
def sandbox() -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="peer-") as root:
        os.environ["HOME"] = root
        box = Sandbox(Path(root))
        try:
            yield box
        except BaseException:
            for name in box.procs:
                print(f"--- {name}\n{box.log(name)[-2000:]}", file=sys.stderr)
            raise
        finally:
            # Inside the private process namespace, everything but init and us is ours.
            started = [p for p in psutil.process_iter() if p.pid not in (1, os.getpid())]
            for proc in started if os.getppid() == 1 else psutil.Process().children(True):
                with suppress(psutil.NoSuchProcess):
                    proc.kill()
            psutil.wait_procs(started, timeout=10)
            for mount in psutil.disk_partitions(all=True):  # Nomad mounts a tmpfs for each task
                if Path(mount.mountpoint).is_relative_to(root):
                    subprocess.run(["umount", mount.mountpoint], check=True)


class Api:
    """JSON over HTTP on loopback. With a token it speaks TLS, to a self-signed server."""

    def __init__(self, port: int, token: str | None = None) -> None:
        self.port = port
        self.headers = {"Content-Type": "application/json"}
        self.tls: ssl.SSLContext | None = None
        if token:
            self.headers["Authorization"] = f"Bearer {token}"
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self.tls.check_hostname, self.tls.verify_mode = False, ssl.CERT_NONE

    def connect(self) -> http.client.HTTPConnection:
        if self.tls:
            return http.client.HTTPSConnection(LOOPBACK, self.port, timeout=120, context=self.tls)
        return http.client.HTTPConnection(LOOPBACK, self.port, timeout=120)

    def send(self, conn: http.client.HTTPConnection, path: str, body: bytes | None) -> bytes:
        conn.request("GET" if body is None else "POST", path, body, self.headers)
        reply = conn.getresponse()
        data = reply.read()
        if reply.status >= 300:
            raise OSError(f"{path}: HTTP {reply.status}: {data[:300]!r}")
        return data

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with closing(self.connect()) as conn:
            data = self.send(conn, path, None if body is None else json.dumps(body).encode())
        return json.loads(data) if data[:1] in b'[{"' else data

    def post_all(self, path: str, bodies: Sequence[bytes], clients: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout

        def post(share: Sequence[bytes]) -> None:
            with closing(self.connect()) as conn:
                for body in share:
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"timed out posting to {path}")
                    self.send(conn, path, body)

        in_parallel(post, bodies, clients)


def in_parallel[T](work: Callable[[Sequence[T]], None], items: Sequence[T], ways: int) -> None:
    with ThreadPoolExecutor(ways) as pool:
        list(pool.map(work, [items[i::ways] for i in range(ways)]))


def percentiles_ms(seconds: Sequence[float]) -> dict[str, float]:
    """Median and nearest-rank p99, which is the maximum for fewer than 100 samples."""
    p99 = sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1]
    return {"p50": round(statistics.median(seconds) * 1e3, 1), "p99": round(p99 * 1e3, 1)}


def start_latency(box: Sandbox, submit: Callable[[int, str], object], samples: int) -> Result:
    """Time from calling `submit(index, shell_line)` to the clock reading that the task writes."""
    delays = []
    for i in range(samples):
        stamp = box.root / f"stamp-{i}"
        began = time.time()
        submit(i, f"date +%s.%N > {stamp}")
        box.expect("a task to start", lambda s=stamp: s.read_text().endswith("\n"), 0.02)  # type: ignore[misc]
        delays.append(float(stamp.read_text()) - began)
        # Let the cell go idle. The gap varies so samples do not lock onto a peer's timer.
        time.sleep(0.5 + (i * 0.618) % 0.5)
    return percentiles_ms(delays)


def command_ms(*argv: str | Path, repeats: int = 10) -> float:
    walls = []
    for _ in range(repeats):
        began = time.monotonic()
        subprocess.run(argv, check=True, capture_output=True)
        walls.append(time.monotonic() - began)
    return percentiles_ms(walls)["p50"]


def report(peer: str, args: argparse.Namespace, result: Result) -> None:
    options = {k: v for k, v in vars(args).items() if k not in ("bin", "timeout")}
    print(json.dumps({"peer": peer, **options, **result}), flush=True)
