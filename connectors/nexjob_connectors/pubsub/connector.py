"""The connection to Google Cloud Pub/Sub: its project, endpoint, credentials and gRPC settings."""

import os
import re
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nexjob_connectors.pubsub.errors import NO_TOKEN, cause_and_cure, is_throttling, lacks_a_role
from nexjob_connectors.pubsub.metadata import routing
from nexjob_connectors.pubsub.publisher import PubSubPublisher
from nexjob_core.brokers import Destination, Publisher
from nexjob_core.brokers.connector import Connector
from nexjob_core.errors import BrokerError, ConfigError
from nexjob_core.support.plugins import needs_extra
from nexjob_core.support.text import did_you_mean

with needs_extra("pubsub"):
    import google.auth
    import grpc
    from google.auth.credentials import Credentials, with_scopes_if_required
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport.grpc import AuthMetadataPlugin
    from google.auth.transport.requests import Request
    from google.oauth2 import service_account
    from google.pubsub_v1 import ListSubscriptionsRequest
    from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

File = str | os.PathLike[str]

HOST = SubscriberGrpcTransport.DEFAULT_HOST
SCOPES = SubscriberGrpcTransport.AUTH_SCOPES
TIMEOUT = 10.0
TOPIC = r"(?:projects/([\w.:-]{1,100})/topics/)?((?!goog)[A-Za-z][\w.~+%-]{2,254})"

DEFAULTS = {"keepalive_time_ms": 30_000, "max_reconnect_backoff_ms": 5000, "primary_user_agent": "nexjob"}

# gRPC ignores a setting that it does not know, so those that may be passed are listed.
SETTINGS = {
    "default_authority": str,
    "enable_http_proxy": int,
    "http_proxy": str,
    "initial_reconnect_backoff_ms": int,
    "keepalive_time_ms": int,
    "keepalive_timeout_ms": int,
    "max_reconnect_backoff_ms": int,
    "primary_user_agent": str,
    "ssl_target_name_override": str,
}

FIXED = {
    "max_receive_message_length": (-1, "a large message would block the subscription"),
    "max_send_message_length": (-1, "acknowledgments go in large requests"),
    "max_metadata_size": (4 << 20, "a refusal lists every acknowledgment that failed"),
    "use_local_subchannel_pool": (1, "a new channel must not inherit a failed one's back-off"),
}


