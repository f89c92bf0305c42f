"""The table of dedupe keys. One that has a policy has an app and a time of lapsing, and no time of making."""

from collections.abc import Iterable, Sequence

import msgspec

from nexjob_core.store.relational.transaction import Transaction, in_powers_of_two, to_json
from nexjob_core.store.values import DedupeKey, DedupePolicy

_FOR_EVER = 1e11  # seconds; neither JSON nor every database has infinity
_AT_ONCE = 512


def owners(transaction: Transaction, digests: Sequence[bytes]) -> dict[bytes, int]:
    """The job that owns each of these dedupe keys, for those that are taken."""
    answers = [
        transaction.ask("dedupe_keys", digests=some) for some in in_powers_of_two(list(digests), _AT_ONCE)
    ]
    known = (row for answer in answers for row in answer())
    return {digest: id for digest, id, until in known if until is None or until > transaction.now}


def take(transaction: Transaction, taken: Iterable[tuple[DedupeKey, int, str]]) -> None:
    """Gives each key to the job with that id and app."""
    now = transaction.now
    rows = [
        (key.digest, key.scope, id, *((None, app, _FOR_EVER) if key.policy else (now, None, None)))
        for key, id, app in taken
    ]
    transaction.upsert("nexjob_dedupe_keys", "digest", "scope, job_id, created_at, app, lapses_at", rows)


def free(transaction: Transaction, digests: list[bytes]) -> int:
    for some in in_powers_of_two(digests, _AT_ONCE):
        transaction.change("delete_dedupe_keys", digests=some)
    return len(digests)


def encode(dedupe_key: DedupeKey | None) -> str | None:
    """What a job's input keeps of its dedupe key: nothing, unless the job's end concerns the key."""
    if dedupe_key is None or (policy := dedupe_key.policy) is None:
        return None
    finite = DedupePolicy(policy.states, min(policy.seconds, _FOR_EVER))
    return to_json(DedupeKey(dedupe_key.scope, dedupe_key.digest, finite))


def decode(text: str) -> DedupeKey:
    return msgspec.json.decode(text, type=DedupeKey)
