"""Keeps NVIDIA's assembler from losing the sign in ``max(max(a, -b), c)``.

Before CUDA 13.5, on Hopper and later, it fuses two signed minima or maxima into one instruction,
and drops a negation among the operands. It finds negations of its own, as in ``0 - b``, and through
local memory. So an operand that may be one has a zero added to it which the assembler cannot know:
the block's index along ``z``, since no launch has that axis.
"""

from __future__ import annotations

import re
from collections import defaultdict

_INSTRUCTION = re.compile(r"([a-z]+)((?:\.\w+)+)\s+(%\w+|\{[^}]*\}),([^;]*);")
# The atomic forms, as in `atom.global.min.s32`, and those with `.relu` keep their signs.
_EXTREME = re.compile(r"(?<![.\w])(min|max)\.s(16|32)\s+(%\w+),\s*(\S+),\s*(\S+);")
_REGISTER = re.compile(r"%\w+")
_NEGATING = ("neg", "sub", "mul", "mad")
# A negation cannot pass through these. A minimum's or a maximum's own operands are guarded.
_OPAQUE = ("ld", "setp", "abs", "min", "max")


def _maybe_negations(ptx: str) -> set[str]:
    """Return the integer registers that the assembler might find to hold a negated value."""
    pending: list[str] = []
    users: dict[str, list[str]] = defaultdict(list)
    for name, types, written, read in _INSTRUCTION.findall(ptx):
        reloaded = name == "ld" and ".local" in types
        if (name in _OPAQUE and not reloaded) or re.search(r"\.f\d", types):
            continue
        targets = _REGISTER.findall(written)
        if name in _NEGATING or reloaded:
            pending += targets
        for source in _REGISTER.findall(read):
            users[source] += targets
    found: set[str] = set()
    while pending:
        found.add(register := pending.pop())
        pending += users.pop(register, [])
    return found


def hide_negations(ptx: str) -> str:
    """Return PTX that computes the same, with no negation in sight of a minimum or a maximum."""
    suspects = _maybe_negations(ptx)

    def guarded(match: re.Match[str]) -> str:
        name, bits, target, *operands = match.groups()
        if suspects.isdisjoint(operands):
            return match[0]
        lines = [f".reg .b{bits} zero, sum<2>", f"cvt.u{bits}.u32 zero, %ctaid.z"]
        for k, operand in enumerate(operands):
            if operand in suspects:
                operands[k] = f"sum{k}"
                lines.append(f"add.s{bits} sum{k}, {operand}, zero")
        lines.append(f"{name}.s{bits} {target}, {', '.join(operands)}")
        return f"{{ {'; '.join(lines)}; }}"

    return _EXTREME.sub(guarded, ptx)
