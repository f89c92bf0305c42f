"""Divides the room of one claim among the logs and the rows."""

import math
from collections.abc import Mapping

from nexjob_core.store import Grant
from nexjob_core.store.log_protocol import Entry
from nexjob_core.worker.feed import Demand
from nexjob_core.worker.job_types import JobType, rotated
from nexjob_core.worker.log_reader import LogReader

Taken = dict[LogReader, list[Entry]]


def share_out(
    of_readers: Mapping[LogReader, Grant],
    rows: Mapping[JobType, int],
    grants: Mapping[JobType, Grant],
    demand: Demand,
    turn: int,
) -> tuple[Taken, int]:
    """Takes entries from the windows, and says how many rows may be claimed besides.

    `rows` has the priority of each job type that has rows ready. In each queue, the logs and rows of the
    highest priority get equal shares, and `turn` says which goes first. The other logs get what is left.
    A log of tenants always gets a share, since priority puts no tenant before another.
    """
    of_rows = sorted((queue, priority) for (queue, name), priority in rows.items() if (queue, name) in grants)
    highest = dict(of_rows)
    runnable = sorted([each for each in of_readers if each.window.runnable], key=lambda r: -r.supply.priority)
    of_tenants = [reader for reader in runnable if reader.supply.has_tenant]
    readers = [
        reader
        for reader in runnable
        if reader not in of_tenants and reader.supply.priority >= highest.get(reader.supply.queue, -math.inf)
    ]
    highest.update({reader.supply.queue: reader.supply.priority for reader in reversed(readers)})
    sharers: list[LogReader | None] = [r for r in readers if r.supply.priority == highest[r.supply.queue]]
    sharers += of_tenants
    if demand.rows and any(priority == highest[queue] for queue, priority in of_rows):
        sharers.append(None)

    taken: Taken = {}
    allowed = {grant: grant.limit for grant in of_readers.values()}
    left, for_rows = demand.limit, 0

    def take(reader: LogReader, most: int) -> int:
        grant = of_readers[reader]
        if entries := reader.take(min(most, allowed[grant]), grant):
            allowed[grant] -= len(entries)
            taken[reader] = taken.get(reader, []) + entries
        return len(entries)

    for served, sharer in enumerate(rotated(sharers, turn)):
        share = math.ceil(left / (len(sharers) - served))
        if sharer is None:
            for_rows = min(share, demand.rows)
            left -= for_rows
        else:
            left -= take(sharer, share)
    for reader in readers + of_tenants:
        if left and not reader.is_out_of_bytes:
            left -= take(reader, left)
    return taken, min(for_rows + left, demand.rows)
