"""The request that sends a batch, to a queue or to a topic."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from nexjob_connectors.sqs.address import Address
from nexjob_connectors.sqs.services import SNS

if TYPE_CHECKING:
    from types_boto3_sns import SNSClient
    from types_boto3_sqs import SQSClient

log = logging.getLogger("nexjob.sqs")


class Account(Protocol):
    """What publishing uses of its connector."""

    def client(self, *, connections: int, retrying: bool) -> "SQSClient": ...
    def sns_client(self, *, connections: int, retrying: bool) -> "SNSClient": ...
    def asking(self, address: Address) -> AbstractContextManager[None]: ...


class BatchRequest(NamedTuple):
    address: Address
    operation: str
    call: Callable[[list[Any]], Mapping[str, Any]]
    """Takes the entries, on any thread. Both services answer with a list `Successful` and a list `Failed`."""


class Requests:
    """Each service's client is made when it is first needed.

    The outbound job is what is retried. A client's own retries would only hide an outage for a while.
    """

    def __init__(self, connector: Account, connections: int) -> None:
        self._connector = connector
        self._connections = connections
        self._opened = ExitStack()
        self._urls: dict[Address, str] = {}

    def to(self, address: Address) -> BatchRequest:
        """Raises BrokerError, or ConfigError for an address in another region."""
        if address.service is SNS:
            sns, arn = self._sns, str(address.full_name)
            address.require_region(sns.meta.region_name)
            return BatchRequest(
                address,
                "PublishBatch",
                lambda entries: sns.publish_batch(TopicArn=arn, PublishBatchRequestEntries=entries),
            )
        sqs, url = self._sqs, self._urls.get(address) or self._find_url(address)
        return BatchRequest(
            address, "SendMessageBatch", lambda entries: sqs.send_message_batch(QueueUrl=url, Entries=entries)
        )

    def close(self) -> None:
        self._opened.close()

    @cached_property
    def _sqs(self) -> "SQSClient":
        client = self._connector.client(connections=self._connections, retrying=False)
        return self._opened.enter_context(closing(client))

    @cached_property
    def _sns(self) -> "SNSClient":
        client = self._connector.sns_client(connections=self._connections, retrying=False)
        return self._opened.enter_context(closing(client))

    def _find_url(self, queue: Address) -> str:
        queue.require_region(self._sqs.meta.region_name)
        with self._connector.asking(queue):
            url = queue.full_name or self._sqs.get_queue_url(QueueName=queue.name)["QueueUrl"]
        # A key's order is stored under the address as it was written. Only AWS can tell that two addresses
        # are one queue, so this is the first place where it shows.
        for other, its_url in self._urls.items():
            if other.name == queue.name and urlsplit(its_url).path == urlsplit(url).path:
                log.warning(
                    "%s and %s are one queue, but messages sent to one can overtake those sent to the other. "
                    "Use either the name or the URL everywhere.",
                    other.full_name or other.name,
                    queue.full_name or queue.name,
                )
        self._urls[queue] = url
        return url
