"""Stepping fields that stay on the device, with launches and copies prepared once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sparkgpu.geometry.borders import Piece
from sparkgpu.geometry.boxes import Box
from sparkgpu.halo._routes import interior, row_ends
from sparkgpu.kernel.fields import Echo
from sparkgpu.sidecar.engine.exchange import Exchange, Order
from sparkgpu.sidecar.engine.gather import is_modest
from sparkgpu.sidecar.engine.mapping import Stencil
from sparkgpu.sidecar.engine.memory import Buffer
from sparkgpu.sidecar.engine.operations import Array, Need, box_of, window
from sparkgpu.sidecar.engine.probes import Recorder
from sparkgpu.sidecar.engine.store import Tile, layout
from sparkgpu.sidecar.engine.trade import Trade

if TYPE_CHECKING:
    from sparkgpu.sidecar.engine.session import Session

# A tile with fewer cells is computed too soon for a message to hide behind its interior.
_OVERLAP_CELLS = 1 << 18
# A ghost at the end of a row costs a cache miss, unless the kernel stores it with the row.
_MOST_ECHOES = 8

_State = tuple[int, ...]
_RowEnds = dict[Piece, list[tuple[int, int]]]


class _Prepared(NamedTuple):
    """One step from a given assignment of buffers to fields."""

    following: _State
    edges: list[Any]
    interiors: list[Any]
    trades: tuple[Trade, Trade]
    gather_probes: Callable[[], None]


class ResidentStepper:
    """Rotates the fields through a few buffers that never leave the device.

    A step computes what peers wait for, sends it while it computes the rest, and then fills the
    ghosts for the next step. A state says which buffer holds each field; there are only a few.

    Two inboxes take turns, so that a step can expect its messages at once, while the device may
    still be unpacking those of the step before.
    """

    def __init__(
        self,
        session: Session,
        stencil: Stencil,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        recorder: Recorder,
        cleanup: contextlib.ExitStack,
        last: int,
        paired: Stencil | None = None,
    ) -> None:
        """Copy the fields in. After the step numbered `last`, no ghosts are filled.

        `paired` does an even-numbered step and the next in one pass, from wider ghosts.
        """
        self._paired = paired
        self._last, self._turn = last, 0
        self._latest: _Prepared | None = None
        self._session, self._stencil, self._recorder = session, stencil, recorder
        self._outputs, self._arrays = outputs, [*outputs, *inputs[len(outputs) :]]
        self._tiling, count = outputs[0].tiling, len(outputs)
        self._nearby = session.nearby(self._tiling, lambda box: self._needs(box)[:count])
        self._boxes = self._nearby[session.rank]
        self._copied = _copied(stencil, outputs)
        self._forms = _buffer_forms(outputs, self._copied)
        self._prepared: dict[tuple[_State, int], _Prepared] = {}
        self._state: _State = tuple(range(count))

        others = session.hold(self._tiling, lambda box: self._needs(box)[count:])
        self._others = dict(cleanup.enter_context(others))
        for need in self._needs(outputs[0].box)[:count]:
            if need.mode == "constant":
                session.constant(need.array, need.cval)
        self._buffers: list[dict[Box, Tile]] = [{} for _ in self._forms]
        self._twins: dict[tuple[str, int], Buffer | None] = {}
        cleanup.callback(self._release)
        for index, array in enumerate(inputs[:count]):
            self._allocate(index)
            for box, field in session.tiles(array, self._tiling):
                target = window(self._buffers[index][box].field, box)
                session.device.copier([(field, target)])()
        for index in range(count, len(self._forms)):
            self._allocate(index)
        self._exchange(self._state, range(count), {}).run()
        if session.size > 1:
            session.device.synchronize()  # An earlier iteration may have used the inboxes.

    @staticmethod
    def fits(
        session: Session, stencil: Stencil, inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> bool:
        """Say whether this rank has the memory, with room to pass one input tile through."""
        count, tiling = len(outputs), outputs[0].tiling
        forms, sizes = _buffer_forms(outputs, _copied(stencil, outputs)), {}
        for box in tiling.tiles(session.rank):
            needs = stencil.needs([*outputs, *inputs[count:]], box)
            for index, form in enumerate(forms):
                sizes[index, box] = layout(form, box, _room(form, needs[:count])).nbytes
            for need in needs[count:]:
                sizes[need.key] = layout(need.array, need.box, need.region.outer).nbytes
        passing = max(sizes.values(), default=0)
        return sum(sizes.values()) + passing <= 0.95 * session.store.pool.limit

    def advance(self, number: int, most: int) -> int:
        paired = self._paired if most > 1 and number % 2 == 0 else None
        taken = 2 if paired else 1
        if (self._state, taken) not in self._prepared:
            self._prepared[self._state, taken] = self._prepare(self._state, paired or self._stencil)
        self._latest = self._prepared[self._state, taken]
        is_last, number = number + taken > self._last, number // taken
        self._state, edges, interiors, both, _ = self._latest
        trade, self._turn = both[self._turn], 1 - self._turn
        device, trades = self._session.device, trade.is_remote and not is_last
        if trades:
            trade.expect()
        for launch in edges:
            launch(number)
        if trades:
            packed = trade.pack()
            # A GPU works on the interior while the host sends. On the host it is the other way.
            if device.on_host:
                packed()
                trade.send()
        for launch in interiors:
            launch(number)
        if trades and not device.on_host:
            packed()
            trade.send()
        if not is_last:
            trade.receive()
        return taken

    def record(self) -> None:
        assert self._latest is not None
        self._latest.gather_probes()
        self._recorder.record()

    def tile(self, field: int, box: Box) -> Tile:
        return self._buffers[self._state[field]][box]

    def finish(self) -> None:
        session = self._session
        self._release_twins()
        for index in set(range(len(self._forms))) - set(self._state):
            self._release_buffer(index)
        for output, index in zip(self._outputs, self._state, strict=True):
            for box in self._boxes:
                tile = self._buffers[index].pop(box)
                if is_modest(box, box_of(tile.field)):
                    session.store.add(output.id, tile)
                else:
                    compact = session.create(output, box)
                    session.device.copier([(window(tile.field, box), compact)])()
                    session.release()
                session.store.unpin(tile)

    def _needs(self, box: Box) -> list[Need]:
        return (self._paired or self._stencil).needs(self._arrays, box)

    def _allocate(self, index: int) -> None:
        form = self._forms[index]
        for box in self._boxes:
            room = _room(form, self._needs(box)[: len(self._outputs)])
            self._buffers[index][box] = self._session.store.new_tile(form, box, room)

    def _twin(self, direction: str, nbytes: int) -> int | None:
        """Find memory for the relay, if that displaces nothing."""
        if (direction, nbytes) not in self._twins:
            self._twins[direction, nbytes] = self._session.store.pool.take(nbytes)
        buffer = self._twins[direction, nbytes]
        return buffer.address if buffer else None

    def _release_twins(self) -> None:
        while self._twins:
            if buffer := self._twins.popitem()[1]:
                self._session.store.pool.give(buffer)

    def _release(self) -> None:
        self._release_twins()
        for index in range(len(self._forms)):
            self._release_buffer(index)

    def _release_buffer(self, index: int) -> None:
        while self._buffers[index]:
            self._session.store.unpin(self._buffers[index].popitem()[1])

    def _following(self, state: _State) -> _State:
        """Give each computed field a free buffer, and each copied one its source's."""
        free = [index for index in range(len(self._forms)) if index not in state]
        following = []
        for output, source in zip(self._outputs, self._copied, strict=True):
            if source is None:
                following.append(next(i for i in free if _kind(self._forms[i]) == _kind(output)))
                free.remove(following[-1])
            else:
                following.append(state[source])
        return tuple(following)

    def _row_ends(self, field: int, box: Box) -> _RowEnds:
        """Return the copies of a field's ghosts that the kernel makes."""
        able = self._session.device.echoes and not self._stencil.call.program.pointwise
        need = self._needs(box)[field]
        if not able or self._copied[field] is not None or need.box != box:
            return {}
        found = row_ends(self._tiling, need.region)
        return found if sum(map(len, found.values())) <= _MOST_ECHOES else {}

    def _exchange(
        self, state: _State, fields: Sequence[int], echoed: Mapping[tuple[int, Box], _RowEnds]
    ) -> Exchange:
        """Plan the filling of some fields' ghosts, but for those that a kernel has `echoed`."""
        session, buffers = self._session, [self._buffers[index] for index in state]
        by_id = {output.id: tiles for output, tiles in zip(self._outputs, buffers, strict=True)}
        orders: list[Order] = []
        wanted: dict[int, list[Need]] = {}
        for rank, boxes in self._nearby.items():
            for box in boxes:
                needs = self._needs(box)
                if rank == session.rank:
                    for i in fields:
                        done = tuple(echoed.get((i, box), ()))
                        orders.append(Order(needs[i], buffers[i][box].field, box, done=done))
                else:
                    wanted.setdefault(rank, []).extend(needs[i] for i in fields)
        return Exchange(session, orders, wanted, lambda array, box: by_id[array.id][box])

    def _prepare(self, state: _State, stencil: Stencil) -> _Prepared:
        following = self._following(state)
        changing = [index for index, source in enumerate(self._copied) if source != index]
        echoed = {(i, box): self._row_ends(i, box) for i in changing for box in self._boxes}
        exchange = self._exchange(following, changing, echoed)
        edges, interiors, probes = [], [], []
        for box in self._boxes:
            fields = [self._buffers[index][box].field for index in state] + self._others[box]
            results = [self._buffers[index][box].field for index in following]
            probes += self._recorder.pairs(box, results)
            computed = [
                field if source is None else None
                for field, source in zip(results, self._copied, strict=True)
            ]
            if not any(computed):
                continue
            echoes = tuple(
                Echo(field, *cells)
                for field in changing
                for piece in echoed[field, box].values()
                for cells in piece
            )
            inner: Box | None = box
            if strips := exchange.sent_from(box):
                inner = interior(box, strips) if box.size >= _OVERLAP_CELLS else None
            for part in box.without(inner) if inner else [box]:
                edges.append(stencil.launcher(self._session, part, fields, computed, echoes))
            if inner:
                interiors.append(stencil.launcher(self._session, inner, fields, computed, echoes))
        gather = self._session.device.copier(probes) if probes else lambda: None
        trades = exchange.prepare("even", self._twin), exchange.prepare("odd", self._twin)
        return _Prepared(following, edges, interiors, trades, gather)


def _kind(array: Array) -> tuple[Any, ...]:
    return array.dtype, array.channels


def _copied(stencil: Stencil, outputs: Sequence[Array]) -> list[int | None]:
    """Return, for each output, the field whose buffer it can simply take over, or None."""
    sources: list[int | None] = []
    for output, source in zip(outputs, stencil.call.program.passthrough, strict=True):
        usable = (
            source is not None
            and source < len(outputs)
            and source not in sources
            and _kind(outputs[source]) == _kind(output)
        )
        sources.append(source if usable else None)
    return sources


def _buffer_forms(outputs: Sequence[Array], copied: Sequence[int | None]) -> list[Array]:
    """Return a form for each buffer: one for each field, and one more if it is computed."""
    spare = [output for output, source in zip(outputs, copied, strict=True) if source is None]
    return [*outputs, *spare]


def _room(form: Array, needs: Sequence[Need]) -> Box:
    """Return the room for any field that could come to lie in a buffer of this form."""
    outers = [need.region.outer for need in needs if _kind(need.array) == _kind(form)]
    return functools.reduce(Box.hull, outers)
