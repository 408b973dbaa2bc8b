"""The process that owns a host's tasks. It is small and has one thread, so that it forks quickly.

It takes orders from the agent over a Unix socket, as lines of JSON, and answers with each attempt
whenever that changes. It exits once no agent is connected and no task is left.
"""

import json
import math
import os
import selectors
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from errno import EAGAIN, EDQUOT, EIO, EMFILE, ENFILE, ENOMEM, ENOSPC, EROFS
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from cellsched.agents.enclosure import Limits, find_enclosure
from cellsched.agents.fuse import Fuse
from cellsched.agents.hierarchy import Hierarchy, delegated
from cellsched.agents.libc import PR_SET_CHILD_SUBREAPER, prctl
from cellsched.agents.logs import LogWriter
from cellsched.agents.pressure import MemoryGuard
from cellsched.agents.probes import Probes
from cellsched.agents.spawn import TOO_LATE, spawn
from cellsched.agents.state import StateDirectory
from cellsched.agents.task import EVICTION_GRACE_SECONDS_MAX, Task
from cellsched.agents.users import StartError
from cellsched.cellstate.attempts import (
    CAPABILITIES,
    FORCED_GRACE_SECONDS_MAX,
    PROTOCOL_VERSION,
    Attempt,
    Launch,
    Stream,
)
from cellsched.cellstate.clock import read_lease_clock
from cellsched.cellstate.codec import decode_record, encode_record

_TICK_SECONDS = 0.2
_FIRST_AGENT_SECONDS = 10.0
_PIPE_BYTES = 1 << 16
_HOST_ERRORS = {ENOSPC, EDQUOT, EROFS, EIO, EMFILE, ENFILE, ENOMEM, EAGAIN}


@contextmanager
def _contain_errors() -> Iterator[None]:
    """An error about one task must not end the supervisor, and with it every other task."""
    try:
        yield
    except Exception:
        _log_once(traceback.format_exc())


@lru_cache
def _log_once(text: str) -> None:
    with suppress(OSError):
        os.write(2, text.encode(errors="replace"))


