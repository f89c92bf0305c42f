"""MySQL or MariaDB, with a password, and with every commit synced to disk."""

import os
import secrets
import shutil
from contextlib import suppress
from urllib.parse import unquote, urlsplit

import pymysql
import pytest
from pymysql.constants import ER

from tests.servers.databases import BaseDatabases
from tests.servers.ports import LOOPBACK, free_port
from tests.servers.provision import IS_ROOT, program, run
from tests.servers.server import Server, supplied
from tests.servers.waiting import wait_until

# Both refuse to run as root, unless they are told to.
AS_OWNER = ["--user=root"] if IS_ROOT else []


def connect(url, **options):
    """A PyMySQL connection to a mysql:// URL."""
    parts = urlsplit(url)
    login = {"user": unquote(parts.username or ""), "password": unquote(parts.password or "")}
    place = {"host": parts.hostname, "port": parts.port or 3306, "database": parts.path[1:] or None}
    # Preparing for TLS would take fifty times as long as connecting.
    plain = {"ssl_disabled": parts.hostname == LOOPBACK and "ssl" not in options}
    return pymysql.connect(**login | place | plain | options)


class Databases(BaseDatabases):
    """Makes and drops databases on the server whose administrator's URL is `url`."""

    def create_database(self):
        name, url = self.new_name()
        self.execute(f"create database {name}")
        return url

    def drop_database(self, url):
        self.end_sessions(url)  # the drop would wait for a transaction that was left open
        self.execute(f"drop database {urlsplit(url).path[1:]}")

    def empty(self, url):
        self.end_sessions(url)
        with connect(url) as connection, connection.cursor() as cursor:
            cursor.execute("show tables")
            for (table,) in cursor.fetchall():
                cursor.execute(f"{'delete from' if table.startswith('nexjob_') else 'drop table'} {table}")
            connection.commit()

    def end_sessions(self, url):
        """Cuts every connection to one database."""
        with connect(self.url, use_unicode=False) as connection, connection.cursor() as cursor:
            cursor.execute("show processlist")  # the table of that name fails on statements that are not text
            for session in [row[0] for row in cursor.fetchall() if row[3] == urlsplit(url).path[1:].encode()]:
                if session == connection.thread_id():
                    continue
                try:
                    cursor.execute("kill %s", [session])
                except pymysql.OperationalError as error:
                    if error.args[0] != ER.NO_SUCH_THREAD:
                        raise

    def execute(self, statement, *arguments):
        """Returns the first value of the first row, if there is one."""
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute(statement, arguments or None)
            return (cursor.fetchone() or [None])[0]

    def _connect(self):
        return connect(self.url, autocommit=True)


class MySqlServer(Server, Databases):
    """Keyword arguments are the server's options. NEXJOB_TEST_MYSQL_SERVER=mariadb sets `mariadb`."""

    user = "nexjob"

    def __init__(self, *, mariadb=None, **settings):
        Server.__init__(self)
        self.mariadb = os.environ.get("NEXJOB_TEST_MYSQL_SERVER") == "mariadb" if mariadb is None else mariadb
        self.port = free_port()
        self.password = secrets.token_hex(8)
        Databases.__init__(self, f"mysql://{self.user}:{self.password}@{LOOPBACK}:{self.port}")
        self.settings = {
            "bind_address": LOOPBACK,
            "port": self.port,
            "skip_name_resolve": "ON",
            "max_connections": 300,
            "max_allowed_packet": 2
            ** 26,  # MySQL's default. MariaDB's is too small for the contract's largest body
            "innodb_flush_log_at_trx_commit": 1,
            "sync_binlog": 1,
            "performance_schema": "OFF",  # it costs 200 MB, and time at each start
            **({} if self.mariadb else {"mysqlx": "OFF"}),  # a second listener, on every address
            **settings,
        }

    def prepare(self):
        if self.mariadb:
            self._prepare_mariadb()
        else:
            self._prepare_mysql()
        account = f"'{self.user}'@'{LOOPBACK}'"
        (self.folder / "login.sql").write_text(
            "drop user if exists root@localhost, root@'127.0.0.1', root@'::1';\n"
            f"create user if not exists {account} identified by '{self.password}';\n"
            f"grant all on *.* to {account} with grant option;\n"
        )

    def _prepare_mysql(self):
        # MariaDB has a mysqld too, so MySQL is found by a tool that it alone has.
        tools = program("ibd2sdi", conda="mysql-server=9.6").resolve().parent
        self._program = shutil.which("mysqld", path=f"{tools}{os.pathsep}{tools.parent / 'sbin'}")
        run([self._program, *self._place(), "--initialize-insecure", "--innodb-flush-method=nosync"])

    def _prepare_mariadb(self):
        # The core packages start no service.
        self._program = program("mariadbd", debian="mariadb-server-core", folders=["usr/sbin"])
        program("my_print_defaults", debian="mariadb-client-core")
        installer = program("mariadb-install-db", debian="mariadb-server-core")
        run([installer, *self._place(), "--skip-test-db", "--skip-name-resolve"])

    def _place(self):
        # As it starts, a server deletes the temporary tables in its tmpdir, even those of another.
        return ["--no-defaults", f"--datadir={self.folder / 'data'}", f"--tmpdir={self.folder}", *AS_OWNER]

    def launch(self):
        files = {
            "socket": self.folder / "socket",
            "init_file": self.folder / "login.sql",
        }
        options = [f"--{name}={value}" for name, value in (files | self.settings).items()]
        self.spawn([self._program, *self._place(), *options], ports=[self.port])
        wait_until(self._answers, what="MySQL to answer")

    def refuse_writes(self):
        """It stays up, and is read only until it is started again."""
        if self.mariadb:
            self.execute("set global read_only = on")
            self.execute("revoke read_only admin on *.* from current_user")  # open sessions keep the right
        else:
            self.execute("set global super_read_only = on")

    def _answers(self):
        with suppress(pymysql.OperationalError):
            return self.execute("select 1")


@pytest.fixture(scope="session")
def mysql():
    """The server that tests share: the one whose URL is in NEXJOB_TEST_MYSQL, or else our own."""
    if url := os.environ.get("NEXJOB_TEST_MYSQL"):
        yield (server := Databases(url))
        server.drop_spare_databases()
    else:
        yield from supplied(MySqlServer())


@pytest.fixture
def mysql_url(mysql):
    """An empty database."""
    with mysql.database() as url:
        yield url


@pytest.fixture
def own_mysql():
    """A server that the test may configure, stop, crash and start."""
    yield from supplied(MySqlServer())


@pytest.fixture(scope="session")
def mariadb():
    yield from supplied(MySqlServer(mariadb=True))


@pytest.fixture
def mariadb_url(mariadb):
    """An empty database."""
    with mariadb.database() as url:
        yield url
