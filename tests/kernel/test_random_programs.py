"""Seeded random kernels against plain Python. On a GPU they also test NVIDIA's compiler."""

import random

import numpy as np
import pytest

from tests.kernel.harness import by_plain_calls, run
from tests.kernel.kernels import kernel_of

CELLS = np.random.default_rng(3).integers(0, 50, (5, 67)).astype("i2")


def number(rng, names, depth):
    """Return an integer expression."""
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([*names, *names, str(rng.randint(-9, 9))])
    p, q, r = (number(rng, names, depth - 1) for _ in range(3))
    n = rng.choice([-7, -3, -2, 2, 3, 4, 5, 8])
    return rng.choice(
        [
            f"({p} {rng.choice('+-*&|^')} {q})",
            f"({p} {rng.choice(['*', '//', '%'])} {n})",
            f"({p} {rng.choice(['<<', '>>'])} ({q} & 3))",
            f"({p} {rng.choice(['//', '%'])} ({q} | 1))",
            f"({p} if {q} {rng.choice(['<', '<=', '=='])} {r} else {n})",
            f"{rng.choice(['min', 'max'])}({p}, abs({q}))",
            f"int(T[4 - 2 * ({p} % 3)])",
            f"int({item(rng, p)})" if "u" in names else p,
        ]
    )


def item(rng, at):
    """Return one item of the kernel's array, as one of its views names it."""
    view = rng.choice(["s[8 - 3 * (# % 3)]", "s[# % 9]", "s[::-2][# % 5]", "s[-1 - # % 9]"])
    return view.replace("#", at) if rng.random() < 0.7 else f"s[{rng.randrange(-9, 9)}]"


def statements(rng, names, count, depth):
    for _ in range(count):
        value, kind = f"{number(rng, names, 2)} % 1001", rng.randrange(6 if depth else 3)
        if kind == 0:
            yield f"{rng.choice('uw')} = {value}"
        elif kind < 3:
            yield f"{item(rng, number(rng, names, 1))} = {value}"
        else:
            loop = f"for k{depth} in range({number(rng, names, 1)} % 4, {rng.randint(0, 5)}):"
            yield f"if {value} > {number(rng, names, 1)}:" if kind == 3 else loop
            inner = names if kind == 3 else [*names, f"k{depth}"]
            yield from (" " + line for line in statements(rng, inner, 2, depth - 1))
            if kind == 5:
                yield f" if {number(rng, inner, 1)} % 3 == 0: break"


def program(seed):
    rng, names = random.Random(seed), ["v", "x", "y"]
    kind = rng.choice(["np.int32", "np.int64", "np.float32"])
    lines = [
        f"v, s = int(v), np.ones(9, {kind})",
        f"u, w = {number(rng, names, 2)} % 99, {number(rng, names, 2)} % 99",
        *statements(rng, [*names, "u", "w"], 6, 2),
        "return (u, w, *s)",
    ]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 400))]
)
def test_a_random_kernel_does_what_python_does(seed):
    body = program(seed)
    kernel = kernel_of(body)
    np.testing.assert_array_equal(run(kernel, CELLS), by_plain_calls(kernel, CELLS), body)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4"])
def test_nested_minima_and_maxima_keep_their_negations(dtype):
    kernel = kernel_of(
        "v, p, q = int(v), int(a[y, x // 2]), int(a[y // 2, x])\n"
        "return max(v, -p, q), min(v, -q, p), max(p, abs(v)), min(q, -abs(p), -v)"
    )
    cells = (CELLS - 25).astype(dtype)
    found = run(kernel, cells, halo="all")
    np.testing.assert_array_equal(found, by_plain_calls(kernel, cells))
