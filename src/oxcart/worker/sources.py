"""Sources of jobs other than the store, such as brokers."""

from abc import abstractmethod
from collections.abc import Sequence

from oxcart.model import Claim, Move, Offer, Want
from oxcart.worker.chores.chore import Chore
from oxcart.worker.unsettled import Unsettled


class Source(Chore):
    """Supplies the jobs of some tasks. It does its I/O on its own threads: no method may block."""

    tasks: frozenset[str]

    @abstractmethod
    def take(self, want: Want) -> Offer:
        """Give up jobs that are ready to run. Call `worker.nudge` when there are new ones."""

    @abstractmethod
    def settle(self, claims: Sequence[Claim], moves: Sequence[Move]) -> None:
        """Take over recording the outcomes of jobs from `take`, and reporting them."""

    @abstractmethod
    def wind_down(self) -> None:
        """Take on no more jobs, and give back those that were not taken. May be repeated."""

    @abstractmethod
    def disown(self) -> None:
        """The lease is lost. The jobs that were taken are being killed, and will not be settled."""

    @abstractmethod
    def is_busy(self) -> bool:
        """Whether outcomes are unrecorded or, before `wind_down`, more jobs may be waiting."""


def settle_own(source: Source, unsettled: Unsettled, handed_on: Unsettled) -> None:
    """Move the outcomes of a source's jobs from `unsettled` to the source, and list them."""
    own = Unsettled()
    for claim, move in zip(*unsettled.take(), strict=True):
        (own if claim.task in source.tasks else unsettled).add(claim, move)
    unsettled.observed = len(unsettled.moves)
    if own.moves:
        handed_on.claims += own.claims
        handed_on.moves += own.moves
        source.settle(*own.take())
