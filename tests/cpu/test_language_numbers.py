"""Arithmetic and conversions in every type, against Python's integers and torch's floats."""

import math
import operator
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
EIGHT_BIT_FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2]
NARROW_FLOATS = [*EIGHT_BIT_FLOATS, torch.float16, torch.bfloat16]

pytestmark = pytest.mark.usefixtures("checked")


@triton.jit
def apply_kernel(function: tl.constexpr, inputs, outputs, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    results = function(*[tl.load(pointer + i % n) for pointer in inputs])
    for k in tl.static_range(len(outputs)):
        tl.store(outputs[k] + i, results[k], mask=i < n)


def apply(function, inputs, dtypes):
    """The tuple that `function` returns, for each lane of the inputs."""
    n = len(inputs[0])
    outputs = tuple(torch.empty(n, dtype=dtype, device="cuda") for dtype in dtypes)
    apply_kernel[(triton.cdiv(n, 1024),)](function, tuple(x.cuda() for x in inputs), outputs, n)
    return [output.cpu() for output in outputs]


def random_bits(count, dtype):
    return torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def every(dtype):
    return (
        torch.arange(256**dtype.itemsize)
        .to(getattr(torch, f"uint{8 * dtype.itemsize}"))
        .view(dtype)
    )


def integers(dtype):
    limits = torch.iinfo(dtype)
    past_a_tie = limits.max // 2 + limits.max // 512 + 3  # of bfloat16
    edges = torch.tensor([limits.min, limits.max, 1, 2, past_a_tie], dtype=dtype)
    return torch.cat([edges, random_bits(251, dtype)])


def wrap(value, dtype):
    least = torch.iinfo(dtype).min
    return (value - least) % 256**dtype.itemsize + least


def assert_same(actual, expected):
    """Equal, with the same signs of zero, and NaN in the same places."""
    actual, expected = actual.double(), expected.double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[actual == 0], expected.signbit()[actual == 0])


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@triton.jit
def integer_ops(a, b, shift):
    ring = a + b, a - b, a * b, a // b, a % b, a & b, a | b, a ^ b, -a, ~a, tl.abs(a)
    rest = a << shift, a >> shift, tl.minimum(a, b), tl.maximum(a, b), a < b, a >= b, a == b
    return ring + rest


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_arithmetic_wraps_and_divides_toward_zero(dtype):
    a = integers(dtype)
    b = torch.tensor([v or 3 for v in reversed(a.tolist())], dtype=dtype)
    shift = torch.randint(0, 8 * dtype.itemsize, a.shape).to(dtype)

    def expected(a, b, shift):
        whole = quotient(a, b)
        ring = a + b, a - b, a * b, whole, a - whole * b, a & b, a | b, a ^ b, -a, ~a, abs(a)
        rest = a << shift, a >> shift, min(a, b), max(a, b), a < b, a >= b, a == b
        return tuple(wrap(value, dtype) for value in ring + rest)

    results = apply(integer_ops, [a, b, shift], [dtype] * 18)
    lanes = zip(*(result.tolist() for result in results), strict=True)
    assert list(lanes) == list(map(expected, a.tolist(), b.tolist(), shift.tolist()))


@triton.jit
def copies(x):
    return x, x, x, x, x, x, x, x


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_convert_to_every_type(dtype):
    x = integers(dtype)
    for to, result in zip(INTEGERS, apply(copies, [x], INTEGERS), strict=True):
        assert result.tolist() == [wrap(value, to) for value in x.tolist()]
    precisions = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}
    for (to, bits), result in zip(precisions.items(), apply(copies, [x], precisions), strict=True):
        units = [2 ** max(abs(value).bit_length() - bits, 0) for value in x.tolist()]
        nearest = [round(Fraction(v, u)) * u for v, u in zip(x.tolist(), units, strict=True)]
        assert_same(result, torch.tensor(list(map(float, nearest)), dtype=torch.float64).to(to))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_floats_truncate_and_saturate_to_wide_integers(dtype):
    x = torch.tensor([0.9, -0.9, 2.5, -7.9, 6e4, 3e9, -3e9, 1e19, 1e30, math.inf, -math.inf]).to(
        dtype
    )
    targets = [to for to in INTEGERS if to.itemsize >= 2]
    for to, result in zip(targets, apply(copies, [x], targets), strict=True):
        limits = torch.iinfo(to)
        assert result.tolist() == [int(min(max(v, limits.min), limits.max)) for v in x.tolist()]


