import pytest

from nexjob_core import ConfigError
from nexjob_core.fleet.processes import live_processes
from nexjob_core.fleet.shared import SCHEDULES
from nexjob_core.maintenance.schedules import fire_schedules
from nexjob_core.policies.cron import Cron
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, wait_for_counts

SHOP = """
app = App("shop", heartbeat_interval=0.3, heartbeat_timeout=5)

@app.job
def tick():
    pass

app.schedule("* * * * * *", tick.prepare(), overlap=True)
"""


def fire(app, later=0):
    app.store.clock.advance(later)
    fire_schedules(app.store, app.name, app.schedules.values())


def test_each_occurrence_fires_once_with_three_nodes_one_of_them_killed(project, store_url):
    app = project.write(SHOP, store_url)
    nodes = [project.start("worker", "shop:app") for _ in range(3)]
    wait_until(lambda: len(live_processes(app.store, app.name)) == 3)
    before = len(all_jobs(app))
    wait_until(lambda: len(all_jobs(app)) >= before + 3)
    nodes[0].crash()
    wait_until(lambda: counts(app).get("succeeded", 0) >= before + 7)
    # A job that the killed node held has been given a new due time, but it keeps its place among the ids.
    due = {turn: job.run_at for turn, job in enumerate(all_jobs(app)) if job.run_at % 1 == 0}
    assert len(due) >= before + 5
    assert len({at - turn for turn, at in due.items()}) == 1


@pytest.mark.parametrize(("overlap", "jobs"), [(False, 1), (True, 2)])
def test_an_occurrence_is_skipped_while_the_last_is_unfinished(make_app, store_url, overlap, jobs):
    app = make_app(store_url)
    app.schedule("0 3 * * *", app.job(name="job")(lambda: None).prepare(), overlap=overlap)
    fire(app)
    assert counts(app) == {}
    for _ in range(2):
        fire(app, 86400)
    assert counts(app) == {"enqueued": jobs}
    with app.running():
        wait_for_counts(app, succeeded=jobs)
    fire(app, 86400)
    assert counts(app) == {"succeeded": jobs, "enqueued": 1}


@pytest.mark.every_store
def test_one_bad_schedule_stops_no_other(app, monkeypatch, caplog):
    job, due = app.job(name="job")(lambda name: None), Cron.due
    app.schedule("0 4 * * *", job.prepare("bad"), name="bad")
    app.schedule("0 3 * * *", job.prepare("good"), name="good", zone="Asia/Tokyo")
    fire(app)
    monkeypatch.setattr(Cron, "due", lambda cron, *times: due(cron, *times) if cron.zone != "UTC" else 1 / 0)
    fire(app, 86400)
    assert (counts(app), len(SCHEDULES.read(app.store, app.name))) == ({"enqueued": 1}, 2)
    assert "The schedule bad could not fire" in caplog.text


def test_two_schedules_of_one_job_need_names(make_app):
    app = make_app("memory://")
    job = app.job(name="job")(lambda: None)
    app.schedule("0 3 * * *", job.prepare())
    with pytest.raises(ConfigError, match="Pass another name="):
        app.schedule("0 4 * * *", job.prepare())
    with pytest.raises(ConfigError, match="prepare"):
        app.schedule("0 4 * * *", job)
