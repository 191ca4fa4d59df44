"""Generated kernels against torch, under the checker, with the tiles and the plans of an H100."""

import functools
import math
import os
import random

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tests.export.lowering.checked import Checked

pytestmark = pytest.mark.usefixtures("cuda")

SEEDS = range(*map(int, os.environ.get("TILEWRIGHT_TEST_SEEDS", "0 2").split()))
ROWS = range(2, 300)


def assert_like_torch(function, library, *args, tolerance=1e-4):
    ours, theirs = library(*args), function(*(each.clone() for each in args))
    for a, b in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        torch.testing.assert_close(a, b, atol=tolerance, rtol=tolerance, equal_nan=True)


def positions(x, dim):
    """Indices along an axis that repeat, and that no rounding can change."""
    return (torch.arange(x.shape[dim], device=x.device) * 5 + 3) % x.shape[dim]


def written(x, change):
    change(x := x.clone())
    return x


# Each takes two tensors of [rows, 12], and gives a third.
STEPS = [
    lambda a, b: a * b[:1] + b[:, 3:4],
    lambda a, b: torch.where(positions(a, 0)[:, None] > 1, a, b.tanh()),
    lambda a, b: functional.gelu(a) - functional.silu(b),
    lambda a, b: torch.cat([-a[:, 5:], b[:, :5]], 1),
    lambda a, b: torch.cat([a[1:], b[:1]]),
    lambda a, b: torch.stack([a[:, ::2], b[:, 1::2]], -1).flatten(1),
    lambda a, b: a.view(-1, 3, 4).mT.reshape(-1, 12) if a.is_contiguous() else a.flip(1),
    lambda a, b: a.T.contiguous().T + b.flip(0),
    lambda a, b: functional.pad(a[:, 2:-1], (1, 2), value=0.5).roll(1, 0),
    lambda a, b: a.softmax(1) + b.log_softmax(0),
    lambda a, b: functional.layer_norm(a, (12,), b[0], b[1], eps=0.1),
    lambda a, b: a * (b.pow(2).mean(-1, keepdim=True) + 0.1).rsqrt(),
    lambda a, b: a - b.amax(0) + b.mean(),
    lambda a, b: (a.cumsum(1) + b.cumsum(0)).sin(),
    lambda a, b: a.sort(1).values + b.sort(0, descending=True).values,
    lambda a, b: a[positions(a, 0)] + b[:, positions(b, 1)],
    lambda a, b: a.gather(1, positions(a, 1).expand_as(b)).tril(2),
    lambda a, b: a.index_add(0, positions(a, 0) // 2, b),
    lambda a, b: functional.linear(a, b[:2].repeat(6, 1), b[1]).tanh(),
    lambda a, b: written(a, lambda x: x[:, 2:7].mul_(b[:, :5])),
    lambda a, b: written(a, lambda x: x[1:].copy_(x[:-1] + b[1:])),
    lambda a, b: a.add_(b.flip(1) * 0.5),
]


@pytest.mark.any_triton
@pytest.mark.parametrize("seed", SEEDS)
def test_random_programs(seed):
    choose = random.Random(seed)
    plan = [(choose.choice(STEPS), *choose.choices(range(n), k=2)) for n in range(2, 9)]
    kept = choose.sample(range(8), 2)

    def function(x, y):
        values = [x * 1, y]
        for step, a, b in plan:
            values.append(step(values[-1 - a // 2], values[b]))
        return values[-1], *(values[n] + 0 for n in kept)

    rows = {0: ("rows", ROWS)}
    example = torch.zeros(choose.choice([2, 5, 12]), 12)
    library = Checked(function, example, example.clone(), dynamic={"x": rows, "y": rows})
    for count in 2, choose.choice(ROWS):
        x, y = torch.randn(2, count, 12).unbind()
        assert_like_torch(function, library, x.clone(), y.clone(), tolerance=1e-3)


@pytest.mark.any_triton
def test_special_values_and_integer_division():
    def function(x, n):
        y = x[:, None]
        reals = x // y, x % y, x.maximum(y), x.clamp(-1, 2), (x + y).argmax(1), (x * y).amin(0)
        reals += (
            (x * y)[:, :6].argmin(1),
            (x * y)[:, :2].argmax(1),
            (n[:, None] * n).int().argmin(0),
        )
        reals += (
            (x * y).sort(dim=0, stable=True),
            x.sort(stable=True, descending=True),
            x[1:].topk(3),
        )
        m = n[:, None] | 1
        reals += (x + y).round(), 1 / (x / 9).round(), x.sqrt(), x.double().sqrt()
        return reals, n // m, n % m, n.div(m, rounding_mode="trunc"), n.to(torch.int8) * 100, n < x

    x = torch.tensor([0.0, -0.0, 1.5, -2.5, 7, -1e30, math.inf, -math.inf, math.nan])
    n = torch.tensor([0, 1, -1, 2, -7, 8, 2**40, -(2**40), 255])
    assert_like_torch(function, Checked(function, x, n), x, n)


@pytest.mark.any_triton
def test_what_only_some_models_use():
    def function(x):
        steps = torch.arange(len(x), dtype=int, device=x.device)[:, None]
        turns = torch.polar(torch.ones_like(x[:, :3]), steps * x[:1, 3:]) * 0.5
        turned = torch.view_as_real(torch.view_as_complex(x.view(-1, 3, 2)) * turns)
        scores = x[None, :1, 0].baddbmm(batch1=x[None], batch2=x.T[None], beta=2, alpha=0.5)
        means = x.scatter_reduce(0, steps.expand(-1, 6) // 2, x, "mean", include_self=False)
        return turned, scores, means, x.masked_scatter(x > 0, -x), x + x[:1][max(0, 1 - len(x)) :]

    library = Checked(function, torch.zeros(4, 6), dynamic={"x": [0]})
    assert_like_torch(function, library, torch.randn(7, 6))
    stretch, x = functools.partial(functional.interpolate, size=(9,)), torch.randn(2, 1, 4)
    assert_like_torch(stretch, Checked(lambda x: stretch(x), x, dynamic={"x": [0]}), x)


@pytest.mark.any_triton
def test_products_broadcast_over_part_of_a_cache():
    cache = torch.randn(2, 1, 40, 12)

    def function(x):
        keys = cache.narrow(2, 0, x.shape[1] + 3)
        return x @ keys.mT, x.transpose(0, 1) @ cache[0, 0].T, cache[0, 0] @ x.mT

    library = Checked(function, torch.zeros(3, 5, 12), dynamic={"x": {1: range(1, 38)}})
    assert len(library.program.paths[0]) == 1
    for length in 1, 37:
        assert_like_torch(function, library, torch.randn(3, length, 12))


@pytest.mark.any_triton
def test_long_lines_are_sorted_selected_and_summed():
    def function(x):
        return x.sort(stable=True, descending=True), x.nan_to_num().argmin(), x.isnan().sum()

    library = Checked(function, torch.zeros(9), dynamic=True)
    for length in 1, 1100:
        x = torch.randint(50, (length,)).float()
        assert_like_torch(function, library, x.masked_fill(x == 7, math.nan))
    x = torch.randint(50, (1100, 3)).float()
    down = lambda x: (x.sum(0), x.argmax(0))  # noqa: E731
    assert_like_torch(down, Checked(down, x), x)
    x = torch.randperm(1100).float()
    assert_like_torch(lambda x: x.topk(17), Checked(lambda x: x.topk(17), x), x)


@pytest.mark.parametrize(
    ("queries", "mask", "dtype"),
    [
        (range(1, 2), torch.bool, torch.bfloat16),  # which splits the keys
        (range(2, 200), torch.float16, torch.float16),
        (range(2, 200), None, torch.float16),
    ],
)
def test_attention(queries, mask, dtype):
    def function(q, k, v, given):
        if q.is_cuda:  # for fewer kernels
            assert all(each.data_ptr() % 16 == 0 for each in (q, k, v, given))
        options = {"attn_mask": given} if mask else {"is_causal": True}
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)

    def arguments(length, keys):
        q, k = torch.randn(2, length, 4, 24).transpose(1, 2), torch.randn(2, 2, keys, 24)
        seen = torch.rand(2, 1, length, keys) < 0.7
        seen[0], seen[1, 0, 0] = torch.arange(keys) >= keys // 2, False  # a span, and an empty row
        added = torch.randn(seen.shape) * torch.arange(2).view(2, 1, 1, 1)
        given = seen if mask == torch.bool else added.masked_fill(~seen, -math.inf).to(dtype)
        return q.to(dtype), k.to(dtype), torch.randn(2, 2, keys, 8).to(dtype), given

    length, keys = {2: ("length", queries)}, {2: ("keys", range(2, 1000))}
    dynamic = {"q": length, "k": keys, "v": keys, "given": {**length, 3: keys[2]}}
    library = Checked(function, *arguments(queries[0], 7), dynamic=dynamic)
    if mask == torch.bool:
        library.assert_compiles()
    for sizes in (queries[0], 2), (queries[-1], 333 if queries[1:] else 900):
        assert_like_torch(
            function, library, *arguments(*sizes), tolerance=4 * torch.finfo(dtype).eps + 1e-5
        )
    if mask is None:  # scores whose rounding error alone would overflow
        q, k, *rest = arguments(queries[-1], 333)
        assert library(q.sign() * 6e4, k.sign() * 6e4, *rest).isfinite().all()
    assert ("join_splits" in library.launched) == (len(queries) == 1)


def test_functions_of_floats_compile_for_amd():
    def function(x):
        names = "sqrt", "round", "trunc", "reciprocal", "erf", "erfinv", "expm1", "rsqrt", "tanh"
        return sum(getattr(torch, name)(x) for name in names) % x**x

    Checked(function, torch.zeros(8), target="gfx942").assert_compiles()


def test_a_gated_layer_of_few_rows_is_two_launches():
    norm, gate, up = (torch.randn(shape).bfloat16() for shape in ((72,), (50, 72), (50, 72)))

    def function(x):
        x = functional.rms_norm(x, (72,), norm / 8)
        return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)

    library = Checked(function, torch.zeros(3, 72).bfloat16(), dynamic={"x": [range(1, 17)]})
    for rows in 1, 16:
        assert_like_torch(function, library, torch.randn(rows, 72).bfloat16(), tolerance=0.05)
        assert len(library.launched) == 2
    library.assert_compiles()


@torch.library.custom_op("tilewright_lowering::linear", mutates_args=())
def linear(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(input.cpu().numpy() + 1).to(input.device)


linear.register_fake(lambda input, weight: torch.empty_like(input))


@pytest.mark.any_triton
def test_a_custom_op_is_not_taken_for_torchs_of_the_same_name():
    with pytest.raises(tw.UnsupportedError, match="would be a callback"):
        Checked(lambda x: torch.ops.tilewright_lowering.linear(x, x), torch.zeros(2, 2))
