"""Pressing, choosing and reading in Chromium: with a pointer or a keyboard, and at every width."""

from contextlib import ExitStack, closing
from datetime import datetime

import pytest
from playwright.sync_api import expect

from nexjob_core import Breaker, State, Throttle
from nexjob_core.cli.dashboard import serving
from nexjob_core.dashboard.readings import Readings
from nexjob_core.fleet.audit import records
from nexjob_core.fleet.gaps import adding_gaps
from nexjob_core.fleet.shared import BINDINGS, CIRCUITS
from nexjob_core.fleet.values import BindingSettings
from nexjob_core.policies.breaker import Circuit, Stage
from nexjob_core.store import Grant
from tests.dashboard.helpers import SECTIONS, announce, finish, job, skip_messages
from tests.support import counts


@pytest.fixture
def visit(page, shop, monkeypatch):
    """Opens a page. The browser's clock stands still until the test lets time pass."""
    monkeypatch.setattr(Readings, "shared", lambda self, key, read, seconds=0: read())
    page.clock.install(time=datetime(2030, 1, 1))
    page.clock.pause_at(datetime(2030, 1, 2))
    with ExitStack() as stack:
        urls = []

        def go(path, *others):
            urls[:] = urls or [stack.enter_context(serving([shop, *others], port=0))]
            page.goto(f"{urls[0]}apps/shop/{path}")

        yield go


@pytest.fixture
def busy_shop(shop):
    """Has something on every page, and gives the id of a failed job that holds its key."""
    charge = shop.job(name="charge", queue="payments", throttle=Throttle("psp", rate=9))(lambda: None)
    shop.queue("payments", breaker=Breaker())
    shop.schedule("0 3 1 1 *", charge.prepare(), name="nightly")
    announce(shop)
    skip_messages(shop, 1)
    shop.store.put(
        [CIRCUITS.put("shop", "payments", Circuit(Stage.OPEN, until=shop.store.info().now + 3600))]
    )
    finish(shop, [job()] * 3, cause="c1")
    finish(shop, [job()] * 2, cause="c2")
    finish(shop, [job()], State.SUCCEEDED)
    (holder,) = finish(shop, [job(key=b"ann", order_hash=1)], cause="c3", hold=True)
    shop.store.enqueue([job(key=b"ann", order_hash=1)] * 2)
    return holder


def trail(app):
    return [record.action for record in records(app.store, app.name, size=50)][::-1]


def button(page, name):
    return page.get_by_role("button", name=name).first


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def arrive(page, go):
    """Goes to another page, and waits until its buttons work."""
    with page.expect_navigation():
        go()
    page.clock.run_for(600)


def update(page):
    page.evaluate("refresh().then(showState)")


def ticked(page):
    return sorted(int(box.input_value()) for box in page.locator("[name=id]:checked").all())


def tab_to(page, locator):
    for _ in range(80):
        page.keyboard.press("Tab")
        if locator.evaluate("control => control === document.activeElement"):
            return
    pytest.fail(f"Tab does not reach {locator}")


@pytest.mark.parametrize(("way_back", "arrivals"), [("browser", 5), ("link", 60)])
def test_going_back_keeps_the_same_jobs_ticked_after_more_have_arrived(page, shop, visit, way_back, arrivals):
    chosen = finish(shop, [job()] * 6)[2:5]
    visit("jobs?state=failed")
    for id in chosen:
        page.get_by_label(f"Select job {id}", exact=True).check()
    arrive(page, button(page, "Delete…").click)
    expect(page.locator("#taken tbody th")).to_have_text([f"charge #{id}" for id in chosen[::-1]])
    finish(shop, [job()] * arrivals)

    arrive(page, page.go_back if way_back == "browser" else page.get_by_role("link", name="Go back").click)
    assert ticked(page) == chosen
    expect(page.locator("#chosen")).to_have_text("3 selected")
    arrive(page, button(page, "Delete…").click)
    arrive(page, button(page, "Delete 3 jobs").click)
    expect(page.get_by_role("status")).to_have_text("Deleted 3 jobs.")
    assert (ticked(page), shop.find(id=chosen).count(), counts(shop)) == ([], 0, {"failed": 3 + arrivals})


