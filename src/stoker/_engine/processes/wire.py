"""Messages between a worker and its parent, with file descriptors attached."""

import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_DESCRIPTORS = 32

_LENGTH = struct.Struct("<Q")


class Task(NamedTuple):
    content: Any
    returned: list[int]  # blocks that the consumer is done with


class Answer(NamedTuple):
    """To a `Question`."""

    content: Any


class Question(NamedTuple):
    """Asks where some indices lead."""

    indices: list[Any]


def send(wire: socket.socket, message: bytes, descriptors: Sequence[int] = ()) -> None:
    framed = _LENGTH.pack(len(message)) + message
    sent = socket.send_fds(wire, [framed], descriptors) if descriptors else 0
    if sent < len(framed):
        wire.sendall(memoryview(framed)[sent:])


def receive(wire: socket.socket) -> tuple[bytearray, list[int]]:
    """Raises EOFError if the other end has gone."""
    start, descriptors, flags, _ = socket.recv_fds(wire, _LENGTH.size, MAX_DESCRIPTORS)
    if flags & socket.MSG_CTRUNC:
        raise OSError("a batch could not be received, since there are too many open files")
    (length,) = _LENGTH.unpack(start + _exactly(wire, _LENGTH.size - len(start)))
    return _exactly(wire, length), descriptors


def _exactly(wire: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        if not (received := wire.recv_into(rest)):
            raise EOFError
        rest = rest[received:]
    return data
