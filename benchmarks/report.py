"""Markdown from the results: for each name, a dict of figures a round."""

from statistics import median

HEADLINE = "nexjob"
BASELINE = "empty"
# The peers keep each job in PostgreSQL, as NexJob does. What stores nothing is shown, but is no peer.
PEERS = ("pgqueuer-100", "pgqueuer-1000", "awa", "dbos", "procrastinate")
REDIS_PEERS = ("dramatiq", "celery")
GROWTH = ["worker early MB", "worker late MB", "intake early MB", "intake late MB"]
RATE_HEADINGS = ["Records", "Median jobs/s", "Range"]
COSTS = [
    "PostgreSQL µs",
    "MySQL µs",
    "Redis µs",
    "MongoDB µs",
    "worker µs",
    "intake µs",
    "Kafka µs",
    "WAL bytes",
    "worker MB",
    "intake MB",
]


def medians(results):
    return {
        name: {figure: median(each[figure] for each in rounds) for figure in rounds[0]}
        for name, rounds in results.items()
    }


def line(figures):
    shown = ["records", "jobs/s", *COSTS] if "jobs/s" in figures else figures
    return ", ".join(f"{_number(figures[figure])} {figure}" for figure in shown if figure in figures)


def markdown(results, race, stores, against):
    """`race` and `stores` have the names of those groups. `against` gives each comparison its yardstick."""
    middle = medians(results)
    drains = [name for name in results if "jobs/s" in middle[name]]
    tables = [
        _race([name for name in drains if name in race], results),
        _stores([name for name in drains if name in stores], results),
        _comparisons([name for name in drains if name not in {*race, *stores}], results, against),
        _figures("CPU and WAL a job; peak memory", COSTS, drains, middle),
        _figures("Memory", GROWTH, [name for name in drains if "baseline jobs/s" in middle[name]], middle),
        _table(
            ["Trial", "Rounds", "Medians"],
            [
                [f"`{name}`", str(len(results[name])), line(middle[name])]
                for name in results
                if name not in drains
            ],
            align="---",
        ),
    ]
    return "\n\n".join(filter(None, tables))


def _race(names, results):
    middle = medians(results)
    fastest_peer = max((middle[name]["jobs/s"] for name in PEERS if name in middle), default=None)
    return _table(
        ["Contestant", *RATE_HEADINGS, "Times fastest peer", "Result writes"],
        [
            [
                *_rate_cells(name, results),
                _ratio(middle[name]["jobs/s"], fastest_peer),
                _number(middle[name].get("result writes")),
            ]
            for name in names
        ],
    )


def _comparisons(names, results, against):
    middle, rows = medians(results), []
    for name in names:
        figures = middle[name]
        if "baseline jobs/s" in figures:
            yardstick, rate = BASELINE, figures["baseline jobs/s"]
        else:
            yardstick = against.get(name)
            rate = middle.get(yardstick, {}).get("jobs/s")
        rows.append(
            [*_rate_cells(name, results), _ratio(figures["jobs/s"], rate), f"`{yardstick}`" if rate else ""]
        )
    return _table(["Trial", *RATE_HEADINGS, "Times", "Against"], rows)


def _figures(heading, wanted, names, middle):
    shown = [figure for figure in wanted if any(figure in middle[name] for name in names)]
    rows = [[f"`{name}`", *(_number(middle[name].get(figure)) for figure in shown)] for name in names]
    return _table([heading, *shown], rows)


def _ratio(rate, other):
    return f"{rate / other:.2f}" if other else ""


def _stores(names, results):
    rates = {name: figures.get("jobs/s") for name, figures in medians(results).items()}
    others = [other for other in (*REDIS_PEERS, HEADLINE) if other in rates]
    return _table(
        ["Other stores", *RATE_HEADINGS, *(f"Times `{other}`" for other in others)],
        [
            [*_rate_cells(name, results), *(f"{rates[name] / rates[it]:.2f}" for it in others)]
            for name in names
        ],
    )


def _rate_cells(name, results):
    rates = [each["jobs/s"] for each in results[name]]
    return [
        f"`{name}`",
        f"{results[name][0]['records']:,.0f}",
        f"{median(rates):,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f}" if len(rates) > 1 else "one round",
    ]


def _table(headings, rows, align="---:"):
    if not rows:
        return ""
    first, *rest = (f"| {' | '.join(cells)} |" for cells in [headings, *rows])
    return "\n".join([first, f"|---|{f'{align}|' * (len(headings) - 1)}", *rest])


def _number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.1f}"
