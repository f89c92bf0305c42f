"""MySQL as users have it: its URLs, accounts, settings and limits."""

import os
import secrets
import shutil
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import quote, urlsplit

import pytest

from nexjob_core import Retry, current_job
from nexjob_core.errors import ConfigError, OutdatedSchema, StoreRefused, StoreUnavailable
from nexjob_core.store import Progress, Put, State, open_store
from nexjob_core.store.mysql import connection
from nexjob_core.store.mysql.errors import check_server
from nexjob_core.store.relational.schema import statements_of
from nexjob_core.testing.store_contract.helpers import APP, add, claim, finish, job, rows, to, together
from nexjob_core.testing.store_contract.schema import assert_usable
from tests.engine.test_intake_loop import Queue
from tests.servers.certificates import Certificates
from tests.servers.mysql import MySqlServer
from tests.servers.proxy import Proxy
from tests.servers.server import supplied
from tests.servers.waiting import wait_until
from tests.store.conftest import run_sql
from tests.store.test_log import job as message
from tests.store.test_log import lease, start, succeed
from tests.support import all_jobs, details, wait_for_counts

MIB = 2**20
AWKWARD = b"\\'\"\0\xff\xbf' ; -- \\"
TO_RUN, TO_MIGRATE = "select, insert, update, delete", "create"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module", params=["mysql", pytest.param("mariadb", marks=pytest.mark.thorough)])
def server(request, certificates):
    """This module's own, so a test may change its settings through `changed`."""
    both = certificates.server_key_and_certificate_file
    tls = {"ssl_ca": certificates.ca_file, "ssl_cert": both, "ssl_key": both}
    yield from supplied(MySqlServer(mariadb=request.param == "mariadb", log_bin="binlog", **tls))


@pytest.fixture
def url(server):
    with server.emptied_database() as url:
        yield url


@pytest.fixture
def store(url, connect):
    store = connect(url)
    store.migrate()
    return store


@contextmanager
def changed(server, **settings):
    before = {name: server.execute(f"select @@global.{name}") for name in settings}
    try:
        for name, value in settings.items():
            server.execute(f"set global {name} = %s", value)
        yield
    finally:
        for name, value in before.items():
            server.execute(f"set global {name} = %s", value)


def account(server, url, rights=TO_RUN, password="secret", terms=""):
    """The same database's URL, for a new user."""
    user, parts = f"u{secrets.token_hex(4)}", urlsplit(url)
    server.execute(f"create user {user} identified by %s {terms}", password)
    server.execute(f"grant {rights} on {parts.path[1:]}.* to {user}")
    return parts._replace(netloc=f"{user}:{quote(password, safe='')}@{parts.hostname}:{parts.port}").geturl()


def use_rows_and_the_log(store, text="é😀 \\'\" "):
    add(store, job(AWKWARD, name=text, tags=(text,), order_hash=1), message(AWKWARD, key=AWKWARD))
    (row,), (entry,) = claim(store, name=text), start(store, lease(store))
    assert (row.body, row.name, entry.body, entry.key) == (AWKWARD, text, AWKWARD, AWKWARD)
    store.save([Progress(row.id, row.claim_token, AWKWARD)])
    assert store.begin().commit([to(State.SUCCEEDED, row)])
    succeed(store, [entry])
    assert [each.id for each in rows(store, tag=text)] == [row.id]
    assert len(rows(store, states=(State.SUCCEEDED,))) == 2
    assert store.delete(APP, [row.id, entry.id]) == 2
    assert store.verify() == []


