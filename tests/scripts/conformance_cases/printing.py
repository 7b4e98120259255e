"""`Display`, against `str`. NumPy has no `bf16` to print."""

import numpy as np

from .suite import ALL, INF, NAN, Suite, edges, make, noise, sample

VALUES = [
    [1, 2, 3],
    [0.1, -0.25, 100],
    [1 / 3, 2 / 3],
    [1e-5, 1],
    [1e-4, 1e-3],
    [1, 1000],
    [1, 1001.5],
    [999, 1000],
    [1e6, 2e6],
    [1e8, 1e7 / 3],
    [1e100, 0.1],
    [206910.625, -19356.3125],
    [NAN, 1.5],
    [-INF, NAN],
    [0.0, -0.0],
    [1e-5, NAN, -1 / 3],
]
SCALARS = [0.0, -0.0, 1, 0.1, 1 / 3, 1e-4, 1e-5, 999, 1000, 1e6, 1e15, 1e16, 1.5e20, 2.0**49 + 0.25, NAN, -INF]


def add_cases(suite: Suite) -> None:
    arrays = [make(dtype, values) for dtype in ["f16", "f32", "f64"] for values in [*VALUES, *SCALARS]]
    for dtype in ALL:
        if dtype != "bf16":
            arrays += [edges(dtype), noise(dtype, (2, 3)), sample(dtype, ())]
    arrays += [sample("i32", shape) for shape in [(0,), (2, 0), (67,), (2, 1, 2, 3), (2, 2, 31), (1001,)]]
    arrays += [noise("f64", (2, 19)), make("bool", [True, True]), noise("f32", (1, 7)).spread((150, 7))]
    arrays += [sample("u8", (7, 1, 1)).spread((7, 2, 100)), make("i64", [10**17]).spread((2000,))]
    with np.printoptions(legacy=False):
        for x in arrays:
            suite.add("print", [x], [], str(x.data))
