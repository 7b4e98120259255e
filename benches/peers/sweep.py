"""Reads `latens-benches --sweep` on standard input, runs the same ops in PyTorch, and compares.

It prints each op's worst ratio of our time to PyTorch's, and every case over 2. It fails if a checksum differs.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from libraries import Array

COUNT, CALLS = 2**24, 10


@dataclass
class Inputs:
    x: Array
    y: Array
    index: Array
    picks: Array
    mask: Array
    axis: int


def hashed(shape: tuple[int, ...], seed: int) -> Array:
    x = torch.arange(COUNT, device="cuda") + (seed << 24)
    for _ in range(3):
        x = ((x >> 15) ^ x) * 0x2C1B3C6D & 0xFFFFFFFF
    return (x >> 8).reshape(shape)


def inputs(shape: tuple[int, ...], axis: int) -> Inputs:
    x, y, coin = ((hashed(shape, seed) | 1) / COUNT for seed in (1, 2, 4))
    index = hashed(shape, 3) % shape[axis]
    return Inputs(x, y, index, index.flatten()[: shape[axis]].clone(), coin < 0.5, axis)


def layer_norm(i: Inputs) -> Array:
    return F.layer_norm(i.x.movedim(i.axis, -1), [i.x.shape[i.axis]]).movedim(-1, i.axis)


def repeatable_scatter_add(i: Inputs) -> Array:
    """Ours gives the same bits on every run, which PyTorch's does only when asked to."""
    torch.use_deterministic_algorithms(True)
    try:
        return i.x.scatter_add(i.axis, i.index, i.y)
    finally:
        torch.use_deterministic_algorithms(False)


BINARY = "add div maximum minimum lt eq atan2 hypot copysign pow logaddexp nextafter logical_and".split()
ALONG = "sum prod mean any all count_nonzero argmax argmin cumsum cumprod softmax log_softmax logsumexp".split()
SPECIAL: dict[str, Callable[[Inputs], Array]] = {
    "gelu": lambda i: F.gelu(i.x),
    "floor_div": lambda i: i.x // i.y,
    "rem": lambda i: i.x % i.y,
    "cast": lambda i: i.x.half(),
    "clip": lambda i: i.x.clip(0.25, 0.75),
    "select": lambda i: torch.where(i.mask, i.x, i.y),
    "isclose": lambda i: i.x.isclose(i.y, 0.1, 0.1),
    "tril": lambda i: i.x.view(4096, 4096).tril(),
    "one_hot": lambda i: F.one_hot(i.index[: COUNT // 16] % 16, 16),
    "masked_select": lambda i: i.x.masked_select(i.mask),
    "searchsorted": lambda i: torch.searchsorted(torch.linspace(0, 1, 2**20, device="cuda"), i.y),
    "isin": lambda i: torch.isin(i.index, i.index[:4096]),
    "max": lambda i: i.x.amax(i.axis),
    "min": lambda i: i.x.amin(i.axis),
    "var": lambda i: i.x.var(i.axis, correction=0),
    "std": lambda i: i.x.std(i.axis, correction=0),
    "norm": lambda i: torch.linalg.vector_norm(i.x, dim=i.axis),
    "sort": lambda i: i.x.sort(dim=i.axis, stable=True)[0],
    "argsort": lambda i: i.x.argsort(dim=i.axis, stable=True),
    "layer_norm": layer_norm,
    "vecdot": lambda i: torch.linalg.vecdot(i.x, i.y, dim=i.axis),
    "top_k": lambda i: i.x.topk(min(i.x.shape[i.axis], 16) // 2, i.axis)[0],
    "take": lambda i: i.x.index_select(i.axis, i.picks),
    "take_along_axis": lambda i: i.x.gather(i.axis, i.index),
    "scatter_add": repeatable_scatter_add,
    "flip": lambda i: i.x.flip(i.axis),
    "roll": lambda i: i.x.roll(1, i.axis),
    "diff": lambda i: i.x.diff(dim=i.axis),
    "concat": lambda i: torch.cat([i.x, i.y], i.axis),
    "stack": lambda i: torch.stack([i.x, i.y], i.axis + 1),
    "repeat": lambda i: i.x.repeat_interleave(2, i.axis),
    "pad": lambda i: F.pad(i.x, [0, 0] * (i.x.dim() - 1 - i.axis) + [1, 1]),
    "swap_with_last": lambda i: i.x.transpose(i.axis, -1).clone(memory_format=torch.contiguous_format),
}


def operation(name: str) -> Callable[[Inputs], Array]:
    if name in SPECIAL:
        return SPECIAL[name]
    function = getattr(torch, name)
    return lambda i: function(i.x, *([i.y] if name in BINARY else [i.axis] if name in ALONG else []))


def milliseconds(call: Callable[[], Array]) -> float:
    def run(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / calls

    once = run(1)
    return once if once > 10 else statistics.median(run(CALLS) for _ in range(3))


def main() -> int:
    worst: dict[str, float] = {}
    wrong, current, given = 0, None, None
    for name, shape, axis, ours, checksum in map(str.split, sys.stdin.readlines()):
        if given is None or current != (shape, axis):
            current, given = (shape, axis), inputs(tuple(map(int, shape.split("x"))), int(axis))
        call = functools.partial(operation(name), given)
        terms = call().double().flatten()
        terms *= torch.arange(len(terms), device="cuda") % 7 + 1
        if not abs(terms.sum().item() - float(checksum)) <= 1e-4 * terms.abs().sum().item():
            wrong += 1
            print(f"WRONG {name} {shape} axis {axis}: {checksum} is not {terms.sum().item():e}")
        theirs = milliseconds(call)
        worst[name] = max(worst.get(name, 0), float(ours) / theirs)
        if float(ours) > 2 * theirs:
            print(f"over 2: {name} {shape} axis {axis}: {ours} ms against {theirs:.4f}")
        if name == "scatter_add":
            atomic = milliseconds(functools.partial(given.x.scatter_add, given.axis, given.index, given.y))
            print(f"scatter_add {shape} axis {axis}: {ours} ms against {theirs:.4f}, or {atomic:.4f} with atomics")
    print("worst ratios:", ", ".join(f"{name} {ratio:.2f}" for name, ratio in worst.items()))
    return wrong


if __name__ == "__main__":
    sys.exit(main() > 0)
