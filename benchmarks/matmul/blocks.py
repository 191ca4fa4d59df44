"""fp8 with scales for blocks, against DeepGEMM. `deep_gemm` must be importable."""

import random
from functools import partial

import torch

import tilewright as tw
from benchmarks.matmul.dense import compare, draw, operands
from benchmarks.matmul.timing import compile_in_parallel, verdict


def rivals(m: int, n: int, k: int) -> tuple:
    """The operands, and the functions. Each gets the activations' scales as it prefers them."""
    import deep_gemm

    a, weights = operands(m, n, k, torch.float8_e4m3fn)
    a_scale, b_scale = (torch.rand(lines, k // 128, device="cuda") + 0.5 for lines in (m, n // 128))
    by_columns = a_scale.new_empty(k // 128, m + -m % 4).T[:m].copy_(a_scale)

    def peer(a, b):
        out = a.new_empty(m, n, dtype=torch.bfloat16)
        deep_gemm.fp8_gemm_nt((a, by_columns), (b.T, b_scale), out)
        return out

    ours = partial(tw.matmul, a_scale=a_scale, b_scale=b_scale.T)
    return a, weights, {"deep_gemm": peer, "ours": ours}


def _compile(shape: tuple[int, int, int]) -> None:
    a, weights, functions = rivals(*shape)
    for function in functions.values():
        function(a, weights[0])


def drawn(seed: int, count: int = 16) -> bool:
    rng, ratios = random.Random(seed), []
    shapes = [draw(rng) for _ in range(count)]
    compile_in_parallel(_compile, shapes)
    print("    m      n      k  DeepGEMM us  ratio")
    for m, n, k in shapes:
        us = compare(*rivals(m, n, k))
        ratios.append(us["deep_gemm"] / us["ours"])
        print(f"{m:5} {n:6} {k:6} {us['deep_gemm']:12.1f} {ratios[-1]:6.3f}", flush=True)
    return verdict("fp8 in blocks", ratios, 0.95)
