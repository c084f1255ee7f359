"""The memory store: one namespace behind one lock."""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import msgspec
from msgspec.structs import replace

from oxcart.errors import ConfigurationError, StoreError, StoreUnavailable
from oxcart.model import (
    ENDED,
    Backlog,
    Change,
    Count,
    Edge,
    Exchanged,
    Gate,
    JobFilter,
    JobRow,
    Mail,
    Move,
    Note,
    Record,
    Want,
    WorkerRow,
)
from oxcart.stores.clock import Clock
from oxcart.stores.contract import PAUSES, REVISION, Conflict, Revoked, Store, Topic
from oxcart.stores.hints import Listeners, topics_for
from oxcart.stores.memory.jobs import copy_of
from oxcart.stores.memory.namespace import DONE, Namespace
from oxcart.stores.memory.saver import Saver
from oxcart.stores.memory.snapshot import SnapshotFile

DEFAULT_KEEP = 100_000


P = ParamSpec("P")
T = TypeVar("T")


def _atomic(
    method: Callable[Concatenate["MemoryStore", P], T],
) -> Callable[Concatenate["MemoryStore", P], T]:
    @functools.wraps(method)
    def locked(store: "MemoryStore", /, *args: P.args, **kwargs: P.kwargs) -> T:
        store._check_process()
        # A bare lock round a single call, so that no Ctrl-C can leave it held.
        with store._lock:
            if not store._is_open:
                raise StoreError("The memory store is not open; call open() first")
            return method(store, *args, **kwargs)

    return locked


