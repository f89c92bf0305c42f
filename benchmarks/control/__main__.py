"""Throttles and purging under load. docs/project/benchmarks.md gives the method."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.control.trials import purging, throttling, unhindered
from tests.servers.postgres import PostgresServer

TRIALS = {trial.__name__: trial for trial in (unhindered, throttling, purging)}
STORES = ["postgres", "sqlite"]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.control", description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--stores", nargs="+", choices=STORES, default=STORES)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    arguments = parser.parse_args()
    figures = defaultdict(lambda: defaultdict(list))
    with PostgresServer() as postgres:
        for store in arguments.stores * arguments.rounds:
            for trial in arguments.trials:
                with postgres.database() as url, tempfile.TemporaryDirectory() as folder:
                    url = url if store == "postgres" else f"sqlite:///{folder}/jobs.db"
                    for name, figure in TRIALS[trial](url, Path(folder)).items():
                        figures[name][store].append(figure)
    print(f"| | {' | '.join(arguments.stores)} |\n|---|{'---:|' * len(arguments.stores)}")
    for name, by_store in figures.items():
        print(f"| {name} | {' | '.join(f'{median(rounds):,.0f}' for rounds in by_store.values())} |")


if __name__ == "__main__":
    main()
