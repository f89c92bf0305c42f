"""Whatever goes in comes out as it was, and is never read as a pattern or as syntax."""

import random

import pytest

from nexjob_core.errors import Conflict
from nexjob_core.store import ABSENT, DedupeKey, Duplicate, Error, Put, Ready, Report, State
from nexjob_core.testing.store_contract.helpers import (
    APP,
    HOUR,
    add,
    claim,
    counts_of,
    dedupe_key,
    finish,
    ids,
    job,
    rows,
    transition,
    values,
)

INCOMPRESSIBLE = random.Random(0).randbytes(10_000)
BYTES = [None, b"", b"\0", b"a\0b", b"a\0c", b"\xff\xfe\x80", b"\xef\xbb\xbf x\r\n", b"\\x00", INCOMPRESSIBLE]
TEXTS = [
    *["it's", '"quoted"', "back\\slash", "\\", "\\u0041", "A", "a", "a ", "a\nb", "a;--"],
    *["%", "%s", "%(app)s", "_", "*", "?", ":app", "$1", "{}", "{rows}", "{a,b}", "a,b", "[1]"],
    *["NULL", "null", "1", "01", "1.0", "é", "e\u0301", "注文", "🙂", ""],
]


def test_bodies_envelopes_and_keys_are_kept_byte_for_byte(store):
    inputs = [(BYTES[n], BYTES[n - 1], BYTES[n - 2]) for n in range(len(BYTES))]
    jobs = [job(body, envelope=envelope, key=key) for body, envelope, key in inputs]
    stored = store.enqueue(jobs)
    claims = claim(store)
    finish(store, *claims[1:])
    finish(store, claims[0], follow_ups=tuple(jobs))

    assert [(claimed.body, claimed.envelope, claimed.key) for claimed in claims] == inputs
    assert [(claimed.body, claimed.envelope, claimed.key) for claimed in claim(store)] == inputs
    assert [(found.body, found.envelope, found.job.key) for found in store.details(APP, stored)] == inputs
    for job_id, (_, _, key) in zip(stored, inputs, strict=True):
        if key is not None:
            assert ids(rows(store, key=key, states=(State.SUCCEEDED,))) == [job_id]


def test_a_large_body_is_kept_beside_small_ones(store):
    bodies = [b"before", random.Random(0).randbytes(16 * 2**20), b"after"]
    store.enqueue([job(body) for body in bodies])

    assert [claimed.body == body for claimed, body in zip(claim(store), bodies, strict=True)] == [True] * 3


def test_shared_value_values_are_kept_byte_for_byte(store):
    written = {f"key{number}": value for number, value in enumerate(BYTES[1:])}
    store.put([Put(key, value) for key, value in written.items()])

    assert values(store) == written


def test_digests_are_compared_byte_for_byte(store):
    digests = [bytes(16), bytes(15) + b"\1", b"\xff" * 16, b"a" * 16, b"A" * 16]
    jobs = [job(dedupe_key=DedupeKey("source", digest)) for digest in digests]
    stored = store.enqueue(jobs)

    assert ids(rows(store)) == stored
    assert store.enqueue(jobs) == [Duplicate(job_id) for job_id in stored]


def test_names_queues_bindings_and_tags_are_taken_literally(store):
    stored = store.enqueue([job(queue=text, name=text, binding=text, tags=(text, "all")) for text in TEXTS])
    assert sorted(store.ready(APP)) == sorted(Ready(text, text) for text in TEXTS)

    for job_id, text in zip(stored, TEXTS, strict=True):
        (claimed,) = claim(store, queue=text, name=text, worker=text)
        assert (claimed.id, claimed.queue, claimed.name, claimed.binding) == (job_id, text, text, text)
        assert store.busy_workers(APP) == [text]
        assert ids(store.in_flight(APP, text)) == [job_id]
        finish(store, claimed)
        for field in ({"queues": (text,)}, {"names": (text,)}, {"binding": text}, {"tag": text}):
            assert [(found.id, found.tags) for found in rows(store, **field)] == [(job_id, (text, "all"))]

    assert counts_of(store) == {(text, text, State.SUCCEEDED): 1 for text in TEXTS}


def test_apps_and_scopes_are_taken_literally(store):
    stored = store.enqueue([job(app=text, dedupe_key=dedupe_key(1, scope=text)) for text in TEXTS])
    later = store.info().now + HOUR

    for job_id, text in zip(stored, TEXTS, strict=True):
        assert ids(rows(store, text)) == ids(claim(store, app=text)) == [job_id]
        assert store.prune_dedupe_keys(text, later, 10) == 1


def test_shared_value_keys_and_prefixes_are_taken_literally(store):
    keys = sorted(f"{text}/{end}" for text in TEXTS for end in ("", text or "x"))
    store.put([Put(key, key.encode(), ABSENT) for key in keys])

    for prefix in TEXTS:
        assert list(values(store, prefix).items()) == [(k, k.encode()) for k in keys if k.startswith(prefix)]
        with pytest.raises(Conflict):
            store.put([Put(f"{prefix}/", b"", ABSENT)])

    store.put([Put(key, None) for key in keys[::2]])
    assert list(values(store)) == keys[1::2]


def test_the_texts_of_a_report_are_kept(store):
    text = " ".join(TEXTS)
    report = Report(Error(text, text * 1000, f"\t{text}\r\n", text), tuple(TEXTS))
    (job_id,) = add(store, job())
    transition(store, State.FAILED, *claim(store), report=report)
    (attempt,) = store.details(APP, [job_id])[0].attempts

    assert Report(attempt.error, attempt.logs) == report
    assert [minute.fingerprint for minute in store.minutes(APP, 0)] == [text]


def test_each_of_many_long_tags_finds_its_job(store):
    tags = tuple(f"{number}-{'é' * 40}" for number in range(9))
    tagged, _ = store.enqueue([job(tags=tags), job(tags=(tags[0] + "x",))])
    assert [ids(rows(store, tag=tag)) for tag in tags] == [[tagged]] * 9
