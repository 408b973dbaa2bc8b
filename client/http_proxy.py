"""The proxy that `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy` choose for a server."""

import os
from base64 import b64encode
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
lazy from ipaddress import ip_address, ip_network
lazy from urllib.request import getproxies_environment, proxy_bypass

from cellsched.cellstate.errors import InputError

_VARIABLES = "http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"


class HttpProxy(NamedTuple):
    host: str
    port: int
    headers: dict[str, str]


def find_proxy(url: str) -> HttpProxy | None:
    server = urlsplit(url)
    if not any(map(os.environ.get, _VARIABLES)) or _is_loopback(server.hostname or ""):
        return None
    proxies = getproxies_environment()
    scheme = server.scheme if server.scheme in proxies else "all"
    if (
        scheme not in proxies
        or proxy_bypass(server.netloc)
        or _is_in_networks(server.hostname or "", proxies.get("no", ""))
    ):
        return None
    with suppress(ValueError):
        proxy = urlsplit(proxies[scheme] if "://" in proxies[scheme] else f"//{proxies[scheme]}")
        if proxy.scheme in ("", "http") and proxy.hostname:
            login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
            headers = {"Proxy-Authorization": f"Basic {b64encode(login).decode()}"}
            return HttpProxy(proxy.hostname, proxy.port or 80, headers if proxy.username else {})
    raise InputError(
        f"{scheme}_proxy is not of the form http://HOST:PORT. "
        f"Correct it, or add {server.hostname} to no_proxy."
    )


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return (address := ip_address(host)).is_loopback or address.is_unspecified
    return f".{host.rstrip('.')}".endswith(".localhost")


def _is_in_networks(host: str, no_proxy: str) -> bool:
    """urllib matches only names, while curl and Go also accept addresses in CIDR notation."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False
