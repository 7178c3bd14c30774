"""Float32 division gives NumPy's bits, whichever instructions a target uses for it."""

import numpy as np
import pytest

from sparkgpu.kernel import open_device
from sparkgpu.kernel.targets import cpu
from sparkgpu.kernel.targets.cuda import division
from sparkgpu.kernel.targets.llvm.numbers import F32, I32
from sparkgpu.testing import check_compiles
from tests.kernel.harness import Cells, run
from tests.kernel.kernels import kernel_of

SPECIAL = np.array([0, np.inf, np.nan, 1e-45, 1.1754944e-38, 3.4028235e38, 1, 2 - 2**-23], "f4")


def operands():
    """Return dividends and divisors. Neighbours are alike, since a GPU tests them together."""
    rng, shape = np.random.default_rng(0), (4096, 128)
    exponents = rng.integers(0, 255, (2, shape[0] // 4, 1), "u4").repeat(4, 1)
    cells = (rng.integers(0, 2**32, (2, *shape), "u4") & 0x807FFFFF | exponents << 23).view("f4")
    cells[0, ::2, ::3] *= 0
    signed = np.r_[SPECIAL, -SPECIAL]
    cells[:, : len(signed) ** 2] = np.reshape(np.meshgrid(signed, signed), (2, -1, 1))
    return cells


def assert_divided(found, a, b):
    with np.errstate(all="ignore"):
        expected = a / b
    bits = (np.where(np.isnan(q), np.float32(np.nan), q).view("u4") for q in (found, expected))
    np.testing.assert_array_equal(*bits)


def test_cells_by_cells_by_an_argument_and_by_constants():
    a, b = operands()
    assert_divided(run(lambda p, q, x, y: p[y, x] / q[y, x], a, Cells(b)), a, b)
    for divisor in (-3.0, 2 - 2**-23, 1e-40, 1e30, 0.0):
        found = run(lambda p, x, y, by: p[y, x] / by, a, divisor)
        assert_divided(found, a, np.float32(divisor))
    constants = (27, -0.1, 2 - 2**-23, 1e-40, 0)
    found = run(kernel_of("return " + ", ".join(f"v / {c!r}" for c in constants)), a)
    assert_divided(found, a[..., None], np.array(constants, "f4"))


def test_the_gpu_method_on_the_cpu(monkeypatch, tmp_path):
    written = []

    def quotients(numbers, pairs):
        ir = numbers.ir

        def flushed(value):
            tiny = ir.fcmp_ordered("<", numbers.real("fabs", [value]), F32(2.0**-126))
            return ir.select(tiny, ir.fmul(value, F32(0)), value)

        def assembly(text, constraints, kind, values):
            written.append(text)
            if text.startswith("rcp.approx.ftz"):
                return flushed(ir.fdiv(F32(1), flushed(values[0])))
            quotient, estimate = (ir.bitcast(value, I32) for value in values)
            return ir.bitcast(ir.or_(quotient, ir.and_(estimate, I32(-(2**31)))), F32)

        return division.quotients(numbers, assembly, pairs)

    monkeypatch.setattr(cpu._CpuNumbers, "quotients", quotients)
    monkeypatch.setenv("SPARKGPU_CACHE_DIR", str(tmp_path))
    a, b = operands()
    found = run(lambda q, p, x, y: p[y, x] / q[y, x], b, Cells(a), on=open_device("cpu", 1))
    assert written
    assert_divided(found, a, b)


def test_lanes_divide_together_on_a_gpu():
    pytest.importorskip("numba_cuda")
    from sparkgpu.kernel.targets.cuda.device import assemble

    ptx = check_compiles(lambda a, x, y: a[y, x] / a[y + 1, x], np.zeros((8, 128), "f4"))
    assert ptx.count("rcp.approx") == ptx.count("div.rn") == 16
    assert assemble(ptx, (9, 0)).startswith(b"\x7fELF")
