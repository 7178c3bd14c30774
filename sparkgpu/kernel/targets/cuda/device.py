"""A GPU's memory, copies and launches, through NVIDIA's bindings to the driver.

All work but the relay's goes to the default stream of the primary context, so it is ordered with
that of Numba, CuPy and cuBLAS in the same process.
"""

from __future__ import annotations

import ctypes
import importlib.metadata
import re
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver, nvjitlink

from sparkgpu.geometry.boxes import Box
from sparkgpu.kernel.fields import Field
from sparkgpu.kernel.targets import cache, copy_table
from sparkgpu.kernel.targets.cuda import copies
from sparkgpu.kernel.targets.cuda.streams import Events, SideStream, checked
from sparkgpu.kernel.targets.device import Device
from sparkgpu.kernel.targets.lanes import profile
from sparkgpu.kernel.targets.launch import MOST_ARGUMENTS, Launch
from sparkgpu.kernel.targets.workers import Workers

# Freeing memory waits for the whole GPU, so small allocations are kept for reuse.
_KEPT_BYTES = 1 << 20
_TRANSFER_BYTES = 32 << 20
_REDUCING_BLOCKS_PER_PROCESSOR = 32
_Attribute = driver.CUdevice_attribute


def assemble(ptx: str, cc: tuple[int, int]) -> bytes:
    """Turn PTX into machine code, which also runs on drivers that are older than the compiler."""
    linker, text = nvjitlink.create(1, [f"-arch=sm_{cc[0]}{cc[1]}"]), ptx.encode()
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
    finally:
        nvjitlink.destroy(linker)
    return bytes(code)


