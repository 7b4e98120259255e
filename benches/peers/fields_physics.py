"""The programs of `fields` that solve the equations of a physical model, in F64."""

import math

import jax.numpy as jnp
import numpy as np
from fields_inputs import Case, State, ints, noise, pick
from jax import lax
from jax.scipy.linalg import cho_solve
from libraries import Array


def pic() -> Case:
    """Plasma physics: the two-stream instability by particle-in-cell."""
    dt = 0.1
    length = 10 * math.pi
    particles = pick(6_400_000, 100_000)
    cells = pick(4096, 256)
    steps = 40
    dx = length / cells

    def run(start_position: Array, start_velocity: Array) -> list[Array]:
        k = math.tau * jnp.fft.rfftfreq(cells, dx)
        inverse_k = jnp.where(k > 0, 1 / k, 0.0)

        def step(carry: State, _: None) -> tuple[State, Array]:
            position, velocity = carry
            cell = jnp.floor(position / dx)
            weight = position / dx - cell
            left = cell.astype(jnp.int32) % cells
            right = (left + 1) % cells
            counts = jnp.zeros(cells).at[left].add(1 - weight).at[right].add(weight)
            density = counts * (cells / particles)
            field = jnp.fft.irfft(jnp.fft.rfft(1 - density) * inverse_k * -1j, cells)
            velocity -= dt * (field[left] * (1 - weight) + field[right] * weight)
            position = (position + dt * velocity) % length
            return (position, velocity), 0.5 * dx * jnp.sum(field**2)

        (_, velocity), energy = lax.scan(step, (start_position, start_velocity), length=steps)
        return [energy, jnp.mean(velocity**2)]

    start_position = noise([particles], 1) * length
    stream = np.where(np.arange(particles) % 2 == 0, 1.0, -1.0)
    start_velocity = stream + 0.2 * (noise([particles], 2) - 0.5)
    return run, [start_position, start_velocity]


def fem() -> Case:
    """Structural engineering: a plane-stress cantilever of triangles, resized by its stresses."""
    nx = pick(72, 36)
    ny = pick(24, 12)
    steps = 3
    nodes = (nx + 1) * (ny + 1)
    elements = 2 * nx * ny
    dofs = 2 * nodes
    # The first column of nodes is clamped.
    fixed = 2 * (ny + 1)

    def run(points: Array, triangles: Array, elasticity: Array) -> list[Array]:
        corners = jnp.concatenate([jnp.ones((elements, 3, 1)), points[triangles]], 2)
        area = 0.5 * jnp.abs(jnp.linalg.det(corners))
        strain = strain_matrices(corners)
        dof = jnp.concatenate([2 * triangles, 2 * triangles + 1], 1)
        slots = (dof[:, :, None] * dofs + dof[:, None, :]).ravel()
        load = jnp.zeros(dofs - fixed).at[-1].set(-1.0)

        def step(thickness: Array, _: None) -> tuple[Array, Array]:
            blocks = jnp.einsum("eki,kl,elj,e->eij", strain, elasticity, strain, area * thickness)
            stiffness = jnp.zeros(dofs * dofs).at[slots].add(blocks.ravel()).reshape(dofs, dofs)
            displacement = cho_solve((jnp.linalg.cholesky(stiffness[fixed:, fixed:]), True), load)
            by_element = jnp.pad(displacement, (fixed, 0))[dof]
            stress = jnp.einsum("kl,elj,ej->ek", elasticity, strain, by_element)
            level = jnp.linalg.norm(stress, axis=1)
            return jnp.clip(thickness * jnp.sqrt(level / level.mean()), 0.2, 3.0), load @ displacement

        thickness, compliance = lax.scan(step, jnp.ones(elements), length=steps)
        return [thickness, compliance]

    def first_node(square: Array) -> Array:
        return square // ny * (ny + 1) + square % ny

    grid = np.stack([np.arange(nodes) // (ny + 1), np.arange(nodes) % (ny + 1)], 1)
    points = grid + 0.2 * noise([nodes, 2], 10)
    # The nodes of a square's two triangles, counted from its first node.
    offsets = np.array([0, ny + 1, ny + 2, 0, ny + 2, 1])
    triangles = ints([elements, 3], lambda i: first_node(i // 6) + offsets[i % 6])
    elasticity = np.array([[1, 0.3, 0], [0.3, 1, 0], [0, 0, 0.35]]) * 1000
    return run, [points, triangles, elasticity]


def strain_matrices(corners: Array) -> Array:
    """Each triangle's strain-displacement matrix. `corners` has a row `[1, x, y]` for each of its nodes."""
    shape_functions = jnp.linalg.inv(corners)
    slope_x = shape_functions[:, 1]
    slope_y = shape_functions[:, 2]
    zero = jnp.zeros_like(slope_x)
    along_x = jnp.concatenate([slope_x, zero], 1)
    along_y = jnp.concatenate([zero, slope_y], 1)
    shear = jnp.concatenate([slope_y, slope_x], 1)
    return jnp.stack([along_x, along_y, shear], 1)


def scf() -> Case:
    """Quantum chemistry: Hartree-Fock iterations and the MP2 energy, on model integrals."""
    n = pick(96, 36)
    occupied = pick(24, 9)
    steps = 20

    def run(core: Array, overlap: Array, repulsion: Array) -> list[Array]:
        levels, orbitals = jnp.linalg.eigh(overlap)
        inverse_root = (orbitals / jnp.sqrt(levels)) @ orbitals.T

        def step(carry: State, _: None) -> tuple[State, Array]:
            density = carry[0]
            fock = core + 2 * jnp.einsum("pqrs,rs->pq", repulsion, density)
            fock -= jnp.einsum("prqs,rs->pq", repulsion, density)
            levels, vectors = jnp.linalg.eigh(inverse_root @ fock @ inverse_root)
            orbitals = inverse_root @ vectors
            mixed = 0.3 * density + 0.7 * orbitals[:, :occupied] @ orbitals[:, :occupied].T
            return (mixed, levels, orbitals), jnp.sum(density * (core + fock))

        (_, levels, orbitals), energies = lax.scan(step, (jnp.zeros((n, n)), levels, orbitals), length=steps)
        filled = orbitals[:, :occupied]
        empty = orbitals[:, occupied:]
        integrals = jnp.einsum("pqrs,pi,qa,rj,sb->iajb", repulsion, filled, empty, filled, empty)
        gap = levels[:occupied, None] - levels[None, occupied:]
        numerator = integrals * (2 * integrals - integrals.swapaxes(1, 3))
        return [energies, jnp.sum(numerator / (gap[:, :, None, None] + gap))]

    def symmetric(a: Array) -> Array:
        return (a + np.swapaxes(a, -1, -2)) / 2

    factors = 0.1 * symmetric(noise([40, n, n], 20) - 0.5)
    core = np.diag(0.5 * np.arange(n) - 8) + 0.2 * symmetric(noise([n, n], 21) - 0.5)
    overlap = np.eye(n) + 0.04 * symmetric(noise([n, n], 22) - 0.5)
    repulsion = np.einsum("lpq,lrs->pqrs", factors, factors)
    return run, [core, overlap, repulsion]
