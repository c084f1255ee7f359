"""One queue's poll loop in one worker. It receives only what the runners have room for."""

import contextlib
import logging
import threading
from collections.abc import Sequence
from time import monotonic

from oxcart.brokers.admitter import Admitter
from oxcart.brokers.binding import Binding
from oxcart.brokers.custody import Custody
from oxcart.brokers.driver import explain
from oxcart.brokers.gates import Allowance
from oxcart.brokers.outage import Outage
from oxcart.brokers.relay import Relay
from oxcart.brokers.settler import Delivery, Ending, Settler
from oxcart.brokers.state import Table
from oxcart.brokers.status import PollerStatus, PollState
from oxcart.model import Claim, Gate, Move
from oxcart.policy.outcomes import handed_back
from oxcart.stores.claiming import RECHECK, covers
from oxcart.worker.chores.chore import WorkerView

log = logging.getLogger("oxcart.brokers")

REST = 0.25
ROOM_LASTS = 0.6
"""A worker with room asks for jobs several times in this long, so silence means that it is full."""
LONGEST_READY = 10.0
"""How long a job waits for a slot that another queue took, before other workers get a chance."""


class Poller:
    def __init__(self, worker: WorkerView, binding: Binding) -> None:
        self.binding = binding
        self.has_more = False
        """Whether the broker had messages when it was last asked."""
        self._worker = worker
        self._table = table = _table_of(binding)
        self._outage = outage = Outage(binding, worker.lease.beat_soon)
        self._custody = custody = Custody(binding, outage)
        self._settler = Settler(worker, binding, custody, table)
        self._admitter = Admitter(binding, outage, custody, self._settler, table)
        self._relay = Relay(binding, outage, table)
        self._lock = threading.Lock()
        self._ready: dict[str, tuple[Delivery, Claim, float]] = {}
        self._taken: dict[str, tuple[Delivery, Claim]] = {}
        self._room, self._room_at, self._empty_at = 0, 0.0, 0.0
        self._state: PollState = "polling"
        self._error: str | None = None
        self._wake, self._stopping, self._closed = (threading.Event() for _ in range(3))
        self._threads = [
            threading.Thread(target=run, name=f"oxcart-broker-{binding.queue}", daemon=True)
            for run in (self._poll, self._settler.run, self._keep)
        ]
        for thread in self._threads:
            thread.start()

    # On the supervisor's thread

    def take(self, count: int, free: int) -> list[Claim]:
        if self._obstacle():
            return []
        room = free if self._gates() else count
        with self._lock:
            claims = []
            for id in list(self._ready)[:room]:
                delivery, claim, _ = self._ready.pop(id)
                self._taken[id] = delivery, claim
                claims.append(claim)
            self._room, self._room_at = room - len(claims), monotonic()
        if self._room and self._state == "full":
            self._wake.set()
        return claims

    def settle(self, moves: Sequence[Move]) -> None:
        taken = self._taken
        self._settler.add([Ending(*taken.pop(m.id), m) for m in moves if m.id in taken])

    def expect_more(self) -> None:
        """A job has ended, and may have published others."""
        self._settler.expect_by(monotonic())

    def tend(self) -> None:
        """Give back the claimed jobs that are not about to start."""
        self._hand_back(0.0 if self._obstacle() else LONGEST_READY)

    def wind_down(self) -> None:
        self._stopping.set()
        self._wake.set()
        self._hand_back(0.0)

    def disown(self) -> None:
        self._hand_back(0.0)
        taken, self._taken = self._taken, {}
        self._settler.add([Ending(delivery, claim, None) for delivery, claim in taken.values()])

    def is_busy(self) -> bool:
        if len(self._custody) or self._settler.is_busy:
            return True
        if self._stopping.is_set() or self._obstacle() == "paused":
            return False
        return self._empty_at <= self._settler.expected_by

    def close(self, deadline: float) -> None:
        self.wind_down()
        self._closed.set()
        self._settler.close()
        for thread in self._threads:
            thread.join(max(0.0, deadline - monotonic()))

    def status(self) -> PollerStatus:
        """Safe on any thread."""
        state, state_error = self._obstacle() or self._state, self._error or self._settler.error
        if self._outage.breaker != "closed":
            state = "broker_down"
        elif state_error:
            state = "state_down"
        return PollerStatus(
            worker=self._worker.lease.worker_id,
            state=state,
            breaker=self._outage.breaker,
            error=self._outage.error or state_error,
            held=len(self._custody),
            received=self._custody.received,
        )

    def _hand_back(self, after: float) -> None:
        with self._lock:
            now = monotonic()
            stale = [id for id, (_, _, since) in self._ready.items() if now - since >= after]
            jobs = [self._ready.pop(id) for id in stale]
        if jobs:
            self._settler.add([Ending(delivery, c, handed_back(c)) for delivery, c, _ in jobs])

    def _gates(self) -> list[Gate]:
        lane = self.binding.queue, self.binding.definition.name, ""
        return [gate for gate in self._worker.selector.gates if covers(gate, *lane)]

    def _obstacle(self) -> PollState | None:
        pauses, binding = self._worker.selector.controls.pauses, self.binding
        if self._stopping.is_set():
            return "stopped"
        if pauses.all and any(pauses.covering(binding.queue, n) for n in binding.definition.names):
            return "paused"
        return "breaker_open" if any(gate.concurrency == 0 for gate in self._gates()) else None

    # On its own threads

    def _poll(self) -> None:
        self._check_redrive()
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                rest, self._error = self._turn(), None
            except Exception as error:
                if self._error is None:
                    log.error("Queue %r cannot claim jobs: %s", self.binding.queue, explain(error))
                rest, self._error = 2 * REST, explain(error)
            if rest > 0:
                (self._wake if self._state == "full" else self._stopping).wait(rest)
        self._admitter.give_back()
        self._worker.nudge()

    def _turn(self) -> float:
        """Returns how long to rest."""
        if self._obstacle() or self._outage.breaker == "open":
            return RECHECK
        self._relay.run_if_due()
        if self._admitter.parked:
            self._admit(self._wanted())
        # Set first, so that room which comes up from here on is sure to wake the loop.
        self._state = "full"
        if not (wanted := self._wanted()):
            return REST
        self._state = "polling"
        allowance = Allowance(self._worker.engine.store, self.binding.queue, self._gates())
        if not allowance.room:
            self._state = "limited"
            self._wake.wait(RECHECK / 2)
            return 0.0
        return self._receive(int(min(wanted, allowance.room)))

    def _receive(self, limit: int) -> float:
        began, wait = monotonic(), self.binding.settings.poll_interval
        if self._admitter.parked:
            wait = min(wait, REST)
        messages = self._custody.receive(limit, wait)
        self.has_more = bool(messages)
        if messages is None:
            return min(wait, REST)
        if not messages:
            self._empty_at = began
            return began + wait - monotonic()
        self._empty_at = 0.0
        self._admitter.add(messages)
        if self._obstacle():
            self._admitter.give_back()
        elif self._admitter.parked:
            self._admit(len(messages))
        return 0.0

    def _wanted(self) -> int:
        with self._lock:
            room = self._room - len(self._ready) if monotonic() - self._room_at < ROOM_LASTS else 0
        return max(0, min(room, self.binding.settings.batch_size))

    def _admit(self, most: int) -> None:
        lease = self._worker.lease
        worker = lease.worker_id
        if lease.is_revoked or not (jobs := self._admitter.admit(worker, most, self._gates())):
            return
        with self._lock:
            if lease.is_revoked or lease.worker_id != worker or self._stopping.is_set():
                self._settler.add([Ending(delivery, c, handed_back(c)) for delivery, c in jobs])
            else:
                now = monotonic()
                self._ready.update((claim.id, (delivery, claim, now)) for delivery, claim in jobs)
        self._worker.nudge()

    def _keep(self) -> None:
        """This has a thread to itself, so that a slow store cannot cost a message its hiding."""
        while not self._closed.wait(self.binding.settings.visibility / 6):
            self._custody.extend()
            if self._table and (ids := list(self._settler.in_hand)):
                lease = self._worker.lease
                try:
                    self._table.renew(ids, lease.worker_id, monotonic() + lease.clock_offset)
                except Exception as error:
                    log.warning("Claims on %r not renewed: %s", self.binding.queue, explain(error))

    def _check_redrive(self) -> None:
        binding, attempts = self.binding, self.binding.definition.retry.attempts
        # This is only advice, and the loop will meet any fault that matters.
        with contextlib.suppress(Exception):
            if (most := binding.driver.max_deliveries(binding.queue)) and most <= attempts:
                log.warning(
                    "Queue %r gives up on a message after %d deliveries, but %s makes up to %d "
                    "attempts, and restarts add more. Raise the queue's limit",
                    *(binding.queue, most, binding.definition.name, attempts),
                )


def _table_of(binding: Binding) -> Table | None:
    definition, settings = binding.definition, binding.settings
    if settings.state is None:
        return None
    return Table(settings.state, definition.name, settings.visibility, definition.max_recoveries)