def test_a_nan_converts_to_the_integer_that_ptx_specifies():
    for dtype, narrow in [(torch.float32, 0), (torch.float64, -(2**31))]:
        results = apply(
            copies, [torch.full([2], math.nan, dtype=dtype)], [torch.int32, torch.int64]
        )
        assert [result[0].item() for result in results] == [narrow, -(2**63)]


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_float_widens_exactly(dtype):
    (result,) = apply(copies, [every(dtype)], [torch.float32])
    assert_same(result, every(dtype).float())


def around_every_tie(dtype):
    """Each value of the type, each midpoint of two, and the float32 on either side of those."""
    values = every(dtype).double()
    values = values[values.isfinite()].sort().values
    beyond = values[-1] + (values[-1] - values[-2]) / 2
    points = torch.cat([values, (values[1:] + values[:-1]) / 2, beyond[None]]).float()
    edges = torch.tensor([math.inf, -math.inf, math.nan, 3e38, 1e-44])
    return torch.cat([points, points.nextafter(edges[0]), points.nextafter(edges[1]), edges])


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrowing_rounds_to_even_and_eight_bits_saturate(dtype):
    x = around_every_tie(dtype)
    largest = torch.finfo(dtype).max if dtype in EIGHT_BIT_FLOATS else math.inf
    assert_same(*apply(copies, [x], [dtype]), x.clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16], ids=str)
def test_every_sixteen_bit_float_narrows_to_eight_bits(source):
    x = every(source)
    for to, result in zip(EIGHT_BIT_FLOATS, apply(copies, [x], EIGHT_BIT_FLOATS), strict=True):
        assert_same(result, x.float().clamp(-torch.finfo(to).max, torch.finfo(to).max).to(to))


@triton.jit
def toward_zero(x, like):
    return (x.to(like.dtype, fp_downcast_rounding="rtz"),)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_narrowing_toward_zero(dtype):
    x = around_every_tie(dtype)
    sizes = every(dtype).float()[: 2**15]
    sizes = sizes[~sizes.isnan()]
    expected = sizes[torch.searchsorted(sizes, x.abs(), right=True) - 1].copysign(x)
    (result,) = apply(toward_zero, [x, torch.zeros_like(x, dtype=dtype)], [dtype])
    assert_same(result, expected.where(x == x, x))


def test_a_double_is_rounded_only_once():
    x = torch.tensor([1 + 2**-11 + 2**-40, 1 + 2**-8 + 2**-40], dtype=torch.float64)
    half, brain = apply(copies, [x], [torch.float16, torch.bfloat16])
    assert (half[0].item(), brain[1].item()) == (1 + 2**-10, 1 + 2**-7)


@triton.jit
def moved(x):
    bits = x.to(tl.core.get_int_dtype(x.dtype.primitive_bitwidth, True), bitcast=True)
    chosen = tl.where(bits % 2 == 0, x, tl.trans(tl.trans(x.reshape(32, 32))).reshape(1024))
    return x, chosen, bits.to(x.dtype, bitcast=True)


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS, torch.float32, torch.float64], ids=str)
def test_copies_keep_every_bit_of_a_nan(dtype):
    x = every(dtype) if dtype in NARROW_FLOATS else random_bits(2**16, dtype)
    assert x.double().isnan().any()
    for result in apply(moved, [x], [dtype] * 3):
        assert torch.equal(result.view(torch.uint8), x.view(torch.uint8))


