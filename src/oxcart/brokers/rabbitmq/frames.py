"""Reading deliveries straight from AMQP 0-9-1 frames, several times faster than pika does.

A frame is a type (1 byte), a channel (2), a size (4), that many bytes, and an end mark. A delivery
is a Basic.Deliver method frame, a header frame, and body frames up to the size in that header.
"""

import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import pika
from pika.spec import FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_METHOD, Basic, BasicProperties

Delivery = tuple[bytes, int, bytes, bytes]
"""Its consumer tag, delivery tag, encoded properties and body."""

_DELIVER = Basic.Deliver.INDEX.to_bytes(4)
_type_and_size = struct.Struct(">BxxI").unpack_from
_long_long = struct.Struct(">Q").unpack_from

# Each property that comes before the id, with how many bytes give its length. 0 is a lone octet.
_BEFORE_ID = {
    BasicProperties.FLAG_CONTENT_TYPE: 1,
    BasicProperties.FLAG_CONTENT_ENCODING: 1,
    BasicProperties.FLAG_HEADERS: 4,
    BasicProperties.FLAG_DELIVERY_MODE: 0,
    BasicProperties.FLAG_PRIORITY: 0,
    BasicProperties.FLAG_CORRELATION_ID: 1,
    BasicProperties.FLAG_REPLY_TO: 1,
    BasicProperties.FLAG_EXPIRATION: 1,
}


class DeliveryReader:
    """For a connection on which one channel consumes, and nothing else brings content."""

    def __init__(self) -> None:
        self._unread = b""
        self._consumer_tag = self._properties = b""
        self._tag = self._missing = 0
        self._parts: list[bytes] = []

    def read(self, data: bytes) -> tuple[list[Delivery], bytes]:
        """The deliveries that these bytes complete, and all the other frames that they do."""
        data, deliveries, others, at = self._unread + data, list[Delivery](), b"", 0
        length, parts = len(data), self._parts
        while at + 7 < length:
            kind, size = _type_and_size(data, at)
            start = at + 7
            if (end := start + size) >= length:
                break
            if data[end] != FRAME_END:
                raise pika.exceptions.InvalidFrameError("A frame lacks its end mark")
            if kind == FRAME_METHOD and data.startswith(_DELIVER, start):
                past_name = start + 5 + data[start + 4]
                self._consumer_tag = data[start + 5 : past_name]
                self._tag = _long_long(data, past_name)[0]
            elif kind in (FRAME_HEADER, FRAME_BODY):
                if kind == FRAME_HEADER:
                    self._missing = _long_long(data, start + 4)[0]
                    self._properties = data[start + 12 : end]
                else:
                    self._missing -= size
                    parts.append(data[start:end])
                if not self._missing:
                    body = b"".join(parts)
                    parts.clear()
                    deliveries.append((self._consumer_tag, self._tag, self._properties, body))
            else:
                others += data[at : end + 1]
            at = end + 1
        self._unread = data[at:]
        return deliveries, others


class ConsumingConnection(pika.SelectConnection):
    """Gives deliveries to `on_deliveries`, in batches, and leaves all else to pika."""

    def __init__(self, on_deliveries: Callable[[list[Delivery]], None], **options: Any) -> None:
        self._on_deliveries = on_deliveries
        self._delivery_reader = DeliveryReader()
        super().__init__(**options)

    def _on_data_available(self, data_in: bytes) -> None:
        deliveries, others = self._delivery_reader.read(data_in)
        # pika takes the server for dead when this stops rising.
        self.bytes_received += len(data_in) - len(others)
        if deliveries:
            self._on_deliveries(deliveries)
        if others:
            super()._on_data_available(others)


def message_id(properties: bytes) -> str | None:
    """`None` if there is none, or it is not text."""
    if not properties[1] & BasicProperties.FLAG_MESSAGE_ID:
        return None
    at = 2
    for width in _widths_before_id(properties[0]):
        if width == 1:
            at += 1 + properties[at]
        else:
            at += width + int.from_bytes(properties[at : at + width]) if width else 1
    try:
        return properties[at + 1 : at + 1 + properties[at]].decode()
    except UnicodeDecodeError:
        return None


def decode_properties(encoded: bytes) -> Any:
    properties = BasicProperties()
    properties.decode(encoded)
    return properties


@cache
def _widths_before_id(high_flags: int) -> list[int]:
    return [width for flag, width in _BEFORE_ID.items() if high_flags << 8 & flag]
