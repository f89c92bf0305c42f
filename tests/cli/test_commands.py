import json

import pytest

from nexjob_core import State
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts

pytestmark = pytest.mark.one_store

SHOP = r"""
app = App("shop")

@app.job(queue="payments", retry=Retry(attempts=2, backoff=0.05))
def charge(order: int):
    logging.info("charging %d", order)
    if order % 2 and not Path("mended").exists():
        raise ValueError("[bold]declined[/bold] \x1b[2J")

@app.job
def email():
    pass
"""


@pytest.fixture
def app(project, store_url):
    return project.write(SHOP, store_url)


@pytest.fixture
def handles(project, app):
    """Two charges that have succeeded and two that have failed."""
    charge = app.jobs["charge"]
    made = app.enqueue_many(charge.using(order_key=f"c{n}", tags=[f"t{n % 3}"]).prepare(n) for n in range(4))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        with app.running():
            assert [handle.wait() for handle in made] == [State.SUCCEEDED, State.FAILED] * 2
    return made


def test_drain_waits_for_near_retries_but_not_for_tomorrow(project, app):
    app.enqueue_many([app.jobs["charge"].prepare(1), app.jobs["email"].prepare()])
    app.jobs["email"].using(delay=86400).enqueue()
    done = project.run("run", "shop:app", "--drain")
    assert "Drained: 1 succeeded, 1 failed. Left for later: 1 job." in done.stderr
    assert "\x1b" not in done.stderr


def test_a_worker_serves_only_the_queues_that_it_is_given(project, app):
    app.enqueue_many([app.jobs["charge"].prepare(2), app.jobs["email"].prepare()])
    done = project.run("worker", "shop:app", "--queues", "payments,paymnts", "--processes", 2, "--drain")
    assert counts(app) == {"succeeded": 1, "enqueued": 1}
    assert "'paymnts'. Did you mean 'payments'?" in done.stderr


def test_status_counts_every_state_and_shows_jobs_that_no_worker_serves(project, app, handles):
    app.jobs["email"].enqueue()
    worker = project.start("worker", "--queues", "payments", NEXJOB_APP="shop:app")

    def status():
        found = json.loads(project.run("status", "shop:app", "--json").stdout)
        return found["workers"] and found

    found = wait_until(status)
    assert found["jobs"] == dict.fromkeys(State, 0) | {"enqueued": 1, "succeeded": 2, "failed": 2}
    assert [queue["name"] for queue in found["queues"]] == ["payments", "shop.default"]
    assert [(each["pid"], each["queues"]) for each in found["workers"]] == [(worker.pid, ["payments"])]
    assert found["unserved"] == [{"queue": "shop.default", "name": "email", "count": 1}]
    assert "No live worker runs email: 1 job in shop.default." in project.run("status", "shop:app").stdout


def test_jobs_list_filters(project, handles):
    def listed(*options):
        jobs = json.loads(project.run("jobs", "list", "shop:app", "--json", *options).stdout)
        return [[handle.id for handle in handles].index(job["id"]) for job in jobs]

    assert listed("--name", "charge", "--queue", "payments", "--since", "1h") == [3, 2, 1, 0]
    assert listed("--state", "failed", "--limit", 1) == [3]
    assert listed("--key", "c2") == [2]
    assert listed("--tag", "t0") == [3, 0]
    assert listed("--until", "2020-01-01") == []
    assert project.run("jobs", "list", "shop:app").stdout.count("succeeded") == 2


def test_jobs_show_gives_the_input_and_each_attempt_as_plain_text(project, app):
    handle = app.jobs["charge"].enqueue(1)
    project.run("worker", "shop:app", "--drain")
    shown = project.run("jobs", "show", handle.id, NEXJOB_APP="shop:app").stdout
    assert shown.count(r"ValueError: [bold]declined[/bold] \x1b[2J") == 2
    assert shown.count("INFO root: charging 1") == 2
    assert project.run("jobs", "show", "shop:app", handle.id, "--body").stdout == '{"order":1}'
    found = json.loads(project.run("jobs", "show", "shop:app", handle.id, "--json").stdout)
    assert (found["state"], [attempt["number"] for attempt in found["attempts"]]) == ("failed", [1, 2])


def test_jobs_retry_by_id_and_by_filter(project, app, handles):
    assert (
        project.run("jobs", "retry", "shop:app", "--name", "charge", "--dry-run").stdout
        == "Would retry 2 jobs.\n"
    )
    assert "Say which jobs" in project.run("jobs", "retry", "shop:app", status=1).stderr
    assert counts(app) == {"succeeded": 2, "failed": 2}
    partly = project.run("jobs", "retry", "shop:app", handles[0].id, handles[1].id, status=1)
    assert (partly.stdout, "Left 1 job alone" in partly.stderr) == ("Retried 1 job.\n", True)
    assert project.run("jobs", "retry", "shop:app", "--state", "failed").stdout == "Retried 1 job.\n"
    project.touch("mended")
    project.run("worker", "shop:app", "--drain")
    assert counts(app) == {"succeeded": 4}


def test_migrate_prints_its_script_or_runs_it(project, app):
    assert "create table" in project.run("migrate", "shop:app", "--sql").stdout.lower()
    assert project.run("migrate", "shop:app").stdout == "Migrated the schema.\n"
    assert project.run("migrate", "shop:app").stdout == "The schema is up to date.\n"


def test_jobs_delete_counts_and_asks_before_it_removes_anything(project, app, handles):
    failed = ("jobs", "delete", "shop:app", "--state", "failed")
    assert "Delete 2 jobs for good?" in project.run(*failed, input="n\n", status=1).stdout
    project.run(*failed, status=1)  # nobody to answer
    assert counts(app) == {"succeeded": 2, "failed": 2}
    assert "Deleted 2 jobs." in project.run(*failed, input="y\n").stdout
    assert project.run("jobs", "delete", "shop:app", handles[0].id, "--yes").stdout == "Deleted 1 job.\n"
    assert [found.job.id for found in app.store.details(app.name, [h.id for h in handles])] == [handles[2].id]


def test_jobs_replay_makes_new_jobs_and_cancel_ends_them(project, app, handles):
    assert project.run("jobs", "replay", "shop:app", "--name", "charge").stdout == "Replayed 4 jobs.\n"
    copies = app.store.details(app.name, [job.id for job in all_jobs(app, states=(State.ENQUEUED,))])
    assert [(copy.body, copy.job.key) for copy in copies] == [
        (b'{"order":%d}' % n, b"c%d" % n) for n in range(4)
    ]
    assert project.run("jobs", "cancel", "shop:app", "--tag", "t0").stdout == "Cancelled 2 jobs.\n"
    assert counts(app) == {"succeeded": 2, "failed": 2, "cancelled": 2, "enqueued": 2}


def test_queues_pause_and_resume(project, app):
    app.enqueue_many([app.jobs["charge"].prepare(2), app.jobs["email"].prepare()])
    assert "Did you mean 'payments'" in project.run("queues", "pause", "shop:app", "paymnts", status=1).stderr
    project.run("queues", "pause", "shop:app", "payments")
    assert "Left for later: 1 job." in project.run("worker", "shop:app", "--drain").stderr
    assert "payments is paused" in project.run("status", "shop:app").stdout
    project.run("queues", "resume", "payments", NEXJOB_APP="shop:app")
    project.run("worker", "shop:app", "--drain")
    assert counts(app) == {"succeeded": 2}
