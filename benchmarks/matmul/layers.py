"""Whole mixture-of-experts layers, routing included, against the fastest of their peers."""

import itertools
import random
from functools import partial
from typing import NamedTuple

import torch

import tilewright as tw
from benchmarks.matmul.timing import (
    compile_in_parallel,
    copies_for,
    relative_error,
    replay_us,
    verdict,
)

# hidden, intermediate, experts, top-k
MODELS = {
    "Qwen3-30B": (2048, 768, 128, 8),
    "Mixtral": (4096, 14336, 8, 2),
    "gpt-oss-20b": (2880, 2880, 32, 4),
}
TOKENS = (1, 32, 512, 8192)
_MOST_WEIGHTS = 1_600_000_000  # of a layer, as in the largest models' share of one GPU


class Layer(NamedTuple):
    hidden: int
    inner: int
    experts: int
    top_k: int
    tokens: int
    kind: str  # uniform, skewed, mxfp4, or checkpoint: stacked weights, for which vLLM is tuned


def _layers(models, tokens, kind: str) -> list[Layer]:
    return [Layer(*MODELS[model], each, kind) for model, each in itertools.product(models, tokens)]


def _random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def random_mxfp4(experts, k, n):
    random_bytes = partial(torch.randint, device="cuda", dtype=torch.uint8)
    scales = random_bytes(118, 122, (experts, n, k // 32))
    return random_bytes(256, (experts, n, k // 2)).mT, scales.mT


def calls_of(layer: Layer, *, alike: bool = False) -> dict:
    """One call of each rival, all on one new set of weights.

    Rivals differ in where they take the gates to be. If `alike`, some get a reordered copy, so that
    all have the same result.
    """
    from benchmarks.matmul import peers

    hidden, inner, experts, top_k, tokens, kind = layer
    x, logits = _random(tokens, hidden), torch.randn(tokens, experts, device="cuda")
    if kind == "skewed":  # Zipf's law: an expert's odds fall as one over its rank
        logits -= torch.arange(1, experts + 1, device="cuda").log()
    ours = partial(tw.moe, x, logits=logits, top_k=top_k, swiglu_layout="interleaved")
    if kind == "mxfp4":
        up, down = random_mxfp4(experts, hidden, 2 * inner), random_mxfp4(experts, inner, hidden)
        weights, precisions = zip(*(peers.swizzled_mxfp4(*w) for w in (up, down)), strict=True)
        theirs = partial(peers.triton_kernels_layer, x, *weights, logits, top_k, precisions)
        calls = {"ours": partial(ours, up[0], down[0], up_scale=up[1], down_scale=down[1])}
    else:
        up = _random(experts, 2 * inner, hidden).mul_(hidden**-0.5).mT
        down = _random(experts, hidden, inner).mul_(inner**-0.5).mT
        halves = torch.cat([up.mT[:, ::2], up.mT[:, 1::2]], 1).mT if alike else up
        theirs = partial(peers.triton_kernels_layer, x, up, down, logits, top_k)
        calls = {
            "ours": partial(ours, up, down),
            "grouped_mm": partial(peers.grouped_mm_layer, x, halves, down, logits, top_k),
        }
    if kind == "checkpoint":
        from benchmarks.matmul import vllm_peer

        calls["ours"] = partial(ours, halves, down, swiglu_layout="stacked")
        calls["vllm"] = vllm_peer.prepared_layer(x, halves.mT, down.mT, logits, top_k)
    if top_k & top_k - 1:  # triton_kernels routes only to a power of two of experts
        return calls
    return {**calls, "triton_kernels": theirs, "unsplit": partial(theirs, split_k=1)}


def check(layer: Layer) -> None:
    calls = calls_of(layer, alike=True)
    result = calls["ours"]()
    for name, call in calls.items():
        error = relative_error(call().view_as(result), result)
        assert error < 2e-2, f"{name} differs by {error} on {layer}"
    del calls
    torch.cuda.empty_cache()


def weight_bytes(layer: Layer) -> float:
    """Of the experts that uniform routing is expected to use."""
    used = layer.experts * (1 - (1 - layer.top_k / layer.experts) ** layer.tokens)
    return used * 3 * layer.hidden * layer.inner * (17 / 32 if layer.kind == "mxfp4" else 2)


def time_us(layer: Layer) -> dict:
    sets = [calls_of(layer) for _ in range(copies_for(weight_bytes(layer)))]
    return replay_us({name: [calls[name] for calls in sets] for name in sets[0]}, rounds=5)


def compare(name: str, layers: list[Layer], *target: float) -> bool:
    compile_in_parallel(check, layers, most=6)
    print(
        "hidden inner experts top_k tokens |  ours us  TB/s | triton_kernels grouped vLLM | ratio"
    )
    ratios = []
    for layer in layers:
        us = time_us(layer)
        torch.cuda.empty_cache()
        ours = us.pop("ours")
        ratios.append(min(us.values()) / ours)
        theirs = (
            min(us.get("triton_kernels", 0), us.get("unsplit", 0)),
            us.get("grouped_mm"),
            us.get("vllm"),
        )
        print(
            "{:6} {:5} {:7} {:5} {:6} |".format(*layer),
            f"{ours:8.1f} {weight_bytes(layer) / ours / 1e6:5.2f} |",
            *(f"{each or float('nan'):8.1f}" for each in theirs),
            f"| {ratios[-1]:5.2f}",
            flush=True,
        )
    return verdict(name, ratios, *target)


def moe() -> bool:
    met = compare("uniform", _layers(MODELS, TOKENS, "uniform"), 1.3, 1.0)
    compare("skewed", _layers(MODELS, TOKENS[2:], "skewed"))
    return met & compare("gpt-oss-20b", _layers(["gpt-oss-20b"], TOKENS, "mxfp4"), 1.0)


def draw(rng: random.Random, sizes: list[tuple[int, int]], kind: str) -> Layer:
    """`sizes` are experts and their inner size. The more experts there are, the more are used."""
    experts, inner = rng.choice(sizes)
    widest = min(7168, max(2048, _MOST_WEIGHTS // (3 * experts * inner)))
    top_k = min(rng.choice((8, 10)) if experts > 256 else 8, max(2, experts // rng.choice((8, 16))))
    hidden = 256 * rng.randint(8, widest // 256)
    return Layer(hidden, inner, experts, top_k, round(2 ** rng.uniform(0, 13)), kind)


def drawn(seed: int, count: int = 30) -> bool:
    from benchmarks.matmul import vllm_peer

    rng, sizes = random.Random(seed), sorted(s for s in vllm_peer.tuned_configs() if s[0] >= 8)
    return compare("layers", [draw(rng, sizes, "checkpoint") for _ in range(count)], 1.2, 0.98)


def drawn_mxfp4(seed: int, count: int = 10) -> bool:
    rng, sizes = random.Random(seed), list(itertools.product((32, 64, 128), range(1024, 3073, 64)))
    return compare("mxfp4", [draw(rng, sizes, "mxfp4") for _ in range(count)], 1.0)
