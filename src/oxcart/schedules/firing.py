"""The chore that fires schedules. It sleeps until the next tick, and reads nothing meanwhile."""

import logging
import math
from collections.abc import Sequence
from time import monotonic

from oxcart.model import Claim, Exchanged, Move, Record
from oxcart.schedules import records
from oxcart.schedules.agenda import Agenda
from oxcart.schedules.ownership import ROLE, Declared
from oxcart.schedules.round import Round
from oxcart.worker.chores.chore import Chore, WorkerView

log = logging.getLogger("oxcart.schedules")

PAGE = 100
LOAD_FOR = 0.005
LONGEST_SLEEP = 1.0
"""The store's clock can jump, as when a machine wakes."""
LATE = 10.0
"""A tick is missed once it is this old, or if it came before the worker did."""
HANDOVER = 0.25
"""A tick from just before this worker came is one that another was about to fire."""


class Firing(Chore):
    def __init__(self, worker: WorkerView) -> None:
        super().__init__(worker)
        self._agenda = Agenda()
        self._declared: dict[str, Declared] = {}
        self._revision: int | None = None
        self._marks: dict[str, int] = {}
        self._stale_shards: set[str] = set()
        self._names: dict[str, set[str]] = {}
        """The run-time schedules of each shard."""
        self._held: set[str] = set()
        self._awaited: dict[str, str] = {}
        self._broken: set[str] = set()
        self._came_at = self.engine.store.now()

    @property
    def due_at(self) -> float | None:
        """When there is next something to look at, on the store's clock."""
        return 0.0 if self._has_news() or self._stale_shards else self._agenda.first_at()

    def presence(self) -> tuple[str, dict[str, str]]:
        return ROLE, {name: declared.definition for name, declared in self._declared.items()}

    def notice(self, exchanged: Exchanged, claims: Sequence[Claim], moves: Sequence[Move]) -> None:
        for move in moves if self._awaited else ():
            if name := self._awaited.pop(move.id, None):
                self._agenda.set(name, 0.0)
                self.next_at = 0.0
        if self._has_news():
            self.next_at = 0.0

    def run(self) -> float:
        store = self.engine.store
        if self._has_news():
            self._hear_news()
        stop_at = monotonic() + LOAD_FOR
        while self._stale_shards and monotonic() < stop_at:
            self._load(min(self._stale_shards))
        now = store.now()
        if names := self._agenda.due(now, PAGE):
            self._fire(names, max(now - LATE, self._came_at - HANDOVER))
        due_at = self.due_at
        return math.inf if due_at is None else min(max(due_at - store.now(), 0), LONGEST_SLEEP)

    def _has_news(self) -> bool:
        is_revised = self._revision != self.worker.selector.revision
        return is_revised or self._declared != self.engine.schedules

    def _hear_news(self) -> None:
        declared = dict(self.engine.schedules)
        if changed := [n for n, each in declared.items() if self._declared.get(n) != each]:
            self._look_at(changed)
            self._declared = declared
            self.worker.lease.beat_soon()
        selector = self.worker.selector
        for mark in self.engine.store.records(records.MARKS):
            if self._marks.get(mark.key) != mark.version:
                self._marks[mark.key] = mark.version
                self._stale_shards.add(mark.key.removeprefix(records.MARKS))
        pauses = {name: selector.controls.pauses.of("schedule", name) for name in self._held}
        self._look_at([name for name, pause in pauses.items() if not pause or pause.mode != "hold"])
        self._revision = selector.revision

    def _look_at(self, names: Sequence[str]) -> None:
        for name in names:
            self._agenda.set(name, 0.0)

    def _load(self, shard: str) -> None:
        cursors = self.engine.store.records(f"{records.CURSORS}{shard}/")
        times = {records.name_in(cursor): _wake_at(cursor) for cursor in cursors}
        for name in self._names.get(shard, set()).difference(times):
            self._agenda.set(name, None)
            self._broken.discard(name)
        for name, time in times.items():
            self._agenda.set(name, time)
        self._names[shard] = set(times)
        self._look_at([name for name in self._declared if records.shard_of(name) == shard])
        self._stale_shards.remove(shard)

    def _fire(self, names: list[str], missed_before: float) -> None:
        done = Round(self.engine, self.worker.lease.worker_id, self._declared, names, missed_before)
        done.run()
        if done.has_fired:
            self.worker.wake()
        for name, time in done.wake_at.items():
            self._agenda.set(name, time)
        self._held.difference_update(names)
        self._held.update(done.held)
        others = {id: name for id, name in self._awaited.items() if name not in done.wake_at}
        self._awaited = others | done.awaited
        for name, error in done.broken.items():
            if name not in self._broken:
                log.error("Schedule %r cannot be fired by this worker: %s", name, error)
        self._broken.difference_update(names)
        self._broken.update(done.broken)


def _wake_at(record: Record) -> float | None:
    try:
        cursor = records.decode_cursor(record.value)
    except records.BROKEN:
        return 0.0  # The round will say what is wrong with it.
    return None if cursor.owner else cursor.wake_at
