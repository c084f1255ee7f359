"""Slots, breakers, pauses, dead letters and transactions, on every store."""

import asyncio
import threading
import time
from collections import Counter
from contextlib import closing

import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from oxcart import App, Breaker, InvalidArguments, JobFailed, Paused, Retry
from oxcart.webhooks import delivery_of, lending
from tests.support import eventually
from tests.transactions.drivers import ASYNC
from tests.webhooks.receiver import answers, answers_once, hangs


@pytest.fixture
def app(app_on_each_store):
    return app_on_each_store


def finish(jobs):
    return [job.result(timeout=30)["status"] for job in jobs]


def fire_many(hook, event, count):
    return [job for n in range(count) for job in hook.fire(event, n)]


def test_an_event_goes_once_to_each_endpoint_that_wants_it(app, receiver, declare):
    wants = {"/a": ["user.**", "*.paid"], "/b": ["user.*"], "/c": ["order.*"]}
    hook = declare(*(receiver.endpoint(path, events=events) for path, events in wants.items()))
    assert hook.fire("nobody") == []
    first, again = hook.fire("user.paid", id="é 7"), hook.fire("user.paid", id="é 7")
    assert [job.is_new for job in first + again] == [True, True, False, False]
    with app.worker():
        assert finish(again) == [200, 200]
    assert sorted(request.path for request in receiver.requests) == ["/a", "/b"]


def test_a_hanging_endpoint_takes_its_fixed_share_and_no_more(app, receiver, declare):
    slow, fine = receiver.endpoint("/slow", hangs, events="s"), receiver.endpoint(events="f")
    hook = declare(slow, fine, concurrency=8, endpoint_concurrency=6, timeout=100)
    stuck = fire_many(hook, "s", 12)
    with app.worker():
        eventually(lambda: len(receiver.at("/slow")) >= 6)
        assert finish(fire_many(hook, "f", 20)) == [200] * 20
        assert len(receiver.at("/slow")) == 6
        receiver.released.set()
        finish(stuck)


def test_several_hanging_endpoints_leave_most_slots_to_one_that_answers(app, receiver, declare):
    hanging = [receiver.endpoint(f"/{n}", hangs, events="s") for n in range(3)]
    hook = declare(*hanging, receiver.endpoint("/fine", events="f"), timeout=100)
    stuck = fire_many(hook, "s", 25)
    with app.worker():
        eventually(lambda: len(receiver.requests) >= 12)
        assert finish(fire_many(hook, "f", 20)) == [200] * 20
        assert len(receiver.requests) == 3 * 4 + 20
        assert "concurrency limit of 4" in stuck[-1].info().blocked_by
        receiver.released.set()
        finish(stuck)


def test_an_endpoint_that_answers_gets_most_slots_but_never_all(
    app, receiver, declare, monkeypatch
):
    monkeypatch.setattr(lending, "LEND_FOR", 100)
    busy = receiver.endpoint("/busy", answers_once(), events="b")
    hook = declare(busy, receiver.endpoint("/fine", events="f"), timeout=100)
    backlog = fire_many(hook, "b", 70)
    with app.worker():
        eventually(lambda: len(receiver.at("/busy")) >= 1 + 48)
        assert finish(fire_many(hook, "f", 20)) == [200] * 20
        assert len(receiver.at("/busy")) == 1 + 48
        receiver.released.set()
        finish(backlog)


def running(app):
    return Counter(job.args["endpoint"] for job in app.list_jobs("running", limit=100))


def test_endpoints_that_fall_silent_in_a_backlog_give_back_what_they_were_lent(
    app, receiver, declare, monkeypatch
):
    monkeypatch.setattr(lending, "LEND_FOR", 0.3)
    monkeypatch.setattr(lending, "RECALL_AFTER", 0.3)
    monkeypatch.setattr(lending, "SLOWDOWN", 0)
    falls_silent = {id: threading.Event() for id in "abc"}

    def route(request):
        if falls_silent[request.path[1:]].is_set():
            return hangs(request)
        time.sleep(0.05)
        request.reply(200)

    endpoints = [receiver.endpoint(f"/{id}", route, events=id, id=id) for id in falls_silent]
    hook = declare(*endpoints, concurrency=16, timeout=100, retry=None)
    jobs = []
    with app.worker():
        for id, silence in falls_silent.items():
            # Each gets three quarters of what is left by the base shares of those before it.
            lent = {"a": 12, "b": 10, "c": 9}[id]

            def has_its_share(id=id, lent=lent):
                jobs.extend(fire_many(hook, id, 8))
                return running(app)[id] >= lent

            eventually(has_its_share, every=0.01)
            silence.set()
            jobs.extend(fire_many(hook, id, 12))
        eventually(lambda: running(app) == {"a": 2, "b": 2, "c": 2})
        receiver.released.set()
        assert set(finish(jobs)) == {200}
    assert "stopped" in {attempt.outcome for job in jobs for attempt in job.info().attempts}


