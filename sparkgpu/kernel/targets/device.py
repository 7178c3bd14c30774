"""The interface that every target gives to the sidecar."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from sparkgpu.kernel.fields import Field

if TYPE_CHECKING:
    from sparkgpu.kernel.targets.launch import Launch
    from sparkgpu.kernel.targets.workers import Workers

Prepared = TypeVar("Prepared")
_REMEMBERED = 256


class Relay(Protocol):
    """Copies between `Device.staging` memory and the device that do not hold up its work."""

    def fetch(self, address: int, host: np.ndarray) -> Callable[[], None]:
        """Copy bytes out once the work asked for so far is done. Return a wait for them."""

    def deliver(self, host: np.ndarray, address: int) -> None:
        """Copy bytes in at once, before any later work. No unfinished work may use `address`."""


class Device(ABC):
    """Memory, copies and launches on one device.

    Use it from one thread. Work runs in the order it was asked for, and on a GPU the calls return
    before it is done; `download`, `synchronize` and a `mark` wait for it.

    Attributes
    ----------
    kind : str
        ``"cuda"``, ``"cpu"`` or ``"simulator"``.
    name : str
        The hardware, in words.
    on_host : bool
        Whether `Field.numpy` works on this device's fields.
    echoes : bool
        Whether a launch can be given an `Echo`.
    relay : Relay or None
        Present where bytes can cross to and from the host while kernels run.
    workers : Workers
        The host's threads, also beside a GPU.
    note : str or None
        Why ``"auto"`` did not choose a GPU, with the remedy.
    compilations : int
        Kernels compiled so far. One that came from the disk cache does not count.
    compile_seconds : float
        The time that they took.
    check : function
        Called between the pieces of a long launch on the host. It raises to abandon the launch.
    """

    kind: str
    name: str
    on_host: bool
    echoes: bool = False
    relay: Relay | None = None
    workers: Workers
    note: str | None = None
    compilations: int = 0
    compile_seconds: float = 0.0
    check: Callable[[], None] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._recent: dict[Hashable, Any] = {}

    def remembered(self, key: Hashable, make: Callable[[], Prepared]) -> Prepared:
        """Return what was lately prepared under a key, or prepare it.

        Pooled buffers come round again, so a chain of like calls repeats its launches and copies.
        """
        if (found := self._recent.get(key)) is None:
            found = self._recent[key] = make()
            if len(self._recent) > _REMEMBERED:
                del self._recent[next(iter(self._recent))]
        return found

    def count_compilation(self, started: float) -> None:
        """Count a compilation that began at a reading of `time.perf_counter`."""
        self.compilations += 1
        self.compile_seconds += time.perf_counter() - started

    @abstractmethod
    def prepare(self, launch: Launch) -> Callable[[int], None]:
        """Compile if need be, and return a function of the step number that runs the launch."""

    @abstractmethod
    def zeros(self, nbytes: int) -> int:
        """Allocate memory that reads as zeros."""

    @abstractmethod
    def free_memory(self) -> int:
        """Return the bytes that could still be allocated."""

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Return the address of new memory, 256-byte aligned, or raise `MemoryError`."""

    @abstractmethod
    def release(self, address: int) -> None:
        """Give an allocation back, once the work asked for so far is done with it."""

    @abstractmethod
    def staging(self, nbytes: int) -> np.ndarray:
        """Return host bytes that a `copier` can read and write through `Field.over`."""

    @abstractmethod
    def upload(self, source: np.ndarray, target: Field) -> None:
        """Copy a host array of any strides, channels last, into a field of its shape and dtype."""

    @abstractmethod
    def download(self, source: Field, target: np.ndarray) -> None:
        """Copy a field into a host array of any strides, channels last."""

    def copier(self, pairs: Sequence[tuple[Field, Field]]) -> Callable[[], None]:
        """Prepare a batch of ``(source, target)`` copies, to be run any number of times.

        Each pair has one shape and item size. No target may overlap a source or another target.
        A source's strides may be zero or negative, so that border modes, constant fills, slices
        and transposes are all copies. On a GPU a run of the batch is one launch.
        """
        return self.remembered(tuple(pairs), lambda: self._copier(pairs))

    @abstractmethod
    def _copier(self, pairs: Sequence[tuple[Field, Field]]) -> Callable[[], None]:
        """Prepare a batch of copies that is not remembered."""

    @abstractmethod
    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the work asked for so far, and for no later work."""

    def synchronize(self) -> None:
        """Wait for all work."""
        self.mark()()

    @abstractmethod
    def close(self) -> None:
        """Release the device's threads and memory."""
