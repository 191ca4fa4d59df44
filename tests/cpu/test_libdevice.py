"""libdevice, against torch in float64 and against exact arithmetic."""

import inspect
import math
import re
from fractions import Fraction

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

import tilewright as tw

LANES = 256
TORCH_TYPES = {"fp32": torch.float32, "fp64": torch.float64}
TORCH_TYPES |= {name: getattr(torch, name) for name in ("int32", "uint32", "int64", "uint64")}

pytestmark = pytest.mark.usefixtures("checked")


def declared_symbols():
    """The operand types and result type of each symbol that Triton can emit."""
    source = re.sub(r'core\.dtype\("(\w+)"\)|\s', r"\1", inspect.getsource(libdevice))
    found = re.findall(r'\(([\w,]*?),?\):\("__nv_(\w+)",(\w+)\)', source)
    return {name: (operands.split(","), result) for operands, name, result in found}


SYMBOLS = declared_symbols()


@tl.core.extern
def call(symbol, operands, to, _semantic=None):
    signature = {tuple(x.dtype for x in operands): ("__nv_" + getattr(symbol, "value", symbol), to)}
    return tl.core.extern_elementwise("", "", list(operands), signature, True, _semantic=_semantic)


@triton.jit
def call_each(SYMBOLS: tl.constexpr, inputs, outputs, N: tl.constexpr):
    i = tl.arange(0, N)
    operands = [tl.load(pointer + i) for pointer in inputs]
    for k in tl.static_range(len(outputs)):
        tl.store(outputs[k] + i, call(SYMBOLS[k], operands, outputs[k].dtype.element_ty))


def evaluate(names, *operands):
    """The result of each symbol on the same operands."""
    count = len(operands[0])
    outputs = [torch.empty(count, dtype=TORCH_TYPES[SYMBOLS[n][1]], device="cuda") for n in names]
    call_each[(1,)](tuple(names), tuple(x.cuda() for x in operands), tuple(outputs), count)
    return dict(zip(names, (output.cpu() for output in outputs), strict=True))


def test_every_symbol_that_triton_declares_runs():
    assert set(SYMBOLS) == set(re.findall(r"__nv_(\w+)", inspect.getsource(libdevice)))
    for types in {tuple(operands) for operands, _ in SYMBOLS.values()}:
        names = [name for name, (operands, _) in SYMBOLS.items() if tuple(operands) == types]
        results = evaluate(names, *(torch.ones(2, dtype=TORCH_TYPES[t]) for t in types))
        assert all(result[0] == result[1] for result in results.values())


def test_an_unknown_symbol_is_refused_with_its_line():
    x = torch.ones(2, device="cuda")
    with pytest.raises(tw.UnsupportedError, match=r"test_libdevice.py:\d+: .*`__nv_unheard_of`"):
        call_each[(1,)](("unheard_of",), (x,), (x,), 2)


