"""Indexing, sorting, searching, and results whose shape depends on the data."""

import numpy as np

from .suite import ALL, INTEGERS, Array, Data, Shape, Suite, edges, make, promote, sample

BOX = (2, 3, 5)


def indices(turn: int, shape: Shape, length: int) -> Array:
    dtype = INTEGERS[turn % len(INTEGERS)]
    data = sample("i64", shape, turn).data
    return make(dtype, data % length if dtype.startswith("u") else data % (2 * length) - length)


def descending(x: Data, axis: int) -> Data:
    """The stable order from the largest, with NaN as the largest."""
    return np.asarray(x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis))


def add_indexing(suite: Suite) -> None:
    for turn, (dtype, (shape, axis)) in enumerate(suite.rotating([((4,), 0), ((2, 2), -1), ((), 1), ((0,), 1)])):
        x, index = sample(dtype, BOX), indices(turn, shape, BOX[axis])
        suite.add("take", [x, index], [axis], make(dtype, np.take(x.data, index.data, axis)))
    along = [((2, 3, 2), -1), ((1, 4, 5), 1), ((3, 3, 1), 0), ((2, 3, 0), 2)]
    for turn, (dtype, (shape, axis)) in enumerate(suite.rotating(along)):
        x, index = sample(dtype, BOX), indices(turn, shape, BOX[axis])
        suite.add("take_along_axis", [x, index], [axis], make(dtype, np.take_along_axis(x.data, index.data, axis)))
    for turn, (dtype, axis) in enumerate(suite.rotating([0, 1, -1], ["f32", "bf16", "u8"])):
        x, index = sample(dtype, BOX), indices(turn, tuple(np.delete(BOX, axis)), BOX[axis])
        picked = np.take_along_axis(x.data, np.expand_dims(index.data, axis), axis).squeeze(axis)
        suite.add("index_one_hot", [x, index], [axis], make(dtype, picked))
    for turn, (dtype, shape) in enumerate(suite.rotating([(5,), (), (2, 2), (0,)], ["f32", "bool", "i64", "f16"])):
        index = indices(turn, shape, 3)
        suite.add("one_hot", [index], [dtype, 3], make(dtype, np.eye(3)[index.data]))
    for turn, (dtype, (shape, axis)) in enumerate(suite.rotating([((7,), 0), ((3, 7), 1), ((2, 5), 0), ((0,), 1)])):
        x = sample(dtype, (3, 5))
        index, lengths = indices(turn, shape, x.data.shape[axis]), [3, 5]
        lengths[axis] = shape[axis % len(shape)]
        values, places, total = sample(dtype, tuple(lengths), 1), list(np.indices(lengths)), x.wide.copy()
        places[axis] = index.data if len(shape) > 1 else np.expand_dims(index.data, 1 - axis)
        np.add.at(total, tuple(places), values.wide)
        suite.add("scatter_add", [x, index, values], [axis], make(dtype, total))
    x, index = sample("f32", (1, 5)).spread((3, 5)), make("i64", [-1]).spread((2,))
    suite.add("take", [x, index], [1], make("f32", np.take(x.data, index.data, 1)))


def add_sorting(suite: Suite) -> None:
    shaped = [(sample("f32", BOX), 0), (sample("i32", BOX), 1), (sample("u8", (131,)), 0), (sample("f32", (2, 0)), 1)]
    for x, axis in [*((edges(dtype), -1) for dtype in ALL), *shaped, (sample("f32", (1, 3)).spread((2, 3)), 0)]:
        for suffix, order in [("", np.argsort(x.data, axis, kind="stable")), ("_descending", descending(x.data, axis))]:
            suite.add("argsort" + suffix, [x], [axis], make("i64", order))
            suite.add("sort" + suffix, [x], [axis], make(x.dtype, np.take_along_axis(x.data, order, axis)))
    tops = [((301,), 3, 0), (BOX, 2, 1), (BOX, 1, -1), ((5,), 5, 0), ((5,), 0, 0), ((2, 67), 2, 1)]
    inputs = [(sample(dtype, shape), k, axis) for dtype, (shape, k, axis) in suite.rotating(tops)]
    for x, k, axis in [*inputs, (edges("f32"), 11, 0)]:
        order = np.take(descending(x.data, axis), np.arange(k), axis)
        suite.add("top_k", [x], [k, axis], make(x.dtype, np.take_along_axis(x.data, order, axis)), make("i64", order))


def add_searching(suite: Suite) -> None:
    others = [(sample("f32", (0,)), sample("f32", (2,))), (sample("i32", (5,)), sample("f64", (2, 3)))]
    others += [(sample("u8", (1,)), sample("u8", ())), (sample("i64", (5,)), sample("i64", (0,)))]
    for turn, (known, x) in enumerate([*((make(d, edges(d).data[::2]), edges(d)) for d in ALL), *others]):
        dtype, ordered = promote(known.dtype, x.dtype), make(known.dtype, np.sort(known.data, kind="stable"))
        places = np.searchsorted(ordered.to(dtype).data, x.to(dtype).data, "right" if turn % 2 else "left")
        suite.add("searchsorted", [ordered, x], ["right" if turn % 2 else "left"], make("i64", places))
        suite.add("isin", [x, known], [], make("bool", np.isin(x.data, known.data)))


def add_selection(suite: Suite) -> None:
    shaped = [sample("i32", BOX), sample("f32", ()), sample("f32", (0, 2)), make("f32", [0]).spread((2, 2))]
    for turn, x in enumerate([*map(edges, ALL), *shaped, make("f32", [np.nan, -0.0, 1, np.nan, 0.0])]):
        suite.add("nonzero", [x], [], make("i64", np.argwhere(x.data)))
        mask = sample("bool", x.data.shape[-1:])
        suite.add("masked_select", [x, mask], [], make(x.dtype, x.data[np.broadcast_to(mask.data, x.data.shape)]))
        _, firsts, inverse, counts = np.unique(x.data, True, True, True, equal_nan=False)
        values, rest = make(x.dtype, x.data.ravel()[firsts]), (firsts, inverse.reshape(x.data.shape), counts)
        if turn % 2 == 0:
            suite.add("unique", [x], [], values)
        suite.add("unique_all", [x], [], values, *(make("i64", part) for part in rest))


def add_cases(suite: Suite) -> None:
    add_indexing(suite)
    add_sorting(suite)
    add_searching(suite)
    add_selection(suite)
