"""Keeps what a policy prints out of a command's result."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Also redirects the file descriptor, which worker processes and native libraries use."""
    original_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original_descriptor, 1)
        os.close(original_descriptor)
