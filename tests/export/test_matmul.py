"""`tw.matmul` and `tw.moe` as launches."""

import itertools

import pytest
import torch

import tilewright as tw
from tests.export.conftest import assert_same, random
from tilewright.hardware import find_gpu
from tilewright.matmul import exported
from tilewright.matmul.planner.choose import decide
from tilewright.matmul.planner.problem import Problem

pytestmark = pytest.mark.any_triton


def half(*shape):
    return random(*shape, dtype=torch.float16) / 4


def test_a_matmul_of_any_sizes(built):
    def function(a, b, bias):
        return tw.matmul(a, b, bias=bias, activation="gelu", batch_invariant=True)

    library = built(function, half(8, 64), half(64, 32), half(32))
    assert library.callbacks == []
    for m, k, n in (
        (8, 64, 32),
        (0, 4, 4),
        (1, 1, 1),
        (5, 0, 3),
        (4, 16, 0),
        (33, 65, 17),
        (130, 64, 8),
    ):
        a, b, bias = half(m, k), half(k, n), half(n)
        expected = torch.nn.functional.gelu(a.float() @ b.float() + bias)
        torch.testing.assert_close(library(a, b, bias).float(), expected, rtol=2e-3, atol=2e-3)
    with pytest.raises(tw.UnsupportedError, match="columns, but `b` has"):
        library(half(2, 3), half(4, 5), half(5))


def test_streamed_tiles_give_pythons_bits_for_any_rows(built):
    b, plan = half(80, 320).T, {"stream_k": True, "block_m": 16, "block_n": 64, "idle_sms": 125}

    def function(a):
        return tw.matmul(a, b, plan=plan | {"block_k": 32})

    library = built(function, half(40, 320), dynamic={"a": {0: ("rows", range(1, 201))}})
    for rows in 1, 40, 112, 200:
        assert_same(function, library, half(rows, 320))


def test_experts_and_computed_scales_need_no_callback(built):
    up, down = half(4, 32, 64), half(4, 32, 32)

    def counts_for(rows):
        return torch.tensor([1, 0, 2, 1], device="cuda") * (rows // 8)

    def function(x, logits, counts):
        y = tw.moe(x, up, down, logits=logits, top_k=2, swiglu_layout="interleaved")
        narrow, scales = tw.matmul(y, down, rows_per_expert=counts, out_scale="row")
        return y, narrow.view(torch.uint8), scales

    tokens = {0: ("tokens", range(201))}
    library = built(
        function, half(8, 32), half(8, 4), counts_for(8), dynamic={"x": tokens, "logits": tokens}
    )
    assert library.callbacks == []
    for count in 8, 0, 1, 200:
        assert_same(function, library, half(count, 32), half(count, 4), counts_for(count))


def test_ranges_of_rows_split_sums_as_python_does():
    gpu, sizes = find_gpu("h100"), {"n": 768, "k": 3072}
    dtypes = dict.fromkeys(("dtype", "weight_dtype", "out_dtype"), "fp32")
    rows = [m for m in exported._ROWS if m <= 128]
    ranges = exported._plan_ranges(Problem(m=48, **sizes, **dtypes), gpu, rows, ())
    assert len(ranges) > 2 and all(a[0] < b[0] for a, b in itertools.pairwise(ranges))
    for m in range(1, 129):
        plan = next(plan for most, plan in ranges if m <= most)
        own = decide(Problem(m=m, **sizes, **dtypes), gpu, {}).plan
        assert plan == own if m == 48 else plan.split_k == own.split_k


def test_autocast_stacked_weights_and_indices(built):
    weights = random(32, 64) / 4

    def function(x, rows):
        with torch.autocast("cuda", torch.float16):
            gated = {"activation": "clamped_swiglu", "swiglu_layout": "stacked"}
            return tw.matmul(x, weights, gather=rows, scatter=rows, **gated)

    rows = torch.tensor([2, -1, 0, 1], device="cuda")
    library = built(function, random(4, 32), rows, dynamic=False)
    assert library(random(4, 32), rows).dtype == torch.float16
    assert_same(function, library, random(4, 32), rows.flip(0))
