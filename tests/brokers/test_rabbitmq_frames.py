"""The reader of deliveries, against pika's writer."""

import itertools

import pika
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pika import frame, spec

from oxcart.brokers.rabbitmq.frames import DeliveryReader, decode_properties, message_id

short = st.text(max_size=20)
octet = st.integers(0, 255)
properties = st.fixed_dictionaries(
    {},
    optional={
        "content_type": short,
        "content_encoding": short,
        "headers": st.dictionaries(short, st.text(max_size=300), max_size=2),
        "delivery_mode": octet,
        "priority": octet,
        "correlation_id": short,
        "reply_to": short,
        "expiration": short,
        "message_id": short,
        "timestamp": octet,
        "app_id": short,
    },
).map(lambda fields: pika.BasicProperties(**fields))
deliveries = st.tuples(short, st.integers(1, 2**64 - 1), properties, st.binary(max_size=100))
OTHERS = [frame.Heartbeat(), frame.Method(2, spec.Queue.DeclareOk("orders", 1, 1))]


def frames_of(consumer, tag, properties, body):
    yield frame.Method(1, spec.Basic.Deliver(consumer, tag, False, "", "orders"))
    yield frame.Header(1, len(body), properties)
    yield from (frame.Body(1, body[start : start + 30]) for start in range(0, len(body), 30))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(deliveries, max_size=3), st.integers(1, 300))
def test_deliveries_are_read_whole_however_the_stream_is_cut_and_interleaved(sent, step):
    frames = [each for delivery in sent for each in frames_of(*delivery)]
    others = [other.marshal() for _, other in zip(frames, itertools.cycle(OTHERS))]
    stream = b"".join(each.marshal() + other for each, other in zip(frames, others, strict=True))
    reader = DeliveryReader()
    parts = [reader.read(stream[start : start + step]) for start in range(0, len(stream), step)]
    got = [delivery for deliveries, _ in parts for delivery in deliveries]
    assert [(c.decode(), tag, decode_properties(p), body) for c, tag, p, body in got] == sent
    assert [message_id(p) for _, _, p, _ in got] == [p.message_id for _, _, p, _ in sent]
    assert b"".join(rest for _, rest in parts) == b"".join(others)


def test_an_id_that_is_not_text_is_no_id():
    assert message_id(b"".join(pika.BasicProperties(message_id=b"\xff").encode())) is None


def test_a_frame_with_no_end_mark_is_refused():
    with pytest.raises(pika.exceptions.InvalidFrameError):
        DeliveryReader().read(frame.Heartbeat().marshal()[:-1] + b"?")
