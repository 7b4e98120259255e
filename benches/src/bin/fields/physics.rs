//! Programs that solve the equations of a physical model, in F64.

use std::f64::consts::{PI, TAU};

use latens::DType::{F64, I32};
use latens::{Complex64, Device, Result, Tensor, einsum, s};
use latens_benches::pick;

use crate::Run;
use crate::inputs::{ints, noise};

/// Plasma physics: the two-stream instability by particle-in-cell.
pub fn pic(device: &Device) -> Result<Run> {
    const DT: f64 = 0.1;
    const LENGTH: f64 = 10.0 * PI;
    let particles = pick(6_400_000, 100_000);
    let cells = pick(4096, 256);
    let steps = 40;
    let dx = LENGTH / cells as f64;
    let start_position = noise(&[particles], 1, device)? * LENGTH;
    let stream = (Tensor::arange(0..particles, I32, device)? % 2).eq(0)?.select(1.0, -1.0)?;
    let start_velocity = stream + 0.2 * (noise(&[particles], 2, device)? - 0.5);
    let device = device.clone();
    Ok(Box::new(move || {
        let k = TAU * Tensor::rfftfreq(cells, dx, F64, &device)?;
        let inverse_k = k.gt(0)?.select(1.0 / &k, 0.0)?;
        let mut position = start_position.clone();
        let mut velocity = start_velocity.clone();
        let mut energy = vec![];
        for _ in 0..steps {
            let cell = (&position / dx).floor()?;
            let weight = &position / dx - &cell;
            let left = cell.cast(I32)? % cells as i32;
            let right = (&left + 1) % cells as i32;
            let counts = Tensor::zeros([cells], F64, &device)?
                .scatter_add(&left, &(1.0 - &weight), 0)?
                .scatter_add(&right, &weight, 0)?;
            let density = counts * (cells as f64 / particles as f64);
            let field = ((1.0 - density).rfft(0)? * &inverse_k * -Complex64::I).irfft(0, cells)?;
            velocity -= DT * (field.take(&left, 0)? * (1.0 - &weight) + field.take(&right, 0)? * &weight);
            position = (&position + DT * &velocity) % LENGTH;
            energy.push(0.5 * dx * field.square()?.sum(..)?);
        }
        Ok(vec![Tensor::stack(&energy, 0)?, velocity.square()?.mean(..)?])
    }))
}

/// Structural engineering: a plane-stress cantilever of triangles, resized by its stresses.
pub fn fem(device: &Device) -> Result<Run> {
    let nx = pick(72, 36);
    let ny = pick(24, 12);
    let steps = 3;
    let nodes = (nx + 1) * (ny + 1);
    let elements = 2 * nx * ny;
    let dofs = 2 * nodes;
    // The first column of nodes is clamped.
    let fixed = 2 * (ny + 1);
    let grid = (0..nodes).flat_map(|i| [(i / (ny + 1)) as f64, (i % (ny + 1)) as f64]);
    let points = Tensor::from_vec(grid.collect(), [nodes, 2], device)? + 0.2 * noise(&[nodes, 2], 10, device)?;
    // The nodes of a square's two triangles, counted from its first node.
    let offsets = [0, ny + 1, ny + 2, 0, ny + 2, 1];
    let first_node = |square: usize| square / ny * (ny + 1) + square % ny;
    let triangles = ints(&[elements, 3], device, |i| first_node(i / 6) + offsets[i % 6])?;
    let elasticity = Tensor::new([[1.0, 0.3, 0.0], [0.3, 1.0, 0.0], [0.0, 0.0, 0.35]], device)? * 1000.0;
    let device = device.clone();
    Ok(Box::new(move || {
        let corners = Tensor::concat([Tensor::ones([elements, 3, 1], F64, &device)?, points.take(&triangles, 0)?], 2)?;
        let area = 0.5 * corners.det()?.abs()?;
        let strain = strain_matrices(&corners)?;
        let dof = Tensor::concat([2 * &triangles, 2 * &triangles + 1], 1)?;
        let slots = (dof.expand_dims(2)? * dofs as i32 + dof.expand_dims(1)?).flatten()?;
        let load = Tensor::zeros([dofs - fixed], F64, &device)?.slice_set(s![-1], -1.0)?;
        let mut thickness = Tensor::ones([elements], F64, &device)?;
        let mut compliance = vec![];
        for _ in 0..steps {
            let blocks = einsum("eki,kl,elj,e->eij", [&strain, &elasticity, &strain, &(&area * &thickness)])?;
            let stiffness = Tensor::zeros([dofs * dofs], F64, &device)?
                .scatter_add(&slots, &blocks.flatten()?, 0)?
                .reshape([dofs, dofs])?;
            let displacement = stiffness.slice(s![fixed.., fixed..])?.cholesky()?.cholesky_solve(&load)?;
            let by_element = displacement.pad([(fixed, 0)], 0.0)?.take(&dof, 0)?;
            let stress = einsum("kl,elj,ej->ek", [&elasticity, &strain, &by_element])?;
            let level = stress.norm(1)?;
            thickness = (&thickness * (&level / level.mean(..)?).sqrt()?).clip(0.2, 3.0)?;
            compliance.push(load.dot(&displacement)?);
        }
        Ok(vec![thickness, Tensor::stack(&compliance, 0)?])
    }))
}

