"""An action takes what was shown, once, and says what came of it."""

import html
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from nexjob_core import Breaker, Outcome, State
from nexjob_core.admin import actions, effects
from nexjob_core.admin.recording import Actor, Repeated, recorded
from nexjob_core.dashboard.pages import ACTIONS
from nexjob_core.fleet.audit import RECEIPTS, new_token, records
from nexjob_core.fleet.shared import CANCELS, CIRCUITS, tenant_circuits
from nexjob_core.policies.breaker import Circuit, Stage
from nexjob_core.store import Grant, Transition, Where
from tests.dashboard.helpers import announce, finish, job, listed, skip_messages, text_of, trip, work
from tests.servers.waiting import wait_until
from tests.support import counts


def form(page, label):
    """What a browser would send for the button, as arguments of `post`."""
    found = re.search(rf'action="([^"]+)"><button[^>]+label="{label}.*\s+<input[^>]+value="(\w+)"', page.text)
    return {"url": f"http://localhost{html.unescape(found[1])}", "data": {"token": found[2]}}


def told(client, sentence):
    wait_until(lambda: sentence in text_of(client.get("audit")))


def trail(app):
    return list(records(app.store, app.name, size=50))


def start(app, count):
    return app.store.claim("shop", "worker", [Grant("payments", "charge", count)], count)


def test_of_many_who_have_one_token_only_one_acts(app):
    actor = Actor("ann", "dashboard", "", new_token(app.store.info().now))

    def act(_):
        try:
            with recorded(app.store, "shop", actor, "schedules run", {}):
                return True
        except Repeated:
            return False

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(act, range(6))) == len(trail(app)) == 1


def test_a_form_that_is_sent_again_to_any_dashboard_shows_its_first_outcome(shop, client_of):
    finish(shop, [job()] * 2, State.SUCCEEDED)
    clients = [client_of(shop) for _ in range(4)]
    replay = form(clients[0].get("confirm?verb=replay&state=succeeded"), "Replay 2 jobs")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda client: client.post(**replay), clients[:3]))
    wait_until(lambda: all(each.said for each in RECEIPTS.values(shop.store, "shop").values()))
    for _ in range(2):
        assert text_of(clients[3].post(**replay)).count("Replayed 2 jobs.") == 1
    assert (counts(shop), len(trail(shop))) == ({"succeeded": 2, "enqueued": 2}, 1)


def test_an_old_or_damaged_token_does_nothing_and_old_receipts_go(shop, client_of):
    client = client_of(shop)
    pause = form(client.get("queues"), "Pause")
    client.post(**pause)
    shop.resume_queue("default")
    shop.store.clock.advance(3 * 86400)
    client.post("queues/resume?name=default", data={"token": (token := new_token(shop.store.info().now))})
    assert list(RECEIPTS.read(shop.store, "shop")) == [token]
    assert "Nothing was done, because that page was over a day old." in text_of(client.post(**pause))
    assert "token is missing or damaged" in text_of(client.post(pause["url"], data={"token": "../x"}), 400)
    assert [each.action for each in trail(shop)].count("queues pause") == 1


def test_no_action_is_taken_without_a_token(shop, client_of):
    (id,) = finish(shop, [job()])
    client = client_of(shop)
    for path in ACTIONS:
        for verb in ("delete", "pause"):
            refusal = client.post(path.format(verb=verb), data={"id": id, "name": "payments"})
            assert "token is missing" in text_of(refusal, 400)
    assert (counts(shop), trail(shop)) == ({"failed": 1}, [])


