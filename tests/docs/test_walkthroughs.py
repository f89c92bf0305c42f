"""Follows the manual's step-by-step instructions, with real processes and a real Kafka client."""

import subprocess
from contextlib import ExitStack

from confluent_kafka import Producer

from tests.docs.pages import MANUAL
from tests.docs.reading import Reading
from tests.kafka.harness import send
from tests.servers.ports import LOOPBACK, free_port
from tests.servers.waiting import wait_until
from tests.support import NEXJOB, counts


def test_the_readme_runs_a_first_job_with_no_broker(project):
    readme = MANUAL["README"]
    program = readme.blocks("python")[0].text
    [commands] = [block.text for block in readme.blocks("sh") if "nexjob send" in block.text]
    assert "localhost:9092" in program
    (project.folder / "shop.py").write_text(program.replace("localhost:9092", f"{LOOPBACK}:{free_port()}"))
    environment = project.environment | {"PATH": f"{NEXJOB.parent}:{project.environment['PATH']}"}

    done = subprocess.run(
        ["sh", "-ec", commands],
        cwd=project.folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert done.returncode == 0, done.stderr
    assert '{"id": 17}\n' in done.stdout


def test_the_readmes_program_runs_a_record_from_kafka(project, kafka):
    topic = kafka.create_topic()
    program = MANUAL["README"].blocks("python")[0].text
    (project.folder / "shop.py").write_text(
        program.replace("localhost:9092", kafka.servers).replace('"orders"', repr(topic))
    )
    send(kafka.servers, topic, [{"value": "<order/>"}])

    assert "<order/>\n" in project.run("run", "shop:app", "--drain").stdout


def test_deployments_share_out_partitions_and_hand_one_over(tmp_path, monkeypatch, capsys):
    cluster = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = cluster.list_topics(timeout=60).brokers.values()
    servers = f"{broker.host}:{broker.port}"
    monkeypatch.setenv("KAFKA_SERVERS", servers)

    def produce(round):
        send(servers, "orders", [{"value": f"{round}-{n}", "partition": n} for n in range(4)])

    def deploy(database, partitions, until_succeeded):
        monkeypatch.setenv("DATABASE_URL", f"sqlite:///{tmp_path}/{database}.db")
        monkeypatch.setenv("PARTITIONS", partitions)
        with ExitStack() as closing:
            page = Reading(MANUAL["scaling"], closing)
            page.store = None
            page.run()
            with page["app"].running(concurrency=1):
                wait_until(lambda: counts(page["app"]).get("succeeded", 0) >= until_succeeded)
            assert counts(page["app"]) == {"succeeded": until_succeeded}
        return sorted(capsys.readouterr().out.split())

    produce("old")
    assert deploy("a", "0,1", until_succeeded=2) == ["old-0", "old-1"]
    assert deploy("b", "2,3", until_succeeded=2) == ["old-2", "old-3"]
    produce("new")
    assert deploy("a", "0", until_succeeded=3) == ["new-0"]
    assert deploy("b", "1,2,3", until_succeeded=5) == ["new-1", "new-2", "new-3"]
