"""A Redis store's URL, and what it says when its server or the network fails."""

import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote

import pytest
from redis import ResponseError

from nexjob_core.errors import ConfigError, SchemaError, StoreUnavailable
from nexjob_core.store import Keep, Put, State, open_store
from nexjob_core.testing.store_contract.helpers import APP, add, claim, finish, ids, job, rows, to, values
from nexjob_core.testing.store_contract.schema import assert_usable
from tests.servers.certificates import Certificates
from tests.servers.ports import LOOPBACK, free_port
from tests.servers.proxy import Proxy
from tests.servers.redis import RedisServer
from tests.servers.server import supplied
from tests.servers.waiting import wait_until

# As in docs/stores/redis.md.
RIGHTS = "~nexjob:* &nexjob:* +@read +@write +@scripting +@pubsub -@dangerous +select +time +info +waitaof"


@pytest.fixture
def ready(connect):
    def ready(url):
        store = connect(url)
        store.migrate()
        return store

    return ready


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (":hunter2/x@127.0.0.1", "malformed"),
        (":12?hunter2@127.0.0.1", "malformed"),
        (":hunter2#x@127.0.0.1", "malformed"),
        (":hunter2@127.0.0.1/jobs", "malformed"),
        (":hunter2@127.0.0.1:port", "malformed"),
        ("", "malformed"),
        ("127.0.0.1?password=hunter2", "unknown option 'password'"),
        ("127.0.0.1?ssl_ca_certs=ca.pem", "unknown option 'ssl_ca_certs'"),
        ("127.0.0.1?prefix=a:b", "letters"),
        ("127.0.0.1?timeout=0", "above zero"),
        ("127.0.0.1?accept_data_loss=yes", "crash, eviction"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(rest, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        open_store(f"redis://{rest}")

    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_wrong_login_or_database_is_a_mistake_in_the_settings(redis, connect):
    address, wrong = f"{LOOPBACK}:{redis.port}", redis.password[::-1]
    logins = [f"redis://{login}{address}" for login in (f":{wrong}@", f"nobody:{wrong}@", "")]

    for url in (*logins, f"{redis.url}/99"):
        with pytest.raises(ConfigError, match="Redis refused") as raised:
            connect(url).migrate()
        text = "".join(traceback.format_exception(raised.value))
        assert wrong not in text
        assert redis.password not in text


def test_a_server_that_quotes_the_start_of_a_password_is_not_quoted(connect):
    server = RedisServer(rename_command='AUTH ""', requirepass='""')
    server.password = None
    url = f"redis://ada:{'hunter2' * 20}@{LOOPBACK}:{server.port}"
    with contextmanager(supplied)(server), pytest.raises(ConfigError, match="unknown command") as raised:
        connect(url).migrate()

    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_stores_with_other_prefixes_or_databases_share_nothing(own_redis, ready):
    own_redis.ask("SET", "theirs", "kept")
    ours, *others = (ready(own_redis.url + rest) for rest in ("", "?prefix=other", "/1"))
    with closing(ours.listen(APP)) as near, closing(others[1].listen(APP)) as far:
        ours.enqueue([job()], [Put("position", b"1")])
        ours.notify(APP)

        assert near.wait(60)
        assert not far.wait(0.05)
    assert [(rows(other), values(other)) for other in others] == [([], {})] * 2
    assert {key.partition(b":")[0] for key in own_redis.ask("KEYS", "*")} == {b"theirs", b"nexjob", b"other"}


def test_a_user_needs_only_the_documented_rights(own_redis, ready):
    password = "p@ss/w?rd#%"
    own_redis.ask("ACL", "SETUSER", "app", "on", f">{password}", *RIGHTS.split())
    store = ready(f"redis://app:{quote(password, safe='')}@{LOOPBACK}:{own_redis.port}/1")

    with closing(store.listen(APP)) as listener:
        (child,) = add(store, job(parents=tuple(add(store, job(order_hash=1)))))
        finish(store, *claim(store), keep=Keep.NOTHING)
        assert listener.wait(60)
    store.promote(APP, 9)
    assert ids(claim(store)) == [child]
    assert store.info().id


def test_tls_checks_the_servers_certificate_and_shows_the_clients(tmp_path, connect, ready):
    files, port = Certificates(tmp_path), free_port()
    pem = files.server_key_and_certificate_file
    server = RedisServer(tls_port=port, tls_cert_file=pem, tls_key_file=pem, tls_ca_cert_file=files.ca_file)
    url = (
        f"rediss://:{server.password}@{LOOPBACK}:{port}"
        f"?ssl_certfile={files.client_certificate_file}&ssl_keyfile={files.client_key_file}"
    )
    with contextmanager(supplied)(server):
        assert_usable(ready(f"{url}&ssl_ca_certs={files.ca_file}"))
        with pytest.raises(ConfigError, match="certificate verify failed"):
            connect(url).migrate()
    with pytest.raises(ConfigError, match="names no file"):
        connect(f"{url}&ssl_ca_certs={tmp_path}/absent.pem")


def test_a_write_whose_reply_is_lost_is_not_repeated(redis_url, ready):
    with Proxy(redis_url) as proxy:
        store = ready(proxy.url)
        add(store, job())
        proxy.drop_reply_to(b"only once")

        with pytest.raises(StoreUnavailable):
            add(store, job(b"only once"))
        assert [held.body for held in claim(store)] == [b"{}", b"only once"]


def test_a_silent_server_times_out_and_fails_no_notification(redis_url, ready):
    with Proxy(redis_url) as proxy:
        store = ready(f"{proxy.url}&timeout=3")
        proxy.hold()

        with pytest.raises(StoreUnavailable, match="Timeout"):
            store.info()
        store.notify(APP)
        proxy.restore()
        assert_usable(store)


def test_a_restart_costs_no_call_and_a_listener_hears_again(own_redis, ready):
    store = ready(own_redis.url)
    assert_usable(store)
    with closing(store.listen(APP)) as listener:
        own_redis.crash()
        with pytest.raises(StoreUnavailable):
            listener.wait(60)
        own_redis.start()

        assert_usable(store)
        assert listener.wait(0)
        assert not listener.wait(0)
        store.notify(APP)
        assert listener.wait(60)


def test_a_server_that_has_lost_its_data_gives_out_no_old_id(own_redis, ready):
    store = ready(own_redis.url)
    own_redis.ask("FLUSHALL")

    with pytest.raises(SchemaError, match="lost its data"):
        add(store, job())


def test_a_full_server_refuses_new_jobs_whole_and_can_be_emptied(own_redis, ready):
    store = ready(own_redis.url)
    stored = store.enqueue([job(bytes(2**20))] * 16)
    own_redis.ask("CONFIG", "SET", "maxmemory", 12 * 2**20)

    with pytest.raises(StoreUnavailable, match="out of memory"):
        store.enqueue([job()], [Put("position", b"1")])
    store.put([Put("heartbeat", b"")])
    assert (ids(rows(store)), list(values(store))) == (stored, ["heartbeat"])

    while claims := claim(store, 1):
        finish(store, *claims, keep=Keep.NOTHING)
    assert_usable(store)


def test_a_value_over_the_servers_limit_is_refused_with_the_setting_to_raise(own_redis, ready):
    own_redis.ask("ACL", "SETUSER", "app", "on", ">secret", *RIGHTS.split())
    store, limit = ready(f"redis://app:secret@{LOOPBACK}:{own_redis.port}"), 2 * 2**20
    own_redis.ask("CONFIG", "SET", "proto-max-bulk-len", limit)

    with pytest.raises(ConfigError, match="proto-max-bulk-len"):
        add(store, job(), job(bytes(limit + 1)))
    add(store, job(bytes(limit)))
    assert [len(held.body) for held in claim(store)] == [limit]


def test_a_server_that_takes_no_writes_is_unavailable_until_it_does(own_redis, ready):
    store = ready(own_redis.url)
    demotion = ("REPLICAOF", LOOPBACK, free_port()), ("REPLICAOF", "NO", "ONE")
    quorum = tuple(("CONFIG", "SET", "min-replicas-to-write", count) for count in (1, 0))

    for fault, cure in (demotion, quorum):
        own_redis.ask(*fault)
        for _ in ("on the open connection", "on a new one"):
            with pytest.raises(StoreUnavailable, match="replica"):
                add(store, job())
        own_redis.ask(*cure)
        assert_usable(store)


def test_a_server_that_is_busy_with_another_script_is_unavailable(own_redis, ready):
    store = ready(own_redis.url)
    own_redis.ask("CONFIG", "SET", "busy-reply-threshold", 1)

    def refusal():
        try:
            store.busy_workers(APP)
        except StoreUnavailable as error:
            return str(error)

    with closing(own_redis.client()) as admin, ThreadPoolExecutor() as pool:
        admin.ping()
        pool.submit(own_redis.ask, "EVAL", "while true do end", 0)
        try:
            assert "BUSY" in wait_until(refusal)
            assert "BUSY" in refusal()
        finally:
            with suppress(ResponseError):
                admin.script_kill()
    wait_until(lambda: not refusal())


def test_a_server_that_is_loading_is_unavailable(own_redis, ready):
    store = ready(own_redis.url)
    own_redis.ask("EVAL", "for key = 1, 100000 do redis.call('SET', key, '') end", 0)
    own_redis.stop()
    own_redis.settings |= {"key_load_delay": 200}
    own_redis.start_loading()

    with pytest.raises(StoreUnavailable, match="loading"):
        add(store, job())


def test_a_time_that_is_no_number_is_refused_before_anything_is_written(redis_url, ready):
    store = ready(redis_url)
    add(store, job())
    (held,) = claim(store)
    before, bad = rows(store), job(expires_after=float("nan"))

    with pytest.raises(ValueError, match="not a number"):
        add(store, job(), bad)
    with pytest.raises(ValueError, match="not a number"):
        store.transition([to(State.SUCCEEDED, held, follow_ups=(bad,))])
    assert rows(store) == before
