import json
import threading

import pytest

from oxcart import App, events
from oxcart.brokers import JobStateStore, MemoryDriver, Outgoing
from tests.support.rabbitmq import rabbitmq, rabbitmq_queue  # noqa: F401
from tests.support.sqs import sqs, sqs_server  # noqa: F401


class RecordingDriver(MemoryDriver):
    """Lists the limit of each receive, and the delay of each message that is released."""

    def __init__(self):
        super().__init__()
        self.limits, self.delays = [], []

    def receive(self, queue, limit, wait, visibility):
        self.limits.append(limit)
        return super().receive(queue, limit, wait, visibility)

    def extend(self, queue, messages, visibility):
        super().release(queue, messages, visibility)

    def release(self, queue, messages, delay):
        super().release(queue, messages, delay)
        self.delays += [delay] * len(messages)


class DictStates(JobStateStore):
    def __init__(self):
        self.rows, self.is_down, self._lock = {}, False, threading.Lock()

    def read(self, ids):
        if self.is_down:
            raise OSError("the table is away")
        return {id: self.rows[id] for id in ids if id in self.rows}

    def write(self, state):
        with self._lock:
            if getattr(self.rows.get(state.id), "version", 0) != state.version - 1:
                return False
            self.rows[state.id] = state
            return True


def bind(app, driver, handler, broker_options=(), **options):
    task = app.task(handler, name="work", **options)
    settings = {"poll_interval": 0.05} | dict(broker_options)
    return task, app.broker(driver, {"orders": task}, **settings)


def state_of(broker):
    return broker.status()["orders"].state


def envelope(id, task="work", **payload):
    return json.dumps({"jobId": id, "processorKey": task, "payload": payload}).encode()


def send(driver, *bodies, queue="orders"):
    driver.enqueue(queue, [Outgoing(f"message-{n}", body) for n, body in enumerate(bodies)])


@pytest.fixture
def make_app():
    apps = []

    def make(url="memory://", **options):
        apps.append(App("shop", url, **options))
        return apps[-1]

    yield make
    for app in apps:
        app.close()


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def driver():
    return RecordingDriver()


@pytest.fixture
def heard(app):
    """`heard(kind)` is the app's events of that kind so far."""
    seen = []
    app.on(events.Event, seen.append)
    return lambda kind: [event for event in seen if isinstance(event, kind)]
