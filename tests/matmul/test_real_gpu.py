"""What only a real GPU can show: its own rounding, races within a program, and full sizes."""

import itertools
from functools import partial

import pytest
import torch

import tilewright as tw
from tests.matmul.oracle import (
    activate,
    assert_close,
    interleaved_moe,
    ragged_product,
    randn,
    random_mxfp4,
)
from tilewright.hardware import gpu_from_properties
from tilewright.matmul.planner.choose import decide
from tilewright.matmul.planner.problem import Problem

pytestmark = pytest.mark.usefixtures("real_gpu")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
PAIRS = [("bf16", "bf16"), ("fp8", "fp8"), ("bf16", "fp8"), ("bf16", "mxfp4"), ("fp32", "fp32")]


def weights_of(dtype, *batch, k, n):
    """The weights, their scale, and their values."""
    if dtype == "mxfp4":
        return random_mxfp4(*batch, k=k, n=n)
    b = randn(*batch, n, k, dtype=DTYPES[dtype]).mT
    return b, None, b


@pytest.mark.parametrize(("dtype", "weight_dtype"), PAIRS)
@pytest.mark.parametrize("experts", [0, 8])
def test_every_candidate_is_right_and_repeats_its_bits(dtype, weight_dtype, experts):
    m, n, k = 8192, 5760, 2880
    a = randn(m, k, dtype=DTYPES[dtype])
    b, scale, values = weights_of(weight_dtype, *[experts] * (experts > 0), k=k, n=n)
    if experts:
        counts = torch.randint(experts, (m,), device="cuda").bincount()
        gather = torch.randperm(m, device="cuda")
        call = partial(tw.matmul, a, b, b_scale=scale, rows_per_expert=counts, gather=gather)
        expected = ragged_product(a.double()[gather], values, counts.tolist())
    else:
        call, expected = partial(tw.matmul, a, b, b_scale=scale), a.double() @ values.double()
    problem = Problem(
        m=m,
        n=n,
        k=k,
        dtype=dtype,
        weight_dtype=weight_dtype,
        experts=experts,
        gather=experts > 0,
        out_dtype="fp32" if dtype == "fp32" else "bf16",
    )
    gpu = gpu_from_properties(torch.cuda.get_device_properties())
    unsteady = []
    # These once varied from run to run, when Triton 3.6 refilled registers that were in use.
    tall = {"block_m": 256, "block_n": 128, "block_k": 64, "num_warps": 8, "num_stages": 3}
    scopes = [{}, {"tma": True}, tall] if weight_dtype == "mxfp4" else [{}]
    for plan, _ in (entry for fixed in scopes for entry in decide(problem, gpu, fixed).ranked):
        first = call(plan=plan)
        if not all(torch.equal(call(plan=plan), first) for _ in range(40)):
            unsteady.append(plan)
        else:
            assert_close(first, expected)
    assert unsteady == []


@pytest.mark.parametrize(("dtype", "weight_dtype"), PAIRS)
@pytest.mark.parametrize("layout", ["interleaved", "stacked"])
def test_batch_invariance_across_every_change_of_tile(dtype, weight_dtype, layout):
    a, bias = randn(4096, 2048, dtype=DTYPES[dtype]), randn(4096)
    b, scale, _ = weights_of(weight_dtype, k=2048, n=4096)
    options = {"bias": bias, "activation": "swiglu", "out_dtype": torch.float32}
    options["swiglu_layout"] = layout
    call = partial(tw.matmul, b=b, b_scale=scale, batch_invariant=True, **options)
    whole = call(a)
    for m in 1, 17, 33, 64, 100, 256, 500, 1000, 1500:
        assert torch.equal(call(a[-m:]), whole[-m:]), m


