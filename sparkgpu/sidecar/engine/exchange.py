"""Filling fields from tiles, on this sidecar and from its peers.

Nobody asks for cells. Every rank knows what every other needs, so both ends of a message work out
its contents, and only raw cells cross the network.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sparkgpu.geometry.borders import Piece
from sparkgpu.geometry.boxes import Box
from sparkgpu.halo._routes import routes
from sparkgpu.kernel.fields import Field
from sparkgpu.sidecar.engine.copies import Pair, copy_pair, fill_pair
from sparkgpu.sidecar.engine.operations import Need, window
from sparkgpu.sidecar.engine.store import Tile
from sparkgpu.sidecar.engine.trade import FindTile, FindTwin, Message, Source, Trade, into_messages

if TYPE_CHECKING:
    from sparkgpu.sidecar.engine.session import Session


class Order(NamedTuple):
    """A need, and the field to fill for it.

    Attributes
    ----------
    home : Box, optional
        The tile whose own memory the field is, so that only its ghosts are missing.
    current : bool
        The cells that come from this sidecar are already there.
    done : tuple of Piece
        Copies out of ``home`` that something else makes.
    """

    need: Need
    target: Field
    home: Box | None = None
    current: bool = False
    done: tuple[Piece, ...] = ()


class Exchange:
    """The copies and messages that fill this rank's orders and serve its peers' needs.

    Tiles must stay where they are from its creation to its last use.
    """

    def __init__(
        self,
        session: Session,
        orders: Sequence[Order],
        wanted: Mapping[int, Sequence[Need]],
        find: FindTile,
    ) -> None:
        self._session, self._find = session, find
        self._pairs: list[Pair] = []
        self._uploads: list[tuple[Tile, Piece, Field]] = []
        self._awaited: dict[int, dict[Source, list[tuple[Piece, Field]]]] = {}
        self._owed: dict[int, dict[Source, list[Box]]] = {}
        for order in orders:
            self._route(order)
        for peer, needs in wanted.items():
            if owed := self._owed_for(needs):
                self._owed[peer] = owed

    def sent_from(self, tile: Box) -> list[Box]:
        """Return the boxes that peers get from the tiles with this box."""
        sources = itertools.chain.from_iterable(owed.items() for owed in self._owed.values())
        return [box for (_, source), boxes in sources if source == tile for box in boxes]

    def run(self) -> None:
        """Do everything once, in messages of bounded size."""
        session = self._session
        if self._pairs:
            session.device.copier(self._pairs)()
        for tile, piece, target in self._uploads:
            assert tile.spilled is not None and piece.source is not None
            for box, cells in tile.spilled.parts(piece.source):
                part = piece.taken_from(box)
                assert part is not None
                session.device.upload(_arranged(cells, part), window(target, part.target))
        if not self._owed and not self._awaited:
            return
        for trade in self._trades(session.budget.message(session.size), [], "receive"):
            session.check()
            trade.pack()()
            trade.expect()
            trade.send()
            trade.receive()

    def prepare(self, inbox: str, twins: FindTwin) -> Trade:
        """Return everything as one trade to repeat. No tile may be spilled.

        Trades that name the same `inbox` receive into the same memory.
        """
        assert not self._uploads
        return next(iter(self._trades(None, self._pairs, inbox, twins)))

    def _route(self, order: Order) -> None:
        array, constant = order.need.array, None
        for rank, tile, piece in routes(array.tiling, order.need.region):
            if rank is not None and rank != self._session.rank:
                assert tile is not None
                sources = self._awaited.setdefault(rank, defaultdict(list))
                sources[array, tile].append((piece, order.target))
            elif order.current or (
                tile == order.home and (piece.is_identity or piece in order.done)
            ):
                continue
            elif tile is None:
                constant = constant or self._session.constant(array, order.need.cval)
                self._pairs.append(fill_pair(constant, order.target, piece.target))
            elif (source := self._find(array, tile)).spilled is not None:
                self._uploads.append((source, piece, order.target))
            else:
                self._pairs.append(copy_pair(source.field, order.target, piece))

    def _owed_for(self, needs: Sequence[Need]) -> dict[Source, list[Box]]:
        owed = defaultdict(list)
        for need in needs:
            if not need.draws_on(self._session.rank):
                continue
            for rank, tile, piece in routes(need.array.tiling, need.region):
                if rank == self._session.rank:
                    assert tile is not None and piece.source is not None
                    owed[need.array, tile].append(piece.source)
        return owed

    def _trades(
        self, limit: int | None, local: list[Pair], inbox: str, twins: FindTwin | None = None
    ) -> Iterable[Trade]:
        outgoing = {peer: into_messages(owed, limit) for peer, owed in self._owed.items()}
        incoming = {
            peer: into_messages({key: _sources(uses) for key, uses in awaited.items()}, limit)
            for peer, awaited in self._awaited.items()
        }
        turns = max(map(len, (*outgoing.values(), *incoming.values())), default=0)
        for turn in range(turns if limit else 1):
            trade = Trade(self._session, inbox, twins)
            trade.plan_sends(_at(outgoing, turn), self._find)
            trade.plan_receipts(_at(incoming, turn), self._awaited, local)
            yield trade


def _sources(uses: Sequence[tuple[Piece, Field]]) -> list[Box]:
    return [piece.source for piece, _ in uses if piece.source is not None]


def _at(messages: Mapping[int, Sequence[Message]], turn: int) -> dict[int, Message]:
    return {peer: queue[turn] for peer, queue in messages.items() if turn < len(queue)}


def _arranged(cells: np.ndarray, piece: Piece) -> np.ndarray:
    """Reverse and repeat a piece's source cells as its target has them."""
    flipped = cells[tuple(slice(None, None, step or 1) for step in piece.steps)]
    return np.broadcast_to(flipped, piece.target.shape + cells.shape[len(piece.steps) :])
