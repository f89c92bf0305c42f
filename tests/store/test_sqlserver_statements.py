"""What can be checked of the SQL Server dialect with no server: its statements, sizes and refusals."""

import re
from functools import cache
from itertools import product

import pytest
import sqlfluff
from sqlfluff.api import APIParsingError

from nexjob_core.errors import ConfigError, StoreRefused
from nexjob_core.store import Clock, State, Where, open_store
from nexjob_core.store.relational import conditions, schema
from nexjob_core.store.sqlserver import SqlServerStore
from nexjob_core.store.sqlserver.connection import BATCH, Session
from nexjob_core.store.sqlserver.errors import check_settings
from nexjob_core.store.sqlserver.transaction import STATEMENTS, SqlServerTransaction

MIGRATION = [each for step in SqlServerStore.migrations for each in schema.statements_of(step.sql)]
TABLES = dict(re.findall(r"create table (\w+) \((.*?)\);", ";".join(MIGRATION), re.DOTALL))
SAMPLES = {"bigint": 2**62, "int": 1, "smallint": 1, "float": 0.5, "varbinary": b"'\\\n", "varchar": "a"}
# The parser lets these pass, and SQL Server does not. Babelfish takes some of them too.
NOT_T_SQL = [
    r"\b(limit|returning|using|indexed|true|false|length)\b|\bcross join\b|\?|\|\||(?<![\w:]):\w",
    r"\bx'",
    r"\(\w+(, \w+)+\) (in|[<=>]+) \(",  # a comparison of rows
    r"\b(count|sum|min|max)\([^()]*\(select",  # an aggregate of a subquery
    r"\b(update|delete from|insert into) \w+ with \((index|forceseek)",
]
PARTS = {
    "segment": ["first_id, log"],
    "success": ["id, log"],
    "direction": ["", "desc"],
    "among": ["", "and order_hash in :keys"],
}
FIELDS = {
    "ids": (1, 2),
    "states": (State.FAILED, State.WAITING),
    "names": ("a", "b"),
    "queues": ("a",),
    "key": b"a",
    "attempted": True,
    "holds_key": False,
    **dict.fromkeys(["since", "until", "finished_since", "due_before"], 1.5),
    **dict.fromkeys(["binding", "tag", "cause", "tenant"], "a"),
    **dict.fromkeys(["broker_ref", "follows"], 1),
}
SEARCHES = ("find", "count", "find_entries", "finished_kinds")


class Recorder(SqlServerTransaction):
    """It keeps what it would have sent."""

    now = 1.5

    def __init__(self):
        super().__init__(None, Clock(), 20)
        self.sent = []

    def hold_back(self, rendered):
        self.sent.append(rendered)

    def query(self, sql, values):
        self.command(sql, values)
        return lambda: [("queue", "name", "failed")] * ("nexjob_totals" in sql)


def inner(rendered):
    call = re.match(r"exec sp_executesql N'((?:[^']|'')*)'", rendered)
    return call[1].replace("''", "'") if call else rendered


@cache
def faults_of(sql):
    code = re.sub(r"'[^']*'", "''", sql)
    faults = [f"not T-SQL: {found[0]}" for each in NOT_T_SQL if (found := re.search(each, code))]
    for index in re.findall(r"index\((\w+)\)", sql):
        if not re.search(rf"(index|constraint) {index} ", ";".join(MIGRATION)):
            faults.append(f"no index {index}")
    try:
        # The parser lacks this option, which is in Microsoft's grammar of ALTER TABLE.
        sqlfluff.parse(sql.replace("set (lock_escalation = disable)", "add a int"), dialect="tsql")
    except APIParsingError as error:
        faults.append(str(error))
    return faults


def assert_t_sql(statements):
    assert statements
    assert {sql: faults for sql in map(inner, statements) if (faults := faults_of(sql))} == {}


def values_for(sql, items):
    return {name: items if is_list else 1 for is_list, name in re.findall(r"(\bin )?:(\w+)", sql)}


def columns_of(table):
    return re.findall(rf"(\w+) ({'|'.join(SAMPLES)})\b(?:\((\w+)\))?", TABLES[table])


@pytest.mark.parametrize(
    "sql",
    [
        "select id from nexjob_live order by id limit 1",
        "select id from nexjob_live where id in (1, 2",
        "select id from nexjob_live not indexed",
        "select id from nexjob_live with (index(nexjob_live_missing))",
        "insert into nexjob_ids values (1, 0) on conflict do nothing",
        "delete from nexjob_live returning id",
        "delete from nexjob_live with (forceseek) where id = 1",
        "select count(case when id in (select 1) then 1 end) from nexjob_live",
    ],
)
def test_the_check_refuses_what_sql_server_would(sql):
    with pytest.raises(AssertionError):
        assert_t_sql([sql])


def test_every_named_statement_is_t_sql():
    recorder = Recorder()
    for name, text in STATEMENTS.texts.items():
        if name in SEARCHES or name.startswith("with_"):
            continue
        choices = [[(part, sql) for sql in PARTS[part]] for part in re.findall(r"{(\w+)}", text)]
        for parts in product(*choices):
            recorder.ask(name, parts, **values_for(text.format_map(dict(parts)), [1, 2]))
    recorder.ask("named_shared_values", names=["a", "b"])
    recorder.ask("named_shared_values", names=["a"])
    for name in ("claimable", "claimable_of_tenant", "next_ready"):
        recorder.each(name, [values_for(STATEMENTS.texts[name], [])] * 2)

    assert_t_sql(recorder.sent)


