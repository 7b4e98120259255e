"""The workloads, written as a user of each peer would. One that a peer has no fair form of gives None."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import transformer
from libraries import Array, Peer

COLUMNS = 4096


@dataclass
class Case:
    call: Callable[[], Array]
    calls: int = 1
    """The calls in one timed run on a GPU."""
    unit: str = "ms"
    scale: float = 1e3
    is_slow: bool = False
    """Whether one run after the first call must do."""


@functools.cache
def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def matrix(peer: Peer) -> Array:
    return peer.upload(normal(16384 if peer.on_gpu else 2048, COLUMNS))


def cg(peer: Peer) -> Case:
    xp, iterations, rng = peer.xp, 500 if peer.on_gpu else 200, np.random.default_rng(0)
    m = rng.integers(-50, 50, (2000, 2000)).astype(np.float64)
    a = peer.upload(m @ m.T)
    b = a @ peer.upload(rng.integers(-50, 50, 2000).astype(np.float64))

    def step(a: Array, x: Array, r: Array, p: Array) -> tuple[Array, ...]:
        alpha = xp.inner(r, r) / xp.inner(p, a @ p)
        after = r - alpha * (a @ p)
        return x + alpha * p, after, after + xp.inner(after, after) / xp.inner(r, r) * p, xp.linalg.norm(after)

    compiled = peer.compile(step)

    def solve() -> Array:
        x, r, p = b * 0, b, b
        for _ in range(iterations):
            x, r, p, norm = compiled(a, x, r, p)
            float(norm)
        return x

    return Case(solve, unit="us/iter", scale=1e6 / iterations)


def small_ops(peer: Peer) -> Case | None:
    start = peer.upload(normal(1024))

    def chain() -> Array:
        x = start
        for _ in range(5000):
            x = x * 1.0001
            x = x + 0.5
        return x

    return None if peer.compiler and peer.on_gpu else Case(chain, unit="us/op", scale=1e2)


def round_trip(peer: Peer) -> Case | None:
    x = peer.upload(normal(1))
    return None if peer.compiler else Case(lambda: sum((x + 1).item() for _ in range(500)), unit="us", scale=1e6 / 500)


def branches(peer: Peer) -> Case | None:
    ws = [peer.upload(w / 16) for w in normal(8, 256, 256)]

    def chain(w: Array) -> Array:
        return functools.reduce(lambda y, _: peer.xp.tanh(y @ w), range(50), w)

    return None if peer.compiler else Case(lambda: [chain(w) for w in ws], calls=10)


def iterated(step: Callable[[Array], tuple[Array, Array]], start: Array, peer: Peer) -> Case:
    """A loop whose step gives the next state and a number to read."""
    compiled = peer.compile(step)

    def solve() -> Array:
        state = start
        for _ in range(200):
            state, number = compiled(state)
            float(number)
        return state

    return Case(solve, unit="us/iter", scale=1e6 / 200)


def power_iteration(peer: Peer) -> Case:
    a = peer.upload(abs(normal(1024, 1024)))

    def step(v: Array) -> tuple[Array, Array]:
        after = a @ v
        after = after / peer.xp.linalg.norm(after)
        return after, abs(after - v).max()

    return iterated(step, peer.upload(np.ones(1024, np.float32)), peer)


def k_means(peer: Peer) -> Case:
    points = peer.upload(normal(16384, 8) + 20 * normal(16, 8, seed=1)[np.arange(16384) % 16])
    classes = peer.upload(np.arange(16)[:, None])

    def step(means: Array) -> tuple[Array, Array]:
        distances = ((points[:, None] - means) ** 2).sum(2)
        members = peer.xp.asarray(distances.argmin(1) == classes, dtype=points.dtype)
        after = members @ points / members.sum(1, keepdims=True).clip(1)
        return after, abs(after - means).max()

    return iterated(step, points[:16], peer)


def logistic(peer: Peer) -> Case:
    xp, x = peer.xp, peer.upload(normal(8192, 128))
    labels = peer.upload((normal(8192, 128) @ normal(128, seed=1) > 0).astype(np.float32))
    sigmoid, zero = getattr(xp, "sigmoid", lambda z: 1 / (1 + xp.exp(-z))), xp.zeros_like(labels[0])

    def step(w: Array) -> tuple[Array, Array]:
        z = x @ w
        loss = (xp.logaddexp(z, zero) - labels * z).mean()
        return w - 0.5 * ((sigmoid(z) - labels) @ x / len(x) + 0.01 * w), loss

    return iterated(step, x[0] * 0, peer)


def gelu_chain(peer: Peer) -> Case:
    def gelu(x: Array, w: Array, b: Array) -> Array:
        h = x * w + b
        return 0.5 * h * (1 + peer.xp.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))

    inputs = matrix(peer), peer.upload(normal(COLUMNS, seed=1)), peer.upload(normal(COLUMNS, seed=2))
    return Case(functools.partial(peer.compile(gelu), *inputs), calls=20)


def softmax(peer: Peer) -> Case:
    def from_primitives(x: Array) -> Array:
        e = peer.xp.exp(x - peer.xp.amax(x, -1, keepdims=True))
        return e / e.sum(-1, keepdims=True)

    return Case(functools.partial(peer.compile(from_primitives), matrix(peer)), calls=20)


def on_matrix(function: Callable[[Array], Array], calls: int, peer: Peer) -> Case | None:
    """One library call, which only PyTorch is timed on."""
    return Case(functools.partial(function, matrix(peer)), calls) if peer.is_torch and not peer.compiler else None


def sort(peer: Peer) -> Case | None:
    keys = peer.upload(normal(2**24))
    return None if peer.compiler else Case(lambda: peer.xp.argsort(keys, stable=True), calls=10)


def stencil(peer: Peer) -> Case:
    def step(u: Array) -> Array:
        inside = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        if hasattr(u, "at"):
            return u.at[1:-1, 1:-1].set(inside)
        out = u.clone() if peer.is_torch else u.copy()
        out[1:-1, 1:-1] = inside
        return out

    n = 8192 if peer.on_gpu else 2048
    return Case(functools.partial(peer.compile(step), peer.upload(normal(n, n))), calls=10)


def matmul(dtype: str, peer: Peer) -> Case | None:
    if (peer.compiler and peer.on_gpu) or not hasattr(peer.xp, dtype):
        return None
    n = 4096 if peer.on_gpu else 2048
    m = peer.xp.asarray(peer.upload(normal(n, n)), dtype=getattr(peer.xp, dtype))
    return Case(lambda: m @ m, calls=10)


def draws(peer: Peer) -> int:
    return 2**28 if peer.on_gpu else 2**24


def filled(method: str, parameters: tuple[float, ...], peer: Peer) -> Case | None:
    """One of PyTorch's samplers, into memory that it already has."""
    if not peer.is_torch or peer.compiler:
        return None
    return Case(functools.partial(getattr(peer.xp.empty(draws(peer), device="cuda"), method), *parameters), calls=5)


