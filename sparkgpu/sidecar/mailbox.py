"""Matches arriving messages with receives, first in, first out for each run, peer and tag."""

from __future__ import annotations

import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Hashable
from typing import IO, TypeVar

from sparkgpu.sidecar.packing import allocate
from sparkgpu.sidecar.protocol import Aborted

Key = tuple[int, int, Hashable]
"""Run, peer, tag."""

T = TypeVar("T")
_FILE_STEP = 1 << 22


class Message:
    """One message, from its announcement until its last byte is in memory or in the overflow."""

    def __init__(self, size: int, on_place: Callable[[Message], None] | None = None) -> None:
        self.size = size
        self.missing = size
        self.on_place = on_place
        self.view: memoryview | None = None
        self.file_offset: int | None = None
        self.held = False


class Receive:
    """A posted receive. Without a buffer it takes a message of any size."""

    def __init__(self, mailbox: Mailbox, buffer: memoryview | None) -> None:
        self._mailbox = mailbox
        self.buffer = buffer
        self.message: Message | None = None

    def wait(self) -> memoryview:
        """Block until the message is here, and return it."""
        return self._mailbox.collect(self)


class Mailbox:
    """Messages nobody has asked for yet take up to ``budget`` bytes; the rest go to a file."""

    def __init__(self, budget: int, folder: str | None) -> None:
        self.failure: str | None = None
        self._budget = budget
        self._folder = folder
        self._changed = threading.Condition()
        self._arrived: dict[Key, deque[Message]] = {}
        self._posted: dict[Key, deque[Receive]] = {}
        self._writers = 0
        self._overflow: IO[bytes] | None = None
        self._overflow_end = 0
        self._overflow_count = 0

    def check(self) -> None:
        """Raise if the mailbox is closed."""
        if self.failure is not None:
            raise Aborted(self.failure)

    def announce(self, key: Key, message: Message, *, hold: bool) -> None:
        """Note a message. It gets a place now if it is expected or if ``hold``; else when asked."""
        with self._changed:
            self.check()
            receive = _take(self._posted, key)
            if receive is not None:
                self._match(receive, message)
                return
            self._arrived.setdefault(key, deque()).append(message)
            if hold:
                self._hold(message)

    def post(self, key: Key, buffer: memoryview | None) -> Receive:
        """Ask for the next message with this key."""
        receive = Receive(self, buffer)
        with self._changed:
            self.check()
            message = _take(self._arrived, key)
            if message is None:
                self._posted.setdefault(key, deque()).append(receive)
            else:
                self._match(receive, message)
        return receive

    def fill(
        self, message: Message, start: int, stop: int, read_into: Callable[[memoryview], None]
    ) -> None:
        """Read a range of a message's bytes into its place."""
        with self._changed:
            self.check()
            self._writers += 1
        filled = 0
        try:
            if message.view is not None:
                read_into(message.view[start:stop])
            else:
                self._write_overflow(message, start, stop, read_into)
            filled = stop - start
        finally:
            with self._changed:
                self._writers -= 1
                message.missing -= filled
                if not message.missing or self.failure is not None:
                    self._changed.notify_all()

    def collect(self, receive: Receive) -> memoryview:
        """Wait for a receive's message, and copy it over if it came early."""
        with self._changed:
            while receive.message is None or receive.message.missing:
                # The caller may reuse its buffer once this raises, so no thread may be filling it.
                if not self._writers:
                    self.check()
                self._changed.wait()
            message = receive.message
        if receive.buffer is None:
            receive.buffer = allocate(message.size) if message.view is None else message.view
        buffer = receive.buffer
        if len(buffer) != message.size:
            raise ValueError(f"expected a message of {len(buffer)} bytes, got {message.size}")
        if message.view is None:
            self._read_overflow(message, buffer)
        elif message.view is not buffer:
            buffer[:] = message.view
        with self._changed:
            self._release(message)
            message.view = buffer
        return buffer

    def forget(self, run: int) -> None:
        """Drop what is left of this run and earlier ones."""
        with self._changed:
            for key in [key for key in self._arrived if key[0] <= run]:
                for message in self._arrived.pop(key):
                    self._release(message)
            self._posted = {key: value for key, value in self._posted.items() if key[0] > run}

    def close(self, reason: str) -> None:
        """Fail every receive, now and later."""
        with self._changed:
            self.failure = self.failure or reason
            self._changed.notify_all()

    def drain(self) -> None:
        """After `close`, wait until no buffer is being written, and free what was held."""
        with self._changed:
            self._changed.wait_for(lambda: not self._writers)
            self._arrived.clear()
            self._posted.clear()
            if self._overflow is not None:
                self._overflow.close()

    def _match(self, receive: Receive, message: Message) -> None:
        receive.message = message
        if message.view is None and not message.held:
            fits = receive.buffer is not None and len(receive.buffer) == message.size
            message.view = receive.buffer if fits else allocate(message.size)
            _placed(message)

    def _hold(self, message: Message) -> None:
        message.held = True
        if message.size <= self._budget:
            self._budget -= message.size
            message.view = allocate(message.size)
        else:
            if self._overflow is None:
                self._overflow = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            message.file_offset = self._overflow_end
            self._overflow_end += message.size
            self._overflow_count += 1
        _placed(message)

    def _release(self, message: Message) -> None:
        if not message.held or self.failure is not None:
            return
        message.held = False
        if message.file_offset is None:
            self._budget += message.size
        elif not message.missing:
            self._overflow_count -= 1
            if not self._overflow_count and self._overflow is not None:
                self._overflow_end = self._overflow.truncate(0)

    def _write_overflow(
        self, message: Message, start: int, stop: int, read_into: Callable[[memoryview], None]
    ) -> None:
        assert self._overflow is not None and message.file_offset is not None
        staging = allocate(min(_FILE_STEP, stop - start))
        while start < stop:
            piece = staging[: stop - start]
            read_into(piece)
            while len(piece):
                count = os.pwrite(self._overflow.fileno(), piece, message.file_offset + start)
                piece, start = piece[count:], start + count

    def _read_overflow(self, message: Message, buffer: memoryview) -> None:
        assert self._overflow is not None and message.file_offset is not None
        for start in range(0, message.size, _FILE_STEP):
            self.check()
            stop = min(start + _FILE_STEP, message.size)
            offset = message.file_offset + start
            buffer[start:stop] = os.pread(self._overflow.fileno(), stop - start, offset)


def _placed(message: Message) -> None:
    on_place, message.on_place = message.on_place, None
    if on_place is not None:
        on_place(message)


def _take(table: dict[Key, deque[T]], key: Key) -> T | None:
    line = table.get(key)
    if line is None:
        return None
    if len(line) == 1:
        del table[key]
    return line.popleft()
