"""Totals for each label, in one pass on the sidecars' host threads.

Tables have a row for each label that occurs, so labels may be as large and sparse as they like.
Sums are kept as integer digits at fixed binary places, and so do not depend on the cells' order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sparkgpu.geometry.boxes import Box
from sparkgpu.sidecar.engine.operations import Array, Need, Operation, window

if TYPE_CHECKING:
    from sparkgpu.sidecar.engine.session import Session

_DIGIT_BITS = 24
# What a labelled cell takes while it is totalled.
_WORKING_BYTES = 64
_REDUCERS = {"sum": np.add, "min": np.minimum, "max": np.maximum}


class Quantity(NamedTuple):
    """The product of some of a cell's coordinates and some of its intensity's channels."""

    axes: tuple[int, ...] = ()
    channels: tuple[int, ...] = ()


Request = tuple[str, Quantity]
"""``"sum"``, ``"min"`` or ``"max"``, and of what."""


@dataclass
class Totals:
    """Rows of totals. A column's key is a request and, for a sum, its digits' binary place."""

    labels: np.ndarray
    columns: dict[tuple[Request, int], np.ndarray]

    def extreme(self, how: str, quantity: Quantity) -> np.ndarray:
        return self.columns.get(((how, quantity), 0), np.zeros(len(self.labels)))

    def sum(self, quantity: Quantity) -> np.ndarray:
        """Return a sum of the finite values, in extended precision."""
        total = np.zeros(len(self.labels), np.longdouble)
        for request, place in sorted(self.columns):
            if request == ("sum", quantity):
                total += np.ldexp(self.columns[request, place].astype(np.longdouble), place)
        return total


def merged(*tables: Totals) -> Totals:
    """Return a table with one row for each label, in order."""
    tables = tuple(table for table in tables if len(table.labels)) or tables[:1]
    labels = np.concatenate([table.labels for table in tables])
    if not len(labels):
        return tables[0]
    order = np.argsort(labels, kind="stable")
    starts, columns = _starts(labels[order]), {}
    for key in {key for table in tables for key in table.columns}:
        parts = [t.columns.get(key, np.broadcast_to(np.int64(0), t.labels.shape)) for t in tables]
        columns[key] = _REDUCERS[key[0][0]].reduceat(np.concatenate(parts)[order], starts)
    return Totals(labels[order[starts]], columns)


def _starts(values: np.ndarray) -> np.ndarray:
    """Return where each stretch of equal values starts."""
    return np.flatnonzero(np.append(True, values[1:] != values[:-1]))


def _digits(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Cut finite numbers into integers at the binary places that they reach."""
    if values.dtype.kind == "i" and values.max() < 1 << _DIGIT_BITS:  # coordinates
        yield 0, values
        return
    rest = np.where(np.isfinite(values), values, 0.0)
    while largest := np.abs(rest).max():
        place = (math.frexp(largest)[1] - 1) // _DIGIT_BITS * _DIGIT_BITS
        digits = np.trunc(np.ldexp(rest, -place))
        yield place, digits.astype(np.int64)
        rest -= np.ldexp(digits, place)


def _measured(
    requests: Iterable[Request], box: Box, labels: np.ndarray, intensity: np.ndarray | None
) -> Totals:
    where = np.nonzero(labels > 0)
    keys, columns = labels[where], {}
    if not len(keys):
        return Totals(keys, {})
    cells = [index + start for index, start in zip(where, box.start, strict=True)]
    shades = None if intensity is None else intensity[where].reshape(len(keys), -1).T.astype(float)
    starts = _starts(keys)
    for request in requests:
        how, (axes, channels) = request
        factors: list[Any] = [cells[axis] for axis in axes]
        factors += [shades[channel] for channel in channels if shades is not None]
        values = factors[0] if factors else np.ones(len(keys), np.int64)
        for factor in factors[1:]:
            with np.errstate(all="ignore"):
                values = np.multiply(values, factor, dtype=float)
        for place, part in _digits(values) if how == "sum" else [(0, values)]:
            columns[request, place] = _REDUCERS[how].reduceat(part, starts)
    return merged(Totals(keys[starts], columns))


class Measure(Operation):
    """Total the labels of the first input, with any second as intensity, and tell the driver."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests

    def run(self, session: Session, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        slab_cells = max(1, session.budget.slab // sum(array.cell_bytes for array in inputs))
        total, pending = Totals(np.empty(0, inputs[0].dtype), {}), []
        visits = session.visit(inputs[0].tiling, lambda box: [Need(each, box) for each in inputs])
        for tile, fields in visits:
            for slab in tile.slabs(slab_cells):
                cells = [session.download(window(field, slab)) for field in fields]
                pending += self._parts(session, slab, *cells)
                # Merging only when the rows have doubled keeps the time in proportion to them.
                if sum(len(part.labels) + 1 for part in pending) > len(total.labels):
                    total, pending = merged(total, *pending), []
        if (everything := session.combine(merged(total, *pending), merged)) is not None:
            session.ask(everything)

    def _parts(
        self, session: Session, slab: Box, labels: np.ndarray, intensity: np.ndarray | None = None
    ) -> list[Totals]:
        found, measure = [], functools.partial(_measured, self._requests)

        def work(part: Box) -> None:
            session.check()
            cut = part.slices(slab)
            found.append(measure(part, labels[cut], None if intensity is None else intensity[cut]))

        session.device.workers.run(work, list(slab.slabs(session.budget.slab // _WORKING_BYTES)))
        return found
