"""`cellsched agent`: joins this host to a cell."""

import asyncio
import os
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import psutil
import structlog

from cellsched.agents.features import ERROR_LABELS, probe_features
from cellsched.agents.hierarchy import Hierarchy, delegated
from cellsched.agents.host import HostSettings, News, RealHost
from cellsched.agents.images import ImageCache
from cellsched.agents.link import Link
from cellsched.agents.state import StateDirectory
from cellsched.agents.sweeping import sweep_logs, sweep_work
from cellsched.cellstate.errors import CellError
from cellsched.cellstate.estimates import RECLAIM_AFTER_SECONDS
from cellsched.cellstate.settings import Locate
from cellsched.cellstate.shape import DISK, gpu_counters
from cellsched.cellstate.wire import Hello

_SWEEP_SECONDS = 3600
_LOG_SWEEP_SECONDS = 5
_SWEEP_TIME_SHARE = 0.02

log = structlog.get_logger()


@dataclass(frozen=True)
class Settings:
    name: str
    state_dir: Path
    log_dir: Path
    log_bytes: int
    labels: Mapping[str, str]
    cpu_millis: int | None = None
    memory_bytes: int | None = None
    counters: Mapping[str, int] = field(default_factory=dict)
    gpus: int | None = None
    """None asks nvidia-smi."""
    address: str = "127.0.0.1"
    reclaim_after_seconds: float = RECLAIM_AFTER_SECONDS
    keep_work_seconds: float = 7 * 86400
    use_cgroups: bool = True
    log_total_bytes: int | None = None
    """None is a tenth of the file system."""


async def run_agent(locate: Locate, settings: Settings) -> None:
    """Runs until it is cancelled, and then leaves the tasks running for the next agent."""
    state = StateDirectory(settings.state_dir)
    with ExitStack() as stack:
        cgroups = stack.enter_context(delegated()) if settings.use_cgroups else None
        try:
            state.create()
            settings.log_dir.mkdir(0o700, parents=True, exist_ok=True)
            lock = state.lock("agent")
        except OSError as error:
            raise CellError(
                f"Cannot use {error.filename}: {error.strerror}. Set --state-dir and --log-dir."
            ) from None
        if lock is None:
            raise CellError(f"Another agent is using {state.path}. Give this one a --state-dir.")
        stack.enter_context(lock)

        hello = _describe_host(settings, state.agent_id(), cgroups)
        images = ImageCache(state.images)
        stack.callback(asyncio.create_task(_sweep(settings, state, images)).cancel)
        for_host = HostSettings(
            *(settings.log_dir, settings.log_bytes, hello.memory_bytes, settings.address),
            *(settings.reclaim_after_seconds, settings.use_cgroups),
        )
        while True:
            host = RealHost(state, images, for_host)
            await _serve(host.attach(), Link(locate, hello, host))
            log.warning("lost the supervisor; reconnecting, or starting another")


async def _serve(changes: AsyncIterator[News], link: Link) -> None:
    def take(news: News) -> None:
        if not isinstance(news, list):
            return link.tell(news)
        for attempt in news:
            link.handle(attempt)
        return None

    # The server's first word is compared with what is here, so that must be known before.
    take(await anext(changes))

    async def follow_host() -> None:
        async for news in changes:
            take(news)

    tasks = [asyncio.create_task(follow_host()), asyncio.create_task(link.run())]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _describe_host(settings: Settings, agent_id: str, cgroups: Hierarchy | None) -> Hello:
    cpu_limit, memory_limit = cgroups.limits() if cgroups else (float("inf"), float("inf"))
    enforcement = f"cgroup-v{cgroups.version}" if cgroups else "watchdog"
    gpus, labels = probe_features(settings.gpus)
    for key in ERROR_LABELS.keys() & labels.keys():
        log.warning("feature probe failed", error=labels[key], remedy=ERROR_LABELS[key])
    disk = {DISK: shutil.disk_usage(settings.state_dir).free >> 20 << 20}
    return Hello(
        settings.name,
        agent_id,
        settings.cpu_millis or int(min(1000 * len(os.sched_getaffinity(0)), cpu_limit)),
        settings.memory_bytes or int(min(psutil.virtual_memory().total, memory_limit)),
        {**labels, **settings.labels, "enforcement": enforcement},
        counters={**disk, **settings.counters, **gpu_counters(gpu.device for gpu in gpus)},
        address=settings.address,
    )


async def _sweep(settings: Settings, state: StateDirectory, images: ImageCache) -> None:
    async def sweep_images() -> None:
        await images.sweep(in_use=await asyncio.to_thread(state.roots_in_use))

    async def sweep_log_directory() -> None:
        await asyncio.to_thread(sweep_logs, settings.log_dir, state, settings.log_total_bytes)

    keep_seconds = settings.keep_work_seconds
    await asyncio.gather(
        _repeat("logs", sweep_log_directory, _LOG_SWEEP_SECONDS),
        _repeat("work", partial(asyncio.to_thread, sweep_work, state, keep_seconds), keep_seconds),
        _repeat("images", sweep_images),
    )


async def _repeat(
    name: str, sweep: Callable[[], Awaitable[None]], interval_seconds: float = _SWEEP_SECONDS
) -> None:
    while True:
        start_time = time.monotonic()
        try:
            await sweep()
        except Exception:
            log.exception("cleanup failed", target=name)
        delay_seconds = max(interval_seconds, (time.monotonic() - start_time) / _SWEEP_TIME_SHARE)
        await asyncio.sleep(min(delay_seconds, _SWEEP_SECONDS))
