"""fp8 with a scale for each 128 by 128 weights, and for each 128 of a row of activations."""

import pytest
import torch

import tilewright as tw
from tests.matmul.oracle import activate, assert_close, layer, randn, random_blocks, route
from tests.matmul.test_backward import assert_same_gradients

pytestmark = pytest.mark.usefixtures("cuda")


@pytest.mark.parametrize(
    ("m", "n", "k", "plan"),
    [
        (5, 272, 400, {"split_k": 3}),
        (70, 128, 256, {"block_m": 64, "block_n": 128, "split_k": 1}),
        (130, 272, 144, {"block_m": 128, "block_n": 128, "block_k": 64, "split_k": 1}),
        (130, 272, 400, {"block_m": 128, "block_n": 128, "num_warps": 4, "split_k": 2}),
        (70, 144, 656, {"block_m": 64, "block_n": 128, "block_k": 256, "split_k": 2}),
    ],
)
def test_both_operands(m, n, k, plan):
    a, scales = randn(2, m, k, dtype=torch.float8_e4m3fn), torch.rand(2, m, -(-k // 128)).cuda()
    b, b_scale, values = random_blocks(k=k, n=n)
    result = tw.matmul(a, b, a_scale=scales, b_scale=b_scale, plan=plan)
    assert_close(result, a.double() * scales.repeat_interleave(128, -1)[..., :k] @ values)


@pytest.mark.parametrize("layout", ["stacked", "interleaved"])
def test_the_weights_alone_under_a_gate_and_its_gradient(layout):
    b, scale, values = random_blocks(k=256, n=320)
    assert_same_gradients(
        lambda a: tw.matmul(a, b, b_scale=scale, activation="swiglu", swiglu_layout=layout),
        lambda a: activate(a.double() @ values, "swiglu", layout),
        randn(40, 256),
        tolerance=3e-2,
    )


@pytest.mark.parametrize(("fp8_activations", "tolerance"), [(False, 1.5e-2), (True, 8e-2)])
def test_a_layer(fp8_activations, tolerance):
    x, logits = randn(37, 256), randn(37, 4)
    up, up_scale, up_values = random_blocks(4, k=256, n=384)
    down, down_scale, down_values = random_blocks(4, k=192, n=256)
    options = {"up_scale": up_scale, "down_scale": down_scale, "fp8_activations": fp8_activations}
    result = tw.moe(x, up, down, logits=logits, top_k=2, swiglu_layout="stacked", **options)
    expected = layer(x, up_values, down_values, *route(logits, 2), swiglu_layout="stacked")
    assert_close(result, expected, tolerance)


def test_scales_of_another_shape_are_named():
    b, scale, _ = random_blocks(k=256, n=384)
    with pytest.raises(tw.UsageError, match=r"`b_scale` has shape \[3, 2\]"):
        tw.matmul(randn(4, 256), b, b_scale=scale.T)
    with pytest.raises(tw.UsageError, match="block_k=512 cannot apply"):
        tw.matmul(randn(4, 256), b, b_scale=scale, plan={"block_k": 512})


def test_batch_invariant_tiles_agree_whether_or_not_they_are_halved():
    a, scales = randn(130, 512, dtype=torch.float8_e4m3fn), torch.rand(130, 4).cuda()
    b, b_scale, _ = random_blocks(k=512, n=128)
    options = {"a_scale": scales, "b_scale": b_scale, "out_dtype": torch.float32}
    whole, by_rows, by_depth = (
        tw.matmul(
            a, b, batch_invariant=True, plan=plan | {"block_n": 128, "num_warps": 4}, **options
        )
        for plan in (
            {"block_m": 64, "block_k": 128},
            {"block_m": 128, "block_k": 128},
            {"block_m": 64, "block_k": 256},
        )
    )
    assert torch.equal(whole, by_rows) and torch.equal(whole, by_depth)