special = torch.special
UNARY = {
    **{name: getattr(torch, name) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    **{name: getattr(torch, name) for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")},
    **{name: getattr(torch, name) for name in ("exp", "exp2", "expm1", "sqrt", "rsqrt", "lgamma")},
    **{name: getattr(torch, name) for name in ("log", "log2", "log10", "log1p")},
    **{name: getattr(torch, name) for name in ("erf", "erfc", "erfinv", "ceil", "floor", "trunc")},
    "fabs": torch.abs,
    "rint": torch.round,
    "nearbyint": torch.round,
    "round": lambda x: (x.abs() + 0.5).floor().copysign(x),
    "cbrt": lambda x: (x.abs() ** (1 / 3)).copysign(x),
    "rcbrt": lambda x: (x.abs() ** (-1 / 3)).copysign(x),
    "exp10": lambda x: 10**x,
    "logb": lambda x: x.abs().log2().floor(),
    "sinpi": lambda x: (math.pi * x).sin(),
    "cospi": lambda x: (math.pi * x).cos(),
    "erfcx": special.erfcx,
    "erfcinv": lambda x: -special.ndtri(x / 2) / math.sqrt(2),
    "normcdf": special.ndtr,
    "normcdfinv": special.ndtri,
    "cyl_bessel_i0": special.i0,
    "cyl_bessel_i1": special.i1,
}
BINARY = {
    **{name: getattr(torch, name) for name in ("atan2", "copysign", "fmod", "hypot", "pow")},
    "fdim": lambda x, y: (x - y).clamp(min=0),
    "rhypot": lambda x, y: 1 / torch.hypot(x, y),
    "remainder": lambda x, y: x - y * (x / y).round(),
}


def assert_agree(oracles, dtype, *operands):
    suffix = "f" if dtype == torch.float32 else ""
    operands = [x if not x.is_floating_point() else x.to(dtype) for x in operands]
    results = evaluate([name + suffix for name in oracles], *operands)
    for name, oracle in oracles.items():
        torch.testing.assert_close(
            results[name + suffix],
            oracle(*(x.double() for x in operands)).to(dtype),
            rtol=1e-6 if suffix else 1e-12,
            atol=1e-13,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_float_functions(dtype):
    edges = torch.tensor([0, 1, -1, 2, 0.5, 2.5, 1e-30, 30, math.nan, 0.999999])
    x = torch.cat([edges, torch.randn(118) * 4, torch.rand(128)])
    assert_agree(UNARY, dtype, x)
    operands = torch.randn(4, LANES) * 3
    assert_agree(BINARY, dtype, *operands[:2])
    for rank in (3, 4):
        norms = {
            f"norm{rank}d": lambda *v: torch.stack(v).norm(dim=0),
            f"rnorm{rank}d": lambda *v: 1 / torch.stack(v).norm(dim=0),
        }
        assert_agree(norms, dtype, *operands[:rank])
    scalings = {"ldexp": torch.ldexp, "scalbn": torch.ldexp, "powi": torch.pow}
    assert_agree(scalings, dtype, operands[0], torch.randint(-9, 9, (LANES,), dtype=torch.int32))


def test_fast_powf_has_no_answer_for_a_negative_base():
    results = evaluate(["powf", "fast_powf"], torch.tensor([3.0, -3.0]), torch.tensor([2.0, 2.0]))
    assert results["powf"].tolist() == [9, 9]
    assert results["fast_powf"].tolist() == pytest.approx([9, math.nan], nan_ok=True)


def test_bessel_functions_of_any_order_obey_their_recurrence():
    x = torch.rand(LANES, dtype=torch.float64) * 9 + 0.5
    low = evaluate(["j0", "j1", "y0", "y1"], x)
    second = evaluate(["jn", "yn"], torch.full((LANES,), 2, dtype=torch.int32), x)
    for kind in "jy":
        for order in "01":
            expected = getattr(special, f"bessel_{kind}{order}")(x)
            torch.testing.assert_close(low[kind + order], expected, rtol=0, atol=1e-6)
        torch.testing.assert_close(second[kind + "n"], 2 / x * low[kind + "1"] - low[kind + "0"])


@triton.jit
def classify(x, out):
    i = tl.arange(0, 8)
    value = tl.load(x + i)
    tl.store(out + i, libdevice.isnan(value))
    tl.store(out + 8 + i, libdevice.isinf(value))
    tl.store(out + 16 + i, libdevice.signbit(value))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_predicates(dtype):
    x = torch.tensor([0, -0.0, 1, -1, math.inf, -math.inf, math.nan, 1e-30], dtype=dtype).cuda()
    out = torch.empty(3, 8, dtype=torch.bool, device="cuda")
    classify[(1,)](x, out)
    assert torch.equal(out, torch.stack([x.isnan(), x.isinf(), x.signbit()]))


WHOLE = {"rn": round, "rz": math.trunc, "rd": math.floor, "ru": math.ceil}


def rounded(exact, mode, dtype):
    """`exact` rounded to a normal float."""
    size = abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** exponent * Fraction(torch.finfo(dtype).eps)
    return float(WHOLE[mode](exact / unit) * unit)


@pytest.mark.parametrize(
    ("name", "exact"),
    [
        *((prefix + "add", lambda a, b: a + b) for prefix in "fd"),
        *((prefix + "sub", lambda a, b: a - b) for prefix in "fd"),
        *((prefix + "mul", lambda a, b: a * b) for prefix in "fd"),
        *((prefix + "div", lambda a, b: a / b) for prefix in "fd"),
        *((prefix + "rcp", lambda a: 1 / a) for prefix in "fd"),
        *((name, lambda a, b, c: a * b + c) for name in ("fmaf", "fma")),
        *((name + "2float", lambda a: a) for name in ("double", "int", "uint", "ll", "ull")),
        *((name + "2double", lambda a: a) for name in ("ll", "ull")),
    ],
)
def test_rounding_modes(name, exact):
    types = [TORCH_TYPES[t] for t in SYMBOLS[name + "_rn"][0]]
    operands = [
        torch.randn(64, dtype=t) if t.is_floating_point else random_bits(64, t) for t in types
    ]
    rows = list(zip(*(x.tolist() for x in operands), strict=True))
    for symbol, result in evaluate([f"{name}_{mode}" for mode in WHOLE], *operands).items():
        expected = [rounded(exact(*map(Fraction, row)), symbol[-2:], result.dtype) for row in rows]
        assert result.tolist() == expected, symbol


@pytest.mark.parametrize(("name", "dtype"), [("float", torch.float32), ("double", torch.float64)])
def test_conversions_to_integers_round_and_saturate(name, dtype):
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -2.7, 3e9, -1e30, 1e30], dtype=dtype)
    names = [f"{name}2{to}_{mode}" for to in ("int", "uint", "ll", "ull") for mode in WHOLE]
    for symbol, result in evaluate(names, x).items():
        if "2u" in symbol:  # Triton declares these results as signed
            result = result.view(torch.uint64 if "ull" in symbol else torch.uint32)
        limits = torch.iinfo(result.dtype)
        expected = [min(max(WHOLE[symbol[-2:]](v), limits.min), limits.max) for v in x.tolist()]
        assert result.tolist() == expected, symbol


def random_bits(count, dtype):
    return torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def signed_24(x):
    return (x + 2**23) % 2**24 - 2**23


INTEGERS = {
    "clz": lambda x: 32 - (x % 2**32).bit_length(),
    "clzll": lambda x: 64 - (x % 2**64).bit_length(),
    "popc": lambda x: (x % 2**32).bit_count(),
    "popcll": lambda x: (x % 2**64).bit_count(),
    "brev": lambda x: int(f"{x % 2**32:032b}"[::-1], 2),
    "brevll": lambda x: int(f"{x % 2**64:064b}"[::-1], 2),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: (x & -x).bit_length()),
    **dict.fromkeys(("abs", "llabs"), abs),
    **dict.fromkeys(("hadd", "uhadd"), lambda x, y: (x + y) >> 1),
    **dict.fromkeys(("rhadd", "urhadd"), lambda x, y: (x + y + 1) >> 1),
    **dict.fromkeys(("mulhi", "umulhi"), lambda x, y: x * y >> 32),
    **dict.fromkeys(("mul64hi", "umul64hi"), lambda x, y: x * y >> 64),
    **dict.fromkeys(("sad", "usad"), lambda x, y, z: abs(x - y) + z),
    "byte_perm": lambda x, y, s: sum(
        ((y << 32 | x % 2**32) >> 8 * (s >> 4 * i & 7) & 255) << 8 * i for i in range(4)
    ),
    "mul24": lambda x, y: signed_24(x) * signed_24(y),
    "umul24": lambda x, y: (x % 2**24) * (y % 2**24),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_functions(name):
    operands = [random_bits(64, TORCH_TYPES[t]) for t in SYMBOLS[name][0]]
    operands[0][0] = 0
    result = evaluate([name], *operands)[name]
    modulus = 2 ** (8 * result.itemsize)
    expected = map(INTEGERS[name], *(x.tolist() for x in operands))
    assert [v % modulus for v in result.tolist()] == [v % modulus for v in expected]


def test_bit_casts_keep_every_bit():
    words = random_bits(2 * LANES, torch.int32)
    low, high, doubles = words[::2].clone(), words[1::2].clone(), words.view(torch.float64)
    parts = evaluate(["double2loint", "double2hiint", "double_as_longlong"], doubles)
    assert torch.equal(parts["double2loint"], low)
    assert torch.equal(parts["double2hiint"], high)
    for result in (
        parts["double_as_longlong"],
        *evaluate(["hiloint2double"], high, low).values(),
        *evaluate(["int_as_float"], words).values(),
        *evaluate(["float_as_int"], words.view(torch.float32)).values(),
    ):
        assert torch.equal(result.view(torch.int32), words)
