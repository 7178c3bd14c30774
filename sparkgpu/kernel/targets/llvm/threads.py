"""The machine code of the host's threads: waiting, taking pieces of a job, and copying.

A thread that came back to Python between pieces would queue for the interpreter's lock, and on
16 cores that takes 40% of a stencil's step.

A *job* is words in memory: how many pieces have been taken, how many there are, a function, its
argument, and then the ends of the pieces. A piece is ``function(argument, start, stop, worker)``.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import binding
from llvmlite import ir as ll

from sparkgpu.kernel.targets import copy_table
from sparkgpu.kernel.targets.llvm.loops import counting, forever
from sparkgpu.kernel.targets.llvm.numbers import I32, I64, Value

_VOID = ll.VoidType()
_LEAST_RUN_BYTES = 64


class Code(NamedTuple):
    """The compiled functions.

    Attributes
    ----------
    take : function
        ``take(job, worker)`` does the next piece, and returns 0 if there was none.
    serve : function
        ``serve(board, worker, go, done)`` waits for the lock ``go``, helps with the job whose
        address is at ``board``, releases ``done``, and repeats until that address is 0.
    copy : int
        The address of a piece's function. Its argument is a number of rows and a number of
        shares, followed by the rows of a `copy_table`, each marked with the axis to share.
    """

    take: Any
    serve: Any
    copy: int
    engine: Any


def _define(module: ll.Module, name: str, result: Any, count: int) -> tuple[ll.IRBuilder, Any]:
    function = ll.Function(module, ll.FunctionType(result, [I64] * count), name)
    return ll.IRBuilder(function.append_basic_block()), function.args


def _word(ir: ll.IRBuilder, address: Value, index: Value) -> Value:
    return ir.gep(ir.inttoptr(address, ll.PointerType(I64)), [index])


def _call(ir: ll.IRBuilder, function: Any, *args: Value) -> None:
    """Call an address or a ctypes function, and ignore its result."""
    if not isinstance(function, ll.Value):
        function = I64(ctypes.cast(function, ctypes.c_void_p).value)
    kind = ll.FunctionType(_VOID, [arg.type for arg in args])
    ir.call(ir.inttoptr(function, ll.PointerType(kind)), args)


def _define_take(module: ll.Module) -> ll.Function:
    ir, (job, worker) = _define(module, "take", I64, 2)
    piece = ir.atomic_rmw("add", _word(ir, job, I64(0)), I64(1), "monotonic")
    count, function, argument = (ir.load(_word(ir, job, I64(k))) for k in (1, 2, 3))
    found = ir.icmp_signed("<", piece, count)
    with ir.if_then(found):
        ends = [ir.load(_word(ir, job, ir.add(piece, I64(k)))) for k in (4, 5)]
        _call(ir, function, argument, *ends, worker)
    ir.ret(ir.zext(found, I64))
    return ir.function


def _define_serve(module: ll.Module, take: ll.Function) -> None:
    ir, (board, worker, go, done) = _define(module, "serve", _VOID, 4)
    with forever(ir) as ended:
        _call(ir, ctypes.pythonapi.PyThread_acquire_lock, go, I32(1))
        job = ir.load(_word(ir, board, I64(0)))
        with ir.if_then(ir.icmp_signed("==", job, I64(0))):
            ir.branch(ended)
        with (
            forever(ir) as finished,
            ir.if_then(ir.icmp_signed("==", ir.call(take, [job, worker]), I64(0))),
        ):
            ir.branch(finished)
        _call(ir, ctypes.pythonapi.PyThread_release_lock, done)
    ir.ret_void()


def _moved(ir: ll.IRBuilder, ends: Sequence[Value], index: Value, by: Sequence[Value]) -> Any:
    return [ir.add(end, ir.mul(index, stride)) for end, stride in zip(ends, by, strict=True)]


def _copy_line(
    ir: ll.IRBuilder, unit: Value, ends: Sequence[Value], low: Value, high: Value, *strides: Value
) -> None:
    """Copy a range of the fastest axis. ``ends`` are the source and the target, in units."""
    nbytes = ir.mul(ir.sub(high, low), unit)
    packed = ir.and_(*(ir.icmp_signed("==", stride, I64(1)) for stride in strides))
    with ir.if_else(ir.and_(packed, ir.icmp_signed(">=", nbytes, I64(_LEAST_RUN_BYTES)))) as arms:
        with arms[0]:
            source, target = (ir.mul(ir.add(end, low), unit) for end in ends)
            _call(ir, ctypes.memmove, target, source, nbytes)
        with arms[1]:
            for size in (1, 2, 4, 8):
                with (
                    ir.if_then(ir.icmp_signed("==", unit, I64(size))),
                    counting(ir, low, high, I64(1)) as index,
                ):
                    source, target = (
                        ir.inttoptr(ir.mul(end, I64(size)), ll.PointerType(ll.IntType(8 * size)))
                        for end in _moved(ir, ends, index, strides)
                    )
                    ir.store(ir.load(source), target)


def _define_copy(module: ll.Module) -> None:
    ir, (table, start, stop, _) = _define(module, "copy", _VOID, 4)
    rows, shares = (ir.load(_word(ir, table, I64(k))) for k in (0, 1))
    with contextlib.ExitStack() as loops:
        first = ir.mul(loops.enter_context(counting(ir, I64(0), rows, I64(1))), I64(copy_table.ROW))
        row = [ir.load(_word(ir, table, ir.add(first, I64(2 + k)))) for k in range(copy_table.ROW)]
        shared, unit, _, *ends = row[: copy_table.HEAD]
        axes = []
        for axis in range(copy_table.AXES):
            length, *strides = row[copy_table.HEAD + 3 * axis :][:3]
            is_shared = ir.icmp_signed("==", shared, I64(axis))
            low, high = (
                ir.select(is_shared, ir.udiv(ir.mul(length, share), shares), otherwise)
                for share, otherwise in ((start, I64(0)), (stop, length))
            )
            axes.append((low, high, *strides))
        for low, high, *strides in axes[:0:-1]:
            ends = _moved(ir, ends, loops.enter_context(counting(ir, low, high, I64(1))), strides)
        _copy_line(ir, unit, ends, *axes[0])
    ir.ret_void()


def _compile() -> Code:
    """Compile the functions, which takes a few hundredths of a second."""
    module = ll.Module("threads")
    _define_serve(module, _define_take(module))
    _define_copy(module)
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    parsed = binding.parse_assembly(str(module), binding.create_context())
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    word, find = ctypes.c_int64, engine.get_function_address
    take = ctypes.CFUNCTYPE(word, word, word)(find("take"))
    serve = ctypes.CFUNCTYPE(None, word, word, word, word)(find("serve"))
    return Code(take, serve, find("copy"), engine)


# Importing is what makes it happen once, even if several threads ask at the same time.
CODE = _compile()
