"""Plans one launch: what is compiled in, how threads cover the cells, and the run-time values.

Sizes, addresses and strides are run-time values, so neither a new shape nor new chunks compile
anything. Only the step from one cell to the next along ``x`` is compiled in.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sparkgpu.kernel.call import Call
from sparkgpu.kernel.fields import Access, Echo, Field, matching_span
from sparkgpu.kernel.ir import SHORT_AXIS, Kind, Node, Program, View, part_count, part_dtype
from sparkgpu.kernel.targets.lanes import divergence, profile

WIDE = 4
"""How many elements a GPU thread moves in one load or store, where rows are aligned for it."""
THREADS = 128
MOST_ARGUMENTS = 480
"""A GPU kernel's arguments must fit 4 KiB. Further slots are read through one more, a pointer."""
CPU_SEGMENT = 2048
_WARP = 32
# A compact patch of pixels, since neighbouring rays read neighbouring cells.
_RAY_THREADS = (8, 16)
_CPU_LANES = 16
_MOST_ROWS = 4
# Lanes are limited by the size of the code and by the registers that their live values take.
_LANE_CODE = 6000
_LANE_REGISTERS = 280
_CROWDED_REGISTERS = 64
# A volume's planes are visited in bands of this many cells, so that the band's neighbours in the
# planes before are still in cache. On a GPU, narrower bands lose more to address translation.
_BAND_CELLS = {"cuda": 2**18, "cpu": 2**15}
_LEAST_BAND_ROWS = 16

Slots = dict[tuple[Any, ...], int]


@dataclass(frozen=True)
class Reading:
    """What is compiled in about one array.

    Attributes
    ----------
    step : int or None
        The stride along ``x``, if it is one of the usual ones.
    whole : tuple of bool
        The axes along which the kernel applies ``mode`` itself.
    checked : bool
        Whether even the reads of known reach need checking, because the halo is smaller.
    aligned : bool
        Whether rows can be loaded `WIDE` elements at a time.
    """

    step: int | None
    whole: tuple[bool, ...]
    mode: str
    checked: bool
    corners: bool
    aligned: bool = False


@dataclass(frozen=True)
class Writing:
    """What is compiled in about one output."""

    dtype: np.dtype[Any]
    step: int | None


@dataclass(frozen=True)
class Variant:
    """Everything beside the program that shapes the machine code.

    A thread computes ``rows`` cells along `row_axis` times ``columns`` along ``x``. If ``wide``,
    a row's last thread runs past its end and stores only what is inside. Otherwise the last
    thread steps back to overlap the one before.
    """

    readings: tuple[Reading, ...]
    writings: tuple[Writing | None, ...]
    narrow: bool
    rows: int = 1
    columns: int = 1
    wide: bool = False


@dataclass(frozen=True, eq=False)
class Launch:
    """A program, its variant, and the 64-bit value of each of its run-time arguments."""

    program: Program
    variant: Variant
    slots: Slots
    threads: tuple[int, int]
    groups: int
    cells: int

    def packed(self) -> np.ndarray:
        """Return the slots' values in order. The first is the step number."""
        return np.array([value % 2**64 for value in self.slots.values()], np.uint64).view("i8")


def row_axis(program: Program) -> int:
    """Return the axis along which a thread's rows lie."""
    return max(program.looped, program.ndim - 3)


def digit_axes(ndim: int) -> tuple[int, ...]:
    """Return the axis that each digit of a thread group's number counts along, fastest first."""
    if ndim < 3:
        return tuple(range(ndim - 1, -1, -1))
    return ndim - 1, ndim - 2, ndim - 3, ndim - 2, *range(ndim - 4, -1, -1)


def fault_offset(views: Sequence[View], index: int) -> int:
    """Return where an array's record starts in the table of faults.

    The table's first word is the number of a failed check. Each record then has a word that says
    a read went too far, and how much too far below and above along each axis.
    """
    return 1 + sum(1 + 2 * view.ndim for view in views[:index])


def bits_of(value: Any, kind: Kind) -> int:
    """Return a number as the integer that carries it in a slot."""
    if kind < Kind.F32:
        return int(value)
    with np.errstate(over="ignore"):
        return int(
            np.float32(value).view("u4") if kind == Kind.F32 else np.float64(value).view("u8")
        )


def _step(field: Field) -> int | None:
    return field.strides[-1] if field.strides[-1] in (0, field.channels or 1) else None


