"""Parses a PostgreSQL URL by libpq's rules, once for both drivers.

psycopg supports every libpq option and asyncpg only some. An option that asyncpg cannot honour is
rejected for both, so that no command accepts a URL on which the server would fail or be weaker.
"""

import os
import re
import ssl
from dataclasses import dataclass
from urllib.parse import unquote, urlencode

from cellsched.cellstate.errors import InputError

APPLICATION_NAME = "cellsched"

_URL = re.compile(r"postgres(?:ql)?://(?:([^@/:]*)(?::([^@/]*))?@)?([^/?]*)/?([^?]*)\??(.*)", re.S)
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:\[\]@]*))(?::([0-9]*))?")
_MALFORMED = "the URL is malformed. Percent-encode any @, / or ? in the password"
_ASYNCPG_OPTIONS = {
    *("user", "password", "passfile", "dbname", "options", "krbsrvname", "gsslib"),
    *("sslmode", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
}
_INTEGER_OPTIONS = {
    *("connect_timeout", "tcp_user_timeout"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
}
_OTHER_OPTIONS = {"host", "hostaddr", "port", "fallback_application_name"}
_SATISFIED_VALUES = {
    "application_name": (APPLICATION_NAME,),  # `db upgrade` finds the cell's processes by it
    "channel_binding": ("disable", "prefer"),
    "client_encoding": ("UTF8", "utf8", "UTF-8", "utf-8"),
    "gssdelegation": ("0",),
    "gssencmode": ("disable", "prefer"),
    "load_balance_hosts": ("disable", "random"),
    "sslcertmode": ("allow",),
    "sslcompression": ("0",),
    "sslsni": ("1",),
    "target_session_attrs": ("any", "primary", "read-write"),
}
"""The values that every connection of ours satisfies anyway."""
_VARIABLES = {
    "channel_binding": "PGCHANNELBINDING",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "gssencmode": "PGGSSENCMODE",
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "options": "PGOPTIONS",
    "port": "PGPORT",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "service": "PGSERVICE",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcrldir": "PGSSLCRLDIR",
    "sslmode": "PGSSLMODE",
    "sslrootcert": "PGSSLROOTCERT",
}
"""The libpq environment variables that asyncpg ignores, or that this module must see."""


@dataclass(frozen=True, repr=False)
class DatabaseUrl:
    options: dict[str, str]
    """As libpq keywords, with the password."""

    def list_asyncpg_urls(self) -> list[str]:
        """One URL for each host."""
        hosts, ports = (self.options.get(name, "").split(",") for name in ("host", "port"))
        shared = {name: value for name, value in self.options.items() if name in _ASYNCPG_OPTIONS}
        addresses = (
            {"host": f"[{host}]" if ":" in host and host[0] != "/" else host, "port": port or 5432}
            for host, port in zip(
                hosts, ports * len(hosts) if len(ports) == 1 else ports, strict=True
            )
        )
        return [f"postgresql://?{urlencode(shared | address)}" for address in addresses]

    def get_integer(self, name: str, default: int) -> int:
        return int(self.options.get(name, default))


def parse_database_url(url: str) -> DatabaseUrl:
    """Raises `InputError`, whose message quotes no value: one may be part of the password."""
    options = {name: value for name, key in _VARIABLES.items() if (value := os.environ.get(key))}
    options |= _split_url(url)
    for name, value in options.items():
        _check_option(name, value)
    if "hostaddr" in options:
        if "host" in options:
            raise _make_error("hostaddr is not supported together with host. Give only one")
        options["host"] = options.pop("hostaddr")
    ports = options.get("port", "").split(",")
    if len(ports) not in (1, options.get("host", "").count(",") + 1):
        raise _make_error("give one port, or one for each host")
    if options.get("sslrootcert") == "system":
        if options.setdefault("sslmode", "verify-full") != "verify-full":
            raise _make_error("sslrootcert=system needs sslmode=verify-full")
        if not (ca_file := ssl.get_default_verify_paths().cafile):
            raise _make_error("sslrootcert=system finds no CA file on this host. Give its path")
        options["sslrootcert"] = ca_file
    return DatabaseUrl(options)


def _split_url(url: str) -> dict[str, str]:
    malformed = _make_error(_MALFORMED)
    if not (match := _URL.fullmatch(url)):
        raise malformed
    user, password, authority, dbname, query = match.groups("")
    hosts, ports = [], []
    for address in authority.split(","):
        if not (host := _HOST.fullmatch(address)) or "@" in dbname:
            raise malformed
        hosts.append(host[1] or host[2])
        ports.append(host[3] or "")
    options = {"user": user, "password": password, "dbname": dbname}
    options |= {"host": ",".join(hosts), "port": ",".join(ports)}
    for parameter in filter(None, query.split("&")):
        name, separator, value = parameter.partition("=")
        if not (separator and name.isidentifier()):
            raise malformed
        options |= {"sslmode": "require"} if parameter == "ssl=true" else {name: value}
    return {name: unquote(value) for name, value in options.items() if value}


def _check_option(name: str, value: str) -> None:
    is_from_environment = name in _VARIABLES and os.environ.get(_VARIABLES[name]) == value
    subject = f"{name} (from {_VARIABLES[name]})" if is_from_environment else name
    if name in _SATISFIED_VALUES:
        if value not in (allowed := _SATISFIED_VALUES[name]):
            raise _make_error(f"{subject} is supported only as {' or '.join(allowed)}")
    elif name in _INTEGER_OPTIONS or name == "port":
        if not re.fullmatch(r"[0-9,]+" if name == "port" else r"[0-9]{1,9}", value):
            raise _make_error(f"{subject} must be a whole number")
    elif name not in _ASYNCPG_OPTIONS | _OTHER_OPTIONS:
        if "@" in value:  # then the name may be part of a password
            raise _make_error(_MALFORMED)
        raise _make_error(
            f"{subject} is not supported. Remove it; sslmode=verify-full authenticates the database"
        )


def _make_error(problem: str) -> InputError:
    return InputError(f"CELLSCHED_DATABASE_URL: {problem}.")
