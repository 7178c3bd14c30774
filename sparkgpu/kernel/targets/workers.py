"""The host's threads, and the work and copies that are shared out among them."""

from __future__ import annotations

import ctypes
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from sparkgpu.kernel.fields import Field
from sparkgpu.kernel.targets import copy_table

# A copy's cost is the memory that it touches, and the least that can be touched is a cache line.
_LINE_BYTES = 64
_SHARE_BYTES = 1 << 19
_SHARES_A_THREAD = 4

Item = TypeVar("Item")
_Copy = tuple[np.ndarray, np.ndarray]
_WORD = ctypes.c_int64
_PIECE = ctypes.CFUNCTYPE(None, _WORD, _WORD, _WORD, _WORD)
_TAKEN, _COUNT = 0, 1


def _lock_function(name: str, prototype: Any) -> Any:
    """Return one of the interpreter's lock functions, which machine code can call as well."""
    return prototype((f"PyThread_{name}_lock", ctypes.pythonapi))


_allocate = _lock_function("allocate", ctypes.PYFUNCTYPE(_WORD))
_free = _lock_function("free", ctypes.PYFUNCTYPE(None, _WORD))
_release = _lock_function("release", ctypes.PYFUNCTYPE(None, _WORD))
_acquire = _lock_function("acquire", ctypes.CFUNCTYPE(ctypes.c_int, _WORD, ctypes.c_int))


def _code() -> Any:
    from sparkgpu.kernel.targets.llvm.threads import CODE

    return CODE


def make_job(function: int, argument: int, ends: Sequence[int]) -> np.ndarray:
    """Describe calls of the machine code ``function(argument, start, stop, worker)``."""
    return np.array([0, len(ends) - 1, function, argument, *ends], np.int64)


class _Helper:
    """A thread that stays in machine code until it finds no job on the board."""

    def __init__(self, board: np.ndarray, worker: int) -> None:
        self._board, self._go, self._done = board, _allocate(), _allocate()
        for lock in (self._go, self._done):
            _acquire(lock, 1)
        args = board.ctypes.data, worker, self._go, self._done
        self._thread = threading.Thread(
            target=self._serve, args=(_code().serve, args), name="sparkgpu-device", daemon=True
        )
        self._thread.start()

    def _serve(self, serve: Any, args: tuple[int, ...]) -> None:
        serve(*args)  # Through `self`, the thread keeps the board alive.

    def wake(self) -> None:
        _release(self._go)

    def wait(self) -> None:
        """Wait for its work, or take the call back if it has not yet woken."""
        if not _acquire(self._go, 0):
            _acquire(self._done, 1)

    def end(self) -> None:
        self.wake()
        self._thread.join()
        _free(self._go)
        _free(self._done)


class Workers:
    """A pool of threads, of which the caller's is one. A second caller at a time works alone."""

    def __init__(self, threads: int) -> None:
        self.threads = max(threads, 1)
        self._board = np.zeros(1, np.int64)
        self._helpers: list[_Helper] = []
        self._leading = threading.Lock()

    def perform(self, job: np.ndarray, check: Callable[[], None] = lambda: None) -> None:
        """Do a job's pieces. If `check` raises, no new piece starts.

        That is the only way to cancel: a signal's exception would leave helpers unaccounted for.
        """
        take, address, woken = _code().take, job.ctypes.data, []
        job[_TAKEN], leads = 0, self._leading.acquire(blocking=False)
        try:
            if leads:
                wanted, self._board[0] = min(self.threads, int(job[_COUNT])) - 1, address
                while len(self._helpers) < wanted:
                    self._helpers.append(_Helper(self._board, len(self._helpers) + 1))
                for helper in self._helpers[: max(wanted, 0)]:
                    helper.wake()
                    woken.append(helper)
            check()
            while take(address, 0):
                check()
        finally:
            job[_TAKEN] = job[_COUNT]
            for helper in woken:
                helper.wait()
            if leads:
                self._leading.release()

    def run(self, task: Callable[[Item], None], items: Sequence[Item]) -> None:
        """Call a Python function for every item. After a failure no new item starts."""
        errors: list[BaseException] = []

        def piece(argument: int, start: int, stop: int, worker: int) -> None:
            try:
                if not errors:
                    task(items[start])
            except BaseException as error:
                errors.append(error)

        function = _PIECE(piece)
        # `ctypes.cast` would make a cycle, which keeps the task's arrays until a collection.
        address = ctypes.c_void_p.from_buffer(function).value or 0  # type: ignore[arg-type]
        self.perform(make_job(address, 0, range(len(items) + 1)))
        if errors:
            raise errors[0]

    def copier(self, pairs: Sequence[_Copy]) -> Callable[[], None]:
        """Prepare ``(source, target)`` copies of host arrays, shared out if they are costly."""
        shares = min(sum(map(_cost, pairs)) // _SHARE_BYTES, _SHARES_A_THREAD * self.threads)
        if shares < 2 or self.threads < 2 or not all(map(_moves_bytes, pairs)):
            return functools.partial(_copy, pairs)
        rows = copy_table.describe([(_field(source), _field(target)) for source, target in pairs])
        rows[:, 0] = [_shared_axis(row[copy_table.HEAD :: 3], shares) for row in rows.tolist()]
        table = np.concatenate([[len(rows), shares], rows.ravel()])
        job = make_job(_code().copy, table.ctypes.data, range(shares + 1))

        def copy(kept: object = (pairs, table)) -> None:
            self.perform(job)

        return copy

    def close(self) -> None:
        """End the threads."""
        with self._leading:
            self._board[0] = 0
            while self._helpers:
                self._helpers.pop().end()


def _copy(pairs: Sequence[_Copy]) -> None:
    for source, target in pairs:
        np.copyto(target, source)


def _touched(array: np.ndarray) -> int:
    """Return about how many bytes of cache lines an array lies in."""
    span, axes = array.itemsize, sorted(zip(map(abs, array.strides), array.shape, strict=True))
    while axes and axes[0][0] <= span + _LINE_BYTES:
        stride, length = axes.pop(0)
        span += stride * (length - 1)
    return max(span, _LINE_BYTES) * math.prod(length for _, length in axes)


def _cost(pair: _Copy) -> int:
    return max(map(_touched, pair)) if pair[1].size else 0


def _moves_bytes(pair: _Copy) -> bool:
    """Say whether a copy converts nothing, and goes between arrays that fields can describe."""
    source, target = pair
    whole = all(stride % source.itemsize == 0 for stride in source.strides + target.strides)
    alike = source.dtype == target.dtype and source.shape == target.shape
    return whole and alike and target.flags.writeable


def _field(array: np.ndarray) -> Field:
    return Field.over(array, (0,) * array.ndim)


def _shared_axis(lengths: Sequence[int], shares: int) -> int:
    """Return the slowest axis that is long enough to cut evenly, or else the longest."""
    return max(range(len(lengths)), key=lambda axis: (min(lengths[axis], 2 * shares), axis))
