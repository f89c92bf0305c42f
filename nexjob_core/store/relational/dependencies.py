"""What depends on a job: its children, and the expiry of its dedupe key."""

from collections import Counter
from collections.abc import Mapping

from nexjob_core.store.relational import dedupe
from nexjob_core.store.relational.log import spilling
from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.rules import awaited, lapses_at, unclaimed_state
from nexjob_core.store.values import NewJob, State, Unrunnable


def await_parents(transaction: Transaction, children: Mapping[int, NewJob], first_id: int) -> Counter[int]:
    """Says how many parents each child waits for. The children's batch begins at `first_id`."""
    parents = list({parent for job in children.values() for parent in job.parents if parent < first_id})
    outcomes = dict(transaction.rows("parent_states", ids=parents))
    outcomes |= dict.fromkeys(spilling.make_rows(transaction, set(parents) - outcomes.keys()))
    edges = [
        (child, parent, job.app, outcomes[parent])
        for child, job in children.items()
        for parent in awaited(job, outcomes)
    ]
    transaction.insert("nexjob_edges", "child, parent, app, outcome", edges)
    transaction.change("mark_parents", ids=parents)
    return Counter(child for child, *_ in edges)


def on_finished(transaction: Transaction, outcomes: Mapping[int, State | None]) -> None:
    """Updates the dedupe keys and children of jobs that are no longer live.

    A deleted job's outcome is None.
    """
    transaction.change("drop_edges_to", ids=list(outcomes))
    apps = transaction.ask("apps_of_children", ids=list(outcomes))
    lasting, freed = [], []
    for job_id, text in transaction.rows("dedupe_keys_of", ids=list(outcomes)):
        dedupe_key = dedupe.decode(text)
        if until := lapses_at(dedupe_key, outcomes[job_id], transaction.now):
            lasting.append((dedupe_key.digest, until))
        else:
            freed.append(dedupe_key.digest)
    transaction.update("nexjob_dedupe_keys", "digest, lapses_at", lasting)
    dedupe.free(transaction, freed)
    transaction.apps_to_notify.update(app for (app,) in apps())
    for outcome in set(outcomes.values()) if apps() else ():
        ids = [job_id for job_id in outcomes if outcomes[job_id] == outcome]
        transaction.change("end_edges_from", ids=ids, outcome=outcome or State.CANCELLED)


def note_parents(transaction: Transaction, app: str, limit: int) -> int:
    """Passes the outcomes of parents on to their children, and says for how many edges it did."""
    if not (ended := transaction.rows("ended_edges", app=app, limit=limit)):
        return 0
    met = Counter(child for child, _, outcome in ended if outcome == State.SUCCEEDED)
    stranded = list({child for child, _, outcome in ended if outcome != State.SUCCEEDED})
    last_child, last_parent, _ = ended[-1]
    transaction.change("drop_met_edges", children=list(met), child=last_child, parent=last_parent)
    transaction.change("note_edges", children=stranded, child=last_child, parent=last_parent)
    transaction.change("strand", ids=stranded)
    lowered = [
        (id, awaits - met[id] or None, unclaimed_state(parked or awaits > met[id], run_at, transaction.now))
        for id, awaits, parked, run_at in transaction.rows("children", ids=list(met))
    ]
    transaction.update("nexjob_live", "id, awaits, state", lowered)
    return len(ended)


def unrunnable(transaction: Transaction, app: str, limit: int) -> tuple[Unrunnable, ...]:
    overdue = transaction.rows("overdue", app=app, limit=limit)
    edges = transaction.rows("failed_parents", ids=[id for id, *_ in overdue])
    first_parent = {child: (parent, State(outcome)) for child, parent, outcome in sorted(edges, reverse=True)}
    return tuple(
        Unrunnable(id, claim_token, attempt, *first_parent.get(id, (None, None)))
        for id, claim_token, attempt in overdue
    )
