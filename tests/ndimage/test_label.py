"""Connected components against SciPy."""

import re

import numpy as np
import pytest
from scipy import ndimage as scipy_ndimage

import sparkgpu as sg
from sparkgpu import ndimage


def check(context, cells, structure=None, chunks=None):
    labels, count = ndimage.label(context.parallelize(cells, chunks=chunks), structure)
    wanted, wanted_count = scipy_ndimage.label(cells, structure)
    assert count == wanted_count
    np.testing.assert_array_equal(labels.collect(), wanted, strict=True)
    return count


def random_case(rng, ndim, longest):
    shape = rng.integers(1, longest + 1, ndim)
    structure = rng.random((3,) * ndim) < rng.choice([0.1, 0.3, 1])
    chunks = tuple(rng.integers(longest // 5 + 1, longest + 1, ndim))
    return rng.random(shape) < rng.uniform(0.1, 0.9), structure | np.flip(structure), chunks


@pytest.mark.parametrize(("ndim", "longest"), [(1, 40), (2, 24), (3, 10), (4, 6)])
def test_any_structure_and_chunks(tiles, rng, ndim, longest):
    for _ in range(12):
        check(tiles, *random_case(rng, ndim, longest))


def test_objects_that_meet_at_corners_only(tiles):
    assert check(tiles, np.eye(4), np.ones((3, 3)), 2) == 1
    assert check(tiles, np.eye(4)[::-1], None, 2) == 4
    assert check(tiles, np.zeros((4, 4)), None, 2) == 0


def test_many_objects_in_an_array_larger_than_memory(local, rng):
    small = local(2, memory_limit="400k", host_memory_limit="100k")
    assert check(small, rng.random((1000, 1100)) < 0.55, chunks=(100, 120)) > 40_000
    stats = small.stats()
    assert stats["disk_bytes"] > 0 and stats["peak_device_bytes"] <= 2 * 400 * 1024


def test_channels_and_output(tiles, rng):
    cells = rng.random((9, 8, 3)) < 0.5
    array, flat = tiles.parallelize(cells, chunks=4, channel_axis=2), np.zeros((3, 3, 3))
    flat[..., 1] = ndimage.generate_binary_structure(2, 1)
    labels, _ = ndimage.label(array, output="u2")
    assert (labels.channel_axis, labels.dtype) == (2, "u2")
    np.testing.assert_array_equal(labels.collect(), scipy_ndimage.label(cells, flat)[0])
    with pytest.raises(sg.ArgumentError, match="output=int8 cannot number 200 objects"):
        ndimage.label(tiles.parallelize(np.arange(400) % 2), output="i1")


def test_the_gpu_method_in_the_simulator(simulator_vc, rng):
    for ndim, longest in [(1, 90), (2, 20), (2, 20), (3, 8), (3, 8)]:
        check(simulator_vc, *random_case(rng, ndim, longest))
    check(simulator_vc, rng.random((9, 70)) < 0.6, None, (9, 70))


def test_the_gpu_method_compiles_with_the_arguments_that_it_is_given():
    pytest.importorskip("numba_cuda")
    from sparkgpu.kernel.targets.cuda.device import assemble
    from sparkgpu.ndimage._union_find import to_ptx

    ptx = to_ptx((8, 0))
    parameters = re.findall(r"\.param \.(\w+)", re.search(r"\.entry[^{]*", ptx)[0])
    assert parameters == ["u64"] * (3 * 7 + 8)
    assert ".f64" not in ptx
    assert assemble(ptx, (8, 0)).startswith(b"\x7fELF")
