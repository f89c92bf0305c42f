"""Wakes workers through a counter that they poll, since these servers have no notifications."""

import time

from nexjob_core.store.relational.store import RelationalStore

POLL = 0.025


def send(store: RelationalStore, apps: list[str]) -> None:
    """It takes no lock of the store's. Its one round trip leaves a frozen process holding no other."""
    with store.writing() as transaction:
        transaction.upsert("nexjob_wakeups", "app", "times", [(app, 1) for app in sorted(apps)], add=True)
    time.sleep(POLL / 2)  # each is a commit, and more would not be heard


def count(store: RelationalStore, app: str) -> object:
    with store.reading() as transaction:
        times = transaction.ask("wakeups", app=app)  # it is answered with the commit
    return times()
