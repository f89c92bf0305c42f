"""Each broker's intake rate, as a share of a bare loop's. docs/project/benchmarks.md gives the method."""

import argparse
import importlib
from statistics import median

from benchmarks.intake.rates import bare_rate, intake_rate
from benchmarks.topics import SMALL_BODY_BYTES, sample
from tests.servers.postgres import PostgresServer

BROKERS = ["kafka", "rabbitmq", "sqs", "pubsub", "servicebus", "salesforce"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.intake", description=__doc__)
    parser.add_argument("--brokers", nargs="+", choices=BROKERS, default=BROKERS)
    parser.add_argument("--messages", type=int, help="default: each broker's own")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    print("| Broker | Messages | Bare loop, a second | NexJob, a second | Share |\n|---|---:|---:|---:|---:|")
    with PostgresServer() as postgres:
        for name in arguments.brokers:
            with importlib.import_module(f"benchmarks.intake.{name}").Entry() as broker:
                messages = list(sample(arguments.messages or broker.messages, "turns", SMALL_BODY_BYTES))
                count, bare, ours = len(messages), [], []
                for _ in range(arguments.rounds):
                    bare.append(bare_rate(broker, broker.fill(messages), count))
                    ours.append(intake_rate(postgres, broker.fill(messages), count))
            bare, ours = median(bare), median(ours)
            print(f"| {name} | {count:,} | {bare:,.0f} | {ours:,.0f} | {ours / bare:.0%} |", flush=True)


if __name__ == "__main__":
    main()
