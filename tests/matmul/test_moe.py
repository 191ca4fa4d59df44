"""`tw.moe` against every expert applied to every token."""

import pytest
import torch

import tilewright as tw
from tests.matmul.oracle import assert_close, interleaved_moe, layer, randn, random_mxfp4, route
from tilewright.matmul.routing import run_sort

pytestmark = pytest.mark.usefixtures("cuda")

HIDDEN, INNER = 64, 32
TWO_ROUNDINGS = 1.5e-2


def weights_of(experts):
    return (randn(experts, 2 * INNER, HIDDEN) / 8).mT, randn(experts, HIDDEN, INNER).mT


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "renormalize"),
    [(1, 128, 8, True), (37, 5, 3, False), (1500, 5, 3, True), (3, 1, 1, True), (0, 5, 3, True)],
)
def test_layer(tokens, experts, top_k, renormalize):
    x, logits, (up, down) = randn(tokens, HIDDEN), randn(tokens, experts), weights_of(experts)
    result = interleaved_moe(x, up, down, logits=logits, top_k=top_k, renormalize=renormalize)
    assert_close(result, layer(x, up, down, *route(logits, top_k, renormalize)), TWO_ROUNDINGS)


def test_biases_gelu_and_leading_dimensions():
    x, logits = randn(2, 9, HIDDEN), randn(2, 9, 5)
    up, down = randn(5, HIDDEN, INNER) / 8, randn(5, INNER, HIDDEN)
    options = {"activation": "gelu", "up_bias": randn(5, INNER), "down_bias": randn(5, HIDDEN)}
    result = tw.moe(x, up, down, logits=logits, top_k=3, **options)
    assert_close(result, layer(x, up, down, *route(logits, 3), **options), TWO_ROUNDINGS)


def test_ties_and_masked_experts_still_give_distinct_choices():
    x, (up, down) = randn(2, HIDDEN), weights_of(5)
    off = -float("inf")
    logits = torch.tensor([[1, 1, 1, 1, 1], [off, off, -3, off, off]], device="cuda").bfloat16()
    result = interleaved_moe(x, up, down, logits=logits, top_k=3)
    assert_close(result, layer(x, up, down, *route(logits, 3)), TWO_ROUNDINGS)


@pytest.mark.parametrize("nan", [float("nan"), -float("nan")])
def test_a_nan_among_the_logits_is_chosen_and_shows(nan):
    x, logits, (up, down) = randn(2, HIDDEN), randn(2, 5).float(), weights_of(5)
    logits[0, 3] = nan
    result = interleaved_moe(x, up, down, logits=logits, top_k=3)
    assert result[0].isnan().all() and not result[1].isnan().any()


def test_given_routing_may_repeat_an_expert_or_name_none():
    x, (up, down), weights = randn(3, HIDDEN), weights_of(5), randn(3, 3)
    ids = torch.tensor([[4, 4, 0], [-1, 2, 3], [-1, -1, -1]], device="cuda")
    result = interleaved_moe(x, up, down, expert_ids=ids, expert_weights=weights)
    assert_close(result, layer(x, up, down, ids, weights), TWO_ROUNDINGS)


def test_mxfp4_up_and_fp8_down():
    x, logits = randn(37, HIDDEN), randn(37, 5)
    up, up_scale, up_values = random_mxfp4(5, k=HIDDEN, n=2 * INNER)
    down, scale = randn(5, HIDDEN, INNER, dtype=torch.float8_e4m3fn).mT, randn(5, 1, 1)
    result = interleaved_moe(
        x, up, down, logits=logits, top_k=3, up_scale=up_scale, down_scale=scale
    )
    expected = layer(x, up_values, down.double() * scale, *route(logits, 3))
    assert_close(result, expected, TWO_ROUNDINGS)


