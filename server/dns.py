"""Answers for the zone `cell.`. docs/services.md lists its names."""

import asyncio
import ipaddress
import random
import re
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rdataclass
import dns.rrset
import psutil
from dns.rcode import Rcode
from dns.rdatatype import RdataType

from cellsched.cellstate.store.database import OUTAGES, Pool
from cellsched.cellstate.store.discovery import find_named, has_subdomains
from cellsched.cellstate.views import Endpoint
from cellsched.server.loop_budget import LoopBudget

TTL_SECONDS = 1
_CACHE_SECONDS = 0.25
_HOST_CACHE_SECONDS = 30
_CACHED_MAX = 10_000
_RECORDS_MAX = 300
_DATABASE_READS_MAX = 2
_NAME = re.compile(r"(?:(?:_([a-z0-9_-]+)\.)?_(tcp|udp)\.)?(?:(.+)\.)?cell\.")
_HOST = re.compile(r"([0-9a-f]{8}|[0-9a-f]{32})\._host")
_SOA = f"cell. cell. 1 60 60 60 {TTL_SECONDS}"

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class Zone:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._loop_budget = pool, LoopBudget()
        self._read_slots = asyncio.Semaphore(_DATABASE_READS_MAX)
        self._cache: dict[tuple[object, str], tuple[float, asyncio.Future[Any]]] = {}

    async def answer(
        self, wire: bytes, server_ip: Address, size_max: int | None = None
    ) -> bytes | None:
        """`server_ip` is the address that the query was sent to."""
        await self._loop_budget.acquire()
        try:
            query = dns.message.from_wire(wire)
            response = dns.message.make_response(query)
        except dns.exception.DNSException, ValueError:
            return None
        name = query.question[0].name.to_text().lower() if len(query.question) == 1 else ""
        if query.edns > 0:
            response.set_rcode(Rcode.BADVERS)
        elif (
            query.opcode() != dns.opcode.QUERY
            or not (match := _NAME.fullmatch(name))
            or query.question[0].rdclass != dns.rdataclass.IN
        ):
            response.set_rcode(Rcode.REFUSED)
        else:
            try:
                await self._fill(response, server_ip, *match.groups(""))
            except OUTAGES:
                response.set_rcode(Rcode.SERVFAIL)
        return response.to_wire(
            max_size=size_max or max(query.payload, 512), prefer_truncation=True
        )

    async def _fill(
        self, response: dns.message.Message, server_ip: Address, port: str, protocol: str, name: str
    ) -> None:
        [question] = response.question
        found = await self._find_targets(name, server_ip) if name else []
        await self._loop_budget.acquire()

        def add(section: list[Any], owner: Any, kind: RdataType, texts: Iterable[str]) -> None:
            if texts := list(texts):
                section.append(dns.rrset.from_text_list(owner, TTL_SECONDS, "IN", kind, texts))

        if not (name or protocol):
            apex_records = {RdataType.SOA: [_SOA], RdataType.NS: [_host_name(server_ip)]}
            add(response.answer, "cell.", question.rdtype, apex_records.get(question.rdtype, ()))
        elif question.rdtype == RdataType.SRV and (port or not protocol):
            targets = [
                (ip, number)
                for ip, ports in found
                for label, number in ports.items()
                if port in ("", label.lower())
            ]
            texts = (f"0 1 {number} {_host_name(ip)}" for ip, number in targets)
            add(response.answer, question.name, RdataType.SRV, texts)
            for ip in {ip for ip, _ in targets}:
                add(response.additional, _host_name(ip), _kind_of(ip), [str(ip)])
        elif not protocol:
            texts = (str(ip) for ip, _ in found if _kind_of(ip) == question.rdtype)
            add(response.answer, question.name, question.rdtype, texts)
        response.flags |= dns.flags.AA
        if not response.answer:
            add(response.authority, "cell.", RdataType.SOA, [_SOA])
            # To a resolver, NXDOMAIN also denies every name below this one (RFC 8020).
            is_parent = not (found or protocol) and (
                name in ("", "_host") or await self._read_cached(has_subdomains, name)
            )
            response.set_rcode(Rcode.NOERROR if found or is_parent else Rcode.NXDOMAIN)

    async def _find_targets(
        self, name: str, server_ip: Address
    ) -> list[tuple[Address, dict[str, int]]]:
        if host := _HOST.fullmatch(name):
            return [(ipaddress.ip_address(bytes.fromhex(host[1])), {})]
        endpoints = await self._endpoints(name)
        return [
            (ip, each.ports)
            for each in random.sample(endpoints, min(len(endpoints), _RECORDS_MAX))
            if (ip := await self._find_reachable_ip(each.host, server_ip))
        ]

    async def _endpoints(self, name: str) -> list[Endpoint]:
        index, _, rest = name.partition(".")
        if (endpoints := await self._read_cached(find_named, name)) or not index.isdecimal():
            return endpoints
        return [
            each for each in await self._read_cached(find_named, rest) if str(each.index) == index
        ]

    def _read_cached[Result](
        self, read: Callable[[Pool, str], Awaitable[Result]], name: str
    ) -> Awaitable[Result]:
        async def read_in_slot() -> Result:
            async with self._read_slots:  # queries need no token, and must not exhaust the pool
                return await read(self._pool, name)

        return self._cached(read, name, _CACHE_SECONDS, read_in_slot)

    async def _find_reachable_ip(self, host: str, server_ip: Address) -> Address | None:
        ip = await self._ip(host)
        if not (ip and ip.is_loopback):
            return ip
        if host in (str(ip), "localhost"):
            return ip if server_ip.is_loopback else None
        # /etc/hosts often maps this host's own name to 127.0.1.1, which no other host can use.
        if not server_ip.is_loopback:
            return server_ip
        external_ip: Address | None = await self._cached(
            _find_external_ip, "", _HOST_CACHE_SECONDS, lambda: asyncio.to_thread(_find_external_ip)
        )
        return external_ip or ip

    async def _ip(self, host: str) -> Address | None:
        with suppress(ValueError):
            return ipaddress.ip_address(host)

        async def look_up() -> Address | None:
            with suppress(OSError, ValueError):
                found = await asyncio.get_running_loop().getaddrinfo(host, None)
                return min((ipaddress.ip_address(each[4][0]) for each in found), key=_kind_of)
            return None

        return await self._cached(Address, host, _HOST_CACHE_SECONDS, look_up)  # type: ignore[no-any-return]

    def _cached(
        self, kind: object, key: str, seconds: float, read: Callable[[], Awaitable[Any]]
    ) -> Awaitable[Any]:
        """Questions that come together share one read."""
        if len(self._cache) > _CACHED_MAX:
            self._cache.clear()
        if time.monotonic() > self._cache.get((kind, key), (0, None))[0]:
            self._cache[kind, key] = time.monotonic() + seconds, asyncio.ensure_future(read())
        return asyncio.shield(self._cache[kind, key][1])


def _host_name(ip: Address) -> str:
    return f"{ip.packed.hex()}._host.cell."


def _kind_of(ip: Address) -> RdataType:
    return RdataType.A if ip.version == 4 else RdataType.AAAA


def _find_external_ip() -> Address | None:
    """The IPv4 address of the first interface that is up, other than loopback."""
    statistics = psutil.net_if_stats()
    ips = (
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name in statistics and statistics[name].isup
    )
    return next((ip for ip in ips if not (ip.is_loopback or ip.is_link_local)), None)
