"""The zone as a remote resolver sees it."""

import asyncio
from contextlib import suppress
from ipaddress import ip_address

import dns.asyncquery
import dns.message
import dns.rcode
import pytest

from cellsched.cellstate.sockets import listen_on_tcp_and_udp
from cellsched.server.dns import Zone
from cellsched.server.dns_listener import serve_dns


@pytest.fixture
async def cell_with_task(cell):
    machine_id = await cell.machine()
    job_id = await cell.job("web.v2", ports=["http"], labels={"tier": "front"})
    await cell.place(job_id, (0, machine_id))
    await cell.db.execute(
        "UPDATE placement SET healthy_at = now(); UPDATE machine SET address = '192.0.2.1'"
    )
    return cell


async def resolve(cell, name, record_type="A", server_ip="192.0.2.53"):
    query = dns.message.make_query(name, record_type).to_wire()
    response = dns.message.from_wire(await Zone(cell.db).answer(query, ip_address(server_ip)))
    records = [str(record) for rrset in response.answer for record in rrset]
    return dns.rcode.to_text(response.rcode()), records


async def test_every_ancestor_of_a_name_exists(cell_with_task):
    for name in (
        "_http._tcp.0.web.v2.default.cell",
        "front.tier._label.default.cell",
        "c0000201._host.cell",
    ):
        labels = name.split(".")
        for ancestor in (".".join(labels[index:]) for index in range(len(labels))):
            assert (await resolve(cell_with_task, ancestor, "TXT")) == ("NOERROR", []), ancestor
    for name in ("other.cell", "ault.cell", "db.default.cell", "_tcp.default.cell"):
        assert await resolve(cell_with_task, name) == ("NXDOMAIN", []), name
    assert await resolve(cell_with_task, "web.v2.default.cell") == ("NOERROR", ["192.0.2.1"])


async def test_the_apex_has_soa_and_ns_records(cell):
    assert await resolve(cell, "cell", "SOA") == ("NOERROR", ["cell. cell. 1 60 60 60 1"])
    assert await resolve(cell, "cell", "NS") == ("NOERROR", ["c0000235._host.cell."])
    assert await resolve(cell, "example", "SOA") == ("REFUSED", [])


@pytest.mark.parametrize(
    ("address", "server_ip", "expected_records"),
    [
        ("own-name", "192.0.2.53", ["192.0.2.53"]),
        ("127.0.0.1", "192.0.2.53", []),
        ("127.0.0.1", "127.0.0.1", ["127.0.0.1"]),
    ],
)
async def test_a_remote_resolver_gets_no_loopback_address(
    cell_with_task, monkeypatch, address, server_ip, expected_records
):
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: [(2, 1, 6, "", ("127.0.1.1", 0))])
    await cell_with_task.db.execute("UPDATE machine SET address = $1", address)
    _, records = await resolve(cell_with_task, "web.v2.default.cell", "A", server_ip)
    assert records == expected_records


async def test_a_udp_reply_comes_from_the_address_that_was_queried():
    tcp, udp = listen_on_tcp_and_udp("0.0.0.0:0", "--dns")
    with tcp, udp, suppress(asyncio.CancelledError):
        server = asyncio.create_task(serve_dns(tcp, udp, None))
        await asyncio.sleep(0)
        query, port = dns.message.make_query("cell", "NS"), udp.getsockname()[1]
        for send_query in (dns.asyncquery.udp, dns.asyncquery.tcp):  # udp() checks the source
            response = await send_query(query, "127.0.0.2", 30, port)
            assert str(response.answer[0][0]) == "7f000002._host.cell."
        server.cancel()
        await server
