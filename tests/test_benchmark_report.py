"""The arithmetic between the benchmarks' figures and their report. Nothing here is timed."""

from xml.etree import ElementTree

from benchmarks.chart import bar_chart
from benchmarks.report import markdown


def rounds(*rates):
    return [{"records": 1000, "jobs/s": rate} for rate in rates]


def test_targets_compare_medians_with_the_fastest_peer():
    results = {
        "copy": rounds(10_000),
        "awa": rounds(100, 200, 9000),
        "dbos": rounds(150),
        "nexjob-ordered": rounds(500, 600, 1000),
        "nexjob-unordered": rounds(800),
        "snapshot": [{"records": 1000, "jobs/s": 600, "of baseline": 0.5}],
    }
    lines = markdown(results, race=results).splitlines()
    assert "| `nexjob-ordered` | 1,000 | 600 | 500 to 1,000 | 3.00 | 6.0% |  |  |" in lines
    assert lines[-4:] == [
        "|---|---|---|---|",
        "| In key order, coroutines | 3 times the fastest peer | 3.00 times `awa` | met |",
        "| Unordered, coroutines | 4.5 times the fastest peer | 4.00 times `awa` | **missed** |",
        "| A snapshot held open | 60% of `nexjob-ordered` | 50.0% | **missed** |",
    ]


def test_the_peers_on_redis_get_ratios_of_their_own_and_set_no_target():
    stores = {"nexjob-redis": rounds(3000), "dramatiq": rounds(1500), "celery": rounds(300)}
    race = {"awa": rounds(200), "nexjob-ordered": rounds(6000)}
    text = markdown(race | stores, race, stores)
    assert "| `nexjob-redis` | 1,000 | 3,000 | one round | 2.00 | 10.00 | 0.50 |" in text
    assert "30.00 times `awa`" in text


def test_bars_are_in_proportion_and_longest_first():
    chart = ElementTree.fromstring(bar_chart({"a & b": 250, "nexjob": 1000}))
    _background, first, second = (float(it.get("width")) for it in chart.findall("{*}rect"))
    assert first == 4 * second
    assert [it.text for it in chart.findall("{*}text")][1:] == ["nexjob", "1,000", "a & b", "250"]
