"""Labelling on the sidecars: each piece alone, then across the faces between pieces.

A *piece* is a part of a tile. Its objects are *fragments* of the final ones, and count from 1 in
the piece's C order. A *run* is a stretch of a piece that is unbroken in the whole array's C order.
From how many fragments start in each run follows every fragment's *position* among them all. So
beside a piece's own table, memory grows only with the runs and the fragments that touch a face.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sparkgpu.errors import ArgumentError
from sparkgpu.geometry.boxes import Box
from sparkgpu.geometry.tiling import aligned, shrunk
from sparkgpu.kernel.fields import Access, Field
from sparkgpu.ndimage._passes import bind_cells, spec_of
from sparkgpu.sidecar.engine.operations import Array, Form, Need, Operation, window

if TYPE_CHECKING:
    from sparkgpu.sidecar.engine.session import Session

_FRAGMENT = np.dtype(np.int32)
_HOST_PIECE_CELLS = 1 << 23
_DEVICE_PIECE_CELLS = 1 << 30
# What a cell of a face takes on the host while its neighbours are compared.
_FACE_BYTES = 16


def _is_set(cell: tuple[int, ...], data: Any) -> Any:
    return data[cell] != 0


def _look_up(cell: tuple[int, ...], fragments: Any, table: Any) -> Any:
    return table[fragments[cell]]


def _run_axis(piece: Box, shape: Sequence[int]) -> int:
    """Return the first axis of a piece's runs."""
    return max((a for a, length in enumerate(piece.shape) if length < shape[a]), default=0)


class _Positions:
    """The place of every piece's fragments in the C order of first cells, counted from 1."""

    def __init__(self, counts: dict[Box, np.ndarray], shape: Sequence[int]) -> None:
        steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        firsts = []
        for piece in counts:
            axis = _run_axis(piece, shape)
            ends = (*piece.stop[:axis], *(start + 1 for start in piece.start[axis:]))
            grid = np.ix_(*map(range, piece.start, ends))
            firsts.append(np.ravel(sum(map(np.multiply, grid, steps))))
        order, sizes = np.argsort(np.concatenate(firsts)), np.concatenate(list(counts.values()))
        before = np.empty(len(sizes), np.int64)
        before[order] = np.cumsum(sizes[order]) - sizes[order]
        self.total = int(sizes.sum())
        self._runs = {}
        cuts = np.cumsum([len(own) for own in counts.values()])
        for (piece, own), earlier in zip(counts.items(), np.split(before, cuts), strict=False):
            last = np.cumsum(own)
            self._runs[piece] = last, earlier - (last - own)

    def count(self, piece: Box) -> int:
        return int(self._runs[piece][0][-1])

    def of(self, piece: Box, fragments: np.ndarray) -> np.ndarray:
        """Return the positions of a piece's fragments. The background stays 0."""
        last, shifts = self._runs[piece]
        return np.where(fragments, fragments + shifts[np.searchsorted(last, fragments)], 0)


class _Merger:
    """Gives final labels to positions, given the pairs of them that touch."""

    def __init__(self, pairs: np.ndarray) -> None:
        self._joined, self._firsts = _spanning_pairs(pairs)

    @property
    def lost(self) -> int:
        """How many fragments belong to an object that starts in another."""
        return len(self._joined)

    def labels(self, positions: np.ndarray) -> np.ndarray:
        if not self.lost:
            return positions
        index = np.minimum(np.searchsorted(self._joined, positions), self.lost - 1)
        firsts = np.where(self._joined[index] == positions, self._firsts[index], positions)
        return firsts - np.searchsorted(self._joined, firsts)


