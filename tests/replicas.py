"""A PostgreSQL primary with a synchronous standby, and the certificates for a server."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from urllib.parse import quote

import psutil

from cellsched.local.postgres import Postgres
from cellsched.migrations import upgrade
from tests.cells import execute
from tests.waiting import until


def crash(server):
    postmaster = psutil.Process(server.process.pid)
    postmaster.suspend()
    for process in (*postmaster.children(), postmaster):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)
    until(lambda: not server.process.is_running())


def configure(server, **settings):
    for name, value in settings.items():
        execute(server.url, f"ALTER SYSTEM SET {name} = '{value}'")
    execute(server.url, "SELECT pg_reload_conf()")


class Pair:
    def __init__(self, stack, directory):
        homes = [directory / name for name in ("db-a", "db-b")]
        self.primary, self.standby = (Postgres(home, home) for home in homes)
        for server in (self.primary, self.standby):
            stack.callback(server.process.stop)
        hosts = ",".join(quote(str(home), safe="") for home in homes)
        self.url = f"postgresql://cellsched@{hosts}/postgres"
        self.primary.start()
        upgrade(self.primary.url)
        configure(self.primary, wal_retrieve_retry_interval="100ms", wal_keep_size="256MB")
        self.rebuild_standby()

    def rebuild_standby(self):
        standby = self.standby
        shutil.rmtree(standby._data, ignore_errors=True)
        options = "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"
        program = f"{standby._binaries}/pg_basebackup"
        copied = standby._run(program, "-d", self.primary.url, "-D", str(standby._data), *options)
        assert not copied.returncode, copied.stderr
        standby.start()
        configure(self.primary, synchronous_standby_names="*")
        query = "SELECT sent_lsn, pg_current_wal_lsn() FROM pg_stat_replication"
        query += " WHERE sync_state = 'sync' AND state = 'streaming'"
        _, position = until(lambda: execute(self.primary.url, query))[0]
        # What was acknowledged before it became synchronous must have arrived too.
        caught_up = f"SELECT pg_last_wal_receive_lsn() >= '{position}'"
        until(lambda: execute(standby.url, caught_up)[0][0])

    def fail_over(self):
        crash(self.primary)
        self.primary, self.standby = self.standby, self.primary
        assert execute(self.primary.url, "SELECT pg_promote()") == [(True,)]


def certificate(directory, *addresses):
    """Self-signed, with its key in the same file."""
    path = directory / f"{os.urandom(4).hex()}.pem"
    names = ",".join(f"IP:{address}" for address in addresses)
    argv = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    argv += ["-nodes", "-subj", "/CN=cell", "-addext", f"subjectAltName={names}"]
    subprocess.run([*argv, "-keyout", path, "-out", path], check=True, capture_output=True)
    return path
