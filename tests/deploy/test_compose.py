import json
import os
import secrets
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from nexjob_core import App
from tests.deploy.image import Image
from tests.deploy.stack import PASSWORD
from tests.deploy.tools import DEPLOY
from tests.servers.ports import LOOPBACK

CONFIG = ["--file", DEPLOY / "compose.yaml", "--env-file", os.devnull, "config"]
PASSWORDS = {"POSTGRES_PASSWORD": PASSWORD, "DASHBOARD_PASSWORD": PASSWORD}


def services_of(compose, **variables):
    return json.loads(compose(*CONFIG, "--format=json", **PASSWORDS | variables))["services"]


def test_every_service_is_confined_and_reached_only_from_this_machine(compose):
    assert compose(*CONFIG, "--quiet", **PASSWORDS) == ""
    services = services_of(compose)

    for service in services.values():
        assert service["read_only"]
        assert service["cap_drop"] == ["ALL"]
        assert "build" in service or service["user"] != "root"
        assert all(port["host_ip"] == LOOPBACK for port in service.get("ports", []))
    for name in ("trigger", "worker"):
        assert (
            int(services[name]["stop_grace_period"].removesuffix("s")) > App("shop").settings.shutdown_timeout
        )


@pytest.mark.parametrize("missing", PASSWORDS)
def test_there_is_no_default_password(compose, missing):
    with pytest.raises(RuntimeError, match=f"{missing}.*choose a password"):
        services_of(compose, **{missing: ""})


@pytest.mark.thorough
def test_kafka_accepts_its_settings_and_makes_the_topic(compose, kafka, tmp_path):
    services = services_of(compose)
    for name in ("log4j2.yaml", "tools-log4j2.yaml", "server.properties"):
        (tmp_path / name).touch()
    (tmp_path / "final").mkdir()
    folders = {"default": tmp_path, "mounted": tmp_path / "none", "final": tmp_path / "final"}
    own = {"KAFKA_LOG_DIRS": str(tmp_path / "data"), "CLUSTER_ID": "A" * 21 + "Q"}

    # What the image runs first. It checks the settings and formats the storage, and listens on nothing.
    arguments = [f"--{kind}-configs-dir={folder}" for kind, folder in folders.items()]
    kafka.run_tool(
        "kafka.docker.KafkaDockerWrapper", "setup", *arguments, env=services["kafka"]["environment"] | own
    )
    assert (tmp_path / "data/meta.properties").exists()

    address = services["trigger"]["environment"]["KAFKA_SERVERS"]
    assert f"//{address}," in (tmp_path / "final/server.properties").read_text()
    ours = {address: kafka.servers, "orders": f"orders-{secrets.token_hex(6)}"}
    script, *arguments = (ours.get(word, word) for word in services["topic"]["command"])
    assert Path(script).name == "kafka-topics.sh"
    assert "Created topic" in kafka.run_tool("org.apache.kafka.tools.TopicCommand", *arguments)


@pytest.mark.thorough
@pytest.mark.timeout(400)
def test_the_services_commands_run_in_what_the_dockerfile_installs(compose, stack, tmp_path):
    image = Image(tmp_path / "image")
    assert int(image.user.partition(":")[0]) > 0
    database = urlsplit(stack.settings["NEXJOB_STORE"])
    services = services_of(compose, POSTGRES_PASSWORD=unquote(database.password or "unused"))
    user = services["postgres"]["environment"]["POSTGRES_USER"]
    no_password = database.geturl().replace(f":{database.password}@", "@")
    stack.folder = image.folder

    def launching(name):
        own = services[name]["environment"]
        assert own["NEXJOB_STORE"] == f"postgresql://{user}@postgres/{user}"
        environment = image.environment | own | stack.settings | {"NEXJOB_STORE": no_password}
        return image.entrypoint + services[name]["command"], environment

    stack.migrate(*launching("migrate"))
    started = {name: stack.start(name, *launching(name)) for name in ("trigger", "worker", "dashboard")}
    for name, service in started.items():
        service.wait_for(*service.ports, "/readyz")
        service.execute(services[name]["healthcheck"]["test"][1:])
    assert "nexjob_workers_total" in started["worker"].get(9464, "/metrics").text
    stack.check_from_a_record_to_the_dashboard_and_stop()
