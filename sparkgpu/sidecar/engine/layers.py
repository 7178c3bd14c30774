"""Partial pictures on a device, and their merging in depth order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparkgpu.geometry.boxes import Box
from sparkgpu.kernel.call import Call
from sparkgpu.kernel.fields import Access, Field
from sparkgpu.sidecar.engine.copies import fill_pair
from sparkgpu.sidecar.engine.operations import Form, window
from sparkgpu.sidecar.engine.store import Tile

if TYPE_CHECKING:
    from sparkgpu.sidecar.engine.session import Session

_TAG = ("layer",)


class Layer(NamedTuple):
    """Each pixel's value and front. Outside ``covered``, every front is infinite."""

    values: Tile
    front: Tile
    covered: Box

    @property
    def fields(self) -> list[Field]:
        return [self.values.field, self.front.field]


class Compositor:
    """Makes, merges and sends the layers of one projection.

    Attributes
    ----------
    cell_bytes : int
        The size of one pixel of a layer.
    """

    def __init__(self, session: Session, merge: Call) -> None:
        self._session, self._merge = session, merge
        self._forms = [Form(a.shape, a.dtype, a.channels, a.shape) for a in merge.arrays[:2]]
        self.cell_bytes = sum(form.cell_bytes for form in self._forms)

    def new(self, pixels: Box, covered: Box) -> Layer:
        """Return a layer of some pixels, in which every ray misses."""
        session, layer = self._session, self._allocate(pixels, covered)
        infinity = session.constant(self._forms[1], math.inf)
        session.device.copier([fill_pair(infinity, layer.front.field, pixels)])()
        return layer

    def free(self, layer: Layer) -> None:
        self._session.store.unpin(layer.values)
        self._session.store.unpin(layer.front)

    def merged(self, first: Layer | None, second: Layer | None) -> Layer | None:
        """Merge two layers, which are used up. No third may lie between them on any ray."""
        if first is None or second is None:
            return first or second
        if first.covered.size < second.covered.size:
            first, second = second, first
        box, both = second.covered, self._allocate(first.values.box, second.covered)
        self.apply(self._merge, [first, second], both.fields, box)
        pairs = zip(both.fields, first.fields, strict=True)
        self._session.device.copier([(window(a, box), window(b, box)) for a, b in pairs])()
        self.free(both)
        self.free(second)
        return first._replace(covered=first.covered.hull(box))

    def apply(
        self, call: Call, layers: Sequence[Layer], outputs: Sequence[Field], box: Box
    ) -> None:
        """Launch a kernel that reads each layer at its own pixel."""
        here = ((0, 0), (0, 0))
        accesses = [Access(field, here) for layer in layers for field in layer.fields]
        self._session.loaded(call).launcher(accesses, outputs, box.start, box.shape)()

    def send(self, peer: int, layer: Layer | None) -> None:
        """Send the covered part of a layer, which is used up."""
        run = self._session.run
        run.send_object(peer, _TAG, layer and layer.covered)
        if layer is not None:
            for field in layer.fields:
                cells = self._session.download(window(field, layer.covered))
                run.send(peer, _TAG, cells.reshape(-1).view(np.uint8))
            self.free(layer)

    def receive(self, peer: int, pixels: Box) -> Layer | None:
        run = self._session.run
        covered = run.recv_object(peer, _TAG)
        if covered is None:
            return None
        layer = self.new(pixels, covered)
        for form, field in zip(self._forms, layer.fields, strict=True):
            cells = np.empty(form.host_shape(covered), form.dtype)
            run.recv_into(peer, _TAG, cells.reshape(-1).view(np.uint8))
            self._session.device.upload(cells, window(field, covered))
        return layer

    def _allocate(self, pixels: Box, covered: Box) -> Layer:
        values, front = (self._session.store.new_tile(form, pixels) for form in self._forms)
        return Layer(values, front, covered)


class Pile:
    """Merges the layers of boxes that arrive in C order, or in the order of a bisection.

    Two layers merge once their boxes make up a box. A ray crosses a box in one run, so nothing
    can then lie between them, and the order of arrival need not depend on the camera.
    """

    def __init__(self, compositor: Compositor) -> None:
        self._compositor = compositor
        self._waiting: list[tuple[Box, Layer | None]] = []

    def add(self, box: Box, layer: Layer | None) -> None:
        while self._waiting:
            earlier, below = self._waiting[-1]
            if earlier.hull(box).size != earlier.size + box.size:
                break
            self._waiting.pop()
            box, layer = earlier.hull(box), self._compositor.merged(below, layer)
        self._waiting.append((box, layer))

    def whole(self) -> Layer | None:
        """Return the layer of everything that was added."""
        assert len(self._waiting) <= 1
        return self._waiting[0][1] if self._waiting else None
