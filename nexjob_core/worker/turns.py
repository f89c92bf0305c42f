"""Chooses whose turn it is, among the tenants that have jobs of one type. It asks nothing of the clock."""

import math
from collections.abc import Callable, Mapping
from heapq import heapify, heappop, heapreplace

Page = list[tuple[str, int]]
"""Tenants in the store's order, each with how many jobs it has ready."""

LARGEST_PAGE = 1000
SPARE = 8
"""A page has this many tenants more than there is room for, so that busy ones can be passed over."""


class Turns:
    """It goes round the tenants a page at a time. Within a page, those with the fewest running go first."""

    def __init__(self) -> None:
        self._after: str | None = None
        self._seen = self._served = 1
        """How many tenants the last page had, and how many of them got a job."""
        self._passed = 0
        """How many tenants have been passed over since one was served."""
        self._ends = 0
        """How often the last tenant has been reached since then."""
        self.lacked_room = False

    @property
    def has_more(self) -> bool:
        """Whether there may be a tenant that it has not looked at since it last served one."""
        return self._ends < 2

    def expect(self) -> None:
        self._ends = min(self._ends, 1 if self._after is None else 0)

    def choose(
        self,
        read: Callable[[str | None, int, int], Page],
        allowances: Callable[[list[str]], Mapping[str, int]],
        running: Mapping[str | None, int],
        room: int,
        reserve: int,
    ) -> dict[str, int]:
        """How many jobs to claim for each tenant. `read` takes the store's `after`, `limit` and `most`.

        The last `reserve` places of the room go only to tenants that have no job running.
        """
        limit = min(max(room, 2 * self._passed), 2 * self._seen, LARGEST_PAGE) + SPARE
        most = min(math.ceil(2 * room / self._served), room)
        page = read(self._after, limit, most)
        if reaches_end := len(page) < limit:
            listed = {tenant for tenant, _ in page}
            first = [] if self._after is None else read(None, limit - len(page), most)
            page += [each for each in first if each[0] not in listed]
        allowed = allowances([tenant for tenant, _ in page])
        wanted = [(tenant, min(count, allowed[tenant])) for tenant, count in page if allowed[tenant] > 0]
        chosen = _level(wanted, running, room, reserve)
        self._seen, self._served = max(len(page), 1), max(len(chosen), 1)
        self.lacked_room = sum(chosen.values()) < sum(count for _, count in wanted)
        if sum(chosen.values()) == room and len(chosen) < len(wanted):
            self._after = next(tenant for tenant, _ in reversed(wanted) if tenant in chosen)
        else:
            self._after = page[-1][0] if len(page) == limit else None
        self._passed = 0 if chosen else self._passed + len(page)
        has_seen_all = len(page) < limit
        # If they all got what they wanted, another look now would find nothing.
        is_content = all(chosen.get(tenant, 0) < most for tenant, _ in wanted)
        self._ends = 2 if has_seen_all and is_content else 0 if chosen else self._ends + reaches_end
        return chosen


def _level(wanted: Page, running: Mapping[str | None, int], room: int, reserve: int) -> dict[str, int]:
    """Gives one place at a time to the tenant that would have the fewest running."""
    heap = [(running.get(tenant, 0), index) for index, (tenant, _) in enumerate(wanted)]
    heapify(heap)
    chosen: dict[str, int] = {}
    while heap and room > (reserve if heap[0][0] else 0):
        level, index = heap[0]
        tenant, most = wanted[index]
        chosen[tenant] = count = chosen.get(tenant, 0) + 1
        room -= 1
        heappop(heap) if count == most else heapreplace(heap, (level + 1, index))
    return chosen
