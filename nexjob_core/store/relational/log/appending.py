"""Makes entries of new jobs."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from nexjob_core.store.hashes import order_hash_of, scope_of
from nexjob_core.store.log_layout import Layout, Named
from nexjob_core.store.relational.log import spilling
from nexjob_core.store.relational.log.stored import Log, StoredSegment, insert_segments, logs_of, save_logs
from nexjob_core.store.relational.transaction import Transaction, to_json


def append(transaction: Transaction, layout: Layout, ids: Sequence[int], fresh: Collection[int]) -> None:
    """`ids` are by position. It also spills the entries that have the new jobs' keys in other logs."""
    known = {log.id: log for log in logs_of(transaction, {named.app for named in layout.names})}
    own = {}
    for named in layout.names:
        log = _log_for(named) if named.goes_to_log else None
        rivals = [
            each for each in known.values() if _may_share_keys(each, named) and each.id != (log and log.id)
        ]
        spilling.make_way(transaction, rivals, (job.order_hash for job in named.jobs))
        if log is not None:
            own[named.app, named.name] = log.id
            _note_streams(transaction, log, known.get(log.id))
    appended = []
    for job, shard, largest_input, positions in layout.segments:
        order_hashes = [layout.jobs[position].order_hash for position in positions]
        unstarted = bytearray([ids[position] in fresh for position in positions])
        place = (ids[positions[0]], own[job.app, job.name], shard, transaction.now, largest_input)
        appended.append(StoredSegment(*place, None, None, None, order_hashes, unstarted, {}))
    insert_segments(transaction, appended)


def _log_for(named: Named) -> Log:
    job = named.jobs[0]
    what = (job.app, job.queue, job.name, job.binding, job.priority)
    streams = frozenset(each for each in named.streams or () if each is not None)
    return Log(order_hash_of(scope_of("log"), to_json(what).encode()), *what, streams)


def _may_share_keys(log: Log, named: Named) -> bool:
    is_namesake = (log.app, log.name) == (named.app, named.name)
    return is_namesake and (named.streams is None or not log.streams.isdisjoint(named.streams))


def _note_streams(transaction: Transaction, log: Log, stored: Log | None) -> None:
    if stored is None:
        save_logs(transaction, [log])
    elif not log.streams <= stored.streams:
        save_logs(transaction, [replace(log, streams=log.streams | stored.streams)])