def of_normals(function: Callable[[Array], Array], peer: Peer) -> Callable[[], Array]:
    """Draws standard normals and applies `function`, compiled together where the peer compiles."""
    if peer.is_torch:
        return peer.compile(lambda: function(peer.xp.randn(draws(peer), device="cuda")))
    if peer.compiler:
        import jax

        keyed = peer.compile(lambda key: function(jax.random.normal(key, (draws(peer),), peer.xp.float32)))
        return functools.partial(keyed, jax.random.key(0))
    rng = peer.xp.random.default_rng(0)
    return lambda: function(rng.standard_normal(draws(peer), dtype=peer.xp.float32))


def monte_carlo(peer: Peer) -> Case:
    mean = of_normals(lambda z: (100 * peer.xp.exp(0.03 + 0.2 * z) - 100).clip(0, None).mean(), peer)
    return Case(lambda: float(mean()), calls=5)


def multinomial(k: int, peer: Peer) -> Case | None:
    if not peer.is_torch or peer.compiler:
        return None
    return Case(functools.partial(peer.xp.multinomial, peer.xp.rand(4096, 50257, device="cuda"), k), calls=5)


def polar(shape: tuple[int, ...], dtype: str, peer: Peer) -> Case | None:
    """By the SVD, which is all that PyTorch has, and what SciPy does."""
    if peer.compiler or (peer.on_gpu and not peer.is_torch):
        return None
    xp, n = peer.xp, shape[-1]
    left, right = (xp.linalg.qr(peer.upload(normal(*size).astype(float)))[0] for size in (shape, (*shape[:-2], n, n)))
    a = xp.asarray((left * peer.upload(np.logspace(0, -4, n))) @ right, dtype=getattr(xp, dtype))

    def by_svd() -> Array:
        u, s, vh = xp.linalg.svd(
            a, full_matrices=False, **({"driver": "gesvdj" if n <= 1024 else "gesvd"} if peer.on_gpu else {})
        )
        return u @ vh, (vh.mT * s[..., None, :]) @ vh

    return Case(by_svd, is_slow=peer.on_gpu)


