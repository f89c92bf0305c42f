"""The app that NexJob runs in a heat, with the job that the heat's options ask for."""

from functools import wraps

from benchmarks import handlers
from benchmarks.stamps import start_recorder
from nexjob_connectors.kafka import Kafka
from nexjob_core import SKIP, App, Batch, Breaker, Field, Retry, Route, Throttle, current_job
from nexjob_triggers.kafka import KafkaTrigger

RETRY_EVERY = 100
FIELDS = {"ordered": "customer", "dedupe": "id", "tenant": "customer"}


def copies(bodies: list[bytes]) -> None:
    with current_job().transaction().cursor().copy("copy public.records from stdin") as copy:
        for body in bodies:
            copy.write_row([body])


def inserts(body: bytes) -> None:
    current_job().transaction().execute("insert into public.records values (%s)", [body])


async def fails_at_times(body: bytes) -> None:
    job = current_job()
    if job.id % RETRY_EVERY == 2 and job.attempt == 1:  # the first record's job has the id 2
        raise ConnectionError("A dependency is busy.")


def with_a_dead_endpoint(handler):
    @wraps(handler)
    async def deliver(body):
        if current_job().tenant == "dead":
            raise ConnectionError("Its endpoint refuses connections.")
        await handler(body)

    return deliver


def make_app(heat):
    options = heat.options
    app = App(
        "race",
        store=f"sqlite:///{heat.folder}/jobs.db" if options["store"] == "sqlite" else heat.database_url,
    )
    events = app.connector("events", Kafka(heat.servers))
    onward = events.topic(heat.group)
    record_start = start_recorder(heat)

    async def publishes(body: bytes) -> None:
        current_job().publish(onward, body)

    async def follows_up(body: bytes) -> None:
        app.jobs["next"].enqueue_on_success(b"")

    async def timed(body: bytes) -> None:
        record_start(body)

    handler, settings = {
        "logs": (handlers.logs, {}),
        "logs-def": (handlers.log_order, {}),
        "waits": (handlers.waits, {}),
        "empty": (handlers.empty, {}),
        "slow": (handlers.slow, {}),
        "process": (handlers.empty_def, {"process": True}),
        "retried": (fails_at_times, {"retry": Retry(backoff=0.01)}),
        "copies": (copies, {"batch": Batch()}),
        "inserts": (inserts, {}),
        "publish": (publishes, {}),
        "follow-up": (follows_up, {}),
        "timed": (timed, {}),
    }[options["handler"]]
    if options.get("run_ahead"):
        settings["run_ahead"] = True
    if "rate" in options:
        settings["throttle"] = Throttle("roomy", rate=options["rate"])
    if "throttled" in options.get("in_front", ()):
        app.job(name="throttled", throttle=Throttle("slow", rate=10))(handlers.empty)
    if handler is follows_up:
        app.job(name="next")(handlers.empty)
    if options.get("guarded"):
        handler = with_a_dead_endpoint(handler)
    if options.get("per_tenant"):
        settings["throttle"] = Throttle("hooks", rate=20, per_tenant=True)
        app.queue("default", breaker=Breaker(per_tenant=True))
    handle = app.job(name="handle", **settings)(handler)
    expressions = FIELDS | options.get("expressions", {})
    fields = {name: Field(expressions[name]) for name in options.get("fields", ())}
    target = Route(field="number", jobs={"-1": SKIP}, default=handle) if options.get("filters") else handle
    app.bind(
        KafkaTrigger(events, heat.topic, group=heat.group), target, **{"ordered": options["ordered"]} | fields
    )
    return app
