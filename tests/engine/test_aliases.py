"""A job that is renamed while it has a backlog."""

import pytest

from nexjob_connectors.kafka import Kafka
from nexjob_core import Batch, ConfigError, Retry
from nexjob_core.brokers import Delivery
from nexjob_core.intake.handover import take_over
from nexjob_core.intake.job_maker import JobMaker, declared_settings
from nexjob_triggers.kafka import KafkaTrigger
from tests.servers.waiting import wait_until
from tests.support import counts, wait_for_counts

OLD, NEW = {"name": "old"}, {"name": "new", "aliases": ["old"]}


def receive(app, numbers):
    (binding,) = app.bindings.values()
    maker = JobMaker(binding, declared_settings(app.store, binding, app.jobs))
    app.store.enqueue(maker.jobs([Delivery("orders", b"%d" % n, b"k", (), None, {}, b"k") for n in numbers]))


@pytest.mark.every_store
def test_a_keys_messages_keep_their_order_across_the_two_names(make_app, store_url):
    ran = []
    for options, numbers in (
        (OLD, range(30)),
        (NEW, range(30, 60)),
        (OLD, range(60, 70)),
        (NEW, range(70, 80)),
    ):
        app = make_app(store_url)
        job = app.job(**options)(lambda body: ran.append(int(body)))
        app.bind(KafkaTrigger(app.connector("events", Kafka("127.0.0.1:1")), "orders"), job)
        receive(app, numbers)
    with app.running(triggers=False):
        wait_for_counts(app, succeeded=80)

    assert ran == list(range(80))


def emitting(job):
    return lambda n: job.enqueue_on_success(n)


def test_follow_ups_keep_their_order_across_the_two_names(make_app, store_url):
    ran = []
    for options, numbers in (OLD, range(20)), (NEW, range(20, 40)):
        app = make_app(store_url)
        later = app.job(queue="later", **options)(lambda n: ran.append(n))
        first = app.job(name="first")(emitting(later))
        app.enqueue_many(first.using(order_key="k").prepare(n) for n in numbers)
        with app.running(queues=["default"]):
            wait_until(lambda app=app, end=numbers.stop: counts(app).get("succeeded") == end)
    with app.running():
        wait_for_counts(app, succeeded=80)

    assert ran == list(range(40))


@pytest.mark.mysql_too
def test_idempotency_keys_and_dead_letters_and_batches_outlast_the_name(make_app, store_url):
    before, after, letters = make_app(store_url), make_app(store_url), []
    settings = {"retry": Retry(attempts=1), "batch": Batch(wait=0)}
    old, new = (
        app.job(**name, **settings)(lambda items: 1 / 0) for app, name in ((before, OLD), (after, NEW))
    )
    for job in old, new:
        job.on_dead_letter(lambda letter: letters.append(letter.name))
    first = old.using(idempotency_key="order-1").enqueue([1])
    assert new.using(idempotency_key="order-1").enqueue([1]).id == first.id

    with after.running():
        wait_for_counts(after, failed=1, succeeded=1)
    assert letters == ["old"]


@pytest.mark.one_store
def test_a_job_in_a_process_runs_its_backlog(project, store_url, make_app):
    source = """
        app = App("shop")

        @app.job(process=True, aliases=["old"], retry=Retry(attempts=1))
        def new(): ...
    """
    project.write(source, store_url)
    handle = make_app(store_url).job(**OLD)(lambda: None).enqueue()
    project.start("worker", "shop:app")
    assert handle.wait(60) == "succeeded"


@pytest.mark.one_store
def test_a_schedule_does_not_overlap_itself_across_the_two_names(make_app, store_url):
    for options in OLD, NEW:
        app = make_app(store_url)
        schedule = app.schedule("0 3 * * *", app.job(**options)(lambda: None).prepare(), name="nightly")
        app.store.enqueue([schedule.job(None)])

    assert counts(app) == {"enqueued": 1}


@pytest.mark.one_store
def test_a_later_change_of_order_waits_for_the_backlog_under_the_old_name(make_app, store_url):
    waits = []
    for options, ordered in (OLD, True), (NEW, True), (NEW, "customer"):
        app = make_app(store_url)
        trigger = KafkaTrigger(app.connector("events", Kafka("127.0.0.1:1")), "orders")
        binding = app.bind(trigger, app.job(**options)(lambda body: None), ordered=ordered)
        waits.append(take_over(app.store, binding) is not None)
        receive(app, [1] if options is OLD else [])

    assert waits == [False, False, True]


@pytest.mark.one_store
@pytest.mark.parametrize("aliases", ["old", ["new"], ["a", "a"], ["taken"], [""]])
def test_bad_aliases_are_refused(app, aliases):
    app.job(name="taken")(lambda: None)
    with pytest.raises(ConfigError):
        app.job(name="new", aliases=aliases)(lambda: None)
    assert list(app.jobs) == ["taken"]
