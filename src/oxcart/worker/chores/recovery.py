"""Looking for dead workers."""

from oxcart.engine import recovery
from oxcart.worker.chores.chore import Chore


class Recovery(Chore):
    def run(self) -> float:
        recovery.sweep(self.engine, self.worker.lease.witnessed)
        return min(1.0, self.worker.lease.length / 4)
