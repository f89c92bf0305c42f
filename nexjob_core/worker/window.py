"""The entries that a worker has leased from one log, and the order in which they may start."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from itertools import count, filterfalse
from operator import itemgetter

from nexjob_core.store.log_protocol import Entry, Leased, Segment

_BY_ID = itemgetter(0)


class Window:
    """It holds ids and no bodies, and asks nothing of the store or the clock.

    A key that is here has a head, and a queue of entries behind that. The head is a runnable entry, or some
    that have started, or rows in the store, in which case the key is blocked. A method that takes entries out
    takes it that the caller's next write starts or spills them.
    """

    def __init__(self) -> None:
        self.runnable: list[Entry] = []
        """In no order. Sorting them for each write costs less than keeping a heap."""
        self.started: dict[int, Entry] = {}
        self.blocked: dict[int, float] = {}
        """When each blocked key last got on."""
        self.leases: dict[int, Segment] = {}
        """The last segment of each leased shard."""
        self.sizes: Counter[int] = Counter()
        """How many entries each shard has here."""
        self._behind: dict[int, deque[Entry] | None] = {}
        self._started_together: dict[int, dict[int, Entry]] = {}
        """The started entries of each key that has had several at once."""

    @property
    def keys(self) -> Collection[int]:
        return self._behind.keys()

    def add(self, leased: Leased, now: float) -> None:
        old = self.leases
        self.drop(
            {old[new.shard].claim_token for new in leased.segments if new.shard in old}
            - {new.claim_token for new in leased.segments}
        )
        behind, runnable = self._behind, self.runnable
        # A started entry whose key has rows has left the log already, in its own transaction.
        if overtaken := (behind.keys() & leased.blocked) - self.blocked.keys():
            self.spill_started([id for id, entry in self.started.items() if entry[1] in overtaken], now)
        newly_blocked = [key for key in leased.blocked if key not in behind]
        behind.update(dict.fromkeys(newly_blocked))
        self.blocked.update(dict.fromkeys(newly_blocked, now))
        for segment in leased.segments:
            self.leases[segment.shard] = segment
            self.sizes[segment.shard] += segment.unstarted.count("1")
            for id, key, bit in zip(count(segment.first_id), segment.order_hashes, segment.unstarted):
                if bit == "0":
                    continue
                if key is None or key not in behind:
                    runnable.append((id, key, segment))
                    if key is not None:
                        behind[key] = None
                elif (queue := behind[key]) is None:
                    behind[key] = deque([(id, key, segment)])
                else:
                    queue.append((id, key, segment))

    def take(self, most: int, per_key: int = 1, max_bytes: float = math.inf) -> list[Entry]:
        """Starts heads, and with any room that is left, the entries directly behind them."""
        taken = self._oldest(most)
        for number, entry in enumerate(taken, 1):
            if (max_bytes := max_bytes - entry[2].largest_input) <= 0:
                self.runnable += taken[number:]
                del taken[number:]
                break
        for head in taken.copy() if per_key > 1 else ():
            if (key := head[1]) is None or not (queue := self._behind[key]):
                continue
            together = {head[0]: head}
            while queue and len(together) < per_key and len(taken) < most and max_bytes > 0:
                taken.append(entry := queue.popleft())
                together[entry[0]] = entry
                max_bytes -= entry[2].largest_input
            self._started_together[key] = together
        self.started.update([(entry[0], entry) for entry in taken])
        return taken

    def put_back(self, taken: list[Entry]) -> None:
        """Undoes `take`, for a write that started nothing. Each key's entries must be in order."""
        for entry in reversed(taken):
            id, key, _ = entry
            if self.started.pop(id, None) is None:
                continue
            if key is not None and (together := self._started_together.get(key)):
                del together[id]
                if together:
                    self._queue_of(key).appendleft(entry)
                    continue
                del self._started_together[key]
            self.runnable.append(entry)

    def succeed(self, id: int) -> bool:
        """Lets the entry's key go on. It returns False if the job is no longer an entry of this window."""
        if (entry := self.started.pop(id, None)) is None:
            return False
        _, key, segment = entry
        self.sizes[segment.shard] -= 1
        if key is None:
            return True
        if self._started_together and (together := self._started_together.get(key)):
            del together[id]
            if together:
                return True
            del self._started_together[key]
        self._advance(key)
        return True

    def has_successor(self, key: int | None) -> bool:
        return key is not None and bool(self._behind.get(key))

    def spill_started(self, ids: Iterable[int], now: float) -> list[Entry]:
        """Takes out these entries, and all others of their keys that have started."""
        spilled: list[Entry] = []
        for id in ids:
            if (entry := self.started.get(id)) is None:
                continue
            together = {id: entry}
            if (key := entry[1]) is not None:
                together, self.blocked[key] = self._started_together.pop(key, together), now
            spilled += map(self.started.pop, together)
        return self._taken_out(spilled)

    def spill_runnable(self, most: int, now: float) -> list[Entry]:
        spilled = self._oldest(most)
        self.blocked.update({key: now for _, key, _ in spilled if key is not None})
        return self._taken_out(spilled)

    def spill_keys_of(self, is_unwanted: Callable[[Entry], bool]) -> list[Entry]:
        """Takes out these runnable entries, and leaves what is behind them for the next `spill_blocked`."""
        spilled = list(filter(is_unwanted, self.runnable))
        self.runnable[:] = filterfalse(is_unwanted, self.runnable)
        self.blocked.update({key: -math.inf for _, key, _ in spilled if key is not None})
        return self._taken_out(spilled)

    def spill_blocked(self, most: int, since: float) -> list[Entry]:
        """Takes out what waits behind the keys that have not got on after that time."""
        spilled: list[Entry] = []
        for key, got_on in self.blocked.items():
            if got_on <= since and (queue := self._behind[key]):
                spilled += [queue.popleft() for _ in range(min(most - len(spilled), len(queue)))]
        return self._taken_out(spilled)

    def spill_longest(self, most: int, now: float) -> list[Entry]:
        """Makes room, at the expense of the key with the longest queue."""
        key = max(self._behind, key=lambda key: len(self._behind[key] or ()))
        spilled = self.spill_started([id for id, entry in self.started.items() if entry[1] == key], now)
        if heads := [entry for entry in self.runnable if entry[1] == key]:
            self.runnable.remove(heads[0])
        self.blocked[key] = -math.inf
        return spilled + self._taken_out(heads) + self.spill_blocked(most, -math.inf)

    def free(self, keys: Iterable[int]) -> None:
        """Lets blocked keys go on, since they have no rows any more."""
        for key in keys:
            if self.blocked.pop(key, None) is not None:
                self._advance(key)

    def settle(self) -> None:
        """Forgets the shards and blocked keys that have no entries. The write must have committed first."""
        for shard in [shard for shard, size in self.sizes.items() if not size]:
            del self.sizes[shard], self.leases[shard]
        self.free([key for key in self.blocked if not self._behind[key]])

    def drop(self, claim_tokens: Collection[int]) -> None:
        """Forgets the shards whose leases have been revoked."""
        shards = {shard for shard, last in self.leases.items() if last.claim_token in claim_tokens}
        if not shards:
            return
        heads = [*self.runnable, *self.started.values()]
        heads += [queue[0] for key in self.blocked if (queue := self._behind[key])]
        for id, key, segment in heads:
            if segment.shard in shards:
                self.started.pop(id, None)
                if key is not None:
                    self._behind.pop(key, None)
                    self.blocked.pop(key, None)
                    self._started_together.pop(key, None)
        self.runnable[:] = [entry for entry in self.runnable if entry[2].shard not in shards]
        for shard in shards:
            del self.sizes[shard], self.leases[shard]

    def _oldest(self, most: int) -> list[Entry]:
        """Takes out the runnable entries whose keys have fallen furthest behind."""
        if most <= 0:
            return []
        self.runnable.sort(key=_BY_ID)
        oldest = self.runnable[:most]
        del self.runnable[:most]
        return oldest

    def _advance(self, key: int) -> None:
        if queue := self._behind[key]:
            self.runnable.append(queue.popleft())
        else:
            del self._behind[key]

    def _queue_of(self, key: int) -> deque[Entry]:
        queue = self._behind[key] = self._behind[key] or deque()
        return queue

    def _taken_out(self, entries: list[Entry]) -> list[Entry]:
        self.sizes.subtract([segment.shard for _, _, segment in entries])
        return entries
