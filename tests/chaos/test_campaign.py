"""Short campaigns. The brokers are those that tests share, so they are cut off and never crashed."""

import subprocess
import sys
from functools import partial
from statistics import median

import pytest

from chaos.campaign import Campaign, Plan
from chaos.checker import check
from chaos.messages import CAP
from chaos.report import in_flight, report
from chaos.stores.mongodb import MongoDB
from chaos.stores.mysql import MySql
from chaos.stores.postgres import Postgres
from chaos.stores.redis import Redis
from tests.servers.server import supplied

pytestmark = pytest.mark.timeout(600)

KINDS_OF_FAULT = {"postgres": 29, "mysql": 30}
STORES = {
    "postgres": Postgres,
    "pgbouncer": partial(Postgres, pgbouncer=True),
    "mysql": MySql,
    "redis": Redis,
    "mongodb": MongoDB,
}


@pytest.fixture
def store(request):
    yield from supplied(STORES[request.param]())


@pytest.fixture
def conduct(tmp_path, store, kafka, rabbitmq, sqs):
    def conduct(plan, kafka=kafka):
        evidence, blows = Campaign(plan, tmp_path, store, kafka=kafka, rabbitmq=rabbitmq, sqs=sqs).run()
        verdict = check(evidence)
        print(f"{report(evidence, blows, verdict)}\nThe logs are in {tmp_path}.")
        return evidence, blows, verdict

    return conduct


@pytest.mark.parametrize(("store", "kinds"), KINDS_OF_FAULT.items(), indirect=["store"])
def test_no_fault_breaks_a_guarantee(conduct, kinds):
    spared = ("crash kafka", "crash rabbitmq")
    evidence, blows, verdict = conduct(Plan(1, messages=2500, faults=kinds, each=2, spared=spared))
    assert verdict.violations == {}
    assert len(evidence.confirmed) == len(evidence.jobs) == 2500
    landed = in_flight(evidence, blows)
    assert len(landed) == kinds
    assert median(count for (count,) in landed.values()) > 0
    assert verdict.most_at_once == CAP  # or the cap was never put to the test


@pytest.mark.thorough
@pytest.mark.parametrize("store", ["postgres", "mysql"], indirect=True)
def test_no_job_pays_for_a_switch_over_or_for_exhausted_or_silent_connections(conduct, store):
    evidence, blows, verdict = conduct(Plan(2, messages=1500, faults=5, each=2, outages_only=True))
    assert verdict.violations == {}
    assert len(in_flight(evidence, blows)) == 1 + len(store.outages)
    assert len(evidence.jobs) == 1500
    assert evidence.charges  # those of the messages that are meant to fail


@pytest.mark.thorough
@pytest.mark.parametrize("store", ["postgres"], indirect=True)
def test_no_fault_of_one_kafka_broker_in_three_breaks_a_guarantee(conduct, kafka_cluster):
    kinds = ("kill a kafka leader", *(f"{verb} a kafka broker" for verb in ("cut off", "silence", "slow")))
    plan = Plan(3, messages=2500, faults=12, each=2, first=kinds, spared=("crash kafka", "crash rabbitmq"))
    evidence, blows, verdict = conduct(plan, kafka_cluster)
    assert verdict.violations == {}
    assert len(evidence.confirmed) == len(evidence.jobs) == 2500
    assert in_flight(evidence, blows).keys() >= set(kinds)


@pytest.mark.thorough
def test_the_command_runs_a_campaign_on_servers_of_its_own(pytestconfig):
    command = [sys.executable, "-m", "chaos", "--messages", "500", "--faults", "1"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Every confirmed message has a job" in done.stdout


@pytest.mark.thorough
@pytest.mark.parametrize("store", ["redis", "mongodb"], indirect=True)
def test_neither_a_crash_nor_a_lost_reply_breaks_one_on_a_store_with_no_sql(conduct, store):
    kinds = [f"lose the reply to {write}" for write, *_ in store.replies]
    kinds += [f"crash {name}" for name in store.servers]
    evidence, blows, verdict = conduct(Plan(1, messages=500, faults=len(kinds), each=1, first=tuple(kinds)))
    assert verdict.violations == {}
    assert len(evidence.confirmed) == len(evidence.jobs) == 500
    assert in_flight(evidence, blows).keys() == set(kinds)
    assert evidence.arrivals


@pytest.mark.parametrize("store", ["pgbouncer"], indirect=True)
def test_acknowledging_first_loses_messages_and_the_checker_says_so(conduct):
    evidence, _, verdict = conduct(Plan(1, messages=300, faults=2, each=1, sabotage="ack-first"))
    stored = {job.body for job in evidence.jobs}
    lost = [message for message in evidence.messages if message.body not in stored]
    assert lost
    assert verdict.violations == {"lost": [f"{message} has no job" for message in lost]}
    # Kafka's position is stored with the jobs, so its acknowledgment decides nothing.
    assert {message.broker for message in lost} <= {"rabbitmq", "sqs"}
