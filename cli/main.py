"""The `cellsched` program, and how it ends when something goes wrong."""

import gc
import os
import sys

from cellsched.cellstate.errors import CellError
from cellsched.cli.printing import say
lazy from cellsched.cli.app import build_app


def main() -> None:
    # Imports make no garbage, and at the exit none matters. Looking for it takes 20 ms.
    gc.set_threshold(200_000)
    try:
        try:
            build_app(sys.argv[1:])(prog_name="cellsched")
        finally:
            gc.freeze()
            print(end="", flush=True)
    except CellError as error:
        say(f"Error: {error}")
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # as under `| head`
            say(f"Error: {error.filename or 'input or output'}: {error.strerror or error}.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would fail to flush it again
        sys.exit(1)
