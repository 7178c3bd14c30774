"""The copies between fields that pieces of a region stand for."""

from __future__ import annotations

import functools

from sparkgpu.geometry.borders import Piece
from sparkgpu.geometry.boxes import Box
from sparkgpu.kernel.fields import Field
from sparkgpu.sidecar.engine.operations import window

Pair = tuple[Field, Field]


@functools.lru_cache(maxsize=1024)  # Pooled buffers come round again, with the same ghosts.
def copy_pair(source: Field, target: Field, piece: Piece) -> Pair:
    """Return the two fields of a piece, the source reversed or repeated to match the target."""
    assert piece.source is not None
    ranges = zip(*piece.source, piece.steps, strict=True)
    first = [stop - 1 if step < 0 else start for start, stop, step in ranges]
    strides = tuple(stride * step for stride, step in zip(source.strides, piece.steps, strict=True))
    into = window(target, piece.target)
    address = source.address_of(first)
    return Field(address, source.dtype, source.channels, into.origin, into.shape, strides), into


@functools.lru_cache(maxsize=1024)
def fill_pair(constant: int, target: Field, box: Box) -> Pair:
    """Return the copy that fills a box with the cell at the address `constant`."""
    into, zeros = window(target, box), (0,) * len(box.start)
    return Field(constant, into.dtype, into.channels, into.origin, into.shape, zeros), into