class Supervisor:
    def __init__(self, state: StateDirectory, cgroups: Hierarchy | None) -> None:
        self._state, self._cgroups = state, cgroups
        self._tasks: dict[int, Task] = {}
        self._by_pid: dict[int, Task] = {}
        self._probes = Probes()
        self._exiting: set[int] = set()
        self._ended: dict[int, Attempt] = {}
        self._selector = selectors.DefaultSelector()
        self._agent: socket.socket | None = None
        self._inbox, self._outbox = bytearray(), bytearray()
        self._awaits_agent_until = time.monotonic() + _FIRST_AGENT_SECONDS
        self._shutting_down = False
        self._guard, self._fuse = MemoryGuard(), Fuse(state)

    def serve(self, listener: socket.socket) -> None:
        self._handle_signals()
        self._recover()
        self._watch(listener.fileno(), partial(self._accept, listener))
        next_tick = 0.0
        while self._tasks or (self._is_needed() and not self._shutting_down):
            idle = self._agent and not self._tasks and not self._outbox
            pause = min(max(self._guard.next_check - time.monotonic(), 0.01), _TICK_SECONDS / 4)
            ready = self._selector.select(None if idle else pause)
            # First, so that no order is applied to a task that had ended, or to a lease that had.
            self._reap()
            self._fence()
            for key, _ in ready:
                if self._selector.get_map().get(key.fd) is key:
                    key.data()
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
                self._probes.enforce()
                for task in self._tasks.values():
                    with _contain_errors():
                        task.enforce()
                    if task.tails_are_due():
                        news = replace(task.attempt, tails=task.tails())
                        self._send({"attempts": [encode_record(news)]})
            self._guard.check(self._tasks.values())
            for task in self._tasks.values() if self._shutting_down else ():
                task.stop("drained", "Its machine was shut down.", FORCED_GRACE_SECONDS_MAX)
            self._reap()
            self._fence()
            self._finish()
            self._flush()
        self._fuse.disarm()

    def _is_needed(self) -> bool:
        return self._agent is not None or time.monotonic() < self._awaits_agent_until

    def _handle_signals(self) -> None:
        # Orphaned descendants of tasks come to us, so their exits wake us too.
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # What `nohup` or a shell's `&` had the agent ignore, its tasks would otherwise ignore too.
        for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
            if signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "_shutting_down", True))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._watch(reader, partial(os.read, reader, _PIPE_BYTES))

    def _watch(self, descriptor: int, on_readable: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, on_readable)

    def _close(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        os.close(descriptor)

    # The agent's connection.

    def _accept(self, listener: socket.socket) -> None:
        self._hang_up()
        self._agent, _ = listener.accept()
        self._agent.setblocking(False)
        self._awaits_agent_until = 0
        self._watch(self._agent.fileno(), partial(self._take_orders, self._agent))
        live = (task.attempt for task in self._tasks.values())
        attempts = [encode_record(each) for each in (*self._ended.values(), *live)]
        self._send(
            {
                "protocol": PROTOCOL_VERSION,
                "capabilities": sorted(CAPABILITIES),
                "attempts": attempts,
            }
        )

    def _hang_up(self) -> None:
        if self._agent:
            self._close(self._agent.detach())
        self._agent, self._inbox, self._outbox = None, bytearray(), bytearray()

    def _take_orders(self, agent: socket.socket) -> None:
        data = b""
        with suppress(ConnectionError):
            data = agent.recv(_PIPE_BYTES)
        if not data:
            return self._hang_up()
        *lines, self._inbox = (self._inbox + data).split(b"\n")
        for order in map(json.loads, lines):
            with _contain_errors():
                self._handle_order(order)
        return None

    def _handle_order(self, order: dict[str, Any]) -> None:
        match order:
            case {"start": attempt, "launch": launch, "log_dir": logs, "log_bytes": cap}:
                records = decode_record(Attempt, attempt), decode_record(Launch, launch)
                self._start(*records, Path(logs), cap)
            case {"stop": attempt_id, "hurry": hurry} if attempt_id in self._tasks:
                grace_max = EVICTION_GRACE_SECONDS_MAX if hurry else math.inf
                self._tasks[attempt_id].stop("stopped", grace_max=grace_max)
            case {"end": attempt_id, "reason": reason} if task := self._tasks.get(attempt_id):
                task.stop(reason, order["message"], 0 if reason == "disk" else math.inf)
            case {"stop_at": stop_at, "kill_at": kill_at}:
                self._fuse.renew(stop_at, kill_at)
            case {"healthy": attempt_id} if task := self._tasks.get(attempt_id):
                task.attempt = replace(task.attempt, is_healthy=True)
                self._publish(task.attempt, task)
            case {"probe": attempt_id} if attempt_id in self._tasks:
                if not self._probes.start(self._tasks[attempt_id], self._state):
                    self._send({"probed": attempt_id, "code": 126})
            case {"memory_bytes": capacity}:
                self._guard.capacity_bytes = capacity
            case {"forget": attempt_id} if self._ended.pop(attempt_id, None):
                self._state.forget(attempt_id)
            case {"measure": _}:
                self._send({"meters": self._read_meters(), "at": time.monotonic()})

    def _send(self, message: dict[str, Any]) -> None:
        if self._agent:
            self._outbox += json.dumps(message).encode() + b"\n"

    def _flush(self) -> None:
        """Never blocks: a frozen agent must not hold up any task's output or timeout."""
        if self._agent and self._outbox:
            with suppress(BlockingIOError, ConnectionError):
                del self._outbox[: self._agent.send(self._outbox)]

    def _read_meters(self) -> list[tuple[int, float, int]]:
        meters = []
        for attempt_id, task in self._tasks.items():
            if meter := task.read_meter():
                meters.append((attempt_id, meter.cpu_seconds, meter.memory_bytes))
        return meters

    # The tasks.

    def _recover(self) -> None:
        """An earlier supervisor's tasks have lost their pipes and their parent: end them."""
        self._state.remove_empty_journals()
        for attempt, trace in self._state.recall():
            if attempt.ended_at is not None:
                self._ended[attempt.id] = attempt
                continue
            task = Task(attempt, Launch(None, {}, ""), find_enclosure(trace))
            task.stop("lost", "Its host or its supervisor went down.", grace_max=0)
            self._tasks[attempt.id] = task
            self._exiting.add(attempt.id)

    def _start(self, attempt: Attempt, launch: Launch, log_dir: Path, log_bytes: int) -> None:
        if attempt.id in self._tasks or attempt.id in self._ended or self._shutting_down:
            return
        launch.env["CELLSCHED_ATTEMPT_ID"] = str(attempt.id)
        if self._cgroups:
            trace: dict[str, Any] = {"paths": self._cgroups.child(str(attempt.id)).paths}
        else:
            trace = {"marker": os.urandom(8).hex()}
        task = self._tasks[attempt.id] = Task(attempt, launch, find_enclosure(trace))
        if launch.refusal:
            task.failed_to_start(launch.refusal[1], launch.refusal[0])
            self._exiting.add(attempt.id)
            return
        try:
            # On disk first: an attempt that may have started must never start again.
            self._state.record(attempt, task.enclosure.trace())
            sizes = attempt.cpu_millis, attempt.memory_bytes, launch.max_processes
            task.enclosure.build(Limits(*sizes, attempt.priority))
            if attempt.at_most_once:
                self._fuse.arm()
            # An order that has outlived the lease may have been carried out elsewhere by now.
            child = spawn(attempt, launch, task.enclosure, self._state, self._fuse.stop_at)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _HOST_ERRORS:
                self._send({"host_error": (message := f"Cannot start tasks: {error.strerror}.")})
                task.failed_to_start(message, "lost")
            else:
                task.failed_to_start(str(error))
            self._exiting.add(attempt.id)
            return
        task.enclosure.adopt(child.pid)
        task.pid, task.failure_pipe = child.pid, child.failure
        self._by_pid[child.pid] = task
        self._watch(child.failure, partial(self._confirm_start, task))
        secrets = [launch.env[name].encode() for name in launch.secret_names]
        pipes: dict[Stream, int] = {"stdout": child.stdout, "stderr": child.stderr}
        for stream, pipe in pipes.items():
            log = LogWriter(log_dir / str(attempt.id), stream, log_bytes, secrets)
            task.outputs[pipe] = task.logs[stream] = log
            self._watch(pipe, partial(self._copy_output, task, pipe))

    def _confirm_start(self, task: Task) -> None:
        if task.failure_pipe is None:
            return
        failure = os.read(task.failure_pipe, _PIPE_BYTES)
        self._close(task.failure_pipe)
        task.failure_pipe = None
        if problem := failure.decode(errors="replace"):
            task.failed_to_start(problem, "lost" if problem == TOO_LATE else "start_failed")
        else:
            task.attempt = replace(task.attempt, started_at=time.time())
            self._publish(task.attempt, task)

    def _copy_output(self, task: Task, pipe: int, *, last: bool = False) -> None:
        try:
            # One read empties a pipe, even one that the task has enlarged to the usual maximum.
            data = os.read(pipe, _PIPE_BYTES * 16 if last else _PIPE_BYTES)
        except BlockingIOError:
            if not last:
                return
            data = b""
        task.outputs[pipe].write(data)
        task.has_new_output = True
        if last or not data:
            task.outputs.pop(pipe).close()
            self._close(pipe)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                if task := self._by_pid.pop(pid, None):
                    task.exited(status, usage.ru_maxrss << 10)
                    self._confirm_start(task)
                    self._exiting.add(task.attempt.id)
                elif (attempt_id := self._probes.handle_exit(pid)) is not None:
                    code = os.waitstatus_to_exitcode(status)
                    self._send({"probed": attempt_id, "code": code})
                elif pid == self._fuse.pid:
                    self._fuse.handle_exit()
                    self._restart_fence()

    def _restart_fence(self) -> None:
        if tasks := [task for task in self._tasks.values() if task.attempt.at_most_once]:
            try:
                self._fuse.arm()
            except StartError as error:
                for task in tasks:
                    task.stop("lost", str(error), grace_max=0)

    def _fence(self) -> None:
        if self._fuse.pid and (now := read_lease_clock()) >= self._fuse.stop_at:
            for task in self._tasks.values():
                task.fence(max(self._fuse.kill_at - now, 0))

    def _finish(self) -> None:
        for task in [self._tasks[attempt_id] for attempt_id in self._exiting]:
            attempt = None
            with _contain_errors():
                attempt = task.finish()
            if attempt:
                for pipe in list(task.outputs):
                    self._copy_output(task, pipe, last=True)
                attempt = task.with_last_words(attempt)
                del self._tasks[attempt.id]
                self._exiting.remove(attempt.id)
                self._ended[attempt.id] = attempt
                self._publish(attempt, task)

    def _publish(self, attempt: Attempt, task: Task) -> None:
        with suppress(OSError):  # on a full disk, what is in memory still reaches the agent
            self._state.record(attempt, task.enclosure.trace())
        self._send({"attempts": [encode_record(attempt)]})


def main(state_dir: str, enforcement: str) -> None:
    os.umask(0o022)  # tasks read their scripts and their cgroup's limits
    state = StateDirectory(Path(state_dir))
    with ExitStack() as stack:
        if not (lock := state.lock("supervisor")):
            return
        stack.enter_context(lock)
        # Now, not at the first task: by then an upgrade may have replaced the module's file.
        import_module("cellsched.agents." + enforcement)
        cgroups = None
        if enforcement == "cgroups":
            cgroups = stack.enter_context(delegated()).child(f"cellsched-{state.agent_id()}")
            cgroups.create()
            stack.callback(cgroups.remove)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        with state.socket_path() as path:
            Path(path).unlink(missing_ok=True)
            listener.bind(path)
        listener.listen()
        Supervisor(state, cgroups).serve(listener)


if __name__ == "__main__":
    main(*sys.argv[1:])
