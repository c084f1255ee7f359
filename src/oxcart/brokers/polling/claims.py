"""From received messages to claimed jobs. However often a job is delivered, one claim wins."""

import contextlib
import logging
from collections.abc import Sequence
from functools import cached_property
from time import monotonic

from msgspec.structs import replace
from uuid_utils import uuid7

from oxcart import checks, events
from oxcart.brokers.binding import Binding
from oxcart.brokers.driver import Message, Outgoing
from oxcart.brokers.envelope import Arrival
from oxcart.brokers.polling.client import QueueClient
from oxcart.brokers.polling.jobs import ClaimedJobs
from oxcart.brokers.polling.limits import Allowance
from oxcart.brokers.polling.table import Table
from oxcart.brokers.polling.unsent import is_unsent
from oxcart.engine.controls import until_no_conflict
from oxcart.errors import StoreError
from oxcart.model import ENDED, Change, Claim, Gate, JobRow, Move, State
from oxcart.policy import outcomes

log = logging.getLogger("oxcart.brokers")

LONGEST_WAIT = 2.0
MOST_WAITING = 1000
"""Past either of these, a message does its waiting on the broker."""


class Claimer:
    """Used only by the poll loop."""

    def __init__(
        self, binding: Binding, client: QueueClient, jobs: ClaimedJobs, table: Table | None
    ) -> None:
        self.waiting: list[Arrival] = []
        """Those that cannot run just yet, such as the duplicate of a running job. Acknowledging
        one could drop the only copy, and releasing it would count towards a redrive."""
        self._binding = binding
        self._client = client
        self._jobs = jobs
        self._table = table
        self._is_in_doubt = False
        """A claim failed, so the store may show jobs as running that nothing here holds."""

    def add(self, messages: list[Message]) -> None:
        if not self._binding.settings.envelope:
            self._give_ids([message for message in messages if not checks.is_name(message.id)])
            messages = [message for message in messages if checks.is_name(message.id)]
        self.waiting += map(self._binding.format.read, messages)

    def claim(self, worker: str, most: int, gates: Sequence[Gate]) -> None:
        """Claim up to `most` of the waiting. If this raises, they all go on waiting."""
        self._is_in_doubt = True
        decided = until_no_conflict(
            lambda: _Decisions(self._binding, worker, self._jobs).make(self.waiting, most, gates)
        )
        overruled: dict[str, Move] = {}
        if self._table:
            self._table.conclude([row for _, row in decided.ended])
            overruled = self._table.claim(decided.claims, worker, self._binding.engine.store.now())
        self._jobs.add(worker, decided.claims, decided.messages, overruled)
        self._is_in_doubt = False
        self._keep_waiting(decided.waiting)
        self._drop(decided.ended)

    def release_all(self) -> None:
        waiting, self.waiting = self.waiting, []
        self._client.release((arrival.message, 0.0) for arrival in waiting)

    def stop(self, worker: str) -> None:
        """Undo any claim that was only half made, which recovery would take for a crash."""
        if self._is_in_doubt:
            with contextlib.suppress(StoreError):
                until_no_conflict(self._hand_back_strays, worker)
        self.release_all()

    def _hand_back_strays(self, worker: str) -> None:
        store, tasks = self._binding.engine.store, self._binding.definition.names
        ids = {arrival.id for arrival in self.waiting if arrival.id not in self._jobs.messages}
        strays = [row for row in store.held(worker) if row.id in ids and row.task in tasks]
        updates = [outcomes.moved(r, outcomes.handed_back(outcomes.claim_of(r))) for r in strays]
        if updates:
            store.apply(Change(updates=updates))

    def _keep_waiting(self, delays: list[tuple[Arrival, float]]) -> None:
        self.waiting, later = [], []
        for arrival, delay in delays:
            if delay <= LONGEST_WAIT and len(self.waiting) < MOST_WAITING:
                self.waiting.append(arrival)
            else:
                later.append((arrival.message, max(delay, LONGEST_WAIT)))
        self._client.release(later)

    def _drop(self, ended: list[tuple[Arrival, JobRow]]) -> None:
        bus, queue = self._binding.engine.bus, self._binding.queue
        for arrival, row in ended:
            if arrival.problem:
                log.error("Queue %r has a new dead letter, %s. %s", queue, row.id, arrival.problem)
                bus.emit(events.MessageMalformed(queue, row.id, arrival.problem))
                bus.emit(events.JobFailed(row.id, row.task, queue, arrival.problem))
            else:
                bus.emit(events.MessageSkipped(queue, row.id))
        self._client.acknowledge([arrival.message for arrival, _ in ended])

    def _give_ids(self, messages: list[Message]) -> None:
        """Swap bare messages that have no id for copies that do, so that retries can be counted."""
        if not messages:
            return
        if self._client.enqueue([Outgoing(str(uuid7()), message.body) for message in messages]):
            self._client.acknowledge(messages)
        else:
            self._client.release((message, 0.0) for message in messages)
        self._jobs.expect_more_by(monotonic())