@triton.jit
def float_ops(a, b):
    keep: tl.constexpr = tl.PropagateNan.ALL
    extremes = tl.minimum(a, b), tl.maximum(a, b), tl.minimum(a, b, keep), tl.maximum(a, b, keep)
    plain = a + b, a - b, a * b, a / b, tl.abs(a), a < b, a >= b, a == b, a != b
    return plain + extremes


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_float_arithmetic_is_correctly_rounded(dtype):
    edges = torch.tensor([0, 1, -1, math.inf, -math.inf, math.nan], dtype=dtype)
    ordinary = torch.randn(2048, 2).to(dtype)
    a, b = torch.cat(
        [torch.cartesian_prod(edges, edges), ordinary, random_bits(4096, dtype).view(-1, 2)]
    ).T.contiguous()
    oracles = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv")]
    oracles += [lambda a, b: a.abs(), torch.lt, torch.ge, torch.eq, torch.ne]
    oracles += [
        lambda a, b: a.where((a < b) | b.isnan(), b),
        lambda a, b: a.where((a > b) | b.isnan(), b),
    ]
    oracles += [torch.minimum, torch.maximum]
    for oracle, result in zip(oracles, apply(float_ops, [a, b], [dtype] * 13), strict=True):
        assert_same(result, oracle(a, b))


@triton.jit
def math_functions(x):
    powers = tl.exp(x), tl.exp2(x), tl.log(x), tl.log2(x), tl.sqrt(x), tl.rsqrt(x)
    curves = tl.sin(x), tl.cos(x), tl.erf(x), libdevice.tanh(x)
    return powers + curves


MOST_ULPS = {
    **{"exp": 2, "exp2": 2, "log": 2, "log2": 3, "sqrt": 0.5, "rsqrt": 2},
    **{"sin": 1, "cos": 1, "erf": 6, "tanh": 3},
}


def test_the_error_of_float32_functions_in_ulps():
    edges = torch.tensor([0, -0.0, 1, math.inf, -math.inf, math.nan, 88.7, -103.9, 127.99, -149])
    spreads = [(torch.rand(2**17) * 2 - 1) * reach for reach in (2, 10, 150)]
    x = torch.cat([edges, random_bits(2**17, torch.float32), *spreads])
    results = apply(math_functions, [x], [torch.float32] * len(MOST_ULPS))
    for (name, most), result in zip(MOST_ULPS.items(), results, strict=True):
        exact = getattr(torch, name)(x.double())
        finite = exact.float().isfinite()
        assert_same(result[~finite], exact.float()[~finite])
        ulp = 2.0 ** (exact.abs().log2().floor().clamp(min=-126) - 23)
        assert ((result - exact).abs() / ulp)[finite].max() <= most, name


def philox(seed, counter):
    """Philox 4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3"."""
    c, key = [counter, 0, 0, 0], [seed % 2**32, seed >> 32]
    for _ in range(10):
        (high0, low0), (high1, low1) = (
            divmod(0xD2511F53 * c[0], 2**32),
            divmod(0xCD9E8D57 * c[2], 2**32),
        )
        c = [high1 ^ c[1] ^ key[0], low1, high0 ^ c[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return c


@triton.jit
def random_numbers(seed, counter):
    a, b, c, d = tl.randint4x(seed, counter)
    return a, b, c, d, tl.rand(seed, counter), tl.randn(seed, counter)


def test_random_numbers_are_those_of_philox():
    seeds, counters = torch.randint(0, 2**62, (4096,)), torch.arange(4096, dtype=torch.int32)
    *words, uniform, normal = apply(
        random_numbers, [seeds, counters], [torch.uint32] * 4 + [torch.float32] * 2
    )
    assert torch.stack(words, 1).tolist() == list(map(philox, seeds.tolist(), counters.tolist()))
    assert 0 <= uniform.min() <= uniform.max() < 1
    moments = [uniform.mean().item(), normal.mean().item(), normal.std().item()]
    assert moments == pytest.approx([0.5, 0, 1], abs=0.05)
