"""The demo, installed as users install it, away from the checkout: `make test-install`."""

import json
import os
import pwd
import shutil
import subprocess
import sys

import pytest

from cellsched.local.process import as_user
from tests.commands import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

# Under root, a symbolic link may lead through root's home, which the ordinary user cannot enter.
PYTHON = os.path.realpath(sys.executable)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_works_for_root_and_for_an_ordinary_user(source, open_directory):
    clone, venv = open_directory / "clone", open_directory / "venv"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    subprocess.run([PYTHON, "-m", "venv", venv], check=True)
    pip = [venv / "bin/pip", "--quiet"]
    target = f"git+{clone.as_uri()}"
    if source == "wheel":
        subprocess.run(
            [*pip, "wheel", "--no-deps", "--wheel-dir", open_directory, clone], check=True
        )
        target = next(open_directory.glob("*.whl")).as_uri()
    constraints = ["--only-binary=:all:", "--constraint", clone / "constraints.txt"]
    subprocess.run([*pip, "install", *constraints, f"cellsched[postgres] @ {target}"], check=True)
    shutil.rmtree(clone)

    (scratch := open_directory / "tmp").mkdir()
    scratch.chmod(0o1777)
    for user in [None, pwd.getpwnam("nobody")] if os.geteuid() == 0 else [None]:
        demo = subprocess.run(
            [venv / "bin/cellsched", "demo", "--json"],
            env={"PATH": os.defpath, "TMPDIR": str(scratch)},
            cwd="/",
            stdout=subprocess.PIPE,
            check=True,
            **as_user(user),
        )
        assert json.loads(demo.stdout)["hog_reason"] == "oom"
        assert not list(scratch.iterdir())
