"""Correctly rounded float32 division for several lanes at once.

The GPU's own division refines an approximate reciprocal, and calls a slow routine for operands
that the refinement does not cover, among them a zero dividend. So one division cannot overlap the
next, and flat regions of an image take three times as long as the rest. Here a few lanes refine
together, zeros included, and share one test. If it fails they use the GPU's own division.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from sparkgpu.kernel.targets.llvm.numbers import F32, I1, I32, Numbers, Value

TOGETHER = 4
"""How many lanes share a test. More of them take registers and gain nothing."""
# Within these, neither the remainder nor the quotient underflows. Every other operand that the
# refinement does not cover, and an overflow on the way, makes the result NaN.
_LEAST_DIVIDEND_EXPONENT = -80
_LARGEST_DIVISOR = 2.0**40

Assembly = Callable[[str, str, object, Sequence[Value]], Value]


def _refined(numbers: Numbers, assembly: Assembly, a: Value, b: Value) -> Value:
    def fma(*values: Value) -> Value:
        return numbers.real("fma", values)

    minus_b = numbers.ir.fsub(F32(-0.0), b)
    rough = assembly("rcp.approx.ftz.f32 $0, $1;", "=f,f", F32, [b])
    reciprocal = fma(rough, fma(minus_b, rough, F32(1)), rough)
    estimate = numbers.real("mul", [a, reciprocal])
    quotient = fma(reciprocal, fma(minus_b, estimate, a), estimate)
    # quotient | (estimate & sign): the correction turns -0 into 0.
    return assembly("lop3.b32 $0, $1, $2, 0x80000000, 0xF8;", "=f,f,f", F32, [quotient, estimate])


def quotients(
    numbers: Numbers, assembly: Assembly, pairs: Sequence[Sequence[Value]]
) -> list[Value]:
    """Return the quotient of each pair. ``assembly`` writes one PTX instruction."""
    ir, covered = numbers.ir, I1(1)
    quick = [_refined(numbers, assembly, a, b) for a, b in pairs]
    for a, b in pairs:
        # The shift drops the sign, and the subtraction wraps a zero round to the top.
        size = ir.sub(ir.shl(ir.bitcast(a, I32), I32(1)), I32(1))
        large = ir.icmp_unsigned(">=", size, I32((127 + _LEAST_DIVIDEND_EXPONENT) << 24))
        small = ir.fcmp_ordered("<=", numbers.real("fabs", [b]), F32(_LARGEST_DIVISOR))
        covered = ir.and_(ir.and_(covered, large), small)
    for k in range(0, len(quick), 2):
        two = quick[k : k + 2]
        covered = ir.and_(covered, ir.fcmp_ordered("ord", two[0], two[-1]))
    before = ir.block
    with ir.if_then(ir.not_(covered), likely=False):
        slow, otherwise = [numbers.real("div", pair) for pair in pairs], ir.block
    results = [ir.phi(F32) for _ in pairs]
    for result, usual, rare in zip(results, quick, slow, strict=True):
        result.add_incoming(usual, before)
        result.add_incoming(rare, otherwise)
    return results
