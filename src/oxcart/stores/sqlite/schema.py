"""Recognising an Oxcart file, and bringing it up to date."""

from pathlib import Path

import apsw

from oxcart.errors import StoreError

APPLICATION_ID = int.from_bytes(b"Oxct")
PAGE_SIZE = 4096

MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
"""A file's format version is how many of these it has had."""

_IDENTIFY = """
    SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
    FROM pragma_application_id, pragma_user_version
"""


def version_of(connection: apsw.Connection, name: str) -> int:
    """The format version, 0 for an empty file. Refuses a foreign or newer file, writing nothing."""
    application_id, version, tables = connection.execute(_IDENTIFY).get
    if application_id != APPLICATION_ID and (application_id or version or tables):
        raise StoreError(
            f"{name} is another program's SQLite database, and was left as it is. "
            "Oxcart needs a file of its own: name a new one in the store URL"
        )
    if version > len(MIGRATIONS):
        raise StoreError(
            f"{name} was written by a newer Oxcart (format {version}; this one knows up to "
            f"{len(MIGRATIONS)}), and was left as it is. Upgrade Oxcart"
        )
    return int(version)


def migrate(connection: apsw.Connection, name: str) -> None:
    """Safe for many processes at once: the version is read again under the write lock."""
    connection.execute(f"PRAGMA page_size = {PAGE_SIZE}")
    with connection:
        for migration in MIGRATIONS[version_of(connection, name) :]:
            connection.execute(migration.read_text(encoding="utf-8"))
        connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
