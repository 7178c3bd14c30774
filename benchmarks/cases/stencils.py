"""Stencils on resident data, against a device copy, Dask + CuPy, CuPy and plain PySpark."""

import functools
import math
import time

import numpy as np
from scipy import ndimage

import sparkgpu as sg
from benchmarks.harness import case
from benchmarks.kernels import RATE, blur, heat, noise
from sparkgpu import vkernel
from sparkgpu.iterators import cube_iter
from sparkgpu.samplers import laplacian

CORNER = 24


def heat_weights():
    weights = np.zeros((3, 3, 3), "f4")
    weights[1, 1, :] = weights[1, :, 1] = weights[:, 1, 1] = RATE
    weights[1, 1, 1] = 1 - 6 * RATE
    return weights


def per_step(bench, start, steps, repeats=1):
    """Time one action of many steps, after a short one that compiles the kernel."""

    def act(count):
        results = start(count)
        results[0].persist()
        for result in results:
            result.unpersist()

    act(min(steps, 16))
    return bench.wall(lambda: act(steps), repeats, warm=False) / steps


def check_corner(bench, field, stepped, step, reach):
    """Compare the corner of a result with NumPy's, where the rest of the array cannot matter."""
    wide, kept = (np.s_[:CORNER],) * field.ndim, (np.s_[: CORNER - reach],) * field.ndim
    bench.check(stepped[kept].collect(), step(field[wide].collect().astype("f8"))[kept], 1e-5)


def heat_in_numpy(u, steps):
    for _ in range(steps):
        u = u + RATE * ndimage.laplace(u, mode="nearest")
    return u


