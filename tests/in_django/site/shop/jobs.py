import asyncio
import os
import time
from contextlib import suppress
from datetime import UTC
from pathlib import Path

from asgiref.sync import sync_to_async
from django.db import IntegrityError, close_old_connections, connection, transaction
from django.db.models import F
from django.utils import timezone

from nexjob_core import Batch, Retry, current_batch, current_job
from nexjob_core.django import ajoin_job_transaction, app, join_job_transaction
from shop.models import Account, Entry

ONCE = Retry(attempts=1)
AT_ONCE = Retry(attempts=50, backoff=0)


def write(text):
    Entry.objects.create(text=text)


def hold(text):
    """Stops a job after its writes, for as long as the test has a file of that name."""
    if Path(f"hold {text}").exists():
        Path(f"held {text}").touch()
    while Path(f"hold {text}").exists():
        time.sleep(0.02)


@app.job
def credit(account_id: int, cents: int) -> None:
    account = Account.objects.get(pk=account_id)
    account.cents += cents
    account.save()


@app.job
async def acredit(account_id: int, cents: int) -> None:
    await Account.objects.filter(pk=account_id).aupdate(cents=F("cents") + cents)


@app.job(retry=ONCE)
def plain(text: str) -> None:
    write(text)


@app.job(retry=ONCE)
def open_account(name: str) -> None:
    with transaction.atomic(durable=True):
        transaction.on_commit(lambda: plain.enqueue(f"welcome {name}"))
    Account.objects.create(name=name)


@app.job(retry=AT_ONCE)
def book(text: str) -> None:
    join_job_transaction()
    write(text)
    hold(text)


@app.job(retry=AT_ONCE)
async def abook(text: str) -> None:
    await ajoin_job_transaction()
    await Entry.objects.acreate(text=text)
    await sync_to_async(hold)(text)


@app.job(retry=AT_ONCE, batch=Batch(size=5, wait=0))
def book_many(texts: list[str]) -> None:
    join_job_transaction()
    Entry.objects.bulk_create(Entry(text=text) for text in texts)
    for text in texts:
        hold(text)


@app.job(retry=ONCE, batch=Batch(size=4, wait=0.5))
def book_some(texts: list[str]) -> None:
    join_job_transaction()
    for index, text in enumerate(texts):
        write(text)
        transaction.on_commit(lambda text=text: write(f"after {text}"))
        if text == "raises":
            raise ValueError(text)
        if text == "is failed":
            current_batch().fail(index, ValueError(text))


@app.job(retry=ONCE)
def act(case: str) -> None:
    """Writes an entry, and then does one of the things that a handler may."""
    if case == "joins late":
        with transaction.atomic():
            join_job_transaction()
    join_job_transaction()
    join_job_transaction()
    write(case)
    transaction.on_commit(lambda: write(f"after {case}"))
    plain.enqueue(f"from {case}")
    match case:
        case "raises":
            raise ValueError(case)
        case "nests":
            with suppress(IntegrityError), transaction.atomic():
                write("undone")
                transaction.on_commit(lambda: write("after undone"))
                plain.enqueue("from undone")
                Entry.objects.create(text=None)
            with transaction.atomic():
                write("nested")
        case "swallows":
            with suppress(IntegrityError):
                Entry.objects.create(text=None)
        case "dangles":
            Entry.objects.create(text="dangling", account_id=12345)
        case "commits":
            transaction.commit()
        case "closes":
            close_old_connections()
        case "calls back badly":
            transaction.on_commit(lambda: 1 / 0)
        case "reads":
            made = Account.objects.create(name="read", extra={"a": [1, "%s"]})
            with timezone.override(UTC):  # a new MySQL knows no other zone
                (found,) = Account.objects.filter(opened__month__gte=1, name__regex="^re").iterator()
            assert (found.extra, found.opened) == (made.extra, made.opened)
            assert (found.wakes, bytes(found.picture)) == (made.wakes, made.picture)
            found.save()  # it changes nothing, and must not be taken for a new row
            with suppress(IntegrityError), transaction.atomic():
                Account.objects.update(visits=F("visits") - 1)
            assert Account.objects.select_for_update().filter(extra__a__0=1).count() == 1


@app.job(retry=ONCE)
async def aact(case: str) -> None:
    await ajoin_job_transaction()
    await Entry.objects.acreate(text=case)
    await asyncio.to_thread(write, f"{case} on a thread")
    await plain.aenqueue(f"from {case}")
    await sync_to_async(transaction.on_commit)(lambda: write(f"after {case}"))
    if case == "async raises":
        raise ValueError(case)


@app.job(retry=ONCE, timeout=1)
async def overrun() -> None:
    def slowly():
        write("before the timeout")
        with suppress(Exception), connection.cursor() as cursor:
            sleep = {"postgresql": "pg_sleep", "mysql": "sleep"}.get(connection.vendor)
            cursor.execute(f"select {sleep}(60)") if sleep else time.sleep(1.5)
        try:
            write("after the timeout")
        except Exception:
            Path("refused").touch()

    await ajoin_job_transaction()
    await sync_to_async(slowly)()


@app.job(retry=ONCE)
async def contend(account_id: int) -> None:
    """Holds a row's lock while it awaits."""
    await ajoin_job_transaction()
    for _ in range(2):
        await Account.objects.filter(pk=account_id).aupdate(cents=F("cents") + 1)
        await asyncio.sleep(0.01)


@app.job(retry=ONCE, process=True)
def in_a_child() -> None:
    write(f"child {os.getpid() != int(os.environ['WORKER'])} {current_job().attempt}")


@app.job(retry=ONCE, process=True)
def write_in_a_child() -> None:
    write("child")
    plain.enqueue("from child")


@app.job(retry=ONCE)
def closing() -> None:
    write("closed")
    connection.close()


@app.job(retry=ONCE)
def call_back_slowly(text: str) -> None:
    join_job_transaction()
    transaction.on_commit(lambda: (hold(text), write(text)))


@app.job(retry=ONCE)
def join_other(text: str) -> None:
    join_job_transaction(using="other")
    with transaction.atomic():
        plain.enqueue(text)
    if text == "raises":
        raise ValueError(text)


@app.job(retry=ONCE)
async def use_other() -> None:
    await ajoin_job_transaction()
    await Entry.objects.using("other").acreate(text="other")
