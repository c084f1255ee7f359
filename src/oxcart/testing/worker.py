"""The worker of a harness. It claims and settles as a real one does, but only when it is asked."""

import math
from collections.abc import Sequence
from typing import cast

from msgspec.structs import replace

from oxcart.engine.actions import finish_cancels
from oxcart.engine.controls import until_no_conflict
from oxcart.engine.core import Engine
from oxcart.engine.definition import Definition, Executor
from oxcart.engine.resolver import catch_up
from oxcart.model import Claim, Exchanged, Gate, Move, Offer, Want
from oxcart.schedules.firing import Firing
from oxcart.worker.balancer import Balancer
from oxcart.worker.chores.chore import Chore, WorkerView
from oxcart.worker.chores.promotion import PAGE
from oxcart.worker.dispatcher import Dispatcher
from oxcart.worker.exchanger import Exchanger
from oxcart.worker.lease import Lease
from oxcart.worker.options import check_options
from oxcart.worker.pool import Pool
from oxcart.worker.selector import Selector
from oxcart.worker.status import Status
from oxcart.worker.unsettled import Unsettled

LEASE = 1e12
"""No leap of the clock makes the worker look dead."""


class SteppedWorker:
    def __init__(self, engine: Engine) -> None:
        options = check_options({"threads": 1}, embedded=True)
        self._engine = engine
        self._unsettled = unsettled = Unsettled()
        self._selector = selector = _PlainSelector(engine, options, unsettled)
        self.lease = lease = Lease(engine.store, LEASE, lambda: status.presence(), _unheard)
        worker = WorkerView(engine, options, lease, selector, _unheard, _unheard)
        self._firing, self._horizon, self._slot = Firing(worker), _Horizon(worker), _Slot()
        chores = [self._firing, self._horizon]
        pool = _NoRunners(engine, options, lease, selector, unsettled, None)
        status: Status = Status(engine, options, lease, pool, selector, chores)
        self._dispatcher = Dispatcher(selector, cast(Balancer, self._slot), pool, unsettled)
        self._exchanger = Exchanger(worker, self._dispatcher, unsettled, chores)
        selector.read_controls(-1, lease.sync_clock())
        lease.take()

    def claim(self) -> Claim | None:
        """The next job that can start at this instant."""
        while True:
            self.tidy()
            self._trade(may_claim=True)
            if self._slot.claims:
                return self._slot.claims.pop()
            if not self._unsettled.moves and self._chores_at() > self._engine.store.now():
                return None

    def finish(self, claim: Claim, move: Move) -> None:
        self._unsettled.add(claim, move)
        self._trade(may_claim=False)

    def tidy(self) -> None:
        """Do the chores that are due, so that every job which could start is queued."""
        self._trade(may_claim=False)
        store, controls = self._engine.store, self._selector.controls
        if controls.cancels:
            until_no_conflict(finish_cancels, self._engine, controls)
        if _time(self._firing.due_at) <= store.now():
            until_no_conflict(self._firing.run)
        catch_up(self._engine)
        store.promote(PAGE)

    def next_at(self) -> float:
        """When a job, a tick or a breaker is next due, once `claim` has found nothing."""
        return min(self._chores_at(), self._selector.changes_at)

    def close(self) -> None:
        self.lease.end(holds_nothing=True)

    def _chores_at(self) -> float:
        return min(self._horizon.chores_at, _time(self._firing.due_at))

    def _trade(self, may_claim: bool) -> None:
        self._dispatcher.is_open = may_claim
        self._exchanger.trade(has_jobs=True, has_news=True)


class _PlainSelector(Selector):
    def replan(self, now: float) -> None:
        super().replan(now)
        self.gates = [self._without_margin(gate) if gate.rate else gate for gate in self.gates]

    def _without_margin(self, gate: Gate) -> Gate:
        """A rate's margin is for the time between claim and start, and here there is none."""
        registry = self._engine.registry
        limit = (registry.queues[gate.queue] if gate.queue else registry.tasks[gate.tasks[0]]).limit
        return replace(gate, window=limit.window) if limit else gate

    def _executor_of(self, definition: Definition) -> Executor:
        """All jobs wait for the same slot, so they start in the store's own order."""
        return "thread"


class _NoRunners(Pool):
    def can_grow(self, executor: Executor) -> bool:
        return False


class _Slot:
    """Stands in for the balancer, with room for one job."""

    def __init__(self) -> None:
        self.claims: list[Claim] = []

    def room(self, executor: Executor, now: float) -> tuple[int, int]:
        return 1, 1

    def heard(self, executor: Executor, want: Want, offer: Offer) -> None:
        pass

    def feed(self, executor: Executor, claims: list[Claim], now: float) -> list[Claim]:
        self.claims += claims
        return []


class _Horizon(Chore):
    """What the latest exchange said about the future, on the store's clock."""

    chores_at = math.inf

    def notice(self, exchanged: Exchanged, claims: Sequence[Claim], moves: Sequence[Move]) -> None:
        self.chores_at = min(_time(exchanged.due_at), _time(exchanged.mail_at))

    def run(self) -> float:
        return math.inf


def _time(moment: float | None) -> float:
    return math.inf if moment is None else moment


def _unheard() -> None:
    """This worker never sleeps, so it needs no waking."""