@pytest.mark.parametrize(
    ("kind", "name"), [("queue", "shop.default"), ("binding", "orders"), ("schedule", "nightly")]
)
def test_resume_ends_only_the_pause_that_was_shown(shop, client_of, kind, name):
    shop.schedule("0 3 1 1 *", shop.job(name="report", queue="mail")(lambda: None).prepare(), name="nightly")
    announce(shop)
    skip_messages(shop, 0)
    client, set_paused = client_of(shop), getattr(shop.operator(), f"set_{kind}_paused")
    set_paused(name, True)
    stale = form(client.get(f"{kind}s"), f"Resume {name}")
    shop.store.clock.advance(1)
    set_paused(name, False)
    set_paused(name, True)

    after = client.post(**stale)

    assert f"{name} has been paused again since you looked" in text_of(after)
    shop.store.clock.advance(1)
    shop.pause_queue("mail")  # another's pause is no reason to refuse
    assert f"Resumed {name}." in text_of(client.post(**form(after, f"Resume {name}")))


def test_a_pause_or_a_resume_that_changes_nothing_says_so(shop):
    shop.schedule("0 3 1 1 *", shop.job(name="report")(lambda: None).prepare(), name="nightly")
    skip_messages(shop, 0)
    operator = shop.operator()
    for pause, name in [
        (operator.set_queue_paused, "shop.default"),
        (operator.set_binding_paused, "orders"),
        (operator.set_schedule_paused, "nightly"),
    ]:
        assert pause(name, False) == f"{name} was not paused, so nothing has changed."
        assert pause(name, True).startswith(f"Paused {name}.")
        assert pause(name, True) == f"{name} was already paused, so nothing has changed."
        assert pause(name, False).startswith(f"Resumed {name}.")
    assert [each.note for each in trail(shop)] == ["", "no change"] * 6


def test_reset_closes_only_the_openings_that_were_shown(shop, client_of):
    def opened():
        shop.store.clock.advance(1)
        return Circuit(Stage.OPEN, until=shop.store.info().now + 3600, opened_at=shop.store.info().now)

    shop.job(name="charge", queue="payments")(lambda: None)
    shop.queue("payments", breaker=Breaker(per_tenant=True))
    announce(shop)
    shop.store.enqueue([job()])
    trip(shop, "payments", "acme", "zeta", circuit=opened())
    client = client_of(shop)
    shown = client.get("queues")
    trip(shop, "payments", "zeta", circuit=opened())
    after = client.post(**form(shown, "Reset the breaker of payments for zeta"))
    assert "for the tenant zeta has opened again since you looked" in text_of(after)
    assert "closed, except for 1 tenant" in text_of(client.post(**form(shown, "Reset all")))
    assert list(tenant_circuits("payments").read(shop.store, "shop")) == ["zeta"]

    shown = client.get("queues")
    shop.store.put([CIRCUITS.put("shop", "payments", opened())])
    assert "of payments has opened again" in text_of(client.post(**form(shown, "Reset all")))
    assert CIRCUITS.get(shop.store, "shop", "payments")


def test_retry_takes_only_the_failures_that_were_shown(shop, client_of):
    first, _ = finish(shop, [job()] * 2)
    client = client_of(shop)
    group, one = form(client.get("failures"), "Retry all"), form(client.get(f"jobs/{first}"), "Retry job")
    shop.store.clock.advance(1)
    shop.find(id=first).retry()
    work(shop, [job()])
    (late,) = finish(shop, [job()])
    client.post(**one)
    told(client, "It leaves those that have changed since you looked.")
    client.post(**group)
    told(client, "Retried 1 job.")
    assert listed(client.get("jobs?state=failed")) == [late, first]


def test_a_job_that_was_retried_while_the_question_stood_is_not_deleted(shop, client_of):
    retried, other = finish(shop, [job()] * 2)
    client = client_of(shop)
    delete = form(client.get(f"confirm?verb=delete&id={retried}&id={other}"), "Delete 2 jobs")
    shop.find(id=retried).retry()
    client.post(**delete)
    told(client, "Deleted 1 job of the 2 counted. The rest have changed since.")
    assert counts(shop) == {"enqueued": 1}