def test_every_kind_of_search_is_t_sql():
    assert {"app", *FIELDS} == set(Where.__struct_fields__)
    recorder = Recorder()
    # Each of these chooses other tables or another index.
    leading = ["ids", "broker_ref", "follows", "key", "tag", "tenant", "cause"]
    wheres = [Where(app="a"), Where(app="a", holds_key=True), Where(app="a", **FIELDS)]
    wheres += [Where(app="a", **{name: FIELDS[name]}) for name in leading]
    for number, where in enumerate(wheres):
        for name in ("find", "count"):
            for parts, values in conditions.on_rows(
                recorder, where, 0, 9, number % 2, counting=name == "count"
            ):
                recorder.ask(name, parts, limit=1, **values)
    parts, values = conditions.on_inputs(recorder, Where(app="a", **FIELDS), 0, 9, True)
    recorder.ask("find_entries", parts, limit=1, **values)
    recorder.ask("find", conditions.in_flight(recorder), app="a", worker="a", limit=1)

    assert_t_sql(recorder.sent)


def test_inserts_updates_and_upserts_are_t_sql():
    recorder = Recorder()
    for table in TABLES:
        names, kinds, _ = zip(*columns_of(table), strict=True)
        recorder.insert(table, ", ".join(names), [[SAMPLES[kind] for kind in kinds]])
    recorder.update("nexjob_inputs", "id, body, trimmed, envelope", [(1, None, 1, b"")])
    recorder.update("nexjob_dedupe_keys", "digest, lapses_at", [(b"a", 0.5)])
    recorder.upsert("nexjob_shared_values", "name", "value, version, written_at", [("a", b"", 1, 0.5)])
    recorder.upsert("nexjob_totals", "app, queue, name, state, cause", "jobs", [(*"abcde", 1)], add=True)

    assert_t_sql(recorder.sent)
    assert not faults_of(BATCH.format(";\n".join(recorder.sent[-3:])))


def test_the_migration_is_t_sql():
    assert_t_sql(MIGRATION)


def test_no_index_can_have_a_key_that_is_too_long_and_the_longest_tenant_fits():
    sizes = {table: {name: size or "8" for name, _, size in columns_of(table)} for table in TABLES}

    def length(table, key):
        return sum(int(sizes[table].get(name.split()[0], 8)) for name in key.split(", "))

    indexes = re.findall(r"index \w+ on (\w+) \((.*?)\)", ";".join(MIGRATION))
    clustered = [(table, key) for table, sql in TABLES.items() for key in re.findall(r"key \((.*?)\)", sql)]

    assert max(length(*each) for each in indexes) <= 1700
    assert max(length(*each) for each in clustered) <= 900
    assert {each["tenant"] for each in sizes.values() if "tenant" in each} == {str(255 * 4)}


def test_a_statement_is_the_same_whatever_its_values_and_however_many():
    def sent(count, text):
        recorder, rows = Recorder(), [(f"{text}{n}", b"", n, 0.5) for n in range(count)]
        recorder.upsert("nexjob_shared_values", "name", "value, version, written_at", rows)
        recorder.change("delete_shared_values", names=[row[0] for row in rows])
        recorder.change("claim", ids=list(range(count)), worker=text, claim_token=count)
        return {re.match(r"exec sp_executesql N'(?:[^']|'')*', N'[^']*'", each)[0] for each in recorder.sent}

    assert sent(2, "a") == sent(3000, "it's \\\n")


def test_a_write_of_rows_that_others_write_without_the_lock_never_scans():
    for name, text in STATEMENTS.texts.items():
        if re.match(r"(update|delete from) nexjob_(inputs|shared_values)", text):
            assert "with (forceseek)" in STATEMENTS.get(name, ()).sql
    for table in ("nexjob_inputs", "nexjob_shared_values"):
        made = [each for each in MIGRATION if re.match(rf"create .*{table} \(", each)]
        assert {"allow_page_locks = off" in each for each in made} == {True}
        assert f"alter table {table} set (lock_escalation = disable)" in MIGRATION


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        (("FORCED", True, 1, 160), "DELAYED_DURABILITY = DISABLED"),
        (("ALLOWED", False, 1, 160), "READ_COMMITTED_SNAPSHOT ON"),
        (("DISABLED", True, 0, 160), "ALLOW_SNAPSHOT_ISOLATION ON"),
        (("DISABLED", True, 1, 120), "COMPATIBILITY_LEVEL = 130"),
    ],
)
def test_a_setting_that_the_store_cannot_work_with_is_refused_by_name(settings, cure):
    with pytest.raises(StoreRefused, match=f"ALTER DATABASE CURRENT SET {cure}"):
        check_settings(*settings)


def test_only_a_session_that_has_a_lock_and_has_outstayed_its_own_patience_is_frozen():
    def is_frozen(context, silent_for):
        return Session(
            51, "nexjob a", context and context.ljust(128, b"\0"), silent_for
        ).is_frozen_with_a_lock()

    assert is_frozen(b"nexjob lock 20", 20)
    assert not is_frozen(b"nexjob lock 20", 19)
    assert not any(is_frozen(context, 999) for context in (None, b"", b"\0", b"20"))


@pytest.mark.parametrize(
    ("url", "fault"),
    [
        ("mssql://shop:secret@localhost", "malformed"),
        ("mssql://shop:secret@localhost/shop?encrypt=off", "no option 'encrypt'"),
        ("mssql://shop:secret@localhost/shop?encryption=request", "require, strict, off"),
    ],
)
def test_a_bad_url_is_refused_without_quoting_its_password(url, fault):
    with pytest.raises(ConfigError, match=fault) as caught:
        open_store(url)
    assert "secret" not in str(caught.value)