# URLs and accounts


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://ada:hunter2@db", "malformed"),
        ("mysql://ada:hunter2/shop", "malformed"),
        ("mysql://ada:hunter2@db:port/shop", "malformed"),
        ("mysql://ada:hunter2@db:99999/shop", "malformed"),
        ("mysql://ada:hunter2@[db/shop", "malformed"),
        ("mysql://ada:hunter2@db..example/shop", "malformed"),
        ("mysql://ada:12/hunter2@db/shop", "percent-encoded"),
        ("mysql://ada:12/a?hunter2@db/shop", "percent-encoded"),
        ("mysql://ada:12/hunter2#@db/shop", "percent-encoded"),
        ("mysql://ada@db/shop?password=hunter2", "no option 'password'"),
        ("mysql://ada:hunter2@db/shop?sslmode=required", "ssl_mode"),
        ("mysql://ada:hunter2@db/shop?ssl_mode=", "no value for ssl_mode"),
        ("mysql://ada:hunter2@db/shop?ssl_mode=on", "one of disabled"),
        ("mysql://ada:hunter2@db/shop?ssl_ca=absent.pem", "cannot be read"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        open_store(url)
    assert "hunter2" not in str(caught.value)
    assert caught.value.__cause__ is None


def test_a_wrong_password_or_database_is_refused(server, store, url, connect):
    with pytest.raises(StoreRefused, match="Access denied") as caught:
        connect(url.replace(server.password, "hunter2")).info()
    assert "hunter2" not in str(caught.value)
    with pytest.raises(StoreRefused, match="Unknown database"):
        connect(f"{url}_absent").info()
    assert connect(account(server, url, password="p@ss/é?#% ")).info().id == store.info().id


def test_the_rights_that_the_manual_lists_are_enough(server, connect):
    with server.database() as url:
        store = connect(account(server, url, TO_RUN))
        with pytest.raises(StoreRefused, match="CREATE command denied"):
            store.migrate()
        connect(account(server, url, f"{TO_RUN}, {TO_MIGRATE}")).migrate()

        store.migrate()
        use_rows_and_the_log(store)
        onlooker = connect(account(server, url, "select"))
        assert onlooker.job_counts(APP) == onlooker.verify() == []
        with pytest.raises(StoreRefused, match="denied"):
            add(onlooker, job())


def test_store_password_is_asked_for_each_connection(server, store, url, certificates):
    own, passwords = account(server, url, password="first"), ["first"]
    user = urlsplit(own).username
    secure = f"{own.replace(':first', '')}?ssl_ca={certificates.ca_file}"
    with closing(open_store(secure, password=lambda: passwords[-1])) as rotating:
        add(rotating, job())
        server.execute(f"alter user {user} identified by 'second'")
        server.end_sessions(url)
        with pytest.raises(StoreRefused, match="Access denied"):
            add(rotating, job())
        passwords.append("second")
        assert add(rotating, job()) == [2]
    with pytest.raises(StoreRefused, match="CERTIFICATE_VERIFY_FAILED"):  # a token goes to no stranger
        open_store(own, password=lambda: "second").info()


# TLS


def is_encrypted(store):
    with store.reading() as transaction:
        return bool(transaction.query("show status like 'Ssl_cipher'", [])()[0][1])


def test_each_tls_mode_encrypts_and_verifies_what_it_says(server, url, connect, certificates, tmp_path):
    ours, strangers = certificates.ca_file, Certificates(tmp_path).ca_file
    unnamed = url.replace("127.0.0.1", "127.1")  # the same address, by a name that the certificate lacks

    assert not is_encrypted(connect(url))
    assert not is_encrypted(connect(f"{url}?unix_socket={server.folder}/socket".replace(*local(server, url))))
    assert is_encrypted(connect(unnamed))
    for options in ("ssl_mode=preferred", "ssl_mode=REQUIRED", f"ssl_ca={ours}"):
        assert is_encrypted(connect(f"{url}?{options}"))
    assert is_encrypted(connect(f"{unnamed}?ssl_ca={ours}&ssl_mode=verify_ca"))
    for refused in (f"{unnamed}?ssl_ca={ours}", f"{url}?ssl_ca={strangers}", f"{url}?ssl_mode=verify_ca"):
        with pytest.raises(StoreRefused, match="CERTIFICATE_VERIFY_FAILED"):
            is_encrypted(connect(refused))


def local(server, url):
    """What to replace in the URL, since the administrator may come only over TCP."""
    return urlsplit(url).netloc, urlsplit(account(server, url)).netloc


def test_a_client_certificate_is_shown_and_a_renewed_file_is_read(
    server, url, connect, certificates, tmp_path
):
    strict, authority = account(server, url, terms="require x509"), Certificates(tmp_path).ca_file
    with pytest.raises(StoreRefused, match="Access denied"):
        is_encrypted(connect(f"{strict}?ssl_mode=required"))
    files = f"ssl_cert={certificates.client_certificate_file}&ssl_key={certificates.client_key_file}"
    store = connect(f"{strict}?{files}&ssl_ca={authority}")
    with pytest.raises(StoreRefused, match="CERTIFICATE_VERIFY_FAILED"):
        is_encrypted(store)

    shutil.copy(certificates.ca_file, authority)

    assert is_encrypted(store)


@pytest.mark.thorough
def test_only_the_mode_preferred_accepts_a_server_with_no_tls(mariadb_url, connect):
    assert not is_encrypted(connect(f"{mariadb_url}?ssl_mode=preferred"))
    with pytest.raises(StoreRefused, match="SSL is required"):
        is_encrypted(connect(f"{mariadb_url}?ssl_mode=required"))


# Settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("innodb_flush_log_at_trx_commit", 0),
        ("innodb_flush_log_at_trx_commit", 2),
        ("sync_binlog", 0),
        ("sync_binlog", 100),
    ],
)
def test_a_setting_that_could_lose_a_commit_is_refused_from_the_next_write(
    server, store, url, connect, name, value
):
    add(store, job())
    with changed(server, **{name: value}):
        for refused in (
            lambda: add(store, job()),
            lambda: store.put([Put("position", b"")]),
            connect(url).migrate,
        ):
            with pytest.raises(StoreRefused, match=f"{name} = {value}, so a crash could lose .* Set it to 1"):
                refused()

    assert add(store, job()) == [2]


