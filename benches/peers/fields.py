"""JAX's side of `fields`, with each whole loop inside `jit`. SMALL=1 picks sizes for a CPU.

Usage: fields.py [WORKLOAD...]
"""

import math
import os
import sys
import time
from collections.abc import Callable

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
from fields_discrete import knapsack, ldpc, viterbi
from fields_fitting import cox, eof, lucy, pkfit
from fields_inputs import Case, State, floats, ints, pick, random_ints, uniform
from fields_physics import fem, pic, scf
from jax import lax
from libraries import Array

jax.config.update("jax_default_matmul_precision", "highest")

F32, I32 = jnp.float32, jnp.int32
WARM_UPS, RUNS = 2, 5


def ising() -> Case:
    """Statistical physics: checkerboard Metropolis sweeps of Ising lattices at several temperatures."""
    replicas = pick(16, 4)
    side = pick(512, 128)
    sweeps = pick(40, 10)

    def neighbours(spin: Array) -> Array:
        return jnp.roll(spin, 1, 1) + jnp.roll(spin, -1, 1) + jnp.roll(spin, 1, 2) + jnp.roll(spin, -1, 2)

    def run(start: Array, seeds: Array, beta: Array) -> list[Array]:
        at = jnp.arange(side)
        parity = (at[:, None] + at) % 2

        def sweep(_: Array, carry: State) -> State:
            spin, state = carry
            # Each site has its own linear congruential generator.
            state = (state * 75 + 74) % 65537
            draw = state.astype(F32) / 65537.0
            for colour in range(2):
                cost = (spin * neighbours(spin) * 2).astype(F32)
                flip = (draw < jnp.exp(-beta * cost)) & (parity == colour)
                spin = jnp.where(flip, -spin, spin)
            return spin, state

        spin, _ = lax.fori_loop(0, sweeps, sweep, (start * 2 - 1, seeds))
        energy = (spin * neighbours(spin)).astype(F32).mean((1, 2)) * -0.5
        return [energy, spin.astype(F32).mean((1, 2))]

    start = random_ints([replicas, side, side], 2, 1)
    seeds = random_ints([replicas, side, side], 65536, 2)
    beta = floats([replicas, 1, 1], lambda i: 0.3 + 0.3 * i / replicas)
    return run, [start, seeds, beta]


def spiking() -> Case:
    """Neuroscience: leaky integrate-and-fire neurons whose synapses learn by spike timing."""
    neurons = pick(3072, 384)
    steps = pick(100, 50)

    def run(start_weights: Array, drive: Array, start_voltage: Array) -> list[Array]:
        def step(_: Array, carry: State) -> State:
            weights, voltage, current, trace, count = carry
            voltage = voltage + 0.1 * (drive + current - voltage)
            fired = voltage > 1.0
            spikes = fired.astype(F32)
            voltage = jnp.where(fired, 0.0, voltage)
            current = 0.8 * current + weights @ spikes
            change = jnp.outer(spikes, trace) - 1.05 * jnp.outer(trace, spikes)
            weights = jnp.clip(weights + 0.05 / neurons * change, 0.0, 1.0 / neurons)
            return weights, voltage, current, 0.9 * trace + spikes, count + spikes

        zero = jnp.zeros_like(start_voltage)
        weights, _, _, trace, count = lax.fori_loop(0, steps, step, (start_weights, start_voltage, zero, zero, zero))
        return [count, trace, weights.sum(1)]

    start_weights = floats([neurons, neurons], lambda i: uniform(i, 3) / neurons)
    drive = floats([neurons], lambda i: 0.9 + 1.2 * uniform(i, 4))
    start_voltage = floats([neurons], lambda i: uniform(i, 5))
    return run, [start_weights, drive, start_voltage]