def test_a_double_click_on_a_slow_connection_takes_each_action_once(page, shop, busy_shop, visit):
    gone = BINDINGS.put("shop", "gone", BindingSettings("events", ("gone",), ("charge",)))
    shop.store.put([gone, adding_gaps(shop.store, "shop", "orders", ["Retention took 7 records."], 7)])
    on_their_way, expected = [], []
    page.route(
        "**/apps/shop/*/*",
        lambda route: on_their_way.append(route) if route.request.method == "POST" else route.fallback(),
    )
    for path, name, action in [
        ("failures", "Retry all Errorc1", "jobs retry"),
        ("queues?q=payments", "Reset the breaker", "queues reset"),
        ("queues?q=payments", "Pause payments", "queues pause"),
        ("queues?q=payments", "Resume payments", "queues resume"),
        ("bindings", "Pause orders", "bindings pause"),
        ("bindings", "Acknowledge", "bindings acknowledge"),
        ("bindings", "Forget the binding gone", "bindings forget"),
        ("schedules", "Run now", "schedules run"),
        ("schedules", "Pause nightly", "schedules pause"),
        ("confirm?verb=replay&state=succeeded&back=jobs", "Replay 1 job", "jobs replay"),
        (f"confirm?verb=cancel&id={busy_shop}&back=blocked", "Free 1 key", "jobs cancel"),
        ("confirm?verb=delete&cause=c2&back=failures", "Delete 2 jobs", "jobs delete"),
    ]:
        visit(path)
        place = middle(button(page, name))
        with page.expect_navigation():
            with page.expect_request(lambda request: request.method == "POST"):
                page.mouse.click(*place)
            page.mouse.click(*place)  # while the first is on its way
            on_their_way.pop().continue_()
        page.mouse.click(*place)  # just as the next page has come
        page.keyboard.press("Enter")
        page.clock.run_for(600)
        page.mouse.down(click_count=2)  # from someone whose double click is slow
        page.mouse.up(click_count=2)
        assert not page.evaluate("isSending"), name
        expected.append(action)
        assert (on_their_way, trail(shop)) == ([], expected)


def test_an_update_waits_while_it_would_move_what_is_under_the_pointer_or_the_focus(page, shop, visit):
    finish(shop, [job()] * 2)
    visit("failures")
    retry, groups = button(page, "Retry all Errorc1"), page.get_by_role("article")
    retry.hover()
    place = middle(retry)
    finish(shop, [job()])
    update(page)
    expect(groups).to_contain_text(["3 failed"])  # which moves nothing

    finish(shop, [job()] * 9, cause="c2")
    update(page)
    assert (groups.count(), middle(retry)) == (1, place)
    expect(page.locator("#live")).to_have_text("Frozen")
    page.mouse.move(0, 0)
    tab_to(page, retry)
    update(page)
    assert (groups.count(), middle(retry)) == (1, place)

    page.clock.fast_forward(31_000)  # the reader has walked away
    expect(groups).to_have_count(2)
    expect(retry).to_be_focused()


def test_pause_does_not_turn_into_resume_under_the_pointer(page, shop, busy_shop, visit):
    visit("queues?q=payments")
    button(page, "Pause payments").hover()
    shop.pause_queue("payments")
    update(page)
    arrive(page, button(page, "Pause payments").click)
    expect(page.get_by_role("status")).to_have_text("payments was already paused, so nothing has changed.")


def test_an_update_changes_no_half_made_filter_and_drops_no_focus(page, shop, visit):
    (id,) = finish(shop, [job("mail")])
    visit("jobs")
    page.locator("select[name=name]").select_option("mail")
    page.get_by_label("Since").fill("2")
    page.get_by_role("link", name=f"#{id}").focus()
    finish(shop, [job("charge")])
    shop.find(id=id).delete()
    page.clock.fast_forward(31_000)
    expect(page.locator("tbody tr")).to_contain_text(["charge"])
    expect(page.locator("select[name=name]")).to_have_value("mail")
    expect(page.get_by_label("Since")).to_have_value("2")
    expect(page.get_by_role("main")).to_be_focused()


def test_with_the_keyboard_alone(page, shop, busy_shop, visit, make_app):
    visit("jobs?cause=c1", make_app(shop.opener.url, "billing"))
    tab_to(page, page.get_by_label("Switch app"))
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("link", name="billing"))
    page.keyboard.press("Escape")
    expect(page.get_by_role("link", name="billing")).to_be_hidden()
    expect(page.get_by_label("Switch app")).to_be_focused()

    tab_to(page, page.get_by_label("Select all"))
    page.keyboard.press("Enter")
    page.keyboard.press("Space")
    page.keyboard.press("Enter")
    assert (len(ticked(page)), page.evaluate("isSending"), trail(shop)) == (3, False, [])
    tab_to(page, button(page, "Retry"))
    arrive(page, lambda: page.keyboard.press("Enter"))
    expect(page.get_by_role("status")).to_have_text("Retried 3 jobs.")
    expect(page.get_by_role("status")).to_be_focused()

    visit("schedules")
    tab_to(page, button(page, "Pause nightly"))
    arrive(page, lambda: page.keyboard.down("Enter"))
    expect(button(page, "Resume nightly")).to_be_focused()
    page.keyboard.down("Enter")  # it is still held down
    assert (page.evaluate("isSending"), trail(shop)) == (False, ["jobs retry", "schedules pause"])


