"""How time and memory grow: with size, with blocks, with sidecars, and past the GPU's memory."""

import math
import os
import pickle
import time

import numpy as np
import psutil

from benchmarks.cases.stencils import check_corner, heat_in_numpy, heat_per_step, per_step
from benchmarks.harness import case
from benchmarks.kernels import RATE, heat, noise
from sparkgpu import vkernel
from sparkgpu.plan import make_stages, schedule

# What the model assumes of a cluster, where one machine cannot measure it.
NETWORK_BYTES_PER_SECOND = 100e9 / 8
NETWORK_LATENCY = 50e-6
STEPS = 1000
HALF_WAVE = 50


@case
def tenfold(bench):
    found = []
    for side in bench.size((640, 1379), (16, 34)):
        vc = bench.context()
        u = noise(vc, (side,) * 3).persist()
        seconds = per_step(
            bench, lambda n, u=u: [u.iterate(heat, RATE, steps=n)], bench.size(STEPS, 4)
        )
        found.append((seconds, vc.stats()["peak_device_bytes"]))
        check_corner(bench, u, u.iterate(heat, RATE, steps=2), lambda a: heat_in_numpy(a, 2), 2)
    for k, (what, unit) in enumerate([("a step of 1,000", "s"), ("peak device memory", "B")]):
        bench.report(
            f"`heat`, 1379³, {what}", found[1][k], "10 × that of 640³", 10 * found[0][k], unit=unit
        )


def planning_time(vc, array, ranks):
    """Return the time that the driver takes to plan an action for a number of sidecars."""
    start = time.perf_counter()
    pickle.dumps(make_stages(schedule([array._node], ()), {}, ranks, vc._runner.budget))
    return time.perf_counter() - start


