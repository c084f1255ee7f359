"""What a chore is, and the running of them."""

import logging
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from oxcart.engine.core import Engine
from oxcart.errors import StoreError
from oxcart.model import Claim, Exchanged, Move
from oxcart.stores.contract import Conflict
from oxcart.worker.lease import Lease
from oxcart.worker.options import WorkerOptions
from oxcart.worker.selector import Selector

log = logging.getLogger("oxcart.worker")


@dataclass(frozen=True)
class WorkerView:
    """What chores may use of their worker."""

    engine: Engine
    options: WorkerOptions
    lease: Lease
    selector: Selector
    wake: Callable[[], None]
    """Has the supervisor ask the store for news. Safe on any thread."""
    nudge: Callable[[], None]
    """Has the supervisor go round its loop. Safe on any thread."""
    stop_jobs: Callable[[Collection[str]], None]
    """Stops those of these jobs that this worker holds, as a shutdown would."""


class Chore(ABC):
    """Runs on the supervisor's thread, so each run does a small, bounded piece of work."""

    next_at = 0.0
    """On the monotonic clock."""

    def __init__(self, worker: WorkerView) -> None:
        self.worker = worker
        self.engine = worker.engine

    @abstractmethod
    def run(self) -> float:
        """Returns the seconds until the next run. A `Conflict` has it tried again shortly."""

    def notice(self, exchanged: Exchanged, claims: Sequence[Claim], moves: Sequence[Move]) -> None:  # noqa: B027
        """Hear of an exchange, and of the outcomes that it recorded."""

    def presence(self) -> tuple[str, Any] | None:
        """A name and a value to add to the worker's heartbeat. Called on the lease's thread."""
        return None

    def close(self) -> None:  # noqa: B027
        """The worker is stopping."""

    def run_at(self, store_time: float | None) -> None:
        self.next_at = (
            math.inf if store_time is None else store_time - self.worker.lease.clock_offset
        )


def run_due(chores: Sequence[Chore]) -> float:
    """Returns when the next is due."""
    for chore in chores:
        if chore.next_at <= monotonic():
            try:
                rest = chore.run()
            except Conflict:
                rest = random.uniform(0.005, 0.05)
            except StoreError:
                # One chore that a full store refuses must not keep the others from making room.
                chore.next_at = monotonic() + 1
                raise
            except Exception:
                log.exception("The %s chore failed, and will be tried again", type(chore).__name__)
                rest = 5
            chore.next_at = monotonic() + rest
    return min([chore.next_at for chore in chores])