@pytest.mark.parametrize("url", ["memory://"])
@pytest.mark.parametrize("spared_for", ["being alone", "being slow", "max_recoveries"])
def test_lent_slots_are_not_recalled_without_need(url, receiver, monkeypatch, spared_for):
    monkeypatch.setattr(lending, "LEND_FOR", 100)
    monkeypatch.setattr(lending, "RECALL_AFTER", 0)
    monkeypatch.setattr(lending, "SLOWDOWN", 10**9 if spared_for == "being slow" else 0)
    app = App("shop", url, max_recoveries=0 if spared_for == "max_recoveries" else 3)
    silent = receiver.endpoint("/silent", answers_once(), events="s")
    other = receiver.endpoint("/other", hangs, events="o")
    hook = app.webhook("billing", endpoints=[silent, other], concurrency=16, timeout=100)
    jobs = fire_many(hook, "s", 13)
    with closing(app), app.worker():
        eventually(lambda: len(receiver.requests) == 13)
        jobs += fire_many(hook, "o", 1 if spared_for == "being alone" else 2)
        monkeypatch.setattr(lending, "LEND_FOR", 0)
        time.sleep(4 * lending.EVERY)
        receiver.released.set()
        finish(jobs)
    assert len(receiver.requests) == len(jobs)


def test_concurrency_caps_all_endpoints_together(app, receiver, declare):
    hook = declare(*(receiver.endpoint(f"/{n}", hangs) for n in range(5)), concurrency=3)
    jobs = hook.fire("a")
    with app.worker():
        eventually(lambda: len(receiver.requests) >= 3)
        assert app.stats().jobs["running"] == 3
        receiver.released.set()
        finish(jobs)


def test_a_dead_endpoint_opens_only_its_own_breaker(app, receiver, declare):
    dead, fine = receiver.endpoint("/dead", answers(503), events="d"), receiver.endpoint(events="f")
    breaker = Breaker(threshold=2, open_for=600)
    hook = declare(dead, fine, breaker=breaker, retry=Retry(9, delay=0), endpoint_concurrency=1)
    held = fire_many(hook, "d", 10)
    with app.worker():
        eventually(lambda: "breaker" in (held[-1].info().blocked_by or ""))
        assert finish(fire_many(hook, "f", 10)) == [200] * 10
    assert len(receiver.at("/dead")) == sum(len(job.info().attempts) for job in held) <= 3
    assert {job.info().state for job in held} == {"queued"}
    assert not breaker.per_key


def test_an_endpoint_that_recovers_gets_its_backlog(app, receiver, declare):
    endpoint, breaker = receiver.endpoint("/", answers(503, 503, 200)), Breaker(2, open_for=0.1)
    jobs = fire_many(declare(endpoint, breaker=breaker, concurrency=1), "a", 6)
    with app.worker():
        assert finish(jobs) == [200] * 6


def test_a_dead_letter_can_be_replayed(app, receiver, declare):
    hook = declare(receiver.endpoint("/", answers(500, 500, 500, 200)))
    [job] = hook.fire("a")
    with app.worker():
        with pytest.raises(JobFailed, match="HTTP 500"):
            job.result(timeout=30)
        [dead] = map(delivery_of, app.list_jobs("failed", queue=hook.queue))
        assert [attempt.status for attempt in dead.attempts] == [500] * 3
        job.replay()
        assert finish([job]) == [200]
    assert {request.headers["webhook-id"] for request in receiver.requests} == {job.id}


def test_pausing_in_each_mode(app, receiver, declare):
    hook = declare(receiver.endpoint("/a"), receiver.endpoint("/b"), when_paused="reject")
    app.pause(webhook=hook)
    with pytest.raises(Paused, match="webhook 'billing'"):
        hook.fire("rejected")
    assert app.list_jobs() == []
    app.pause(webhook="billing", mode="skip")
    assert [job.info().state for job in hook.fire("skipped")] == ["cancelled"] * 2
    app.pause(webhook="billing", mode="hold")
    held = hook.fire("held")
    with app.worker():
        app.join(30)
        assert "webhook 'billing' is paused" in held[0].info().blocked_by
        assert receiver.requests == []
        app.resume(webhook="billing")
        finish(held)
    assert [request.json["type"] for request in receiver.requests] == ["held"] * 2


def test_an_event_that_cannot_be_stored_whole_stores_nothing(app, receiver, declare):
    hook = declare(*(receiver.endpoint(f"/{n}") for n in range(70)))
    for data in (object(), "x" * 9_000_000, "x" * 4_000_000):
        with pytest.raises(InvalidArguments):
            hook.fire("a", data)
    assert app.list_jobs() == []


def test_an_event_follows_its_transaction(app, url, receiver, declare):
    hook = declare(receiver.endpoint("/a"), receiver.endpoint("/b"))
    is_postgres = url.startswith("postgres")
    database = sqlalchemy.create_engine(
        "postgresql+psycopg:" + url.partition(":")[2] if is_postgres else "sqlite://"
    )
    with Session(database) as session:
        session.execute(sqlalchemy.text("select 1"))
        hook.fire("undone", connection=session)
        session.rollback()
        session.execute(sqlalchemy.text("select 1"))
        jobs = hook.fire("done", connection=session)
        assert app.list_jobs() == []
        session.commit()
    database.dispose()
    with app.worker():
        finish(jobs)
    assert [request.json["type"] for request in receiver.requests] == ["done"] * 2


@pytest.mark.parametrize("url", ["memory://"])
def test_an_async_event_follows_its_transaction(app, postgres_url, receiver, declare):
    hook = declare(receiver.endpoint())
    for event, commit in [("undone", False), ("done", True)]:

        async def fire(session, event=event):
            await hook.afire(event, connection=session)

        asyncio.run(ASYNC["sa-async-session"](postgres_url, fire, commit))
    with app.worker():
        app.join(30)
    assert [request.json["type"] for request in receiver.requests] == ["done"]
