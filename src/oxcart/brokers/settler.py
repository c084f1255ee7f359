"""The end of a delivery: record the outcome, and only then tell the broker."""

import logging
import threading
from time import monotonic
from typing import NamedTuple

from oxcart.brokers import books
from oxcart.brokers.binding import Binding
from oxcart.brokers.custody import Custody
from oxcart.brokers.driver import Message, explain
from oxcart.brokers.state import Table
from oxcart.engine.controls import until_no_conflict
from oxcart.model import ENDED, Claim, Move
from oxcart.worker import reports
from oxcart.worker.chores.chore import WorkerView

log = logging.getLogger("oxcart.brokers")

RETRY_AFTER = 0.5
PAGE = 2000
LATENESS = 1.0
"""Brokers round delays up, SQS to whole seconds."""


class Delivery(NamedTuple):
    """The message behind a claimed job."""

    message: Message
    worker: str


class Ending(NamedTuple):
    delivery: Delivery
    claim: Claim
    move: Move | None
    """`None` for a job that went down with the worker's lease, and is recovery's to record."""
    is_news: bool = True


class Settler:
    def __init__(
        self, worker: WorkerView, binding: Binding, custody: Custody, table: Table | None
    ) -> None:
        self.in_hand: dict[str, Delivery] = {}
        """By job id, from the claim until the outcome is recorded."""
        self.error: str | None = None
        self.expected_by = 0.0
        """Until then, finding the queue empty does not show that it is drained."""
        self._worker = worker
        self._queue = binding.queue
        self._custody = custody
        self._table = table
        self._endings: list[Ending] = []
        self._changed = threading.Condition()
        self._is_closed = False

    @property
    def is_busy(self) -> bool:
        return bool(self._endings)

    def add(self, endings: list[Ending]) -> None:
        with self._changed:
            self._endings += endings
            self._changed.notify()

    def expect_by(self, time: float) -> None:
        with self._changed:
            self.expected_by = max(self.expected_by, time)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def run(self) -> None:
        while batch := self._next_batch():
            try:
                recorded = self._record(batch)
            except Exception as error:
                if self.error is None:
                    log.error("Outcomes on %r wait to be recorded: %s", self._queue, explain(error))
                self.error = explain(error)
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, RETRY_AFTER)
                continue
            self.error = None
            self._tell(batch, recorded)
            with self._changed:
                del self._endings[: len(batch)]
            self._worker.nudge()

    def _next_batch(self) -> list[Ending]:
        with self._changed:
            self._changed.wait_for(lambda: self._endings or self._is_closed)
            return [] if self._is_closed else self._endings[:PAGE]

    def _record(self, batch: list[Ending]) -> set[tuple[str, str]]:
        """Returns the (worker, job id) of each outcome that stands."""
        recorded: set[tuple[str, str]] = set()
        for worker in {ending.delivery.worker for ending in batch}:
            if moves := [e.move for e in batch if e.move and e.delivery.worker == worker]:
                if self._table:
                    self._table.record(moves, worker)
                ids = until_no_conflict(books.record, self._worker.engine.store, worker, moves)
                recorded.update((worker, id) for id in ids)
        return recorded

    def _tell(self, batch: list[Ending], recorded: set[tuple[str, str]]) -> None:
        now = monotonic() + self._worker.lease.clock_offset
        done, again, claims, moves = [], [], [], []
        for delivery, claim, move, is_news in batch:
            if self.in_hand.get(claim.id) is delivery:
                del self.in_hand[claim.id]
            if move is None or (delivery.worker, claim.id) not in recorded:
                again.append((delivery.message, 0.0))
                continue
            if move.state in ENDED:
                done.append(delivery.message)
            else:
                again.append((delivery.message, (move.run_at or now) - now))
            if is_news:
                claims.append(claim)
                moves.append(move)
        reports.report(self._worker.engine.bus, claims, moves)
        self._custody.acknowledge(done)
        self._custody.release(again)
        if again:
            self.expect_by(monotonic() + max(delay for _, delay in again) + LATENESS)