class MemoryStore(Store):
    """Jobs in this process's memory.

    With `snapshot`, they are loaded from that file and saved to it about once a second, at close
    and at exit. `keep` is how many completed and cancelled jobs `trim` leaves.
    """

    shared = False

    def __init__(
        self, snapshot: Path | None = None, keep: int = DEFAULT_KEEP, clock: Clock = time.time
    ) -> None:
        if keep < 0:
            raise ConfigurationError(f"keep must be a number of jobs from 0 up, not {keep!r}")
        self._snapshot = None if snapshot is None else Path(snapshot).resolve()
        self._keep = keep
        self._clock = clock
        self._namespace: str | None = None
        self._data = Namespace()
        self._lock = threading.Lock()
        self._is_open = False
        self._pid = os.getpid()
        self._opening = threading.Lock()
        self._saver: Saver | None = None
        self._listeners = Listeners()

    def describe(self) -> str:
        return f"memory://?snapshot={self._snapshot}" if self._snapshot else "memory://"

    def open(self, namespace: str) -> None:
        self._check_process()
        with self._opening:
            if self._namespace not in (None, namespace):
                raise StoreError(
                    f"This memory store holds the namespace {self._namespace!r}, so it cannot be "
                    f"opened as {namespace!r}. Give each app a store of its own"
                )
            if self._snapshot and not self._saver:
                self._load(SnapshotFile(self._snapshot, namespace))
            self._namespace = namespace
            self._is_open = True

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._opening:
            with self._lock:
                self._is_open = False
            self._listeners.clear()
            if self._saver:
                self._saver.close()
                self._saver = None

    def now(self) -> float:
        return self._clock()

    @_atomic
    def insert(self, rows: Sequence[JobRow], pauses: int) -> set[str]:
        self._check_saving()
        if self._data.records.version(PAUSES) != pauses:
            raise Conflict("The pauses have changed")
        known = self._data.jobs.by_id
        taken = {row.id for row in rows if row.id in known}
        states = self._data.jobs.insert([r for r in rows if r.id not in taken] if taken else rows)
        self._changed()
        self._listeners.wake(topics_for(states))
        return taken

    @_atomic
    def apply(self, change: Change) -> None:
        if change.inserts:
            self._check_saving()
        self._data.check(change)
        topics = self._data.write(change)
        self._changed()
        self._listeners.wake(topics)

    @_atomic
    def exchange(
        self,
        worker: str,
        sequence: int,
        moves: Sequence[Move],
        wants: Sequence[Want],
        gates: Sequence[Gate] = (),
    ) -> Exchanged:
        if not self._data.is_live(worker) or sequence <= self._data.sequences.get(
            worker, sequence - 1
        ):
            raise Revoked(f"The worker {worker!r} has lost its lease, or was overtaken")
        self._data.sequences[worker] = sequence
        topics: Iterable[Topic] = self._data.settle(worker, moves) if moves else ()
        now = self._clock()
        offers = [self._data.jobs.claim(worker, want, gates, now) for want in wants]
        if moves or any(offer.claims for offer in offers):
            self._changed()
        revision = self._data.records.version(REVISION)
        answer = Exchanged(offers, revision, self._data.jobs.due_at(), self._data.inbox.due_at())
        self._listeners.wake(topics)
        return answer

    @_atomic
    def promote(self, limit: int) -> int:
        promoted = self._counted(self._data.jobs.promote(self._clock(), limit))
        if promoted:
            self._listeners.wake(["jobs"])
        return promoted

    @_atomic
    def note(self, worker: str, notes: Sequence[Note]) -> int:
        held = self._data.jobs.held(worker) if self._data.is_live(worker) else {}
        allowed = [note for note in notes if note.job_id in held]
        self._data.set_notes(allowed)
        return self._counted(len(allowed))

    @_atomic
    def purge(self, which: JobFilter, ended_before: float, limit: int) -> int:
        return self._counted(self._data.purge(self._data.jobs.ended(which, ended_before), limit))

    @_atomic
    def delete(self, ids: Sequence[str]) -> int:
        rows = map(self._data.jobs.by_id.get, set(ids))
        ended = (row for row in rows if row and row.state in ENDED)
        return self._counted(self._data.purge(ended, len(ids)))

    @_atomic
    def trim(self, ended_before: float, limit: int) -> int:
        done = JobFilter(states=DONE)
        excess = max(0, self._data.jobs.total(done) - self._keep)
        oldest = islice(self._data.jobs.ended(done, ended_before), excess)
        return self._counted(self._data.purge(oldest, limit))

    @_atomic
    def enlist(self, worker: str, lease: float, info: bytes) -> None:
        if worker not in self._data.workers:
            self._data.workers[worker] = WorkerRow(worker, lease, self._clock(), info)
            self._data.jobs.lanes.unpark_all()
            self._changed()

    @_atomic
    def beat(self, worker: str, info: bytes) -> None:
        if not self._data.is_live(worker):
            raise Revoked(f"The worker {worker!r} has lost its lease")
        # Not worth a snapshot: no lease outlives the process.
        self._data.workers[worker].beat_at = self._clock()
        self._data.workers[worker].info = info

    @_atomic
    def workers(self) -> list[WorkerRow]:
        return [replace(row) for row in self._data.workers.values()]

    @_atomic
    def revoke(self, worker: str, seen_beat: float) -> bool:
        row = self._data.workers.get(worker)
        if row is not None and row.beat_at == seen_beat:
            row.revoked = True
        return row is not None and row.revoked

    @_atomic
    def held(self, worker: str) -> list[JobRow]:
        return [copy_of(row, bare=True) for row in self._data.jobs.held(worker).values()]

    @_atomic
    def forget(self, worker: str) -> None:
        if worker in self._data.workers and not self._data.jobs.held(worker):
            del self._data.workers[worker]
            self._data.sequences.pop(worker, None)
            self._data.jobs.lanes.unpark_all()
            self._changed()

    @_atomic
    def read(self, ids: Sequence[str], bare: bool = False) -> dict[str, JobRow]:
        return {row.id: copy_of(row, bare) for row in map(self._data.jobs.by_id.get, ids) if row}

    @_atomic
    def unfinished(self, ids: Sequence[str]) -> set[str]:
        rows = map(self._data.jobs.by_id.get, ids)
        return {row.id for row in rows if row and row.state not in ENDED}

    @_atomic
    def scan(
        self,
        which: JobFilter,
        limit: int,
        cursor: int | None = None,
        oldest_first: bool = False,
        bare: bool = False,
    ) -> list[JobRow]:
        return [copy_of(r, bare) for r in self._data.jobs.scan(which, limit, cursor, oldest_first)]

    @_atomic
    def counts(self) -> list[Count]:
        return self._data.jobs.counts()

    @_atomic
    def backlog(self) -> Backlog:
        now = self._clock()
        return self._data.jobs.backlog(now, mail=any(self._data.inbox.due(now)))

    @_atomic
    def notes(self, ids: Sequence[str]) -> list[Note]:
        return self._data.notes_of(ids)

    @_atomic
    def parents(self, child: str, limit: int, after: int = -2) -> list[Edge]:
        return list(islice(self._data.edges.parents(child, after), limit))

    @_atomic
    def children(
        self,
        parents: Sequence[str],
        limit: int,
        after: Edge | None = None,
        only_open: bool = False,
    ) -> list[Edge]:
        past = (after.parent, after.child) if after else ("", "")
        pages = (self._data.edges.children(p, past, only_open) for p in sorted(set(parents)))
        return list(islice(chain.from_iterable(pages), limit))

    @_atomic
    def inbox(self, limit: int) -> list[Mail]:
        return [replace(mail) for mail in islice(self._data.inbox.due(self._clock()), limit)]

    @_atomic
    def get(self, keys: Sequence[str]) -> dict[str, Record]:
        return {
            found.key: replace(found) for found in map(self._data.records.by_key.get, keys) if found
        }

    @_atomic
    def records(self, prefix: str) -> list[Record]:
        return [replace(record) for record in self._data.records.under(prefix)]

    @_atomic
    def listen(self, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        return self._listeners.add(topic, wake)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise StoreError(
                "A memory store belongs to the process that made it, and this is a fork of that "
                "process. Use a store that processes can share, such as sqlite:///jobs.db"
            )

    def _load(self, file: SnapshotFile) -> None:
        try:
            if image := file.read():
                self._data = Namespace.restore(image)
        except BaseException:
            file.release()
            raise
        self._saver = Saver(file, self._encode)
        if image is None:
            self._changed()

    def _encode(self) -> bytes:
        with self._lock:
            return msgspec.json.encode(self._data.image())

    def _check_saving(self) -> None:
        """Take no new job that could not outlive the process."""
        if self._saver and (fault := self._saver.fault):
            raise StoreUnavailable(fault)

    def _changed(self) -> None:
        if self._saver:
            self._saver.dirty = True

    def _counted(self, writes: int) -> int:
        if writes:
            self._changed()
        return writes
