"""Records which leased entries have succeeded, which start and which become rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nexjob_core.store.log_protocol import Entry, stays_in_log
from nexjob_core.store.relational.log import successes
from nexjob_core.store.relational.log.spilling import spill
from nexjob_core.store.relational.log.stored import StoredSegment, save_segments, segments
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.values import Origin, Transition


class Outcome(NamedTuple):
    succeeded: set[int]
    started: list[int]
    lost: set[int]
    """The claim tokens of revoked leases."""


def first_ids_of(transitions: Sequence[Transition], entries: Iterable[Entry] = ()) -> list[int]:
    """Of the segments that `record` needs."""
    origins = {transition.origin for transition in transitions}
    return list({origin.segment for origin in origins if origin} | {entry[2].first_id for entry in entries})


def read(transaction: Transaction, first_ids: list[int]) -> dict[int, StoredSegment]:
    return {each.first_id: each for each in segments(transaction, "segments", first_ids=first_ids)}


def record(
    transaction: Transaction,
    stored: Mapping[int, StoredSegment],
    transitions: Sequence[Transition],
    to_start: Sequence[Entry] = (),
    to_spill: Sequence[Entry] = (),
) -> Outcome:
    """An entry whose transition is not a plain success is spilled, and the caller then applies that."""
    if not (stored or to_start or to_spill):  # all are rows, and reading the time would cost a round trip
        return Outcome(set(), [], set())
    by_origin: defaultdict[Origin, list[Transition]] = defaultdict(list)
    for transition in transitions:
        if transition.origin is not None:
            by_origin[transition.origin].append(transition)
    lost = _lost(stored, to_start, to_spill)
    spilled = {
        id: segment
        for id, _, leased in to_spill
        if leased.claim_token not in lost
        and (segment := stored.get(leased.first_id))
        and (id in segment.started or segment.is_unstarted(id))
    }
    finished: list[tuple[StoredSegment, float, list[Transition]]] = []
    succeeded = set()
    for origin, alike in by_origin.items():
        if segment := stored.get(origin.segment):
            finished.append((segment, origin.started_at, together := []))
            for each in alike:
                if each.claim_token != segment.claim_token:
                    lost.add(each.claim_token)
                elif each.id not in segment.started or each.id in spilled:
                    continue
                elif stays_in_log(each):
                    together.append(each)
                    succeeded.add(each.id)
                else:
                    spilled[each.id] = segment
    successes.add(transaction, finished)
    spill(transaction, spilled)
    started = _start(transaction, stored, to_start, lost)
    now = transaction.now
    for segment in stored.values():
        if segment.worker is not None:
            segment.touched_at = now
    save_segments(transaction, stored.values())
    return Outcome(succeeded, started, lost)


def _lost(
    stored: Mapping[int, StoredSegment], to_start: Sequence[Entry], to_spill: Sequence[Entry]
) -> set[int]:
    """The claim tokens under which these changes cannot be made."""
    lost = set()
    for id, _, leased in to_start:
        segment = stored.get(leased.first_id)
        if not (
            segment and segment.claim_token == leased.claim_token and segment.unstarted[id - segment.first_id]
        ):
            lost.add(leased.claim_token)
    for _, _, leased in to_spill:
        # A segment that is gone may have been emptied by its jobs' own transactions.
        if (segment := stored.get(leased.first_id)) and segment.claim_token != leased.claim_token:
            lost.add(leased.claim_token)
    return lost


def _start(
    transaction: Transaction, stored: Mapping[int, StoredSegment], entries: Sequence[Entry], lost: set[int]
) -> list[int]:
    now, started = transaction.now, []
    for id, _, leased in entries:
        if leased.claim_token not in lost:
            segment = stored[leased.first_id]
            segment.unstarted[id - segment.first_id], segment.started[id] = 0, now
            started.append(id)
    return started