def _is_aligned(field: Field, x: int) -> bool:
    size = part_dtype(field.dtype).itemsize
    start = field.address + (x - field.origin[-1]) * field.strides[-1] * field.dtype.itemsize
    rows = all(
        s % WIDE == 0 for s, n in zip(field.strides[:-1], field.shape, strict=False) if n > 1
    )
    small = (field.channels or 1) * field.dtype.itemsize <= 32
    return bool(_step(field)) and rows and small and start % (WIDE * size) == 0


def _reading(call: Call, index: int, access: Access) -> Reading:
    reach = call.reach[index]
    whole = tuple(halo is None for halo in access.halo)
    exceeded = any(
        given is not None and (needed is None or needed[0] > given[0] or needed[1] > given[1])
        for needed, given in zip(reach.halo, access.halo, strict=True)
    )
    corners = access.corners or not reach.corners or whole.count(False) < 2
    mode = access.mode if any(whole) else ""
    return Reading(_step(access.field), whole, mode, exceeded or not corners, corners)


def checked_axes(program: Program, variant: Variant, read: Node) -> list[int]:
    """Return the axes along which a read has to be tested against the halo."""
    reading = variant.readings[read.data[0]]
    near = [axis for axis, whole in enumerate(reading.whole) if not whole]
    bounded = all((read, axis) in program.bounded for axis in near)
    return [] if bounded and not reading.checked else near


@functools.lru_cache(maxsize=1024)
def checks_reads(program: Program, variant: Variant) -> bool:
    """Return whether a launch can find that a read went beyond its halo."""
    return any(checked_axes(program, variant, n) for n in program.nodes if n.op == "read")


