"""Takes the rows of a claim."""

from collections.abc import Mapping, Sequence
from functools import cache

from nexjob_core.store.claim_order import Head, choose_heads, in_rotation, with_followers, within_bytes
from nexjob_core.store.relational.transaction import Answer, Row, Transaction
from nexjob_core.store.values import Claim, Grant, new_version


def any_claimable(transaction: Transaction, app: str, grants: Sequence[Grant]) -> bool:
    cases = [{"queue": grant.queue, "name": grant.name} for grant in grants if grant.limit > 0]
    return bool(transaction.each("claimable", cases, app=app, limit=1))


def claim(
    transaction: Transaction, app: str, worker: str, grants: Sequence[Grant], limit: int
) -> list[Claim]:
    claimable: dict[Grant, Answer] = {
        grant: transaction.ask("claimable", app=app, queue=grant.queue, name=grant.name, limit=most)
        for grant in grants
        if (most := min(grant.limit, limit)) > 0
    }
    heads = choose_heads(grants, limit, lambda grant, _: claimable[grant]())

    @cache
    def keys_with_parked() -> set[int]:
        return set(transaction.column("keys_with_parked", heads=[head.id for head in heads]))

    def followers(head: Head, most: int) -> list[Row]:
        if head.order_hash not in keys_with_parked():
            return []
        job_type = {"app": app, "queue": head.grant.queue, "name": head.grant.name}
        return transaction.rows("followers", order_hash=head.order_hash, limit=most, **job_type)

    return _take(transaction, worker, with_followers(heads, limit, followers), grants)


def claim_for_tenants(
    transaction: Transaction, app: str, worker: str, grant: Grant, limits: Mapping[str, int]
) -> list[Claim]:
    cases = [{"tenant": tenant, "limit": limit} for tenant, limit in limits.items() if limit > 0]
    rows = transaction.each("claimable_of_tenant", cases, app=app, queue=grant.queue, name=grant.name)
    ids: dict[str, list[int]] = {tenant: [] for tenant in limits}
    for *_, job_id, tenant in sorted(rows):
        ids[tenant].append(job_id)
    # In rotation, so that one tenant's large bodies do not use up the bound in bytes.
    return _take(transaction, worker, list(in_rotation(ids.values())), [grant])


def _take(transaction: Transaction, worker: str, chosen: list[int], grants: Sequence[Grant]) -> list[Claim]:
    ids = within_bytes(chosen, grants, lambda: dict(transaction.rows("body_sizes", ids=chosen)))
    transaction.change("claim", ids=ids, worker=worker, claim_token=new_version())
    rows, now = transaction.rows("claims", ids=ids), transaction.now
    claims = {}
    for *fields, expires_at, run_at, tenant in rows:
        each = claims[fields[0]] = Claim(*fields)
        each.overdue, each.waited, each.tenant = expires_at is not None, max(0.0, now - run_at), tenant
    return [claims[job_id] for job_id in ids]
