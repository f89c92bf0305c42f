"""Django's transactions and a job's own, with real workers."""

from contextlib import contextmanager

import pytest

from tests.servers.waiting import wait_until
from tests.support import all_jobs, details, wait_for_counts


@pytest.mark.mysql_too
def test_an_enqueue_commits_with_the_open_block(store_url, site, make_app):
    site.use(store_url).run(
        """
        from asgiref.sync import async_to_sync
        from shop import elsewhere, tasks

        assert plain.enqueue("outside").id
        with transaction.atomic():
            plain.enqueue("committed")
            async_to_sync(plain.aenqueue)("awaited")
            app.enqueue_many([plain.prepare("prepared")])
            with transaction.atomic():
                plain.enqueue("savepoint undone")
                transaction.set_rollback(True)
            result = tasks.balance.enqueue("ann")
            Account.objects.create(name="ann", cents=3)
            result.refresh()
        with transaction.atomic():
            if connection.vendor != "sqlite":  # whose one write lock this block has
                assert plain.using(connection=False).enqueue("opted out").id
            plain.enqueue("undone")
            assert tasks.balance.get_result(result.id).status == "READY"
            transaction.set_rollback(True)
        async_to_sync(plain.using(connection=connection).aenqueue)("named")
        Path("ids").write_text(f"{result.id} {elsewhere.shout.enqueue('hi').id}")
        """,
        migrate=True,
    )
    site.manage("nexjob", "worker", "--drain")

    opted_out = ["opted out"] * (not store_url.startswith("sqlite"))
    assert site.entries() == sorted(["outside", "committed", "awaited", "prepared", "named", *opted_out])
    values = "from shop.tasks import api; ids = Path('ids').read_text().split()\n"
    values += "print([api.default_task_backend.get_result(id).return_value for id in ids])"
    assert site.run(values) == "[3, 'HI']\n"


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mysql"])
def test_the_orms_writes_commit_only_with_success(kind, request, tmp_path, make_app):
    url = f"sqlite:///{tmp_path}/site.db" if kind == "sqlite" else request.getfixturevalue(f"{kind}_url")
    site = request.getfixturevalue("site").use(url)
    succeeding = ["returns", "nests", "closes", "reads", "calls back badly"]
    failing = {
        "raises": "raises",
        "swallows": "Django's transaction had failed",
        "dangles": "foreign key constraint",
        "commits": "forbidden when an 'atomic' block is active",
        "joins late": "before any atomic() block",
    }
    site.set("DEBUG = True; NEXJOB['OPTIONS']['heartbeat_timeout'] = 60")
    site.run(
        f"""
        app.enqueue_many(map(act.prepare, {[*succeeding, *failing]}))
        app.enqueue_many(map(aact.prepare, ["async", "async raises"]))
        app.enqueue_many(book_some.prepare([text]) for text in ["item 1", "raises", "is failed", "item 2"])
        account = Account.objects.create(name="contended")
        app.enqueue_many([contend.prepare(account.pk)] * 8 + [overrun.prepare()])
        """,
        migrate=True,
    )
    app, worker = make_app(url), site.start_worker()
    wait_for_counts(app, succeeded=22, failed=9)
    wait_until((site.folder / "refused").exists)
    assert worker.stop() == 0

    written = [f"{prefix}{case}" for case in [*succeeding, "async"] for prefix in ("", "after ", "from ")]
    written += ["nested", "async on a thread", "item 1", "item 2", "after item 1", "after item 2"]
    assert site.entries() == sorted(written)
    assert site.sql("select cents from shop_account where name = 'contended'") == [(16,)]
    failed = all_jobs(app, names=("act",), states=("failed",))
    for job, reason in zip(failed, failing.values(), strict=True):
        assert reason.lower() in details(app, job.id).attempts[-1].error.message.lower()
    assert "An on_commit callback of job" in worker.output()


def enqueue_bookings(site, numbers):
    """Enqueues a thread's job, a coroutine's and a batch's for each number. Returns their texts."""
    source = f"""
        for n in {numbers}:
            book.enqueue(f"s{{n}}"), abook.enqueue(f"a{{n}}"), book_many.enqueue([f"b{{n}}"])
    """
    site.run(source, migrate=True)
    return [f"{kind}{n}" for kind in "sab" for n in numbers]


@contextmanager
def holding(site, *texts):
    """Yields a function that waits until those jobs have written, and have stopped short of returning."""

    def wait():
        wait_until(lambda: all((site.folder / f"held {text}").exists() for text in texts))
        for text in texts:
            (site.folder / f"held {text}").unlink()

    for text in texts:
        site.project.touch(f"hold {text}")
    yield wait
    for text in texts:
        (site.folder / f"hold {text}").unlink()