def test_a_disabled_redo_log_is_refused_at_the_next_check(server, url, connect, monkeypatch):
    if server.mariadb:
        pytest.skip("MariaDB's redo log cannot be disabled.")
    monkeypatch.setattr(connection, "_SECONDS_BETWEEN_CHECKS", 0)
    (store := connect(url)).migrate()
    server.execute("alter instance disable innodb redo_log")
    try:
        with pytest.raises(StoreRefused, match="Innodb_redo_log_enabled = OFF"):
            add(store, job())
    finally:
        server.execute("alter instance enable innodb redo_log")
    assert add(store, job()) == [1]


def test_a_binary_log_of_statements_is_refused(server, url, connect):
    with changed(server, binlog_format="STATEMENT"), pytest.raises(StoreRefused, match="binlog_format"):
        connect(url).migrate()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("version", "5.7.44-log"),
        ("version", "10.6.18-MariaDB"),
        ("innodb_flush_method", "nosync"),
        ("wsrep_on", "ON"),
        ("group_replication_single_primary_mode", "OFF"),
    ],
)
def test_servers_that_the_tests_cannot_start_are_refused_by_their_settings(name, value):
    usual = {"version": "8.0.36", "log_bin": "OFF", "sync_binlog": "0", "read_only": "OFF"}
    check_server(usual := usual | {"innodb_read_only": "OFF"})
    with pytest.raises(StoreRefused, match=value if name == "version" else f"{name} = {value}"):
        check_server(usual | {name: value})


def test_even_an_administrator_writes_nothing_to_a_former_primary(server, store):
    add(store, job())
    claimed = claim(store)
    with changed(server, read_only="ON"):
        for write in (lambda: finish(store, *claimed), lambda: add(store, job())):
            with pytest.raises(StoreUnavailable, match="read-only"):
                write()

    finish(store, *claimed)
    assert len(rows(store)) == 1


def test_connections_follow_a_name_to_the_new_primary(server, store, url, mysql, connect):
    user, database = urlsplit(own := account(server, url, "all")).username, urlsplit(url).path[1:]
    mysql.execute(f"create user {user} identified by 'secret'")
    mysql.execute(f"grant all on {database}.* to {user}")
    mysql.execute(f"create database {database}")
    try:
        with Proxy(own) as name:
            following = connect(name.url)
            together(*[lambda: add(following, job())] * 4)
            name.redirect(urlsplit(mysql.url).port)
            (promoted := connect(name.url)).migrate()
            with changed(server, read_only="ON"):
                add(following, job(b"after"))
            assert [each.body for each in claim(promoted)] == [b"after"]
    finally:
        mysql.drop_database(url)
        mysql.execute(f"drop user {user}")


@pytest.mark.parametrize(
    "mode",
    ["NO_BACKSLASH_ESCAPES,ANSI,PAD_CHAR_TO_FULL_LENGTH", pytest.param("", marks=pytest.mark.thorough)],
)
def test_unusual_defaults_change_nothing(server, connect, mode):
    defaults = {
        "sql_mode": mode,
        "character_set_server": "latin1",
        "tx_isolation" if server.mariadb else "transaction_isolation": "SERIALIZABLE",
        "innodb_force_primary_key" if server.mariadb else "sql_require_primary_key": 1,
        "sql_safe_updates": 1,
        "sql_select_limit": 1,
        "max_join_size": 1,
        "default_storage_engine": "MyISAM",
        "innodb_default_row_format": "compact",
        "completion_type": "RELEASE",
        "auto_increment_increment": 7,
        "time_zone": "+09:30",
        "div_precision_increment": 0,
    }
    then = time.time()
    with server.database() as url, changed(server, **defaults):
        (store := connect(url)).migrate()
        use_rows_and_the_log(store)
        assert then < store.info().now < time.time()


# Limits


def test_callers_share_the_connections_that_a_full_server_has_given(server, store, url, connect):
    limited = account(server, url, terms="with max_user_connections 1")
    crowded, late = connect(limited), connect(limited)
    add(crowded, job())

    together(*[lambda: [add(crowded, job()) for _ in range(5)]] * 8)

    assert len(rows(crowded)) == 41
    with pytest.raises(StoreUnavailable, match="max_user_connections"):
        late.info()


