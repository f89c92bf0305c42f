"""Creates the collections and their indexes.

A job is one document in `jobs`, in which a field with no value is left out. Besides those of `JobRow`:

line      its job type: its queue and name, or its name and queue if it has a tenant
lane      its order hash
fence     its claim token
place     its order within its job type and its key
in_lane   its order hash, while it is live or holds its key
heads     its order hash, while it is its key's head
awaits    how many parents it waits for
tied      it may have a parent, a child, or a dedupe key with a policy
reports   how many documents it has in `attempts`
touched   written only to make a concurrent transaction on the job start again
"""

import secrets
from contextlib import suppress

import pymongo
from pymongo import IndexModel
from pymongo.errors import DuplicateKeyError, OperationFailure

from nexjob_core.store.mongodb import stalls
from nexjob_core.store.mongodb.database import Database, Doc
from nexjob_core.store.values import LIVE, State
from nexjob_core.store.versions import check_version

VERSION = 2

PRESENT = {"$exists": True}
STUCK = {"heads": PRESENT, "state": {"$in": [State.SCHEDULED, State.WAITING, State.FAILED]}}
LIVE_WITH_TENANT = {"tenant": PRESENT, "state": {"$in": sorted(LIVE)}}
_NAMESPACE_EXISTS = 48
_LONGEST_BUILD = 24 * 3600


def _index(name: str, fields: str, only: Doc | None = None, *, unique: bool = False) -> IndexModel:
    keys = [(field.removeprefix("-"), -1 if field.startswith("-") else 1) for field in fields.split()]
    partial: Doc = {"partialFilterExpression": only} if only else {}
    return IndexModel(keys, name=name, unique=unique, **partial)


_INDEXES = {
    "jobs": [
        _index("kind", "app state line _id"),
        _index("ready", "app line -priority place", {"state": State.ENQUEUED}),
        _index("due", "app run_at", {"state": State.SCHEDULED}),
        _index("lanes", "in_lane place", {"in_lane": PRESENT}),
        _index("heads", "heads", {"heads": PRESENT}, unique=True),
        _index("stuck", "app heads", STUCK),
        _index("expiring", "app expires_at", {"expires_at": PRESENT}),
        _index("cause", "app cause state line _id", {"cause": PRESENT}),
        *(
            _index(field, f"app {field} _id", {field: PRESENT})
            for field in ("key_hash", "locator", "follows", "tags", "holds_key")
        ),
    ],
    "attempts": [_index("job", "job position")],
    # An edge is `open` while the parent is live, then `ended`, and `noted` once its child is marked
    # unrunnable.
    "edges": [
        _index("child", "child parent"),
        _index("open", "parent", {"stage": "open"}),
        _index("ended", "app child parent", {"stage": "ended"}),
    ],
    "tokens": [
        _index("age", "scope created_at", {"created_at": PRESENT}),
        _index("lapse", "app lapses_at", {"lapses_at": PRESENT}),
    ],
    "counts": [_index("start", "_id.app _id.start")],
    "chunks": [_index("blob", "blob number")],
    "loose": [],
    "records": [],
}
# Format 2 adds these to `jobs`. A job that has no tenant is in neither.
_TENANT_INDEXES = [
    _index("tenant", "app tenant state line _id", {"tenant": PRESENT}),
    _index("tenant_live", "app state line tenant -priority place _id", LIVE_WITH_TENANT),
]


def migrate(database: Database, *, apply: bool) -> None:
    """Every step may be repeated, and the version is written last, so racing starts need no lock."""
    database.election()
    meta = database.collection("meta")
    found = meta.find_one({"_id": "store"}) or {"version": 0, "oldest": 0}
    check_version(VERSION, found["version"], found["oldest"], may_migrate=apply)
    if found["version"] < 1:
        _create_format_1(database)
    if found["version"] < 2:
        # A build reads every job, and first waits for each open transaction, even that of a killed process.
        with stalls.watched(database), pymongo.timeout(_LONGEST_BUILD):
            database.collection("jobs").create_indexes(_TENANT_INDEXES)
        meta.update_one({"_id": "store"}, {"$max": {"version": 2}})


def _create_format_1(database: Database) -> None:
    for name, indexes in _INDEXES.items():
        if indexes:
            database.collection(name).create_indexes(indexes)
        else:
            _create(database, name)
    _create(database, "wakeups", capped=True, size=2**18, max=1000)
    database.collection("wakeups").insert_one({})  # a cursor cannot wait on an empty collection
    store = {"_id": "store", "version": 1, "oldest": 1, "store_id": secrets.token_hex(6)}
    for document in ({"_id": "sequence", "last": 0}, store):
        with suppress(DuplicateKeyError):
            database.collection("meta").insert_one(document)


def _create(database: Database, name: str, **options: object) -> None:
    try:
        database.handle.command({"create": database.collection(name).name, **options})
    except OperationFailure as error:
        if error.code != _NAMESPACE_EXISTS:
            raise
