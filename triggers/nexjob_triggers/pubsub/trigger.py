"""What a user declares: which subscription to pull, and how much to take ahead."""

import re
from contextlib import closing

from nexjob_connectors.pubsub import PubSub
from nexjob_core.brokers import Source, SourceContext, Trigger
from nexjob_core.errors import BrokerError, ConfigError
from nexjob_core.support import validation
from nexjob_core.support.durations import Duration, seconds
from nexjob_triggers.pubsub.source import PubSubSource
from nexjob_triggers.pubsub.subscription import Subscription


class PubSubTrigger(Trigger):
    """Pulls one subscription of the connector's project, given by its name or its full path.

    It takes up to `prefetch` messages ahead, and renews their `ack_deadline` until they are stored. Pub/Sub
    does not tell how many remain, so the trigger is caught up once none has come for `caught_up_after`.
    """

    connector: PubSub

    def __init__(
        self,
        connector: PubSub,
        subscription: str,
        *,
        prefetch: int = 5000,
        ack_deadline: Duration = 60,
        caught_up_after: Duration = 10,
    ) -> None:
        if not isinstance(connector, PubSub):
            raise ConfigError(f"A PubSubTrigger needs a PubSub connector, not a {type(connector).__name__}.")
        self.connector = connector
        self.subscription = _subscription_name(subscription, connector.project)
        self.sources = (self.subscription,)
        self.prefetch = validation.whole(prefetch, "prefetch", 1, 100_000)
        self.ack_deadline = int(_between(ack_deadline, "ack_deadline", 10, 600))
        # Google replaces its streams every so often, and the silence is counted anew on each.
        self.caught_up_after = _between(caught_up_after, "caught_up_after", 1, 60)

    def __repr__(self) -> str:
        return f"PubSubTrigger({self.connector!r}, {self.subscription!r})"

    def open(self, context: SourceContext) -> Source:
        subscription = Subscription(self.connector, self.subscription)
        return PubSubSource(subscription, self.prefetch, self.ack_deadline, self.caught_up_after)

    def check(self, context: SourceContext) -> str:
        with closing(Subscription(self.connector, self.subscription)) as subscription:
            found = subscription.describe()
            # The emulator has no access control to ask.
            if not self.connector.emulated and not subscription.may_consume():
                raise BrokerError(
                    f"This account is not allowed to consume {subscription.path}. Check that it exists, "
                    "and grant roles/pubsub.subscriber on it."
                )
        if found is None:
            return "it may be consumed; to show its settings here, grant roles/pubsub.viewer"
        traits = [
            "ordered by key" if found.enable_message_ordering else "not ordered",
            "exactly-once delivery" if found.enable_exactly_once_delivery else "at-least-once delivery",
        ]
        return f"it takes from {found.topic}; {', '.join(traits)}"


def _subscription_name(subscription: str, project: str) -> str:
    pattern = r"(?:projects/([^/]+)/subscriptions/)?([A-Za-z][A-Za-z0-9._~+%-]{2,254})"
    if not isinstance(subscription, str) or not (found := re.fullmatch(pattern, subscription)):
        raise ConfigError(
            f"{subscription!r:.300} is not a Pub/Sub subscription: a letter, and then 2 to 254 letters, "
            "digits or any of '._~+%-'."
        )
    if found[1] not in (None, project):
        raise ConfigError(
            f"The subscription {subscription} is not in {project}. "
            f"Use a PubSub connector for the project {found[1]}."
        )
    return found[2]


def _between(duration: Duration, what: str, least: int, most: int) -> float:
    if not least <= (value := seconds(duration, what)) <= most:
        raise ConfigError(f"A PubSubTrigger's {what} must be from {least} to {most} seconds, not {value:g}.")
    return value