class _Decisions:
    """One try at deciding what becomes of some arrivals, and at writing that to the store."""

    def __init__(self, binding: Binding, worker: str, jobs: ClaimedJobs) -> None:
        self.claims: list[Claim] = []
        self.messages: dict[str, Message] = {}
        """Those of the claims, by job id."""
        self.ended: list[tuple[Arrival, JobRow]] = []
        """Their jobs have a final state, so their messages can go."""
        self.waiting: list[tuple[Arrival, float]] = []
        """Each with the seconds until its job is due: 0 if it is running, or there is no room."""
        self._binding = binding
        self._store = binding.engine.store
        self._worker = worker
        self._held = jobs.messages
        self._now = self._store.now()
        self._change = Change()
        self._room = 0

    def make(self, arrivals: Sequence[Arrival], most: int, gates: Sequence[Gate]) -> "_Decisions":
        """May raise `Conflict`."""
        allowance = Allowance(self._binding, gates)
        self._room = room = int(min(most, allowance.room))
        rows = self._store.read([arrival.id for arrival in arrivals], bare=True)
        seen = set()
        for arrival in arrivals:
            if arrival.id in seen or arrival.id in self._held:
                self.waiting.append((arrival, 0.0))
            else:
                seen.add(arrival.id)
                self._decide(arrival, rows.get(arrival.id))
        allowance.spend(room - self._room, self._change)
        self._write()
        return self

    def _decide(self, arrival: Arrival, row: JobRow | None) -> None:
        if row and row.task not in self._binding.definition.names:
            reason = f"its id {row.id!r} belongs to a job of another task, {row.task!r}"
            self.waiting.append((self._binding.format.dead_letter(arrival.message, reason), 0.0))
        elif arrival.problem:
            self.ended.append((arrival, row or self._add_dead_letter(arrival, arrival.problem)))
        elif row and row.ledger and is_unsent(row) and self._binding.settings.state is not None:
            # A replay, which the table would overrule until `UnsentJobs` has told it.
            self.waiting.append((arrival, 0.0))
        elif row is None or row.state is State.QUEUED:
            self._claim_if_room(arrival, row)
        elif row.state in ENDED:
            self.ended.append((arrival, row))
        elif row.state is State.SCHEDULED and row.run_at > self._now:
            self.waiting.append((arrival, row.run_at - self._now))
        elif row.state is State.SCHEDULED:
            self._claim_if_room(arrival, row)
        elif row.state is State.RUNNING and self._is_stranded(row):
            self._claim(arrival, row)
        else:
            self.waiting.append((arrival, 0.0))

    def _claim_if_room(self, arrival: Arrival, row: JobRow | None) -> None:
        if self._room:
            self._room -= 1
            self._claim(arrival, row)
        else:
            self.waiting.append((arrival, 0.0))

    def _claim(self, arrival: Arrival, row: JobRow | None) -> None:
        if row is None:
            self._change.inserts.append(row := self._new_row(arrival))
        else:
            self._change.updates.append(row := replace(row))
        row.state, row.worker, row.started_at = State.RUNNING, self._worker, self._now
        claim = outcomes.claim_of(row)
        claim.args, claim.queue = arrival.args, self._binding.queue
        self.claims.append(claim)
        self.messages[claim.id] = arrival.message

    def _add_dead_letter(self, arrival: Arrival, problem: str) -> JobRow:
        row = outcomes.ended_unrun(self._new_row(arrival), State.FAILED, problem, self._now)
        self._change.inserts.append(row)
        return row

    def _new_row(self, arrival: Arrival) -> JobRow:
        queue, task, now = self._binding.queue, self._binding.definition.name, self._now
        return JobRow(
            arrival.id, queue, task, arrival.args, "", 0, arrival.options, State.QUEUED, now, now
        )

    def _write(self) -> None:
        if self._change.inserts or self._change.updates:
            self._store.apply(self._change)
        # Moves and cancels name a job by the `seq` that the store has only now given it.
        if new := [claim for claim in self.claims if not claim.seq]:
            rows = self._store.read([claim.id for claim in new], bare=True)
            for claim in new:
                claim.seq = rows[claim.id].seq

    def _is_stranded(self, row: JobRow) -> bool:
        """Whether it was claimed in a write whose reply was lost, or under a lease that was."""
        return row.worker == self._worker or row.worker not in self._workers

    @cached_property
    def _workers(self) -> set[str]:
        return {worker.id for worker in self._store.workers()}
