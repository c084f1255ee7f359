"""SQLAlchemy connections and sessions, sync and async, on any driver.

Storing after a commit takes three private methods of `Connection`, as no public hook will do: its
`commit` event fires before the commit, which may yet fail, and a session's `after_commit` also
fires for one that has only joined an outer transaction.
"""

from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, event, text
from sqlalchemy.exc import DBAPIError, UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session
from sqlalchemy.sql.expression import SavepointClause
from sqlalchemy.util import await_only

from oxcart.engine.bridge import in_thread
from oxcart.errors import UsageError
from oxcart.transactions.posting import (
    Posting,
    needs_async_call,
    needs_sync_call,
    store_committed,
    unsupported,
)

_SYNC = (Connection, Session, scoped_session)


def post(given: Any, posting: Posting) -> None:
    if not isinstance(given, _SYNC):
        raise unsupported(given) if _async_holder(given) is None else needs_async_call(given)
    connection = given if isinstance(given, Connection) else _connection_of(given)
    if posting.can_be_atomic and connection.dialect.name == "postgresql":
        with posting.intake("named") as (sql, parameters):
            connection.execute(text(sql), parameters).close()
    elif connection._is_autocommit_isolation():
        _store(connection, [posting])
    else:
        _Outbox.of(connection).add(posting)


async def apost(given: Any, posting: Posting) -> None:
    if isinstance(given, _SYNC):
        raise needs_sync_call(given)
    if (holder := _async_holder(given)) is None:
        raise unsupported(given)
    await holder.run_sync(post, posting)


def _async_holder(given: Any) -> Any:
    """Goes by shape, since importing SQLAlchemy's async classes takes an optional package."""
    holder = given() if hasattr(given, "session_factory") else given
    return holder if hasattr(holder, "run_sync") else None


def _connection_of(session: Session | scoped_session[Any]) -> Connection:
    try:
        return session.connection()
    except UnboundExecutionError:
        raise UsageError(
            "This session has no one database. Say which transaction the jobs belong to, with "
            "connection=session.connection(bind_arguments={'mapper': YourModel})"
        ) from None


def _store(connection: Connection, postings: list[Posting]) -> None:
    if connection.dialect.is_async:
        await_only(in_thread(store_committed, postings))
    else:
        store_committed(postings)


class _Outbox:
    """The jobs that wait for a connection's transaction to commit."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._postings: list[Posting] = []
        self._savepoints: dict[str, int] = {}
        """How many postings there were when each savepoint was made."""
        for name in ("begin", "begin_twophase", "rollback", "rollback_twophase"):
            event.listen(connection, name, self._clear)
        event.listen(connection, "before_execute", self._note_savepoint)
        event.listen(connection, "rollback_savepoint", self._roll_back_to)
        for name in ("_commit_impl", "_commit_twophase_impl"):
            setattr(connection, name, self._storing_after(getattr(connection, name)))

    @classmethod
    def of(cls, connection: Connection) -> "_Outbox":
        if "_oxcart_outbox" not in vars(connection):
            vars(connection)["_oxcart_outbox"] = cls(connection)
        outbox: _Outbox = vars(connection)["_oxcart_outbox"]
        return outbox

    def add(self, posting: Posting) -> None:
        if not self._connection.in_transaction():
            self._connection.begin()
        self._postings.append(posting)

    def _clear(self, *_: object) -> None:
        self._postings, self._savepoints = [], {}

    def _note_savepoint(self, _: Connection, statement: object, *__: object) -> None:
        if isinstance(statement, SavepointClause):
            self._savepoints[statement.ident] = len(self._postings)

    def _roll_back_to(self, _: Connection, savepoint: str, __: object) -> None:
        # A savepoint that was not noted is older than this outbox, and so than all its postings.
        del self._postings[self._savepoints.get(savepoint, 0) :]

    def _storing_after(self, commit: Callable[..., None]) -> Callable[..., None]:
        def commit_and_store(*two_phase: object) -> None:
            postings = self._postings
            if postings and not two_phase and self._is_doomed():
                postings = []
            self._clear()
            commit(*two_phase)
            if postings:
                _store(self._connection, postings)

        return commit_and_store

    def _is_doomed(self) -> bool:
        """After a failed statement, PostgreSQL answers COMMIT by rolling back, with no error."""
        if self._connection.dialect.name != "postgresql":
            return False
        try:
            self._connection.exec_driver_sql("SELECT 1").close()
        except DBAPIError as error:
            if error.connection_invalidated:
                raise
            return True
        return False
