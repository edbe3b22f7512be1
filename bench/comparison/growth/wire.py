"""Just enough of Kafka's protocol to send many requests cheaply, in the simplest versions."""

import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from ..brokers import Server
from ..machine import ComparisonError

_PATIENCE_S = 120
_TIMEOUT = struct.pack(">i", _PATIENCE_S * 1000)
_NULL = struct.pack(">h", -1)
# No leader yet, a coordinator that is loading or has yet to be made, and CONCURRENT_TRANSACTIONS.
_RETRIABLE = {3, 5, 6, 14, 15, 16, 51}


def _string(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


def _sized(data: bytes) -> bytes:
    return struct.pack(">i", len(data)) + data


def _array(items: Iterable[bytes]) -> bytes:
    listed = list(items)
    return struct.pack(">i", len(listed)) + b"".join(listed)


class Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._at = 0

    def numbers(self, layout: str) -> tuple[int, ...]:
        values = struct.unpack_from(">" + layout, self._data, self._at)
        self._at += struct.calcsize(">" + layout)
        return values

    def sized(self, layout: str = "h") -> bytes:
        length = max(0, self.numbers(layout)[0])
        self._at += length
        return self._data[self._at - length : self._at]

    def errors(self, layout: str) -> list[int]:
        """Of a list of topics and their partitions, each of which starts with its index and its error."""
        errors: list[int] = []
        for _ in range(*self.numbers("i")):
            self.sized()
            errors += (self.numbers("ih" + layout)[1] for _ in range(*self.numbers("i")))
        return errors


@dataclass(frozen=True)
class Request:
    key: int
    version: int
    body: bytes
    # Reads a response as far as its error codes.
    errors: Callable[[Reader], Iterable[int]]


class Connection:
    def __init__(self, stream: socket.socket) -> None:
        self._socket = stream

    def send(self, request: Request) -> None:
        self._socket.sendall(_sized(struct.pack(">hhi", request.key, request.version, 0) + _NULL + request.body))

    def receive(self) -> Reader:
        (length,) = struct.unpack(">i", self._read(4))
        return Reader(self._read(length)[4:])

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (part := self._socket.recv(length - len(data))):
                raise ComparisonError("the broker closed a connection")
            data += part
        return data

    def call(self, request: Request) -> Reader:
        return call_all([self], [request])[0]


@contextmanager
def connections(server: Server, count: int) -> Iterator[list[Connection]]:
    host, _, port = server.address.rpartition(":")
    with ExitStack() as held:
        yield [
            Connection(held.enter_context(socket.create_connection((host, int(port)), _PATIENCE_S)))
            for _ in range(count)
        ]


def call_all(pool: Sequence[Connection], requests: Sequence[Request]) -> list[Reader]:
    """One request at a time on each connection, repeated until it succeeds. Gives what follows the errors."""
    responses: dict[int, Reader] = {}
    for first in range(0, len(requests), len(pool)):
        due = range(first, min(first + len(pool), len(requests)))
        deadline = time.monotonic() + _PATIENCE_S
        while unanswered := [(pool[index - first], index) for index in due if index not in responses]:
            for connection, index in unanswered:
                connection.send(requests[index])
            for connection, index in unanswered:
                response = connection.receive()
                errors = set(requests[index].errors(response)) - {0}
                if not errors:
                    responses[index] = response
                elif errors - _RETRIABLE or time.monotonic() > deadline:
                    raise ComparisonError(f"a request with API key {requests[index].key} got errors {errors}")
                else:
                    time.sleep(0.001)
    return [responses[index] for index in range(len(requests))]


def _error_after_throttle(response: Reader) -> Iterable[int]:
    return response.numbers("ih")[1:]


def _topic_errors(response: Reader, *, have_messages: bool) -> Iterator[int]:
    for _ in range(response.numbers("ii")[1]):
        response.sized()
        yield from response.numbers("h")
        if have_messages:
            response.sized()


def create_topics(names: Iterable[str], partitions: int, settings: dict[str, object]) -> Request:
    """With the default replication factor."""
    configs = _array(_string(name) + _string(str(value)) for name, value in settings.items())
    topics = _array(_string(name) + struct.pack(">ih", partitions, -1) + _array([]) + configs for name in names)
    return Request(19, 4, topics + _TIMEOUT + b"\0", lambda it: _topic_errors(it, have_messages=True))


def create_partitions(topic: str, total: int) -> Request:
    topics = _array([_string(topic) + struct.pack(">ii", total, -1)])
    return Request(37, 1, topics + _TIMEOUT + b"\0", lambda it: _topic_errors(it, have_messages=True))


def delete_topics(names: Iterable[str]) -> Request:
    return Request(20, 3, _array(map(_string, names)) + _TIMEOUT, lambda it: _topic_errors(it, have_messages=False))


def controller(connection: Connection) -> tuple[int, ...]:
    """Its node and its epoch. DescribeQuorum has only compact lengths, and a zero for each end of tagged fields."""
    topic = b"__cluster_metadata"
    body = b"\0\2" + bytes([len(topic) + 1]) + topic + b"\2" + struct.pack(">i", 0) + b"\0\0\0"
    response = connection.call(Request(55, 0, body, lambda it: it.numbers(f"xh{len(topic) + 7}xh")))
    return response.numbers("ii")


def find_coordinator(key: str, *, is_transactional: bool) -> Request:
    return Request(10, 1, _string(key) + bytes([is_transactional]), _error_after_throttle)


def commit_offsets(group: str, topic: str, partitions: int) -> Request:
    offsets = _array(struct.pack(">iq", index, 0) + _string("") for index in range(partitions))
    body = _string(group) + struct.pack(">i", -1) + _string("") + struct.pack(">q", -1)
    return Request(8, 2, body + _array([_string(topic) + offsets]), lambda it: it.errors(""))


def list_offset(topic: str) -> Request:
    body = struct.pack(">i", -1) + _array([_string(topic) + _array([struct.pack(">iq", 0, -1)])])
    return Request(2, 1, body, lambda it: it.errors("qq"))


@dataclass(frozen=True)
class Producer:
    transactional_id: str
    id: int
    epoch: int

    @property
    def fields(self) -> bytes:
        return _string(self.transactional_id) + struct.pack(">qh", self.id, self.epoch)


def init_producer(connection: Connection, transactional_id: str) -> Producer:
    connection.call(find_coordinator(transactional_id, is_transactional=True))
    response = connection.call(Request(22, 1, _string(transactional_id) + _TIMEOUT, _error_after_throttle))
    return Producer(transactional_id, *response.numbers("qh"))


def add_partition(producer: Producer, topic: str) -> Request:
    def errors(response: Reader) -> list[int]:
        response.numbers("i")
        return response.errors("")

    return Request(24, 1, producer.fields + _array([_string(topic) + _array([struct.pack(">i", 0)])]), errors)


def abort(producer: Producer) -> Request:
    return Request(26, 1, producer.fields + b"\0", _error_after_throttle)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


def _varint(number: int) -> bytes:
    """Of a number that is not negative."""
    rest, encoded = number << 1, b""
    while rest > 0x7F:
        rest, encoded = rest >> 7, encoded + bytes([rest & 0x7F | 0x80])
    return encoded + bytes([rest])


def batch(value_bytes: int, producer: Producer | None = None, sequence: int = -1) -> bytes:
    """One record without a key."""
    record = b"\0\0\0\1" + _varint(value_bytes) + bytes(value_bytes) + b"\0"
    attributes, producer_id, epoch = (0x10, producer.id, producer.epoch) if producer else (0, -1, -1)
    now_ms = int(time.time() * 1000)
    checked = struct.pack(">hiqqqhii", attributes, 0, now_ms, now_ms, producer_id, epoch, sequence, 1)
    checked += _varint(len(record)) + record
    return bytes(8) + _sized(struct.pack(">ibI", -1, 2, _crc32c(checked)) + checked)


def produce(topics: Iterable[str], partitions: range, records: bytes, producer: Producer | None = None) -> Request:
    """The same records for each of those partitions of each topic, with acks=all."""
    data = _array(struct.pack(">i", index) + _sized(records) for index in partitions)
    body = (_string(producer.transactional_id) if producer else _NULL) + struct.pack(">h", -1) + _TIMEOUT
    return Request(0, 3, body + _array(_string(topic) + data for topic in topics), lambda it: it.errors("qq"))


def _fetch_error(response: Reader) -> Iterable[int]:
    response.numbers("ii")
    response.sized()
    return response.numbers("iih")[2:]


def read_committed(connection: Connection, topic: str, fetch_bytes: int) -> int:
    """Reads partition 0 to its last stable offset. Gives the number of producers' aborts that it was told of."""
    offset, aborts = 0, set[int]()
    while True:
        wanted = _array([_string(topic) + _array([struct.pack(">iqi", 0, offset, fetch_bytes)])])
        body = struct.pack(">iiiib", -1, 0, 0, fetch_bytes, 1) + wanted
        response = connection.call(Request(1, 4, body, _fetch_error))
        _, stable_offset, count = response.numbers("qqi")
        aborts.update(response.numbers(f"{2 * max(0, count)}q")[1::2])
        records, at = response.sized("i"), 0
        while at + 12 <= len(records):
            base_offset, length = struct.unpack_from(">qi", records, at)
            at += 12 + length
            # Each batch has one record, and the last may be cut short.
            if at <= len(records):
                offset = base_offset + 1
        if offset >= stable_offset:
            return len(aborts)
