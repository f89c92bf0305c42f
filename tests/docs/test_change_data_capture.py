"""Follows the guide's commands for trying it with no Kafka, with real processes."""

import subprocess

import psycopg

from tests.docs.pages import MANUAL
from tests.servers.ports import LOOPBACK, free_port
from tests.support import NEXJOB


def test_a_change_that_is_sent_by_hand_reaches_the_table(project, postgres_url):
    guide = MANUAL["change-data-capture"]
    [commands] = [block.text for block in guide.blocks("sh") if "nexjob send" in block.text]
    (project.folder / "replica.py").write_text(guide.blocks("python")[0].text)
    environment = project.environment | {
        "PATH": f"{NEXJOB.parent}:{project.environment['PATH']}",
        "DATABASE_URL": postgres_url,
        "KAFKA_SERVERS": f"{LOOPBACK}:{free_port()}",
    }
    environment.pop("NEXJOB_STORE", None)

    with psycopg.connect(postgres_url, autocommit=True) as database:
        database.execute(guide.blocks("sql")[0].text)
        subprocess.run(["sh", "-ec", commands], cwd=project.folder, env=environment, check=True, timeout=120)

        assert database.execute("table customers").fetchall() == [(1, "ann@example.com")]
