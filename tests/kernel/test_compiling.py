"""What compiles again and what does not, and the three targets side by side."""

import os
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

from benchmarks.kernels import blur
from sparkgpu import vkernel
from sparkgpu.kernel import Field, open_device
from sparkgpu.kernel.targets import copy_table
from sparkgpu.kernel.targets.cuda import copies
from tests.kernel.harness import device, run

IMAGE = np.random.default_rng(7).random((9, 150), "f4")


def test_new_values_shapes_and_closures_compile_nothing():
    def scaled(factor):
        return vkernel(lambda a, x, y, t: a[y, x] * factor + t)

    run(blur, IMAGE, 2, 1.0), run(scaled(0.5), IMAGE, 0)
    before = device().compilations
    for k in range(1, 9):
        image = IMAGE[:, k:]
        expected = ndimage.gaussian_filter(image, k / 3, radius=2, mode="nearest")
        np.testing.assert_allclose(run(blur, image, 2, k / 3), expected, atol=1e-6)
        np.testing.assert_allclose(run(scaled(k / 7), image, k), image * k / 7 + k, rtol=1e-6)
    assert device().compilations == before


def test_a_radius_that_keeps_changing_stops_compiling():
    before = device().compilations
    for radius in [*range(9), 20]:
        expected = ndimage.gaussian_filter(IMAGE, 4.0, radius=radius, mode="nearest")
        np.testing.assert_allclose(run(blur, IMAGE, radius, 4.0, halo=20), expected, atol=3e-6)
    assert device().compilations - before <= 5


def test_the_disk_cache_serves_a_new_device_and_survives_damage(tmp_path, monkeypatch):
    from sparkgpu.kernel.targets import cache

    monkeypatch.setattr(cache, "folder", lambda: tmp_path)

    def compilations():
        fresh = open_device(device().kind, 1)
        np.testing.assert_array_equal(run(lambda a, x, y: -a[y, x], IMAGE, on=fresh), -IMAGE)
        fresh.close()
        return fresh.compilations

    assert [compilations(), compilations()] == [1, 0]
    for path in [*tmp_path.rglob("*.nbc"), *tmp_path.rglob("*.cubin")]:
        path.write_bytes(path.read_bytes()[:100])
    assert compilations() == 1


def test_the_simulator_passes_the_tests_of_meaning():
    folder = os.path.dirname(__file__)
    files = [
        f"{folder}/test_{name}.py" for name in ("language", "numbers", "samplers", "reductions")
    ]
    slow = "distribution or far_from or place_in or long_loop or whole_range or coordinates"
    settings = {"NUMBA_ENABLE_CUDASIM": "1", "SPARKGPU_TEST_DEVICE": "cuda"}
    command = [sys.executable, "-m", "pytest", "-q", "-k", f"not ({slow})", *files]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


class Memory:
    """What a null pointer to one unit size is to the copy kernel."""

    def __init__(self, size):
        self.dtype = np.dtype(f"u{size}")

    def cell(self, index):
        return Field(int(index) * self.dtype.itemsize, self.dtype, None, (0,), (1,), (1,)).numpy()

    def __getitem__(self, index):
        return self.cell(index)[0]

    def __setitem__(self, index, value):
        self.cell(index)[0] = value


@pytest.mark.parametrize("seed", range(6))
def test_the_gpus_copy_kernel_copies_any_strides(seed):
    rng = np.random.default_rng(seed)
    pairs = []
    for dtype in ("u1", "f4", "c16"):
        source = rng.integers(1, 99, rng.integers(1, 5, rng.integers(1, 7))).astype(dtype)
        source = source[tuple(slice(None, None, rng.choice([1, 1, -1, 2])) for _ in source.shape)]
        source = source.transpose(rng.permutation(source.ndim)) if seed % 2 else source
        pairs.append(
            (source, np.zeros([n + 1 for n in source.shape], dtype)[(np.s_[1:],) * source.ndim])
        )
    table = copy_table.describe([[Field.over(a, (0,) * a.ndim) for a in pair] for pair in pairs])
    blocks = copies.deal_blocks(table)
    cuda = type("Indices", (), {"blockIdx": type("B", (), {}), "threadIdx": type("T", (), {})})
    kernel = copies.make_kernel(cuda)
    for cuda.blockIdx.x, cuda.threadIdx.x in np.ndindex(blocks, copies.THREADS):
        kernel(table.ravel(), len(table), *map(Memory, (1, 2, 4, 8)))
    for source, target in pairs:
        np.testing.assert_array_equal(target, source)


def test_a_rolled_loop_stays_a_loop():
    from sparkgpu.kernel.primitives import rolled
    from sparkgpu.kernel.targets.lanes import profile
    from tests.kernel.harness import Cells, bound, run_call

    def ahead(data, x):
        return sum(data[x + k] for k in rolled(3))

    call, arrays = bound(ahead, Cells(np.arange(4)))
    assert len(profile(call.program).loops) == 1
    assert run_call(call, arrays).tolist() == [3, 6, 8, 9]
