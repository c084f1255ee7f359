"""Creating the schema, bringing it up to date, and refusing one that is not ours to use.

A format is the files of `migrations/` up to its number. The files of `setup/` and `functions/`
are run again after any migration, so a change to them needs a migration too, if only an empty one.
"""

from pathlib import Path
from typing import NamedTuple

from oxcart.errors import StoreError
from oxcart.stores.postgres.connection import BEGIN, COMMIT, Connection, Statement

OLDEST_SERVER = 14
MIGRATION_TIMEOUT = 600.0

_FOLDER = Path(__file__).parent
MIGRATIONS = sorted(_FOLDER.glob("migrations/*.sql"))

_SERVER = Statement(b"""
    SELECT current_setting('server_version_num')::integer / 10000,
           current_setting('server_encoding'),
           current_setting('default_transaction_isolation') = 'read committed'""")
_CONTENTS = Statement(b"""
    SELECT ARRAY(SELECT relname::text FROM pg_catalog.pg_class WHERE relnamespace = n.oid),
           EXISTS (SELECT FROM pg_catalog.pg_proc
                   WHERE pronamespace = n.oid AND proname = 'database_identity')
    FROM pg_catalog.pg_namespace n WHERE nspname = 'oxcart'""")
_VERSION = Statement(b"SELECT version FROM oxcart.format")
_IDENTITY = Statement(b"SELECT oxcart.database_identity()")
_LOCK = Statement(b"""
    SELECT set_config('idle_in_transaction_session_timeout', '10s', true),
           pg_advisory_xact_lock(hashtextextended('oxcart migration', 0))""")


class Database(NamedTuple):
    identity: str
    reads_committed: bool


def prepare(connection: Connection, deadline: float) -> Database:
    """Make the schema fit for use. One that is up to date is only read."""
    [[(release, encoding, reads_committed)]] = connection.run([_SERVER], deadline)
    if release < OLDEST_SERVER:
        raise StoreError(f"Oxcart needs PostgreSQL {OLDEST_SERVER} or later, not {release}")
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"Oxcart needs a database whose encoding is UTF8, not {encoding}")
    if _version(connection, deadline) != len(MIGRATIONS):
        connection.run([BEGIN, _LOCK], deadline)
        version = _version(connection, deadline)
        if version != len(MIGRATIONS):
            deadline += MIGRATION_TIMEOUT if version else 0
            connection.run_script(_upgrade_from(version), deadline)
        connection.run([COMMIT], deadline)
    [[(identity,)]] = connection.run([_IDENTITY], deadline)
    return Database(identity, reads_committed)


def _version(connection: Connection, deadline: float) -> int | None:
    """The schema's format: `None` if there is no schema, and 0 if it is empty."""
    [contents] = connection.run([_CONTENTS], deadline)
    if not contents:
        return None
    [(tables, is_ours)] = contents
    if not tables:
        return 0
    if not is_ours or "format" not in tables:
        raise StoreError(
            "The database has a schema named oxcart that Oxcart did not make. "
            "Rename that schema, or use another database"
        )
    [[(version,)]] = connection.run([_VERSION], deadline)
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The schema oxcart has format {version}, which is newer than the {len(MIGRATIONS)} "
            "that this version of Oxcart knows. Upgrade Oxcart"
        )
    return int(version)


def _upgrade_from(version: int | None) -> str:
    scripts = [
        _FOLDER / "setup/clearing.sql",
        *MIGRATIONS[version:],
        _FOLDER / "setup/types.sql",
        *sorted(_FOLDER.glob("functions/*.sql")),
        _FOLDER / "setup/settings.sql",
    ]
    return "\n".join(
        [
            "CREATE SCHEMA oxcart;" if version is None else "",
            "SET LOCAL search_path = oxcart;",
            "SET LOCAL check_function_bodies = off;",  # So that they can come in any order.
            *(path.read_text("utf-8") for path in scripts),
            f"UPDATE format SET version = {len(MIGRATIONS)};",
        ]
    )
