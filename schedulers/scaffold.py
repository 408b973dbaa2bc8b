"""`scheduler new`: a working policy and its test, to start from."""

import keyword
from importlib.util import find_spec
from pathlib import Path

from cellsched.cellstate.errors import InputError

_POLICY = '''\
from cellsched.schedulers import Scheduler


class {name}(Scheduler):
    def score(self, job, machines):
        """Rate the machines that the job's next task fits on. The highest wins; -inf declines.

        Columns: free.cpu_millis, free.memory_bytes, the same under capacity, name, label(key).
        """
        return machines.free.cpu_millis
'''
_TEST = """\
from cellsched.schedulers.testing import job, machine, run
from {module} import {name}


def test_each_task_goes_to_the_emptiest_machine():
    machines = [machine("small", cpu=4), machine("large", cpu=8, used_cpu=1)]
    placed = run({name}(), machines, [job("web", count=3, cpu=2)])
    assert placed == {{"web": ["large", "large", "small"]}}
"""


def create_policy(path: Path) -> tuple[str, Path]:
    """Returns the POLICY that names it, and the path of its test."""
    module = path.stem
    name = "".join(word.capitalize() for word in module.split("_"))
    if path.suffix != ".py" or not all(
        w.isidentifier() and not keyword.iskeyword(w) for w in (module, name)
    ):
        raise InputError(f'Python could not import "{path.name}". Name it like my_policy.py.')
    test = path.with_name(f"test_{path.name}")
    if existing := next(filter(Path.exists, (path, test)), None):
        raise InputError(f"{existing} already exists. Choose another name.")
    if find_spec(module):
        raise InputError(f'"{module}" would hide a module of that name. Choose another.')
    name = "MyScheduler" if name == "Scheduler" else name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(_POLICY.format(name=name), "utf-8")
    test.write_text(_TEST.format(name=name, module=module), "utf-8")
    return f"{path}:{name}", test
