from hypothesis import given, settings
from hypothesis import strategies as st

from nexjob_core import Breaker
from nexjob_core.policies.breaker import Circuit, Stage, Verdict

BREAKER = Breaker()
FAILED, SUCCEEDED = Verdict(1, True, False), Verdict(1, False, False)


def after(circuit, verdicts, now=0):
    for verdict in verdicts:
        circuit = BREAKER.after(circuit, verdict, now)
    return circuit


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from("xxxo"), max_size=30))
def test_it_opens_exactly_when_five_failures_have_come_in_a_row(outcomes):
    circuit = after(Circuit(), [FAILED if outcome == "x" else SUCCEEDED for outcome in outcomes])
    assert (circuit.stage is Stage.OPEN) == ("xxxxx" in "".join(outcomes))


def test_failed_canaries_double_the_wait_up_to_its_limit_and_each_sits_out_the_next_turn():
    circuit, waits = after(Circuit(), [FAILED] * 5), []
    for job in range(7):
        waits.append(circuit.wait)
        assert [BREAKER.cap(circuit.at(circuit.until + late)) for late in (-0.001, 0)] == [0, 1]
        now, delay = circuit.until, BREAKER.canary_delay(circuit)
        circuit = BREAKER.after(circuit, Verdict(job, True, True), now)
        assert now + delay > circuit.until
    assert (waits, circuit.canaries) == ([60, 120, 240, 480, 900, 900, 900], tuple(range(7)))


def test_a_good_canary_leads_through_recovery_to_closed():
    circuit = after(after(Circuit(), [FAILED] * 5), [Verdict(1, False, True)], now=60)
    assert [BREAKER.cap(circuit.at(now)) for now in (60, 179.9, 180)] == [2, 2, None]
    assert after(circuit, [FAILED] * 5, now=100) == Circuit(Stage.OPEN, until=160, wait=60, opened_at=0)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.floats(0, 500))))
def test_only_a_canary_moves_a_circuit_that_has_opened(stragglers):
    opened = circuit = after(Circuit(), [FAILED] * 5)
    for failed, now in sorted(stragglers, key=lambda straggler: straggler[1]):
        circuit = BREAKER.after(circuit, Verdict(1, failed, False), now)
        assert circuit == opened.at(now)
