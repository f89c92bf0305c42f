"""Finds where there is work. It hops through the index of enqueued rows, so a backlog costs it nothing."""

from collections.abc import Collection

from nexjob_core.store.log_protocol import Supply
from nexjob_core.store.relational.transaction import Transaction

JobType = tuple[str, str]


def supplies(transaction: Transaction, app: str, expected: Collection[JobType]) -> list[Supply]:
    """Each job type that is not among those `expected` costs one more round trip."""
    logs = transaction.ask("supplies", app=app)
    found: dict[tuple[str, str, bool], Supply] = {}
    passed = set(expected)
    cases = [{"queue": "", "name": "", "found": ""}, *map(_from, passed)]
    while cases:
        for queue, name, tenant, priority, place in transaction.each(
            "next_ready", cases, app=app, no_text=""
        ):
            if tenant is None:
                found[queue, name, False] = Supply(queue, name, None, None, priority, place)
            else:
                found[queue, name, True] = Supply(queue, name, None, None, 0, 0, has_tenant=True)
        new = {(queue, name) for queue, name, _ in found} - passed
        cases, passed = list(map(_from, new)), passed | new
    return [found[each] for each in sorted(found)] + [Supply(*row) for row in logs() if row[-1] is not None]


def tenants(
    transaction: Transaction, app: str, job_type: JobType, after: str | None, limit: int, most: int
) -> list[tuple[str, int]]:
    """Each step counts a stretch of the index, which is quicker than a step for each tenant that has few."""
    (queue, name), first, reach = job_type, "" if after is None else _just_after(after), most + 1
    found: list[tuple[str, int]] = []
    while len(found) < limit:
        stretch = sorted(
            transaction.rows("tenants_from", app=app, queue=queue, name=name, first=first, reach=reach)
        )
        if sum(jobs for _, jobs in stretch) < reach:
            found += stretch
            break
        # The last tenant may have been cut short. Unless it has enough already, the next step counts it.
        found += stretch if stretch[-1][1] >= most else stretch[:-1]
        first, reach = _just_after(found[-1][0]), (most + 1) * min(4 * len(stretch) - 3, limit - len(found))
    return [(tenant, min(jobs, most)) for tenant, jobs in found[:limit]]


def _from(job_type: JobType) -> dict[str, str]:
    queue, name = job_type
    return {"queue": queue, "name": _just_after(name), "found": name}


def _just_after(text: str) -> str:
    """No stored text has a NUL, so none sorts between this and `text`."""
    return text + "\x01"
