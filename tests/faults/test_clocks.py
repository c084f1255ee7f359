"""A store whose own clock is stepped, as by NTP or when its host wakes from sleep."""

import time
from contextlib import closing

from oxcart import App
from oxcart.stores.memory import MemoryStore
from tests.api.fixtures import WAIT, Latch
from tests.worker.reading import outcomes

LEASE = 1.5


def test_a_step_of_the_stores_clock_costs_no_worker_its_lease():
    skipped, latch = 0, Latch()
    with closing(App("shop", store=MemoryStore(clock=lambda: time.time() + skipped))) as app:
        job = app.task(latch.hold, timeout=None).enqueue()
        with app.worker(lease=LEASE), app.worker(lease=LEASE):
            latch.wait_until_reached()
            # For the first lease, a new worker judges no other.
            for _ in range(60):
                skipped += 600
                time.sleep(LEASE / 30)
            latch.open()
            job.result(WAIT)
        assert outcomes(job) == ["completed"]


def test_recover_takes_nothing_from_a_live_worker_after_a_step_of_the_clock():
    skipped, latch = 0, Latch()
    with closing(App("shop", store=MemoryStore(clock=lambda: time.time() + skipped))) as app:
        job = app.task(latch.hold, timeout=None).enqueue()
        with app.worker(lease=4):
            latch.wait_until_reached()
            skipped = 600
            assert app.recover() == 0
            latch.open()
            job.result(WAIT)
