"""Strided copies as a table of numbers, from which a GPU or the host's threads make them.

A row has a word for the device's own use, the size of a unit, the number of units, the source, the
target, and then for each axis, the fastest first, its length and its two strides. Addresses and
strides count in units.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sparkgpu.geometry.boxes import Box
from sparkgpu.kernel.fields import Field

AXES = 4
HEAD = 5
ROW = HEAD + 3 * AXES
_MOST_UNITS = 2**30

Axis = tuple[int, int, int]


def _simplified(source: Field, target: Field) -> tuple[int, list[Axis]]:
    """Return the widest unit that a copy can move, and its axes with strides in bytes."""
    source, target, size = (
        source.channels_as_axis(),
        target.channels_as_axis(),
        source.dtype.itemsize,
    )
    given = zip(target.shape, source.strides, target.strides, strict=True)
    axes: list[Axis] = [(size, 1, 1)]
    for n, s, t in sorted(
        ((n, s * size, t * size) for n, s, t in given if n > 1), key=lambda a: abs(a[2])
    ):
        inner = axes[-1]
        if (s, t) == (inner[0] * inner[1], inner[0] * inner[2]):
            axes[-1] = inner[0] * n, inner[1], inner[2]
        else:
            axes.append((n, s, t))
    run, *outer = axes
    unit = math.gcd(8, run[0], source.address, target.address, *(s for a in outer for s in a[1:]))
    return unit, [(run[0] // unit, unit, unit)] * (run[0] > unit or not outer) + outer


def _rows(source: Field, target: Field) -> Iterator[list[int]]:
    unit, axes = _simplified(source, target)
    slowest_first = axes[::-1]
    limit = min(_MOST_UNITS, math.prod(n for n, _, _ in axes[:AXES]))
    for box in Box.whole([n for n, _, _ in slowest_first]).slabs(limit):
        parts = list(zip(box.slices(), slowest_first, strict=True))
        starts = [
            (field.address + sum(cut.start * axis[side] for cut, axis in parts)) // unit
            for side, field in ((1, source), (2, target))
        ]
        kept = [(cut.stop - cut.start, s // unit, t // unit) for cut, (_, s, t) in parts[::-1]]
        kept = [*kept, *[(1, 0, 0)] * AXES][:AXES]
        yield [0, unit, math.prod(n for n, _, _ in kept), *starts, *(v for a in kept for v in a)]


def describe(pairs: Sequence[tuple[Field, Field]]) -> np.ndarray:
    """Return the table for some ``(source, target)`` copies."""
    rows = [row for pair in pairs if 0 not in pair[1].shape for row in _rows(*pair)]
    return np.array(rows, np.int64).reshape(-1, ROW)
