"""The PostgreSQL store. `migrations/001_tables.sql` has a map of its tables.

The work is done by the SQL in `functions/`. To follow a job, read `producing.sql`, `exchange.sql`,
`claiming.sql` and `settling.sql`.
"""

from oxcart.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore", "from_url"]


def from_url(url: str) -> PostgresStore:
    return PostgresStore(url)