class CudaDevice(Device):
    """The first GPU that this process can see."""

    kind = "cuda"
    on_host = False

    def __init__(self, threads: int) -> None:
        super().__init__()
        checked(driver.cuInit(0))
        self._device = checked(driver.cuDeviceGet(0))
        checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(self._device))))
        self.name = checked(driver.cuDeviceGetName(128, self._device)).partition(b"\0")[0].decode()
        self._cc = (
            self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        )
        self._processors = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self.workers = Workers(threads)
        self._sizes: dict[int, int] = {}
        self._spare: dict[int, list[int]] = defaultdict(list)
        self._events = Events()
        self.relay: SideStream = SideStream(self._events)
        self._functions: dict[Any, Any] = {}
        self._transfer: list[np.ndarray] = []

    def _attribute(self, which: Any) -> int:
        return int(checked(driver.cuDeviceGetAttribute(which, self._device)))

    def free_memory(self) -> int:
        return int(checked(driver.cuMemGetInfo()))

    def allocate(self, nbytes: int) -> int:
        size = max(1 << (nbytes - 1).bit_length(), 512) if nbytes <= _KEPT_BYTES else nbytes
        if size <= _KEPT_BYTES and self._spare[size]:
            return self._spare[size].pop()
        address = int(checked(driver.cuMemAlloc(size)))
        self._sizes[address] = size
        return address

    def zeros(self, nbytes: int) -> int:
        address = self.allocate(nbytes)
        checked(driver.cuMemsetD8Async(address, 0, nbytes, 0))
        return address

    def release(self, address: int) -> None:
        size = self._sizes.get(address)
        if size is not None and size <= _KEPT_BYTES:
            self._spare[size].append(address)
        elif size is not None:
            self.synchronize()
            checked(driver.cuMemFree(address))
            del self._sizes[address]

    def staging(self, nbytes: int) -> np.ndarray:
        address = int(checked(driver.cuMemAllocHost(max(nbytes, 1))))
        memory: Any = (ctypes.c_uint8 * nbytes).from_address(address)
        weakref.finalize(memory, driver.cuMemFreeHost, address).atexit = False
        return np.frombuffer(memory, np.uint8)

    def _staged(
        self, field: Field, array: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Field]]:
        """Yield each piece of a transfer: of the array, of pinned memory, and of the field."""
        self._transfer = self._transfer or [self.staging(_TRANSFER_BYTES) for _ in range(2)]
        flat = field.channels_as_axis()
        whole = Box.at(flat.origin, flat.shape)
        for k, box in enumerate(whole.slabs(_TRANSFER_BYTES // array.itemsize)):
            part = array[box.slices(whole)]
            pinned = self._transfer[k % 2][: part.nbytes].view(field.dtype).reshape(part.shape)
            yield part, pinned, flat.window(box.start, box.shape)

    def upload(self, source: np.ndarray, target: Field) -> None:
        sent: Callable[[], None] = lambda: None  # noqa: E731
        for part, pinned, window in self._staged(target, source):
            self.workers.copier([(part, pinned)])()  # while the piece before crosses the bus
            sent()
            self.copier([(Field.over(pinned, window.origin), window)])()
            sent = self.mark()
        sent()

    def download(self, source: Field, target: np.ndarray) -> None:
        unpack: Callable[[], None] = lambda: None  # noqa: E731
        for part, pinned, window in self._staged(source, target):
            self.copier([(window, Field.over(pinned, window.origin))])()
            unpack()  # while this piece crosses the bus
            self.synchronize()
            unpack = self.workers.copier([(pinned, part)])
        unpack()

    def _constant(self, array: np.ndarray, owner: Any) -> int:
        """Put a small array on the device for as long as its owner lives."""
        address = self.allocate(array.nbytes)
        checked(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, 0))
        weakref.finalize(owner, self._spare[self._sizes[address]].append, address).atexit = False
        return address

    def _copier(self, pairs: Sequence[tuple[Field, Field]]) -> Callable[[], None]:
        table = copy_table.describe(pairs)
        blocks = copies.deal_blocks(table)
        if not blocks:
            return lambda: None
        function = self._function("copies", lambda ptx: ptx.copies_to_ptx(self._cc), counted=False)
        arguments = np.array([0, len(table), 0, 0, 0, 0], np.int64)
        arguments[0] = self._constant(table, arguments)
        return self._launcher(function, blocks, (copies.THREADS, 1), arguments)

    def _launcher(
        self, function: Any, blocks: int, threads: tuple[int, int], arguments: np.ndarray
    ) -> Callable[[], None]:
        pointers = arguments.ctypes.data + arguments.itemsize * np.arange(len(arguments))
        fixed = function, blocks, 1, 1, *threads, 1, 0, driver.CUstream(0), pointers.ctypes.data, 0

        def launch(kept: object = (arguments, pointers)) -> None:
            checked(driver.cuLaunchKernel(*fixed))

        return launch

    def _function(
        self, identity: Any, compile_: Callable[[Any], str], *, counted: bool = True
    ) -> Any:
        """Return a loaded kernel, from memory, from the disk cache or from the compiler."""
        if identity in self._functions:
            return self._functions[identity]
        version = importlib.metadata.version("numba-cuda")
        path = cache.folder() / f"{cache.name_for(identity, self._cc, version)}.cubin"
        stored = cache.read(path)
        if stored is None:
            from sparkgpu.kernel.targets.cuda import ptx

            started, text = time.perf_counter(), compile_(ptx)
            name = re.findall(r"\.entry\s+([\w$]+)", text)[0]
            stored = name.encode() + b"\n" + assemble(text, self._cc)
            cache.write_checked(path, stored)
            if counted:
                self.count_compilation(started)
        entry, _, code = stored.partition(b"\n")
        module = checked(driver.cuModuleLoadData(code))
        self._functions[identity] = checked(driver.cuModuleGetFunction(module, entry))
        return self._functions[identity]

    def prepare(self, launch: Launch) -> Callable[[int], None]:
        identity = cache.identity_of(launch)
        function = self._function(identity, lambda ptx: ptx.launch_to_ptx(launch, self._cc))
        slots, blocks = launch.packed(), launch.groups
        arguments = slots[: MOST_ARGUMENTS + 1].copy()
        if len(slots) > MOST_ARGUMENTS:
            arguments[-1] = self._constant(slots[MOST_ARGUMENTS:], arguments)
        if profile(launch.program).reduces:
            blocks = min(blocks, self._processors * _REDUCING_BLOCKS_PER_PROCESSOR)
        start = self._launcher(function, blocks, launch.threads, arguments)

        def run(step: int = 0) -> None:
            arguments[0] = step
            start()

        return run

    def launch_plain(
        self,
        identity: Any,
        to_ptx: Callable[[tuple[int, int]], str],
        blocks: int,
        threads: int,
        words: Sequence[int],
    ) -> None:
        """Run a kernel written for numba.cuda itself, whose arguments are all 64 bits wide."""
        function = self._function(identity, lambda _: to_ptx(self._cc))
        self._launcher(function, blocks, (threads, 1), np.array(words, np.int64))()

    def mark(self) -> Callable[[], None]:
        return self._events.mark(0)

    def synchronize(self) -> None:
        checked(driver.cuCtxSynchronize())

    def close(self) -> None:
        self.workers.close()
        driver.cuCtxSynchronize()
        self.relay.close()
        self._transfer, self._spare = [], defaultdict(list)
        while self._sizes:
            driver.cuMemFree(self._sizes.popitem()[0])
