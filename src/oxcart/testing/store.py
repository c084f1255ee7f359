"""The memory store of a harness, whose clock moves only when it is told to."""

from collections.abc import Callable

from oxcart.model import Change
from oxcart.stores.contract import REVISION
from oxcart.stores.memory import MemoryStore


class StillStore(MemoryStore):
    def __init__(self, time: float) -> None:
        super().__init__(clock=lambda: self.time, exact_rates=True)
        self.time = time
        self.on_controls: Callable[[], None] = lambda: None
        """Called by whoever has changed the controls, before that call returns."""

    def apply(self, change: Change) -> None:
        super().apply(change)
        if REVISION in change.records:
            self.on_controls()

    def close(self) -> None:
        """The code under test may close its app, which must not stop the harness's worker."""
