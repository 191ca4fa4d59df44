"""The cures for a ragged last wave: stream-k, and tiles that are no power of two."""

import random

import pytest
import torch

import tilewright as tw
from tests.matmul.oracle import activate, assert_close, ragged_product, randn

pytestmark = [pytest.mark.any_triton, pytest.mark.usefixtures("cuda")]


def test_streamed_tiles_of_any_shape_on_any_number_of_programs():
    draw = random.Random(0).randint
    plan = {"stream_k": True, "block_m": 16, "block_n": 64, "block_k": 16}
    for _ in range(25):
        batch, m, n, k = draw(2, 3), draw(1, 150), 16 * draw(1, 20), 16 * draw(1, 30)
        a, b, bias = randn(batch, m, k), randn(batch, n, k).mT, randn(n)
        fixed = plan | {"idle_sms": draw(0, 131), "group_m": draw(1, 9)}
        result = tw.matmul(a, b, bias=bias, plan=fixed)
        assert_close(result, a.double() @ b.double() + bias)
        assert torch.equal(result, tw.matmul(a, b, bias=bias, plan=fixed))


@pytest.mark.parametrize("contiguous", ["k", "m and n"])
def test_a_tile_that_overhangs_writes_only_what_is_its_own(contiguous):
    draw = random.Random(1).randint
    plan = {"block_m": 32, "block_n": 64, "block_k": 32, "split_k": 1, "persistent": False}
    for _ in range(12):
        m, n = draw(2, 400), 16 * draw(1, 25)
        a, b = randn(2, 400, 64) if contiguous == "k" else randn(2, 64, 400).mT
        a, b, bias = a[:m], b[:n].T, randn(n)
        gated = {"activation": "swiglu", "swiglu_layout": "interleaved"}
        result = tw.matmul(a, b, bias=bias, plan=plan, **gated)
        assert_close(result, activate(a.double() @ b.double() + bias, "swiglu"))


def test_streamed_rows_are_gathered_and_scattered():
    a, b, weights = randn(50, 400), randn(144, 400).T, randn(200)
    gather, scatter = torch.randint(50, (200,), device="cuda"), torch.randperm(200, device="cuda")
    plan = {"stream_k": True, "block_m": 64, "block_n": 64, "block_k": 32, "idle_sms": 125}
    result = tw.matmul(a, b, gather=gather, scatter=scatter, row_weights=weights, plan=plan)
    assert_close(result[scatter], a[gather].double() @ b.double() * weights[:, None])


@pytest.mark.parametrize("contiguous", ["k", "n"])
def test_a_tile_of_two_parts_reads_stacked_weights(contiguous):
    a, b = randn(200, 80), randn(400, 80).T if contiguous == "k" else randn(80, 400)
    plan = {"block_m": 192, "block_n": 64, "block_k": 32}
    result = tw.matmul(a, b, activation="swiglu", swiglu_layout="stacked", plan=plan)
    assert_close(result, activate(a.double() @ b.double(), "swiglu", "stacked"))


@pytest.mark.parametrize(("block_m", "index"), [(128, "gather"), (192, "scatter")])
def test_an_experts_last_tile_may_have_any_number_of_rows(block_m, index):
    counts = [1, 64, 65, 0, 128, 129, 192, 193]
    a, b, order = randn(772, 96), randn(8, 272, 96).mT, torch.randperm(772, device="cuda")
    plan = {"block_m": block_m, "block_n": 256, "persistent": False, "split_k": 1}
    given = {index: order, "rows_per_expert": torch.tensor(counts, device="cuda")}
    result = tw.matmul(a, b, plan=plan, **given)
    if index == "gather":
        assert_close(result, ragged_product(a[order], b, counts))
    else:
        assert_close(result[order], ragged_product(a, b, counts))
