"""The peers, behind the few calls in which they differ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Array = Any
Function = Callable[..., Array]


@dataclass
class Peer:
    xp: Any
    """The module of array functions."""
    on_gpu: bool
    upload: Callable[[Array], Array]
    wait: Callable[[Array], object]
    compiler: Callable[[Function], Function] | None = None

    @property
    def is_torch(self) -> bool:
        return bool(self.xp.__name__ == "torch")

    def compile(self, function: Function) -> Function:
        return self.compiler(function) if self.compiler else function


def torch_peer(compiled: bool) -> Peer:
    import torch

    compiler = torch.compile if compiled else None
    return Peer(torch, True, lambda a: torch.as_tensor(a).cuda(), lambda _: torch.cuda.synchronize(), compiler)


def jax_peer(platform: str) -> Peer:
    import jax

    jax.config.update("jax_platforms", platform)
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_default_matmul_precision", "highest")
    return Peer(jax.numpy, platform != "cpu", jax.numpy.asarray, jax.block_until_ready, jax.jit)


def cupy_peer() -> Peer:
    import cupy

    return Peer(cupy, True, cupy.asarray, lambda _: cupy.cuda.Device().synchronize())


PEERS: dict[str, Callable[[], Peer]] = {
    "torch": lambda: torch_peer(compiled=False),
    "inductor": lambda: torch_peer(compiled=True),
    "jax": lambda: jax_peer("cuda"),
    "cupy": cupy_peer,
    "numpy": lambda: Peer(np, False, np.asarray, lambda _: None),
    "jax-cpu": lambda: jax_peer("cpu"),
}
