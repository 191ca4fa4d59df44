"""Torch's pointwise ops join a fused launch, with the bits that they have by themselves."""

import contextlib
import operator
import re

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tests.fuse.kernels import axpy
from tilewright.fuse.window import Window

pytestmark = pytest.mark.usefixtures("cuda")


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def arithmetic(a, b, c):
    return [
        *(
            a + b,
            a + 0.3,
            torch.add(a, b, alpha=0.7),
            a - b,
            2.5 - a,
            a * b,
            a * 0.9,
            a / b,
            a / 3.3,
        ),
        *(
            torch.addcmul(a, b, c),
            torch.addcmul(a, b, c, value=0.1),
            torch.addcdiv(a, b, c, value=-3),
        ),
        *(
            torch.lerp(a, b, 0.1),
            torch.lerp(a, b, 0.8),
            -a,
            a.abs().sqrt(),
            a.reciprocal(),
            a.sign(),
        ),
        *(a.maximum(b), a.minimum(b), a.clamp(-0.3, 0.7), a.clamp(min=0.1), a.relu(), a**2),
        *(a.clone(), a.half(), torch.zeros_like(a), a * torch.tensor(0.3), a * b[0]),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_exact_ops(dtype):
    inputs = [randn(1280, dtype=dtype) for _ in range(3)]
    fused = tw.fuse(arithmetic)
    results = fused(*inputs)
    assert "left to torch" not in fused.explain(), fused.explain()
    pairs = enumerate(zip(results, arithmetic(*inputs), strict=True))
    assert [at for at, (a, b) in pairs if a.dtype != b.dtype or not torch.equal(a, b)] == []


def test_library_functions(request):
    def functions(a):
        own = [getattr(torch, name)(a) for name in ("exp", "sin", "cos", "erf", "tanh", "sigmoid")]
        return [*own, a.abs().log(), a.abs().rsqrt(), functional.silu(a), functional.gelu(a)]

    a, fused = randn(1000), tw.fuse(functions)
    a[0] = 1e-40
    # Under the checker torch runs the CPU's own versions of these.
    exact = {} if "gpu" in request.fixturenames else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(fused(a), functions(a), **exact)
    # Releases of the GPU's library differ in `erf`, and then it is left to torch.
    names = {"exp", "sin", "cos", "erf", "tanh", "sigmoid", "abs", "log", "rsqrt", "silu", "gelu"}
    in_kernels = set(re.findall(r"\w+", fused.explain().partition("left to torch")[0]))
    assert names - in_kernels <= ({"erf", "gelu"} if exact else set())
    assert fused.launches == 1


def test_torchs_own_foreach_adamw_is_one_body(compiled):
    def trained(wrap):
        torch.manual_seed(0)
        params = [randn(*shape).requires_grad_() for shape in ((64,), (32, 64), (128,))]
        optimizer = torch.optim.AdamW(params, lr=0.01, foreach=True)
        step = wrap(optimizer.step)
        for _ in range(3):
            for param in params:
                param.grad = torch.randn_like(param)
            step()
        return params, step

    expected, (params, step) = trained(lambda step: step)[0], trained(tw.fuse)
    assert all(map(torch.equal, params, expected))
    assert step.launches == 1, step.explain()
    # The first step also clears the state. The temporary denominator never reaches memory.
    assert len(compiled) == 2
    pointers = [
        p
        for p in list(compiled[1].functions.values())[1].regions[0][0].args
        if hasattr(p.type, "pointee")
    ]
    assert len(pointers) == 4


def test_ops_share_a_launch_with_kernels():
    xs, ys, zs = ([randn(64) for _ in range(3)] for _ in range(3))
    expected = [y + x for x, y in zip(xs, ys, strict=True)] + [z * 2 + 1 for z in zs]

    @tw.fuse
    def step():
        for x, y in zip(xs, ys, strict=True):
            axpy[(1,)](x, y, 1.0, 64, num_warps=2)
        torch._foreach_mul_(zs, 2)
        torch._foreach_add_(zs, 1)

    step()
    assert step.launches == 1
    assert all(map(torch.equal, ys + zs, expected))


def test_a_temporary_that_is_kept_is_written():
    x, kept = randn(8, 8).T, []

    @tw.fuse
    def step():
        doubled = x * 2
        kept.append(doubled[1:])
        return doubled + 1

    result = step()
    assert torch.equal(kept[0], (x * 2)[1:]) and torch.equal(result, x * 2 + 1)
    assert result.stride() == x.stride()


def test_shifted_and_broadcast_views_are_not_chained():
    def step(x):
        x[:64].add_(1)
        shifted = x[1:65] * 2
        x[0].mul_(3)
        return shifted * x[0]

    x = randn(65)
    assert torch.equal(tw.fuse(step)(x.clone()), step(x))


def test_a_view_with_the_negative_bit():
    def step(x):
        return [x * 2, x.clone(), x.half(), torch.zeros_like(x).copy_(x), *torch._foreach_abs([x])]

    x = randn(64)
    tw.fuse(step)(x)
    assert all(map(torch.equal, tw.fuse(step)(x._neg_view()), step(-x)))


def test_a_long_chain_is_cut():
    def total(parts):
        return sum(parts[1:], parts[0])

    parts, fused = [randn(16) for _ in range(100)], tw.fuse(total)
    assert torch.equal(fused(parts), total(parts))
    assert fused.launches == 2


def test_what_does_not_fit_is_left_to_torch():
    x = randn(8, 8)
    step = tw.fuse(lambda: (x * 2 + x[0], x.div(2, rounding_mode="floor"), x.double() + 1))
    assert torch.equal(step()[0], x * 2 + x[0])
    assert "left to torch:\n  `add.Tensor` at test_pointwise.py" in step.explain()
    assert "rounding_mode=floor" in step.explain()
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        tw.fuse(lambda: x.view(-1)[1:].add_(x.view(-1)[:-1]))()


@pytest.mark.any_triton
@pytest.mark.parametrize("count", [3, 40])
def test_one_pair_of_a_list_that_overlaps_in_part_leaves_it_to_torch(count):
    rows = torch.ones(2 * count, 8, device="cuda")
    targets, others = list(rows[:count]), list(rows[count:])
    fused = tw.fuse(lambda: torch._foreach_mul_(targets, others))
    others[1] = targets[1]
    fused()
    assert fused.launches == 1
    others[2] = rows.view(-1)[17:25]
    with contextlib.suppress(RuntimeError):  # torch refuses it on the CPU, and not on a GPU
        fused()
    assert fused.launches == 0 and "its operands overlap in part" in fused.explain()


@pytest.mark.parametrize(
    "add",
    [
        lambda xs: torch._foreach_add_(xs, 1),
        lambda xs: torch._foreach_add_(xs + xs[:1], torch.tensor(1.0), alpha=1.0),
        lambda xs: torch._foreach_add_(xs, torch.tensor(1.0), alpha=2.0),
        lambda xs: torch._foreach_add_(xs, xs[1][...], alpha=1.0),
        lambda xs: torch._foreach_add_([xs[0], xs[1][None], xs[2].view(torch.int32)], 1),
    ],
)
def test_counts_on_the_host_advance_as_in_torch(add):
    results = []
    for run in add, tw.fuse(add):
        counts = [torch.tensor(each) for each in (0.1, 1.0, 2.0**24)]
        run(counts)
        results.append([(each.item(), each._version > 0) for each in counts])
    assert results[0] == results[1]


def updates(xs, ys):
    xs[0].add_(1)  # only once work is deferred are calls offered
    torch._foreach_add_(xs, ys, alpha=0.5)
    torch._foreach_addcmul_(xs, ys, tuple(ys), 0.25)
    torch._foreach_addcdiv_(xs, ys, ys, [2.0, 3])
    return torch._foreach_mul(xs, scalar=3)


@pytest.mark.any_triton
@pytest.mark.parametrize(
    ("around", "change", "is_direct"),
    [
        (torch.no_grad, torch.clone, True),
        (torch.enable_grad, lambda y: y.clone().requires_grad_(), False),
        (torch.no_grad, lambda y: (-y)._neg_view(), False),
        (lambda: FlopCounterMode(display=False), torch.clone, False),
    ],
)
def test_a_foreach_op_that_comes_again_skips_the_dispatcher_if_nothing_needs_it(
    monkeypatch, around, change, is_direct
):
    seen, torch_op = [], Window.torch_op
    monkeypatch.setattr(Window, "torch_op", lambda *a: seen.append(str(a[1])) or torch_op(*a))
    start, ys = [randn(5), randn(70)], [randn(5), randn(70)]
    with torch.no_grad():
        tw.fuse(updates)([x.clone() for x in start], ys)
    seen.clear()

    def within(*lists):
        with around():
            return updates(*lists)

    results, versions = [], []
    for wrap in tw.fuse, lambda function: function:
        xs, others = [x.clone() for x in start], list(map(change, ys))
        with torch.no_grad():
            results.append(wrap(within)(xs, others))
        versions.append([x._version for x in xs])
    assert all(map(operator.ge, *versions))  # under a mode, torch itself counts no write
    for found, expected in zip(*results, strict=True):
        assert torch.equal(found, expected) and found.requires_grad == expected.requires_grad
    assert is_direct == all("_foreach_add" not in name for name in seen)
