"""Deleting what has been kept for long enough."""

from time import monotonic

from oxcart.engine.waiting import seen_by_all_waiters
from oxcart.model import JobFilter, State
from oxcart.worker.chores.chore import Chore

PAGE = 2000
TRIM_PAGE = 10_000
"""Stores with a cap keep their jobs in memory, so this must keep up with the fastest drain."""
DONE_WITH = JobFilter((State.COMPLETED, State.CANCELLED))


class Retention(Chore):
    def run(self) -> float:
        store, retention, began = self.engine.store, self.engine.settings.retention, monotonic()
        seen = seen_by_all_waiters(store)
        purged = store.purge(DONE_WITH, min(seen, store.now() - retention), PAGE)
        trimmed = store.trim(seen, TRIM_PAGE)
        if purged == PAGE or trimmed == TRIM_PAGE:
            # Deleting a job is cheaper than running one, so a third of the time keeps up.
            return 2 * (monotonic() - began)
        return min(max(retention / 2, 0.5), 5)
