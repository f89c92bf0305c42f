"""Chromium, against real servers on loopback."""

import logging
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from confluent_kafka import Producer
from playwright.sync_api import expect

from nexjob_connectors.kafka import Kafka
from nexjob_core import Retry, State, Throttle, current_job
from nexjob_core.cli.dashboard import serving
from nexjob_core.fleet.shared import PAUSED_QUEUES
from nexjob_core.messages.envelope import Envelope, encode_envelope
from nexjob_triggers.kafka import KafkaTrigger
from tests.dashboard.helpers import SECTIONS, finish, job
from tests.servers.waiting import wait_until
from tests.support import counts, wait_for_counts

MARKUP = "\"'></pre></title><img src=x onerror=alert(1)><i class=injected>{{7*7}}"


def go_to(page, section):
    page.get_by_role("navigation", name="Sections").get_by_role("link", name=section).click()


def test_a_night_on_call(page, make_app, postgres_url):
    """Spot a failing group, read its cause, retry it, watch it drain; pause a queue; find a record."""
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = producer.list_topics(timeout=60).brokers.values()
    app = make_app(postgres_url, heartbeat_interval=0.3)
    kafka = app.connector("events", Kafka(f"{broker.host}:{broker.port}", group_protocol="consumer"))
    mended, go_on = threading.Event(), threading.Event()

    @app.job(queue="payments", retry=Retry(attempts=1))
    def charge(order: dict):
        logging.warning("charging order %d", order["id"])
        if order["id"] % 2:
            if not mended.is_set():
                raise TimeoutError("the bank does not answer")
            go_on.wait(120)
        current_job().publish(kafka.topic("charged"), order)

    def send(*ids):
        for id in ids:
            producer.produce("orders", b'{"id":%d}' % id, partition=id // 10, headers={"till": "north"})
        producer.flush(60)

    app.bind(KafkaTrigger(kafka, "orders"), charge)
    producer.list_topics("charged", timeout=60)
    send(*range(20))
    with app.running(), serving(postgres_url, port=0) as url:
        wait_for_counts(app, succeeded=20, failed=10)
        page.goto(url)
        flow = page.locator("#stream-orders")
        expect(flow).to_contain_text(
            re.compile(r"orders\s*receiving.*lag 0.*charge.*payments.*10 failed.*charged", re.S)
        )
        expect(flow.locator(".leg").first).to_have_text(re.compile(r"[1-9].*/(s|min)"))

        page.get_by_role("link", name="10 failed in charge").click()
        expect(page.get_by_role("article")).to_contain_text("the bank does not answer")
        page.get_by_text("Traceback", exact=True).click()
        expect(page.get_by_text("raise TimeoutError")).to_be_visible()
        mended.set()
        page.get_by_role("button", name="Retry all").click()
        expect(page.get_by_role("status")).to_contain_text("Retried 10 jobs.")
        expect(page.get_by_text("No failures")).to_be_visible()

        go_to(page, "Overview")
        expect(page.locator("#tile-processing strong")).to_have_text("10")
        go_on.set()
        expect(page.locator("#tile-succeeded strong")).to_have_text("40")  # with no reload
        expect(page.get_by_text("Nothing needs attention.")).to_be_visible()

        go_to(page, "Queues")
        page.get_by_role("button", name="Pause payments").click()
        send(20)
        expect(page.locator("#queue-payments")).to_contain_text("paused")
        expect(page.locator("#queue-payments [data-label=Enqueued]")).to_have_text("1")
        page.get_by_role("button", name="Resume payments").press("Enter")
        wait_for_counts(app, succeeded=42)

        go_to(page, "Workers")
        expect(page.get_by_role("heading", name="Workers")).to_be_visible()
        page.wait_for_load_state()
        page.keyboard.press("/")
        page.keyboard.type("orders:1:3\n")
        expect(page.locator("#body pre")).to_have_text('{\n  "id": 13\n}')
        expect(page.locator("#origin")).to_contain_text(re.compile(r"Partition\s*1\s*Offset\s*3"))
        expect(page.locator("#headers")).to_contain_text(re.compile(r"till\s*north"))
        expect(page.locator("#attempts")).to_contain_text(
            re.compile("charging order 13.*the bank does not", re.S)
        )
        page.locator("#emitted").get_by_role("link", name="publish:events").click()
        expect(page.locator("#origin")).to_contain_text(re.compile(r"Emitted by.*Goes to\s*charged", re.S))


def test_markup_stays_text_and_every_page_fits_a_phone(page, shop):
    @shop.job(
        name=MARKUP,
        queue=MARKUP,
        retry=Retry(attempts=1),
        on_failure="hold",
        throttle=Throttle(MARKUP, rate=9),
    )
    def hostile(body: str):
        logging.warning("log %s", body)
        current_job().progress(1, 2, body)
        raise ValueError(body)

    shop.schedule("0 3 1 1 *", hostile.prepare("x"), name=MARKUP)
    shop.resume_queue(MARKUP, by=MARKUP)
    envelope = encode_envelope(Envelope(MARKUP, "utf-8", 0.0, {"message_id": MARKUP}, [(MARKUP, MARKUP)]))
    text = MARKUP.encode()
    first, _ = shop.store.enqueue(
        [job(MARKUP, text, MARKUP, key=text, order_hash=1, envelope=envelope, tags=(MARKUP,))] * 2
    )
    page.set_viewport_size({"width": 360, "height": 740})
    with shop.running(), serving([shop], port=0) as url:
        wait_for_counts(shop, failed=1, waiting=1)
        for path in [*SECTIONS, f"jobs/{first}"]:
            page.goto(f"{url}apps/shop/{path}")
            assert page.locator(".injected, main img").count() == 0, path
            assert (MARKUP in page.locator("main").text_content()) == (path not in ("bindings", "workers")), (
                path
            )
            assert page.evaluate("document.documentElement.scrollWidth") == 360, path
        for part in ("#body", "#headers", "#origin", "#progress", "#facts"):
            expect(page.locator(part)).to_contain_text(MARKUP)
        expect(page.locator("#attempts pre")).to_contain_text([f"ValueError: {MARKUP}", f"log {MARKUP}"])
        page.get_by_role("searchbox").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator("tbody tr")).to_have_count(2)
        go_to(page, "Queues")
        page.locator("tr", has_text=MARKUP).get_by_role("button").click()
        expect(page.get_by_role("status")).to_have_text(f"Paused {MARKUP}.")