def test_a_body_past_the_packet_limit_is_refused_whole_until_that_is_raised(server, url, connect):
    near, past = bytes(4 * MIB - 2000), os.urandom(4 * MIB)
    with changed(server, max_allowed_packet=4 * MIB):
        (store := connect(url)).migrate()
        add(store, job(near), job(b"'" * MIB), job(near))
        with pytest.raises(ConfigError, match=f"max_allowed_packet = {4 * MIB}. Raise"):
            store.enqueue([job(), job(past)], [Put("position", b"")])
        assert store.shared_values("") == []
        assert [each.body for each in claim(store)] == [near, b"'" * MIB, near]
        with suppress(ConfigError):
            add(store, job(past))

    add(store, job(past))
    with changed(server, max_allowed_packet=2 * MIB):  # what was stored can still be read
        assert [each.body for each in claim(connect(url))] == [past]


def test_a_trigger_waits_at_a_message_that_is_too_large_and_loses_none(server, url, make_app, caplog):
    queue = Queue(app := make_app(url), 0)
    queue.unacked, queue.at_once = dict.fromkeys([b"0", b"1" + b" " * 2 * MIB, b"2"]), 3
    with ExitStack() as running:
        with changed(server, max_allowed_packet=2 * MIB):
            running.enter_context(app.running())
            wait_until(lambda: queue.ran and "max_allowed_packet" in caplog.text)
            assert queue.ran == [0]
            assert len(queue.unacked) >= 2

        wait_for_counts(app, succeeded=3)

    assert (queue.ran, queue.unacked) == ([0, 1, 2], {})


def test_a_follow_up_that_is_too_large_fails_its_job_and_no_other(server, url, make_app):
    app = make_app(url)
    child = app.job(name="child")(lambda text: None)

    @app.job(retry=Retry(attempts=1))
    def parent(size: int, in_transaction: bool):
        if in_transaction:
            current_job().transaction().execute("select 1")
        child.enqueue_on_success("x" * size)

    with changed(server, max_allowed_packet=2 * MIB):
        app.enqueue_many(parent.prepare(size, each) for size in (2 * MIB, 1) for each in (False, True))
        with app.running():
            wait_for_counts(app, failed=2, succeeded=4)

    for failed in all_jobs(app, states=(State.FAILED,)):
        assert "max_allowed_packet" in details(app, failed.id).attempts[0].error.message


def test_the_result_of_a_row_takes_two_round_trips(store, monkeypatch):
    add(store, job())
    (claimed,) = claim(store, 1)
    callers, run = [], connection.MySqlConnection.run
    monkeypatch.setattr(
        connection.MySqlConnection, "run", lambda *call: callers.append(threading.get_ident()) or run(*call)
    )

    assert store.transition([to(State.SUCCEEDED, claimed)]) == [True]

    assert callers.count(threading.get_ident()) == 2


def test_many_checkpoints_are_saved_whatever_their_total(server, url, connect):
    with changed(server, max_allowed_packet=4 * MIB):
        (store := connect(url)).migrate()
        stored = store.enqueue([job()] * 6)
        store.save([Progress(each.id, each.claim_token, bytes(MIB)) for each in claim(store)])
        assert [each.progress for each in store.details(APP, stored)] == [bytes(MIB)] * 6


def test_the_longest_names_are_kept_and_a_longer_one_is_refused_and_not_cut(store):
    longest = {"app": "𠀀" * 100, "queue": "😀" * 200, "name": "😀" * 200}
    add(store, job(binding="😀" * 255, tenant="😀" * 255, **longest))
    (found,) = rows(store, longest["app"])
    assert (found.name, found.binding, found.tenant) == (longest["name"], "😀" * 255, "😀" * 255)
    for field in ("name", "queue"):
        for kind in (job, message):
            with pytest.raises(ConfigError, match=f"'{field}'.* 800 bytes"):
                add(store, job(), kind(**{field: "😀" * 200 + " "}))
    assert rows(store) == []


# Migrating and forking


@pytest.mark.parametrize("done", [7, -2, -1])
def test_a_migration_that_was_interrupted_is_finished_by_the_next(server, connect, done):
    with server.database() as url:
        store = connect(url)
        for statement in statements_of(store.migration_sql())[:done]:
            run_sql(url, statement)
        with pytest.raises(OutdatedSchema):
            store.migrate(apply=False)

        store.migrate()

        assert_usable(store)


FORKS = """
import os
from shop import record

record.enqueue()
children = []
for _ in range(3):
    if not (child := os.fork()):
        for _ in range(20):
            record.enqueue()
        raise SystemExit
    children.append(child)
for _ in range(20):
    record.enqueue()
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 3
record.enqueue()
"""


def test_forked_children_leave_their_parents_connection_alone(url, project):
    app = project.write('app = App("shop")\n@app.job\ndef record(): ...', f"{url}?ssl_mode=required")

    assert project.python(FORKS, "forks").wait(60) == 0

    assert len(rows(app.store)) == 82
