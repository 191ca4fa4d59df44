"""Dense matmuls against cuBLAS, on the linear layers of an 8B Llama."""

import itertools
from functools import partial

import torch

import tilewright as tw
from benchmarks.matmul.timing import copies_for, relative_error, replay_us, verdict

LAYERS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
SHAPES = [(m, n, k) for m, (n, k) in itertools.product((1, 16, 64, 256, 1024, 4096), LAYERS)]


def operands(m, n, k, dtype=torch.bfloat16):
    a = torch.randn(m, k, device="cuda").to(dtype)
    weights = torch.randn(copies_for(n * k * dtype.itemsize), n, k, device="cuda").to(dtype)
    return a, weights.mT.unbind()


def compare(a, weights, functions):
    """The time of each function, once it is seen to agree with the first."""
    reference = next(iter(functions.values()))(a, weights[0])
    for name, function in functions.items():
        error = relative_error(function(a, weights[0]), reference)
        assert error < 1e-2, f"{name} is off by {error}"
    return replay_us({name: [partial(f, a, b) for b in weights] for name, f in functions.items()})


def bf16() -> bool:
    functions = {
        "cublas": torch.matmul,
        "planned": tw.matmul,
        "invariant": partial(tw.matmul, batch_invariant=True),
    }
    print("    m      n      k  cuBLAS us  planned  batch-invariant")
    planned, invariant = [], []
    for m, n, k in SHAPES:
        us = compare(*operands(m, n, k), functions)
        planned.append(us["cublas"] / us["planned"])
        invariant.append(us["cublas"] / us["invariant"])
        print(f"{m:5} {n:6} {k:6} {us['cublas']:10.1f} {planned[-1]:8.3f} {invariant[-1]:16.3f}")
    return verdict("bf16", planned, 1.03, 0.90) & verdict("batch-invariant", invariant, 0.90)


def fp8() -> bool:
    scale = torch.tensor(0.5, device="cuda")
    peer = partial(torch._scaled_mm, scale_a=scale, scale_b=scale, out_dtype=torch.bfloat16)
    ours = partial(tw.matmul, a_scale=scale, b_scale=scale)
    print("    m      n      k  _scaled_mm us  planned  with fast sums: us  planned")
    accurate, fast = [], []
    for m, n, k in SHAPES:
        functions = {
            "peer": peer,
            "ours": ours,
            "fast peer": partial(peer, use_fast_accum=True),
            "fast ours": partial(ours, max_num_imprecise_acc=k),
        }
        us = compare(*operands(m, n, k, torch.float8_e4m3fn), functions)
        accurate.append(us["peer"] / us["ours"])
        fast.append(us["fast peer"] / us["fast ours"])
        print(
            f"{m:5} {n:6} {k:6} {us['peer']:14.1f} {accurate[-1]:8.3f} "
            f"{us['fast peer']:19.1f} {fast[-1]:8.3f}"
        )
    return verdict("fp8", accurate, 0.95) & verdict("fp8, fast sums", fast, 0.95)
