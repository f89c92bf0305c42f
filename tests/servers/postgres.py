"""PostgreSQL 15 or later, with fsync on and a password."""

import os
import secrets
import shutil
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from urllib.parse import urlsplit

import psycopg
import pytest

from nexjob_core.store import open_store
from tests.servers.databases import BaseDatabases
from tests.servers.ports import LOOPBACK, free_port
from tests.servers.provision import IS_ROOT, program, run
from tests.servers.server import Server, supplied
from tests.servers.waiting import wait_until

# PostgreSQL and PgBouncer refuse to run as root.
AS_OWNER = {"user": "postgres", "group": "postgres", "extra_groups": []} if IS_ROOT else {}


class Databases(BaseDatabases):
    """Makes and drops databases on the server whose superuser's URL is `url`."""

    def create_database(self):
        name, url = self.new_name()
        self.execute(f"create database {name}")
        return url

    @contextmanager
    def migrated_database(self):
        """It has a store with no jobs. Copying one takes a third of the time that migrating does."""
        name, url = self.new_name()
        self.execute(f"create database {name} template {urlsplit(self._template).path[1:]}")
        try:
            with psycopg.connect(url) as connection:
                connection.execute("update nexjob_store.meta set store_id = %s", [secrets.token_hex(4)])
            yield url
        finally:
            self.drop_database(url)

    @cached_property
    def _template(self):
        self._spare.append(url := self.create_database())
        with closing(open_store(url)) as store:
            store.migrate()
        return url

    def drop_database(self, url):
        self.execute(f"drop database {urlsplit(url).path[1:]} with (force)")

    def execute(self, statement, *arguments):
        """Returns the first value of the first row, if there is one."""
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, arguments or None)
            return cursor.description and (cursor.fetchone() or [None])[0]


class PostgresServer(Server, Databases):
    """Keyword arguments are settings for postgresql.conf."""

    user = "nexjob"

    def __init__(self, **settings):
        Server.__init__(self)
        self.port = free_port()
        self.password = secrets.token_hex(8)
        Databases.__init__(self, f"postgresql://{self.user}:{self.password}@{LOOPBACK}:{self.port}/postgres")
        self.settings = {
            "listen_addresses": LOOPBACK,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "fsync": "on",
            **settings,
        }

    def prepare(self):
        initdb = program(
            "initdb", debian="postgresql", conda="postgresql", folders=["usr/lib/postgresql/*/bin"]
        )
        self._programs = initdb.resolve().parent
        (self.folder / "password").write_text(self.password)
        if IS_ROOT:
            shutil.chown(self.folder, AS_OWNER["user"])
            shutil.chown(self.folder / "password", AS_OWNER["user"])
        login = ["--username", self.user, "--pwfile", "password", "--auth", "scram-sha-256"]
        # Text sorts by language, as in most real databases, so SQL that assumes byte order shows up.
        locale = ["--encoding", "UTF8", "--no-locale", "--locale-provider", "icu", "--icu-locale", "en-US"]
        self._run("initdb", "--no-sync", *login, *locale)
        self._configure()

    def _configure(self):
        with (self.folder / "data/postgresql.conf").open("a") as file:
            file.writelines(f"{name} = '{value}'\n" for name, value in self.settings.items())

    def launch(self):
        try:
            self._run("pg_ctl", "start", "--wait", "--timeout", "120", "--log", self.log_file)
        except RuntimeError as error:
            error.add_note(self.log()[-4000:])
            raise

    def stop(self):
        self._shut_down("fast")

    def crash(self):
        """Ends every backend with no checkpoint, so that the next start recovers from the log."""
        self._shut_down("immediate")

    def client(self, name, *arguments, input=""):
        """Runs one of PostgreSQL's own programs, such as psql."""
        return run([self._programs / name, *arguments], input=input.encode())

    def refuse_writes(self):
        """It stays up, and returns once no transaction that could still write is open."""
        self.execute("alter system set default_transaction_read_only = on")
        self.execute("select pg_reload_conf()")
        wait_until(lambda: self.execute("show default_transaction_read_only") == "on")
        since = self.execute("select clock_timestamp() + interval '0.2 s' from pg_sleep(0.2)")
        older = """
            select count(pg_terminate_backend(pid)) from pg_stat_activity
            where backend_type = 'client backend' and xact_start < %s and pid <> pg_backend_pid()
        """
        wait_until(lambda: not self.execute(older, since))

    @contextmanager
    def exhausted(self):
        """Takes every free connection. Yields one of them, and a function that takes any freed since."""
        with ExitStack() as held:

            def take_the_rest():
                with suppress(psycopg.OperationalError):
                    while True:
                        held.callback(psycopg.connect(self.url).close)

            first = held.enter_context(psycopg.connect(self.url, autocommit=True))
            take_the_rest()
            yield first, take_the_rest

    def _shut_down(self, mode):
        if self.folder and (self.folder / "data/postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def _run(self, name, *arguments):
        run([self._programs / name, "--pgdata", "data", *arguments], cwd=self.folder, **AS_OWNER)


class Standby(PostgresServer):
    """A streaming replica of another server, with the same login."""

    def __init__(self, primary):
        super().__init__(**{name: value for name, value in primary.settings.items() if name != "port"})
        self._primary, self._programs, self.password = primary, primary._programs, primary.password
        self.url = primary.url.replace(f":{primary.port}/", f":{self.port}/")

    def prepare(self):
        if IS_ROOT:
            shutil.chown(self.folder, AS_OWNER["user"])
        copying = ["--dbname", self._primary.url, "--checkpoint", "fast", "--no-sync", "--no-manifest"]
        self._run("pg_basebackup", "--write-recovery-conf", *copying)
        self._configure()

    def take_over(self):
        """Once it has all that the primary wrote, which must have stopped writing."""
        last = self._primary.execute("select pg_current_wal_flush_lsn()::text")
        wait_until(lambda: self.execute("select pg_last_wal_replay_lsn() >= %s::pg_lsn", last), 120)
        assert self.execute("select pg_promote()")


@pytest.fixture(scope="session")
def postgres():
    """The server that tests share: the one whose URL is in NEXJOB_TEST_POSTGRES, or else our own."""
    if url := os.environ.get("NEXJOB_TEST_POSTGRES"):
        yield (server := Databases(url))
        server.drop_spare_databases()
    else:
        yield from supplied(PostgresServer())


@pytest.fixture
def postgres_url(postgres, request):
    """An empty database. For the fixtures that would begin by migrating it, that is done already."""
    migrates = not {"app", "store", "fleet"}.isdisjoint(request.fixturenames)
    with postgres.migrated_database() if migrates else postgres.database() as url:
        yield url


@pytest.fixture
def own_postgres():
    """A server that the test may stop, crash and start."""
    yield from supplied(PostgresServer())
