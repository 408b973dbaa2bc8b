"""Forks a task's first process or a health check, inside its limits before any of its code runs.

After a fork, each page that either process touches is copied, and that is most of a launch's cost.
So this module uses `_signal`, without the enumerations that `signal` wraps around it.
"""

import _signal  # type: ignore[import-not-found]
import os
import pwd
import resource
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from cellsched.agents.enclosure import MARKER, Enclosure, go_first_when_out_of_memory
from cellsched.agents.libc import PR_SET_NO_NEW_PRIVS, prctl
from cellsched.agents.namespaces import (
    SHARED_MEMORY,
    create_namespaces,
    join_namespaces,
    join_sandbox,
)
from cellsched.agents.sandbox import SCRIPT_DIRECTORY, WORK, find_bubblewrap, sandboxed
from cellsched.agents.scripts import build_argv, parse_script, write_script
from cellsched.agents.state import FILES, SCRIPTS, StateDirectory
from cellsched.agents.users import StartError, groups_to_switch_to, user_of
from cellsched.cellstate.attempts import REQUIRED_PROGRAMS_VARIABLE, Attempt, Launch
from cellsched.cellstate.clock import read_lease_clock

TOO_LATE = "Its machine lost touch with the cell before it could start."
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEFAULT_OPEN_FILES = 1024  # programs that use select() depend on it

os.get_exec_path()  # it imports a module, which a child must not look for inside an image


@dataclass(frozen=True)
class Child:
    pid: int
    stdout: int
    stderr: int
    failure: int
    """A pipe that closes empty when the program starts, and otherwise says why it did not."""


@dataclass(slots=True)
class _Context:
    launch: Launch
    argv: list[str]
    env: dict[str, str]
    enclosure: Enclosure
    priority: int
    own_directory: Path
    user: pwd.struct_passwd
    groups: list[int] | None
    rlimits: list[tuple[int, tuple[int, int]]]
    start_by: float = float("inf")
    join_pid: int | None = None
    """For a health check: the task's main process, whose namespaces it joins."""


def spawn(
    attempt: Attempt, launch: Launch, enclosure: Enclosure, state: StateDirectory, start_by: float
) -> Child:
    """`start_by` is on the lease's clock."""
    context = _create_context(attempt, launch, enclosure, state, "command")
    user, is_other_user = context.user, context.groups is not None
    commands = {"command": launch.command, "health": (attempt.check or {}).get("command")}
    if launch.workdir is None or launch.root or any(map(parse_script, commands.values())):
        directory = context.own_directory.parent
        # The outer one stays ours, so that no chmod by the task opens its files to others.
        directory.mkdir(0o700, exist_ok=True)
        context.own_directory.mkdir(0o700, exist_ok=True)
        for name, command in commands.items():
            write_script(command, directory / SCRIPTS, name)
        if is_other_user:
            os.chown(context.own_directory, user.pw_uid, user.pw_gid)
            os.chown(directory, -1, user.pw_gid)
            directory.chmod(0o710)

    descriptors: list[int] = []
    try:
        for _ in range(3):
            descriptors += os.pipe()
        readers, writers = descriptors[::2], descriptors[1::2]
        for descriptor in writers[:2] if is_other_user else ():
            os.fchown(descriptor, user.pw_uid, user.pw_gid)  # or it could not open /dev/stdout
        context.start_by = start_by
        pid = _fork(context, writers)
    except OSError:
        for descriptor in descriptors:
            os.close(descriptor)
        raise
    for descriptor in writers:
        os.close(descriptor)
    for descriptor in readers:
        os.set_blocking(descriptor, False)
    return Child(pid, *readers)


def spawn_probe(
    attempt: Attempt, launch: Launch, enclosure: Enclosure, state: StateDirectory, main_pid: int
) -> int:
    """Runs the health command in the task's namespaces, discarding its output. Returns its pid."""
    assert attempt.check
    launch = replace(launch, command=attempt.check["command"])
    context = _create_context(attempt, launch, enclosure, state, "health")
    context.join_pid = main_pid
    with open(os.devnull, "wb", buffering=0) as null:
        return _fork(context, [null.fileno()] * 3)


def _create_context(
    attempt: Attempt, launch: Launch, enclosure: Enclosure, state: StateDirectory, script_name: str
) -> _Context:
    assert launch.command
    user = user_of(launch, state.team_ids)
    own_directory = state.work / f"{attempt.id}/{FILES}"
    home = user.pw_dir if os.path.isdir(user.pw_dir) else launch.workdir or str(own_directory)
    env = {
        "PATH": _PATH,
        "LANG": "C.UTF-8",
        "USER": user.pw_name,
        "HOME": WORK if launch.root else home,
        # Its output is a pipe, which Python would fill for minutes before anyone could read it.
        "PYTHONUNBUFFERED": "1",
        **launch.env,
    }
    if marker := enclosure.trace().get("marker"):
        env[MARKER] = marker
    scripts = SCRIPT_DIRECTORY if launch.root else f"{state.work}/{attempt.id}/{SCRIPTS}"
    command = build_argv(launch.command, f"{scripts}/{script_name}")
    groups, rlimits = groups_to_switch_to(user), _resolve_rlimits(launch)
    return _Context(
        launch, command, env, enclosure, attempt.priority, own_directory, user, groups, rlimits
    )


