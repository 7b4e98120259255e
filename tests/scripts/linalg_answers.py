"""Has SciPy and NumPy produce the answers that tests/src/linalg compares with.

`linalg_answers.py write` rewrites tests/data/linalg.npz, and `linalg_answers.py check` fails if that is out of date.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

DATA = Path(__file__).parent.parent / "data" / "linalg.npz"
Array = NDArray[Any]


def conditioned(rng: np.random.Generator, rows: int, columns: int, kappa: float) -> Array:
    """A matrix that f32 holds exactly."""
    u, _, vh = np.linalg.svd(rng.standard_normal((rows, columns)), full_matrices=False)
    return np.asarray(np.round((u * np.geomspace(1, 1 / kappa, len(vh))) @ vh * 2**20) / 2**20)


def generate() -> dict[str, Array]:
    rng = np.random.default_rng(0)
    answers: dict[str, Array] = {}
    for number, case in enumerate([(3, 3, 1.0), (5, 2, 10.0), (4, 9, 100.0), (40, 40, 100.0), (100, 12, 30.0)]):
        a = conditioned(rng, *case)
        answers |= dict(zip([f"polar {number} {part}" for part in "auh"], [a, *scipy.linalg.polar(a)], strict=True))
    a = np.stack([conditioned(rng, 6, 6, 20) for _ in range(4)]).reshape(2, 2, 6, 6)
    b, positive = rng.standard_normal((2, 1, 6, 3)), a @ a.mT
    deficient, target = np.repeat(conditioned(rng, 9, 3, 5), [1, 2, 1], axis=1), rng.standard_normal((9, 2))
    solution, _, rank, values = np.linalg.lstsq(deficient, target)
    return answers | {
        "a": a,
        "b": b,
        "positive": positive,
        "cholesky": np.linalg.cholesky(positive),
        "eigenvalues": np.linalg.eigvalsh(a),
        "singular values": np.linalg.svdvals(a),
        "r": np.abs(np.linalg.qr(a).R),
        "solve": np.linalg.solve(a, b),
        "solve vector": np.linalg.solve(a, b[0, 0, :, 0]),
        "lower": scipy.linalg.solve_triangular(positive, b, lower=True),
        "upper": scipy.linalg.solve_triangular(positive, b),
        "inv": np.linalg.inv(a),
        "det": np.linalg.det(a),
        "sign": np.linalg.slogdet(a).sign,
        "logabsdet": np.linalg.slogdet(a).logabsdet,
        "deficient": deficient,
        "target": target,
        "lstsq": solution,
        "lstsq residuals": ((deficient @ solution - target) ** 2).sum(0),
        "lstsq rank": np.asarray(rank),
        "lstsq values": values,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["write", "check"])
    command, answers = parser.parse_args().command, generate()
    if command == "write":
        np.savez_compressed(DATA, allow_pickle=False, **answers)
    stored = dict(np.load(DATA))
    # The last digits depend on the processor's BLAS kernels.
    if stored.keys() != answers.keys() or not all(np.allclose(stored[k], answers[k], 1e-11, 1e-12) for k in stored):
        sys.exit(f"{DATA} is out of date; run `linalg_answers.py write`")
    print(f"{len(answers)} arrays are up to date")


if __name__ == "__main__":
    main()
