"""What a worker tells others about itself: its heartbeat, and its events."""

import os
import socket
from collections.abc import Sequence
from time import monotonic

import msgspec

from oxcart import events
from oxcart.engine.core import Engine
from oxcart.engine.definition import Executor
from oxcart.engine.presence import Presence, RunnerInfo
from oxcart.engine.stats import is_idle
from oxcart.policy.outcomes import DEFAULT_RECOVERIES
from oxcart.worker.chores.chore import Chore
from oxcart.worker.handle import Workload
from oxcart.worker.lease import Lease
from oxcart.worker.options import WorkerOptions
from oxcart.worker.pool import Pool
from oxcart.worker.selector import Selector


class Status:
    def __init__(
        self,
        engine: Engine,
        options: WorkerOptions,
        lease: Lease,
        pool: Pool,
        selector: Selector,
        chores: Sequence[Chore],
    ) -> None:
        self.is_stopping = False
        self.turned_at = self._started_at = monotonic()
        self._engine = engine
        self._options = options
        self._lease = lease
        self._pool = pool
        self._selector = selector
        self._chores = chores
        self._was_full = False
        self._done_when_idle = 0

    def presence(self) -> Presence:
        """Safe on any thread."""
        served, offset = self._selector.served, self._lease.clock_offset
        tasks = {
            name: self._engine.registry.tasks[name] for names in served.values() for name in names
        }
        runners = [
            RunnerInfo(
                runner.pid,
                tuple(runner.workloads),
                _busy(list(runner.workloads.values())),
                runner.done,
            )
            for runner in self._pool.runners
            if runner.pid
        ]
        extras = filter(None, (chore.presence() for chore in self._chores))
        return Presence(
            host=socket.gethostname(),
            pid=os.getpid(),
            lock=self._lease.life_lock.path,
            started_at=self._started_at + offset,
            turned_at=self.turned_at + offset,
            stopping=self.is_stopping,
            queues=None if self._options.queues is None else sorted(self._options.queues),
            tasks=sorted(tasks),
            gates=self._selector.limits,
            max_recoveries={
                name: definition.max_recoveries
                for name, definition in tasks.items()
                if definition.max_recoveries != DEFAULT_RECOVERIES
            },
            slots=sum(map(self._pool.size, served)),
            busy=sum(runner.busy for runner in runners),
            done=self._pool.done,
            runners=runners,
            extras={name: msgspec.Raw(msgspec.json.encode(value)) for name, value in extras},
        )

    def announce(self, is_hungry: bool) -> None:
        """Emit an event if the worker has become full, less than full, or idle."""
        bus, pool, worker = self._engine.bus, self._pool, self._lease.worker_id
        if not bus.listeners:
            return
        if (is_full := any(map(self._is_full, self._selector.served))) != self._was_full:
            self._was_full = is_full
            bus.emit(events.WorkersBusy(worker) if is_full else events.WorkersAvailable(worker))
        if pool.done != self._done_when_idle and not is_hungry and not pool.has_jobs():
            if bus.hears(events.Idle) and not is_idle(self._engine, self._selector.concerns):
                return
            self._done_when_idle = pool.done
            bus.emit(events.Idle(worker))

    def _is_full(self, executor: Executor) -> bool:
        return _busy(self._pool.workloads(executor)) >= self._pool.size(executor)


def _busy(workloads: Sequence[Workload]) -> int:
    return sum(min(len(workload.jobs), workload.slots) for workload in workloads)
