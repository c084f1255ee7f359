"""Webhooks under a harness. Every endpoint is the test's own receiver, which must hear nothing."""

from unittest.mock import Mock

import pytest

from oxcart import JobFailed
from oxcart.testing import Harness
from oxcart.webhooks import delivery_of, verify
from tests.webhooks.receiver import SECRET


def test_requests_are_recorded_and_none_is_sent(app, receiver, declare):
    declared, stored = receiver.endpoint("/a", id="a"), receiver.endpoint("/b", id="b")
    with Harness(app) as jobs:
        hook = declare(declared)
        hook.endpoints.add(stored)
        fired = hook.fire("user.paid", {"amount": 50})
        assert [job.result["status"] for job in jobs.drain()] == [200, 200]
    requests = jobs.webhooks.requests
    assert [(r.webhook, r.endpoint, r.event, r.data) for r in requests] == [
        ("billing", endpoint, "user.paid", {"amount": 50}) for endpoint in (declared, stored)
    ]
    assert [r.headers["webhook-id"] for r in requests] == [job.id for job in fired]
    assert verify(requests[0].body, requests[0].headers, SECRET)["data"] == {"amount": 50}
    assert receiver.connections == []


def test_the_test_chooses_each_answer(app, receiver, declare):
    hook = declare(receiver.endpoint())
    with Harness(app) as jobs:
        jobs.webhooks.respond = Mock(side_effect=[503, TimeoutError, 410])
        hook.fire("a")
        [job] = jobs.drain(allow_failures=True)
    assert [attempt.status for attempt in delivery_of(job).attempts] == [503, None, 410]


@pytest.mark.parametrize(
    ("respond", "cause"),
    [(Mock(side_effect=AssertionError("wrong")), "wrong"), (Mock(return_value=None), "status")],
)
def test_a_mistake_in_respond_is_not_hidden_by_retries(app, receiver, declare, respond, cause):
    hook = declare(receiver.endpoint())
    with Harness(app) as jobs:
        jobs.webhooks.respond = respond
        hook.fire("a")
        with pytest.raises(JobFailed, match=cause):
            jobs.drain()
    assert len(jobs.webhooks.requests) == 1


def test_recording_lasts_just_as_long_as_the_harness(app, receiver, declare):
    hook = declare(receiver.endpoint())
    with Harness(app) as outer:
        with Harness(app):
            pass
        hook.fire("recorded")
        outer.drain()
    with app.worker():
        hook.fire("sent")[0].result(timeout=30)
    assert [request.event for request in outer.webhooks.requests] == ["recorded"]
    assert [request.json["type"] for request in receiver.requests] == ["sent"]
