"""Kernels compiled by Numba for the CPU, and run on threads."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir as ll

from sparkgpu.kernel.ir import part_dtype
from sparkgpu.kernel.targets import cache
from sparkgpu.kernel.targets.host import HostDevice
from sparkgpu.kernel.targets.lanes import profile
from sparkgpu.kernel.targets.launch import CPU_SEGMENT, Launch, checks_reads
from sparkgpu.kernel.targets.llvm.body import Body
from sparkgpu.kernel.targets.llvm.numbers import F32, I1, I16, I64, Numbers, Value
from sparkgpu.kernel.targets.workers import make_job

_INSTRUCTIONS = {"fma", "sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign"}
_INTRINSICS = {"fmin": "minnum", "fmax": "maxnum"} | {name: name for name in _INSTRUCTIONS}
# Less work than this, in operations, is not worth waking other threads for.
_SHARED_WORK = 400_000
# A piece is at most this many times as much, since a launch is cancelled between pieces.
_LONGEST_PIECE = 500
_STUB = "def {name}(slots, start, stop, worker):\n    body(slots, start, stop, worker)\n"


class _CpuNumbers(Numbers):
    def real(self, op: str, values: Sequence[Value]) -> Value:
        kind = values[0].type
        if op in ("mul", "div"):
            return (self.ir.fmul if op == "mul" else self.ir.fdiv)(*values)
        if op == "rsqrt":
            return self.ir.fdiv(kind(1), self.real("sqrt", values))
        if op in _INTRINSICS:
            return self.external(f"llvm.{_INTRINSICS[op]}.{kind.intrinsic_name}", kind, values)
        return self.external(op + "f" * (kind == F32), kind, values)

    def truncate(self, value: Value, kind: Any, *, signed: bool = True) -> Value:
        name = f"llvm.fpto{'s' if signed else 'u'}i.sat.{kind}.{value.type.intrinsic_name}"
        return self.external(name, kind, [value])

    def from_half(self, bits: Value) -> Value:
        return self.ir.fpext(self.ir.bitcast(bits, ll.HalfType()), F32)

    def to_half(self, value: Value) -> Value:
        return self.ir.bitcast(self.ir.fptrunc(value, ll.HalfType()), I16)


class _Distinct(ll.MDValue):
    """A metadata node that is equal to no other."""

    def __init__(self, module: ll.Module) -> None:
        super().__init__(module, [], name=str(len(module.metadata)))

    def descr(self, buf: list[str]) -> None:
        buf.append("distinct ")
        super().descr(buf)


def _mark_independent(branch: Any) -> None:
    """Tell LLVM that a loop's rounds touch no common memory, so that it vectorises large ones."""
    module = branch.module
    group, loop = _Distinct(module), _Distinct(module)
    for block in branch.function.blocks:
        for instruction in block.instructions:
            if instruction.opname in ("load", "store"):
                instruction.set_metadata("llvm.access.group", group)
    loop.operands = loop, module.add_metadata(["llvm.loop.parallel_accesses", group])
    branch.set_metadata("llvm.loop", loop)


@contextmanager
def _blocks(body: Body, start: Value, stop: Value, size: Value) -> Iterator[tuple[Value, ...]]:
    """Loop over the blocks of a size that a range meets. Yield each, and the range within it."""
    ir, extreme = body.ir, body.numbers.extreme
    after = ir.udiv(ir.add(stop, ir.sub(size, I64(1))), size)
    with body.counting(ir.udiv(start, size), after, I64(1)) as block:
        first = ir.mul(block, size)
        low, high = ir.sub(start, first), ir.sub(stop, first)
        yield block, extreme(">", low, I64(0)), extreme("<", high, size)


@contextmanager
def _rows(body: Body, start: Value, stop: Value) -> Iterator[tuple[list[Value], Value, Value]]:
    """Loop over the rows of a range of groups. Yield each one's position, and its range of x.

    A group is a segment of a row. Only a band's first row is found by division, which takes as
    long as a short row of a cheap kernel.
    """
    ir, slots, last = body.ir, body.v.slots, body.program.ndim - 1
    segments = slots["radix", 0]
    band_groups = ir.mul(segments, slots["radix", 1]) if last else segments
    with _blocks(body, start, stop, band_groups) as (band, first, after):
        *outer, _ = body.group_position(ir.mul(band, band_groups))
        with _blocks(body, first, after, segments) as (row, low, high):
            if outer:
                outer[-1] = ir.add(outer[-1], row)
            end = body.numbers.extreme("<", ir.mul(high, I64(CPU_SEGMENT)), slots["count", last])
            with ir.if_then(body.exists(outer)):
                yield outer, ir.mul(low, I64(CPU_SEGMENT)), end


