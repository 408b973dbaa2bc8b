"""Both drivers treat a URL alike: `connect` uses asyncpg, and `upgrade` psycopg."""

import ssl
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import pytest

from cellsched.cellstate.errors import CellError, InputError
from cellsched.cellstate.store.database import connect
from cellsched.migrations import upgrade
from tests.cells import database_named, execute
from tests.replicas import Pair
lazy from cellsched.cellstate.store.database_url import parse_database_url

CLOSED_PORT_URL = "postgresql://user:hunter2@127.0.0.1:1/cell"


async def test_valid_libpq_options_work_in_both_drivers(new_database, tmp_path):
    url = new_database().replace("host=", f"host={tmp_path},")
    url += "&channel_binding=prefer&gssencmode=disable&sslsni=1&load_balance_hosts=random"
    url += "&target_session_attrs=read-write&keepalives_idle=5&options=-c%20work_mem%3D7MB"
    upgrade(url)
    connection = await connect(url)
    assert await connection.fetchval("SHOW work_mem") == "7MB"
    await connection.close()


@pytest.mark.integration
async def test_primary_is_chosen_when_the_host_parameter_lists_the_standby_first(open_directory):
    with ExitStack() as stack:
        Pair(stack, open_directory)
        url = f"postgresql://cellsched@/postgres?host={open_directory}/db-b,{open_directory}/db-a"
        upgrade(url)
        connection = await connect(url)
        is_standby = await connection.fetchval("SELECT pg_is_in_recovery()")
        await connection.close()
    assert not is_standby


@pytest.mark.parametrize(
    "option",
    [
        "channel_binding=require",
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "requirepeer=postgres",
        "hostaddr=127.0.0.1",
        "service=cell",
        "sslrootcert=system&sslmode=require",
        "target_session_attrs=standby",
        "connect_timeout=soon",
    ],
)
async def test_an_option_that_cannot_be_honoured_is_refused_by_name(option):
    url, name = f"{CLOSED_PORT_URL}?{option}", option.partition("=")[0]
    with pytest.raises(InputError, match=name):
        upgrade(url)
    with pytest.raises(InputError, match=name):
        await connect(url)


async def test_a_security_option_in_the_environment_is_not_dropped(monkeypatch):
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(InputError, match="PGCHANNELBINDING"):
        await connect(CLOSED_PORT_URL)


@pytest.mark.parametrize("password", ["hun/ter2", "hun@ter2", "12/hun?ter2=x"])
def test_an_error_quotes_no_part_of_an_unescaped_password(password):
    with pytest.raises(InputError, match="malformed") as error:
        upgrade(CLOSED_PORT_URL.replace("hunter2", password))
    assert "ter2" not in str(error.value)


@pytest.mark.parametrize(
    ("url", "expected_addresses"),
    [
        ("postgresql:///cell?host=a,b&port=1,2", [("a", "1"), ("b", "2")]),
        ("postgresql://a,[::1]:2/cell", [("a", "5432"), ("[::1]", "2")]),
        ("postgresql://a,b/cell?port=7", [("a", "7"), ("b", "7")]),
        ("postgresql:///cell?hostaddr=127.0.0.2", [("127.0.0.2", "5432")]),
    ],
)
def test_each_host_gets_its_own_connection_attempt(url, expected_addresses):
    urls = parse_database_url(url).list_asyncpg_urls()
    queries = [parse_qs(urlsplit(host_url).query) for host_url in urls]
    assert [(*query["host"], *query["port"]) for query in queries] == expected_addresses


def test_the_system_root_certificates_imply_full_verification(monkeypatch, tmp_path):
    (ca_file := tmp_path / "roots.pem").touch()
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(ca_file))
    options = parse_database_url("postgresql://host/cell?sslrootcert=system").options
    assert (options["sslmode"], options["sslrootcert"]) == ("verify-full", str(ca_file))


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
async def test_a_database_that_is_not_utf8_is_refused(postgres, encoding):
    name = encoding.lower()
    execute(postgres.url, f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding}")
    url, message = database_named(postgres.url, name), f"is {encoding}, and a cell needs UTF8"
    with pytest.raises(CellError, match=message):
        upgrade(url)
    with pytest.raises(CellError, match=message):
        await connect(url)
