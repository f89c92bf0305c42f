import threading

from nexjob_core import SKIP, Batch, Breaker, Retry, Route, State, current_batch, current_job
from nexjob_core.brokers import source
from nexjob_core.brokers.connector import Connector
from nexjob_core.fleet.shared import PAUSED_BINDINGS
from nexjob_core.fleet.values import Flag
from nexjob_core.store import Transition
from nexjob_core.telemetry import gauges
from nexjob_core.telemetry.cached_query import CachedQuery
from tests.servers.waiting import wait_until
from tests.support import all_jobs, wait_for_counts


def test_counters_and_histograms_have_what_was_written(app, sdk):
    @app.job(queue="payments", retry=Retry(attempts=3, backoff=0))
    def charge(fails: int):
        if current_job().attempt <= fails:
            raise ValueError
        current_job().transaction()  # so it is recorded by its own commit
        index.enqueue_on_success([1])

    @app.job(batch=Batch(size=10, wait=0), retry=Retry(attempts=1))
    def index(numbers: list[int]):
        if 0 in numbers:
            current_batch().fail(numbers.index(0), ValueError())

    @app.job
    def nap():
        threading.Event().wait(0.05)

    app.enqueue_many([charge.prepare(0), charge.prepare(1), charge.prepare(3), index.prepare([0])])
    for _ in range(2):
        nap.using(idempotency_key="once").enqueue()
    nap.using(queue="unserved", deadline_after=0.01).enqueue()
    wait_until(lambda: app.store.info().now - all_jobs(app)[-1].created_at > 0.1)
    with app.running(queues=["payments", "default"]):
        wait_for_counts(app, succeeded=5, failed=2, expired=1)

    def by_job(counter):
        return [
            sdk.value(f"nexjob.jobs.{counter}", app="shop", job=job) for job in ("charge", "index", "nap")
        ]

    assert by_job("enqueued") == [3, 3, 2]
    assert by_job("succeeded") == [2, 2, 1]
    assert by_job("failed") == [4, 1, 0]
    assert by_job("dead_lettered") == [1, 1, 0]
    assert by_job("expired") == [0, 0, 1]
    assert sdk.value("nexjob.jobs.failed", queue="payments") == 4
    for histogram, least in (("nexjob.job.duration", 50), ("nexjob.job.wait", 100)):
        assert sdk.instruments()[histogram].unit == "ms"
        assert [point.count for point in sdk.points(histogram, job="charge")] == [6]
        (point,) = sdk.points(histogram, job="nap")
        assert point.count == 1
        assert least <= point.sum < 120_000


def test_a_result_that_is_refused_is_not_counted(app, sdk, caplog):
    @app.job
    def overtaken():
        claim = current_job().claim
        app.store.transition([Transition(claim.id, claim.claim_token, State.CANCELLED, 1)])

    overtaken.enqueue()
    with app.running():
        wait_until(lambda: "was refused" in caplog.text)
    assert sdk.value("nexjob.jobs.succeeded") == 0
    assert not sdk.points("nexjob.job.duration")


class Nowhere(Connector):
    def check(self):
        return "fine"


class Redelivering(source.Trigger, source.Source):
    """A queue that gives one of its two messages twice."""

    sources = ("orders",)

    def __init__(self, connector):
        self.connector = connector
        self._left = [
            source.Delivery("orders", b"", None, (), None, {}, identity=id) for id in (b"a", b"b", b"a")
        ]

    def open(self, context):
        return self

    def receive(self, max_count, max_bytes, timeout):
        if not self._left:
            threading.Event().wait(min(timeout, 0.05))
        return source.Received([self._left.pop()] if self._left else [])

    def status(self):
        return source.SourceStatus(ready=True, lag=7)

    ack = pause = resume = keep_alive = close = check = lambda *_: None


def test_gauges_show_bindings_slots_depth_and_circuits(app, sdk, monkeypatch):
    monkeypatch.setattr(gauges, "STORE_REST", 0)
    release = threading.Event()
    app.queue("payments", breaker=Breaker(failures=1))
    app.queue("mail", breaker=Breaker())
    charge = app.job(name="charge", queue="payments")(lambda: 1 / 0)
    jobs = [app.job(name=name)(lambda body: release.wait(60)) for name in ("book", "index")]
    app.bind(Redelivering(app.connector("queue", Nowhere())), jobs)
    charge.enqueue()

    def states(gauge, **attributes):
        return {point.attributes["state"]: point.value for point in sdk.points(gauge, **attributes)}

    with app.running(concurrency=6) as runtime:
        try:
            wait_for_counts(app, processing=4, scheduled=1)
            wait_until(lambda: sdk.value("nexjob.binding.messages", binding="orders") == 3)
            wait_until(lambda: sdk.value("nexjob.circuit.state", queue="payments", state="open") == 1)
            wait_until(lambda: sdk.value("nexjob.workers.active") == 4)
            assert sdk.value("nexjob.workers.total", app="shop") == 6
            assert sdk.value("nexjob.binding.duplicates", binding="orders") == 1
            assert sdk.value("nexjob.jobs.enqueued", binding="orders") == 4
            assert sdk.value("nexjob.binding.lag", binding="orders") == 7
            phases = dict.fromkeys(("standby", "starting", "paused", "failing"), 0)
            assert states("nexjob.binding.state") == phases | {"receiving": 1}
            stages = dict.fromkeys(("closed", "open", "half-open", "recovering"), 0)
            assert states("nexjob.circuit.state", queue="payments") == stages | {"open": 1}
            assert states("nexjob.circuit.state", queue="mail") == stages | {"closed": 1}
            empty = dict.fromkeys(("scheduled", "waiting", "enqueued", "processing"), 0)
            assert states("nexjob.queue.depth", queue="shop.default") == empty | {"processing": 4}
            assert states("nexjob.queue.depth", queue="payments") == empty | {"scheduled": 1}
            assert states("nexjob.queue.depth", queue="mail") == empty
            assert runtime.alerts() == []
        finally:
            release.set()
    assert sdk.value("nexjob.workers.total") is None


def test_a_binding_that_is_not_consuming_is_unready_and_a_paused_one_is_ready(app):
    trigger = Redelivering(app.connector("queue", Nowhere()))
    trigger.status = lambda: source.SourceStatus(ready=False, problem="No route to the broker.")
    app.bind(trigger, "book")
    with app.running(workers=False) as runtime:
        wait_until(lambda: [each.title for each in runtime.alerts()] == ["The binding orders is failing"])
        app.store.put([PAUSED_BINDINGS.put(app.name, "orders", Flag())])
        wait_until(lambda: runtime.alerts() == [])


def test_many_scrapes_are_one_question_to_the_store_also_while_it_hangs():
    asked, answer = [], threading.Event()
    recent = CachedQuery(lambda: asked.append(1) or answer.wait(60), rest=600, longest=0)
    assert [recent.get() for _ in range(20)] == [None] * 20
    answer.set()
    wait_until(recent.get)
    assert [recent.get() for _ in range(20)] == [True] * 20
    assert asked == [1]


def test_skipped_messages_are_counted(app, sdk):
    route = Route(header="type", jobs={"paid": "book"}, default=SKIP)
    app.bind(Redelivering(app.connector("queue", Nowhere())), route)
    with app.running(workers=False):
        wait_until(lambda: sdk.value("nexjob.binding.skipped", binding="orders") == 3)

    assert all_jobs(app) == []
