"""LLVM IR for arithmetic and conversions. A target supplies the few things that differ."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir as ll

from sparkgpu.kernel.ir import INT32, INT64, Kind, Node, bounds_of

Value = Any
I1, I16, I32, I64, I128 = (ll.IntType(bits) for bits in (1, 16, 32, 64, 128))
F32, F64 = ll.FloatType(), ll.DoubleType()

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}


def type_of(node: Node) -> Any:
    """Return the machine type of a node's value."""
    return ll.IntType(node.bits) if node.kind == Kind.INT else (I1, None, F32, F64)[node.kind]


def stored_type(dtype: np.dtype[Any]) -> Any:
    """Return the machine type of a real number in memory. A float16 is held as its bits."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return F32 if dtype.itemsize == 4 else F64
    return ll.IntType(8 * dtype.itemsize)


def integer(kind: Any, value: int) -> Value:
    """Return an integer constant, wrapped to its type."""
    half = 1 << (kind.width - 1)
    return kind((value + half) % (2 * half) - half)


class Numbers(ABC):
    """Writes operations on numbers through an IR builder."""

    address_space = 0

    def __init__(self, builder: ll.IRBuilder, fastmath: bool) -> None:
        self.ir, self.fastmath = builder, fastmath

    @abstractmethod
    def real(self, op: str, values: Sequence[Value]) -> Value:
        """Return ``mul``, ``div``, ``fma``, ``rsqrt`` or a function of C's maths library."""

    @abstractmethod
    def truncate(self, value: Value, kind: Any, *, signed: bool = True) -> Value:
        """Convert a float to 32 or 64 bits, towards zero. It saturates, and NaN gives 0."""

    @abstractmethod
    def from_half(self, bits: Value) -> Value:
        """Widen a float16, given as its bits, to float32."""

    @abstractmethod
    def to_half(self, value: Value) -> Value:
        """Round a float32 to the bits of a float16."""

    def wide_product(self, left: Value, right: Value) -> Value:
        """Multiply two 32-bit integers into 64 bits."""
        return self.ir.mul(self.ir.sext(left, I64), self.ir.sext(right, I64))

    def external(self, name: str, result: Any, values: Sequence[Value]) -> Value:
        """Call a pure function that is defined elsewhere."""
        function = self.ir.module.globals.get(name)
        if function is None:
            signature = ll.FunctionType(result, [value.type for value in values])
            function = ll.Function(self.ir.module, signature, name)
            function.attributes.add("nounwind")
            function.attributes.add("readnone")
        return self.ir.call(function, values)

    def local(self, kind: Any, count: int | None = None) -> Value:
        """Return the address of a new variable of this thread."""
        entry = ll.IRBuilder(self.ir.function.entry_basic_block)
        entry.position_at_start(entry.block)
        return entry.alloca(kind if count is None else ll.ArrayType(kind, count))

    def local_index(self, index: Value, count: int) -> Value:
        """Return, in 64 bits, an index that lies within a `local` of ``count`` items."""
        return self.resize(index, I64)

    def pointer(self, address: Value, kind: Any) -> Value:
        """Return a byte address as a pointer to device memory."""
        return self.ir.inttoptr(address, ll.PointerType(kind, self.address_space))

    def resize(self, value: Value, kind: Any) -> Value:
        """Return a signed integer or a bool in another width."""
        if value.type.width >= kind.width:
            return self.ir.trunc(value, kind)
        return (self.ir.zext if value.type.width == 1 else self.ir.sext)(value, kind)

    def extreme(self, comparison: str, left: Value, right: Value) -> Value:
        """Return the lesser (``"<"``) or the greater (``">"``) of two signed integers."""
        return self.ir.select(self.ir.icmp_signed(comparison, left, right), left, right)

    def convert(self, value: Value, kind: Any) -> Value:
        """Widen a number to a type, or round a float to a narrower one."""
        ir = self.ir
        if isinstance(kind, ll.IntType):
            return self.resize(value, kind)
        if not isinstance(value.type, ll.IntType):
            return (ir.fpext if kind == F64 else ir.fptrunc)(value, kind)
        if value.type != I128:
            return (ir.uitofp if value.type == I1 else ir.sitofp)(value, kind)
        negative = ir.icmp_signed("<", value, I128(0))
        size = ir.select(negative, ir.neg(value), value)
        high, low = (ir.uitofp(ir.trunc(v, I64), kind) for v in (ir.lshr(size, I128(64)), size))
        size = self.real("fma", [high, kind(2.0**64), low])
        return ir.select(negative, ir.fsub(kind(-0.0), size), size)

    def loaded(self, value: Value, dtype: np.dtype[Any], kind: Any) -> Value:
        """Return a number from memory as the type that a kernel reads it in."""
        if dtype.kind == "b":  # any byte may be met in padding, and bounds promise 0 or 1
            value = self.ir.icmp_unsigned("!=", value, value.type(0))
        if dtype.kind in "bu":
            return self.ir.zext(value, kind)
        half = dtype.kind == "f" and dtype.itemsize == 2
        return self.convert(self.from_half(value) if half else value, kind)

    def stored(self, value: Value, node: Node, dtype: np.dtype[Any]) -> Value:
        """Return a node's value as memory holds it. Integers round to nearest and saturate."""
        ir, kind, real = self.ir, stored_type(dtype), node.kind >= Kind.F32
        if dtype.kind == "b":
            test = ir.fcmp_unordered if real else ir.icmp_signed
            return ir.zext(test("!=", value, value.type(0)), kind)
        if dtype.kind == "f":
            half = dtype.itemsize == 2
            return self.to_half(self.convert(value, F32)) if half else self.convert(value, kind)
        (low, high), (least, most) = bounds_of(dtype), (node.low, node.high)
        if real:
            whole = self.real("rint", [value])
            if high > INT64[1]:
                return self.truncate(whole, I64, signed=False)
            least, most = INT32 if high <= INT32[1] else INT64
            value = self.truncate(whole, I32 if high <= INT32[1] else I64)
        if least < low:
            value = self.extreme(">", value, value.type(low))
        if most > high:
            value = self.extreme("<", value, value.type(high))
        return self.resize(value, kind)

    def quotients(self, pairs: Sequence[Sequence[Value]]) -> list[Value]:
        """Divide floats, given the dividend and the divisor of each of a thread's lanes."""
        return [self.real("div", pair) for pair in pairs]

    def _long_division(self, dividend: Value, divisor: Value) -> Value:
        """Divide 128-bit integers towards zero, a bit at a time: targets have no instruction."""
        ir, zero, one = self.ir, I128(0), I128(1)
        signs = [ir.icmp_signed("<", v, zero) for v in (dividend, divisor)]
        left, right = (
            ir.select(s, ir.neg(v), v) for s, v in zip(signs, (dividend, divisor), strict=True)
        )
        before, again, done = ir.block, ir.append_basic_block(), ir.append_basic_block()
        ir.branch(again)
        ir.position_at_end(again)
        bits, rest, count = ir.phi(I128), ir.phi(I128), ir.phi(I32)
        taken = ir.or_(ir.shl(rest, one), ir.lshr(bits, I128(127)))
        fits = ir.icmp_unsigned(">=", taken, right)
        quotient, later = ir.or_(ir.shl(bits, one), ir.zext(fits, I128)), ir.add(count, I32(1))
        remainder = ir.select(fits, ir.sub(taken, right), taken)
        for phi, first, following in (
            (bits, left, quotient),
            (rest, zero, remainder),
            (count, I32(0), later),
        ):
            phi.add_incoming(first, before)
            phi.add_incoming(following, again)
        ir.cbranch(ir.icmp_signed("<", later, I32(128)), again, done)
        ir.position_at_end(done)
        return ir.select(ir.xor(*signs), ir.neg(quotient), quotient)

    def divide(self, left: Value, right: Value, *, signed: bool = True) -> tuple[Value, Value]:
        """Return Python's quotient and remainder. Division by zero gives zeros, as in NumPy."""
        ir, kind = self.ir, left.type
        by_zero, by_minus_one = (ir.icmp_signed("==", right, kind(n)) for n in (0, -1))
        safe = ir.select(ir.or_(by_zero, by_minus_one), kind(1), right)  # either could trap
        instruction = self._long_division if kind == I128 else ir.sdiv if signed else ir.udiv
        quotient = instruction(left, safe)
        rest = ir.sub(left, ir.mul(quotient, safe))
        if signed:
            opposed = ir.icmp_signed("<", ir.xor(rest, safe), kind(0))
            down = ir.and_(ir.icmp_signed("!=", rest, kind(0)), opposed)
            quotient = ir.sub(quotient, ir.zext(down, kind))
            rest = ir.select(down, ir.add(rest, safe), rest)
            quotient = ir.select(by_minus_one, ir.neg(left), quotient)
        return ir.select(by_zero, kind(0), quotient), rest

    def _on_integers(self, node: Node, values: Sequence[Value]) -> Value:
        ir, op = self.ir, node.op
        kind = ll.IntType(max(n.bits for n in (node, *node.args)))
        left, right = (self.resize(value, kind) for value in values)
        if op in _COMPARISONS:
            return ir.icmp_signed(_COMPARISONS[op], left, right)
        if op in ("min", "max"):
            result = self.extreme("<" if op == "min" else ">", left, right)
        elif op in ("floordiv", "mod"):
            signed = any(arg.low < 0 for arg in node.args)
            result = self.divide(left, right, signed=signed)[op == "mod"]
        elif op in ("shl", "shr"):
            within = ir.icmp_unsigned("<", right, kind(kind.width))
            places = ir.select(within, right, kind(kind.width - 1))
            result = ir.ashr(left, places) if op == "shr" else ir.shl(left, places)
            result = result if op == "shr" else ir.select(within, result, kind(0))
        else:
            result = {"mul": ir.mul, "and": ir.and_, "or": ir.or_, "xor": ir.xor}[op](left, right)
        return self.resize(result, type_of(node))

    def operation(self, node: Node, values: Sequence[Value]) -> Value:
        """Return the result of a pure operation."""
        ir, op, kind = self.ir, node.op, type_of(node)
        if op == "select":
            return ir.select(values[0], *(self.convert(value, kind) for value in values[1:]))
        if op in ("convert", "assume"):
            return self.convert(values[0], kind)
        if op == "not":
            return ir.not_(values[0])
        if op == "wrap":
            cut = self.resize(values[0], ll.IntType((node.high - node.low).bit_length()))
            return (ir.sext if node.low else ir.zext)(cut, kind)
        if op == "truncate":
            if kind == I128:
                return ir.zext(self.truncate(values[0], I64, signed=False), kind)
            return self.truncate(values[0], kind)
        if op == "bits":
            return ir.bitcast(values[0], kind)
        if op == "half":
            return self.from_half(self.to_half(values[0]))
        if node.args[0].kind < Kind.F32:
            return self._on_integers(node, values)
        if op in _COMPARISONS:
            compare = ir.fcmp_unordered if op == "ne" else ir.fcmp_ordered
            return compare(_COMPARISONS[op], *values)
        if op == "neg":
            return ir.fsub(kind(-0.0), values[0])
        if op in ("add", "sub"):
            return (ir.fadd if op == "add" else ir.fsub)(*values)
        return self.real(op, values)
