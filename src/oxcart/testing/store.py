"""The memory store of a harness, whose clock moves only when it is told to."""

import math
from collections.abc import Callable, Sequence

from oxcart.model import Change, Exchanged, Gate, Move, Want
from oxcart.stores.contract import REVISION
from oxcart.stores.memory import MemoryStore
from oxcart.stores.memory.rates import RateLog


class StillStore(MemoryStore):
    def __init__(self, time: float) -> None:
        super().__init__(clock=lambda: self.time)
        self.time = time
        self.on_controls: Callable[[], None] = lambda: None
        """Called by whoever has changed the controls, before that call returns."""
        self._rates = self._data.jobs.lanes.rates = _ExactRates()

    def rates_at(self) -> float:
        """When a claim next stops counting against a rate."""
        ends = (until for *_, until in self._rates.spendings() if until > self.time)
        return min(ends, default=math.inf)

    def exchange(
        self,
        worker: str,
        sequence: int,
        moves: Sequence[Move],
        wants: Sequence[Want],
        gates: Sequence[Gate] = (),
    ) -> Exchanged:
        self._rates.window_ends = {gate.name: self.time + gate.window for gate in gates}
        return super().exchange(worker, sequence, moves, wants, gates)

    def apply(self, change: Change) -> None:
        super().apply(change)
        if REVISION in change.records:
            self.on_controls()

    def close(self) -> None:
        """The code under test may close its app, which must not stop the harness's worker."""


class _ExactRates(RateLog):
    """Stores round the end of a window up a little, which would make `advance` fall just short."""

    window_ends: dict[str, float]

    def spend(self, gate: str, key: str, claims: int, until: float) -> None:
        super().spend(gate, key, claims, self.window_ends[gate])
