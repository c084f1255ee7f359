"""Publishing the jobs that reached the store without a message: replays, and sends by name."""

from time import monotonic

from msgspec.structs import replace

from oxcart.brokers.binding import ON_BROKER, Binding
from oxcart.brokers.envelope import MALFORMED_ID
from oxcart.brokers.polling.client import QueueClient
from oxcart.brokers.polling.table import Table
from oxcart.engine.controls import until_no_conflict
from oxcart.engine.resolver import report_ended
from oxcart.errors import InvalidArguments
from oxcart.model import Change, JobFilter, JobRow, State
from oxcart.policy import outcomes

EVERY = 0.5
PAGE = 200
SHARE_OF_TIME = 0.02
"""A scan is slower the more jobs are queued, so scans then come less often."""
LONGEST_REST = 10.0


class UnsentJobs:
    """Goes round the task's queued rows a page at a time."""

    def __init__(self, binding: Binding, client: QueueClient, table: Table | None) -> None:
        self._binding = binding
        self._store = binding.engine.store
        self._client = client
        self._table = table
        self._cursors: dict[str, int | None] = dict.fromkeys(binding.definition.names)
        self._next_at = 0.0
        self._has_published = False

    def publish_if_due(self) -> None:
        if (began := monotonic()) < self._next_at:
            return
        self._has_published = False
        for task, cursor in self._cursors.items():
            # A round never ends while a backlog lasts, and replays are among the oldest rows.
            if cursor is not None:
                self._publish_page(task, None)
            self._cursors[task] = self._publish_page(task, cursor)
        if not self._has_published:
            rest = min((monotonic() - began) / SHARE_OF_TIME, LONGEST_REST)
            self._next_at = monotonic() + max(EVERY, rest)

    def _publish_page(self, task: str, cursor: int | None) -> int | None:
        """Returns the cursor of the next page."""
        which = JobFilter([State.QUEUED], task=task)
        page = self._store.scan(which, PAGE, cursor, oldest_first=True, bare=True)
        if ids := [row.id for row in page if is_unsent(row)]:
            self._publish([row for row in self._store.read(ids).values() if is_unsent(row)])
        return page[-1].seq if len(page) == PAGE else None

    def _publish(self, rows: list[JobRow]) -> None:
        now, messages, updates = self._store.now(), [], []
        if self._table:
            self._table.reopen([row.id for row in rows if row.ledger])
        for row in rows:
            try:
                if MALFORMED_ID.fullmatch(row.id):
                    raise InvalidArguments("Malformed message: it holds no job to run again")
                messages.append(self._binding.outgoing(replace(row, run_at=now), now))
                updates.append(replace(row, args=b"", worker=ON_BROKER))
            except InvalidArguments as error:
                updates.append(outcomes.ended_unrun(row, State.FAILED, str(error), now))
        if self._client.enqueue(messages):
            until_no_conflict(self._mark, updates)
            self._has_published = True

    def _mark(self, updates: list[JobRow]) -> None:
        """A row that has changed since was claimed or cancelled, and needs no mark."""
        rows = self._store.read([row.id for row in updates], bare=True)
        versions = {id: row.version for id, row in rows.items()}
        if updates := [row for row in updates if versions.get(row.id) == row.version]:
            self._store.apply(Change(updates=updates))
            report_ended(self._binding.engine, updates)
            if self._table:
                self._table.conclude([row for row in updates if row.state is State.FAILED])


def is_unsent(row: JobRow) -> bool:
    return row.state is State.QUEUED and row.worker is None