@pytest.mark.parametrize("kind", ["postgres", pytest.param("mysql", marks=pytest.mark.thorough)])
def test_writes_happen_once_through_a_killed_worker_a_frozen_one_and_a_crash_of_the_database(
    kind, request, make_app
):
    server, site = request.getfixturevalue(f"own_{kind}"), request.getfixturevalue("site")
    app = make_app(site.use(server.url if kind == "postgres" else server.create_database()).url)

    with holding(site, "s10", "a10", "b10") as wait_until_held:
        texts = enqueue_bookings(site, range(20))
        killed = site.start_worker()
        wait_until_held()
        killed.crash()
    frozen = site.start_worker()
    wait_for_counts(app, succeeded=60)

    with holding(site, "s20", "a20", "b20") as wait_until_held:
        texts += enqueue_bookings(site, [20])
        wait_until_held()
        frozen.freeze()
        site.start_worker()
        wait_until_held()
    frozen.thaw()
    wait_for_counts(app, succeeded=63)
    assert frozen.stop() == 0

    with holding(site, "s30", "a30", "b30") as wait_until_held:
        texts += enqueue_bookings(site, range(21, 40))
        wait_until_held()
        server.crash()
    server.launch()
    app.close()
    wait_for_counts(app, succeeded=120)
    assert site.entries() == sorted(texts)


def test_writes_happen_once_through_a_killed_worker_on_sqlite(site, tmp_path, make_app):
    texts = enqueue_bookings(site.use(f"sqlite:///{tmp_path}/site.db"), range(20))
    with holding(site, "s10") as wait_until_held:
        killed = site.start_worker()
        wait_until_held()
        killed.crash()
    site.start_worker()
    wait_for_counts(make_app(site.url), succeeded=60)
    assert site.entries() == sorted(texts)


def test_a_slow_callback_and_a_task_that_outlasts_a_shutdown(postgres_url, site):
    site.use(postgres_url).set("NEXJOB['OPTIONS'] |= {'max_transactions': 1, 'shutdown_timeout': 0.1}")
    site.set("NEXJOB['OPTIONS']['heartbeat_timeout'] = 60")
    source = """
        from shop.tasks import linger
        Path("id").write_text(linger.enqueue().id)
        call_back_slowly.enqueue("first"), call_back_slowly.enqueue("second")
    """
    site.run(source, migrate=True)
    with holding(site, "task") as wait_for_task:
        with holding(site, "first", "second") as wait_for_callbacks:
            worker = site.start_worker()
            wait_for_callbacks()  # both at once, though there is a place for only one transaction
        wait_until(lambda: site.entries() == ["first", "second"])
        wait_for_task()
        worker.stop()
    source = """
        from django.core.management import call_command
        from shop.tasks import linger
        call_command("nexjob", "worker", "--drain")
        result = linger.get_result(Path("id").read_text())
        print(result.status, "after", result.attempts)
    """
    assert "SUCCESSFUL after 2" in site.run(source)


def test_with_the_store_in_another_database(site, tmp_path):
    site.use(f"sqlite:///{tmp_path}/site.db")
    site.set(f"DATABASES['other'] = DATABASES['default'] | {{'NAME': '{tmp_path}/other.db'}}")
    site.set("NEXJOB['DATABASE'] = 'other'; NEXJOB['OPTIONS']['heartbeat_timeout'] = 60")
    output = site.run(
        """
        from itertools import permutations
        from shop import tasks

        call_command("migrate", database="other", verbosity=0)
        with transaction.atomic():
            plain.enqueue("committed")
            tasks.add.enqueue(1).refresh()
            assert app.store.job_counts("shop") == []
        with transaction.atomic():
            plain.enqueue("undone")
            transaction.set_rollback(True)
        for outer, inner in permutations(["default", "other"]):
            for undone in (None, outer, inner):
                with transaction.atomic(outer):
                    with transaction.atomic(inner):
                        plain.enqueue(f"in {outer}, undone by {undone}")
                        transaction.set_rollback(undone == inner, inner)
                    transaction.set_rollback(undone == outer, outer)
        act.enqueue("returns"), join_other.enqueue("joined"), join_other.enqueue("raises")
        call_command("nexjob", "worker", "--drain", "--concurrency=1")
        """,
        migrate=True,
    )
    assert site.entries() == ["committed", "in default, undone by None", "in other, undone by None", "joined"]
    assert "Writes to the database 'default' cannot join" in output


def test_a_joined_coroutine_gives_back_another_databases_pooled_connection(postgres_url, site, make_app):
    site.use(postgres_url).set(
        "DATABASES['other'] = DATABASES['default'] | {'OPTIONS': {'pool': {'min_size': 1, 'timeout': 20}}}"
    )
    site.run("app.enqueue_many([use_other.prepare()] * 5)", migrate=True)
    site.start_worker()
    wait_for_counts(make_app(postgres_url), succeeded=5)
    assert site.entries() == ["other"] * 5
