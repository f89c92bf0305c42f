"""Platform events, published through the Pub/Sub API."""

import json
from contextlib import closing
from uuid import UUID

import pytest
from grpc import StatusCode

from nexjob_connectors.salesforce import Salesforce
from nexjob_core.brokers import SENT, Refused, Sent, Throttled, TryAgain
from tests.connectors.contract import Arrived, ConnectorContract, Outlet, sent
from tests.connectors.test_salesforce import item, kinds
from tests.servers.ports import LOOPBACK
from tests.servers.proxy import Proxy
from tests.servers.salesforce import USER_ID
from tests.triggers.salesforce.events import TEXT, record

EVENT = "Order_Placed__e"
FIELDS = {
    "CreatedDate": "long",
    "CreatedById": "string",
    "Note__c": TEXT,
    "Message_Id__c": TEXT,
    "Total__c": ["null", "double"],
    "Due__c": ["null", "long"],
    "Rush__c": "boolean",
}


@pytest.fixture
def topic(salesforce):
    return salesforce.create(f"/event/{EVENT}", record(EVENT, **FIELDS))


@pytest.fixture
def publisher(salesforce, topic, monkeypatch):
    monkeypatch.setattr("nexjob_connectors.salesforce.publisher.LAST_START", 120)
    monkeypatch.setattr("nexjob_core.jobs.resending.LAST_START", 120)
    with closing(Salesforce(**salesforce.settings).publisher()) as opened:
        yield opened


class Events(Outlet):
    has_headers = False

    def __init__(self, org, topic, proxy):
        self._topic, self._proxy = topic, proxy
        self.connector = Salesforce(**org.settings | {"endpoint": f"{LOOPBACK}:{proxy.port}"})
        self.bodies = [*map(self.body, ["", "é € \r\n", '<a b="1"/>', None])]

    def destination(self):
        return self.connector.event(EVENT)

    def body(self, text):
        return json.dumps({"Note__c": text}, ensure_ascii=False).encode()

    def arrived(self):
        return [Arrived(self.body(fields["Note__c"]), None, {}, id) for id, fields in self._topic.published]

    def impossible(self):
        return self.body("x" * 2**20), "1 MB"

    def cut(self):
        self._proxy.refuse()
        self._proxy.cut()

    def mend(self):
        self._proxy.restore()

    def missing(self):
        return self.connector.event("No_Such__e"), "No_Such__e"


class TestSalesforce(ConnectorContract):
    @pytest.fixture
    def outlet(self, salesforce, topic):
        with Proxy(int(salesforce.endpoint.rpartition(":")[2])) as proxy:
            yield Events(salesforce, topic, proxy)


def note(text, key=None):
    return item({"Note__c": str(text)}, key)


def published(topic, field="Note__c"):
    return [fields[field] for _, fields in topic.published]


def test_events_go_200_at_a_time(topic, publisher):
    assert publisher.send(EVENT, [note(n, b"%d" % n) for n in range(450)]) == [SENT] * 450
    assert (topic.requests, published(topic)) == ([200, 200, 50], [str(n) for n in range(450)])


def test_large_events_are_spread_over_requests(topic, publisher):
    assert publisher.send(EVENT, [note("x" * 10**6) for _ in range(5)]) == [SENT] * 5
    assert topic.requests == [3, 2]


def test_an_event_that_fails_in_a_batch_is_overtaken_by_none_of_its_key(topic, publisher):
    items = [note(f"{key}{n}", key.encode()) for n in range(3) for key in "ab"]
    topic.check = lambda fields: "An internal error occurred." if fields["Note__c"] == "a1" else None
    outcomes = sent(publisher, EVENT, items)
    assert kinds(outcomes) == [Sent, Sent, TryAgain, Sent, TryAgain, Sent]
    assert "internal error" in outcomes[2].reason
    topic.check = lambda fields: None
    assert sent(publisher, EVENT, items[2::2]) == [SENT] * 2
    assert published(topic) == ["a0", "b0", "b1", "b2", "a1", "a2"]


def test_an_event_has_the_same_id_each_time_and_the_user_as_its_author(topic, publisher):
    forwarded = item({"CreatedById": "005OTHER", "CreatedDate": 1, "message_id__c": "x", "attributes": {}})
    for _ in range(2):
        assert publisher.send(f"{EVENT}#Message_Id__c", [forwarded]) == [SENT]
    assert [id for id, _ in topic.published] == [str(UUID(forwarded.id))] * 2
    assert published(topic, "Message_Id__c") == [forwarded.id] * 2
    assert published(topic, "CreatedById") == [USER_ID] * 2
    assert 1 not in published(topic, "CreatedDate")


