import json
import sys

import pytest

from nexjob_core import ConfigError
from nexjob_core.cli.target import load_apps
from nexjob_core.errors import MissingExtra
from nexjob_core.fleet.processes import live_processes
from tests.servers.waiting import wait_until
from tests.support import all_jobs, counts, wait_for_counts

FILE = """\
app = "shop"
store = "${DATABASE_URL}"
module = "shop"

[connectors.events]
type = "kafka"
servers = "${KAFKA_SERVERS}"

[[bindings]]
connector = "events"
topic = "orders"
job = "record"
max_backlog = "${BACKLOG:-500}"

[[bindings]]
connector = "events"
topics = ["refunds", "returns"]
job = ["record", "audit"]
queue = "slow"
ordered = false
"""

SHOP = """
app = App("shop")

@app.job(queue="orders", priority=3)
def record(body: str):
    note(repr(body))

@app.job
def audit(message: Message):
    note(message.key, message.header("by"))
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABASE_URL", "sqlite:///jobs.db")
    monkeypatch.setenv("KAFKA_SERVERS", "127.0.0.1:1")

    def load(content, **needs):
        (tmp_path / "nexjob.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_apps("nexjob.toml", **{"brokers": True} | needs)

    return load


@pytest.mark.parametrize("saved", [FILE, "\ufeff" + FILE.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_a_file_declares_bindings_with_variables_filled_in(load, saved):
    (app,) = load(saved)
    orders, refunds = app.bindings.values()
    assert (app.name, app.opener.url, app.connectors["events"].servers) == (
        "shop",
        "sqlite:///jobs.db",
        "127.0.0.1:1",
    )
    assert (orders.name, orders.jobs, orders.max_backlog, orders.ordered) == (
        "orders",
        ("record",),
        500,
        True,
    )
    assert (refunds.trigger.sources, refunds.jobs) == (("refunds", "returns"), ("record", "audit"))
    assert (refunds.queue, refunds.ordered) == ("slow", False)


def test_a_variables_value_stays_text_and_a_dollar_can_be_written(load, monkeypatch):
    monkeypatch.setenv("JOB", 'a"\\ ${B} # c')
    (app,) = load(FILE.replace('job = "record"', 'job = "${JOB} $${C} $d"'))
    assert app.bindings["orders"].jobs == ('a"\\ ${B} # c ${C} $d',)


@pytest.mark.parametrize(
    ("right", "wrong", "told"),
    [
        ("store =", "stor =", r"line 2: There is no key 'stor' here\. Did you mean 'store'"),
        ("[connectors.", "[connector.", r"line 5: .*Did you mean 'connectors'"),
        ('"kafka"', '"kafak"', r"line 6 \(connectors.events\): .*Did you mean 'kafka'"),
        ("type =", "typ =", r"line 6 \(connectors.events\): .*Did you mean 'type'"),
        ("servers =", "server =", r"line 7 \(connectors.events\): .*Did you mean 'servers'"),
        ("servers =", "linger_ms = 5\nservers =", r"line 7 .*go in the table `settings`"),
        (
            "KAFKA_SERVERS",
            "KAFKA",
            r"line 7 .*servers needs the environment variable KAFKA, which is not set",
        ),
        ("{KAFKA_SERVERS}", "{KAFKA_SERVERS", r"line 7 .*write a variable as"),
        ('connector = "events"', 'connector = "event"', r"line 10 \(bindings\): .*Did you mean 'events'"),
        ('topic = "orders"\n', "", r"line 9 \(bindings\): topic is missing"),
        ("max_backlog", "max_backlg", r"line 13 .*Did you mean 'max_backlog'"),
        (":-500", ":-many", r"line 13 .*max_backlog must be a whole number"),
        ("ordered = false", 'ordered = "false"', r"line 20 .*Leave out the quotes"),
        ("ordered = false", 'tombstones = "drop"', r"line 20 .*must be 'deliver' or 'skip'"),
        ("ordered = false", 'start = "erliest"', r"line 20 .*start must be 'earliest'"),
        ('"refunds"', '"orders"', r"line 15 .*orders is already bound"),
        ("ordered = false", "ordered = no", r"not valid TOML: .*line 20"),
    ],
)
def test_a_mistake_is_refused_with_its_place_and_the_nearest_valid_name(load, right, wrong, told):
    with pytest.raises(ConfigError, match=f"^nexjob.toml.*{told}"):
        load(FILE.replace(right, wrong, 1))


def test_a_mistake_about_the_module_is_placed_and_has_its_cure(load, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "twofold.py").write_text(
        "from nexjob_connectors.kafka import Kafka\nfrom nexjob_core import App\napp = App('shop')\n"
        "app.connector('events', Kafka('127.0.0.1:1'))\napp.job(name='record')(lambda body: None)\n"
    )
    with pytest.raises(ConfigError, match=r"line 3: There is no module twofld .* mean 'twofold'"):
        load(FILE.replace('module = "shop"', 'module = "twofld"'), code=True)
    with pytest.raises(ConfigError, match=r"line 5 .*named events too\. Declare it .* in only one"):
        load(FILE.replace('module = "shop"', 'module = "twofold"'), code=True)


def test_a_missing_extra_is_placed_once(load, monkeypatch):
    def missing(kind, name):
        raise MissingExtra("Install it.")

    monkeypatch.setattr("nexjob_core.bindings_file.build.load_plugin", missing)
    with pytest.raises(MissingExtra, match=r"^nexjob.toml, line 5 \(connectors.events\): Install it.$"):
        load(FILE)
    assert not load(FILE, brokers=False)[0].bindings


def test_a_file_in_another_encoding_is_refused_with_the_cure(load):
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        load(FILE.encode("utf-16"))


def test_a_bad_value_is_not_quoted_since_it_may_be_a_secret(load):
    with pytest.raises(ConfigError, match="password must be text") as refused:
        load(FILE.replace('type = "kafka"', 'type = "kafka"\npassword = 31415926'))
    assert "31415926" not in str(refused.value)


def test_a_process_needs_only_the_secrets_of_what_it_runs(load):
    more = '[connectors.other]\ntype="kafka"\nservers="${UNSET}"\n'
    more += '[[bindings]]\nconnector="other"\ntopic="t"\njob="j"'
    assert list(load(FILE + more, only=["orders"])[0].bindings) == ["orders"]
    assert len(load(FILE + more, brokers=False)[0].bindings) == 2
    with pytest.raises(ConfigError, match="UNSET"):
        load(FILE + more)
    with pytest.raises(ConfigError, match="Did you mean 'orders'"):
        load(FILE, only=["order"])


@pytest.fixture
def shop(project, tmp_path):
    url = f"sqlite:///{tmp_path}/jobs.db"
    app = project.write(SHOP, url)
    del project.environment["NEXJOB_STORE"]
    project.environment |= {"DATABASE_URL": url, "KAFKA_SERVERS": "127.0.0.1:1"}
    (project.folder / "nexjob.toml").write_text(FILE)
    return app


def test_send_feeds_a_file_to_a_binding_and_the_same_file_serves_the_worker(project, shop):
    (project.folder / "orders.csv").write_bytes(b"\xef\xbb\xbfa,b\r\n\r\n1,2\r\n")
    assert "Stored job" in project.run("send", "nexjob.toml", "orders", "orders.csv", "--key", "k").stdout
    project.run("send", "nexjob.toml", "orders", "orders.csv", "--key", "k", "--lines")
    project.run("worker", "nexjob.toml", "--drain")
    assert project.notes() == [repr("\ufeffa,b\r\n\r\n1,2\r\n"), "'a,b'", "'1,2'"]
    sent = project.run(
        "send", "nexjob.toml", "refunds,returns", "-", "--key", "k", "--header", "by=me", input="x"
    )
    project.run("worker", "nexjob.toml", "--drain")
    assert (sent.stdout, sorted(project.notes()[3:])) == ("Stored 2 jobs.\n", ["'x'", "b'k' b'me'"])


@pytest.mark.parametrize(
    ("right", "wrong", "told"),
    [
        (
            'job = "record"',
            'job = "recrod"',
            "line 12 (bindings): shop has no job 'recrod'. Did you mean 'record'?",
        ),
        ('module = "shop"', "", "name the module that declares them"),
        ('app = "shop"', 'app = "store"', "The module's app is named 'shop'"),
    ],
)
def test_running_jobs_needs_a_module_that_agrees_with_the_file(project, shop, right, wrong, told):
    (project.folder / "nexjob.toml").write_text(FILE.replace(right, wrong))
    assert told in project.run("run", "nexjob.toml", status=1).stderr


def test_one_process_with_no_code_runs_a_mix_and_one_failure_stops_no_other(project, shop, kafka, make_app):
    orders, loans = kafka.create_topic(), kafka.create_topic()
    (project.folder / "nexjob.toml").write_text(
        FILE.replace('topic = "orders"', f'topic = "{orders}"')
        + f'[[bindings]]\napp = "bank"\nconnector = "events"\ntopic = "{loans}"\njob = "lend"\n'
    )
    project.environment["KAFKA_SERVERS"] = kafka.servers
    project.run("worker", "nexjob.toml", "--drain")  # declares the jobs' queues and priorities
    (project.folder / "shop.py").unlink()
    for topic in (orders, loans):
        kafka.produce_with_java(topic, [("k", "v")])

    trigger, bank = project.start("trigger", "nexjob.toml"), make_app(shop.opener.url, "bank")
    wait_for_counts(shop, enqueued=1)
    wait_for_counts(bank, enqueued=1)
    assert [(job.queue, job.priority) for job in all_jobs(shop)] == [("orders", 3)]

    def states():
        found = json.loads(project.run("status", "nexjob.toml", "--json").stdout)["bindings"]
        return {binding["name"]: binding["state"] for binding in found}

    wait_until(lambda: states() == {orders: "receiving", "refunds,returns": "failing"})
    assert trigger.stop() == 0
    project.run("trigger", "nexjob.toml", "--only", orders, "--drain")
    assert counts(shop) == {"enqueued": 1}


def test_a_second_process_that_would_split_a_topic_between_other_jobs_is_refused(project, shop, kafka):
    topic = kafka.create_topic()
    for name, job in (("first", "record"), ("second", "audit")):
        text = FILE.replace('topic = "orders"\njob = "record"', f'topic = "{topic}"\njob = "{job}"')
        (project.folder / f"{name}.toml").write_text(text)
    project.environment["KAFKA_SERVERS"] = kafka.servers
    first = project.start("trigger", "first.toml", "--only", topic)
    wait_until(lambda: live_processes(shop.store, shop.name))
    second = project.start("trigger", "second.toml", "--only", topic)
    second.wait_for_output(f"already binds {topic} to record")
    assert first.stop() == 0
    second.wait_for_output("is receiving")


def test_the_doctor_finds_a_missing_topic_and_a_job_that_nobody_declares(project, shop, kafka):
    topic = kafka.create_topic()
    project.environment["KAFKA_SERVERS"] = kafka.servers
    project.run("worker", "nexjob.toml", "--drain")
    text = FILE.replace('module = "shop"', "").replace('"orders"', f'"{topic}"').replace('"audit"', '"audti"')
    (project.folder / "nexjob.toml").write_text(text)
    lines = project.run("doctor", "nexjob.toml", "--setup-only", status=1).stdout.splitlines()
    assert [line.split(":")[0].split() for line in lines[:-1]] == [
        ["ok", "store"],
        ["ok", "connector", "events"],
        ["ok", "binding", topic],
        ["PROBLEM", "binding", "refunds,returns"],
        ["ok", "job", "record"],
        ["PROBLEM", "job", "audti"],
    ]
    assert lines[-2].endswith("Did you mean 'audit'?")
