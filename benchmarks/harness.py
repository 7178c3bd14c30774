"""What every benchmark shares: Spark, clocks, checks and the record of figures."""

from __future__ import annotations

import atexit
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

import sparkgpu as sg

T = TypeVar("T")
Case = Callable[["Bench"], None]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    """Register a benchmark under its function's name."""
    CASES[function.__name__] = function
    return function


@dataclass
class Figure:
    """One measurement. ``ratio`` is ``theirs / ours``, so that more is better."""

    work: str
    ours: float
    peer: str = ""
    theirs: float | None = None
    target: float | None = None
    unit: str = "s"
    note: str = ""

    @property
    def ratio(self) -> float | None:
        return None if self.theirs is None else self.theirs / self.ours


class Bench:
    """The setting of one benchmark.

    With ``small``, sizes shrink and the device is the CPU: that checks the scripts, and its
    figures mean nothing. Peers that need a GPU are then skipped (``if bench.gpu``).
    """

    def __init__(self, *, small: bool, gpu: bool) -> None:
        self.small, self.gpu, self.master = small, gpu, "local[*]"
        self.figures: list[Figure] = []
        self._contexts: list[sg.Context] = []

    @property
    def sc(self) -> Any:
        """A SparkContext on ``master``, which a case may set. Cases share one where they can."""
        from pyspark import SparkConf, SparkContext

        active = SparkContext._active_spark_context
        if active and active.master == self.master:
            return active
        if active:
            active.stop()
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        conf = SparkConf().setMaster(self.master).set("spark.driver.memory", "8g")
        sc = SparkContext(conf=conf.set("spark.ui.showConsoleProgress", "false"))
        sc.setLogLevel("ERROR")
        atexit.register(sc.stop)  # or a local cluster keeps replacing executors as it goes down
        return sc

    def size(self, full: T, small: T) -> T:
        """Choose between the real size and the one for a quick check."""
        return small if self.small else full

    def context(self, **options: Any) -> sg.Context:
        """Close any Context of this benchmark, and start one with the given options."""
        self.close()
        options.setdefault("device", "cuda" if self.gpu else "cpu")
        self._contexts.append(sg.Context(self.sc, **options))
        return self._contexts[-1]

    def close(self) -> None:
        """End the sidecars and empty CuPy's pool, so that a peer or the next case has the GPU."""
        while self._contexts:
            self._contexts.pop().close()
        if "cupy" in vars(self):
            self.cupy.get_default_memory_pool().free_all_blocks()

    @cached_property
    def cupy(self) -> Any:
        """CuPy, for peers."""
        import cupy

        return cupy

    def wall(self, action: Callable[[], object], repeats: int = 3, warm: bool = True) -> float:
        """Return an action's median time, after one run that compiles what it needs."""
        times = []
        for _ in range(repeats + warm):
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
        return statistics.median(times[warm:])

    def on_gpu(self, launch: Callable[[], object], passes: int = 5) -> float:
        """Return the median time of a CuPy call, from runs of several that are waited for once."""

        def batch() -> None:
            for _ in range(passes):
                launch()
            self.cupy.cuda.Device().synchronize()

        return self.wall(batch) / passes

    def copy_time(self, nbytes: int) -> float:
        """Return the time of a plain device copy, which reads and writes ``nbytes``."""
        cp = self.cupy
        source = cp.random.rand(nbytes // 4, dtype="f4")
        target = cp.empty_like(source)
        seconds = self.on_gpu(
            lambda: target.data.copy_from_device_async(source.data, source.nbytes), 20
        )
        source = target = None
        cp.get_default_memory_pool().free_all_blocks()
        return seconds

    def check(self, ours: Any, theirs: Any, tolerance: float = 1e-4) -> None:
        """Fail unless two results agree to a fraction of the peer's largest magnitude."""
        ours, theirs = (
            np.asarray(a.get() if hasattr(a, "get") else a, "f8") for a in (ours, theirs)
        )
        if ours.shape != theirs.shape:
            raise AssertionError(f"the result has shape {ours.shape}, not {theirs.shape}")
        error, scale = np.abs(ours - theirs).max(), np.abs(theirs).max()
        if not error <= tolerance * scale:
            raise AssertionError(f"the result is off by {error:.3g}, at a scale of {scale:.3g}")

    def report(
        self, work: str, ours: float, peer: str = "", theirs: float | None = None, **more: Any
    ) -> None:
        """Record a figure. ``target=`` is the least ``theirs / ours``; "at most 2x" is 0.5."""
        self.figures.append(figure := Figure(work, ours, peer, theirs, **more))
        print(figure, f"ratio {figure.ratio:.3g}" if figure.ratio else "", flush=True)
