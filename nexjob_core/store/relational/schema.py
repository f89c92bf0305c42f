"""Says what a database's tables lack. Its dialect runs the statements."""

import re

from nexjob_core.store.relational.transaction import Transaction
from nexjob_core.store.sql import Migration, pending


def stored_version(transaction: Transaction) -> tuple[int, int]:
    """The schema's version, and the oldest whose code can use it. Both are zero until it is complete."""
    rows = transaction.rows("schema_version") if transaction.value("has_schema") else []
    return rows[0] if rows else (0, 0)


def missing_sql(transaction: Transaction, migrations: list[Migration], *, apply: bool = True) -> str:
    """The script that would bring the schema up to date."""
    return "".join(
        f"{step.sql}\nupdate nexjob_meta set version = {step.version}, oldest = {step.oldest};\n"
        for step in pending(migrations, *stored_version(transaction), apply=apply)
    )


def statements_of(script: str) -> list[str]:
    """A migration has no semicolon but those that end its statements, and those in its comments."""
    return [each.strip() for each in re.sub(r"--.*", "", script).split(";") if each.strip()]
