"""Limits and breakers across workers, for jobs that no store hands out.

Each limited claim rewrites one record of its queue, so two that counted at once cannot both stand.
"""

import math
from collections.abc import Sequence

import msgspec

from oxcart.brokers.binding import Binding
from oxcart.engine.controls import version_of
from oxcart.model import Change, Gate, JobFilter, State
from oxcart.stores.claiming import RATE_STEPS

_RateLogs = dict[str, list[tuple[float, int]]]
"""For each gate, when claims stop counting, and how many."""


class Allowance:
    """How many more jobs of a queue may start, as of one reading."""

    def __init__(self, binding: Binding, gates: Sequence[Gate]) -> None:
        self.room = math.inf
        self._gates = [gate for gate in gates if gate.concurrency is not None or gate.rate]
        if not self._gates:
            return
        store = binding.engine.store
        self._key, self._now = f"broker-claims/{binding.queue}", store.now()
        records = store.get([self._key])
        self._version = version_of(records, self._key)
        logs = msgspec.json.decode(records[self._key].value, type=_RateLogs) if records else {}
        self._logs = {
            gate.name: [entry for entry in logs.get(gate.name, ()) if entry[0] > self._now]
            for gate in self._gates
        }
        self.room = max(0, min(self._room_at(binding, gate) for gate in self._gates))

    def spend(self, claims: int, change: Change) -> None:
        """Make `change` count these claims, and conflict with any made since the reading."""
        if not (self._gates and claims):
            return
        for gate in self._gates:
            if gate.rate:
                step, log = gate.window / RATE_STEPS, self._logs[gate.name]
                until = math.ceil((self._now + gate.window) / step) * step
                earlier = log.pop()[1] if log and log[-1][0] == until else 0
                log.append((until, earlier + claims))
        change.expect[self._key] = self._version
        change.records[self._key] = msgspec.json.encode(self._logs)

    def _room_at(self, binding: Binding, gate: Gate) -> float:
        room = gate.rate - sum(n for _, n in self._logs[gate.name]) if gate.rate else math.inf
        if (cap := gate.concurrency) is None:
            return room
        return min(room, cap - _count_running(binding, gate, cap)) if cap else 0


def _count_running(binding: Binding, gate: Gate, most: int) -> int:
    # A job that was sent by name has a row in whichever queue its sender chose.
    covered = [JobFilter([State.RUNNING], task=name) for name in binding.definition.names]
    if gate.queue:
        covered.append(JobFilter([State.RUNNING], gate.queue))
    scan = binding.engine.store.scan
    return len({row.id for which in covered for row in scan(which, most, bare=True)})
