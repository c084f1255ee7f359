"""What a team's own table of job states must do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from msgspec import Struct

from oxcart.model import State


class JobState(Struct, frozen=True, kw_only=True):
    """One job's row."""

    id: str
    task: str
    state: State
    version: int = 0
    """1 when first written, and one more with each write."""
    attempts: int = 0
    worker: str | None = None
    until: float = 0.0
    """In Unix seconds: when a running job's claim lapses, or when a retry is due."""
    error: str | None = None
    result: bytes | None = None
    """JSON."""
    ledger: bytes | None = None
    """JSON: the past attempts, from which retries are worked out."""


class JobStateStore(ABC):
    """Has the last word on whether a delivery runs. Called from several threads at once."""

    @abstractmethod
    def read(self, ids: Sequence[str]) -> Mapping[str, JobState]:
        """The rows that exist among `ids`, as last written."""

    @abstractmethod
    def write(self, state: JobState) -> bool:
        """Atomically and durably store a row, if the one there has the version before its own.

        Version 1 needs there to be none. Says whether it was stored.
        """
