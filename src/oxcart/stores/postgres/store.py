"""The store contract, as calls to the SQL functions in `functions/`."""

import os
import random
import time
from collections.abc import Callable, Collection, Sequence
from itertools import starmap
from typing import Any, TypeVar

from oxcart.errors import UsageError
from oxcart.model import (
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
    State,
    Want,
    WorkerRow,
)
from oxcart.stores.clock import Clock, TrackedClock
from oxcart.stores.contract import Revoked, Store, Topic, beat_timeout
from oxcart.stores.hints import topics_for
from oxcart.stores.postgres import intake, schema, writes
from oxcart.stores.postgres.address import Address
from oxcart.stores.postgres.arrays import texts
from oxcart.stores.postgres.exchange import Exchanger
from oxcart.stores.postgres.hints import Announcer, Subscriber
from oxcart.stores.postgres.link import Argument, Rows, call
from oxcart.stores.postgres.names import number_for
from oxcart.stores.postgres.pool import Pool

T = TypeVar("T")

FOLD_EVERY = 15.0

_STATES = {state.value: state for state in State}


class _Session:
    """All that lasts from `open` to `close`."""

    def __init__(self, address: Address, namespace: str) -> None:
        self.pool = Pool(address, address.pool_size)
        self.beat_pool = Pool(address, 1)
        try:
            self.identity, reads_committed = self.pool.use(schema.prepare, repeatable=True)
        except BaseException:
            self.pool.close()
            raise
        self.pool.states_isolation = self.beat_pool.states_isolation = not reads_committed
        self.namespace = namespace
        self.ns = number_for(namespace)
        self.exchanger = Exchanger(self.pool, namespace)
        self.announcer = Announcer(self.pool, self.ns)
        self.subscriber = Subscriber(address.for_listening(), self.ns)
        self.fold_at = time.monotonic() + random.uniform(0, FOLD_EVERY)

    def close(self) -> None:
        self.subscriber.close()
        self.announcer.close()
        self.pool.close()
        self.beat_pool.close()


