"""Recording cells after a step without waiting for the device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparkgpu.geometry.boxes import Box
from sparkgpu.kernel.fields import Field
from sparkgpu.sidecar.engine.copies import Pair
from sparkgpu.sidecar.engine.operations import Array, Form

if TYPE_CHECKING:
    from sparkgpu.sidecar.engine.session import Session

_SLOTS = 64


class Samples(NamedTuple):
    """One rank's recordings, as ``values[field][sample, probe]``, from sample ``first`` on."""

    first: int
    probes: np.ndarray
    values: list[np.ndarray]


class Recorder:
    """Collects this rank's probes.

    A step's values are gathered into one row on the device, whose address prepared copies can
    rely on. `record` then queues a copy of that row into the next slot of a ring on the host.
    """

    def __init__(
        self,
        session: Session,
        fields: Sequence[Array],
        probes: np.ndarray | None,
        first: int,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._session, self._first = session, first
        share = fields[0].tiling.share(session.rank)
        self._probes = np.empty((0, len(fields[0].shape)), int) if probes is None else probes
        self._mine = _within(self._probes, share) if share else np.empty(0, int)
        self._rows: list[Field] = []
        self._rings: list[np.ndarray] = []
        self._copies: dict[int, Callable[[], None]] = {}
        self._filled = 0
        self._drained: list[list[np.ndarray]] = []
        row = Box.whole([len(self._mine)])
        for index, field in enumerate(fields if row.size else ()):
            form = Form(row.shape, field.dtype, field.channels, row.shape)
            tile = session.store.new_tile(form, row)
            cleanup.callback(session.store.unpin, tile)
            ring = session.store.staging(f"probes {index}", _SLOTS * form.nbytes)
            self._rows.append(tile.field)
            self._rings.append(ring.view(form.dtype).reshape(_SLOTS, *form.host_shape(row)))

    def pairs(self, box: Box, fields: Sequence[Field]) -> list[Pair]:
        """Return the copies that gather the probes in `box` into the row."""
        pairs, cells = [], self._probes[self._mine]
        for column in _within(cells, box).tolist():
            cell = cells[column].tolist()
            for field, row in zip(fields, self._rows, strict=True):
                target = row.window([column], [1])
                source = Field(field.address_of(cell), row.dtype, row.channels, (0,), (1,), (0,))
                pairs.append((source, target))
        return pairs

    def record(self) -> None:
        """Keep the row as the next sample."""
        if not self._rows:
            return
        slot = self._filled
        if slot not in self._copies:
            slots = [Field.over(ring[slot], (0,)) for ring in self._rings]
            pairs = list(zip(self._rows, slots, strict=True))
            self._copies[slot] = self._session.device.copier(pairs)
        self._copies[slot]()
        self._filled += 1
        if self._filled == _SLOTS:
            self._drain()

    def deliver(self) -> None:
        """Send the driver the samples that it does not have yet."""
        self._drain()
        if self._drained:
            values = [np.concatenate(parts) for parts in zip(*self._drained, strict=True)]
            self._session.ask(Samples(self._first, self._mine, values))
            self._first, self._drained = self._first + len(values[0]), []

    def _drain(self) -> None:
        if self._filled:
            self._session.device.synchronize()
            self._drained.append([ring[: self._filled].copy() for ring in self._rings])
            self._filled = 0


def _within(cells: np.ndarray, box: Box) -> np.ndarray:
    return np.flatnonzero(((cells >= box.start) & (cells < box.stop)).all(axis=1))