def test_values_are_taken_in_the_forms_of_the_rest_api_and_of_a_received_event(topic, publisher):
    cases = [
        (b'{"due__C": "2024-01-15"}', "Due__c", 1705276800000),
        (b'{"Due__c": "2024-01-15T01:00:00.123+0100"}', "Due__c", 1705276800123),
        (b'{"Due__c": "2024-01-15T00:00:00.999999Z"}', "Due__c", 1705276800999),
        (b'{"Due__c": "2024-01-15T00:00:01"}', "Due__c", 1705276801000),
        (b'{"Due__c": 1705276800000}', "Due__c", 1705276800000),
        (b'{"Due__c": null}', "Due__c", None),
        (b'{"Total__c": 12}', "Total__c", 12.0),
        (b'{"Total__c": "12.50"}', "Total__c", 12.5),
        (b'{"Note__c": 1234567890123456789.10 }', "Note__c", "1234567890123456789.10"),
        (b'{"Note__c": "007"}', "Note__c", "007"),
        (b'{"Rush__c": true}', "Rush__c", True),
        (b'{"Rush__c": "false"}', "Rush__c", False),
        (b"{}", "Rush__c", False),
    ]
    assert publisher.send(EVENT, [item(body) for body, _, _ in cases]) == [SENT] * len(cases)
    for (_, fields), (body, name, value) in zip(topic.published, cases, strict=True):
        assert fields[name] == value, body


def test_a_body_that_does_not_fit_is_refused_unsent_and_its_key_goes_on(topic, publisher):
    cases = [
        (b"[]", "must be a JSON object"),
        (b'{"Noet__c": 1}', "no field 'Noet__c'. Did you mean 'Note__c'?"),
        (b'{"Note__c": {"a": 1}}', "Note__c takes text"),
        (b'{"Note__c": "\\ud800"}', EVENT),
        (b'{"Total__c": "many"}', "Total__c takes a number"),
        (b'{"Total__c": "NaN"}', "Total__c takes a number"),
        (b'{"Total__c": 1e999}', "Total__c takes a number"),
        (b'{"Total__c": true}', "Total__c takes a number"),
        (b'{"Due__c": "15/01/2024"}', "Due__c takes a date"),
        (b'{"Due__c": 1.5}', "Due__c takes a date"),
        (b'{"Due__c": 18000000000000000000}', "does not fit its schema"),
        (b'{"Rush__c": "soon"}', "Rush__c takes true or false"),
    ]
    *refused, last = publisher.send(EVENT, [*(item(body, b"k") for body, _ in cases), note("good", b"k")])
    assert (kinds(refused), last, topic.requests) == ([Refused] * len(cases), SENT, [1])
    for outcome, (_, words) in zip(refused, cases, strict=True):
        assert words in outcome.reason


def test_a_field_can_be_published_as_soon_as_it_is_added(salesforce, topic, publisher):
    for _ in range(2):
        assert publisher.send(EVENT, [note(1)]) == [SENT]
    topic.schema_id = salesforce.register(record(EVENT, **FIELDS, New__c=TEXT))
    assert publisher.send(EVENT, [item({"New__c": "new"})]) == [SENT]
    assert (topic.published[-1][1]["New__c"], salesforce.calls["GetSchema"]) == ("new", 2)


def test_a_missing_right_or_id_field_is_named_and_waited_for(topic, publisher):
    for field in "Absent__c", "Total__c":
        (outcome,) = publisher.send(f"{EVENT}#{field}", [note(1)])
        assert outcome == TryAgain(f"{EVENT} has no text field {field}, which is its id_field.")
    topic.can_publish = False
    (outcome,) = publisher.send(EVENT, [note(1)])
    assert (type(outcome), "Give the user Create" in outcome.reason, topic.requests) == (TryAgain, True, [])


def test_an_error_of_the_org_or_the_service_fails_no_event(salesforce, topic, publisher):
    items = [note(n) for n in range(3)]
    for method, status, code in [
        ("Publish", StatusCode.RESOURCE_EXHAUSTED, "publish.limit.exceeded"),
        ("Publish", StatusCode.INVALID_ARGUMENT, "service.tenant.license"),
        ("Publish", StatusCode.UNAVAILABLE, "service.unavailable"),
        ("GetTopic", StatusCode.PERMISSION_DENIED, "topic.meta.permission"),
    ]:
        salesforce.faults = {method: (status, code)}
        outcomes = sent(publisher, EVENT, items)
        assert (kinds(outcomes), code in outcomes[0].reason) == ([TryAgain] * 3, True)
    salesforce.faults = {}
    salesforce.tokens.clear()
    assert (sent(publisher, EVENT, items), published(topic)) == ([SENT] * 3, list("012"))


def test_throttling_is_waited_out_and_what_was_confirmed_is_not_sent_again(
    salesforce, topic, publisher, monkeypatch
):
    monkeypatch.setattr("nexjob_connectors.salesforce.api.THROTTLE_PAUSE", 0.01)
    salesforce.throttled["Publish"] = 1
    assert kinds(publisher.send(EVENT, [note(0)])) == [Throttled]
    topic.check = lambda fields: salesforce.throttled.update(["Publish"])
    assert sent(publisher, EVENT, [note(n, b"k") for n in range(3)]) == [SENT] * 3
    assert (published(topic), salesforce.calls["Publish"]) == (list("012"), 6)
