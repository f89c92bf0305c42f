"""Creates and migrates the schema, and keeps its functions those of this release.

The comment on the table `meta` holds two checksums: of the files that the functions came from, and of the
functions as they were installed. If either no longer matches, the functions are installed again.
"""

from functools import cache
from hashlib import blake2b
from pathlib import Path

from nexjob_core.errors import OutdatedSchema
from nexjob_core.store.postgres.connection import Connection
from nexjob_core.store.postgres.queries import QUERIES
from nexjob_core.store.sql import pending, read_migrations

_HERE = Path(__file__).parent


def migration_script(connection: Connection, *, apply: bool = True) -> str:
    version, oldest, installed_from = 0, 0, None
    if connection.execute(QUERIES["has_schema"]).fetchone() == (True,):
        ((version, oldest, installed_from),) = connection.execute(QUERIES["schema_version"])
    migrations, (functions, checksum) = read_migrations(_HERE / "migrations"), _functions()
    missing = pending(migrations, version, oldest, apply=apply)
    # The functions of a later release work for this one too, and must not be replaced.
    if not missing and (installed_from == checksum or version > migrations[-1].version):
        return ""
    if not apply:
        raise OutdatedSchema("The store's functions are not those of this release. Run: nexjob migrate")
    stamps = [f"update nexjob_store.meta set version = {m.version}, oldest = {m.oldest};" for m in missing]
    stamps.append(QUERIES["stamp_functions"].decode().replace("<checksum>", checksum))
    enter, leave = QUERIES["enter_schema"].decode(), QUERIES["leave_schema"].decode()
    return "\n".join([enter, *(migration.sql for migration in missing), functions, *stamps, leave, ""])


def migrate(connection: Connection, *, apply: bool) -> None:
    if not migration_script(connection, apply=apply):
        return
    with connection.transaction():
        connection.execute(QUERIES["lock_schema"])
        if script := migration_script(connection):
            connection.execute(script.encode())


@cache
def _functions() -> tuple[str, str]:
    """Their script, and its checksum."""
    script = "\n".join(path.read_text(encoding="utf-8") for path in sorted(_HERE.glob("functions/*.sql")))
    return script, blake2b(script.encode(), digest_size=8).hexdigest()
