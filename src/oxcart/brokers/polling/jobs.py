"""A queue's claimed jobs in one worker, from the claim until the broker is told the outcome.

    add ─► take ─► (a runner) ─► settle ─► (the worker's exchange) ─► recorded ─► the broker

With a team's own table, an outcome is written there between `settle` and the exchange. One
with follow-ups is written after it: a table that knew first would keep a crash from rerunning the
job, and only the exchange stores them.
"""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from oxcart.brokers.driver import Message
from oxcart.brokers.polling.background import Background
from oxcart.brokers.polling.client import QueueClient
from oxcart.brokers.polling.table import Table
from oxcart.model import ENDED, Claim, Move
from oxcart.policy.outcomes import handed_back
from oxcart.worker.chores.chore import WorkerView

ROOM_LASTS = 0.6
"""A worker with room asks for jobs several times in this long, so silence means that it is full."""
LATENESS = 1.0
"""Brokers round delays up, SQS to whole seconds."""


class Outcomes(NamedTuple):
    worker: str
    claims: Sequence[Claim]
    moves: Sequence[Move]


class LateOutcome(NamedTuple):
    """One that the store has, and the table has yet to hear."""

    worker: str
    move: Move
    message: Message


class Answer(NamedTuple):
    """What to tell the broker."""

    acknowledge: list[Message]
    release: list[tuple[Message, float]]
    """Each with when it is to come back, on the monotonic clock."""


class ClaimedJobs:
    """The poll loop adds jobs. The rest is for the supervisor's thread, and never blocks."""

    def __init__(
        self, worker: WorkerView, queue: str, client: QueueClient, table: Table | None
    ) -> None:
        self.messages: dict[str, Message] = {}
        """By job id, until the outcome is recorded."""
        self.expected_by = 0.0
        """Until then, finding the queue empty does not show that it is drained."""
        self._lease, self._nudge = worker.lease, worker.nudge
        self._client = client
        self._lock = threading.RLock()
        self._ready: deque[tuple[Claim, float]] = deque()
        """Those that no runner has taken, each with when it was claimed."""
        self._room, self._room_at = 0, 0.0
        self._is_closed = False
        self._for_store: deque[Outcomes] = deque()
        self._for_broker = Background(queue, self._tell_broker, worker.nudge)
        self._for_table: Background[Outcomes] | None = None
        self._late: Background[LateOutcome] | None = None
        if table:
            self._for_table = Background(queue, partial(self._tell_table, table), worker.nudge)
            self._late = Background(queue, partial(self._tell_table_late, table), worker.nudge)

    @property
    def room(self) -> int:
        """How many more jobs the runners would take."""
        with self._lock:
            is_recent = monotonic() - self._room_at < ROOM_LASTS
            return max(0, self._room - len(self._ready)) if is_recent else 0

    @property
    def is_busy(self) -> bool:
        return bool(self.messages) or any(each.is_busy for each in self._backgrounds())

    @property
    def table_error(self) -> str | None:
        return next(filter(None, (each.error for each in self._backgrounds())), None)

    def add(
        self,
        worker: str,
        claims: list[Claim],
        messages: Mapping[str, Message],
        overruled: Mapping[str, Move],
    ) -> None:
        """`overruled` has, by job id, the moves to make in place of running."""
        if not claims:
            return
        with self._lock:
            lease, now = self._lease, monotonic()
            if is_ours := not (self._is_closed or lease.is_revoked) and lease.worker_id == worker:
                self.messages.update(messages)
                self._ready += [(claim, now) for claim in claims if claim.id not in overruled]
                unrun = [claim for claim in claims if claim.id in overruled]
                self._record(unrun, [overruled[claim.id] for claim in unrun])
        if not is_ours:
            self._client.release((message, 0.0) for message in messages.values())
        self._nudge()

    def take(self, room: int) -> list[Claim]:
        with self._lock:
            claims = [self._ready.popleft()[0] for _ in range(min(room, len(self._ready)))]
            self._room, self._room_at = room - len(claims), monotonic()
        return claims

    def hand_back(self, ready_for: float = 0.0) -> None:
        """Give up the jobs that no runner has taken in this long."""
        with self._lock:
            claims, before = [], monotonic() - ready_for
            while self._ready and self._ready[0][1] <= before:
                claims.append(self._ready.popleft()[0])
        if claims:
            self._record(claims, [handed_back(claim) for claim in claims])
            self._nudge()

    def settle(self, claims: Sequence[Claim], moves: Sequence[Move]) -> list[Outcomes]:
        """Returns all the outcomes that are ready for the store."""
        self._record(claims, moves)
        ready = [self._for_store.popleft() for _ in range(len(self._for_store))]
        return [outcomes for outcomes in ready if outcomes.worker == self._lease.worker_id]

    def recorded(self, moves: Sequence[Move]) -> None:
        """The store has these outcomes, so now the broker may hear of them."""
        answer, offset = Answer([], []), self._lease.clock_offset
        for move in moves:
            # A job that the store handed out, before its task was bound, has no message.
            if (message := self.messages.pop(move.id, None)) is None:
                continue
            if self._late and move.follow_ups is not None:
                self._late.add(LateOutcome(self._lease.worker_id, move, message))
            elif move.state in ENDED:
                answer.acknowledge.append(message)
            else:
                answer.release.append((message, move.run_at - offset if move.run_at else 0.0))
        self._for_broker.add(answer)

    def disown(self) -> None:
        """Leave every job to recovery, and return its message."""
        with self._lock:
            messages = list(self.messages.values())
            self.messages.clear()
            self._ready.clear()
        self._for_broker.add(Answer([], [(message, 0.0) for message in messages]))

    def expect_more_by(self, time: float) -> None:
        with self._lock:
            self.expected_by = max(self.expected_by, time)

    def close(self, deadline: float) -> None:
        self._is_closed = True
        self.disown()
        for background in self._backgrounds():
            background.close(deadline)

    def _backgrounds(self) -> list[Background[Any]]:
        return [each for each in (self._for_broker, self._for_table, self._late) if each]

    def _record(self, claims: Sequence[Claim], moves: Sequence[Move]) -> None:
        if not moves:
            return
        outcomes = Outcomes(self._lease.worker_id, claims, moves)
        if self._for_table:
            self._for_table.add(outcomes)
        else:
            self._for_store.append(outcomes)

    # In the background

    def _tell_table(self, table: Table, batch: list[Outcomes]) -> None:
        for outcomes in batch:
            table.record([m for m in outcomes.moves if m.follow_ups is None], outcomes.worker)
        self._for_store += batch

    def _tell_table_late(self, table: Table, batch: list[LateOutcome]) -> None:
        for outcome in batch:
            table.record([outcome.move], outcome.worker)
        self._client.acknowledge([outcome.message for outcome in batch])

    def _tell_broker(self, batch: list[Answer]) -> None:
        self._client.acknowledge([message for answer in batch for message in answer.acknowledge])
        if again := [each for answer in batch for each in answer.release]:
            now = monotonic()
            self._client.release((message, due_at - now) for message, due_at in again)
            self.expect_more_by(max(monotonic(), *(due_at for _, due_at in again)) + LATENESS)
