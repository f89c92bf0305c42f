"""The commands say what an action will take, and what it really did."""

import json

import pytest
from typer.testing import CliRunner

from nexjob_core.cli import cli
from nexjob_core.store import Grant
from tests.dashboard.helpers import finish, job


@pytest.fixture
def shop(make_app, tmp_path):
    return make_app(f"sqlite:///{tmp_path}/jobs.db")


@pytest.fixture
def run(shop, monkeypatch):
    monkeypatch.setattr("nexjob_core.cli.selection.load_app", lambda target: shop)
    return lambda *words: CliRunner().invoke(cli, ["jobs", *words], "n\n", {"NEXJOB_APP": "shop"}).stdout


def test_cancel_counts_running_jobs_apart_and_they_show_as_asked_to_stop(shop, run):
    finish(shop, [job(key=b"ann", order_hash=1)], hold=True)
    running, *_ = shop.store.enqueue([job()] * 3)
    shop.store.claim("shop", "worker", [Grant("payments", "charge", 1)], 1)
    cancel = "cancel", "--name", "charge"
    assert run(*cancel, "--dry-run") == "Would cancel 2 jobs, free 1 key and ask 1 running job to stop.\n"
    assert run(*cancel) == "Cancelled 2 jobs, freed 1 key and asked 1 running job to stop.\n"
    assert json.loads(run(*cancel, "--json")).items() >= {"taken": 0, "stopping": 1, "refused": 0}.items()
    assert run("list").count("processing, asked to stop") == 1
    assert "it has been asked to stop" in run("show", str(running))
    listed = json.loads(run("list", "--oldest-first", "--json"))
    assert [each["stopping"] for each in listed] == [False, True, False, False]


def test_delete_says_what_else_follows_before_it_asks(shop, run):
    (parent,) = shop.store.enqueue([job("split")])
    shop.store.enqueue([job(parents=(parent,))] * 5)
    for more in ([], ["--limit", "1"]):
        question = run("delete", "--name", "split", *more)
        assert question.startswith("Delete 1 job for good? It also cancels 5 other jobs")
