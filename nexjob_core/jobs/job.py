"""A function declared as a job, and the ways to enqueue it."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, overload

from msgspec.structs import replace

from nexjob_core.errors import ConfigError
from nexjob_core.fleet.values import JobSettings
from nexjob_core.jobs.calls import Call, Options, with_options
from nexjob_core.jobs.client import Client
from nexjob_core.jobs.context import current_job
from nexjob_core.jobs.dead_letter import DeadLetter, letter_reader
from nexjob_core.jobs.handle import JobHandle, R
from nexjob_core.jobs.results import ResultCodec
from nexjob_core.jobs.signature import Signature
from nexjob_core.messages.decoding import unwrapped
from nexjob_core.messages.envelope import Envelope, call_envelope, decode_envelope, encode_envelope
from nexjob_core.policies.batch import Batch
from nexjob_core.policies.idempotency import Idempotency
from nexjob_core.policies.retention import Retention
from nexjob_core.policies.retry import Retry
from nexjob_core.policies.throttle import Throttle
from nexjob_core.store import Claim, Keep, NewJob
from nexjob_core.support import validation
from nexjob_core.support.durations import Duration, seconds

P = ParamSpec("P")
Handler = TypeVar("Handler", bound=Callable[[DeadLetter], Any])


class JobOptions(TypedDict, total=False):
    """What `@app.job` takes."""

    name: str
    aliases: Sequence[str]
    queue: str
    priority: int
    retry: Retry
    timeout: Duration | None
    throttle: Throttle | None
    on_failure: Literal["continue", "hold"]
    process: bool
    batch: Batch | None
    run_ahead: bool
    keep_result: bool
    retention: Retention
    idempotency: Idempotency


class Enqueuer(Generic[P, R]):
    """A job with a set of options. Its methods take the function's own arguments."""

    def __init__(
        self,
        client: Client,
        signature: Signature,
        template: NewJob,
        idempotency: Idempotency,
        connection: Any = None,
    ) -> None:
        self._connection = connection
        self._idempotency = idempotency
        self.client = client
        self.signature = signature
        self._template = template

    def using(self, **options: Unpack[Options]) -> "Enqueuer[P, R]":
        """The same job with other options."""
        template = with_options(self._template, self._idempotency, **options)
        connection = self._connection if (given := options.get("connection")) is None else given
        return Enqueuer(self.client, self.signature, template, self._idempotency, connection)

    def prepare(self, /, *args: P.args, **kwargs: P.kwargs) -> Call:
        """A call for `App.enqueue_many`. Raises BadArguments."""
        job = replace(self._template, body=self.signature.encode(args, kwargs))
        if kwargs and (keywords := self.signature.keywords(kwargs)):
            job.envelope = encode_envelope(call_envelope(keywords))
        return Call(job, self._connection)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[R]:
        """Stores a call. It has committed when this returns."""
        return self.client.enqueue([self.prepare(*args, **kwargs)])[0]

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> JobHandle[R]:
        """`enqueue`, without blocking the event loop."""
        return await self.client.aenqueue(self.prepare(*args, **kwargs))

    def enqueue_on_success(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """From inside a job: stores a call in the commit that records that job's success, or not at all."""
        current_job().follow_with(self.prepare(*args, **kwargs))


class Job(Enqueuer[P, R]):
    """What `@app.job` makes of a function. Calling it runs the function here and now."""

    def __init__(
        self,
        client: Client,
        app_retention: Retention,
        declare: Callable[..., "Job[..., Any]"],
        function: Callable[P, R],
        /,
        **options: Unpack[JobOptions],
    ) -> None:
        """`declare` is the app's `job`, with which a dead-letter handler is declared later."""
        self._declare = declare
        validation.keywords(options, JobOptions.__optional_keys__, "@app.job")
        self.name = name = validation.label(
            options.get("name") or getattr(function, "__name__", ""), "A job's name"
        )
        aliases = options.get("aliases", ())
        if isinstance(aliases, str) or len({name, *aliases}) <= len(aliases):
            raise ConfigError(f"The aliases of {name} must be a list of its former names, each given once.")
        self.aliases = tuple(validation.label(alias, "An alias") for alias in aliases)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{name} is a generator, so calling it would do nothing. Remove its `yield`.")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.is_built_in = False
        batch = options.get("batch")
        self.batch = None if batch is None else validation.instance(batch, Batch, "batch")
        takes_one = hasattr(function, "__wrapped__") or len(inspect.signature(function).parameters) == 1
        if self.batch and (options.get("process") or not takes_one):
            raise ConfigError(f"The batch handler {name} must take one list, and cannot have process=True.")
        self.obeys_breaker = True
        """False for a dead-letter handler, which is needed most while the dependency is down."""
        self.process = options.get("process", False)
        self.runs_on_loop = inspect.iscoroutinefunction(function) and not self.process
        self.retry = validation.instance(options.get("retry", Retry()), Retry, "retry")
        self.run_ahead = validation.instance(options.get("run_ahead", False), bool, "run_ahead")
        if self.run_ahead and (self.batch or self.retry.attempts == 1):
            raise ConfigError(
                f"With run_ahead=True, {name} cannot take a batch, and needs more than one attempt, "
                "because a crash also counts as an attempt for the jobs that had not yet started."
            )
        timeout, throttle = options.get("timeout"), options.get("throttle")
        self.timeout = None if timeout is None else seconds(timeout, "timeout", above_zero=True)
        self.throttle = None if throttle is None else validation.instance(throttle, Throttle, "throttle")
        retention = validation.instance(options.get("retention", Retention()), Retention, "retention")
        if retention.every is not ... or retention.batch is not ...:
            raise ConfigError("The options every= and batch= belong in the App's Retention, not in a job's.")
        self.keep_on_success = retention.over(app_retention).keep_on_success
        if (on_failure := options.get("on_failure", "continue")) not in ("continue", "hold"):
            raise ConfigError(f"on_failure must be 'continue' or 'hold', not {on_failure!r}.")
        self.settings = JobSettings(
            queue=validation.queue_name(client.app, options.get("queue")),
            priority=validation.priority(options.get("priority", 0)),
            attempts=self.retry.attempts,
            hold=on_failure == "hold",
            periods=retention.over(app_retention).periods,
            keep=self.keep_on_success,
        )
        if self.process and "<locals>" in function.__qualname__:
            raise ConfigError(f"With process=True, {name} must be declared at the top level of a module.")
        template = NewJob(
            client.app, self.settings.queue, name, None, priority=self.settings.priority, aliases=self.aliases
        )
        idempotency = validation.instance(
            options.get("idempotency", Idempotency()), Idempotency, "idempotency"
        )
        super().__init__(
            client, Signature(name, function, takes_list=self.batch is not None), template, idempotency
        )
        keeps = validation.instance(options.get("keep_result", False), bool, "keep_result")
        self.result_codec = ResultCodec(name, self.signature.returns) if keeps else None
        if keeps and self.batch:
            raise ConfigError(f"The batch handler {name} has no result for each job, so it cannot keep one.")
        if keeps and self.keep_on_success is not Keep.ALL:
            raise ConfigError(
                f"{name} cannot keep a result, since it is trimmed or purged on success. Give it "
                "retention=Retention(trim_payload_on_success=False, purge_on_success=False)."
            )

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def items_of(self, claim: Claim, envelope: Envelope | None = None) -> list[Any]:
        """What a job adds to its batch: its message, or the list that it was enqueued with.

        `envelope` is the claim's, if the caller has opened it.
        """
        envelope = envelope or (None if claim.envelope is None else decode_envelope(claim.envelope))
        if envelope is None or envelope.is_call:
            args, kwargs = self.signature.decode(claim.body or b"{}")
            return list(next(iter([*args, *kwargs.values()]), ()))
        view = self.signature.view_of(claim.binding, envelope.source)
        return [view(unwrapped(claim.body, envelope, self.client.connectors), claim.key, envelope)]

    def keep_of(self, envelope: Envelope | None) -> Keep:
        """What is kept of one of its jobs after success."""
        return self.keep_on_success

    def close(self) -> None:
        """Called as a worker ends."""

    def __repr__(self) -> str:
        return f"<Job {self.name} of {self.client.app}>"

    @overload
    def on_dead_letter(self, handler: Handler, /) -> Handler: ...
    @overload
    def on_dead_letter(self, /, *, retry: Retry) -> Callable[[Handler], Handler]: ...
    def on_dead_letter(self, handler: Any = None, /, *, retry: Retry | None = None) -> Any:
        """Declares the function that gets a DeadLetter when this job fails for good.

        It runs as a job of its own, with one attempt unless `retry` gives it more.
        """
        if handler is None:
            return functools.partial(self.on_dead_letter, retry=retry)
        if self.settings.dead_letter is not None:
            raise ConfigError(f"{self.name} already has a dead-letter handler.")
        name = f"{self.name}.on_dead_letter"
        reader, retry = letter_reader(self.client.store, self.client.app, handler), retry or Retry(attempts=1)
        aliases = [f"{alias}.on_dead_letter" for alias in self.aliases]
        declared = self._declare(reader, name=name, aliases=aliases, queue=self.settings.queue, retry=retry)
        declared.obeys_breaker = False
        self.settings = replace(self.settings, dead_letter=name)
        return handler
