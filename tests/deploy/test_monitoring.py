"""The alerts, Grafana's queries and KEDA's, by Prometheus's own tool and against a real process's metrics."""

import json
import re
import shutil
from collections import defaultdict

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from nexjob_core.admin.health import Severity
from tests.deploy.chart import EVERYTHING, render
from tests.deploy.tools import DEPLOY, ROOT
from tests.kafka.harness import send
from tests.servers.ports import LOOPBACK, free_port
from tests.servers.waiting import wait_until
from tests.support import wait_for_counts

ALERTS = DEPLOY / "prometheus/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
GRAFANA = json.loads((DEPLOY / "grafana/nexjob.json").read_text())
TARGETS = [target for panel in GRAFANA["panels"] for target in panel["targets"]]

ADDED_BY_PROMETHEUS = {"namespace"}

LAG, MESSAGES = "nexjob_binding_lag", "nexjob_binding_messages_total"
RUNS, BUSY, JUDGED = "nexjob_job_duration_milliseconds_count", "nexjob_workers_active", "nexjob_alerts"
CRITICAL, WARNING, NOTICE = (f"nexjob_alert kind=gap severity={each}" for each in Severity)
DUE, WAITING, SCHEDULED = (
    f"nexjob_queue_depth state={each}" for each in ("enqueued", "waiting", "scheduled")
)

# Two hours, a sample a minute, in promtool's notation. Each alert is looked at when they end.
ALERT_CASES = [
    ("NexJobCritical", True, {CRITICAL: "_x110 1x10", f"{CRITICAL} instance=2": "_x110 1x10"}),
    ("NexJobCritical", True, {CRITICAL: "1x118 stale", f"{CRITICAL} instance=2": "_x118 1x2"}),  # a rollout
    ("NexJobCritical", False, {CRITICAL: "_x119 1x1"}),
    ("NexJobCritical", False, {CRITICAL: "1x110 stale", WARNING: "1x120"}),
    ("NexJobWarning", True, {WARNING: "_x100 1x20"}),
    ("NexJobWarning", False, {WARNING: "_x110 1x10", NOTICE: "1x120"}),
    ("NexJobNotReporting", True, {JUDGED: "0x100 stale"}),
    ("NexJobNotReporting", False, {JUDGED: "0x100 stale", f"{JUDGED} instance=2": "_x100 0x20"}),
    ("NexJobBindingSilent", True, {MESSAGES: "0+5x55 275x64"}),
    ("NexJobBindingSilent", False, {MESSAGES: "0+5x70 350x49"}),
    ("NexJobBindingSilent", False, {MESSAGES: "0x120", f"{MESSAGES} instance=2": "0+1x120"}),
]

# The slots that KEDA asks for, given the gauges.
SCALING_CASES = [
    (0, {BUSY: 0, DUE: 0}),
    (42, {BUSY: 32, DUE: 10}),
    (96, {BUSY: 32, DUE: 100_000}),
    (74, {BUSY: 32, DUE: 10, f"{BUSY} instance=2": 32, f"{DUE} instance=2": 10}),
    (47, {BUSY: 32, DUE: 10, f"{DUE} queue=other": 5}),
    (5, {BUSY: 5, DUE: 0, WAITING: 100_000, SCHEDULED: 100_000}),
    (5, {BUSY: 5, DUE: 0, f"{DUE} app=other": 9, f"{DUE} namespace=other": 9, f"{BUSY} namespace=other": 9}),
    (0, {BUSY: 0, DUE: 100_000}),  # paused, or behind an open breaker
    (9, {BUSY: 3, DUE: 100_000}),  # throttled
    (5, {BUSY: 5}),  # the store is down
]

LABELS = {"namespace": "default", "app": "shop", "binding": "orders", "queue": "mail", "instance": "1"}


def series(values):
    """A key is a metric's name, and then any labels that differ from LABELS."""
    for key, samples in values.items():
        name, *own = key.split()
        labels = LABELS | dict(pair.split("=") for pair in own)
        selector = ",".join(f'{label}="{value}"' for label, value in labels.items())
        yield {"series": f"{name}{{{selector}}}", "values": str(samples)}


def written(path, content):
    path.write_text(yaml.safe_dump(content))
    return path


def keda_query(helm):
    return render(helm, EVERYTHING)["ScaledObject/shop-worker"]["spec"]["triggers"][0]["metadata"]["query"]