def _spanning_pairs(pairs: np.ndarray) -> np.ndarray:
    """Pair every position, in order, with the least that it is connected to, if that is another."""
    if not pairs.size:
        return pairs
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    positions, flat = np.unique(pairs.ravel(), return_inverse=True)
    ends = flat.astype(np.int32 if len(positions) < 2**31 else np.int64).reshape(2, -1)
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(len(positions),) * 2)
    _, component = connected_components(graph, directed=False)
    firsts = positions[np.unique(component, return_index=True)[1]][component]
    return np.stack([positions, firsts])[:, positions != firsts]


class Label(Operation):
    """Label an array without channels. Every rank reports the number of objects."""

    def __init__(self, structure: np.ndarray, source: Form, dtype: np.dtype[Any]) -> None:
        self._structure, shape = structure, source.shape
        self._offsets = np.argwhere(structure) - 1
        self._marking = bind_cells(_is_set, [spec_of(source.dtype, shape)], (), (), shape)
        arrays = [spec_of(_FRAGMENT, shape), spec_of(np.int64, [2**31 - 1])]
        self._numbering = bind_cells(_look_up, arrays, (), (), shape)
        exact = 2 ** (np.finfo(dtype).nmant + 1) if dtype.kind in "fc" else 1
        self._most = int(np.iinfo(dtype).max) if dtype.kind in "iu" else exact

    def run(self, session: Session, inputs: Sequence[Array], outputs: Sequence[Array]) -> int:
        (source,), (output,) = inputs, outputs
        if output.nbytes == 0:
            return 0
        on_device = session.device.kind != "cpu" and len(output.shape) <= 3
        most = min(
            _DEVICE_PIECE_CELLS if on_device else _HOST_PIECE_CELLS, session.budget.device // 32
        )
        # Ranks may have different devices, so they agree on how tiles are cut.
        cells = max(min(session.run.all_gather(most)), 1)
        fragments = session.temporary(output, dtype=_FRAGMENT)
        counts: dict[Box, np.ndarray] = {}
        for tile, field in session.tiles(source, output.tiling):
            pieces = list(tile.split(shrunk(tile.shape, cells)))
            label = self._label_on_device if on_device else self._label_on_host
            counts |= label(session, pieces, field, session.create(fragments, tile), output.shape)
        everyone = {
            piece: own for each in session.run.all_gather(counts) for piece, own in each.items()
        }
        positions = _Positions(everyone, output.shape)
        pairs = session.run.all_gather(self._touching(session, fragments, positions, cells))
        merger = _Merger(np.concatenate(pairs, axis=1))
        count = positions.total - merger.lost
        if count > self._most:
            raise ArgumentError(
                f"output={output.dtype} cannot number {count:,} objects; use a wider integer."
            )
        if len(everyone) == 1 and output.dtype == _FRAGMENT:
            session.rename(fragments, output)
        else:
            self._renumber(session, fragments, output, positions, merger, cells)
        session.drop(fragments)
        return count

    def _label_on_host(
        self, session: Session, pieces: list[Box], field: Field, target: Field, shape: Sequence[int]
    ) -> dict[Box, np.ndarray]:
        from scipy import ndimage

        device, counts = session.device, {}

        def label(cells: np.ndarray, piece: Box) -> np.ndarray:
            session.check()
            found = np.empty(piece.shape, _FRAGMENT)
            ndimage.label(cells != 0, self._structure, found)
            runs = math.prod(piece.shape[: _run_axis(piece, shape)])
            highest = np.maximum.accumulate(found.reshape(runs, -1).max(axis=1))
            counts[piece] = np.diff(highest, prepend=0).astype(np.int64)
            return found

        def in_place(piece: Box) -> None:
            window(target, piece).numpy()[...] = label(window(field, piece).numpy(), piece)

        if device.on_host:
            device.workers.run(in_place, pieces)
        else:
            for piece in pieces:
                found = label(session.download(window(field, piece)), piece)
                device.upload(found, window(target, piece))
        return counts

    def _label_on_device(
        self, session: Session, pieces: list[Box], field: Field, target: Field, shape: Sequence[int]
    ) -> dict[Box, np.ndarray]:
        from sparkgpu.ndimage._union_find import Labeller

        runs = {piece: math.prod(piece.shape[: _run_axis(piece, shape)]) for piece in pieces}
        labeller = Labeller(session, self._structure, pieces[0].size, max(runs.values()))
        access, counts = Access(field, ((0, 0),) * len(shape)), {}
        for piece in pieces:
            session.check()
            marks = labeller.marks(piece)
            session.loaded(self._marking).launcher([access], [marks], piece.start, piece.shape)()
            counts[piece] = labeller.label(window(target, piece), runs[piece])
        return counts

    def _touching(
        self, session: Session, fragments: Array, positions: _Positions, cells: int
    ) -> np.ndarray:
        """Return pairs of positions that connect all that touch across this rank's lower faces."""
        face_cells = session.budget.slab // _FACE_BYTES
        jobs = [
            [
                (axis, part)
                for tile in fragments.tiling.tiles(rank)
                for piece in tile.split(shrunk(tile.shape, cells))
                for axis, start in enumerate(piece.start)
                if start and (self._offsets[:, axis] < 0).any()
                for face in [piece.with_range(axis, start, start + 1)]
                for part in face.split(shrunk(face.shape, face_cells))
            ]
            for rank in range(session.size)
        ]

        def needs(job: tuple[int, Box]) -> list[Need]:
            return [Need(fragments, _around(*job), mode="constant")]

        found = [np.empty((2, 0), np.int64)]
        for (axis, face), (field,) in session.visit(jobs, needs, quiet=True):
            around = _around(axis, face)
            local = session.download(window(field, around))
            if not local[face.slices(around)].any():
                continue
            placed = np.zeros(around.shape, np.int64)
            for piece, part in _pieces_in(fragments, around, cells):
                placed[part.slices(around)] = positions.of(piece, local[part.slices(around)])
            own, pairs = placed[face.slices(around)], []
            for offset in self._offsets[self._offsets[:, axis] < 0].tolist():
                other = placed[face.grown([(-step, step) for step in offset]).slices(around)]
                both = (own > 0) & (other > 0)
                touching = np.stack([own[both], other[both]])
                pairs.append(touching[:, np.diff(touching, prepend=0).any(axis=0)])
            found.append(_spanning_pairs(np.concatenate(pairs, axis=1)))
        return _spanning_pairs(np.concatenate(found, axis=1))

    def _renumber(
        self,
        session: Session,
        fragments: Array,
        output: Array,
        positions: _Positions,
        merger: _Merger,
        cells: int,
    ) -> None:
        at_cell = ((0, 0),) * len(output.shape)
        for tile, field in session.tiles(fragments):
            target, pieces = (
                session.create(output, tile),
                list(tile.split(shrunk(tile.shape, cells))),
            )
            table = session.scratch(Box.whole([max(map(positions.count, pieces)) + 1]), np.int64)
            accesses = [Access(field, at_cell), Access(table, (None,))]
            for piece in pieces:
                entries = Box.whole([positions.count(piece) + 1])
                for part in entries.slabs(session.budget.slab // _FACE_BYTES):
                    session.check()
                    own = positions.of(piece, np.arange(*itertools.chain(*part)))
                    session.device.upload(merger.labels(own), window(table, part))
                loaded = session.loaded(self._numbering)
                loaded.launcher(accesses, [target], piece.start, piece.shape)()


def _around(axis: int, face: Box) -> Box:
    """Return a face with its neighbours below it."""
    return face.grown([(1, int(other != axis)) for other in range(len(face.start))])


def _pieces_in(array: Array, box: Box, cells: int) -> Iterator[tuple[Box, Box]]:
    """Yield each piece that has cells in a box, with those cells."""
    for _, tile in array.tiling.overlapping(box):
        shape = shrunk(tile.shape, cells)
        for piece in aligned(tile.overlap(box) or tile, tile, shape).split(shape):
            yield piece, piece.overlap(box) or piece
