"""Turns a `Where` into the tables, conditions and values of queries."""

from collections.abc import Iterable, Iterator

import msgspec

from nexjob_core.store.hashes import key_hash
from nexjob_core.store.relational.statements import Parts
from nexjob_core.store.relational.transaction import Transaction, to_json
from nexjob_core.store.sql import begins_at_inputs
from nexjob_core.store.values import FINAL, LIVE, State, Where

Query = tuple[Parts, dict[str, object]]

# By the field that each index serves, the most selective first.
_INPUT_INDEXES = {
    "ids": "not indexed",
    "broker_ref": "indexed by nexjob_inputs_by_broker_ref",
    "follows": "indexed by nexjob_inputs_by_follows",
    "key": "indexed by nexjob_inputs_by_key",
    "tag": "indexed by nexjob_inputs_tagged",
}
_ENDINGS = {"live": "null as finished_at, 0 as holds_key", "history": "finished_at, holds_key"}
_JOIN_INPUTS = " cross join nexjob_inputs inputs not indexed on inputs.id = job.id"


def on_inputs(transaction: Transaction, where: Where, above: int, below: int, newest_first: bool) -> Query:
    """Only the conditions that an index of the inputs serves."""
    values = _values(where) | {"above": above, "below": below}
    names = [name for name in _INPUT_INDEXES if name in values]
    return _parts(transaction, _inputs(values), names, "inputs.id", newest_first), values


def on_rows(
    transaction: Transaction,
    where: Where,
    above: int,
    below: int,
    newest_first: bool,
    *,
    counting: bool = False,
) -> Iterator[Query]:
    """Queries that each give some of the rows, in order of id."""
    values = _values(where) | {"above": above, "below": below}
    names = [name for name in where.__struct_fields__ if name in values]
    states = set(State if where.states is None else where.states)
    tables = {}
    if not states.isdisjoint(LIVE) and not where.holds_key and where.finished_since is None:
        tables["live"] = [*names, "no_holds_row"]
    if not states.isdisjoint(FINAL):
        tables["history"] = names + {None: [], True: ["hold"], False: ["no_hold"]}[where.holds_key]
    inputs = "" if counting and where.since is None and where.until is None else _JOIN_INPUTS
    for table, of_table in tables.items():
        ending = (("ending", _ENDINGS[table]),)
        if begins_at_inputs(where):
            joined = f"{_inputs(values)} cross join nexjob_{table} job not indexed on job.id = inputs.id"
            yield _parts(transaction, joined, of_table, "inputs.id", newest_first) + ending, values
        elif table == "live":
            index = "not indexed" if where.tenant is None else "indexed by nexjob_live_by_tenant"
            joined = f"nexjob_live job {index}{inputs}"
            yield _parts(transaction, joined, of_table, "job.id", newest_first) + ending, values
        else:
            joined = f"nexjob_history job indexed by {_history_index(where)}{inputs}"
            of_kind = [name for name in of_table if name not in ("queues", "names", "states")] + ["kind"]
            parts = _parts(transaction, joined, of_kind, "job.id", newest_first) + ending
            yield from ((parts, values | kind) for kind in _finished_kinds(transaction, values))


def in_flight(transaction: Transaction) -> Parts:
    joined = f"nexjob_live job indexed by nexjob_live_in_flight{_JOIN_INPUTS}"
    conditions = _all_of(transaction, ["app", "worker"])
    return ("tables", joined), ("conditions", conditions), ("order", "job.id"), ("ending", _ENDINGS["live"])


def _values(where: Where) -> dict[str, object]:
    fields = msgspec.structs.asdict(where) | {
        "holds_key": None,
        "attempted": None if where.attempted is None else int(where.attempted),
        "key_hash": key_hash(where.key),
        "tag_as_json": to_json(where.tag),
    }
    return {
        name: list(each) if type(each) is tuple else each for name, each in fields.items() if each is not None
    }


def _inputs(values: dict[str, object]) -> str:
    return f"nexjob_inputs inputs {next(index for field, index in _INPUT_INDEXES.items() if field in values)}"


def _parts(transaction: Transaction, tables: str, names: Iterable[str], id: str, newest_first: bool) -> Parts:
    conditions = f"{_all_of(transaction, names)} and {id} > :above and {id} < :below"
    return ("tables", tables), ("conditions", conditions), ("order", f"{id} desc" if newest_first else id)


def _finished_kinds(transaction: Transaction, values: dict[str, object]) -> list[dict[str, object]]:
    """The history's indexes are in order of id only within a job type and state."""
    names = [name for name in ("app", "queues", "names", "states", "cause") if name in values]
    kinds = transaction.rows("finished_kinds", (("conditions", _all_of(transaction, names)),), **values)
    return [{"kind_queue": queue, "kind_name": name, "kind_state": state} for queue, name, state in kinds]


def _history_index(where: Where) -> str:
    if where.holds_key:
        return "nexjob_history_holding"
    if where.tenant is not None:
        return "nexjob_history_by_tenant"
    return "nexjob_history_by_kind" if where.cause is None else "nexjob_history_by_cause"


def _all_of(transaction: Transaction, names: Iterable[str]) -> str:
    return " and ".join(transaction.statements.texts[f"with_{name}"] for name in names)
