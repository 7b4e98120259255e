"""Creation, views and assembly. Most of these only move elements, so each meets a few dtypes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .suite import ALL, FLOATS, NUMBERS, Data, Shape, Suite, edges, make, promote, sample

# The test has the same slices written with `s!`, under these names.
SLICES: dict[str, Any] = {
    "1": np.s_[1],
    "-1, -2, 0": np.s_[-1, -2, 0],
    "..., 1:-1:2, None": np.s_[..., 1:-1:2, None],
    "None, :, ::-1": np.s_[None, :, ::-1],
    "-100:100, 2:": np.s_[-100:100, 2:],
    ":, 2:1": np.s_[:, 2:1],
    "..., 100:-100:-3": np.s_[..., 100:-100:-3],
    "0, ..., 3:0:-1": np.s_[0, ..., 3:0:-1],
    ":1, 1:, 3::-2": np.s_[:1, 1:, 3::-2],
    ":, -100::-1": np.s_[:, -100::-1],
}
BOX = (2, 3, 5)

# For each op: the function, and the shapes and arguments to call it with.
MOVES: dict[str, tuple[Callable[..., Any], list[tuple[Any, ...]]]] = {
    "reshape": (np.reshape, [(BOX, [5, -1]), (BOX, [6, 1, 5]), ((), [1, 1]), ((1,), []), ((0, 3), [3, -1])]),
    "transpose": (np.swapaxes, [(BOX, 0, -1), (BOX, 1, 1), ((0, 2), 0, 1)]),
    "matrix_transpose": (np.matrix_transpose, [(BOX,), ((1, 3),)]),
    "permute": (np.transpose, [(BOX, [2, 0, -2]), ((), [])]),
    "moveaxis": (np.moveaxis, [(BOX, [0], [-1]), (BOX, [2, 0], [0, 1]), (BOX, [], [])]),
    "squeeze": (
        lambda x, axes: np.squeeze(x, axes and tuple(axes)),
        [((1, 3, 1), None), ((1, 3, 1), [-1]), ((1,), [0]), ((0, 1), None)],
    ),
    "expand_dims": (np.expand_dims, [((), 0), ((2, 3), -1), ((2, 3), 1), ((0,), -2)]),
    "flatten": (np.ravel, [(BOX,), ((),), ((2, 0),)]),
    "flip": (np.flip, [(BOX, None), (BOX, [-1, 0]), ((), None), ((0, 2), [0])]),
    "diagonal": (np.linalg.diagonal, [(BOX,), ((5, 3),), ((0, 3),), ((1, 1),)]),
    "broadcast_to": (np.broadcast_to, [((3, 1), [2, 3, 2]), ((), [3]), ((1,), [0])]),
    "contiguous": (np.copy, [(BOX,), ((3, 3),), ((),)]),
    "split": (lambda x, axis: np.split(x, 3, axis), [(BOX, 1), ((2, 6), -1), ((0,), 0)]),
    "unstack": (lambda x, axis: list(np.unstack(x, axis=axis)), [(BOX, 1), ((2,), -1), ((0, 2), 0), ((0, 2), 1)]),
    "tril": (np.tril, [(BOX, 0), ((5, 3), -1), ((3, 3), 9), ((0, 3), 0), ((3, 5), 1)]),
    "triu": (np.triu, [(BOX, 1), ((5, 3), -2), ((3, 3), 9), ((1, 1), 0)]),
    "roll": (np.roll, [(BOX, 2, -1), (BOX, -7, 1), ((3,), 3, 0), ((0,), 1, 0)]),
    "tile": (np.tile, [((2, 3), [2]), ((3,), [2, 1, 2]), ((), [3]), ((2, 3), [0, 2]), ((2,), [])]),
    "repeat": (np.repeat, [((2, 3), 2, 0), ((2, 3), 3, -1), ((3,), 0, 0), ((0,), 2, 0), ((1,), 1, 0)]),
    "pad": (
        lambda x, widths, value: np.pad(x, widths, constant_values=value),
        [((2, 3), [(1, 0), (2, 1)], 1), ((0,), [(1, 2)], 1), ((3,), [(0, 0)], 0)],
    ),
    "pad_with": (
        np.pad,
        [
            (shape, widths, mode)
            for mode in ["edge", "reflect", "wrap"]
            for shape, widths in [((2, 3), [(1, 0), (2, 1)]), ((3,), [(7, 8)]), ((1,), [(2, 2)])]
        ],
    ),
    "zeros_like": (np.zeros_like, [((2, 3),), ((),)]),
    "ones_like": (np.ones_like, [((2, 3),), ((0,),)]),
    "full_like": (np.full_like, [((2, 3), 1), ((), 0)]),
}


def add_creation(suite: Suite) -> None:
    for dtype, shape in suite.rotating([(2, 3), (), (0, 2), (5,)]):
        value = -0.0 if dtype == "f32" else 0.1 if dtype in FLOATS else 1 if dtype == "bool" else 255
        suite.add("zeros", [], [dtype, shape], make(dtype, np.zeros(shape)))
        suite.add("ones", [], [dtype, shape], make(dtype, np.ones(shape)))
        suite.add("full", [], [dtype, shape, value], make(dtype, np.full(shape, value)))
        suite.add("contiguous", [edges(dtype)], [], edges(dtype))
    for dtype, (start, end) in suite.rotating([(0, 5), (250, 256), (3, 3), (5, 2), (1, 2)], NUMBERS):
        suite.add("arange", [], [dtype, start, end], make(dtype, np.arange(start, end)))
    steps: list[tuple[str, float, float, float]] = [("i32", 5, -6, -3), ("u8", 9, -1, -2), ("i64", 0, 7, -1)]
    steps += [("i64", 2**62, 2**62 + 5, 2), ("f32", -1.0, 1.1, 0.25), ("f64", 1.0, 0.0, -0.375), ("f16", 0.0, 2.5, 1.0)]
    for dtype, *numbers in steps:
        suite.add("arange_step", [], [dtype, *numbers], make(dtype, np.arange(*numbers)))
    for dtype, (rows, columns, k) in suite.rotating([(3, 5, 1), (4, 2, -1), (0, 2, 0), (2, 2, 5)]):
        suite.add("eye_with", [], [dtype, [rows, columns], k], make(dtype, np.eye(rows, columns, k)))
    for dtype, n in [("f32", 3), ("bool", 1), ("i64", 0)]:
        suite.add("eye", [], [dtype, n], make(dtype, np.eye(n)))
    for dtype, span in suite.rotating([(0, 1, 7), (2, -3, 4), (1, 5, 1), (1, 5, 0), (2, 2, 3), (-1, 0.3, 11)], FLOATS):
        suite.add("linspace", [], [dtype, *span], make(dtype, np.linspace(*span)), ulps=1, scale=1)
    vectors = [sample("f32", (2,)), sample("i32", (3,)), sample("u8", (2,), 1)]
    for indexing in ("xy", "ij"):
        grids = np.meshgrid(*(x.data for x in vectors), indexing=indexing)
        suite.add("meshgrid", vectors, [indexing], *(make(x.dtype, g) for x, g in zip(vectors, grids, strict=True)))


def add_moves(suite: Suite) -> None:
    for at, (op, (function, variants)) in enumerate(MOVES.items()):
        for dtype, (shape, *args) in suite.rotating(variants, [ALL[(at + n) % 9] for n in range(len(variants))]):
            x = sample(dtype, shape)
            result: Data | list[Data] = function(x.data, *args)
            suite.add(op, [x], args, *(make(dtype, y) for y in (result if isinstance(result, list) else [result])))
        shape, *args = variants[0]
        if len(shape) > 1 and op not in ("split", "unstack"):
            x = sample("f32", (1, *shape[1:])).spread(shape)
            suite.add(op, [x], args, make("f32", function(x.data, *args)))
    for shapes in list[list[Shape]]([[], [(3, 1), (), (2, 1, 5)], [(1,), (2, 0)]]):
        suite.add("broadcast_shapes", [], shapes, str(list(np.broadcast_shapes(*shapes))))
    a, b = sample("f32", (3, 1)), sample("u8", (2,))
    suite.add("broadcast_arrays", [a, b], [], a.spread((3, 2)), b.spread((3, 2)))
    for dtype, (name, items) in suite.rotating(list(SLICES.items())):
        x = sample(dtype, BOX)
        suite.add("slice", [x], [name], make(dtype, x.data[items]))
        value, written = sample(dtype, np.shape(x.data[items])[-1:], 1), x.data.copy()
        written[items] = value.data
        suite.add("slice_set", [x, value], [name], make(dtype, written))
    x, value = sample("i32", (1, 3, 5)).spread(BOX), sample("f32", (1, 1, 3, 1))
    written = x.data.copy()
    written[1] = 7
    suite.add("slice_set", [x], ["1", 7], make("i32", written))
    written[1] = value.data
    suite.add("slice_set", [x, value], ["1"], make("i32", written))


def add_joins(suite: Suite) -> None:
    joins: list[tuple[list[Shape], int]] = [([(2, 3), (1, 3), (0, 3)], 0), ([(2, 1), (2, 4)], -1), ([(0,), (0,)], 0)]
    for dtype, (shapes, axis) in suite.rotating([*joins, ([(3,)], 0)]):
        parts = [sample(dtype, shape, seed) for seed, shape in enumerate(shapes)]
        suite.add("concat", parts, [axis], make(dtype, np.concat([x.data for x in parts], axis)))
    for first, second, shape, axis in [
        ("u8", "f16", (2, 3), -1),
        ("i32", "u32", (), 0),
        ("f16", "bf16", (2, 3), 1),
        ("bool", "bool", (0,), 0),
    ]:
        a, b = sample(first, shape), sample(second, shape, 1)
        suite.add("stack", [a, b], [axis], make(promote(first, second), np.stack([a.data, b.data], axis)))
    for dtype, (shape, times, axis) in suite.rotating([(BOX, 1, -1), (BOX, 2, 1), ((3,), 0, 0), ((3,), 5, 0)]):
        x = sample(dtype, shape)
        suite.add("diff", [x], [times, axis], make(dtype, np.diff(x.wide, times, axis)))
    for dtype, (counts, axis) in suite.rotating([([2, 0, 3], 1), ([2], 0), ([0, 0], 0)], ["f32", "u8", "i64"]):
        x = sample(dtype, (2, 3))
        suite.add("repeat_by", [x, make("i32", counts)], [axis], make(dtype, np.repeat(x.data, counts, axis)))


def add_cases(suite: Suite) -> None:
    add_creation(suite)
    add_moves(suite)
    add_joins(suite)
