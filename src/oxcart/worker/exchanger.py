"""The worker's dealings with the store: outcomes go in, jobs and news come out."""

import contextlib
import math
from collections.abc import Sequence
from time import monotonic
from typing import Protocol

from oxcart.engine.controls import until_no_conflict
from oxcart.engine.definition import Executor
from oxcart.engine.recovery import count_recoveries
from oxcart.errors import StoreError
from oxcart.model import Exchanged, Offer, Want
from oxcart.policy.outcomes import claim_of
from oxcart.worker.breakers import Breakers
from oxcart.worker.chores.chore import Chore, WorkerView
from oxcart.worker.outcome_events import emit_outcomes
from oxcart.worker.sources import Source
from oxcart.worker.unsettled import Unsettled

POLL = 1.0
"""Hints wake the worker. This only covers those that are lost."""
PROGRESS_EVERY = 0.1


class Runners(Protocol):
    """Whatever runs the jobs: a worker's `Dispatcher`, or the one slot of a test harness."""

    def want(self, executor: Executor, among: frozenset[str] | None = None) -> Want | None: ...
    def place(
        self, executor: Executor, want: Want, offer: Offer, store_now: float, was_outdated: bool
    ) -> None: ...
    def obey_controls(self) -> None: ...
    def held_ids(self) -> set[str]: ...


class Exchanger:
    def __init__(
        self,
        worker: WorkerView,
        runners: Runners,
        unsettled: Unsettled,
        chores: Sequence[Chore],
    ) -> None:
        self.may_have_jobs: set[Executor] = set()
        """The executors for which the store may have jobs."""
        self.is_in_doubt = False
        """An exchange failed, so the store may have given this worker jobs that it never got."""
        self.poll_at = 0.0
        self.sources = [chore for chore in chores if isinstance(chore, Source)]
        self._engine = worker.engine
        self._store = worker.engine.store
        self._lease = worker.lease
        self._selector = worker.selector
        self._runners = runners
        self._unsettled = unsettled
        self._chores = chores
        self._breakers = Breakers(worker.engine)
        self._sequence = 0
        self._progress_at = 0.0

    def turn(self, has_jobs: bool, has_news: bool) -> None:
        now, store_now = monotonic(), self._lease.sync_clock()
        if has_news := has_news or now >= self.poll_at:
            self.poll_at = now + POLL
        if has_jobs or has_news:
            self.may_have_jobs.update(self._selector.served)
        if not self._selector.is_current(store_now):
            self._selector.replan(store_now)
            self._obey_plan()
            self._lease.beat_soon()
        self._write_notes(now)
        self._tell_breakers(store_now)
        for source in self.sources:
            self._exchange_with(source, store_now)
        if self._unsettled.moves and self._selector.gates:
            # A job that ends may open a gate, and no hint says so.
            self.may_have_jobs.update(self._selector.served)
        wants = {} if self.is_in_doubt else self._wants()
        if has_news or wants or self._unsettled.moves or self.is_in_doubt:
            self._exchange(wants)

    def next_at(self) -> float:
        """When there is more to exchange, unless something happens first."""
        if self._unsettled.moves or self._wants():
            return 0.0
        progress_at = self._progress_at if self._unsettled.progress else math.inf
        return min(self.poll_at, progress_at, self._selector.changes_at - self._lease.clock_offset)

    def start_over(self) -> None:
        """Forget all that belonged to a lease that is lost."""
        self._unsettled.take()
        self._unsettled.progress.clear()
        for source in self.sources:
            source.disown()
        self.is_in_doubt, self.poll_at = False, 0.0

    def _wants(self) -> dict[Executor, Want]:
        wants = {}
        for executor in list(self.may_have_jobs):
            if want := self._runners.want(executor):
                if want.tasks:
                    wants[executor] = want
                else:
                    self.may_have_jobs.remove(executor)
        return wants

    def _exchange(self, wants: dict[Executor, Want]) -> None:
        was_in_doubt, self.is_in_doubt = self.is_in_doubt, True
        self._sequence += 1
        exchanged = self._store.exchange(
            self._lease.worker_id,
            self._sequence,
            self._unsettled.moves,
            list(wants.values()),
            self._selector.gates,
        )
        claims, moves = self._unsettled.take()
        try:
            if was_in_doubt:
                self._hand_back_strays()
            self._dispatch(wants, exchanged)
            self.is_in_doubt = False
        finally:
            emit_outcomes(self._engine.bus, claims, moves)
            for chore in self._chores:
                chore.notice(exchanged, claims, moves)

    def _dispatch(self, wants: dict[Executor, Want], exchanged: Exchanged) -> None:
        store_now = self._lease.sync_clock()
        if was_outdated := exchanged.revision != self._selector.revision:
            self._selector.read_controls(exchanged.revision, store_now)
        for (executor, want), offer in zip(wants.items(), exchanged.offers, strict=True):
            self._runners.place(executor, want, offer, store_now, was_outdated)
            if not offer.more:
                self.may_have_jobs.discard(executor)
            if offer.retry_at is not None:
                self.poll_at = min(self.poll_at, offer.retry_at - self._lease.clock_offset)
        if was_outdated:
            self._obey_plan()

    def _exchange_with(self, source: Source, store_now: float) -> None:
        for executor in self._selector.served:
            want = self._runners.want(executor, among=source.tasks)
            if want and want.tasks:
                self._runners.place(executor, want, source.take(want), store_now, False)
        self._unsettled.pass_through(source.tasks, source.settle)

    def _obey_plan(self) -> None:
        self.may_have_jobs = set(self._selector.served)
        self._runners.obey_controls()

    def _write_notes(self, now: float) -> None:
        """These are only for show, so failing to write them holds nothing up."""
        unsettled = self._unsettled
        # Progress is fenced, so it has to go before the move that lets go of its job.
        if unsettled.progress and (
            now >= self._progress_at
            or any(move.id in unsettled.progress for move in unsettled.moves)
        ):
            progress, unsettled.progress = unsettled.progress, {}
            self._progress_at = now + PROGRESS_EVERY
            with contextlib.suppress(StoreError):
                self._store.note(self._lease.worker_id, list(progress.values()))
        if unsettled.recoveries:
            recoveries, unsettled.recoveries = unsettled.recoveries, 0
            with contextlib.suppress(StoreError):
                until_no_conflict(count_recoveries, self._store, recoveries)

    def _tell_breakers(self, store_now: float) -> None:
        """This comes before the exchange, so that the slots which it frees meet an open breaker."""
        if self._selector.has_breakers:
            self._breakers.observe(*self._unsettled.observe(), self._selector.controls)
            if self._breakers.record():
                self._selector.read_controls(self._selector.revision, store_now)
                self._obey_plan()

    def _hand_back_strays(self) -> None:
        known, sourced = self._runners.held_ids(), self._selector.sourced
        held = self._store.held(self._lease.worker_id)
        strays = (row for row in held if row.id not in known and row.task not in sourced)
        self._unsettled.hand_back(map(claim_of, strays))
        self.may_have_jobs = set(self._selector.served)
