"""Reductions, scans, products and the ops that move lanes, against torch."""

import itertools

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.usefixtures("checked")


@triton.jit
def load_tile(pointer, SHAPE: tl.constexpr):
    return tl.load(pointer + tl.arange(0, tl.zeros(SHAPE, tl.int32).numel)).reshape(SHAPE)


@triton.jit
def tile_kernel(function: tl.constexpr, inputs, outputs, shapes, OPTION: tl.constexpr):
    tiles = ()
    for k in tl.static_range(len(inputs)):
        tiles += (load_tile(inputs[k], shapes[k]),)
    results = function(*tiles, OPTION)
    for k in tl.static_range(len(outputs)):
        tl.store(outputs[k] + tl.arange(0, results[k].numel), results[k].ravel())


def assert_gives(function, inputs, option, expected, rtol=0.0, atol=0.0):
    """`function(*tiles, option)` returns the tiles in `expected`."""
    outputs = tuple(torch.empty(e.shape, dtype=e.dtype, device="cuda") for e in expected)
    shapes = tuple(tuple(map(tl.constexpr, x.shape)) for x in inputs)
    given = tuple(x.contiguous().cuda() for x in inputs)
    tile_kernel[(1,)](function, given, outputs, shapes, option)
    torch.testing.assert_close([x.cpu() for x in outputs], list(expected), rtol=rtol, atol=atol)


def small_numbers(*shape, dtype=torch.int32):
    """Whole, so that the order of a sum does not matter, and with many ties."""
    return torch.randint(-4, 5, shape).to(dtype)


@triton.jit
def reductions(x, AXIS: tl.constexpr):
    return tl.sum(x, AXIS), tl.max(x, AXIS), tl.min(x, AXIS), tl.argmax(x, AXIS), tl.cumsum(x, AXIS)


@pytest.mark.parametrize(
    ("dtype", "axis"),
    [
        *((dtype, axis) for dtype in (torch.int32, torch.float32) for axis in range(3)),
        *(
            (dtype, 2)
            for dtype in (torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64)
        ),
    ],
    ids=str,
)
def test_built_in_reductions(dtype, axis):
    x = small_numbers(2, 8, 32, dtype=dtype)
    expected = x.sum(axis), x.amax(axis), x.amin(axis), x.argmax(axis), x.cumsum(axis)
    assert_gives(reductions, [x], axis, expected)


@triton.jit
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


@triton.jit
def last_nonzero(a, b):
    if b != 0:
        return b
    return a


@triton.jit
def scans(scale, shift, HOW: tl.constexpr):
    _, state = tl.associative_scan((scale, shift), HOW[0], compose, reverse=HOW[1])
    return state, tl.associative_scan(shift, HOW[0], last_nonzero, reverse=HOW[1])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("reverse", [False, True])
def test_scans_keep_the_order_of_their_operands(axis, reverse):
    scale, shift = small_numbers(2, 8, 16)
    state, filled = shift.clone(), shift.clone()
    steps = range(shift.shape[axis])
    for before, now in itertools.pairwise(reversed(steps) if reverse else steps):
        state.select(axis, now).add_(state.select(axis, before) * scale.select(axis, now))
        filled.select(axis, now).add_(filled.select(axis, before) * (shift.select(axis, now) == 0))
    assert_gives(scans, [scale, shift], (axis, reverse), [state, filled])


@triton.jit
def welford(mean_a, m2_a, count_a, mean_b, m2_b, count_b):
    count, delta = count_a + count_b, mean_b - mean_a
    share = count_b / count
    return mean_a + delta * share, m2_a + m2_b + delta * delta * count_a * share, count


@triton.jit
def further_from_zero(a, b):
    # Inductor's helpers make a tile like this one to learn a type.
    tl.static_assert((a + tl.zeros((1,), tl.int1)).dtype.is_floating())
    if tl.abs(a) > tl.abs(b):
        return a
    return b


@triton.jit
def custom_reductions(x, AXIS: tl.constexpr):
    mean, m2, count = tl.reduce((x, x * 0, x * 0 + 1), AXIS, welford, keep_dims=True)
    return mean, m2 / count, tl.reduce(x, AXIS, further_from_zero, keep_dims=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_with_several_operands_or_a_branch(axis):
    x = torch.randn(16, 64)
    variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
    furthest = x.gather(axis, x.abs().argmax(axis, keepdim=True))
    assert_gives(custom_reductions, [x], axis, [mean, variance, furthest], atol=1e-5)


@triton.jit
def orderings(x, K: tl.constexpr):
    return tl.sort(x), tl.sort(x, descending=True), tl.topk(x, K), tl.flip(x, 1)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16], ids=str)
