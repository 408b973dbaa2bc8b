import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

PROGRAM = str(Path(sys.executable).with_name("cellsched"))
ROOT = Path(__file__).parents[1]


def cellsched(*arguments, code=0, **options):
    """Runs the installed program, and checks its exit code and that it printed no traceback."""
    options = {"capture_output": True, "text": True, "timeout": 400} | options
    result = subprocess.run([PROGRAM, *map(str, arguments)], **options)
    assert "Traceback" not in str(result.stderr), result.stderr
    assert result.returncode == code, (result.stdout, result.stderr)
    return result


def cellsched_json(*arguments, **options):
    return json.loads(cellsched(*arguments, "--json", **options).stdout)


def on_a_terminal(*arguments, columns=80):
    """All that the program writes."""
    ours, theirs = pty.openpty()
    env, shown = os.environ | {"COLUMNS": str(columns)}, b""
    with subprocess.Popen([PROGRAM, *arguments], stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
    assert process.returncode == 0, shown
    return shown.decode()