def seir() -> Case:
    """Epidemiology: SEIR by scenario, region and age, with travel, lockdowns and a daily curve."""
    scenarios = pick(256, 16)
    regions = pick(256, 64)
    ages = pick(16, 8)
    days = pick(120, 60)

    def run(contact: Array, flows: Array, beta: Array, seeded: Array) -> list[Array]:
        travel = flows / flows.sum(1, keepdims=True)

        def day(carry: State, _: None) -> tuple[State, Array]:
            susceptible, exposed, infectious, recovered = carry
            lockdown = 1.0 - 0.6 * jax.nn.sigmoid((infectious.mean(2, keepdims=True) - 0.03) * 100.0)
            force = beta * lockdown * (travel @ (infectious @ contact))
            infected = susceptible * (1.0 - jnp.exp(-force))
            ill = 0.25 * exposed
            healed = 0.15 * infectious
            susceptible -= infected
            exposed += infected - ill
            infectious += ill - healed
            recovered += healed
            return (susceptible, exposed, infectious, recovered), infected.mean((1, 2))

        zero = jnp.zeros_like(seeded)
        (_, _, _, recovered), curve = lax.scan(day, (1.0 - seeded, zero, seeded, zero), length=days)
        return [curve, recovered]

    contact = floats([ages, ages], lambda i: 2.0 * uniform(i, 6) / ages)
    flows = floats([regions, regions], lambda i: np.where(i // regions == i % regions, regions, 0.2 * uniform(i, 7)))
    beta = floats([scenarios, 1, 1], lambda i: 0.3 + 0.4 * uniform(i, 8))
    seeded = floats([scenarios, regions, ages], lambda i: 0.002 * uniform(i, 9))
    return run, [contact, flows, beta, seeded]


def periodogram() -> Case:
    """Astronomy: Lomb-Scargle periodograms of unevenly sampled light curves, in F64."""
    stars = pick(64, 4)
    samples = pick(512, 128)
    frequencies = pick(4096, 512)

    def run(times: Array, flux: Array, omega: Array) -> list[Array]:
        centred = (flux - flux.mean(1, keepdims=True))[:, None]
        phase = omega * times[:, None]
        sin_sum = jnp.sin(2.0 * phase).sum(2, keepdims=True)
        cos_sum = jnp.cos(2.0 * phase).sum(2, keepdims=True)
        shift = 0.5 * jnp.arctan2(sin_sum, cos_sum)
        cos = jnp.cos(phase - shift)
        sin = jnp.sin(phase - shift)

        def power_along(wave: Array) -> Array:
            return (centred * wave).sum(2) ** 2 / (wave**2).sum(2)

        power = (power_along(cos) + power_along(sin)) / (2.0 * flux.var(1, keepdims=True))
        return [power.max(1), omega.ravel()[power.argmax(1)], power]

    def time_at(i: Array) -> Array:
        return 100.0 * uniform(i, 10)

    def flux_at(i: Array) -> Array:
        return np.sin(math.tau * (0.2 + uniform(i // samples, 11)) * time_at(i)) + uniform(i, 12)

    times = floats([stars, samples], time_at)
    flux = floats([stars, samples], flux_at)
    omega = floats([frequencies, 1], lambda i: math.tau * (0.05 + 1.5 * i / frequencies))
    return run, [array.astype(np.float64) for array in (times, flux, omega)]


def als() -> Case:
    """Recommender systems: alternating least squares, then the ten best items for each of 256 users."""
    # There are `n` users and `n` items.
    n = pick(8192, 512)
    rated = pick(64, 32)
    rank = pick(16, 8)
    sweeps = pick(5, 3)

    def fit(other: Array, index: Array, ratings: Array) -> Array:
        factors = other[index]
        gram = jnp.einsum("nrk,nrl->nkl", factors, factors) + 2.0 * jnp.eye(rank)
        return jnp.linalg.solve(gram, jnp.einsum("nrk,nr->nk", factors, ratings)[..., None])[..., 0]

    def run(items: Array, users: Array, by_user: Array, by_item: Array, start: Array) -> list[Array]:
        def sweep(_: Array, carry: State) -> State:
            user_factors = fit(carry[1], items, by_user)
            return user_factors, fit(user_factors, users, by_item)

        user_factors, item_factors = lax.fori_loop(0, sweeps, sweep, (start, start))
        error = (item_factors[items] * user_factors[:, None]).sum(2) - by_user
        return [jnp.sqrt((error**2).mean()), lax.top_k(user_factors[:256] @ item_factors.T, 10)[0]]

    # A user rated the items `(user + offset(j)) % n`, so each item has as many raters.
    def offset(j: Array) -> Array:
        return j * (n // rated) + (uniform(j, 13) * (n // rated)).astype(np.int64)

    def item_at(i: Array) -> Array:
        return (i // rated + offset(i % rated)) % n

    def user_at(i: Array) -> Array:
        return (i // rated + n - offset(i % rated)) % n

    def rating(user: Array, item: Array) -> Array:
        return 1.0 + 3.0 * uniform(user, 14) * uniform(item, 15) + uniform(user * n + item, 16)

    items = ints([n, rated], item_at)
    users = ints([n, rated], user_at)
    by_user = floats([n, rated], lambda i: rating(i // rated, item_at(i)))
    by_item = floats([n, rated], lambda i: rating(user_at(i), i // rated))
    start = floats([n, rank], lambda i: uniform(i, 17))
    return run, [items, users, by_user, by_item, start]


def mlem() -> Case:
    """Tomography: MLEM reconstruction, projecting by scatter and back-projecting by gather."""
    side = pick(256, 64)
    views = pick(180, 32)
    iterations = pick(8, 4)
    bins = side * 3 // 2

    def run(x: Array, y: Array, angles: Array, counts: Array) -> list[Array]:
        position = x * jnp.cos(angles) + y * jnp.sin(angles) + (bins - 1) / 2
        weight = position - jnp.floor(position)
        left = jnp.floor(position).astype(I32) + jnp.arange(views)[:, None] * bins
        right = left + 1

        def step(_: Array, image: Array) -> Array:
            projected = jnp.zeros_like(counts).at[left].add((1.0 - weight) * image).at[right].add(weight * image)
            ratio = counts / (projected + 1e-3)
            return image * ((1.0 - weight) * ratio[left] + weight * ratio[right]).mean(0)

        return [lax.fori_loop(0, iterations, step, jnp.ones_like(x))]

    def count_at(i: Array) -> Array:
        from_centre = 5.0 * (i % bins / bins - 0.5)
        return side * np.exp(-(from_centre**2)) * (0.9 + 0.2 * uniform(i, 18))

    x = floats([side * side], lambda i: i % side - (side - 1) / 2)
    y = floats([side * side], lambda i: i // side - (side - 1) / 2)
    angles = floats([views, 1], lambda i: math.pi * i / views)
    counts = floats([views * bins], count_at)
    return run, [x, y, angles, counts]


def savings() -> Case:
    """Economics: a household's savings problem by the endogenous grid method, one interpolation for each income."""
    discount = 0.96
    gross_return = 1.03
    incomes = pick(7, 5)
    points = pick(20000, 1000)
    iterations = pick(60, 30)

    def run(grid: Array, income: Array, kernel: Array) -> list[Array]:
        transition = kernel / kernel.sum(1, keepdims=True)
        cash = gross_return * grid + income

        def step(_: Array, consumption: Array) -> Array:
            expected = transition @ consumption**-2.5
            endogenous = (discount * gross_return * expected) ** -0.4 + grid
            saved = [jnp.interp(cash[level], endogenous[level], grid) for level in range(incomes)]
            return cash - jnp.stack(saved)

        return [lax.fori_loop(0, iterations, step, cash)]

    grid = floats([points], lambda i: 50.0 * (i / (points - 1)))
    income = floats([incomes, 1], lambda i: 0.5 + i / incomes)
    kernel = floats([incomes, incomes], lambda i: np.exp(-((i // incomes - i % incomes) ** 2.0)))
    return run, [grid, income, kernel]


def qubits() -> Case:
    """Quantum simulation: a Trotterised transverse-field Ising chain on a state vector, gate by gate."""
    qubits = pick(22, 14)
    layers = pick(6, 4)

    def run() -> list[Array]:
        basis = jnp.arange(1 << qubits)

        def pauli_z(qubit: int) -> Array:
            return 1.0 - 2.0 * ((basis >> qubit) & 1).astype(F32)

        energy = sum(pauli_z(qubit) * pauli_z(qubit + 1) for qubit in range(qubits - 1))
        phases = jnp.exp(energy * -0.2j)

        def layer(_: Array, psi: Array) -> Array:
            for qubit in range(qubits):
                angle = 0.15 + 0.01 * qubit
                cos = math.cos(angle)
                sin = -1j * math.sin(angle)
                pairs = psi.reshape(1 << (qubits - 1 - qubit), 2, 1 << qubit)
                up, down = pairs[:, 0], pairs[:, 1]
                psi = jnp.stack([up * cos + down * sin, up * sin + down * cos], 1).ravel()
            return psi * phases

        psi = lax.fori_loop(0, layers, layer, (basis == 0).astype(jnp.complex64))
        probability = jnp.abs(psi) ** 2
        spins = [(probability * pauli_z(qubit)).sum() for qubit in range(qubits)]
        return [jnp.stack(spins), probability.sum()]

    return run, []


def cartpole() -> Case:
    """Control: cart-pole trajectories optimised by gradient descent through the rollout."""
    step_seconds = 0.02
    batch = pick(32768, 512)
    horizon = pick(30, 20)
    iterations = pick(10, 4)

    def run(start: Array) -> list[Array]:
        def step(carry: State, force: Array) -> tuple[State, None]:
            position, velocity, theta, omega, cost = carry
            sin, cos = jnp.sin(theta), jnp.cos(theta)
            push = (force + 0.05 * omega**2 * sin) / 1.1
            alpha = (9.8 * sin - cos * push) / (0.5 * (4.0 / 3.0 - 0.1 / 1.1 * cos**2))
            velocity += step_seconds * (push - 0.05 / 1.1 * alpha * cos)
            omega += step_seconds * alpha
            position += step_seconds * velocity
            theta += step_seconds * omega
            cost += theta**2 + 0.1 * position**2 + 0.001 * force**2
            return (position, velocity, theta, omega, cost), None

        def rollout_costs(forces: Array) -> Array:
            (*_, cost), _ = lax.scan(step, (*start, jnp.zeros(batch)), forces)
            return cost

        def descend(_: Array, forces: Array) -> Array:
            slope = jax.grad(lambda forces: rollout_costs(forces).sum())(forces)
            return jnp.clip(forces - 2.0 * slope, -10.0, 10.0)

        forces = lax.fori_loop(0, iterations, descend, jnp.zeros((horizon, batch)))
        return [rollout_costs(forces), forces]

    return run, [floats([4, batch], lambda i: 0.6 * (uniform(i, 19) - 0.5))]


def semblance() -> Case:
    """Geophysics: seismic velocity analysis, by moveout correction and semblance in a sliding window."""
    sample_seconds = 0.004
    gathers = pick(32, 2)
    speeds = pick(100, 32)
    traces = pick(60, 24)
    samples = pick(1500, 500)

    def smooth(x: Array) -> Array:
        return lax.reduce_window(x, 0.0, lax.add, (1, 1, 11), (1, 1, 1), "SAME")

    def run(data: Array, speed: Array, offset: Array, times: Array) -> list[Array]:
        arrival = jnp.minimum(jnp.sqrt(times**2 + (offset / speed) ** 2) / sample_seconds, samples - 1)[None]
        before = jnp.minimum(jnp.floor(arrival), samples - 2)
        index = before.astype(I32)
        weight = arrival - before
        moved = (1.0 - weight) * jnp.take_along_axis(data, index, 3) + weight * jnp.take_along_axis(data, index + 1, 3)
        panel = smooth(moved.sum(2) ** 2) / (smooth((moved**2).sum(2)) * traces + 1e-6)
        return [panel.max(1), panel]

    def data_at(i: Array) -> Array:
        sample = i % samples
        trace = i // samples % traces
        return np.sin(0.2 * sample - 0.002 * trace**2) + uniform(i, 20) - 0.5

    data = floats([gathers, 1, traces, samples], data_at)
    speed = floats([speeds, 1, 1], lambda i: 1500.0 + 3000.0 * i / speeds)
    offset = floats([traces, 1], lambda i: 50.0 + 25.0 * i)
    times = floats([samples], lambda i: sample_seconds * i)
    return run, [data, speed, offset, times]


WORKLOADS = [ising, spiking, seir, periodogram, als, mlem, savings, qubits, cartpole, semblance]
WORKLOADS += [pic, lucy, viterbi, cox, fem, ldpc, eof, pkfit, knapsack, scf]
NEEDS_X64 = {periodogram, pic, lucy, viterbi, cox, fem, ldpc, eof, pkfit, knapsack, scf}


def checksum(outputs: list[Array]) -> float:
    """The sum over the outputs of mean(|x| * (1 + index % 7 / 7)), which also sees the order of the elements."""
    flat = [np.asarray(output, np.float64).ravel() for output in outputs]
    return float(sum((np.abs(values) * (1 + np.arange(values.size) % 7 / 7)).mean() for values in flat))


def measure(prepare: Callable[[], Case]) -> str:
    # The other programs are in 32 bits.
    jax.config.update("jax_enable_x64", prepare in NEEDS_X64)
    function, arguments = prepare()
    run = jax.jit(function)
    arguments = jax.block_until_ready(jax.device_put(arguments))
    times = []
    for _ in range(WARM_UPS + RUNS):
        start = time.perf_counter()
        outputs = jax.block_until_ready(run(*arguments))
        times.append((time.perf_counter() - start) * 1e3)
    return f"{np.median(times[WARM_UPS:]):.3f} ms checksum={checksum(outputs):.7e} first_call_ms={times[0]:.1f}"


def main(wanted: list[str]) -> None:
    known = [prepare.__name__ for prepare in WORKLOADS]
    for name in wanted:
        if name not in known:
            sys.exit(f"no workload is called {name!r}; there are {known}")
    print("device:", jax.devices()[0], file=sys.stderr)
    for prepare in WORKLOADS:
        name = prepare.__name__
        if not wanted or name in wanted:
            print(f"jax {name} {measure(prepare)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
