"""Serves the DNS zone over UDP and TCP."""

import asyncio
import socket
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from typing import Any

from cellsched.cellstate.store.database import Pool
from cellsched.server.dns import Address, Zone

_PENDING_QUERIES_MAX = 1000
_CONNECTIONS_MAX = 256
_CONNECTION_SECONDS_MAX = 10
_QUERY_BYTES_MAX = 4096


async def serve_dns(tcp: socket.socket, udp: socket.socket, pool: Pool) -> None:
    zone, replies, connections = Zone(pool), set[asyncio.Task[None]](), set[object]()
    udp.setblocking(False)
    if udp.family == socket.AF_INET:
        udp.setsockopt(socket.IPPROTO_IP, socket.IP_PKTINFO, 1)
    else:
        udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)

    async def reply(wire: bytes, packet_info: tuple[int, int, bytes], sender: Any) -> None:
        """On a wildcard socket the kernel would choose the source, and resolvers drop any other."""
        level, kind, data = packet_info
        if udp.family == socket.AF_INET:  # in_pktinfo: interface, local address, destination
            packed_ip, data = data[4:8], bytes(4) + data[4:]  # routing chooses the interface
        else:  # in6_pktinfo: address, interface
            packed_ip, data = data[:16], data[:16] + bytes(4)
        if answer := await zone.answer(wire, _unmap_ipv4(ip_address(packed_ip))):
            with suppress(OSError):
                udp.sendmsg([answer], [(level, kind, data)], 0, sender)

    def receive() -> None:
        with suppress(OSError):
            wire, ancillary, _, sender = udp.recvmsg(_QUERY_BYTES_MAX, socket.CMSG_SPACE(20))
            if ancillary and len(replies) < _PENDING_QUERIES_MAX:  # or the resolver will retry
                replies.add(task := asyncio.create_task(reply(wire, ancillary[0], sender)))
                task.add_done_callback(replies.discard)

    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(writer)
        try:
            if len(connections) <= _CONNECTIONS_MAX:
                server_ip = ip_address(writer.get_extra_info("sockname")[0])
                writer.transport.set_write_buffer_limits(0)  # so that abort() discards no answer
                with suppress(asyncio.IncompleteReadError, OSError):
                    async with asyncio.timeout(_CONNECTION_SECONDS_MAX):
                        while answer := await zone.answer(
                            await _read_query(reader), server_ip, 65535
                        ):
                            writer.write(len(answer).to_bytes(2) + answer)
                            await writer.drain()
        finally:
            connections.remove(writer)
            writer.transport.abort()

    asyncio.get_running_loop().add_reader(udp, receive)
    try:
        await (await asyncio.start_server(handle_connection, sock=tcp)).serve_forever()
    finally:
        asyncio.get_running_loop().remove_reader(udp)


def _unmap_ipv4(ip: Address) -> Address:
    return (isinstance(ip, IPv6Address) and ip.ipv4_mapped) or ip


async def _read_query(reader: asyncio.StreamReader) -> bytes:
    if (size := int.from_bytes(await reader.readexactly(2))) > _QUERY_BYTES_MAX:
        raise ConnectionError("the query is too large")
    return await reader.readexactly(size)
