"""The programs of `fields` that search among discrete solutions."""

import jax
import jax.numpy as jnp
import numpy as np
from fields_inputs import Case, State, ints, noise, pick
from jax import lax
from libraries import Array


def viterbi() -> Case:
    """Speech: the likeliest state paths of a hidden Markov model."""
    batch = pick(512, 64)
    states = pick(128, 48)
    steps = 200
    symbols = 32

    def run(transition: Array, emission: Array, observed: Array) -> list[Array]:
        transition = jax.nn.log_softmax(transition, 1)
        emission = jax.nn.log_softmax(emission, 0)

        def forward(score: Array, symbol: Array) -> tuple[Array, Array]:
            paths = score[:, :, None] + transition
            return paths.max(1) + emission[symbol], paths.argmax(1)

        def back(state: Array, pointer: Array) -> tuple[Array, Array]:
            state = jnp.take_along_axis(pointer, state[:, None], 1)[:, 0]
            return state, state

        score, pointers = lax.scan(forward, emission[observed[0]], observed[1:])
        _, path = lax.scan(back, score.argmax(1), pointers, reverse=True)
        return [score.max(1), path]

    transition = 4 * noise([states, states], 4)
    emission = 4 * noise([symbols, states], 5)
    observed = (noise([steps, batch], 6) * symbols).astype(np.int32)
    return run, [transition, emission, observed]


def ldpc() -> Case:
    """Communications: min-sum decoding of a (3, 6) code, in integers."""
    frames = pick(1024, 64)
    # The parity-check matrix is 3 by 6 circulant blocks of this side.
    block = pick(1361, 341)
    steps = 12

    def run(llr: Array, bits: Array) -> list[Array]:
        def step(carry: State, _: None) -> tuple[State, Array]:
            total, message = carry
            incoming = total[:, bits] - message
            size = jnp.abs(incoming)
            negative = incoming < 0
            is_least = jnp.arange(6) == size.argmin(-1, keepdims=True)
            least = size.min(-1, keepdims=True)
            second = jnp.where(is_least, 127, size).min(-1, keepdims=True)
            size = jnp.clip(jnp.where(is_least, second, least) - 1, 0, 31)
            flip = (negative.sum(-1, keepdims=True) % 2 == 1) ^ negative
            message = jnp.where(flip, -size, size)
            total = llr.at[:, bits.ravel()].add(message.reshape(frames, -1))
            return (total, message), ((total < 0)[:, bits].sum(-1) % 2).sum()

        (total, _), unmet = lax.scan(step, (llr, jnp.zeros((frames, 3 * block, 6), jnp.int32)), length=steps)
        return [unmet, (total < 0).any(1)]

    def bit_at(i: Array) -> Array:
        check = i // 6
        column = i % 6
        product = check // block * column
        return column * block + (check + 7 * product + product * product) % block

    def draw(seed: int) -> Array:
        return noise([frames, 6 * block], seed)

    bits = ints([3 * block, 6], bit_at)
    channel = draw(11) + draw(12) + draw(13)
    llr = np.floor(8 + 13 * (channel - 1.5)).astype(np.int32)
    return run, [llr, bits]


def knapsack() -> Case:
    """Operations research: a genetic algorithm for the knapsack problem, with a hash for its draws."""
    elite = 8
    population = pick(8192, 512)
    items = pick(1024, 256)
    generations = 40

    def run(start: Array, value: Array, weight: Array) -> list[Array]:
        capacity = weight.sum() // 3
        ids = jnp.arange(population * items, dtype=jnp.uint32).reshape(population, items)

        def step(genes: Array, generation: Array) -> tuple[Array, Array]:
            excess = jnp.maximum(jnp.where(genes, weight, 0).sum(1) - capacity, 0)
            fitness = jnp.where(genes, value, 0).sum(1) - 3 * excess
            ranked = jnp.argsort(fitness, descending=True)
            draw = mix(ids + generation * (population * items))
            # The parents come from the fittest quarter.
            mother = genes[ranked[(draw[:, 0] >> 8) % (population // 4)]]
            father = genes[ranked[(draw[:, 1] >> 8) % (population // 4)]]
            item = jnp.arange(items, dtype=jnp.uint32)
            cut = (draw[:, 2:3] >> 8) % items
            children = jnp.where(item < cut, mother, father) ^ ((draw & 255) == 0)
            return children.at[:elite].set(genes[ranked[:elite]]), fitness.max()

        genes, best = lax.scan(step, start, jnp.arange(generations, dtype=jnp.uint32))
        return [best, genes.sum(0)]

    start = noise([population, items], 17) < 0.3
    value = (1 + 99 * noise([items], 18)).astype(np.int32)
    weight = (1 + 99 * noise([items], 19)).astype(np.int32)
    return run, [start, value, weight]


def mix(x: Array) -> Array:
    """A hash of each U32 element."""
    x = (x ^ (x >> 16)) * 0x45D9F3B
    x = (x ^ (x >> 16)) * 0x45D9F3B
    return x ^ (x >> 16)
