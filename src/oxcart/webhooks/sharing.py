"""The chore that gives busy endpoints more slots, for as long as they keep answering."""

import math
from collections import Counter
from collections.abc import Sequence
from time import monotonic

from msgspec.structs import replace

from oxcart.model import Claim, Exchanged, Gate, JobFilter, Move, State
from oxcart.webhooks.shares import Share
from oxcart.worker.chores.chore import Chore, WorkerView

EVERY = 0.1
TRUSTED_FOR = 1.0
"""How long a delivery vouches for its endpoint. A slow one refills its slots as it answers."""


class Sharing(Chore):
    def __init__(self, worker: WorkerView) -> None:
        super().__init__(worker)
        self._answered_at: dict[tuple[str, str], float] = {}
        """By task and endpoint."""
        self._caps: dict[str, dict[str, int]] = {}
        self._gates: list[Gate] = []

    def notice(self, exchanged: Exchanged, claims: Sequence[Claim], moves: Sequence[Move]) -> None:
        now, tasks = monotonic(), self.engine.registry.tasks
        for claim, move in zip(claims, moves, strict=True):
            is_keyed_success = claim.key and move.state is State.COMPLETED
            if is_keyed_success and isinstance(tasks[claim.task].limit, Share):
                self._answered_at[claim.task, claim.key] = now
        if self._answered_at and self.next_at == math.inf:
            self.next_at = 0.0
        if self._caps and self.worker.selector.gates is not self._gates:
            self._steer()  # Each new plan starts from the declared shares.

    def run(self) -> float:
        since = monotonic() - TRUSTED_FOR
        self._answered_at = {which: at for which, at in self._answered_at.items() if at > since}
        caps = {task: self._caps_of(task) for task in {task for task, _ in self._answered_at}}
        caps = {task: raised for task, raised in caps.items() if raised}
        if caps != self._caps:
            self._caps = caps
            self._steer()
        return EVERY if self._answered_at else math.inf

    def _caps_of(self, task: str) -> dict[str, int]:
        share = self.engine.registry.tasks[task].limit
        assert isinstance(share, Share)
        rows = self.engine.store.scan(JobFilter([State.RUNNING], task=task), share.total, bare=True)
        answering = {endpoint for its_task, endpoint in self._answered_at if its_task == task}
        return share.caps(Counter(row.key for row in rows), answering)

    def _steer(self) -> None:
        selector = self.worker.selector
        declared = {gate.name: gate for gate in selector.limits}
        raised = {
            name: replace(gate, key_caps=caps)
            for name, gate in declared.items()
            if gate.keyed and (caps := self._caps.get(gate.tasks[0]))
        }
        gates = declared | raised
        selector.gates = self._gates = [gates.get(gate.name, gate) for gate in selector.gates]
        self.worker.wake()
