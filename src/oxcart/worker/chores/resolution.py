"""Keeping the inbox empty."""

import math
from collections.abc import Sequence
from time import monotonic

from oxcart.engine.resolver import resolve
from oxcart.model import Claim, Exchanged, Move
from oxcart.stores.contract import Conflict
from oxcart.worker.chores.chore import Chore

YIELD_FOR = 0.05
"""After losing a race for the inbox, leave it to the winner for a while."""


class Resolution(Chore):
    next_at = math.inf
    _not_before = 0.0

    def notice(self, exchanged: Exchanged, claims: Sequence[Claim], moves: Sequence[Move]) -> None:
        self.run_at(exchanged.mail_at)
        self.next_at = max(self.next_at, self._not_before)

    def run(self) -> float:
        self._not_before = monotonic() + YIELD_FOR
        try:
            resolve(self.engine)
        except Conflict:
            return YIELD_FOR
        self._not_before = 0.0
        self.worker.wake()
        return math.inf