def gpt2_decode(peer: Peer) -> Case | None:
    return Case(transformer.decode(peer, 256), unit="ms/token", scale=1e3 / 256) if peer.is_torch else None


POLAR_SHAPES = {
    "256": (256, 256),
    "512": (512, 512),
    "1024": (1024, 1024),
    "4096": (4096, 4096),
    "tall": (16384, 1024),
    "batch": (1024, 64, 64),
}

WORKLOADS: dict[str, Callable[[Peer], Case | None]] = {
    "cg": cg,
    "small_ops": small_ops,
    "round_trip": round_trip,
    "branches": branches,
    "power_iteration": power_iteration,
    "k_means": k_means,
    "logistic": logistic,
    "gelu_chain": gelu_chain,
    "softmax": softmax,
    "sum_all": functools.partial(on_matrix, lambda x: x.sum(), 20),
    "sum_axis0": functools.partial(on_matrix, lambda x: x.sum(0), 20),
    "transpose_copy": functools.partial(on_matrix, lambda x: x.t().contiguous(), 20),
    "cumsum": functools.partial(on_matrix, lambda x: x.view(-1).cumsum(0), 10),
    "sort": sort,
    "stencil": stencil,
    "matmul_f32": functools.partial(matmul, "float32"),
    "matmul_f64": functools.partial(matmul, "float64"),
    "matmul_bf16": functools.partial(matmul, "bfloat16"),
    "uniform": functools.partial(filled, "uniform_", ()),
    "normal": lambda peer: Case(of_normals(lambda z: z, peer), calls=5),
    "log_normal": functools.partial(filled, "log_normal_", (0, 1)),
    "exponential": functools.partial(filled, "exponential_", ()),
    "geometric": functools.partial(filled, "geometric_", (0.1,)),
    "bernoulli": functools.partial(filled, "bernoulli_", (0.3,)),
    "dropout": lambda peer: on_matrix(lambda x: peer.xp.native_dropout(x, 0.1, True), 20, peer),
    "monte_carlo": monte_carlo,
    "multinomial_1": functools.partial(multinomial, 1),
    "multinomial_64": functools.partial(multinomial, 64),
    "gpt2_decode": gpt2_decode,
    "train_step": lambda peer: Case(transformer.train(peer), calls=10) if peer.is_torch else None,
}
WORKLOADS |= {
    f"polar_{name}_f{bits}": functools.partial(polar, shape, f"float{bits}")
    for name, shape in POLAR_SHAPES.items()
    for bits in (32, 64)
}