def _echo(body: Body, outer: Sequence[Value], output: int, number: int) -> None:
    """Copy one cell of a row that was just written, while it is still in the cache."""
    ir, slots, writing = body.ir, body.v.slots, body.v.variant.writings[output]
    assert writing is not None and writing.step
    row, unit = slots["address", "output", output], I64(part_dtype(writing.dtype).itemsize)
    for axis, at in enumerate(outer):
        stride = ir.mul(slots["stride", "output", output, axis], unit)
        row = ir.add(row, ir.mul(ir.add(slots["origin", axis], at), stride))
    size = writing.step * writing.dtype.itemsize
    source, target = (
        body.numbers.pointer(ir.add(row, ir.mul(slots[end, number], I64(size))), ll.IntType(8))
        for end in ("echo from", "echo to")
    )
    copy = ir.module.declare_intrinsic("llvm.memcpy", [target.type, source.type, I64])
    ir.call(copy, [target, source, I64(size), I1(0)])


def _define(module: ll.Module, launch: Launch) -> ll.Function:
    """Define a function that computes a range of a launch's groups."""
    function = ll.Function(module, ll.FunctionType(ll.VoidType(), [I64] * 4), "cells")
    function.linkage = "internal"
    entry, first = function.append_basic_block(), function.append_basic_block()
    ll.IRBuilder(entry).branch(first)
    ir = ll.IRBuilder(first)
    numbers, (address, start, stop, worker) = (
        _CpuNumbers(ir, launch.program.fastmath),
        function.args,
    )
    table = numbers.pointer(address, I64)
    body = Body(
        numbers,
        launch,
        [ir.load(ir.gep(table, [I64(k)])) for k in range(len(launch.slots))],
        worker,
    )
    facts = profile(launch.program)
    independent = (
        facts.harmless and not facts.loops and not checks_reads(launch.program, launch.variant)
    )
    tag = _mark_independent if independent else None
    with _rows(body, start, stop) as (outer, begin, end):
        with body.counting(begin, end, I64(1), tag) as x:
            body.cells([*outer, x])
        for key in launch.slots:
            if key[0] == "echo":
                thread = body.v.slots[key]
                with ir.if_then(ir.icmp_unsigned("<", ir.sub(thread, begin), ir.sub(end, begin))):
                    _echo(body, outer, *key[1:])
    body.finish()
    return function


def _ends(launch: Launch, threads: int) -> list[int]:
    """Cut a launch's groups into pieces. The last are short, so that the threads end together."""
    facts, groups = profile(launch.program), launch.groups
    work = max(launch.cells * (facts.cost + 1) * (256 if facts.loops else 1), 1)
    least = max(groups * _SHARED_WORK // work, 1)
    most = min(groups // (4 * threads), least * _LONGEST_PIECE)
    ends = [0]
    while (left := groups - ends[-1]) >= 2 * least:
        ends.append(ends[-1] + max(min(left // (2 * threads), most), least))
    return [*ends, groups]


class CpuDevice(HostDevice):
    """Numba on CPU threads."""

    kind = "cpu"
    echoes = True

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.name = f"{self.workers.threads} CPU threads ({platform.machine()})"
        self._compiled: dict[Any, Any] = {}
        # Numba reads these again when it compiles. The first vectorises a thread's lanes, and the
        # second keeps a vectorised `exp` from rounding differently from a scalar one.
        os.environ.update(NUMBA_SLP_VECTORIZE="1", NUMBA_DISABLE_INTEL_SVML="1")

    def _compile(self, launch: Launch) -> Any:
        import numba
        from numba.extending import intrinsic

        numba.config.reload_config()
        signature = numba.void(*[numba.int64] * 4)

        def lower(context: Any, builder: ll.IRBuilder, _: Any, args: Sequence[Value]) -> Value:
            builder.call(_define(builder.module, launch), args)
            return context.get_dummy_value()

        name = "kernel_" + cache.name_for(cache.identity_of(launch))
        path, source = cache.folder() / f"{name}.py", _STUB.format(name=name)
        if not path.exists():
            cache.write(path, source.encode())
        body = intrinsic(lambda typing, slots, start, stop, worker: (signature, lower))
        scope: dict[str, Any] = {"__name__": __name__, "body": body}
        exec(compile(source, path, "exec"), scope)
        started = time.perf_counter()
        try:
            compiled = numba.cfunc(signature, cache=True)(scope[name])
        except Exception:  # a damaged or unwritable cache; any other fault will come again
            for stale in path.parent.glob(f"__pycache__/{name}.*"):
                stale.unlink(missing_ok=True)
            compiled = numba.cfunc(signature)(scope[name])
        if not compiled.cache_hits:
            self.count_compilation(started)
        return compiled

    def prepare(self, launch: Launch) -> Callable[[int], None]:
        identity = cache.identity_of(launch)
        if identity not in self._compiled:
            self._compiled[identity] = self._compile(launch)
        compiled, slots = self._compiled[identity], launch.packed()
        ends, address = _ends(launch, self.workers.threads), slots.ctypes.data
        function, job = compiled.ctypes, make_job(compiled.address, address, ends)

        def run(step: int = 0) -> None:
            slots[0] = step
            if len(ends) == 2:
                function(address, *ends, 0)
            else:
                self.workers.perform(job, self.check)

        return run
