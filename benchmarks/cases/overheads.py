"""What surrounds the kernels: jobs, transfers and starting up."""

import statistics
import time

import numpy as np
from scipy import ndimage

import sparkgpu as sg
from benchmarks.harness import case
from benchmarks.kernels import blur, noise


@case
def trivial_action(bench):
    small = noise(bench.context(), (64, 64)).persist()
    empty = bench.sc.parallelize([0], 1).map(abs)
    small.sum(), empty.collect()
    pairs = [[bench.wall(f, 1, warm=False) for f in (small.sum, empty.collect)] for _ in range(15)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    bench.check(small.sum(), small.collect().sum(dtype="f8"))
    bench.report("`sum()` of a persisted array", ours, "an empty Spark job", theirs, target=1 / 1.2)


@case
def round_trip(bench):
    import dask.array

    vc, shape = bench.context(), bench.size((3600, 12125), (90, 130))
    image = np.random.default_rng(0).random(shape, "f4")

    def through_spark():
        return sg.ndimage.gaussian_filter(vc.parallelize(image), 2, truncate=3).collect()

    ours = bench.wall(through_spark, 7)
    expected = ndimage.gaussian_filter(image[:90, :130], 2, truncate=3)
    bench.check(through_spark()[:64, :96], expected[:64, :96])
    theirs = None
    if bench.gpu:
        from cupyx.scipy.ndimage import gaussian_filter

        cp = bench.cupy

        def through_dask(chunks):
            blocks = dask.array.from_array(image, chunks=chunks, name=False).map_blocks(cp.asarray)
            options = {"depth": 6, "boundary": "none", "meta": cp.empty((0, 0), "f4")}
            blocks = blocks.map_overlap(gaussian_filter, sigma=2, truncate=3, **options)
            return blocks.map_blocks(cp.asnumpy, meta=image[:0, :0]).compute()

        chunkings = [(1800, 3032), (450, 12125)]
        theirs = min(bench.wall(lambda c=chunks: through_dask(c), 2) for chunks in chunkings)
    work = "Gaussian, 12125×3600, NumPy array in and out"
    bench.report(work, ours, "Dask + CuPy, best of 2 chunkings", theirs, target=1)


@case
def first_result(bench):
    image = np.random.default_rng(0).random((512, 512), "f4")
    expected = ndimage.gaussian_filter(image, 2, truncate=3, mode="nearest")
    bench.sc.parallelize([0], 1).map(abs).collect()  # Spark's own start is not counted
    for state in ("empty", "warm"):
        bench.close()
        start = time.perf_counter()
        vc = bench.context()
        found = vc.parallelize(image).vmap(blur, 6, 2.0).collect()
        seconds = time.perf_counter() - start
        bench.check(found, expected)
        note = f"kernels compiled: {vc.stats()['compilations']}"
        work = f"First `blur` from a new Context, {state} disk cache"
        bench.report(work, seconds, "the limit", 6, target=1, note=note)
