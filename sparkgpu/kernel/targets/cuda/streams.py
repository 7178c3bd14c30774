"""The order of a GPU's work: events, and a second stream for its copy engines."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from sparkgpu.errors import ClusterError


def checked(outcome: tuple[Any, ...]) -> Any:
    """Return the result of a call to the driver, or raise its error."""
    status = outcome[0]
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("the GPU is out of memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise ClusterError(f"the GPU reported {status.name}; close the Context and start another")
    return outcome[1] if len(outcome) > 1 else None


class Events:
    """Points in a stream's work. The driver's events behind them are reused."""

    def __init__(self) -> None:
        self._idle: list[Any] = []

    def _recorded(self, stream: Any) -> Any:
        flags = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        event = self._idle.pop() if self._idle else checked(driver.cuEventCreate(flags))
        checked(driver.cuEventRecord(event, stream))
        return event

    def mark(self, stream: Any) -> Callable[[], None]:
        """Return a function that waits for a stream's work so far."""
        event = self._recorded(stream)

        def wait() -> None:
            checked(driver.cuEventSynchronize(event))

        weakref.finalize(wait, self._idle.append, event).atexit = False
        return wait

    def order(self, first: Any, second: Any) -> None:
        """Make the second stream's later work wait for the first one's work so far."""
        event = self._recorded(first)
        checked(driver.cuStreamWaitEvent(second, event, 0))
        self._idle.append(event)  # The wait is for this recording, and not for a later one.


class SideStream:
    """A GPU's `Relay`. A kernel that reached host memory itself would stall the ones behind it."""

    def __init__(self, events: Events) -> None:
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._events, self._stream = events, checked(driver.cuStreamCreate(flags))

    def fetch(self, address: int, host: np.ndarray) -> Callable[[], None]:
        self._events.order(0, self._stream)
        checked(driver.cuMemcpyDtoHAsync(host.ctypes.data, address, host.nbytes, self._stream))
        return self._events.mark(self._stream)

    def deliver(self, host: np.ndarray, address: int) -> None:
        checked(driver.cuMemcpyHtoDAsync(address, host.ctypes.data, host.nbytes, self._stream))
        self._events.order(self._stream, 0)

    def close(self) -> None:
        if self._stream is not None:
            driver.cuStreamDestroy(self._stream)
            self._stream = None
