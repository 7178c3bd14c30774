"""Messages of cells between sidecars: their layout, packing, sending and unpacking."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparkgpu.geometry.borders import Piece
from sparkgpu.geometry.boxes import Box
from sparkgpu.halo._routes import parcels
from sparkgpu.kernel.fields import Field
from sparkgpu.sidecar.engine.copies import Pair, copy_pair
from sparkgpu.sidecar.engine.operations import Array, window
from sparkgpu.sidecar.engine.store import Tile
from sparkgpu.sidecar.protocol import Pending
from sparkgpu.sidecar.threads import spawn

if TYPE_CHECKING:
    from sparkgpu.sidecar.engine.session import Session

FindTile = Callable[[Array, Box], Tile]
FindTwin = Callable[[str, int], int | None]
"""Gives the address of device memory for the relay, for a direction and a size, if it can."""
Source = tuple[Array, Box]

_ALIGNMENT = 16
_TAG = ("halo",)
# A message this small is on its way sooner than another thread, or the relay, could start.
_QUICK_BYTES = 1 << 18


class _Parcel(NamedTuple):
    source: Source
    box: Box
    offset: int


@dataclass
class Message:
    """Boxes of cells, one after another."""

    parcels: list[_Parcel] = field(default_factory=list)
    nbytes: int = 0


class _Mail(NamedTuple):
    """A message for each of some peers, in one piece of host memory.

    Attributes
    ----------
    twin : int, optional
        The address of as much device memory. The messages are packed or unpacked there, and
        cross by the device's relay.
    """

    memory: np.ndarray
    buffers: dict[int, np.ndarray]
    twin: int | None = None

    def address(self, part: np.ndarray) -> int:
        """Return where the device finds a part of the memory."""
        return part.ctypes.data + (0 if self.twin is None else self.twin - self.memory.ctypes.data)

    def field(self, peer: int, parcel: _Parcel) -> Field:
        cells = _view(self.buffers[peer], parcel)
        return replace(Field.over(cells, parcel.box.start), address=self.address(cells))


_NO_MAIL = _Mail(np.empty(0, np.uint8), {})


class Trade:
    """At most one message to each peer and one from each, with their packing and unpacking.

    Call `pack` and the wait that it returns, then `send` and `receive`. Call `expect` before
    `send`, as soon as the device has unpacked what was last in the inbox: a message that arrives
    sooner costs an allocation and a copy.
    """

    def __init__(self, session: Session, inbox: str, twins: FindTwin | None) -> None:
        self._session, self._inbox, self._twins = session, inbox, twins
        self._relay = session.device.relay
        self._outgoing = self._incoming = _NO_MAIL
        self._reads: list[tuple[Tile, Box, np.ndarray]] = []
        self._posted: list[tuple[Pending, np.ndarray]] = []
        self._sending: list[Future[None]] = []
        self._pack: Callable[[], None] = _nothing
        self._unpack: Callable[[], None] = _nothing

    @property
    def is_remote(self) -> bool:
        return bool(self._outgoing.buffers or self._incoming.buffers)

    def plan_sends(self, messages: Mapping[int, Message], find: FindTile) -> None:
        self._outgoing, pairs = self._mail("send", "out", messages), []
        for peer, message in messages.items():
            for parcel in message.parcels:
                tile = find(*parcel.source)
                if tile.spilled is None:
                    packed = self._outgoing.field(peer, parcel)
                    pairs.append((window(tile.field, parcel.box), packed))
                else:
                    cells = _view(self._outgoing.buffers[peer], parcel)
                    self._reads.append((tile, parcel.box, cells))
        if pairs:
            self._pack = self._session.device.copier(pairs)

    def plan_receipts(
        self,
        messages: Mapping[int, Message],
        awaited: Mapping[int, Mapping[Source, Sequence[tuple[Piece, Field]]]],
        local: Sequence[Pair],
    ) -> None:
        self._incoming, pairs = self._mail(self._inbox, "in", messages), list(local)
        for peer, message in messages.items():
            for parcel in message.parcels:
                packed = self._incoming.field(peer, parcel)
                for piece, target in awaited[peer][parcel.source]:
                    if part := piece.taken_from(parcel.box):
                        pairs.append(copy_pair(packed, target, part))
        if pairs:
            self._unpack = self._session.device.copier(pairs)

    def pack(self) -> Callable[[], None]:
        """Start packing. Return a wait for that, and for all of the device's earlier work."""
        self._pack()
        for tile, box, cells in self._reads:
            self._session.store.read(tile, box, cells)
        if self._relay and self._outgoing.twin is not None:
            return self._relay.fetch(self._outgoing.twin, self._outgoing.memory)
        return self._session.device.mark()

    def expect(self) -> None:
        run, buffers = self._session.run, self._incoming.buffers
        self._posted = [(run.post(peer, _TAG, buffer), buffer) for peer, buffer in buffers.items()]

    def send(self) -> None:
        """Start sending, to all peers at once."""
        run = self._session.run
        for peer, buffer in self._outgoing.buffers.items():
            if buffer.nbytes > _QUICK_BYTES:
                self._sending.append(spawn(run.send, peer, _TAG, buffer))
            else:
                run.send(peer, _TAG, buffer)
            self._session.state.halo_bytes += buffer.nbytes

    def receive(self) -> None:
        """Wait for the peers' messages, unpack them, and wait until this rank's have left."""
        while self._posted:
            pending, buffer = self._posted.pop()
            pending.wait()
            if self._relay and self._incoming.twin is not None:
                self._relay.deliver(buffer, self._incoming.address(buffer))
        self._unpack()
        while self._sending:
            self._sending.pop().result()

    def _mail(self, purpose: str, direction: str, messages: Mapping[int, Message]) -> _Mail:
        if not messages:
            return _NO_MAIL
        sizes = [_aligned(message.nbytes) for message in messages.values()]
        memory = self._session.store.staging(purpose, sum(sizes))
        starts = itertools.accumulate(sizes, initial=0)
        buffers = {
            peer: memory[start : start + message.nbytes]
            for (peer, message), start in zip(messages.items(), starts, strict=False)
        }
        if self._relay and self._twins and memory.nbytes > _QUICK_BYTES:
            return _Mail(memory, buffers, self._twins(direction, memory.nbytes))
        return _Mail(memory, buffers)


def into_messages(boxes: Mapping[Source, Sequence[Box]], limit: int | None) -> list[Message]:
    """Pack boxes into messages of about `limit` bytes, alike on the sender and the receiver."""
    messages = [Message()]
    # Wider cells go first, so that every parcel is aligned without padding.
    for source in sorted(boxes, key=lambda key: (-key[0].dtype.itemsize, key[0].id, key[1])):
        cell = source[0].cell_bytes
        for whole in parcels(boxes[source]):
            for box in whole.slabs(max(1, limit // cell)) if limit else [whole]:
                if limit and messages[-1].parcels and messages[-1].nbytes + box.size * cell > limit:
                    messages.append(Message())
                messages[-1].parcels.append(_Parcel(source, box, messages[-1].nbytes))
                messages[-1].nbytes += box.size * cell
    return messages


def _view(buffer: np.ndarray, parcel: _Parcel) -> np.ndarray:
    array = parcel.source[0]
    raw = buffer[parcel.offset : parcel.offset + parcel.box.size * array.cell_bytes]
    return raw.view(array.dtype).reshape(array.host_shape(parcel.box))


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def _nothing() -> None:
    pass