def test_sort_topk_and_flip(dtype):
    x = (torch.randn(4, 16) * 9).to(dtype)
    ascending = x.sort().values
    assert_gives(orderings, [x], 4, [ascending, ascending.flip(1), x.topk(4).values, x.flip(1)])


@triton.jit
def rearrangements(x, y, ORDER: tl.constexpr):
    evens, odds = x.reshape(2, 4, 4, 2).split()
    stretched = tl.sum(x, 1)[:, None, :].broadcast_to(2, 4, 8)
    return (
        tl.permute(x, ORDER[0], ORDER[1], ORDER[2]),
        tl.join(x, y),
        tl.interleave(x, y),
        evens,
        odds,
        stretched,
    )


@pytest.mark.parametrize("order", [(2, 0, 1), (1, 0, 2), (2, 1, 0)])
def test_permute_join_split_and_broadcast(order):
    x, y = small_numbers(2, 2, 4, 8)
    pairs, stretched = torch.stack([x, y], -1), x.sum(1, keepdim=True).expand(2, 4, 8)
    expected = [x.permute(order), pairs, pairs, x[..., ::2], x[..., 1::2], stretched]
    assert_gives(rearrangements, [x, y], order, expected)


@triton.jit
def lookups(x, index, AXIS: tl.constexpr):
    values = x.ravel()
    both = tl.sort(tl.cat(values, -values, can_reorder=True))
    return tl.gather(x, index, AXIS), tl.histogram(values, 32, mask=values % 3 != 0), both


@pytest.mark.filterwarnings("ignore:tl.cat")  # Triton 3.6 needs `can_reorder`; 3.9 deprecates it
@pytest.mark.parametrize(("axis", "shape"), [(0, (16, 8)), (1, (4, 2))])
def test_gather_histogram_and_cat(axis, shape):
    x = torch.randint(0, 32, (4, 8), dtype=torch.int32)
    index = torch.randint(0, x.shape[axis], shape, dtype=torch.int32)
    counts, both = x[x % 3 != 0].bincount(minlength=32), torch.cat([x, -x]).ravel().sort().values
    assert_gives(lookups, [x, index], axis, [x.gather(axis, index.long()), counts, both])


@triton.jit
def product(a, b, c, PRECISION: tl.constexpr):
    return (tl.dot(a, b, c, input_precision=PRECISION, out_dtype=c.dtype),)


@pytest.mark.parametrize(
    ("dtype", "sum_dtype"),
    [
        *((d, torch.float32) for d in (torch.float16, torch.bfloat16, torch.float32)),
        *((d, torch.float32) for d in (torch.float8_e4m3fn, torch.float8_e5m2)),
        *((d, d) for d in (torch.float16, torch.float64)),
        (torch.int8, torch.int32),
    ],
    ids=str,
)
def test_dot_in_every_type(dtype, sum_dtype):
    a, b, c = small_numbers(16, 64), small_numbers(64, 32), small_numbers(16, 32)
    assert_gives(
        product, [a.to(dtype), b.to(dtype), c.to(sum_dtype)], None, [(a @ b + c).to(sum_dtype)]
    )


@pytest.mark.parametrize(("batch", "m", "n"), [(4, 16, 16), (2, 1, 8), (1, 128, 2)])
def test_dot_of_batches_and_thin_tiles(batch, m, n):
    a, b, c = (small_numbers(batch, *s, dtype=torch.float32) for s in [(m, 32), (32, n), (m, n)])
    assert_gives(product, [a, b, c], None, [a @ b + c])


@pytest.mark.parametrize("precision", ["tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"])
def test_only_tf32_drops_bits_of_its_operands(precision):
    a, b, c = torch.randn(3, 32, 32)
    seen = [(x.view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b)]
    left, right = seen if precision == "tf32" else (a, b)
    assert_gives(
        product, [a, b, c], precision, [(left.double() @ right.double() + c).float()], atol=1e-5
    )
