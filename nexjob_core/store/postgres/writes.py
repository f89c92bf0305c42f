"""Turns transitions, and the entries to start and spill, into one call of `nexjob_store.write`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter

from nexjob_core.store.log_protocol import SEGMENT_SIZE, Entry, stays_in_log
from nexjob_core.store.postgres.arguments import as_json, blobs, literal, masks, texts, to_json
from nexjob_core.store.postgres.new_jobs import NewJobs
from nexjob_core.store.postgres.queries import Call, function_call
from nexjob_core.store.values import Keep, NewJob, Origin, State, Transition

_FIRST_BIT = 1 << (SEGMENT_SIZE - 1)
_BY_ID = attrgetter("id")


class Write:
    """What has one of the `lost` claim tokens is left out, or if it is a transition, is taken for a row's."""

    def __init__(
        self,
        transitions: Sequence[Transition],
        to_start: Sequence[Entry] = (),
        to_spill: Sequence[Entry] = (),
        lost: Collection[int] = (),
    ) -> None:
        # A worker and a rescue may both change the same jobs, so they must lock them in one order.
        self._transitions = sorted(transitions, key=_BY_ID)
        self._to_start = (
            [entry for entry in to_start if entry[2].claim_token not in lost] if lost else to_start
        )
        self._of_rows: list[Transition] = []
        self._successes: defaultdict[tuple[Origin, Keep], list[Transition]] = defaultdict(list)
        self._claim_tokens: dict[int, int] = {}
        self._to_spill: list[int] = []
        for transition in self._transitions:
            if (origin := transition.origin) is None or transition.claim_token in lost:
                self._of_rows.append(transition)
            elif stays_in_log(transition):
                self._successes[origin, transition.keep].append(transition)
            else:
                self._of_rows.append(transition)
                self._to_spill.append(transition.id)
                self._claim_tokens[origin.segment] = transition.claim_token
        for id, _, segment in to_spill:
            if segment.claim_token not in lost:
                self._to_spill.append(id)
                self._claim_tokens[segment.first_id] = segment.claim_token
        if self._to_spill and not set(self._to_spill).isdisjoint(entry[0] for entry in to_start):
            raise ValueError("An entry cannot start and be spilled in one write.")
        self._emitters = [transition for transition in transitions if transition.follow_ups]
        self.follow_ups: list[NewJob] = [job for each in self._emitters for job in each.follow_ups]

    def call(
        self,
        skew: float,
        guards: Mapping[str, int] | None = None,
        watched: Collection[int] = (),
        *,
        is_jobs_own: bool = False,
    ) -> Call:
        follow_ups, bodies, everything = None, None, Keep.ALL
        if self.follow_ups:
            # Appending locks a log until the commit, and jobs that commit one by one would queue for that.
            new_jobs = NewJobs(self.follow_ups, to_log=not is_jobs_own or len(self._transitions) > 1)
            follow_ups, bodies = new_jobs.columns(
                [each.id for each in self._emitters for _ in each.follow_ups]
            )
        discarding = [each for each in self._transitions if each.keep is not everything]
        return function_call(
            "write",
            self._log_changes(),
            _transition_columns(self._of_rows) if self._of_rows else None,
            follow_ups,
            bodies,
            _discard_columns(discarding) if discarding else None,
            is_jobs_own,
            as_json(guards) if guards else None,
            literal(list(watched)),
            skew,
        )

    def _log_changes(self) -> list[object] | None:
        """The fields of a `nexjob_store.log_changes`."""
        claim_tokens = self._claim_tokens
        succeeded: defaultdict[int, int] = defaultdict(int)
        starting: defaultdict[int, int] = defaultdict(int)
        ids, reports = [], []
        for (origin, _), alike in self._successes.items():
            first_id, its_ids = origin.segment, [each.id for each in alike]
            claim_tokens[first_id] = alike[0].claim_token
            succeeded[first_id] |= sum([_FIRST_BIT >> (id - first_id) for id in its_ids])
            ids.append(b"{%b}" % to_json(its_ids)[1:-1])
            its_reports = [each.report for each in alike]
            reports.append(to_json(its_reports) if any(its_reports) else None)
        for id, _, segment in self._to_start:
            first_id = segment.first_id
            claim_tokens[first_id] = segment.claim_token
            starting[first_id] |= _FIRST_BIT >> (id - first_id)
        if not (first_ids := sorted(claim_tokens)):
            return None
        return [
            literal(first_ids),
            literal([claim_tokens[first_id] for first_id in first_ids]),
            masks([succeeded[first_id] for first_id in first_ids]),
            masks([starting[first_id] for first_id in first_ids]),
            literal([entry[0] for entry in self._to_start]),
            literal(self._to_spill),
            literal([origin.segment for origin, _ in self._successes]),
            literal([origin.started_at for origin, _ in self._successes]),
            texts(ids),
            texts(reports),
        ]


def _transition_columns(transitions: list[Transition]) -> list[object]:
    """The fields of a `nexjob_store.transitions`."""
    unclaimed = [each for each in transitions if each.claim_token == 0]
    return [
        literal([each.id for each in transitions]),
        literal([each.claim_token for each in transitions]),
        literal([each.to for each in transitions]),
        literal([each.attempt for each in transitions]),
        literal([each.delay or None for each in transitions]),
        texts([None if each.report is None else to_json(each.report) for each in transitions]),
        blobs([each.progress for each in transitions]),
        literal([True if _holds(each) else None for each in transitions]),
        literal([each.id for each in unclaimed if each.to != State.ENQUEUED and not _holds(each)]),
    ]


def _holds(transition: Transition) -> bool:
    return transition.hold and transition.to == State.FAILED


def _discard_columns(transitions: list[Transition]) -> list[object]:
    """The fields of a `nexjob_store.discards`."""
    finished = [each for each in transitions if each.to != State.ENQUEUED]
    trimmed = [each for each in finished if each.keep == Keep.NO_BODY]
    return [
        literal([each.id for each in finished if each.keep == Keep.NOTHING]),
        literal([each.id for each in trimmed]),
        blobs([each.envelope for each in trimmed]),
    ]
