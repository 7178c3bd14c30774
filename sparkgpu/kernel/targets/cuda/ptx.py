"""Compiles launches to PTX with numba.cuda. This needs the CUDA libraries but no GPU."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir as ll

from sparkgpu.errors import MissingDependencyError
from sparkgpu.kernel.targets.cuda import INSTALL, copies, division
from sparkgpu.kernel.targets.cuda.negations import hide_negations
from sparkgpu.kernel.targets.lanes import profile
from sparkgpu.kernel.targets.launch import MOST_ARGUMENTS, Launch
from sparkgpu.kernel.targets.llvm.body import Body
from sparkgpu.kernel.targets.llvm.numbers import F32, I16, I32, I64, Numbers, Value

# Rounding that is spelled out is never fused with a neighbour, by NVVM or by the assembler.
_ROUNDED = {
    "mul": ("fmul_rn", "dmul_rn"),
    "div": ("fdiv_rn", "ddiv_rn"),
    "fma": ("fmaf_rn", "fma_rn"),
}
_APPROXIMATE = {"div": "div", "sqrt": "sqrt", "rsqrt": "rsqrt", "exp2": "ex2", "log2": "lg2"}
_APPROXIMATE |= {"sin": "sin", "cos": "cos"}
_FAST = {"exp", "log", "log10", "tan"}


@functools.cache
def _numba_cuda() -> Any:
    if importlib.util.find_spec("numba_cuda") is None:
        raise MissingDependencyError(f"compiling for a GPU needs numba-cuda; {INSTALL}")
    if not hasattr(np, "row_stack"):  # NumPy 2.5 removed it, and numba-cuda 0.30 still uses it
        np.row_stack = np.vstack  # type: ignore[attr-defined,assignment]
    from numba import cuda

    return cuda


class _CudaNumbers(Numbers):
    address_space = 1

    def _assembly(self, text: str, constraints: str, result: Any, values: Sequence[Value]) -> Value:
        signature = ll.FunctionType(result, [value.type for value in values])
        call = self.ir.call(ll.InlineAsm(signature, text, constraints), values)
        call.attributes.add("readnone")
        call.attributes.add("nounwind")
        return call

    def real(self, op: str, values: Sequence[Value]) -> Value:
        kind = values[0].type
        name = _ROUNDED[op][kind != F32] if op in _ROUNDED else op + "f" * (kind == F32)
        if self.fastmath and kind == F32 and op in _APPROXIMATE:
            operands = ", ".join(f"${k}" for k in range(len(values) + 1))
            text = f"{_APPROXIMATE[op]}.approx.ftz.f32 {operands};"
            return self._assembly(text, "=f" + ",f" * len(values), kind, values)
        if self.fastmath and kind == F32 and op in _FAST:
            name = f"fast_{name}"
        return self.external(f"__nv_{name}", kind, values)

    def quotients(self, pairs: Sequence[Sequence[Value]]) -> list[Value]:
        if self.fastmath or pairs[0][0].type != F32 or len(pairs) < division.TOGETHER:
            return super().quotients(pairs)
        groups = (pairs[k : k + division.TOGETHER] for k in range(0, len(pairs), division.TOGETHER))
        return [q for group in groups for q in division.quotients(self, self._assembly, group)]

    def truncate(self, value: Value, kind: Any, *, signed: bool = True) -> Value:
        source = "float" if value.type == F32 else "double"
        name = f"__nv_{source}2{'' if signed else 'u'}{'int' if kind == I32 else 'll'}_rz"
        whole = self.external(name, kind, [value])
        if (value.type, kind) == (F32, I32):  # the one conversion that itself turns NaN into 0
            return whole
        return self.ir.select(self.ir.fcmp_ordered("ord", value, value), whole, kind(0))

    def from_half(self, bits: Value) -> Value:
        return self._assembly("cvt.f32.f16 $0, $1;", "=f,h", F32, [bits])

    def to_half(self, value: Value) -> Value:
        return self._assembly("cvt.rn.f16.f32 $0, $1;", "=h,f", I16, [value])

    def wide_product(self, left: Value, right: Value) -> Value:
        # NVVM widens a stride ahead of a loop, and then multiplies in 64 bits inside it.
        return self._assembly("mul.wide.s32 $0, $1, $2;", "=l,r,r", I64, [left, right])

    def local_index(self, index: Value, count: int) -> Value:
        # NVVM takes the factor in a 32-bit `5 - 2 * k` for positive, and so moves accesses to the
        # items below 5 past this one. A mask changes no valid index, and hides its terms.
        mask = (1 << (count - 1).bit_length()) - 1
        return self.ir.and_(self.resize(index, I64), I64(mask))

    def register(self, name: str) -> Value:
        return self.external(f"llvm.nvvm.read.ptx.sreg.{name}", I32, [])


def _define(module: ll.Module, launch: Launch, count: int) -> ll.Function:
    """Define the function that each thread runs."""
    function = ll.Function(module, ll.FunctionType(ll.VoidType(), [I64] * count), "cells")
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    entry, first = function.append_basic_block(), function.append_basic_block()
    ll.IRBuilder(entry).branch(first)
    ir = ll.IRBuilder(first)
    numbers, slots = _CudaNumbers(ir, launch.program.fastmath), list(function.args[:MOST_ARGUMENTS])
    for k in range(len(launch.slots) - MOST_ARGUMENTS):
        slots.append(ir.load(ir.gep(numbers.pointer(function.args[-1], I64), [I64(k)])))
    own = numbers.register("ctaid.x")
    body = Body(numbers, launch, slots, ir.zext(own, I64))

    def compute(group: Value) -> None:
        position = body.group_position(group)
        for axis, name in zip(range(len(position) - 1, -1, -1), "xy", strict=False):
            width, thread = (numbers.register(f"{what}.{name}") for what in ("ntid", "tid"))
            start = ir.mul(position[axis], ir.zext(width, I64))
            position[axis] = ir.add(start, ir.zext(thread, I64))
        with ir.if_then(body.exists(position)):
            body.cells(position)

    if profile(launch.program).reduces:  # fewer threads, so that each totals many cells itself
        step = ir.zext(numbers.register("nctaid.x"), I64)
        with body.counting(ir.zext(own, I64), body.v.slots["groups",], step) as group:
            compute(ir.trunc(group, I32))
    else:
        compute(own)
    body.finish()
    return function


def function_to_ptx(
    function: Callable[..., None], types: Callable[[Any], Any], cc: tuple[int, int]
) -> str:
    """Compile a Python function as a kernel. ``types`` makes its signature from `numba.types`."""
    cuda = _numba_cuda()
    import numba

    dispatcher = cuda.dispatcher
    real = dispatcher.get_current_device
    # numba-cuda asks the current GPU for its capability even when it is told one.
    dispatcher.get_current_device = lambda: type("Device", (), {"compute_capability": cc})
    try:
        return hide_negations(cuda.compile_ptx(function, types(numba.types), cc=cc)[0])
    finally:
        dispatcher.get_current_device = real


def launch_to_ptx(launch: Launch, cc: tuple[int, int]) -> str:
    """Compile a launch for GPUs of a compute capability."""
    count = min(len(launch.slots), MOST_ARGUMENTS + 1)
    _numba_cuda()
    from numba import types
    from numba.extending import intrinsic

    def lower(context: Any, builder: ll.IRBuilder, _: Any, args: Sequence[Value]) -> Value:
        slots = [builder.extract_value(args[0], k) for k in range(count)]
        builder.call(_define(builder.module, launch, count), slots)
        return context.get_dummy_value()

    body = intrinsic(lambda typing, slots: (types.void(slots), lower))

    def kernel(slots: Any) -> None:
        body(slots)

    return function_to_ptx(kernel, lambda t: (t.UniTuple(t.int64, count),), cc)


def copies_to_ptx(cc: tuple[int, int]) -> str:
    """Compile the kernel that makes batched copies."""
    return function_to_ptx(copies.make_kernel(_numba_cuda()), copies.signature, cc)