@pytest.mark.parametrize(("dtype", "weight_dtype"), PAIRS[:4])
@pytest.mark.parametrize("contiguous", ["k", "n"])
def test_every_candidate_reads_stacked_weights(dtype, weight_dtype, contiguous):
    m, n, k, experts = 4096, 2880, 1024, 4
    a, counts = randn(m, k, dtype=DTYPES[dtype]), [1000, 0, 3000, 96]
    b, scale, values = weights_of(weight_dtype, experts, k=k, n=n)
    expected = activate(ragged_product(a, values, counts), "swiglu", "stacked")
    call = partial(
        *(tw.matmul, a, b if contiguous == "k" else b.contiguous()),
        **{"b_scale": scale, "rows_per_expert": torch.tensor(counts, device="cuda")},
        **{"activation": "swiglu", "swiglu_layout": "stacked"},
    )
    kinds = {"dtype": dtype, "weight_dtype": weight_dtype, "k_major": contiguous == "k"}
    problem = Problem(m=m, n=n, k=k, experts=experts, activation="swiglu", **kinds)
    gpu = gpu_from_properties(torch.cuda.get_device_properties())
    for plan, _ in decide(problem, gpu, {}).ranked:
        first = call(plan=plan)
        assert_close(first, expected)
        assert all(torch.equal(call(plan=plan), first) for _ in range(10)), plan


def test_a_batch_invariant_layer():
    x, logits = randn(4096, 1024), randn(4096, 16)
    weights = randn(16, 1024, 1024).mT, randn(16, 1024, 512).mT
    whole = interleaved_moe(x, *weights, logits=logits, top_k=4, batch_invariant=True)
    for m in 1, 50, 200, 1000:
        part = interleaved_moe(x[-m:], *weights, logits=logits[-m:], top_k=4, batch_invariant=True)
        assert torch.equal(part, whole[-m:]), m


@pytest.mark.parametrize("tma", [True, False])
def test_operands_and_results_of_more_than_2_to_the_31_elements(tma):
    a, b = torch.randn(2**23 + 999, 256, device="cuda", dtype=torch.bfloat16), randn(256, 256)
    result = tw.matmul(a, b, plan={"tma": tma})
    for rows in slice(0, 999), slice(-1999, None):
        assert_close(result[rows], a[rows].double() @ b.double())


def test_overlapped_launches_wait_for_their_inputs():
    shift = torch.eye(2048, device="cuda", dtype=torch.bfloat16).roll(1, 1)
    start = x = randn(16, 2048)
    for split_k in 1, 4:
        tw.matmul(x, shift, plan={"split_k": split_k})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for split_k in (1, 4, 1) * 100:
            x = tw.matmul(x, shift, plan={"split_k": split_k})
    graph.replay()
    assert torch.equal(x, start.roll(300, 1))


@pytest.mark.parametrize("split_k", [1, 2])
def test_repeated_calls_follow_their_addresses_and_contents(split_k):
    rows, weights, biases = randn(2, 16, 512), randn(2, 256, 512).mT, randn(2, 256)
    for _ in range(4):  # the third of each is made from memory
        for a, b, bias in itertools.product(rows.normal_(), weights, biases):
            result = tw.matmul(a, b, bias=bias, plan={"split_k": split_k})
            assert_close(result, a.double() @ b.double() + bias)


def test_inductor_compiles_around_the_ops():
    def model(x, w, up, down):
        hidden = tw.matmul(x + 1, w)
        return interleaved_moe(hidden, up, down, logits=hidden[:, :3], top_k=2) * 2

    inputs = randn(24, 64), randn(64, 64) / 8, randn(3, 64, 64).mT, randn(3, 32, 64)
    assert torch.equal(torch.compile(model, fullgraph=True)(*inputs), model(*inputs))


def test_the_gradient_through_separate_gates_repeats_its_bits():
    x, logits = randn(2048, 256, dtype=torch.float32).requires_grad_(), randn(2048, 8)
    gate, up, down = randn(3, 8, 256, 256, dtype=torch.float32) / 16

    def gradient():
        return torch.autograd.grad(tw.moe(x, up, down, gate=gate, logits=logits, top_k=6).sum(), x)

    (first,) = gradient()
    assert all(torch.equal(*gradient(), first) for _ in range(10))
