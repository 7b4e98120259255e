//! Programs that step a system through time.

use latens::DType::{ComplexF32, F32, I32};
use latens::{Complex32, Device, Keep, Result, Tensor, s};
use latens_benches::pick;

use crate::Run;
use crate::inputs::{floats, random_ints, uniform};

/// Statistical physics: checkerboard Metropolis sweeps of Ising lattices at several temperatures.
pub fn ising(device: &Device) -> Result<Run> {
    let replicas = pick(16, 4);
    let side = pick(512, 128);
    let sweeps = pick(40, 10);
    let start = random_ints(&[replicas, side, side], 2, 1, device)?;
    let seeds = random_ints(&[replicas, side, side], 65536, 2, device)?;
    let beta = floats(&[replicas, 1, 1], device, |i| 0.3 + 0.3 * i as f64 / replicas as f64)?;
    let device = device.clone();
    Ok(Box::new(move || {
        let at = Tensor::arange(0..side, I32, &device)?;
        let parity = (at.expand_dims(1)? + &at) % 2;
        let mut spin = &start * 2 - 1;
        let mut state = seeds.clone();
        for _ in 0..sweeps {
            // Each site has its own linear congruential generator.
            state = (&state * 75 + 74) % 65537;
            let draw = state.cast(F32)? / 65537.0;
            for colour in 0..2 {
                let cost = (&spin * neighbours(&spin)? * 2).cast(F32)?;
                let flip = draw.lt((-&beta * cost).exp()?)? & parity.eq(colour)?;
                spin = flip.select(-&spin, &spin)?;
            }
        }
        let energy = (&spin * neighbours(&spin)?).cast(F32)?.mean([1, 2])? * -0.5;
        Ok(vec![energy, spin.cast(F32)?.mean([1, 2])?])
    }))
}

/// The sum of each site's four neighbours, on a torus.
fn neighbours(spin: &Tensor) -> Result<Tensor> {
    Ok(spin.roll(1, 1)? + spin.roll(-1, 1)? + spin.roll(1, 2)? + spin.roll(-1, 2)?)
}

/// Neuroscience: leaky integrate-and-fire neurons whose synapses learn by spike timing.
pub fn spiking(device: &Device) -> Result<Run> {
    let neurons = pick(3072, 384);
    let steps = pick(100, 50);
    let start_weights = floats(&[neurons, neurons], device, |i| uniform(i, 3) / neurons as f64)?;
    let drive = floats(&[neurons], device, |i| 0.9 + 1.2 * uniform(i, 4))?;
    let start_voltage = floats(&[neurons], device, |i| uniform(i, 5))?;
    Ok(Box::new(move || {
        let mut weights = start_weights.clone();
        let mut voltage = start_voltage.clone();
        let mut current = voltage.zeros_like()?;
        let mut trace = voltage.zeros_like()?;
        let mut count = voltage.zeros_like()?;
        for _ in 0..steps {
            voltage = &voltage + 0.1 * (&drive + &current - &voltage);
            let fired = voltage.gt(1.0)?;
            let spikes = fired.cast(F32)?;
            voltage = fired.select(0.0, &voltage)?;
            current = 0.8 * &current + weights.matmul(&spikes)?;
            let change = spikes.outer(&trace)? - 1.05 * trace.outer(&spikes)?;
            weights = (&weights + 0.05 / neurons as f64 * change).clip(0.0, 1.0 / neurons as f64)?;
            trace = 0.9 * &trace + &spikes;
            count += spikes;
        }
        Ok(vec![count, trace, weights.sum(1)?])
    }))
}

/// Epidemiology: SEIR by scenario, region and age, with travel, lockdowns and a daily curve.
pub fn seir(device: &Device) -> Result<Run> {
    let scenarios = pick(256, 16);
    let regions = pick(256, 64);
    let ages = pick(16, 8);
    let days = pick(120, 60);
    let contact = floats(&[ages, ages], device, |i| 2.0 * uniform(i, 6) / ages as f64)?;
    let flows = floats(&[regions, regions], device, |i| {
        let stays_home = i / regions == i % regions;
        if stays_home { regions as f64 } else { 0.2 * uniform(i, 7) }
    })?;
    let beta = floats(&[scenarios, 1, 1], device, |i| 0.3 + 0.4 * uniform(i, 8))?;
    let seeded = floats(&[scenarios, regions, ages], device, |i| 0.002 * uniform(i, 9))?;
    Ok(Box::new(move || {
        let travel = &flows / flows.sum(Keep(1))?;
        let mut susceptible = 1.0 - &seeded;
        let mut exposed = seeded.zeros_like()?;
        let mut infectious = seeded.clone();
        let mut recovered = seeded.zeros_like()?;
        let mut curve = vec![];
        for _ in 0..days {
            let lockdown = 1.0 - 0.6 * ((infectious.mean(Keep(2))? - 0.03) * 100.0).sigmoid()?;
            let force = &beta * lockdown * travel.matmul(&infectious.matmul(&contact)?)?;
            let infected = &susceptible * (1.0 - (-force).exp()?);
            let ill = 0.25 * &exposed;
            let healed = 0.15 * &infectious;
            susceptible -= &infected;
            exposed += &infected - &ill;
            infectious += &ill - &healed;
            recovered += healed;
            curve.push(infected.mean([1, 2])?);
        }
        Ok(vec![Tensor::stack(&curve, 0)?, recovered])
    }))
}

/// Quantum simulation: a Trotterised transverse-field Ising chain on a state vector, gate by gate.
pub fn qubits(device: &Device) -> Result<Run> {
    let qubits = pick(22, 14);
    let layers = pick(6, 4);
    let device = device.clone();
    Ok(Box::new(move || {
        let basis = Tensor::arange(0..1 << qubits, I32, &device)?;
        let pauli_z =
            |qubit: usize| -> Result<Tensor> { Ok(1.0 - 2.0 * (basis.shift_right(qubit as i32)? & 1).cast(F32)?) };
        let mut energy = Tensor::zeros([1 << qubits], F32, &device)?;
        for qubit in 0..qubits - 1 {
            energy += pauli_z(qubit)? * pauli_z(qubit + 1)?;
        }
        let phases = (energy * Complex32::new(0.0, -0.2)).exp()?;
        let mut psi = basis.eq(0)?.cast(ComplexF32)?;
        for _ in 0..layers {
            for qubit in 0..qubits {
                let angle = 0.15 + 0.01 * qubit as f32;
                let cos = angle.cos();
                let sin = Complex32::new(0.0, -angle.sin());
                let pairs = psi.reshape([1 << (qubits - 1 - qubit), 2, 1 << qubit])?;
                let up = pairs.slice(s![.., 0])?;
                let down = pairs.slice(s![.., 1])?;
                psi = Tensor::stack([&up * cos + &down * sin, &up * sin + &down * cos], 1)?.flatten()?;
            }
            psi *= &phases;
        }
        let probability = psi.abs()?.square()?;
        let spins = (0..qubits).map(|qubit| (&probability * pauli_z(qubit)?).sum(..)).collect::<Result<Vec<_>>>()?;
        Ok(vec![Tensor::stack(&spins, 0)?, probability.sum(..)?])
    }))
}