def _resolve_rlimits(launch: Launch) -> list[tuple[int, tuple[int, int]]]:
    """A job sets soft limits. The hard ones are the agent's, and so the operator's to choose."""
    open_files = min(_DEFAULT_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    limits = []
    for name, value in {"nofile": open_files, **(launch.rlimits or {})}.items():
        kind = getattr(resource, f"RLIMIT_{name.upper()}")
        soft = resource.RLIM_INFINITY if value == "unlimited" else int(value)
        if soft > (hard := resource.getrlimit(kind)[1]):
            raise StartError(
                f"rlimits.{name} is {value}, above the agent's hard limit of {hard}. "
                "Lower it, or raise the agent's."
            )
        limits.append((kind, (soft, hard)))
    return limits


def _fork(context: _Context, outputs: Sequence[int]) -> int:
    # Until the child has dropped our handlers, they would swallow a signal meant to stop it.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, (_signal.SIGTERM, _signal.SIGINT))
    try:
        return os.fork() or _become_task(context, *outputs)
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())


def _become_task(context: _Context, stdout: int, stderr: int, failure: int) -> NoReturn:
    launch, env = context.launch, context.env
    exit_code, problem = 126, "Cannot set up the task: {}."
    try:
        go_first_when_out_of_memory(context.priority)
        _signal.set_wakeup_fd(-1)
        for number in (_signal.SIGTERM, _signal.SIGINT, _signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(number, _signal.SIG_DFL)
        _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
        os.setsid()
        context.enclosure.enter()
        if read_lease_clock() > context.start_by:  # from here on the fuse would find it
            problem = TOO_LATE
            raise TimeoutError
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        _isolate(context)
        if launch.root and not context.join_pid:
            problem = (
                "Cannot run it in its image: {}. Check the image, and that bwrap is installed."
            )
            bubblewrap = find_bubblewrap() or "/usr/bin/bwrap"
            launch = replace(launch, command=context.argv)
            cgroups = context.enclosure.trace().get("paths")
            os.execve(
                bubblewrap, sandboxed(launch, bubblewrap, context.own_directory, cgroups), env
            )
        machine = env.get("CELLSCHED_MACHINE", "this machine")
        if workdir := launch.workdir or (launch.root and WORK):
            problem = (
                f'Cannot enter {workdir} as "{launch.user}" on {machine}: {{}}. '
                "Set another workdir."
            )
            os.chdir(workdir)
        required = filter(None, env.pop(REQUIRED_PROGRAMS_VARIABLE, "").split(":"))
        missing = next((path for path in required if not os.access(path, os.X_OK)), None)
        program = missing or context.argv[0]
        prefix = f'Cannot run "{program}" on {machine}: {{}}.'
        problem = f"{prefix} Check that it is an executable program."
        try:
            if missing:
                raise FileNotFoundError(0, "it is missing or not executable")
            (os.execve if "/" in program else os.execvpe)(program, context.argv, env)
        except FileNotFoundError:
            exit_code, problem = 127, f"{prefix} {_advice(program)}"
            raise
    except BaseException as error:
        cause = getattr(error, "strerror", None) or repr(error)
        os.write(failure, cause.join(problem.rsplit("{}", 1)).encode()[:2000])
    finally:
        os._exit(exit_code)


def _isolate(context: _Context) -> None:
    """Gives this process the task's namespaces, user and limits."""
    launch, join_pid = context.launch, context.join_pid
    if prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0):
        raise PermissionError(0, "it could gain privileges")
    if not (launch.root or (join_pid and join_namespaces(join_pid))):
        directories = f"{launch.workdir}/", str(context.own_directory)
        create_namespaces(
            replace_shared_memory=not any(d.startswith(f"{SHARED_MEMORY}/") for d in directories),
            hide_processes=context.groups is not None,
        )
    if launch.workdir is None:
        os.chdir(context.own_directory)
    if context.groups is not None:
        os.setgroups(context.groups)
        os.setgid(context.user.pw_gid)
        os.setuid(context.user.pw_uid)
    if launch.root and join_pid:
        join_sandbox(join_pid)
    os.umask(launch.umask)
    for kind, limits in context.rlimits:
        resource.setrlimit(kind, limits)


def _advice(program: str) -> str:
    if " " in program:
        return "To run a shell line, put sh -c before it."
    if os.path.isfile(program):
        return "To run this file, put its interpreter before it."
    if program.startswith("/"):
        return "Install it at that path, or give its path on the machine."
    return "Install it on the machine, or give its full path."
