"""Persistent connections among the sidecars and the driver, and the messages on them.

Each pair has one-way lanes, opened on first use. Lane 0 keeps the order: it carries small
messages whole, and offers of large ones. The receiver answers an offer once it has a place for the
bytes, and they then travel in stripes over the other lanes. The driver listens on no port, so it
also dials the lanes that lead to it.

A mesh lasts from run to run until one is aborted or a lane breaks. Then all of it is closed, which
unblocks every thread, and the next attempt gets a new mesh with a new epoch. So nothing of a failed
attempt can reach a later one.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import queue
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from sparkgpu.sidecar.auth import Access, Address, dial
from sparkgpu.sidecar.mailbox import Mailbox, Message
from sparkgpu.sidecar.protocol import DRIVER, Aborted, Disconnected
from sparkgpu.sidecar.threads import spawn
from sparkgpu.sidecar.wire import Connection

INLINE_BYTES = 1 << 20
# One connection moves only as much as one core can copy, but each stripe costs as long as it takes
# to copy this much. So the best number of stripes is the square root of a message's size in these.
_STRIPE_BYTES = 1 << 20
_STRIPE_LANES = max(2, min(8, os.cpu_count() or 1))

Stripe = tuple[int, int, int]
"""Lane, start, stop."""


class _Lane:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.ready = threading.Event()
        self.connection: Connection | None = None


class Mesh:
    """The lanes of one rank, or of the driver. ``on_break`` hears why one was lost."""

    def __init__(
        self,
        epoch: int,
        rank: int,
        peers: Sequence[Address],
        access: Access,
        mailbox: Mailbox,
        on_break: Callable[[str], None],
    ) -> None:
        self.epoch = epoch
        self.rank = rank
        self.size = len(peers)
        self.mailbox = mailbox
        self._peers = peers
        self._access = access
        self._on_break = on_break
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._connections: list[Connection] = []
        self._lanes: dict[tuple[int, int], _Lane] = {}
        self._invited: set[tuple[int, int]] = set()
        self._numbers = itertools.count()
        self._turns = itertools.count()
        self._offered: dict[int, queue.SimpleQueue[list[Stripe]]] = {}
        self._accepted: dict[tuple[int, int], list[Message]] = {}

    def send(self, run: int, peer: int, tag: Hashable, view: memoryview) -> None:
        """Send a message, and return when ``view`` is no longer needed."""
        self.mailbox.check()
        if peer == self.rank:
            self._send_to_self(run, tag, view)
        elif len(view) <= INLINE_BYTES:
            self._write(peer, 0, ("whole", run, tag, len(view)), view)
        else:
            self._send_striped(run, peer, tag, view)

    def invite(self, peer: int, index: int = 0) -> None:
        """On the driver, open a lane from a sidecar, unless it is open."""
        with self._lock:
            if (peer, index) in self._invited:
                return
            self._invited.add((peer, index))
        spawn(self._read_invited, peer, index)

    def read_lane(self, peer: int, connection: Connection) -> None:
        """Deliver what arrives on a lane, until the mesh closes."""
        try:
            self._watch(connection)
            while True:
                self._deliver(peer, connection, *connection.receive())
        except Exception as error:
            self._break(f"the connection from {self._name(peer)}", error)

    def lend_lane(self, index: int, connection: Connection) -> None:
        """On a sidecar, write to the driver on a connection that it opened, until closed."""
        lane = self._lane(DRIVER, index)
        try:
            self._watch(connection)
        except Aborted:
            return
        lane.connection = connection
        lane.ready.set()
        self._closed.wait()
        with lane.lock:
            connection.close()

    def close(self, reason: str) -> None:
        """Make every call raise `Aborted`. Returns once no posted buffer is being written."""
        with self._lock:
            self.mailbox.close(reason)
            connections, self._connections = self._connections, []
            lanes = list(self._lanes.values())
            for answer in self._offered.values():
                answer.put([])
            self._accepted.clear()
        for connection in connections:
            connection.interrupt()
        self._closed.set()
        for lane in lanes:
            lane.ready.set()
            spawn(_close_lane, lane)
        self.mailbox.drain()

    def _send_to_self(self, run: int, tag: Hashable, view: memoryview) -> None:
        def read_into(target: memoryview) -> None:
            nonlocal view
            target[:], view = view[: len(target)], view[len(target) :]

        message = Message(len(view))
        self.mailbox.announce((run, self.rank, tag), message, hold=True)
        self.mailbox.fill(message, 0, message.size, read_into)

    def _send_striped(self, run: int, peer: int, tag: Hashable, view: memoryview) -> None:
        answer: queue.SimpleQueue[list[Stripe]] = queue.SimpleQueue()
        with self._lock:
            self.mailbox.check()
            number = next(self._numbers)
            self._offered[number] = answer
        try:
            self._write(peer, 0, ("offer", run, tag, len(view), number))
            stripes = answer.get()
        finally:
            with self._lock:
                del self._offered[number]
        self.mailbox.check()

        def write(index: int, start: int, stop: int) -> None:
            self._write(peer, index, ("stripe", number, start, stop), view[start:stop])

        others = [spawn(write, *stripe) for stripe in stripes[1:]]
        try:
            write(*stripes[0])
        finally:
            errors = [other.exception() for other in others]
        for error in filter(None, errors):
            raise error

    def _deliver(self, peer: int, connection: Connection, kind: str, *fields: Any) -> None:
        # This must never write: two readers that each wait for the other to read would hang.
        if kind == "whole":
            run, tag, size = fields
            message = Message(size)
            self.mailbox.announce((run, peer, tag), message, hold=True)
            self.mailbox.fill(message, 0, size, connection.read_into)
        elif kind == "offer":
            run, tag, size, number = fields
            message = Message(size, functools.partial(self._accept, peer, number))
            self.mailbox.announce((run, peer, tag), message, hold=DRIVER not in (peer, self.rank))
        elif kind == "accept":
            number, stripes = fields
            self._offered[number].put(stripes)
        else:
            number, start, stop = fields
            expected = self._accepted[peer, number]
            message = expected.pop()
            if not expected:
                self._accepted.pop((peer, number), None)
            self.mailbox.fill(message, start, stop, connection.read_into)

    def _accept(self, peer: int, number: int, message: Message) -> None:
        count = max(1, min(_STRIPE_LANES, math.isqrt(message.size // _STRIPE_BYTES)))
        edges = [message.size * part // count for part in range(count + 1)]
        stripes = [
            (1 + next(self._turns) % _STRIPE_LANES, start, stop)
            for start, stop in itertools.pairwise(edges)
        ]
        self._accepted[peer, number] = [message] * count
        spawn(self._answer_offer, peer, number, stripes)

    def _answer_offer(self, peer: int, number: int, stripes: list[Stripe]) -> None:
        if self.rank == DRIVER:
            for index, _, _ in stripes:
                self.invite(peer, index)
        self._write(peer, 0, ("accept", number, stripes))

    def _read_invited(self, peer: int, index: int) -> None:
        try:
            hello = ("invitation", self.epoch, index)
            connection = dial(self._peers[peer], self._access, hello, self._watch)
        except Disconnected as error:
            self._break(f"the connection from {self._name(peer)}", error)
            return
        self.read_lane(peer, connection)
        connection.close()

    def _write(self, peer: int, index: int, head: tuple[Any, ...], *payload: memoryview) -> None:
        lane = self._lane(peer, index)
        if peer == DRIVER:
            lane.ready.wait()
        try:
            with lane.lock:
                self.mailbox.check()
                if lane.connection is None:
                    hello = ("lane", self.epoch, self.rank)
                    lane.connection = dial(self._peers[peer], self._access, hello, self._watch)
                lane.connection.send(head, *payload)
        except (OSError, Disconnected) as error:
            self._break(f"the connection to {self._name(peer)}", error)
            raise Aborted(self.mailbox.failure) from None

    def _lane(self, peer: int, index: int) -> _Lane:
        lane = self._lanes.get((peer, index))
        if lane is None:
            with self._lock:
                self.mailbox.check()
                lane = self._lanes.setdefault((peer, index), _Lane())
        return lane

    def _watch(self, connection: Connection) -> None:
        with self._lock:
            self.mailbox.check()
            self._connections.append(connection)

    def _break(self, what: str, error: Exception) -> None:
        if self.mailbox.failure is None:
            reason = f"{self._name(self.rank)} lost {what}: {error}"
            self._on_break(reason)
            self.close(reason)

    def _name(self, peer: int) -> str:
        if peer == DRIVER:
            return "the driver"
        return f"the sidecar at {self._peers[peer].host}:{self._peers[peer].port}"


def _close_lane(lane: _Lane) -> None:
    with lane.lock:
        if lane.connection is not None:
            lane.connection.close()
