"""The sizes and inputs of the programs of `fields`, by the same formulas as on Rust's side."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from libraries import Array, Function

State = Any
"""A tuple of arrays."""
Case = tuple[Function, list[Array]]
"""The function to time, and its arguments."""


def pick(full: int, small: int) -> int:
    return small if os.environ.get("SMALL") == "1" else full


def uniform(position: Array, seed: int) -> Array:
    """A hash of the position, in (0, 1)."""
    bits = position.astype(np.uint32) + np.uint32(seed * 0x9E3779B9 % 2**32)
    # MurmurHash3's finaliser.
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    bits ^= bits >> 16
    # With 23 bits, the result is exact in F32.
    return ((bits >> 9) + 0.5) / 2**23


def floats(shape: Sequence[int], value: Function) -> Array:
    """An F32 array with `value(i)` at the flat position `i`."""
    return value(np.arange(math.prod(shape))).astype(np.float32).reshape(shape)


def ints(shape: Sequence[int], value: Function) -> Array:
    """An I32 array with `value(i)` at the flat position `i`."""
    return value(np.arange(math.prod(shape))).astype(np.int32).reshape(shape)


def random_ints(shape: Sequence[int], bound: int, seed: int) -> Array:
    return ints(shape, lambda i: uniform(i, seed) * bound)


def noise(shape: Sequence[int], seed: int) -> Array:
    """An F64 array of hashes of the position, in [0, 1)."""
    position = np.arange(math.prod(shape), dtype=np.uint64)
    # SplitMix64, without its last shift.
    bits = (position + np.uint64(seed << 32)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits >> np.uint64(40)) / 2**24).reshape(shape)