@contextmanager
def another_site(content):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(content.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def test_a_form_posted_from_another_site_does_nothing(page, shop):
    with serving([shop], port=0) as url:
        pause = f"{url}apps/shop/queues/pause?name=shop.default"
        with another_site(f'<form method="post" action="{pause}"><button>Win</button></form>') as elsewhere:
            page.goto(elsewhere)
            page.get_by_role("button").click()
            expect(page.get_by_text("only from the dashboard's own pages")).to_be_visible()
    assert PAUSED_QUEUES.read(shop.store, shop.name) == {}


def test_updates_leave_the_reader_alone_and_deleting_asks_first(page, shop):
    ids = finish(shop, [job()] * 2)
    with serving([shop], port=0) as url:
        page.goto(f"{url}apps/shop/failures")
        page.get_by_text("Traceback").click()
        page.get_by_role("searchbox").fill("half typed")
        page.mouse.move(0, 0)
        finish(shop, [job()] * 3, cause="c2")
        expect(page.get_by_role("article")).to_contain_text(["Errorc2", "Errorc1"])
        expect(page.get_by_role("searchbox")).to_be_focused()
        expect(page.locator("#cause-c1 pre")).to_be_visible()
        expect(page.get_by_role("searchbox")).to_have_value("half typed")

        page.get_by_role("link", name="Errorc1", exact=True).click()
        page.get_by_label(f"Select job {ids[0]}").check()
        expect(page.locator("#live")).to_have_text("Frozen")
        page.get_by_role("button", name="Delete…").click()
        expect(page.get_by_role("heading", name="Delete 1 job for good?")).to_be_visible()
        assert counts(shop) == {"failed": 5}
        page.get_by_role("button", name="Delete 1 job").click()
        expect(page.locator("tbody tr")).to_contain_text([f"#{ids[1]}"])
        wait_until(lambda: counts(shop) == {State.FAILED: 4})
    expect(page.get_by_role("alert")).to_have_text("This page is out of date. The dashboard does not answer.")
