"""Listening for connections, and making them over TLS."""

import errno
import os
import resource
import socket
import ssl
from functools import cache

from cellsched.cellstate.errors import CellError, InputError

# OpenSSL's X509_V_ERR_* values, which the ssl module does not name.
_UNKNOWN_ISSUER_CODES = 2, 7, 18, 19, 20, 21
_NAME_MISMATCH_CODES = 62, 64
_VALIDITY_PERIOD_CODES = 9, 10


def listen_on(address: str, option: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f'{option}: "{address}" is not an address. Write it like 127.0.0.1:7460.')
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), int(port)), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]  # the rest repeats the address
        raise CellError(f"Cannot listen on {address}: {cause}. Change {option}.") from None


def listen_on_tcp_and_udp(address: str, option: str) -> tuple[socket.socket, socket.socket]:
    """Both have the same port. Port 0 takes any that is free for both."""
    while True:
        tcp = listen_on(address, option)
        udp = socket.socket(tcp.family, socket.SOCK_DGRAM)
        try:
            udp.bind(tcp.getsockname())
            return tcp, udp
        except OSError as error:
            tcp.close()
            udp.close()
            if error.errno != errno.EADDRINUSE or not address.endswith(":0"):
                raise CellError(
                    f"Cannot listen on {address} for UDP: {error.strerror}. Change {option}."
                ) from None


@cache
def trusted_authorities() -> ssl.SSLContext:
    """The system's, or instead those in CELLSCHED_CA_CERT."""
    try:
        return ssl.create_default_context(cafile=os.environ.get("CELLSCHED_CA_CERT") or None)
    except OSError as error:
        raise InputError(f"CELLSCHED_CA_CERT: {error.strerror}. Name a file in PEM.") from None


def explain_failure(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = error.verify_message.rstrip(".")
        return f"its certificate is not trusted ({cause}). {_advise_on_certificate(error)}"
    if isinstance(error, TimeoutError):
        return "it does not answer"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _advise_on_certificate(error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code in _UNKNOWN_ISSUER_CODES:
        if ca_file := os.environ.get("CELLSCHED_CA_CERT"):
            return f"No CA in CELLSCHED_CA_CERT ({ca_file}) signed it, or its chain is incomplete"
        return "If the cell has its own authority, set CELLSCHED_CA_CERT to that file"
    if error.verify_code in _NAME_MISMATCH_CODES:
        return "Use a name from its subjectAltName in CELLSCHED_URL, or reissue it for this one"
    if error.verify_code in _VALIDITY_PERIOD_CODES:
        return "Renew it, or correct this host's clock"
    return (
        "Reissue it or its CA to meet RFC 5280: a CA needs critical basicConstraints and "
        "keyUsage=keyCertSign. Check with `openssl verify -x509_strict`"
    )


def raise_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def is_taken(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            return error.errno == errno.EADDRINUSE
    return False
