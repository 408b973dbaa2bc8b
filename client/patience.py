"""Following a job through a short outage."""

import time
from collections.abc import Callable

from cellsched.cellstate.errors import UnavailableError

OUTAGE_SECONDS_MAX = 120.0


def patiently[Result](call: Callable[[], Result], seconds: float = OUTAGE_SECONDS_MAX) -> Result:
    deadline = time.monotonic() + min(seconds, OUTAGE_SECONDS_MAX)
    while True:
        try:
            return call()
        except UnavailableError as error:
            if time.monotonic() >= deadline:
                raise UnavailableError(f"{error} The job itself was not stopped.") from None
            time.sleep(max(min(error.retry_after_seconds, deadline - time.monotonic()), 0.25))
