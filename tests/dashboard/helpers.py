import html
import re

from starlette.testclient import TestClient

from nexjob_core.app.announcement import announcement
from nexjob_core.fleet.audit import new_token
from nexjob_core.fleet.shared import PROCESSES, TENANT_THROTTLES, tenant_circuits
from nexjob_core.fleet.values import BindingSettings, BindingState, Process
from nexjob_core.messages.envelope import Envelope, encode_envelope
from nexjob_core.policies.breaker import Circuit, Stage
from nexjob_core.policies.permits import Permits
from nexjob_core.policies.throttle import Usage
from nexjob_core.store import Error, Grant, NewJob, Report, State, Transition

SECTIONS = [
    "",
    "failures",
    "jobs",
    "blocked",
    "queues",
    "bindings",
    "throttles",
    "workers",
    "schedules",
    "audit",
]
AWKWARD_TENANTS = [
    "",
    '""',
    "acme",
    " acme ",
    "ac%",
    "%41+&id=1#",
    "'\"><script>alert(1)</script>",
    "\x1b[2J\r\n\t\u202e",
    r"\x41é",
]


class PageClient(TestClient):
    """Asks as the pages of `shop` would. Unless a test gives the form, it sends a token that is new."""

    def __init__(self, dashboard, site=None):
        super().__init__(
            site or dashboard, "http://localhost/apps/shop/", headers={"origin": "http://localhost"}
        )
        self._stores = dashboard.stores

    def post(self, url, **options):
        options.setdefault("data", {"token": new_token(self._stores.readings("shop").store.info().now)})
        return super().post(url, **options)


def job(name="charge", body=b"{}", queue="payments", **fields):
    return NewJob("shop", queue, name, body, **fields)


def record(topic, partition, offset, **fields):
    coordinates = {"topic": topic, "partition": partition, "offset": offset}
    return job(
        envelope=encode_envelope(Envelope(topic, "utf-8", 0.0, coordinates)), broker_ref=offset, **fields
    )


def finish(app, jobs, to=State.FAILED, cause="c1", **fields):
    """Stores jobs, and moves those that can be claimed as a worker would."""
    ids = app.store.enqueue(jobs)
    work(app, jobs, to, cause, **fields)
    return ids


def work(app, jobs, to=State.FAILED, cause="c1", **fields):
    """Claims and moves as many stored jobs as these, of the same names."""
    grants = [Grant(*line, len(jobs)) for line in {(each.queue, each.name) for each in jobs}]
    report = None if to is State.SUCCEEDED else Report(Error(f"Error{cause}", "no", "", cause))
    claims = app.store.claim(app.name, "worker", grants, len(jobs))
    app.store.transition(
        [Transition(claim.id, claim.claim_token, to, 1, report=report, **fields) for claim in claims]
    )


def announce(app):
    app.store.put(announcement(app.name, app.declarations, app.bindings).puts)


def trip(app, queue, *tenants, circuit=None):
    circuit = circuit or Circuit(Stage.OPEN, until=app.store.info().now + 3600)
    app.store.put([tenant_circuits(queue).put(app.name, tenant, circuit) for tenant in tenants])


def use_permits(app, throttle, **tenants):
    """A live process has so many for each tenant, and a dead one has one more."""
    usages = [(Usage(Permits({"live": count, "dead": 1})), [tenant]) for tenant, count in tenants.items()]
    app.store.put([TENANT_THROTTLES.put(app.name, throttle, usages), _process(app, "live")])


def skip_messages(app, *counts):
    """Each count is that of one trigger of the binding `orders`."""
    settings = BindingSettings("events", ("orders",), ("charge",))
    states = [BindingState("orders", settings, skipped=count) for count in counts]
    app.store.put([_process(app, f"trigger-{n}", state) for n, state in enumerate(states)])


def _process(app, id, *bindings):
    return PROCESSES.put(app.name, id, Process("host", 1, id, 0, 3600, None, bindings))


def text_of(response, status=200):
    assert response.status_code == status, response.text
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


def url_of(response, pattern):
    return "http://localhost" + html.unescape(re.search(pattern, response.text)[1])


def listed(response):
    assert response.status_code == 200, response.text
    return [int(id) for id in re.findall(r'<tr id="job-(\d+)"', response.text)]
