"""Forgetting the failures of breakers that never opened."""

import msgspec

from oxcart.model import Change
from oxcart.policy.breaker import Closed
from oxcart.worker.breakers import FAILURES
from oxcart.worker.chores.chore import Chore

PAGE = 2000


class OldFailures(Chore):
    def run(self) -> float:
        store = self.engine.store
        now = store.now()
        spent = [
            record
            for record in store.records(FAILURES)
            if max(msgspec.json.decode(record.value, type=Closed).failures) < now
        ]
        if spent:
            versions = {record.key: record.version for record in spent[:PAGE]}
            store.apply(Change(expect=versions, records=dict.fromkeys(versions)))
        return 300
