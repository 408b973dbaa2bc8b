import time

import psutil


def until(condition, seconds=90):
    """Returns the condition's first true value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still false after {seconds} s"
        time.sleep(min(0.02 + waited / 10, 0.15))  # looking takes time from other tests
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pid_in(path):
    """Waits for a task to write a pid into the file."""
    return int(until(lambda: path.exists() and path.read_text().strip()))
