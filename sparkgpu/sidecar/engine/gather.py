"""Turning needs into fields: in place where a tile is nearly what is needed, else in a copy."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sparkgpu.geometry.boxes import Box
from sparkgpu.geometry.tiling import Tiling
from sparkgpu.sidecar.engine.copies import copy_pair, fill_pair
from sparkgpu.sidecar.engine.exchange import Exchange, Order
from sparkgpu.sidecar.engine.operations import BoxOperation, Need, window
from sparkgpu.sidecar.engine.store import Tile

if TYPE_CHECKING:
    from sparkgpu.sidecar.engine.session import Session

Held = dict[Any, Tile]

# A tile may always have this many ghosts, and otherwise half as many as it has cells.
_FREE_GHOSTS = 1 << 14


@functools.lru_cache(maxsize=1024)
def is_modest(box: Box, outer: Box) -> bool:
    """Say whether a tile may keep ghost room up to `outer`."""
    return outer.size - box.size <= max(_FREE_GHOSTS, box.size // 2)


def gather(
    session: Session, needs: Iterable[Need], wanted: Mapping[int, Sequence[Need]], held: Held
) -> None:
    """Put a pinned, filled tile for each need into `held`, and serve the needs of peers."""
    missing = {key: need for need in needs if (key := need.key) not in held}
    stored = []
    for key, need in missing.items():
        if session.is_streamed(need.array):
            held[key] = _stream(session, need)
        else:
            stored.append(need)
    # A tile can get ghosts only while nothing else has it pinned, so the widest needs go first.
    if len(stored) > 1:
        stored.sort(key=lambda need: -need.region.outer.size)
    orders = []
    for need in stored:
        held[need.key], order = _order(session, need)
        if order is not None:
            orders.append(order)
    served = {
        peer: [need for need in theirs if not session.is_streamed(need.array)]
        for peer, theirs in wanted.items()
    }
    if orders or any(served.values()):
        Exchange(session, orders, served, session.tile).run()
    for order in orders:
        held[order.need.key].ghosts = order.need.key


def _order(session: Session, need: Need) -> tuple[Tile, Order | None]:
    """Pin the memory for a need, and say what remains to be copied into it."""
    store, array, outer = session.store, need.array, need.region.outer
    if need.mode == "constant":
        session.constant(array, need.cval)  # allocating later could spill a source
    if found := _home(array.tiling, session.rank, need.box, outer):
        box, room, whole = found
        home = session.tile(array, box)
        if home.spilled is None or (whole and store.reload(home, room)):
            if room == home.box:
                return store.pin(home), None
            current = home.ghosts == need.key
            if current or (whole and home.pins == 0):
                store.make_room(home, room)
                home.ghosts = None
                return store.pin(home), Order(need, home.field, home.box, current)
    tile = tile_for(session, need)
    return tile, Order(need, tile.field)


@functools.lru_cache(maxsize=1024)
def _home(dealt: Tiling, rank: int, wanted: Box, outer: Box) -> tuple[Box, Box, bool] | None:
    """Find a rank's tile that has the most of a box.

    Return it, the room that would hold `outer` too, and whether it is worth giving it that room.
    """
    boxes = [box for owner, box in dealt.overlapping(wanted) if owner == rank]
    if not boxes or wanted.size == 0:
        return None
    best = max(boxes, key=lambda box: (box.overlap(wanted) or box).size)
    room, covered = best.hull(outer), outer.overlap(best) or outer
    return best, room, 2 * covered.size >= best.size and is_modest(best, room)


def tile_for(session: Session, need: Need) -> Tile:
    """Return a new, pinned tile that holds a need, with its rows aligned inside the array."""
    anchor = need.box.overlap(need.array.box) or need.box
    return session.store.new_tile(need.array, anchor, need.region.outer)


def _stream(session: Session, need: Need) -> Tile:
    """Compute a need of an array that is not stored. Its halo is only a wider box."""
    store, array, outer = session.store, need.array, need.region.outer
    core = outer.overlap(array.box)
    tile = _compute(session, need, core) if core else store.new_tile(array, outer)
    pairs = []
    for piece in need.region.pieces(array.shape):
        if piece.source is None:
            pairs.append(fill_pair(session.constant(array, need.cval), tile.field, piece.target))
        elif core is None or not core.contains(piece.source):
            far = _compute(session, Need(array, piece.source), piece.source)
            session.device.copier([copy_pair(far.field, tile.field, piece)])()
            store.unpin(far)
        elif not piece.is_identity:
            pairs.append(copy_pair(tile.field, tile.field, piece))
    if pairs:
        session.device.copier(pairs)()
    return tile


def _compute(session: Session, need: Need, box: Box) -> Tile:
    """Compute `box` of a streamed array into a tile that has room for all of `need`."""
    store, stage = session.store, session.producer(need.array)
    operation = stage.operation
    assert isinstance(operation, BoxOperation)
    inputs = [session.local(array) for array in stage.inputs]
    while True:
        tile = None
        for part in operation.parts(inputs, box, session.budget):
            session.check()
            needs, held = operation.needs(inputs, part), Held()
            gather(session, needs, {}, held)
            # Allocating after the inputs are ready keeps a long chain to two or three tiles.
            tile = tile or tile_for(session, need)
            fields = [held[each.key].field for each in needs]
            with session.acting_for(stage):
                operation.compute(session, part, fields, window(tile.field, part))
            for used in held.values():
                store.unpin(used)
        assert tile is not None
        with session.acting_for(stage):
            if not operation.must_repeat(session, together=False):
                return tile
        store.unpin(tile)
