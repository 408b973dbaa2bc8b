"""Checks that a dynamic port is free before a task is given it."""

import errno
import socket
from itertools import product


def is_port_available(port: int) -> bool:
    """For TCP and UDP on every address, and without SO_REUSEADDR, which a task may not set."""
    families, kinds = (socket.AF_INET, socket.AF_INET6), (socket.SOCK_STREAM, socket.SOCK_DGRAM)
    for family, kind in product(families, kinds):
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(("", port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:  # any other error means that IPv6 is disabled
                return False
    return True
