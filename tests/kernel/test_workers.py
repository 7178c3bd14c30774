"""The host's threads: shared copies, failures, and launches that are cut anywhere."""

import gc
import subprocess
import sys
import threading
import time
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
from scipy import ndimage

from sparkgpu import vkernel
from sparkgpu.kernel.targets import cpu, launch, workers
from sparkgpu.kernel.targets.workers import Workers
from tests.harness import LocalContext


@pytest.fixture
def pool():
    pool = Workers(3)
    yield pool
    pool.close()


def test_shared_copies_of_any_strides_equal_numpy(pool, monkeypatch):
    monkeypatch.setattr(workers, "_SHARE_BYTES", 1)
    rng = np.random.default_rng(0)
    for _ in range(300):
        pairs, expected, wholes = [], [], []
        for _ in range(rng.integers(1, 4)):
            dtype = rng.choice(["u1", "i2", "f4", "f8", "c16"])
            shape = tuple(rng.choice([0, 1, 2, 3, 5, 8], rng.integers(0, 6)))
            shape += (90,) * rng.integers(2)
            index = (*(slice(None, None, rng.choice([1, 1, -1, 2, 7])) for _ in shape), ...)
            wholes.append(np.zeros(shape, dtype))
            target = wholes[-1][index]
            sizes = [n if rng.random() < 0.8 else 1 for n in target.shape]
            source = np.array(rng.integers(1, 99, sizes), dtype, order=rng.choice(["C", "F"]))
            pairs.append((np.broadcast_to(source, target.shape), target))
            expected.append(np.zeros(shape, dtype))
            expected[-1][index] = source
        pool.copier(pairs)()
        for whole, wanted in zip(wholes, expected, strict=True):
            np.testing.assert_array_equal(whole, wanted)


@pytest.mark.parametrize("dtype", [[("a", ">f4")], [("pad", "u1"), ("a", "f4")]])
def test_a_large_copy_from_swapped_or_unaligned_cells(pool, dtype):
    source, target = np.zeros(1 << 20, dtype)["a"], np.zeros(1 << 20, "f4")
    source[:] = np.arange(len(source))
    pool.copier([(source, target)])()
    np.testing.assert_array_equal(target, source)


def test_a_strided_face_costs_its_cache_lines():
    volume = np.empty((50, 60, 70), "f4")
    assert workers._touched(volume) == volume.nbytes
    assert workers._touched(volume[:, :, :1]) == 50 * 60 * 64
    assert workers._touched(volume[::-1, 0]) == 50 * 70 * 4


def test_every_thread_works_and_a_task_may_use_the_pool(pool):
    together, seen = threading.Barrier(3, timeout=60), []

    def task(item):
        together.wait()
        pool.run(seen.append, [item, item + 3])

    pool.run(task, range(3))
    assert sorted(seen) == list(range(6))


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_failure_waits_for_the_items_in_hand_and_starts_no_more(pool, monkeypatch, failing):
    together, started, ended = threading.Barrier(3, timeout=60), [], []
    monkeypatch.setattr(pool, "perform", Mock(wraps=pool.perform))

    def task(item):
        started.append(item)
        if item >= 3:
            return
        together.wait()
        if item == failing:
            raise KeyError(item)
        (job,) = pool.perform.call_args.args
        while job[workers._TAKEN] < job[workers._COUNT]:  # until the failed thread skips the rest
            time.sleep(0.001)
        ended.append(item)

    with pytest.raises(KeyError):
        pool.run(task, range(100))
    assert sorted(started) == sorted([*ended, failing]) == [0, 1, 2]


def test_jobs_in_quick_succession_do_each_piece_once(pool):
    for count in np.random.default_rng(2).integers(0, 6, 2000):
        seen = []
        pool.run(seen.append, range(count))
        assert sorted(seen) == list(range(count))


def test_a_task_is_freed_without_a_collection(pool):
    cells = np.zeros(3)
    alive = weakref.ref(cells)
    gc.disable()
    try:
        pool.run(cells.fill, range(4))
        del cells
        assert alive() is None
    finally:
        gc.enable()


FIRST_USE = """
from concurrent.futures import ThreadPoolExecutor
from sparkgpu.kernel.targets.workers import Workers

def count(_):
    pool, seen = Workers(2), []
    for _ in range(50):
        pool.run(seen.append, range(4))
    pool.close()
    return len(seen)

print(sum(ThreadPoolExecutor(4).map(count, range(4))))
"""


def test_several_threads_may_be_the_first_to_use_a_pool():
    assert subprocess.check_output([sys.executable, "-c", FIRST_USE], text=True) == "800\n"


@vkernel
def smooth(u, x):
    return u[x - 1] + 2 * u[x] + u[x + 1]


@pytest.mark.parametrize("shape", [(9000,), (7, 4200), (3, 37, 4100), (5, 53, 20), (2, 3, 19, 30)])
def test_a_launch_may_be_cut_at_any_group(shape, monkeypatch):
    monkeypatch.setattr(cpu, "_SHARED_WORK", 7)
    monkeypatch.setitem(launch._BAND_CELLS, "cpu", 1)
    cells = np.random.default_rng(1).integers(0, 99, shape).astype("f4")
    with LocalContext(1) as vc:
        found = vc.parallelize(cells, chunks=shape).vmap(smooth).collect()
    np.testing.assert_array_equal(found, ndimage.correlate1d(cells, [1, 2, 1], mode="nearest"))