def test_a_captured_graph_follows_new_routing():
    x, logits, (up, down) = randn(37, HIDDEN), randn(37, 5), weights_of(5)
    interleaved_moe(x, up, down, logits=logits, top_k=3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = interleaved_moe(x, up, down, logits=logits, top_k=3)
    logits.copy_(randn(37, 5))[:, 0] = -9  # which empties an expert
    graph.replay()
    assert_close(result, layer(x, up, down, *route(logits, 3)), TWO_ROUNDINGS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"top_k": 6}, "`top_k` must be an integer from 1 to 5"),
        (lambda: {"logits": None}, "give either `logits`"),
        (lambda: {"logits": randn(37, 4)}, r"`logits` must have shape \[37, 5\]"),
        (lambda: {"logits": None, "expert_ids": randn(37, 3).int()}, "`expert_weights` must be"),
        (lambda: {"up": randn(5, 48, 64)}, "`x` has 64 columns, but `up` has 48 rows"),
        (lambda: {"down": randn(5, 64, 64)}, "of `up` has 32 columns, but `down` has 64"),
        (lambda: {"down": randn(4, 32, 64)}, "`down` has 4 experts"),
        (lambda: {"down_bias": randn(3)}, "`down_bias` must have shape"),
        (lambda: {"swiglu_layout": None}, "'swiglu' needs `swiglu_layout`"),
        (lambda: {"up_plan": 3}, "`up_plan` must be a Plan"),
    ],
)
def test_bad_input_is_named(arguments, message):
    up, down = weights_of(5)
    good = {"x": randn(37, HIDDEN), "up": up, "down": down, "logits": randn(37, 5), "top_k": 3}
    with pytest.raises(tw.UsageError, match=message):
        interleaved_moe(**good | arguments())


@pytest.mark.parametrize(("tokens", "experts"), [(100, 14), (4099, 14), (46_001, 13)])
def test_the_sort_is_stable_at_every_size(tokens, experts):
    ids = torch.randint(-1, experts, (tokens, 3), device="cuda")
    counts, slots, sorted_tokens = run_sort(ids, experts, -1, experts)
    owners = (ids % (experts + 1)).flatten()
    assert torch.equal(counts.long(), owners.bincount()[:experts])
    assert torch.equal(slots.long(), owners.sort(stable=True).indices)
    assert torch.equal(sorted_tokens, slots // 3)


@pytest.mark.any_triton
@pytest.mark.parametrize("activation", ["swiglu", "clamped_swiglu"])
def test_gates_apart_give_the_result_and_the_gradients_of_stacked_ones(activation):
    shapes = (7, HIDDEN), (5, HIDDEN, INNER), (5, HIDDEN, INNER), (5, INNER, HIDDEN), (5, INNER)
    inputs = [(randn(*shape, dtype=torch.float32) / 2).requires_grad_() for shape in shapes]
    x, gate, up, down, bias = inputs
    ids, weights = torch.randint(-1, 5, (7, 2), device="cuda"), randn(7, 2).float()
    options = {"expert_ids": ids, "expert_weights": weights, "activation": activation}
    result = tw.moe(x, up, down, gate=gate, gate_bias=bias, **options)
    stacked, biases = torch.cat([gate, up], -1), torch.cat([bias, 0 * bias], -1)
    expected = layer(x, stacked, down, ids, weights, activation, biases, None, "stacked")
    assert_close(result, expected, 1e-4)
    grads = (torch.autograd.grad(each.square().sum(), inputs) for each in (result, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.any_triton
def test_gates_apart_in_fp8_have_scales_of_their_own():
    x, logits, down = randn(7, HIDDEN), randn(7, 5), randn(5, INNER, HIDDEN)
    gate, up = (randn(5, INNER, HIDDEN).to(torch.float8_e4m3fn).mT for _ in range(2))
    scales = torch.rand(2, 5, 1, INNER, device="cuda") / 4
    options = {"gate": gate, "gate_scale": scales[0], "up_scale": scales[1]}
    result = tw.moe(x, up, down, logits=logits, top_k=2, **options)
    stacked = torch.cat([gate.float() * scales[0], up.float() * scales[1]], -1)
    expected = layer(x, stacked, down, *route(logits, 2), swiglu_layout="stacked")
    assert_close(result, expected, 2 * TWO_ROUNDINGS)


@pytest.mark.any_triton
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"swiglu_layout": "stacked"}, "`swiglu_layout` is for gates within"),
        ({"activation": "gelu"}, "`gate` is given, but `activation`"),
        ({"gate": None, "gate_bias": 1}, "`gate` must be a tensor"),
        ({"gate": torch.ones(5, 3, 3)}, r"`gate` is torch.float32 of shape \[5, 3, 3\]"),
        ({"gate_bias": torch.ones(INNER)}, "`gate_bias` is on cpu, but `x`"),
    ],
)
def test_gates_apart_that_do_not_fit(wrong, message):
    up, down = randn(5, HIDDEN, INNER), randn(5, INNER, HIDDEN)
    with pytest.raises(tw.UsageError, match=message):
        tw.moe(randn(2, HIDDEN), up, down, logits=randn(2, 5), top_k=2, **{"gate": up} | wrong)
