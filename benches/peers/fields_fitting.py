"""The programs of `fields` that fit a statistical model to data."""

import jax
import jax.numpy as jnp
import numpy as np
from fields_inputs import Case, State, noise, pick
from jax import lax
from libraries import Array


def lucy() -> Case:
    """Microscopy: Richardson-Lucy deconvolution, then spot detection."""
    side = pick(1536, 192)
    steps = 10

    def blur(x: Array, kernel: Array) -> Array:
        return lax.conv(x, kernel, (1, 1), "SAME")

    def run(image: Array, psf: Array) -> list[Array]:
        psf = psf / psf.sum()
        flipped = psf[:, :, ::-1, ::-1]

        def step(_: Array, estimate: Array) -> Array:
            return estimate * blur(image / (blur(estimate, psf) + 1e-6), flipped)

        estimate = lax.fori_loop(0, steps, step, jnp.full_like(image, 0.5))
        local_max = lax.reduce_window(estimate, -jnp.inf, lax.max, (1, 1, 5, 5), (1, 1, 1, 1), "SAME")
        peaks = (estimate == local_max) & (estimate > 1)
        return [estimate.mean(), lax.top_k(jnp.where(peaks, estimate, 0).reshape(2, -1), 50)[0]]

    offset = np.arange(7.0) - 3
    squared_distance = offset[:, None] ** 2 + 0.5 * (offset - 0.5) ** 2
    psf = np.exp(-squared_distance / 4).reshape(1, 1, 7, 7).astype(np.float32)
    image = (0.1 + 10 * noise([2, 1, side, side], 3) ** 40).astype(np.float32)
    return run, [image, psf]


def cox() -> Case:
    """Biostatistics: Cox regression by gradient descent, and the baseline hazard."""
    patients = pick(1_000_000, 30_000)
    covariates = pick(32, 16)
    steps = 40

    def run(x: Array, time: Array, event: Array) -> list[Array]:
        order = jnp.argsort(time, descending=True)
        x = x[order]
        event = event[order]

        def loss_at(beta: Array) -> Array:
            eta = x @ beta
            log_likelihood = jnp.where(event, eta - jnp.log(jnp.cumsum(jnp.exp(eta))), 0.0).mean()
            return -log_likelihood + 0.005 * jnp.sum(beta**2)

        def step(beta: Array, _: None) -> tuple[Array, Array]:
            loss, slope = jax.value_and_grad(loss_at)(beta)
            return beta - slope, loss

        beta, losses = lax.scan(step, jnp.zeros(covariates), length=steps)
        hazard = jnp.cumsum((event / jnp.cumsum(jnp.exp(x @ beta)))[::-1])
        return [beta, losses, hazard.mean()]

    x = 2 * noise([patients, covariates], 7) - 1
    wait = -np.log(1 - noise([patients], 8))
    time = wait * np.exp(0.5 * x[:, 1] - x[:, 0])
    event = noise([patients], 9) < 0.7
    return run, [x, time, event]


def eof() -> Case:
    """Climate: anomalies, detrending, empirical orthogonal functions and extremes."""
    years = pick(40, 12)
    places = pick(4000, 600)
    modes = 8
    months = 12 * years

    def run(data: Array) -> list[Array]:
        by_year = data.reshape(years, 12, places)
        anomaly = (by_year - by_year.mean(0)).reshape(months, places)
        design = jnp.stack([jnp.ones(months), jnp.linspace(-1, 1, months)], 1)
        anomaly -= design @ jnp.linalg.lstsq(design, anomaly)[0]
        anomaly /= anomaly.std(0)
        u, s, vh = jnp.linalg.svd(anomaly, full_matrices=False)
        rest = anomaly - (u[:, :modes] * s[:modes]) @ vh[:modes]
        threshold = jnp.quantile(rest, 0.9, axis=0)
        hot = rest > threshold
        explained = s[:modes] ** 2 / jnp.sum(s**2)
        hot_pairs = (hot[1:] & hot[:-1]).sum(0)
        return [explained, threshold, hot_pairs]

    month = np.arange(months)[:, None]
    place = np.arange(places)
    seasons = 5 * np.sin(month * np.pi / 6 + place * 0.01)
    oscillation = np.sin(month * 0.13) * np.cos(place * 0.02)
    return run, [seasons + 0.004 * month + oscillation + noise([months, places], 14)]


def pkfit() -> Case:
    """Pharmacology: a Levenberg-Marquardt fit of an oral dose for each patient."""
    patients = pick(128_000, 2000)
    samples = 16
    steps = 15

    def run(data: Array, times: Array, start: Array) -> list[Array]:
        def fit(measured: Array) -> tuple[Array, Array]:
            def residual(params: Array) -> Array:
                return concentration(params, times) - measured

            def step(_: Array, carry: State) -> State:
                params, damping = carry
                error = residual(params)
                slopes = jax.jacobian(residual)(params)
                curvature = slopes.T @ slopes + damping * jnp.eye(3)
                trial = params - jnp.linalg.solve(curvature, slopes.T @ error)
                better = jnp.sum(residual(trial) ** 2) < jnp.sum(error**2)
                return jnp.where(better, trial, params), jnp.where(better, damping * 0.3, damping * 4)

            params, _ = lax.fori_loop(0, steps, step, (start, 1.0))
            return params, jnp.sum(residual(params) ** 2)

        params, misfit = jax.vmap(fit)(data)
        return [jnp.median(jnp.exp(params), 0), misfit]

    times = 0.25 + 0.1 * np.arange(samples) ** 2.0
    start = np.array([0.4, -1.8, 0.0])
    truth = start + noise([patients, 3], 15) - 0.5
    exact = jax.vmap(concentration, (0, None))(truth, times)
    data = exact * (0.9 + 0.2 * noise([patients, samples], 16))
    return run, [data, times, start]


def concentration(params: Array, times: Array) -> Array:
    """The one-compartment model of an oral dose. `params` holds the logarithms of its two rates and its volume."""
    absorption, elimination, volume = jnp.exp(params)
    scale = 10 * absorption / (volume * (absorption - elimination))
    return scale * (jnp.exp(-elimination * times) - jnp.exp(-absorption * times))
