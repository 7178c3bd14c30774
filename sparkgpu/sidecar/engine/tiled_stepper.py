"""Stepping fields that do not fit on the device: tile by tile, several steps for each load."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from sparkgpu.geometry.borders import pieces
from sparkgpu.geometry.boxes import Box
from sparkgpu.halo._routes import parcels, routes
from sparkgpu.kernel.fields import Field
from sparkgpu.sidecar.engine.copies import copy_pair, fill_pair
from sparkgpu.sidecar.engine.gather import Held, tile_for
from sparkgpu.sidecar.engine.mapping import Stencil
from sparkgpu.sidecar.engine.operations import Array, Need, Widths
from sparkgpu.sidecar.engine.probes import Recorder
from sparkgpu.sidecar.engine.store import Tile, layout

if TYPE_CHECKING:
    from sparkgpu.sidecar.engine.session import Session

_MOST_STEPS_A_PASS = 128
# Deeper halos are computed again by each neighbour. A tile may grow by this factor for them.
_MOST_GROWTH = 1.5


class TiledStepper:
    """Passes over the tiles, and lets the store spill them.

    A tile loaded with a halo ``n`` times as deep gives ``n`` steps, each over a smaller box. Passes
    alternate in direction, so that each begins with the tiles that the last left on the device,
    and of an old tile only the edges that later tiles need are kept.
    """

    def __init__(
        self,
        session: Session,
        stencil: Stencil,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        recorder: Recorder,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._session, self._stencil, self._recorder = session, stencil, recorder
        self._outputs, self._others = outputs, inputs[len(outputs) :]
        self._fields = list(inputs[: len(outputs)])
        self._owned: list[Array] = []
        self._tiling, self._direction = outputs[0].tiling, 1
        self._whole = outputs[0].box
        needs = stencil.needs(inputs, self._whole)
        self._wraps = needs[0].mode == "wrap"
        widths = zip(*(need.halo or () for need in needs[: len(outputs)]), strict=True)
        self._widths = [max(map(max, axis)) for axis in widths]
        self._depth = self._deepest(needs)
        cleanup.callback(lambda: session.drop(*self._owned))

    def advance(self, number: int, most: int) -> int:
        session, steps = self._session, min(most, self._depth)
        new = [session.temporary(output) for output in self._outputs]
        needs = functools.partial(self._needs, [*self._fields, *self._others], steps)
        nearby = session.nearby(self._tiling, needs)
        jobs = {rank: tiles[:: self._direction] for rank, tiles in nearby.items()}
        old, held = _OldTiles(session, self._owned, jobs, needs), Held()

        def free_loaded(turn: int, box: Box) -> None:
            # The next tile has other needs: to share them, halos would exceed _MOST_GROWTH.
            wanted, count = [need.key for need in needs(box)], len(new)
            for key in set(wanted[:count]) - set(wanted[count:]):
                session.store.unpin(held.pop(key))
            old.free(turn)

        visits = session.visit(jobs, needs, quiet=True, held=held)
        for turn, (box, fields) in enumerate(visits):
            old.free(turn)
            free = functools.partial(free_loaded, turn, box)
            results = self._take_steps(box, fields, range(number, number + steps), new, free)
            if probes := self._recorder.pairs(box, results):
                session.device.copier(probes)()
        session.drop(*self._owned)
        self._fields = self._owned = new
        self._direction *= -1
        return steps

    def record(self) -> None:
        self._recorder.record()

    def tile(self, field: int, box: Box) -> Tile:
        return self._session.tile(self._fields[field], box)

    def finish(self) -> None:
        for array, output in zip(self._fields, self._outputs, strict=True):
            self._session.rename(array, output)

    def _deepest(self, needs: Sequence[Need]) -> int:
        """Return how many steps a pass can take. Every rank finds the same."""
        alike = all(
            need.array.shape == self._whole.shape and (need.mode == "wrap") == self._wraps
            for need in needs
        )
        if not alike or any(None in reach.halo for reach in self._stencil.reach):
            return 1
        tile = self._tiling.largest_tile
        for steps in range(_MOST_STEPS_A_PASS, 1, -1):
            outer = tile.grown(self._halo(steps))
            loaded = [
                layout(need.array, tile, outer.grown(need.halo or ())).nbytes for need in needs
            ]
            # Each field is read from one buffer into another, and may be laid out again first.
            total = sum(loaded) + 2 * sum(loaded[: len(self._outputs)])
            if (
                outer.size <= _MOST_GROWTH * tile.size
                and total <= 0.9 * self._session.budget.device
            ):
                return steps
        return 1

    def _halo(self, steps: int) -> Widths:
        return tuple((steps * width, steps * width) for width in self._widths)

    def _reach(self, box: Box, steps: int) -> Box:
        """Return the cells that a box depends on over some steps. Only wrapped ones lie outside."""
        grown = box.grown(self._halo(steps))
        return grown if self._wraps else grown.overlap(self._whole) or box

    def _needs(self, arrays: Sequence[Array], steps: int, box: Box) -> list[Need]:
        if steps == 1:
            return self._stencil.needs(arrays, box)
        return self._stencil.needs(arrays, self._reach(box, steps - 1))

    def _take_steps(
        self,
        box: Box,
        fields: list[Field],
        numbers: range,
        new: Sequence[Array],
        free_loaded: Callable[[], None],
    ) -> list[Field]:
        """Step a tile. Each buffer is freed once it is read, so a field never has more than two."""
        session, count = self._session, len(self._outputs)
        needs = self._needs([*self._fields, *self._others], len(numbers), box)[:count]
        buffers: list[Tile] = []
        queued = session.device.mark()
        for left, number in zip(reversed(range(len(numbers))), numbers, strict=True):
            if left:
                buffers += [tile_for(session, need) for need in needs]
                targets = [tile.field for tile in buffers[-count:]]
            else:
                targets = [session.create(array, box) for array in new]
            for part, moved in self._unwrapped(self._reach(box, left), [*fields, *targets]):
                self._stencil.launcher(session, part, moved[:-count], moved[-count:])(number)
            if left and not self._wraps:
                self._fill_borders(self._reach(box, left - 1), targets)
            if number > numbers[0]:
                for _ in range(count):
                    session.store.unpin(buffers.pop(0))
            elif left:
                free_loaded()
            fields = [*targets, *fields[count:]]
            wait, queued = queued, session.device.mark()  # A short queue is soon cancelled.
            wait()
            session.check()
        return fields[:count]

    def _unwrapped(self, box: Box, fields: Sequence[Field]) -> Iterator[tuple[Box, list[Field]]]:
        """Yield the parts of a box at their places in the array, with the fields moved along."""
        for piece in pieces(box, self._whole.shape, "wrap"):
            assert piece.source is not None
            offset = [
                to - at for to, at in zip(piece.source.start, piece.target.start, strict=True)
            ]
            yield piece.source, [_moved(field, offset) for field in fields]

    def _fill_borders(self, box: Box, fields: Sequence[Field]) -> None:
        """Fill what computing `box` reads outside the array, from the cells just computed."""
        pairs = []
        for need, field in zip(self._stencil.needs(self._outputs, box), fields, strict=True):
            for piece in need.region.pieces(need.array.shape):
                if piece.source is None:
                    constant = self._session.constant(need.array, need.cval)
                    pairs.append(fill_pair(constant, field, piece.target))
                elif not piece.is_identity:
                    pairs.append(copy_pair(field, field, piece))
        if pairs:
            self._session.device.copier(pairs)()


def _moved(field: Field, offset: Sequence[int]) -> Field:
    if not any(offset):
        return field
    origin = tuple(start + by for start, by in zip(field.origin, offset, strict=True))
    return dataclasses.replace(field, origin=origin)


class _OldTiles:
    """Frees, during a pass, the cells of the pass before that no rank will read again."""

    def __init__(
        self,
        session: Session,
        arrays: Sequence[Array],
        jobs: Mapping[int, Sequence[Box]],
        needs: Callable[[Box], Sequence[Need]],
    ) -> None:
        self._session = session
        self._reads: dict[tuple[Array, Box], list[tuple[int, Box]]] = defaultdict(list)
        for queue in jobs.values() if arrays else ():
            for turn, box in enumerate(queue):
                for need in needs(box)[: len(arrays)]:
                    for rank, tile, piece in routes(need.array.tiling, need.region):
                        if rank == session.rank and tile is not None and piece.source is not None:
                            self._reads[need.array, tile].append((turn, piece.source))
        # A tile is looked at after its own turn, which reads most of it, and after its last.
        own = {box: turn for turn, box in enumerate(jobs[session.rank])}
        self._due: dict[int, set[tuple[Array, Box]]] = defaultdict(set)
        for key, reads in self._reads.items():
            self._due[own[key[1]]].add(key)
            self._due[max(reads)[0]].add(key)

    def free(self, turn: int) -> None:
        """Call it once a turn's needs are gathered. A pinned tile waits for a later call."""
        store = self._session.store
        for key in self._due.pop(turn - 1, set()) | self._due.pop(turn, set()):
            array, box = key
            tile = store.arrays[array.id][box]
            if tile.pins:
                self._due[turn].add(key)
            elif later := [part for when, part in self._reads[key] if when > turn]:
                store.cut_down(tile, parcels(later))
            else:
                store.discard(store.arrays[array.id].pop(box))