def test_each_alert_fires_when_it_should_and_only_then(promtool, tmp_path):
    assert {case[:2] for case in ALERT_CASES} == {
        (r["alert"], fires) for r in RULES for fires in (True, False)
    }
    tests = [
        {
            "name": f"{alert} with {values}",
            "interval": "1m",
            "input_series": list(series(values)),
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)',
                    "eval_time": "2h",
                    "exp_samples": [{"value": int(fires)}],
                }
            ],
        }
        for alert, fires, values in ALERT_CASES
    ]

    promtool("check", "rules", ALERTS)
    promtool("test", "rules", written(tmp_path / "cases.yaml", {"rule_files": [str(ALERTS)], "tests": tests}))


def test_keda_asks_for_workers_only_for_jobs_that_could_run(helm, promtool, tmp_path):
    query = keda_query(helm)
    tests = [
        {
            "name": str(values),
            "interval": "1m",
            "input_series": list(series(values)),
            "promql_expr_test": [{"expr": query, "exp_samples": [{"value": slots}]}],
        }
        for slots, values in SCALING_CASES
    ]

    promtool("test", "rules", written(tmp_path / "cases.yaml", {"tests": tests}))


def test_the_manuals_scrape_settings_are_valid(promtool, tmp_path):
    [settings] = re.findall("```yaml\n(.*?)```", (ROOT / "docs/guides/deploying.md").read_text(), re.DOTALL)
    (tmp_path / "prometheus.yaml").write_text(settings)
    shutil.copy(ALERTS, tmp_path)

    assert f"{len(RULES)} rules found" in promtool("check", "config", tmp_path / "prometheus.yaml")


def test_grafanas_queries_parse(promtool, tmp_path):
    queries = [target["expr"].replace("$__rate_interval", "5m") for target in TARGETS]
    rules = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(queries)]
    file = written(tmp_path / "queries.yaml", {"groups": [{"name": "grafana", "rules": rules}]})

    assert f"{len(queries)} rules found" in promtool("check", "rules", file)
    variables = {variable["name"] for variable in GRAFANA["templating"]["list"]}
    assert set(re.findall(r"\$\{?([a-z]+)", json.dumps(GRAFANA))) == variables


def test_every_metric_label_and_state_that_is_named_is_one_that_a_process_reports(
    helm, project, kafka, tmp_path
):
    topic, address = kafka.create_topic(partitions=1), f"{LOOPBACK}:{free_port()}"
    source = f"""
        from nexjob_connectors.kafka import Kafka
        from nexjob_triggers.kafka import KafkaTrigger

        app = App("shop")
        app.queue("mail", breaker=Breaker())

        @app.job(queue="mail")
        def record(body: str): ...

        app.bind(KafkaTrigger(app.connector("events", Kafka({kafka.servers!r})), {topic!r}), record)
    """
    app = project.write(source, f"sqlite:///{tmp_path}/jobs.db")
    send(kafka.servers, topic, ["order"])
    app.pause_queue("shop.default")  # so that there is an alert
    project.start("run", "shop:app", "--monitor", address)
    wait_for_counts(app, succeeded=1)
    reported = wait_until(
        lambda: {LAG, RUNS, "nexjob_alert"} <= (found := scrape(address)).keys() and found, what="the metrics"
    )

    for query, text in [
        *((rule["expr"], rule["annotations"]["summary"]) for rule in RULES),
        *((target["expr"], target["legendFormat"]) for target in TARGETS),
        *((v["query"], "") for v in GRAFANA["templating"]["list"] if v["type"] == "query"),
        (keda_query(helm), ""),
    ]:
        check_names(query, text, reported)


def scrape(address):
    """The values of each label of each metric."""
    reported = defaultdict(lambda: defaultdict(set))
    for family in text_string_to_metric_families(httpx.get(f"http://{address}/metrics", timeout=60).text):
        for sample in family.samples:
            for label, value in sample.labels.items():
                reported[sample.name][label].add(value)
    return dict(reported)


def check_names(query, text, reported):
    """`text` is what shows the result's labels to a reader."""
    selectors = re.findall(r"(nexjob_\w+)(?:\{(.*?)\})?", query)
    assert selectors, query
    for metric, matchers in selectors:
        assert metric in reported, query
        for label, pattern in re.findall(r'(\w+)=~?"(.*?)"', matchers):
            assert label in reported[metric].keys() | ADDED_BY_PROMETHEUS, query
            assert label != "state" or set(pattern.split("|")) <= reported[metric]["state"], query
    for labels, metric in re.findall(r"by \((.*?)\).*?(nexjob_\w+)", query, re.DOTALL):
        kept = set(labels.split(", "))
        assert kept <= reported[metric].keys() | ADDED_BY_PROMETHEUS, query
        assert set(re.findall(r"\{\{ ?(?:\$labels\.)?(\w+)", text)) <= kept, text
    for metric, label in re.findall(r"label_values\((\w+), (\w+)\)", query):
        assert label in reported[metric].keys() | ADDED_BY_PROMETHEUS, query
