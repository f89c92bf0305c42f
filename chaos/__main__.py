"""A seeded campaign of faults against real triggers and workers. See docs/project/chaos.md."""

import argparse
import gc
import logging
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from chaos.campaign import Campaign, Plan
from chaos.checker import check
from chaos.report import report
from chaos.stores.mongodb import MongoDB
from chaos.stores.mysql import MySql
from chaos.stores.postgres import Postgres
from chaos.stores.redis import Redis
from tests.servers.kafka import KafkaServer
from tests.servers.kafka_cluster import KafkaCluster
from tests.servers.provision import Unavailable
from tests.servers.rabbitmq import RabbitMQServer
from tests.servers.sqs import SqsServer, isolate_from_aws

FEWEST_MESSAGES = 500
STORES = {"postgres": Postgres, "mysql": MySql, "redis": Redis, "mongodb": MongoDB}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--messages", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--faults", type=int, default=40, help="default: %(default)s")
    parser.add_argument("--store", choices=STORES, default="postgres", help="default: %(default)s")
    parser.add_argument("--pgbouncer", action="store_true", help="reach PostgreSQL through PgBouncer")
    parser.add_argument(
        "--outages-only", action="store_true", help="strike only the database, and charge no job"
    )
    parser.add_argument(
        "--kafka-cluster", action="store_true", help="run three brokers, and strike each alone"
    )
    parser.add_argument("--tenants", action="store_true", help="give most Kafka messages a tenant")
    parser.add_argument("--sabotage", choices=["ack-first"], help="break NexJob, to see the checker fail")
    arguments = parser.parse_args()
    if arguments.messages < FEWEST_MESSAGES or arguments.faults < 0:
        parser.error(f"A campaign needs at least {FEWEST_MESSAGES} messages, and zero or more faults.")
    if arguments.pgbouncer and arguments.store != "postgres":
        parser.error("--pgbouncer needs --store postgres.")
    return arguments


def conduct(arguments, folder):
    plan = Plan(
        arguments.seed,
        arguments.messages,
        arguments.faults,
        arguments.sabotage,
        outages_only=arguments.outages_only,
        has_tenants=arguments.tenants,
    )
    store = Postgres(pgbouncer=True) if arguments.pgbouncer else STORES[arguments.store]()
    kafka = KafkaCluster() if arguments.kafka_cluster else KafkaServer()
    brokers = {"kafka": kafka, "rabbitmq": RabbitMQServer(), "sqs": SqsServer()}
    with ExitStack() as running:
        isolate_from_aws(running.enter_context(pytest.MonkeyPatch.context()))
        for server in (store, *brokers.values()):
            running.enter_context(server)
        for name, server in (store.servers | brokers).items():
            running.callback(keep_log, server, folder / f"{name}.log")
        return Campaign(plan, folder, store, **brokers, tell=partial(print, flush=True)).run()


def keep_log(server, path):
    """It asks for the file only now, since a switch-over replaces the server."""
    path.write_text(server.log())


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped then too
    gc.set_threshold(1_000_000)  # a collection walks every message, and meanwhile stalls the proxies
    folder = Path(tempfile.mkdtemp(prefix="nexjob-chaos-"))
    logging.basicConfig(filename=folder / "producers.log")
    print(f"Seed {arguments.seed}. Logs and journals are in {folder}, and are kept unless it passes.")
    evidence, blows = conduct(arguments, folder)
    verdict = check(evidence)
    print(f"\n{report(evidence, blows, verdict)}")
    if verdict.violations:
        lines = [f"{rule}: {line}\n" for rule, own in verdict.violations.items() for line in own]
        (folder / "violations.log").write_text("".join(lines))
        sys.exit(f"The campaign failed. See {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    try:
        main()
    except Unavailable as reason:
        sys.exit(str(reason))
