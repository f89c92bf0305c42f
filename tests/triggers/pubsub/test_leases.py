import threading
from contextlib import closing

import grpc

from nexjob_core.intake.loop import Intake
from tests.servers.proxy import Proxy
from tests.servers.pubsub_front import OVER_QUOTA
from tests.servers.waiting import wait_until
from tests.support import counts, wait_for_counts

DEADLINE = 10


def test_a_database_outage_of_many_deadlines_spends_no_delivery(shop, front, postgres_url, monkeypatch):
    shop.subscribe(enable_message_ordering=True, enable_exactly_once_delivery=True)
    store = Intake._write

    def store_into_silence(self, batch):
        """The database falls silent just as the first messages are in hand."""
        if batch.deliveries and not began.is_set():
            proxy.hold()
            began.set()
        store(self, batch)

    def wait_for_leases_of(seconds):
        def kept():
            times = [front.renewals[id] for id in shop.ids[:20]]
            return all(each and each[-1] - each[0] >= seconds for each in times)

        wait_until(kept, 120, what=f"{seconds} s of renewals")

    began = threading.Event()
    monkeypatch.setattr(Intake, "_write", store_into_silence)
    with Proxy(postgres_url) as proxy, shop.bind(store=proxy.url, ack_deadline=DEADLINE).running():
        shop.send_numbers(range(20))
        wait_for_leases_of(DEADLINE)  # while the loop is blocked
        proxy.refuse()
        proxy.cut()
        wait_until(lambda: not front.open_streams, what="the stream to end")
        shop.send_numbers(range(20, 40))
        wait_for_leases_of(2.5 * DEADLINE)
        assert (list(front.deliveries), front.acknowledged) == (shop.ids[:20], [])
        proxy.restore()
        assert shop.wait_for_numbers(40) == list(range(40))
        wait_for_counts(shop.app, succeeded=40)
        shop.wait_for_acks()
    assert front.deliveries == dict.fromkeys(shop.ids, 1)


def test_only_the_acks_that_failed_for_now_are_sent_again(shop, front, caplog):
    requests = []

    def refuse(ack_ids):
        requests.append(ack_ids)
        if len(requests) > 1:
            return None
        reasons = dict.fromkeys(ack_ids[3:], "TRANSIENT_FAILURE_UNORDERED_ACK_ID")
        return grpc.StatusCode.INVALID_ARGUMENT, reasons | {ack_ids[0]: "PERMANENT_FAILURE_INVALID_ACK_ID"}

    front.refuse_acks = refuse
    shop.send_numbers(range(5))
    with shop.bind().running():
        assert shop.wait_for_numbers(5) == list(range(5))
    assert requests[1:] == [requests[0][3:]]
    assert front.acknowledged == shop.ids[1:]
    assert "(1) were not acknowledged, and may be redelivered" in caplog.text


def test_throttled_acks_are_sent_again_even_after_the_deadline(shop, front, caplog):
    front.refusals["Acknowledge"] = OVER_QUOTA
    shop.send_numbers([0])
    shop.bind()
    with closing(shop.trigger.open(None)) as source:
        batch = source.receive(1, 1000, 60)
        source._leases._deadline = 0.01  # below what Pub/Sub allows, so that the test need not wait
        source.ack(batch)
        wait_until(lambda: front.calls["Acknowledge"] >= 4)
        front.refusals.clear()
        shop.wait_for_acks()
    assert "may be redelivered" not in caplog.text


def test_failing_acks_are_reported_and_closing_still_sends_them(shop, front):
    def refuse_until_closing(_ack_ids):
        if runtime.intakes[0].loop.stopping and not front.open_streams:
            refused_while_closing.append(True)
        # Twice, so that one try at closing is not enough.
        return None if len(refused_while_closing) > 2 else (grpc.StatusCode.UNAVAILABLE, {})

    refused_while_closing = []
    with shop.bind(caught_up_after=1).running() as runtime:
        front.refuse_acks = refuse_until_closing
        shop.send_numbers(range(5))
        assert "Acknowledging fails" in shop.wait_for_state(runtime, phase="failing").reason
        assert shop.wait_for_numbers(5) == list(range(5))
        assert front.acknowledged == []
    assert (front.acknowledged, front.released) == (shop.ids, [])
    assert counts(shop.app) == {"succeeded": 5}