def test_cancel_tells_apart_what_it_cancelled_freed_and_only_asked_to_stop(app, client_of, monkeypatch):
    finish(app, [job(key=b"ann", order_hash=1)], hold=True)
    app.store.enqueue([job()] * 5)
    running = [claim.id for claim in start(app, 3)]
    client, jobs = client_of(app), app.find(name="charge")
    question = client.get("confirm?verb=cancel&name=charge")
    assert re.search("It asks 3 running jobs to stop.*It frees 1 held key", text_of(question))
    monkeypatch.setattr(effects, "MOST_TRIED", 2)
    assert re.search("It asks 3 running jobs.*frees 1 held key", " ".join(jobs.consequences(actions.CANCEL)))
    assert jobs.cancel(dry_run=True) == Outcome(3, stopping=3, unblocked=1)

    client.post(**form(question, "Cancel 6 jobs"))
    told(client, "Cancelled 2 jobs, freed 1 key and asked 3 running jobs to stop.")
    assert (trail(app)[0].taken, trail(app)[0].note) == (3, "unblocked 1, asked to stop 3")
    assert counts(app) == {"failed": 1, "cancelled": 2, "processing": 3}
    assert text_of(client.get("jobs")).count("processing asked to stop") == 3
    assert "its worker has yet to stop it" in text_of(client.get(f"jobs/{running[0]}"))


def test_a_job_that_finishes_just_before_its_cancel_is_not_counted(shop):
    shop.store.enqueue([job()] * 3)
    read = shop.store.find(Where(app="shop"), limit=3)
    done, running = start(shop, 2)
    shop.store.transition([Transition(done.id, done.claim_token, State.SUCCEEDED, 1)])
    assert actions.CANCEL.act(shop.store, "shop", read) == actions.Done(tried=3, taken=1, stopping=1)
    assert list(CANCELS.read(shop.store, "shop")) == [str(running.id)]


def test_freeing_a_key_is_not_called_cancelling_a_job(shop, client_of):
    (holder,) = finish(shop, [job(key=b"ann", order_hash=1)], hold=True)
    client = client_of(shop)
    client.post(**form(client.get(f"confirm?verb=cancel&id={holder}"), "Free 1 key"))
    told(client, "Freed 1 key.")


@pytest.mark.parametrize("verb", ["delete", "cancel"])
def test_a_question_counts_the_children_that_would_be_cancelled(app, client_of, verb, monkeypatch):
    parent, other = app.store.enqueue([job()] * 2)
    children = app.store.enqueue([job(parents=(parent,))] * 4)
    app.store.enqueue([job(parents=(children[0],)), job(parents=(other,))])
    client, question = client_of(app), f"confirm?verb={verb}&id={parent}"
    assert "It also cancels 5 other jobs" in text_of(client.get(question))
    monkeypatch.setattr(effects, "MOST_WAITING", 2)
    assert "It also cancels at least 3 other jobs" in text_of(client.get(question))
    monkeypatch.setattr(effects, "MOST_TRIED", 1)
    assert "it is cancelled too" in text_of(client.get(f"{question}&id={other}"))


def test_a_question_names_the_error_and_the_jobs(shop, client_of):
    ids = finish(shop, [job()] * 12)
    question = client_of(shop).get("confirm?verb=delete&cause=c1")
    assert "With an error like Errorc1: no" in text_of(question)
    assert listed(question) == ids[:1:-1]
    assert "cancel" not in text_of(question)


def test_the_log_names_who_acted_and_on_which_jobs(shop, client_of, caplog):
    first, second = finish(shop, [job()] * 2)
    client = client_of(shop, user=lambda request: "ann\nforged")
    with caplog.at_level(logging.INFO, "nexjob"):
        client.post("jobs/retry?cause=c1")
        told(client, "Retried 2 jobs.")
    assert (
        r"ann\nforged (dashboard, testclient) ran `jobs retry cause=c1` in shop: "
        f"done; took 2; first ids {first},{second}"
    ) in caplog.messages
