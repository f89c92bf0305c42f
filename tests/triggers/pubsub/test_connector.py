import json
from pathlib import Path

import pytest
from google.oauth2.credentials import Credentials

from nexjob_connectors.pubsub import PubSub
from nexjob_core.errors import BrokerError, ConfigError
from nexjob_triggers.pubsub import PubSubTrigger
from tests.servers.ports import LOOPBACK, free_port
from tests.servers.pubsub_front import ADMINISTRATIVE, CONSUME, DISABLED_API


def test_default_credentials_with_only_the_subscriber_role_are_enough(shop, front, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", front.key_file)
    front.permissions = {CONSUME}
    connector = shop.connector(key_file=None)
    shop.send_numbers(range(3))
    app = shop.bind(connector)
    assert "logged in" in connector.check()
    assert "may be consumed" in shop.trigger.check(None)
    assert not front.deliveries
    with app.running():
        assert shop.wait_for_numbers(3) == [0, 1, 2]
        shop.wait_for_acks()


def test_an_account_without_the_role_fails_until_it_is_granted(shop, front):
    front.permissions = set()
    shop.send_numbers([0])
    with shop.bind().running() as runtime:
        assert "PERMISSION_DENIED" in shop.wait_for_state(runtime, phase="failing").reason
        with pytest.raises(BrokerError, match=r"grant roles/pubsub\.subscriber"):
            shop.trigger.check(None)
        front.permissions = {CONSUME}
        assert shop.wait_for_numbers(1) == [0]


def test_a_disabled_api_is_not_taken_for_a_role_that_is_not_needed(shop, front):
    front.refusals = dict.fromkeys(ADMINISTRATIVE, DISABLED_API)
    with pytest.raises(BrokerError, match=r"SERVICE_DISABLED.*Enable the Pub/Sub API"):
        shop.connector().check()


def test_a_push_subscription_is_refused(shop):
    shop.subscribe(push_config={"push_endpoint": f"http://{LOOPBACK}:{free_port()}/"})
    shop.bind()
    with pytest.raises(BrokerError, match="Use a pull subscription"):
        shop.trigger.check(None)


def test_a_login_that_fails_names_the_cause_and_no_secret(shop, front, tmp_path, monkeypatch, caplog):
    def cause(**settings):
        with pytest.raises(BrokerError) as raised:
            shop.connector(**settings).check()
        assert "s3cret" not in str(raised.value)
        return str(raised.value)

    broken = tmp_path / "broken.json"
    broken.write_text(json.dumps(json.loads(Path(front.key_file).read_text()) | {"private_key": "s3cret"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(broken))
    nowhere = f"http://{LOOPBACK}:{free_port()}/token"
    user = Credentials(None, "s3cret", token_uri=nowhere, client_id="id", client_secret="s3cret")

    assert "UNAUTHENTICATED" in cause(key_file=front.write_key("revoked"))
    assert "cannot be read" in cause(key_file=tmp_path / "s3cret")
    assert "not a service account's key" in cause(key_file=broken)
    assert "no usable application default credentials" in cause(key_file=None)
    assert "no access token" in cause(key_file=None, credentials=user)
    assert "Check the endpoint" in cause(ca_file=None)
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"project": "projects/shop"}, "a project's id"),
        ({"key_file": '{"private_key": "-----BEGIN PRIVATE KEY-----s3cret"}'}, "not the key itself"),
        ({"credentials": "s3cret"}, "use key_file"),
        ({"endpoint": "https://me:s3cret@localhost"}, "no scheme"),
        ({"emulator": "localhost:1", "key_file": "key.json"}, "takes no key_file"),
        ({"keyfile": "s3cret"}, "Did you mean 'key_file'"),
        ({"settings": {"grpc.max_receive_message_length": 10}}, "would block the subscription"),
        ({"keepalive_time_ms": "s3cret"}, "whole number"),
        ({"keepalive_time_ms": 1, "settings": {"keepalive_time_ms": 2}}, "given twice"),
    ],
)
def test_a_bad_connector_is_refused(settings, words):
    with pytest.raises(ConfigError, match=words) as raised:
        PubSub(**{"project": "shop"} | settings)
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"subscription": "a b"}, "not a Pub/Sub subscription"),
        ({"subscription": "projects/other/subscriptions/orders"}, "connector for the project other"),
        ({"ack_deadline": 5}, "from 10 to 600"),
        ({"caught_up_after": 0}, "from 1 to 60"),
        ({"prefetch": 0}, "prefetch must be"),
    ],
)
def test_a_bad_trigger_is_refused(settings, words):
    with pytest.raises(ConfigError, match=words):
        PubSubTrigger(PubSub("shop", emulator="localhost:1"), **{"subscription": "orders"} | settings)


def test_a_full_path_is_the_same_source_as_its_name():
    connector = PubSub("shop", emulator="localhost:1")
    assert PubSubTrigger(connector, "projects/shop/subscriptions/orders").sources == ("orders",)
