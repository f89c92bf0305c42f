from bisect import bisect_left

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nexjob_core import ConfigError, Throttle
from nexjob_core.policies.permits import ABSENCE, PATIENCE, Permits
from nexjob_core.policies.throttle import Usage

seeded = settings(derandomize=True, database=None, deadline=None)
steps = st.lists(
    st.tuples(
        st.sampled_from("abc"), st.floats(0, 0.2), st.integers(0, 40), st.floats(0, 1), st.floats(0, 1)
    ),
    max_size=150,
)


def play(throttle, steps):
    """Each step: a process asks, starts a share of what it got, and ends a share of what it runs."""
    usage, now, running = Usage(), 1000.0, dict.fromkeys("abc", 0)
    for process, pause, wanted, used, ended in steps:
        now += pause
        usage, granted = throttle.take(usage, process, running[process], wanted, now)
        assert 0 <= granted <= wanted
        started = round(granted * used)
        running[process] += started
        yield now, started, sum(running.values())
        running[process] -= round(running[process] * ended)
        usage = throttle.give_back(usage, process, running[process], granted - started, usage)


@seeded
@given(st.integers(1, 5), st.none() | st.integers(1, 50), steps)
def test_the_concurrency_is_never_passed(cap, rate, steps):
    assert all(at_once <= cap for *_, at_once in play(Throttle("t", concurrency=cap, rate=rate), steps))


@seeded
@given(st.integers(1, 200), st.sampled_from([0.5, 1, 3]), steps)
def test_no_period_holds_more_than_the_rate(rate, per, steps):
    starts = [now for now, count, _ in play(Throttle("t", rate=rate, per=per), steps) for _ in range(count)]
    assert all(bisect_left(starts, at + per - 1e-6) - index <= rate for index, at in enumerate(starts))


@pytest.mark.parametrize(("rate", "per"), [(1, 1), (20, 1), (100, 1), (5000, 1), (1000, 60)])
def test_a_worker_that_always_wakes_late_still_gets_95_percent_of_the_rate(rate, per):
    throttle, usage, now, started = Throttle("t", rate=rate, per=per), Usage(), 0.0, 0
    while now < 100 * per:
        usage, granted = throttle.take(usage, "a", 0, 10**6, now)
        started += granted
        now += throttle.rest(usage, now) + 0.015 * per
    assert 95 * rate <= started <= 100 * rate


def test_a_refund_that_comes_after_anothers_start_is_forgone():
    throttle = Throttle("t", rate=100)
    early, taken = throttle.take(Usage(), "a", 0, 10, 0)
    later, _ = throttle.take(early, "b", 0, 10, 5)
    assert throttle.give_back(later, "a", 0, taken, early) == later


def test_a_raised_rate_does_not_wait_out_the_old_one():
    usage, _ = Throttle("t", rate=1, per=86400).take(Usage(), "a", 0, 1, 0)
    faster = Throttle("t", rate=10)
    usage, _ = faster.take(usage, "a", 0, 1, 1)
    assert faster.take(usage, "a", 0, 1, 1.2)[1] == 1


def test_a_process_that_has_waited_is_owed_a_permit_for_as_long_as_it_asks():
    permits, _ = Permits().take(1, "busy", 0, 1, 0)
    permits, refused = permits.take(1, "waiting", 0, 1, 0)
    assert (refused, permits.take(1, "busy", 0, 1, PATIENCE / 2)[1]) == (0, 1)
    assert permits.take(1, "busy", 0, 1, ABSENCE)[1] == 1
    permits, yielded = permits.take(1, "busy", 0, 1, PATIENCE)
    assert (yielded, permits.take(1, "waiting", 0, 1, PATIENCE)) == (0, (Permits({"waiting": 1}), 1))


@pytest.mark.parametrize("options", [{}, {"concurrency": 0}, {"rate": 0.5}, {"rate": 1, "per": 0}])
def test_a_throttle_that_cannot_work_is_refused(options):
    with pytest.raises(ConfigError):
        Throttle("t", **options)


@seeded
@given(st.integers(1, 200), st.sampled_from([0.5, 1, 3]), steps)
def test_no_period_holds_more_than_the_rate_if_starts_are_as_late_as_they_may_be(rate, per, steps):
    throttle, usage, now, starts = Throttle("t", rate=rate, per=per), Usage(), 1000.0, []
    for _, pause, wanted, lateness, _ in steps:
        now += min(pause, throttle.rest(usage, now, throttle.longest_delay))
        usage, granted = throttle.take(usage, "a", 0, wanted, now, throttle.longest_delay)
        starts += [now + round(lateness) * throttle.longest_delay] * granted
    starts.sort()
    assert all(bisect_left(starts, at + per - 1e-6) - index <= rate for index, at in enumerate(starts))


@pytest.mark.parametrize("rate", [1, 20, 25, 26, 27, 100, 5000])
def test_starts_that_may_be_late_still_get_95_percent_of_the_rate(rate):
    throttle, usage, now, started = Throttle("t", rate=rate), Usage(), 0.0, 0
    while now < 100:
        usage, granted = throttle.take(usage, "a", 0, 10**6, now, throttle.longest_delay)
        started += granted
        now += throttle.rest(usage, now, throttle.longest_delay) + 1e-6
    assert 95 * rate <= started <= 100 * rate