def test_on_a_phone_the_buttons_follow_the_rows_and_nothing_covers_the_paging(page, shop, visit):
    ids = finish(shop, [job()] * 60)
    page.set_viewport_size({"width": 360, "height": 740})
    visit("jobs")
    box = page.get_by_label(f"Select job {ids[12]}")
    box.scroll_into_view_if_needed()
    before = box.bounding_box()
    box.check()
    assert box.bounding_box() == before
    assert min(before["width"], before["height"]) >= 24
    expect(button(page, "Retry")).to_be_in_viewport(ratio=1)
    arrive(page, lambda: page.mouse.click(*middle(button(page, "Retry"))))
    expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)
    expect(box).to_be_in_viewport()

    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    pager = page.locator("#pager").bounding_box()
    assert pager["y"] + pager["height"] <= page.get_by_role("status").bounding_box()["y"]
    arrive(page, page.get_by_role("link", name="Older").click)
    expect(page.locator("tbody tr")).to_have_count(10)
    arrive(page, page.get_by_role("link", name="Newer").click)
    expect(page.locator("tbody tr").first).to_contain_text(f"#{ids[-1]}")


def test_from_a_holder_to_its_keys_jobs_with_a_password_in_the_address(page, shop, busy_shop, monkeypatch):
    monkeypatch.setenv("NEXJOB_DASHBOARD_PASSWORD", "sesame")
    page = page.context.new_page()  # the fixture's own would take the password for another host
    in_order = [f"charge #{busy_shop + n}" for n in range(3)]
    with serving([shop], port=0) as url:
        page.goto(f"{url.replace('//', '//ann:sesame@')}apps/shop/jobs/{busy_shop}")
        expect(page.locator("#behind tbody th")).to_have_text(in_order[1:])
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert download.value.suggested_filename == f"job-{busy_shop}.json"
        stored = page.locator("#facts small").first.inner_text()

        page.locator("#origin").get_by_role("link", name="ann").click()
        page.get_by_role("link", name="Oldest first").click()
        for since in (stored, "2h "):
            page.get_by_label("Since").fill(since)
            with page.expect_navigation():
                page.keyboard.press("Enter")
            expect(page.locator("tbody th")).to_have_text(in_order)
            expect(page.get_by_role("link", name="Waiting 2")).to_be_visible()
        page.get_by_label(f"Select job {busy_shop}").check()
        page.reload()
        button(page, "Retry").click()
        expect(page.get_by_role("status")).to_have_text("Retried 1 job.")
    assert [record.who for record in records(shop.store, "shop", size=2)] == ["ann"]


def test_without_scripts_an_action_with_nothing_ticked_leads_back_to_the_list(chromium, shop):
    finish(shop, [job()])
    with (
        serving([shop], port=0) as url,
        closing(chromium.browser.new_page(java_script_enabled=False)) as page,
    ):
        page.goto(f"{url}apps/shop/jobs?state=failed")
        page.get_by_label("Select all").check()
        page.keyboard.press("Enter")
        button(page, "Delete…").click()
        expect(page.get_by_role("status")).to_contain_text("Say which jobs to delete")
        assert page.url.endswith("/jobs?state=failed")


OUTSIDE = """() => [...document.querySelectorAll("main :is(button, .button, input, select)")]
  .filter((control) => control.checkVisibility())
  .filter((control) => {
    const [box, card] = [control, control.closest(".card, main")].map((each) => each.getBoundingClientRect());
    return box.left < card.left - 1 || box.right > card.right + 1;
  })
  .map((control) => control.outerHTML)
  .concat(document.documentElement.scrollWidth > innerWidth ? ["the page"] : [])"""

# Paints the backgrounds behind each text, and then its colour, and compares them as WCAG 2 does.
HARD_TO_READ = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paint = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const linear = (c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => linear(c / 255));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (element) => {
    if (element.parentElement) behind(element.parentElement);
    return paint(getComputedStyle(element).backgroundColor);
  };
  const shown = [...document.querySelectorAll("body *")].filter((each) => each.checkVisibility());
  return shown.flatMap((element) => {
    const hasText = [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
    const { placeholder, dataset } = element;
    const parts = [hasText && "", placeholder && "::placeholder", dataset.label && "::before"];
    return parts.filter((part) => typeof part === "string").flatMap((part) => {
      const pair = [behind(element), paint(getComputedStyle(element, part).color)];
      const contrast = Math.max(...pair) / Math.min(...pair);
      return contrast < 4.5 ? [`${contrast.toFixed(2)}: ${element.cloneNode().outerHTML}${part}`] : [];
    });
  });
}"""


def test_every_page_fits_every_width_and_can_be_read_in_light_and_dark(page, shop, busy_shop, visit):
    shop.store.enqueue([job(queue="a-queue-with-quite-a-long-name", delay=60), job("mail")])
    shop.store.claim("shop", "worker", [Grant("payments", "mail", 1)], 1)
    shop.pause_queue("payments")
    shop.find(name="mail").cancel()
    more = [f"jobs/{busy_shop}", f"jobs?key=ann&ticked={busy_shop}", "confirm?verb=delete&queue=payments"]
    for path in [*SECTIONS, *more, "search?find=nothing", "nothing"]:
        visit(path)
        for width in (360, 700, 861, 1024, 1180, 1440):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(OUTSIDE) == [], (path, width)
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(HARD_TO_READ) == [], (path, scheme)