class PostgresStore(Store):
    """Jobs in the schema `oxcart` of a PostgreSQL database, shared by any number of hosts.

    Besides libpq's own options, the URL takes `pool_size`, `timeout` (seconds for each call) and
    `listen_url` (a way round a pooler, for LISTEN). A `clock` replaces the server's, for tests.
    """

    def __init__(self, url: str, clock: Clock | None = None) -> None:
        self._address = Address.parse(url)
        self._listen_address = self._address.for_listening()
        self._clock = clock
        self._now = clock or TrackedClock(lambda: float(self._ask("server_time")[0][0]))
        self._opened: _Session | None = None

    def describe(self) -> str:
        return self._address.description

    def open(self, namespace: str) -> None:
        if self._opened is None or self._opened.namespace != namespace:
            self.close()
            self._opened = _Session(self._address, namespace)

    def close(self) -> None:
        session, self._opened = self._opened, None
        if session:
            session.close()

    def now(self) -> float:
        return self._now()

    def intake(self, body: bytes) -> intake.Parameters:
        """The parameters with which `intake.SQL` adds `body` to this store's inbox."""
        return intake.Parameters(self._session.identity, self._session.namespace, body)

    # Producing

    def insert(self, rows: Sequence[JobRow], pauses: int) -> set[str]:
        session = self._session
        run, namespace = session.pool.run, session.namespace
        if len(rows) == 1 and writes.are_plain(rows):
            [[(is_new,)]] = self._write(
                {"jobs"}, lambda hints: run([writes.insert_one(namespace, rows[0], pauses, hints)])
            )
            return set() if is_new else {rows[0].id}
        [[(taken,)]] = self._write(
            topics_for({row.state for row in rows}),
            lambda hints: run([writes.insert_many(namespace, rows, pauses, hints)]),
        )
        return set(taken)

    def apply(self, change: Change) -> None:
        session = self._session
        self._write(
            writes.topics_of(change),
            lambda hints: session.pool.run(list(writes.change(session.namespace, change, hints))),
        )

    # Working

    def exchange(
        self,
        worker: str,
        sequence: int,
        moves: Sequence[Move],
        wants: Sequence[Want],
        gates: Sequence[Gate] = (),
    ) -> Exchanged:
        topics = topics_for({move.state for move in moves})
        if [move for move in moves if move.follow_ups is not None]:
            topics.add("chores")
        exchange = self._session.exchanger.exchange
        return self._write(
            topics,
            lambda hints: exchange(self._set_time(), hints, worker, sequence, moves, wants, gates),
        )

    def promote(self, limit: int) -> int:
        return int(self._do("promote", self._set_time(), limit))

    def note(self, worker: str, notes: Sequence[Note]) -> int:
        return int(self._rows("note", worker, *writes.note_columns(notes))[0][0])

    def purge(self, which: JobFilter, ended_before: float, limit: int) -> int:
        return int(self._do("purge", *_filter(which), ended_before, limit))

    def delete(self, ids: Sequence[str]) -> int:
        return int(self._do("delete_jobs", texts(ids)))

    # Leases

    def enlist(self, worker: str, lease: float, info: bytes) -> None:
        self._session.beat_pool.set_timeout(beat_timeout(lease, self._address.timeout))
        self._rows("enlist", self._set_time(), worker, lease, info)

    def beat(self, worker: str, info: bytes) -> None:
        beat = call("beat", self._session.ns, self._set_time(), worker, info)
        [[(renewed,)]] = self._session.beat_pool.run([beat], repeatable=True)
        if not renewed:
            raise Revoked(f"Worker {worker} has lost its lease")

    def workers(self) -> list[WorkerRow]:
        return list(starmap(WorkerRow, self._rows("list_workers")))

    def revoke(self, worker: str, seen_beat: float) -> bool:
        return bool(self._rows("revoke_worker", worker, seen_beat)[0][0])

    def held(self, worker: str) -> list[JobRow]:
        return _job_rows(self._rows("held", worker))

    def forget(self, worker: str) -> None:
        self._rows("forget", worker)

    # Reading

    def read(self, ids: Sequence[str], bare: bool = False) -> dict[str, JobRow]:
        return {row.id: row for row in _job_rows(self._rows("read_jobs", texts(ids), bare))}

    def unfinished(self, ids: Sequence[str]) -> set[str]:
        return {job_id for (job_id,) in self._rows("unfinished", texts(ids))}

    def scan(
        self,
        which: JobFilter,
        limit: int,
        cursor: int | None = None,
        oldest_first: bool = False,
        bare: bool = False,
    ) -> list[JobRow]:
        return _job_rows(self._rows("scan", *_filter(which), limit, cursor, oldest_first, bare))

    def counts(self) -> list[Count]:
        return [
            Count(queue, task, _STATES[state], jobs, oldest)
            for queue, task, state, jobs, oldest in self._rows("counts")
        ]

    def backlog(self) -> Backlog:
        pairs: dict[str, set[tuple[str, str]]] = {"running": set(), "pending": set(), "mail": set()}
        for kind, queue, task in self._rows("backlog", self._set_time()):
            pairs[kind].add((queue, task))
        return Backlog(pairs["running"], pairs["pending"], bool(pairs["mail"]))

    def notes(self, ids: Sequence[str]) -> list[Note]:
        return list(starmap(Note, self._rows("read_notes", texts(ids))))

    def parents(self, child: str, limit: int, after: int = -2) -> list[Edge]:
        return list(starmap(Edge, self._rows("parents", child, limit, after)))

    def children(
        self,
        parents: Sequence[str],
        limit: int,
        after: Edge | None = None,
        only_open: bool = False,
    ) -> list[Edge]:
        past = after or Edge("", "")
        ahead = texts(sorted({parent for parent in parents if parent >= past.parent}))
        rows = self._rows("children", ahead, limit, past.parent, past.child, only_open)
        return list(starmap(Edge, rows))

    def inbox(self, limit: int) -> list[Mail]:
        return list(starmap(Mail, self._rows("read_inbox", self._set_time(), limit)))

    def get(self, keys: Sequence[str]) -> dict[str, Record]:
        return {row[0]: Record(*row) for row in self._rows("get_records", texts(keys))}

    def records(self, prefix: str) -> list[Record]:
        return list(starmap(Record, self._rows("list_records", prefix)))

    def listen(self, topic: Topic, wake: Callable[[], None]) -> Callable[[], None]:
        session = self._session
        if session.subscriber.pid != os.getpid():
            session.subscriber = Subscriber(self._listen_address, session.ns)
        return session.subscriber.add(topic, wake)

    # Plumbing

    @property
    def _session(self) -> _Session:
        if self._opened is None:
            raise UsageError("The store is not open; call open() first")
        return self._opened

    def _set_time(self) -> float | None:
        """The time that replaces the server's, if any does."""
        return self._clock() if self._clock else None

    def _ask(self, function: str, *arguments: Argument) -> Rows:
        return self._session.pool.run([call(function, *arguments)], repeatable=True)[0]

    def _rows(self, function: str, *arguments: Argument) -> Rows:
        """Call a function of this namespace that does no harm if it runs twice."""
        return self._ask(function, self._session.ns, *arguments)

    def _do(self, function: str, *arguments: Argument) -> Any:
        """Call a function of this namespace at most once, and return its value."""
        session = self._session
        return session.pool.run([call(function, session.ns, *arguments)])[0][0][0]

    def _write(self, topics: Collection[Topic], write: Callable[[str], T]) -> T:
        """Call `write` with the hints that it should carry, and see to any that it should not."""
        session = self._session
        if time.monotonic() > session.fold_at:
            session.fold_at = time.monotonic() + FOLD_EVERY
            self._ask("fold")
        hints = session.announcer.carried(topics)
        try:
            return write(hints)
        finally:
            if topics and not hints:
                session.announcer.follow(topics)


def _filter(which: JobFilter) -> tuple[bytes, str | None, str | None]:
    return texts(set(which.states or State)), which.queue, which.task


def _job_rows(rows: Rows) -> list[JobRow]:
    jobs = list(starmap(JobRow, rows))
    for job in jobs:
        job.state = _STATES[job.state]
    return jobs
