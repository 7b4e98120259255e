"""The two transformers in PyTorch. Compiled, each runs in a CUDA graph."""

from collections.abc import Callable

from libraries import Array, Peer

HEAD = 64
Weights = dict[str, Array]


def random_weights(peer: Peer, layers: int, width: int, symbols: int, dtype: Array) -> Weights:
    sizes = {"qkv": (3, 1), "mix": (1, 1), "up": (4, 1), "down": (1, 4)}
    shapes: dict[str, tuple[int, ...]] = {"symbols": (symbols, width), "places": (1024, width)}
    for norm in ["last", *(f"{layer}.{name}" for layer in range(layers) for name in ("attend", "feed"))]:
        shapes |= {norm: (width,), f"{norm}.bias": (width,)}
    for layer in range(layers):
        for name, (outputs, inputs) in sizes.items():
            shapes |= {f"{layer}.{name}": (outputs * width, inputs * width), f"{layer}.{name}.bias": (outputs * width,)}
    return {name: 0.02 * peer.xp.randn(shape, device="cuda", dtype=dtype) for name, shape in shapes.items()}


def logits(peer: Peer, weights: Weights, layers: int, ids: Array, places: Array, cache: list[Array] | None) -> Array:
    """With a cache it generates, and without one it trains."""
    functional = peer.xp.nn.functional

    def linear(x: Array, name: str) -> Array:
        return functional.linear(x, weights[name], weights[f"{name}.bias"])

    def norm(x: Array, name: str) -> Array:
        return functional.layer_norm(x, x.shape[-1:], weights[name], weights[f"{name}.bias"])

    x = functional.embedding(ids, weights["symbols"]) + functional.embedding(places, weights["places"])
    mask = None if cache is None else peer.xp.arange(cache[0].shape[2], device="cuda") <= places[:, None]
    for layer in range(layers):
        q, k, v = linear(norm(x, f"{layer}.attend"), f"{layer}.qkv").unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        if cache is not None:
            k, v = cache[2 * layer].index_copy_(2, places, k), cache[2 * layer + 1].index_copy_(2, places, v)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=cache is None)
        x = x + functional.dropout(linear(mixed.transpose(1, 2).flatten(2), f"{layer}.mix"), 0.2, cache is None)
        hidden = functional.gelu(linear(norm(x, f"{layer}.feed"), f"{layer}.up"), approximate="tanh")
        x = x + functional.dropout(linear(hidden, f"{layer}.down"), 0.2, cache is None)
    return norm(x, "last") @ weights["symbols"].T


def decode(peer: Peer, tokens: int) -> Callable[[], Array]:
    torch = peer.xp
    weights = random_weights(peer, 12, 768, 50257, torch.bfloat16)
    cache = [torch.zeros(1, 12, tokens, HEAD, dtype=torch.bfloat16, device="cuda") for _ in range(24)]
    ids, place = (torch.zeros(shape, dtype=torch.long, device="cuda") for shape in ((1, 1), (1,)))

    def advance() -> None:
        ids.copy_(logits(peer, weights, 12, ids, place, cache).argmax(-1))
        place.add_(1)

    step = advance
    if peer.compiler:
        compiled = torch.compile(advance, fullgraph=True, options={"coordinate_descent_tuning": True})
        compiled()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            compiled()
        step = graph.replay

    def generate() -> Array:
        place.zero_()
        for _ in range(tokens):
            step()
            ids.item()
        return ids

    return generate


def train(peer: Peer) -> Callable[[], Array]:
    torch = peer.xp
    weights = {name: w.requires_grad_() for name, w in random_weights(peer, 6, 384, 256, torch.float32).items()}
    batch, places = torch.randint(256, (64, 257), device="cuda"), torch.arange(256, device="cuda")
    optimizer = torch.optim.AdamW(weights.values(), fused=True)

    def loss() -> Array:
        with torch.autocast("cuda", torch.bfloat16):
            predicted = logits(peer, weights, 6, batch[:, :-1], places, None)
            return torch.nn.functional.cross_entropy(predicted.flatten(0, 1), batch[:, 1:].flatten())

    compiled = torch.compile(loss, mode="reduce-overhead") if peer.compiler else loss

    def step() -> Array:
        value = compiled()
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return step