@case
def many_blocks(bench):
    vc, shape = bench.context(), bench.size((800, 800, 640), (50, 50, 40))
    edge, times, answers = shape[0] // 50, [], []
    for chunks in (tuple(n // 2 for n in shape), edge):

        def total(chunks=chunks):
            answers.append(noise(vc, shape, chunks).iterate(heat, RATE, steps=10).sum())

        times.append(bench.wall(total))
    bench.check(answers, answers[:1] * len(answers), 0)
    bench.report("Making, 10 steps and `sum`, in 100,000 blocks", times[1], "8 blocks", times[0])
    huge = noise(vc, (50 * 256, 50 * 256, 40 * 256), 256).iterate(heat, RATE, steps=10)
    bench.report("Planning 100,000 blocks for 1,000 sidecars", planning_time(vc, huge, 1000))


def shared_gpu(bench, count, side):
    """Measure `count` sidecars on one device. Times are for a step, except the job's."""
    bench.close()
    bench.master = f"local-cluster[{count},{max(len(os.sched_getaffinity(0)) // count, 1)},1024]"
    vc = bench.context()
    tiny = noise(vc, (4, 4, 4), (1, 4, 4)).persist()
    found = {"job": bench.wall(tiny.sum, 5), "step": heat_per_step(bench, vc, side)}
    u = noise(vc, (side,) * 3, side // 2).persist()
    before = vc.stats()["halo_bytes"]
    stepped = u.iterate(heat, RATE, steps=100).persist()
    found["bytes"] = (vc.stats()["halo_bytes"] - before) / 100
    found["answer"] = (stepped * u).sum()
    if count == 2:  # arrays that are all halo give the cost of a message, and of its bytes
        thin = noise(vc, (4, 2 * side, 3 * side), (2, 2 * side, 3 * side)).persist()  # six faces
        vc._runner.fuse_steps = False
        for name, array in (("latency", tiny), ("transfer", thin)):
            seconds = per_step(bench, lambda n, a=array: [a.iterate(heat, RATE, steps=n)], 200)
            found[name] = seconds - found["job"] / 200
    return found


@case
def sidecars(bench):
    side = bench.size(1024, 32)
    runs = {count: shared_gpu(bench, count, side) for count in bench.size((1, 2, 4), (1, 2))}
    one, two, face = runs[1], runs[2], 4 * side**2
    bench.check([run["answer"] for run in runs.values()], [one["answer"]] * len(runs), 0)
    work = "`heat`, 1024³, two sidecars on one GPU"
    bench.report(
        f"{work}, a step of 1,000", two["step"], "one sidecar", one["step"], target=1 / 1.3
    )
    bench.report(
        f"{work}, halo bytes a step", two["bytes"], "two faces", 2 * face, target=1 / 1.05, unit="B"
    )

    compute = one["step"] - one["job"] / STEPS
    latency, rate = max(two["latency"], 0), 6 * face / max(two["transfer"] - two["latency"], 1e-9)
    growth, base = np.polyfit(list(runs), [run["job"] for run in runs.values()], 1)
    growth = max(growth, 0)
    for name, value, unit in [
        ("`compute`, a step at 1024³", compute, "s"),
        ("`latency`, an exchange without bytes", latency, "s"),
        ("`rate`, what a sidecar sends in a second", rate, "B"),
        ("`growth`, what each sidecar adds to a job", growth, "s"),
    ]:
        bench.report(f"Model input: {name}", value, unit=unit)

    def step_time(count, computing, sent, network):
        exchange = latency + sent / rate + network if sent else 0
        return max(computing, exchange) + (base + growth * count) / STEPS

    for count, run in runs.items():  # on one GPU, the sidecars take turns to compute
        predicted = step_time(count, compute, run["bytes"] / count, 0)
        bench.report(
            f"Model check: {count} on one GPU, a step", run["step"], "the model", predicted
        )
    for count in (8, 64, 512, 1000):
        sent = face * (3 if count == 8 else 6)  # the busiest of a cube of cubes
        predicted = step_time(
            count, compute, sent, NETWORK_LATENCY + sent / NETWORK_BYTES_PER_SECOND
        )
        work = f"Model, not measured: {count:,} GPUs with 1024³ each, a step"
        bench.report(work, predicted, "one GPU", one["step"])


@vkernel
def standing_wave(x, y, z):
    """A mode of `heat` between insulated walls, so a step only scales it."""
    value = 1.0
    for at in (x, y, z):
        value *= math.cos(math.pi * (at % (2 * HALF_WAVE) + 0.5) / HALF_WAVE)
    return value


def spilled_heat(bench, shape, limit, host_limit, steps, **options):
    vc = bench.context(memory_limit=limit, host_memory_limit=host_limit, **options)
    u = vc.from_kernel(standing_wave, shape=shape)
    stepped = u.iterate(heat, RATE, steps=steps)
    seconds = bench.wall(stepped.persist, 1, warm=False) / steps
    stats, stride = vc.stats(), min(shape) // 25 | 1
    lines = [np.cos(np.pi * (np.arange(0, n, stride) + 0.5) / HALF_WAVE) for n in shape]
    decay = (1 - 6 * RATE * (1 - np.cos(np.pi / HALF_WAVE))) ** steps
    bench.check(stepped[::stride, ::stride, ::stride].collect(), decay * math.prod(np.ix_(*lines)))
    work = f"`heat`, {'×'.join(map(str, shape))} ({u.nbytes / 1e9:.0f} GB), a step of {steps}"
    sizes = limit, stats["spilled_bytes"], stats["disk_bytes"]
    note = "{:.1f} GB on the device; {:.1f} GB spilled, {:.1f} GB of it to disk"
    return work, seconds, note.format(*(size / 1e9 for size in sizes))


@case
def beyond_memory(bench):
    """128 GB of cells, or what the host holds, on a GPU that is allowed half of them."""
    host = psutil.virtual_memory().total
    shape, limit = bench.size(((2000, 4000, 4000), 60 << 30), ((100, 100, 100), 2 << 20))
    limit = min(limit, int(0.9 * bench.cupy.cuda.Device().mem_info[0])) if bench.gpu else limit
    fitting = int(0.7 * (host + limit)) // (4 * shape[1] * shape[2])
    shape = (min(shape[0], fitting - fitting % HALF_WAVE), *shape[1:])
    work, seconds, note = spilled_heat(bench, shape, limit, int(0.7 * host), bench.size(256, 8))
    bench.report(work, seconds, note=note)


@case
def beyond_memory_cpu(bench):
    """`beyond_memory` at a quarter of each length, beside the same work with room for it."""
    shape, limit = bench.size(((500, 1000, 1000), 960 << 20), ((100, 100, 100), 2 << 20))
    steps = bench.size(64, 8)
    work, seconds, note = spilled_heat(bench, shape, limit, limit * 3 // 2, steps, device="cpu")
    _, resident, _ = spilled_heat(bench, shape, 8 * limit, 0, steps, device="cpu")
    bench.report(f"CPU {work}", seconds, "the same, not spilled", resident, note=note)
