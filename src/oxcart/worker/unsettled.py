"""What runners have reported that the store has yet to hear."""

from collections.abc import Iterable

import msgspec

from oxcart.engine.info import PROGRESS
from oxcart.model import Claim, Move, Note
from oxcart.policy.outcomes import handed_back


class Unsettled:
    def __init__(self) -> None:
        self.claims: list[Claim] = []
        self.moves: list[Move] = []
        """One for each of `claims`."""
        self.progress: dict[str, Note] = {}
        self.recoveries = 0
        self.observed = 0
        """How many of the moves the breakers have seen."""

    def add(self, claim: Claim, move: Move) -> None:
        self.claims.append(claim)
        self.moves.append(move)

    def hand_back(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            self.add(claim, handed_back(claim))

    def note_progress(self, id: str, fraction: float, message: str) -> None:
        self.progress[id] = Note(id, PROGRESS, msgspec.json.encode((fraction, message)))

    def unobserved(self) -> tuple[list[Claim], list[Move]]:
        start, self.observed = self.observed, len(self.moves)
        return self.claims[start:], self.moves[start:]

    def take(self) -> tuple[list[Claim], list[Move]]:
        taken, self.claims, self.moves = (self.claims, self.moves), [], []
        self.observed = 0
        return taken