def _with_lanes(
    kind: str,
    program: Program,
    variant: Variant,
    fields: Sequence[Field],
    x: int,
    shape: Sequence[int],
) -> Variant:
    """Choose how many cells a thread computes. ``fields`` has the inputs and then the outputs."""
    facts, axis, last = profile(program), row_axis(program), program.ndim - 1
    apart = divergence(program, tuple(range(program.ndim))).divergent
    if kind == "simulator" or facts.reduces or program.scratch or not apart.isdisjoint(facts.loops):
        return variant
    checked = checks_reads(program, variant)
    room = min(_LANE_CODE // max(facts.cost, 1), _LANE_REGISTERS // facts.pressure)
    room = 1 if facts.pressure > _CROWDED_REGISTERS else room
    if kind == "cpu":  # without inner loops, LLVM vectorises the loop over cells by itself
        fits = facts.loops and not checked and shape[last] >= _CPU_LANES and room >= 8
        return replace(variant, columns=_CPU_LANES) if fits else variant

    def rows(most: int) -> int:
        useful = axis < last and not program.pointwise and shape[axis] >= _MOST_ROWS
        return min(max(most, 1), _MOST_ROWS) if useful else 1

    inputs, outputs = fields[: len(program.views)], fields[len(program.views) :]
    readings = tuple(
        replace(reading, aligned=_is_aligned(field, x))
        for reading, field in zip(variant.readings, inputs, strict=True)
    )
    # A lane past the end of a row must stay within the slack that follows every field.
    close = all(r.aligned or r.step == 0 or r.whole[-1] for r in readings)
    long = shape[last] >= (64 if last else 2**15)
    if facts.harmless and not checked and close and long and room >= WIDE:  # noqa: SIM102
        if all(_is_aligned(field, x) for field in outputs):
            return replace(
                variant, readings=readings, rows=rows(room // WIDE), columns=WIDE, wide=True
            )
    if checked and not facts.loops:
        return variant
    if axis == last and facts.loops and long and room >= WIDE:
        return replace(variant, columns=WIDE)
    return replace(variant, rows=rows(room))


def _merged(fields: Sequence[Field], shape: Sequence[int]) -> tuple[list[Field], list[int]]:
    """Fold short rows that follow each other in every field into longer ones."""
    sizes = list(shape)
    for axis in range(len(sizes) - 2, -1, -1):
        joined = all(f.strides[axis] == f.strides[-1] * sizes[-1] for f in fields)
        if not joined or sizes[-1] * sizes[axis] >= SHORT_AXIS:
            break
        sizes[axis], sizes[-1] = 1, sizes[-1] * sizes[axis]
    return [replace(f, origin=(0,) * len(sizes)) for f in fields], sizes


def _field_slots(name: tuple[str, int], field: Field) -> Slots:
    slots: Slots = {("address", *name): field.address_of((0,) * len(field.shape))}
    parts = part_count(field.dtype)
    slots.update({("stride", *name, a): s * parts for a, s in enumerate(field.strides)})
    return slots


def _access_slots(call: Call, index: int, access: Access) -> Slots:
    view = call.program.views[index]
    slots: Slots = {}
    sizes = call.arrays[index].shape[view.looped :]
    start, extent = access.part or ((0,) * view.ndim, sizes)
    for axis, (halo, size) in enumerate(zip(access.halo, sizes, strict=True)):
        first, last = 0, 0
        if view.anchors is None:
            first = start[axis - view.ndim]
            last = first + extent[axis - view.ndim] - 1
            slots["part", index, axis, 0], slots["part", index, axis, 1] = first, last + 1
        elif size != (output_size := call.shape[axis - view.ndim]):
            last = matching_span(size, output_size)
        slots["extent", index, axis] = size
        slots["first", index, axis], slots["last", index, axis] = first, last
        slots["low", index, axis] = first - (halo[0] if halo else 0)
        slots["high", index, axis] = last + (halo[1] if halo else 0)
    if access.mode == "constant" and None in access.halo:
        with np.errstate(all="ignore"):
            cval = np.array(access.cval).astype(view.dtype)
        slots["cval", index, 0] = bits_of(cval.real, view.kind)
        slots["cval", index, 1] = bits_of(cval.imag, view.kind)
    return slots


def echo_slots(launch: Launch, echoes: Sequence[Echo]) -> Slots:
    """Return the slots for those echoes whose source a launch computes. It is not pointwise."""
    slots: Slots = {}
    last = launch.program.ndim - 1
    for k, (output, source, target) in enumerate(echoes):
        if 0 <= (offset := source - launch.slots["origin", last]) < launch.slots["size", last]:
            slots["echo", output, k] = offset // launch.variant.columns
            slots["echo from", k], slots["echo to", k] = source, target
    return slots


def _threads(kind: str, program: Program, counts: Sequence[int]) -> tuple[int, int]:
    """Return how many threads of a group lie along the last axis and along the one before."""
    if kind != "cuda":
        return CPU_SEGMENT, 1
    if program.ndim == 1:
        return THREADS, 1
    if any(view.free for view in program.views):
        return _RAY_THREADS
    across = min(1 << (counts[-1] - 1).bit_length(), _WARP)
    down = min(1 << (counts[-2] - 1).bit_length(), THREADS // across)
    return THREADS // down, down


def plan_launch(
    kind: str,
    call: Call,
    shared: Slots,
    accesses: Sequence[Access],
    outputs: Sequence[Field | None],
    origin: Sequence[int],
    shape: Sequence[int],
) -> Launch:
    """Plan the launch that computes a box. ``shared`` has the slots common to a call's launches."""
    program = call.program
    fields = [*(access.field for access in accesses), *(field for field in outputs if field)]
    if program.pointwise and all(len(field.shape) == program.ndim for field in fields):
        fields, shape = _merged([field.window(origin, shape) for field in fields], shape)
        origin = (0,) * len(shape)
    written = iter(fields[len(accesses) :])
    slots: Slots = {("step",): 0}
    for index, (access, field) in enumerate(zip(accesses, fields, strict=False)):
        slots |= _field_slots(("input", index), field) | _access_slots(call, index, access)
    for index, output in enumerate(outputs):
        slots |= _field_slots(("output", index), next(written)) if output else {}
    sizes = [abs(v) for k, v in slots.items() if k[0] in ("stride", "low", "high")]
    variant = Variant(
        tuple(_reading(call, index, access) for index, access in enumerate(accesses)),
        tuple(Writing(field.dtype, _step(field)) if field else None for field in outputs),
        narrow=max(sizes, default=0) < SHORT_AXIS,
    )
    variant = _with_lanes(kind, program, variant, fields, origin[-1], shape)

    counts = list(shape)
    counts[row_axis(program)] = -(-counts[row_axis(program)] // variant.rows)
    counts[-1] = -(-counts[-1] // variant.columns)
    slots.update({("count", axis): count for axis, count in enumerate(counts)})
    threads = _threads(kind, program, counts)
    for axis, width in zip((-1, -2), threads[: program.ndim], strict=False):
        counts[axis] = -(-counts[axis] // width)
    radices = [counts[axis] for axis in digit_axes(program.ndim)]
    if program.ndim > 2:
        band = max(_BAND_CELLS.get(kind, 0) // shape[-1], _LEAST_BAND_ROWS)
        radices[3] = -(-radices[1] // -(-band // threads[1]))
        radices[1] = -(-radices[1] // radices[3])
    groups = math.prod(radices)
    slots.update({("radix", k): radix for k, radix in enumerate(radices)})
    slots.update({("origin", axis): start for axis, start in enumerate(origin)})
    slots.update({("size", axis): size for axis, size in enumerate(shape)})
    slots["groups",] = groups
    return Launch(program, variant, slots | shared, threads, groups, math.prod(shape))
