"""Judges bindings, and the gaps that they have had."""

from collections import defaultdict
from collections.abc import Iterator
from shlex import quote

from nexjob_core.admin.health.alerts import Alert, AlertKind, Severity, gravest_first
from nexjob_core.admin.health.evidence import Evidence
from nexjob_core.admin.overview import BindingOverview
from nexjob_core.fleet.gaps import gaps_text
from nexjob_core.fleet.presence import Presence
from nexjob_core.fleet.values import BindingState, Kind, Phase

SLOW_START = 120.0
SLOW_HANDOVER = 600.0
"""In a rolling deploy, a new trigger may stand by for this long, even for a binding of another name."""
LONGEST_STEP = 120.0
"""A trigger that has been in one call for this long is hanging."""
MOST_LAG = 10_000

_CHECK = "Its trigger keeps trying. To check the broker and the store, run: nexjob doctor"

Report = tuple[BindingState, float]
"""A trigger's state, and when it said so."""


def judge_trigger(state: BindingState, said_at: float) -> Alert | None:
    """Why a binding takes no messages in one process, unless it is meant not to."""
    name, reason, since = state.name, state.reason or "", _since(state, said_at)
    if state.phase is Phase.FAILING:
        title = f"The binding {name} is failing"
        return Alert(AlertKind.BINDING_FAILING, Severity.CRITICAL, name, title, reason, since, _CHECK)
    if state.phase is Phase.STARTING:
        is_slow = (state.seconds_in_phase or 0) >= SLOW_START
        severity, step = (Severity.CRITICAL, _CHECK) if is_slow else (Severity.NOTICE, "Wait.")
        return Alert(
            AlertKind.BINDING_STARTING, severity, name, f"The binding {name} is starting", reason, since, step
        )
    if state.seconds_in_step >= LONGEST_STEP:
        return Alert(
            AlertKind.BINDING_FAILING,
            Severity.CRITICAL,
            name,
            f"The binding {name} is hanging",
            "A call to its broker or to the store has not returned.",
            said_at - state.seconds_in_step,
            "Restart its process.",
        )
    return None


def judge_bindings(evidence: Evidence) -> Iterator[Alert]:
    for name, gap in evidence.gaps.items():
        yield Alert(
            AlertKind.GAP,
            Severity.CRITICAL,
            name,
            f"The binding {name} has had {gaps_text(gap)}",
            gap.text,
            gap.since,
            "Ask the producer to send the lost messages again. "
            f"Then run: nexjob bindings acknowledge {quote(name)}",
        )
    reports = defaultdict[str, list[Report]](list)
    for process, _, age in evidence.beats.values():
        for state in process.bindings if age <= process.timeout else ():
            reports[state.name].append((state, evidence.now - age))
    for binding in evidence.overview.bindings:
        if binding.state != Presence.REMOVED:
            yield from _judge(binding, reports[binding.name], evidence)


def _judge(binding: BindingOverview, reports: list[Report], evidence: Evidence) -> Iterator[Alert]:
    name = binding.name
    yield from gravest_first(filter(None, (judge_trigger(*report) for report in reports)))[:1]
    held = next((report for report in reports if report[0].phase is Phase.PAUSED), None)
    title = f"The binding {name} is paused"
    if binding.paused:
        since, step = evidence.bindings_paused_at.get(name), f"Run: nexjob bindings resume {quote(name)}"
        yield Alert(
            AlertKind.BINDING_PAUSED, Severity.WARNING, name, title, "It was paused by hand.", since, step
        )
    elif held:
        step = "It resumes as its jobs finish. If that is too slow, add workers."
        yield Alert(
            AlertKind.BINDING_PAUSED, Severity.WARNING, name, title, held[0].reason or "", _since(*held), step
        )
    if all(state.phase is Phase.STANDBY for state, _ in reports):
        yield _stopped(binding, evidence)
    if (binding.lag or 0) > MOST_LAG:
        yield Alert(
            AlertKind.BINDING_BEHIND,
            Severity.WARNING,
            name,
            f"The binding {name} is {binding.lag:,} messages behind",
            f"It stores {binding.rate:,.0f} a second.",
            min((at - each.seconds_behind for each, at in reports if each.seconds_behind), default=None),
            "If the lag does not fall and the binding is not paused, add triggers.",
        )
    for state, said_at in reports:
        if state.phase is Phase.RECEIVING and state.reason:
            title, step = f"The binding {name} has something to report", "It goes on receiving meanwhile."
            since = _before(said_at, state.seconds_with_reason)
            yield Alert(AlertKind.BINDING_REMARK, Severity.WARNING, name, title, state.reason, since, step)
            break


def _stopped(binding: BindingOverview, evidence: Evidence) -> Alert:
    name = binding.name
    since = evidence.stopped_at(Kind.BINDING, name)
    starts = [
        each.started_at for each in evidence.live.values() if any(b.name == name for b in each.bindings)
    ]
    if since is None and starts and evidence.now - max(starts) < SLOW_HANDOVER:
        title, cause = (
            f"The binding {name} stands by",
            "It waits for an older process to hand its source over.",
        )
        return Alert(AlertKind.BINDING_STARTING, Severity.NOTICE, name, title, cause, max(starts), "Wait.")
    has_run = bool(name in evidence.bindings_started or since or binding.triggers)
    return Alert(
        AlertKind.BINDING_STOPPED,
        Severity.CRITICAL if has_run and not binding.paused else Severity.WARNING,
        name,
        f"The binding {name} is stopped",
        "Its triggers are all waiting for a process that has stopped."
        if binding.triggers
        else "No live process runs its trigger."
        if has_run
        else "No trigger has run it yet.",
        since,
        "Start a trigger." + f" If it is gone for good, run: nexjob bindings forget {quote(name)}" * has_run,
    )


def _since(state: BindingState, said_at: float) -> float | None:
    return _before(said_at, state.seconds_in_phase)


def _before(said_at: float, seconds: float | None) -> float | None:
    return None if seconds is None else said_at - seconds
