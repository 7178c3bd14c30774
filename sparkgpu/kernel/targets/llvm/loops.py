"""LLVM IR for loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir as ll

from sparkgpu.kernel.targets.llvm.numbers import Value


@contextmanager
def counting(
    ir: ll.IRBuilder,
    start: Value,
    stop: Value,
    step: Value,
    tag: Callable[[Any], None] | None = None,
) -> Iterator[Value]:
    """Enclose the body of a loop. ``tag`` is given the branch that goes round again."""
    with ir.if_then(ir.icmp_signed("<", start, stop)):
        before, again, done = ir.block, ir.append_basic_block(), ir.append_basic_block()
        ir.branch(again)
        ir.position_at_end(again)
        index = ir.phi(start.type)
        yield index
        following = ir.add(index, step, flags=["nsw"])
        index.add_incoming(start, before)
        index.add_incoming(following, ir.block)
        branch = ir.cbranch(ir.icmp_signed("<", following, stop), again, done)
        if tag:
            tag(branch)
        ir.position_at_end(done)


@contextmanager
def forever(ir: ll.IRBuilder) -> Iterator[Any]:
    """Enclose the body of a loop that ends by a branch to the block that is yielded."""
    again, done = ir.append_basic_block(), ir.append_basic_block()
    ir.branch(again)
    ir.position_at_end(again)
    yield done
    ir.branch(again)
    ir.position_at_end(done)