/// Each triangle's strain-displacement matrix. `corners` has a row `[1, x, y]` for each of its nodes.
fn strain_matrices(corners: &Tensor) -> Result<Tensor> {
    let shape_functions = corners.inv()?;
    let slope_x = shape_functions.slice(s![.., 1])?;
    let slope_y = shape_functions.slice(s![.., 2])?;
    let zero = slope_x.zeros_like()?;
    let along_x = Tensor::concat([&slope_x, &zero], 1)?;
    let along_y = Tensor::concat([&zero, &slope_y], 1)?;
    let shear = Tensor::concat([&slope_y, &slope_x], 1)?;
    Tensor::stack([along_x, along_y, shear], 1)
}

/// Quantum chemistry: Hartree-Fock iterations and the MP2 energy, on model integrals.
pub fn scf(device: &Device) -> Result<Run> {
    let n = pick(96, 36);
    let occupied = pick(24, 9);
    let steps = 20;
    let symmetric = |a: Tensor| -> Result<Tensor> { Ok((&a + a.matrix_transpose()?) / 2.0) };
    let eye = Tensor::eye(n, F64, device)?;
    let factors = 0.1 * symmetric(noise(&[40, n, n], 20, device)? - 0.5)?;
    let levels = 0.5 * Tensor::arange(0..n, F64, device)? - 8.0;
    let core = &eye * levels + 0.2 * symmetric(noise(&[n, n], 21, device)? - 0.5)?;
    let overlap = &eye + 0.04 * symmetric(noise(&[n, n], 22, device)? - 0.5)?;
    let repulsion = einsum("lpq,lrs->pqrs", [&factors, &factors])?;
    Ok(Box::new(move || {
        let basis = overlap.eigh()?;
        let mut levels = basis.eigenvalues;
        let mut orbitals = basis.eigenvectors;
        let inverse_root = (&orbitals / levels.sqrt()?).matmul(&orbitals.matrix_transpose()?)?;
        let mut density = core.zeros_like()?;
        let mut energies = vec![];
        for _ in 0..steps {
            let fock = &core + 2.0 * einsum("pqrs,rs->pq", [&repulsion, &density])?
                - einsum("prqs,rs->pq", [&repulsion, &density])?;
            let solution = inverse_root.matmul(&fock)?.matmul(&inverse_root)?.eigh()?;
            levels = solution.eigenvalues;
            orbitals = inverse_root.matmul(&solution.eigenvectors)?;
            energies.push((&density * (&core + &fock)).sum(..)?);
            let filled = orbitals.slice(s![.., ..occupied])?;
            density = 0.3 * &density + (0.7 * &filled).matmul(&filled.matrix_transpose()?)?;
        }
        let filled = orbitals.slice(s![.., ..occupied])?;
        let empty = orbitals.slice(s![.., occupied..])?;
        let integrals = einsum("pqrs,pi,qa,rj,sb->iajb", [&repulsion, &filled, &empty, &filled, &empty])?;
        let gap = levels.slice(s![..occupied, NewAxis])? - levels.slice(s![NewAxis, occupied..])?;
        let numerator = &integrals * (2.0 * &integrals - integrals.transpose(1, 3)?);
        let mp2 = (numerator / (gap.slice(s![.., .., NewAxis, NewAxis])? + &gap)).sum(..)?;
        Ok(vec![Tensor::stack(&energies, 0)?, mp2])
    }))
}
