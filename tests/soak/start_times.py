"""Times small jobs from submission until their task reads the clock, with and without a flood."""

import itertools
import math
import random
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from cellsched.client import UnavailableError
from tests.soak.faults import flood_api
from tests.waiting import until

_RATIO_MAX = 3
_BLOCK_SIZE = 100


class Comparison(NamedTuple):
    phase: str
    baseline_seconds: list[float]
    flooded_seconds: list[float]

    @property
    def is_violation(self):
        baseline, flooded = (compute_percentile(samples, 99) for samples in self[1:])
        return flooded > _RATIO_MAX * baseline

    def __repr__(self):
        baseline, flooded = (
            f"median {1000 * compute_percentile(samples, 50):,.0f} ms, "
            f"p99 {1000 * compute_percentile(samples, 99):,.0f} ms of {len(samples):,}"
            for samples in self[1:]
        )
        return f"Starts {self.phase}: {baseline}; in a flood, {flooded}"


def compute_percentile(samples, percent):
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1] if samples else math.nan


class StartProbe:
    def __init__(self, cell, client):
        self._cell, self._client, self._path = cell, client, cell.directory / "starts"
        self._path.touch()
        self._path.chmod(0o666)
        self._submissions, self._numbers, self._rng = {}, itertools.count(), random.Random(0)

    @contextmanager
    def run_in_background(self):
        def submit_until_stopped():
            while not is_stopped.wait(self._rng.uniform(0.1, 0.5)):
                with suppress(UnavailableError):
                    self._submit("among faults")

        is_stopped = threading.Event()
        (thread := threading.Thread(target=submit_until_stopped, daemon=True)).start()
        yield
        is_stopped.set()
        thread.join()
        self._wait_for_starts()

    def run_without_faults(self, start_count):
        """In alternating blocks, so that a change in the host's speed affects both alike."""
        until(lambda: all(machine.state == "ready" for machine in self._client.machines()))
        for _ in range(start_count // _BLOCK_SIZE):
            for context in (nullcontext(), flood_api(self._cell)):
                with context:
                    time.sleep(1)  # for the flood to begin, or its backlog to drain
                    for _ in range(_BLOCK_SIZE):
                        self._submit("with no other fault")
                        time.sleep(self._rng.uniform(0.05, 0.15))
                    self._wait_for_starts()

    def list_failures(self):
        statuses = map(self._client.status, self._submissions)
        return [status.failure for status in statuses if status.state == "failed"]

    def compare_percentiles(self):
        delays, start_times = defaultdict(lambda: ([], [])), self._read_start_times()
        for name, (phase, is_flooded, submit_time) in self._submissions.items():
            delays[phase][is_flooded].append(start_times[name] - submit_time)
        return [Comparison(phase, *samples) for phase, samples in delays.items()]

    def _submit(self, phase):
        name = f"probe-{next(self._numbers)}"
        job = {
            "name": name,
            "command": f'date "+{name} %s.%N" >> {self._path}',
            "resources": {"cpu": "200m", "memory": "64Mi"},  # less would throttle its start
            "workdir": "/",
        }
        submission = phase, self._cell.is_flooding, time.time()
        self._client.submit(job)
        self._submissions[name] = submission

    def _read_start_times(self):
        """Of each job's first attempt that ran."""
        lines = reversed(self._path.read_text().splitlines())
        return {name: float(timestamp) for name, timestamp in map(str.split, lines)}

    def _wait_for_starts(self):
        until(lambda: self._submissions.keys() <= self._read_start_times().keys())
