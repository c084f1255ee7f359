"""How slots are divided among endpoints."""

import pytest

from oxcart.webhooks.slots import SlotLimit


@pytest.mark.parametrize(("total", "least"), [(1, 1), (2, 1), (3, 2), (10, 2), (64, 4), (320, 20)])
def test_an_endpoint_starts_with_a_few_slots(total, least):
    assert SlotLimit(total).concurrency == least


@pytest.mark.parametrize(
    ("running", "caps"),
    [
        ({"a": 4}, {"a": 48}),
        ({"a": 3, "silent": 4}, {}),
        ({"a": 4, "b": 1}, {"a": 47}),
        ({"a": 4, "b": 4}, {"a": 27, "b": 27}),
        ({"a": 48, "b": 4}, {"a": 27, "b": 12}),
        ({"a": 4, "silent": 48}, {"a": 12}),
        ({"a": 4, "silent": 60}, {}),
    ],
)
def test_only_busy_endpoints_that_answer_get_more_and_some_slots_stay_free(running, caps):
    assert SlotLimit(64).caps(running, answering={"a", "b"}) == caps


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({}, False),
        ({"b": 3, "c": 3}, False),
        ({"b": 4}, True),
        (dict.fromkeys("bcdefghi", 2), True),
    ],
)
def test_lent_slots_are_in_the_way_only_when_another_endpoint_may_be_waiting(others, expected):
    assert SlotLimit(64).is_in_the_way({"a": 48, **others}, "a") is expected
