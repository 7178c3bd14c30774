"""Every shipped device function compiles for a GPU, and float32 kernels stay in float32."""

import re

import numpy as np
import pytest

import sparkgpu as sg
from benchmarks.kernels import blur
from sparkgpu import samplers
from sparkgpu.iterators import cube_iter, line_iter
from sparkgpu.kernel import Reduce
from sparkgpu.kernel.offline import planned, to_ptx
from sparkgpu.testing import check_compiles
from tests.kernel import test_language
from tests.kernel.harness import Cells, bound
from tests.kernel.kernels import kernel_of

pytest.importorskip("numba_cuda")

IMAGE, VOLUME = np.zeros((8, 128), "f4"), np.zeros((8, 8, 128), "f4")


@pytest.mark.parametrize("name", [name for name in samplers.__all__ if name != "laplacian"])
def test_samplers(name):
    sampler, ndim = getattr(samplers, name), int(name[-2])
    kernel = [
        lambda a, x: sampler(a, x + a[x]),
        lambda a, x, y: sampler(a, x + a[y, x], y / 3),
        lambda a, x, y, z: sampler(a, x + a[z, y, x], y / 3, z - 0.5),
    ][ndim - 1]
    assert ".f64" not in check_compiles(kernel, VOLUME[(0,) * (3 - ndim)])


def test_iterators_and_random_numbers():
    def kernel(a, x, y, z):
        total = sum(samplers.laplacian(a, p) for p in cube_iter(x, y, z, 1))
        for p in line_iter((x, y, z), (0, 0, 0), 0.5):
            total += samplers.linear_query_3d(a, p)
        return total + sg.random.uniform(1, x) + round(total) + total**x

    assert ".f64" not in check_compiles(kernel, VOLUME)
    assert ".entry" in check_compiles(lambda x, seed: sg.random.normal(seed, x), 1)
    assert ".entry" in check_compiles(lambda rows, x: (x % 2, rows[x]), np.zeros((9, 3), "f4"))


def test_a_stencil_is_unrolled_with_wide_shared_loads_and_no_checks():
    ptx = check_compiles(blur, IMAGE, 6, 2.0)
    assert not re.search(r"\.f64|ex2|atom|\.local", ptx)
    assert ptx.count("fma.rn.f32") == 16 * 13 * 13 + (2 + 16 * 2)  # the rest divide by the norm
    assert ptx.count("ld.global.nc.v4.f32") == ptx.count("ld.global") <= 80


def test_nothing_is_left_for_the_assembler_to_fuse():
    ptx = check_compiles(lambda a, x, y: a[y, x] * a[y, x - 1] - a[y, x + 1] * 3, IMAGE)
    assert set(re.findall(r"(?:mul|fma)[.a-z]*\.f32", ptx)) == {"mul.rn.f32"}


@pytest.mark.parametrize(
    "name", ["collatz", "scratch", "tables", "floats", "functions", "mandelbrot"]
)
def test_the_language(name):
    assert ".entry" in check_compiles(getattr(test_language, name), IMAGE)


@pytest.mark.parametrize("dtype", ["?", "u1", "u8", "f2", "f8", "c8"])
def test_dtypes_and_reductions(dtype):
    cells = Cells(np.zeros((8, 128, 3), dtype), True)
    call, _ = bound(lambda a, x, y: a[y, x + 1] / 3, cells)
    assert "st.global.v" in to_ptx(planned(call, np.dtype(dtype)))
    call, _ = bound(lambda a, x, y: (x % 3, a[y, x, 0]), cells, reduce=Reduce("sum", 3))
    assert re.search("atom|red", to_ptx(planned(call)))


def test_an_item_is_read_again_after_a_store_whose_index_counts_down():
    kernel = kernel_of("s = np.zeros(6)\ns[1] = v\ns[5 - 2 * (x % 3)] = 9\nreturn s[1]")
    assert "ld.local" in check_compiles(kernel, IMAGE)


@pytest.mark.parametrize("bits", [16, 32])
def test_only_what_may_be_a_negation_is_hidden_from_a_maximum(bits):
    from sparkgpu.kernel.targets.cuda.negations import hide_negations

    plain = "ld.global.u32 %r1, [%rd1]; add.s32 %r2, %r1, 3; max.s32 %r3, %r1, %r2;"
    negated = f"mov.b{bits} %r5, %r4; min.s{bits} %r6, %r1, %r5; sub.s{bits} %r4, 0, %r2;"
    found = hide_negations(plain + negated)
    assert found.startswith(plain)
    assert f"add.s{bits} sum1, %r5, zero; min.s{bits} %r6, %r1, sum1;" in found
    assert "%ctaid.z" in hide_negations(plain.replace("global", "local"))


def test_a_maximum_with_a_negation_is_guarded_and_assembles():
    from sparkgpu.kernel.targets.cuda import device

    ptx = check_compiles(kernel_of("return max(max(v, -a[y, x - 1]), x)"), IMAGE.astype("i2"))
    assert "%ctaid.z" in ptx
    assert device.assemble(ptx, (9, 0)).startswith(b"\x7fELF")


def test_the_copy_kernel():
    from sparkgpu.kernel.targets.cuda import device, ptx

    assert device.assemble(ptx.copies_to_ptx((8, 0)), (8, 0)).startswith(b"\x7fELF")


def test_a_check_works_under_the_simulator_and_names_a_bad_line(monkeypatch):
    monkeypatch.setenv("NUMBA_ENABLE_CUDASIM", "1")
    assert ".entry" in check_compiles(blur, np.zeros((8, 8, 3), "u1"), 3, 4, 1, 2.0)
    with pytest.raises(sg.KernelError, match="line"):
        check_compiles(lambda a, x, y: open(a), IMAGE)  # noqa: SIM115