def heat_per_step(bench, vc, side, blocks_across=2, steps=1000):
    u = noise(vc, (side,) * 3, side // blocks_across).persist()
    seconds = per_step(bench, lambda n: [u.iterate(heat, RATE, steps=n)], bench.size(steps, 20))
    check_corner(bench, u, u.iterate(heat, RATE, steps=16), lambda a: heat_in_numpy(a, 16), 16)
    u.unpersist()
    return seconds


def dask_heat(bench, side, gpu, steps=3):
    """Return the best time a step of ``map_overlap`` over some chunkings."""
    import dask.array

    if gpu:
        from cupyx.scipy.ndimage import correlate

        xp, wait = bench.cupy, bench.cupy.cuda.Device().synchronize
        cells = xp.random.rand(side, side, side, dtype="f4")
    else:
        xp, wait, correlate = np, lambda: None, ndimage.correlate
        cells = np.random.default_rng(0).random((side,) * 3, "f4")
    step = functools.partial(correlate, weights=xp.asarray(heat_weights()), mode="nearest")
    times = {}
    for chunks in [(side // 2,) * 3, (side // 8, side, side), (side // 16, side, side)]:
        start = dask.array.from_array(cells, chunks=chunks, asarray=False, name=False).persist()

        def run(u=start):
            for _ in range(steps):
                u = u.map_overlap(step, depth=1, boundary="none", meta=u._meta)
            u.persist()
            wait()

        times[chunks] = bench.wall(run, 1) / steps
    return min(times.values())


@case
def heat_volume(bench):
    side, vc = bench.size(1024, 64), bench.context()
    nbytes, work = 4 * side**3, "`heat`, 1024³, 8 blocks, a step of 1,000"
    u = noise(vc, (side,) * 3, side // 2).persist()
    before = vc.stats()
    peaks = []
    for steps in (20, 201):
        u.iterate(heat, RATE, steps=steps).persist().unpersist()
        peaks.append(vc.stats()["peak_device_bytes"] - before["device_bytes"])
    u.unpersist()
    compiling = vc.stats()["compile_seconds"] - before["compile_seconds"]
    ours = heat_per_step(bench, vc, side)
    many = heat_per_step(bench, vc, side, 8)
    vc._runner.fuse_steps = False
    unfused = heat_per_step(bench, vc, side)
    bench.close()
    bench.report("Compiling `heat`", compiling)
    note = f"{peaks[1] / nbytes:.3f}× after 201 steps, {peaks[0] / nbytes:.3f}× after 20"
    memory = {"target": 1 / 2.2, "unit": "B", "note": note}
    bench.report(
        "Device memory for `heat`, on top of its input", peaks[1], "the array", nbytes, **memory
    )
    bench.report("`heat`, 1024³, 512 blocks", many, "8 blocks", ours, target=1 / 1.5)
    if bench.gpu:
        copy = bench.copy_time(nbytes)
        bench.report(work, ours, "a device copy", copy, target=1, note="two steps a pass")
        bench.report(f"{work}, one step a pass", unfused, "a device copy", copy, target=0.7)
    bench.report(work, ours, "Dask + CuPy", dask_heat(bench, side, bench.gpu), target=12)


@case
def heat_pyspark(bench):
    side, count = bench.size((512, 16), (64, 4))
    ours = heat_per_step(bench, bench.context(), side)
    bench.close()

    def slab(k):
        return k, np.random.default_rng(k).random((side // count, side, side), "f4")

    def shared(record):
        k, cells = record
        yield k, (0, cells)
        yield (k - 1, (1, cells[:1])) if k else (k, (-1, cells[:1]))
        yield (k + 1, (-1, cells[-1:])) if k + 1 < count else (k, (1, cells[-1:]))

    def stepped(parts):
        u = np.concatenate([cells for _, cells in sorted(parts, key=lambda part: part[0])])
        u, i = np.pad(u, ((0, 0), (1, 1), (1, 1)), "edge"), np.s_[1:-1]
        around = (
            u[2:, i, i] + u[:-2, i, i] + u[i, 2:, i] + u[i, :-2, i] + u[i, i, 2:] + u[i, i, :-2]
        )
        return u[i, i, i] * np.float32(1 - 6 * RATE) + np.float32(RATE) * around

    slabs, times = bench.sc.parallelize(range(count), count).map(slab).cache(), []
    slabs.count()
    for _ in range(3):
        start = time.perf_counter()
        following = slabs.flatMap(shared).groupByKey(count, int).mapValues(stepped).cache()
        following.count()
        times.append(time.perf_counter() - start)
        slabs.unpersist()
        slabs = following
    found = slabs.map(lambda record: record[1][:8, :8, :8]).first()
    slabs.unpersist()
    bench.check(found, heat_in_numpy(slab(0)[1][:16, :16, :16], 3)[:8, :8, :8])
    bench.report(
        "`heat`, 512³, a step of 1,000", ours, "PySpark, shuffled halos", min(times), target=1000
    )


@vkernel
def fourth_order(u, x, y, z, rate):
    total = -7.5 * u[z, y, x]
    for d, weight in ((1, 4 / 3), (2, -1 / 12)):
        total += weight * (u[z, y, x - d] + u[z, y, x + d] + u[z, y - d, x] + u[z, y + d, x])
        total += weight * (u[z - d, y, x] + u[z + d, y, x])
    return u[z, y, x] + rate * total


@vkernel
def box_mean(u, x, y, z):
    return sum(u[k, j, i] for i, j, k in cube_iter(x, y, z, 1)) / 27


@vkernel
def edge_preserving(u, x, y, rate):
    flow = 0.0
    for px, py in ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)):
        gap = u[py, px] - u[y, x]
        flow += gap / (1 + gap * gap)
    return u[y, x] + rate * flow


@vkernel
def reacting(u, v, x, y):
    made = u[y, x] * v[y, x] ** 2
    return (
        u[y, x] + 0.16 * laplacian(u, x, y) - made + 0.035 * (1 - u[y, x]),
        v[y, x] + 0.08 * laplacian(v, x, y) + made - 0.095 * v[y, x],
    )


@case
def other_stencils(bench):
    vc, side = bench.context(), bench.size(768, 32)
    cube, odd, plane = (side,) * 3, (side - 7, side + 5, side - 1), (bench.size(20480, 64),) * 2
    works = [
        ("Radius 2, 768³", fourth_order, cube, 1, (0.05,), "nearest"),
        ("27 points, 768³", box_mean, cube, 1, (), "nearest"),
        ("Nonlinear diffusion, 20480²", edge_preserving, plane, 1, (0.2,), "nearest"),
        ("Two fields (Gray-Scott), 20480²", reacting, plane, 2, (), "nearest"),
        ("`heat`, 761×773×767", heat, odd, 1, (RATE,), "nearest"),
        ("`heat`, 768³, `wrap`", heat, cube, 1, (RATE,), "wrap"),
    ]
    per_byte = bench.copy_time(4 * side**3) / (4 * side**3) if bench.gpu else None
    for name, kernel, shape, count, args, mode in works:
        chunks = tuple(-(-n // 2) for n in shape)
        fields = [(0.5 * noise(vc, shape, chunks, seed)).persist() for seed in range(count)]

        def start(steps, kernel=kernel, fields=fields, args=args, mode=mode):
            return sg.simulate(kernel, fields, *args, steps=steps, mode=mode).fields

        ours = per_step(bench, start, bench.size(1000, 4))
        # Plain Python checks the cell at the corner where the blocks meet.
        around = tuple(slice(n - 2, n + 3) for n in chunks)
        expected = kernel(*(f[around].collect() for f in fields), *[2] * len(shape), *args)
        bench.check(start(1)[0][around].collect()[(2,) * len(shape)], np.ravel(expected)[0])
        copy = per_byte and per_byte * 4 * count * math.prod(shape)
        bench.report(f"{name}, a step of 1,000", ours, "a device copy", copy, target=0.6)
        for field in fields:
            field.unpersist()


@vkernel
def blur_by_ranges(image, x, y, radius, sigma):
    total = norm = 0.0
    for j in range(-radius, radius + 1):
        for i in range(-radius, radius + 1):
            weight = math.exp(-(i * i + j * j) / (2 * sigma**2))
            total += weight * image[y + j, x + i]
            norm += weight
    return total / norm


@case
def blur_image(bench):
    vc, shape = bench.context(), bench.size((3600, 12125), (90, 130))
    image = noise(vc, shape).persist()
    cells = image.collect()
    for name, kernel, radius, passes, target in [
        ("`blur`, 13×13", blur, 6, 1000, 6),
        ("`blur` by `range` loops, 13×13", blur_by_ranges, 6, 1000, 1),
        ("`blur`, 41×41", blur, 20, 100, 1),
        ("`blur` by `range` loops, 41×41", blur_by_ranges, 20, 100, 1),
    ]:
        sigma, before = radius / 3, vc.stats()["compile_seconds"]

        def start(steps, kernel=kernel, radius=radius, sigma=sigma):
            return [image.iterate(kernel, radius, sigma, steps=steps)]

        ours = per_step(bench, start, bench.size(passes, 2))
        note = f"compiled in {vc.stats()['compile_seconds'] - before:.1f} s"
        expected = ndimage.gaussian_filter(cells[:90, :130], sigma, radius=radius, mode="nearest")
        bench.check(image.vmap(kernel, radius, sigma)[:64, :96].collect(), expected[:64, :96])
        theirs = None
        if bench.gpu:
            from cupyx.scipy.ndimage import correlate

            line = np.exp(-(np.arange(-radius, radius + 1) ** 2) / (2 * sigma**2))
            weights = bench.cupy.asarray(np.outer(line, line) / line.sum() ** 2, "f4")
            source = bench.cupy.asarray(cells)
            peer = functools.partial(correlate, source, weights, source.copy(), mode="nearest")
            theirs = bench.on_gpu(peer, 2)
        work = f"{name}, 12125×3600, a pass of {passes:,}"
        bench.report(work, ours, "CuPy `correlate`", theirs, target=target, note=note)


@case
def heat_cpu(bench):
    import numba

    @numba.njit(parallel=True, fastmath={"contract"})
    def by_hand(u, out, rate):
        n = len(u)
        for z in numba.prange(n):
            for y in range(n):
                row, to = u[z, y], out[z, y]
                north, south = u[z, max(y - 1, 0)], u[z, min(y + 1, n - 1)]
                below, above = u[max(z - 1, 0), y], u[min(z + 1, n - 1), y]
                six = np.float32(6)
                for k in range(n - 2):
                    around = north[k + 1] + south[k + 1] + below[k + 1] + above[k + 1]
                    to[k + 1] = row[k + 1] + rate * (
                        row[k] + row[k + 2] + around - six * row[k + 1]
                    )
                for x, inner in ((0, 1), (n - 1, n - 2)):
                    around = north[x] + south[x] + below[x] + above[x]
                    to[x] = row[x] + rate * (row[x] + row[inner] + around - six * row[x])

    side, steps = bench.size((320, 1000), (32, 4))
    ours = heat_per_step(bench, bench.context(device="cpu"), side, steps=steps)
    bench.close()
    first = np.random.default_rng(0).random((side,) * 3, "f4")
    second = np.empty_like(first)
    by_hand(first, second, np.float32(RATE))
    bench.check(second[:8, :8, :8], heat_in_numpy(first[:9, :9, :9], 1)[:8, :8, :8])

    def hundred():
        for _ in range(50):
            by_hand(first, second, np.float32(RATE))
            by_hand(second, first, np.float32(RATE))

    work = "CPU `heat`, 320³, a step of 1,000"
    bench.report(
        work, ours, "a parallel Numba loop", bench.wall(hundred, warm=False) / 100, target=0.8
    )
    bench.report(work, ours, "Dask + SciPy", dask_heat(bench, side, False), target=5)