class PubSub(Connector):
    """Pub/Sub in one `project`.

    It logs in with a service account's `key_file`, with `credentials`, or else with the application default
    credentials. `emulator` is the `host:port` of one, reached without TLS or a login; with no `endpoint` it
    defaults to PUBSUB_EMULATOR_HOST. gRPC's channel settings go in `settings` or as keywords.
    """

    destinations = ("topic",)

    def __init__(
        self,
        project: str,
        *,
        key_file: File | None = None,
        credentials: Credentials | None = None,
        endpoint: str | None = None,
        ca_file: File | None = None,
        emulator: str | None = None,
        settings: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        # No error quotes a value, since a key is easily pasted into the wrong place.
        if not isinstance(project, str) or not re.fullmatch(r"[\w.:-]{1,100}", project):
            raise ConfigError("Pub/Sub's project must be a project's id, such as 'my-project'.")
        if not all(isinstance(file, str | os.PathLike | None) for file in (key_file, ca_file)):
            raise ConfigError("Pub/Sub's key_file and ca_file must be paths.")
        if key_file is not None and "PRIVATE KEY" in os.fspath(key_file):
            raise ConfigError("Pub/Sub's key_file must be the path of a key, not the key itself.")
        if not isinstance(credentials, Credentials | None):
            raise ConfigError("Pub/Sub's credentials must come from google.auth. For a path, use key_file.")
        if key_file is not None and credentials is not None:
            raise ConfigError("Give Pub/Sub a key_file or credentials, not both.")
        if emulator is not None and any(it is not None for it in (key_file, credentials, endpoint, ca_file)):
            raise ConfigError("Pub/Sub's emulator takes no key_file, credentials, endpoint or ca_file.")
        if emulator is None and endpoint is None:
            emulator = os.environ.get("PUBSUB_EMULATOR_HOST") or None
        self.project = project
        self.emulated = emulator is not None
        if self.emulated:
            self.endpoint = _address(emulator, "emulator (or PUBSUB_EMULATOR_HOST)")
        else:
            self.endpoint = _address(HOST if endpoint is None else endpoint, "endpoint")
        self._key_file, self._credentials, self._ca_file = key_file, credentials, ca_file
        self._options = _channel_options({} if settings is None else settings, keywords)

    def __repr__(self) -> str:
        return f"PubSub({self.project!r})"

    def topic(self, name: str) -> Destination:
        """A topic to publish to, given by its name, or by its full path in any project."""
        if not isinstance(name, str) or not (found := re.fullmatch(TOPIC, name, re.ASCII)):
            raise ConfigError(
                f"{name!r:.300} is not a Pub/Sub topic: a letter, and then 2 to 254 letters, digits or any "
                "of '._~+%-', not starting with goog."
            )
        return Destination(self, found[2] if found[1] == self.project else name)

    def publisher(self) -> Publisher:
        return PubSubPublisher(self)

    def channel(self) -> grpc.Channel:
        """A new channel, for the caller to close. The key is read each time, so it can be rotated."""
        if self.emulated:
            return grpc.insecure_channel(self.endpoint, self._options)
        login = grpc.metadata_call_credentials(_Login(self._find_credentials()))
        tls = grpc.ssl_channel_credentials(self._authorities())
        return grpc.secure_channel(
            self.endpoint, grpc.composite_channel_credentials(tls, login), self._options
        )

    def check(self) -> str:
        project = f"projects/{self.project}"
        with self.channel() as channel:
            ask = SubscriberGrpcTransport(channel=channel).list_subscriptions
            request = ListSubscriptionsRequest(project=project, page_size=1)
            try:
                ask(request, timeout=TIMEOUT, metadata=routing(project=project))  # type: ignore[call-arg]
            except grpc.RpcError as error:
                # A subscriber need not have this right or this quota, and either refusal proves the login.
                if not (lacks_a_role(error) or is_throttling(error)):
                    raise BrokerError(self.explain(error, project)) from None
        return (
            f"the emulator at {self.endpoint} answers" if self.emulated else f"logged in at {self.endpoint}"
        )

    def explain(self, error: grpc.RpcError, resource: str) -> str:
        """A call's error as a sentence, with a cure."""
        cause, cure = cause_and_cure(error)
        return f"{resource} at {self.endpoint} cannot be used ({cause}). {cure}".rstrip()

    def _find_credentials(self) -> Credentials:
        found = self._credentials
        if self._key_file is not None:
            try:
                found = service_account.Credentials.from_service_account_file(self._key_file)
            except OSError as error:
                raise BrokerError(f"Pub/Sub's key_file cannot be read: {error.strerror}.") from None
            except (ValueError, TypeError, AttributeError):
                raise BrokerError(
                    "Pub/Sub's key_file is not a service account's key in JSON. "
                    "Name any other kind of credentials in GOOGLE_APPLICATION_CREDENTIALS."
                ) from None
        elif found is None:
            try:
                found, _ = google.auth.default(default_scopes=SCOPES)
            except GoogleAuthError:
                raise BrokerError(
                    "Pub/Sub has no usable application default credentials. Give it a key_file, check "
                    "GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login"
                ) from None
        scoped: Credentials = with_scopes_if_required(found, None, default_scopes=SCOPES)
        return scoped

    def _authorities(self) -> bytes | None:
        try:
            return None if self._ca_file is None else Path(self._ca_file).read_bytes()
        except OSError as error:
            raise BrokerError(f"Pub/Sub's ca_file cannot be read: {error.strerror}.") from None


class _Login(grpc.AuthMetadataPlugin):
    """Fails the call when no token can be had. Left to gRPC, that logs a traceback on every try."""

    def __init__(self, credentials: Credentials) -> None:
        self._plugin = AuthMetadataPlugin(credentials, Request(), default_host=HOST)
        # gRPC asks on a thread for each call, and google-auth's refreshes break one another.
        self._turn = threading.Lock()

    def __call__(self, context: grpc.AuthMetadataContext, callback: grpc.AuthMetadataPluginCallback) -> None:
        try:
            with self._turn:
                self._plugin(context, callback)
        except GoogleAuthError as error:
            # Without the addresses of objects, a lasting fault reads the same each time.
            cause = re.sub(r" at 0x\w+", "", str(error.args[0] if error.args else error))
            callback((), BrokerError(f"{NO_TOKEN}: {cause}"))


def _address(address: object, what: str) -> str:
    if not isinstance(address, str) or not re.fullmatch(r"([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?", address):
        raise ConfigError(f"Pub/Sub's {what} must be a host or host:port, with no scheme or path.")
    return address


def _channel_options(settings: Mapping[str, Any], keywords: Mapping[str, Any]) -> list[tuple[str, Any]]:
    if not isinstance(settings, Mapping):
        raise ConfigError("Pub/Sub's settings must be a mapping, such as {'keepalive_time_ms': 60000}.")
    chosen: dict[str, Any] = {}
    for key, value in [*settings.items(), *keywords.items()]:
        name = str(key).removeprefix("grpc.")
        if name in FIXED:
            raise ConfigError(f"The Pub/Sub setting {name} cannot be set: {FIXED[name][1]}.")
        if name not in SETTINGS:
            choices = [*SETTINGS, "key_file", "credentials", "endpoint", "ca_file", "emulator"]
            raise ConfigError(f"Pub/Sub has no setting {name!r}. {did_you_mean(name, choices)}")
        if name in chosen:
            raise ConfigError(f"The Pub/Sub setting {name} is given twice. Keep one.")
        if not isinstance(value, SETTINGS[name]) or (isinstance(value, int) and not 0 <= value < 2**31):
            kind = "text" if SETTINGS[name] is str else f"a whole number from 0 to {2**31 - 1}"
            raise ConfigError(f"The Pub/Sub setting {name} must be {kind}.")
        chosen[name] = value
    fixed = {name: value for name, (value, _) in FIXED.items()}
    return [(f"grpc.{name}", value) for name, value in (DEFAULTS | chosen | fixed).items()]
