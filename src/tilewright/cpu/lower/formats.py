"""Number formats that the engine has no type for, as arithmetic on int32 and float32 lanes."""

import math
from dataclasses import dataclass

from tilewright.cpu.code import Reg
from tilewright.cpu.lower.builder import Builder
from tilewright.ir.types import F32, I32

MANTISSA_BITS = 23
_BIAS = 127
_TF32_DROPS = 13


@dataclass(frozen=True)
class Minifloat:
    """A float of fewer than eight bits. It has no infinity and no NaN."""

    exponent_bits: int
    mantissa_bits: int

    @property
    def bias(self) -> int:
        return 2 ** (self.exponent_bits - 1) - 1

    @property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @property
    def least(self) -> float:
        return 2.0 ** (1 - self.bias - self.mantissa_bits)

    @property
    def largest(self) -> float:
        return 2.0 ** (self.bias + 1) * (2 - 2.0**-self.mantissa_bits)

    def decode(self, b: Builder, code: Reg) -> Reg:
        """The value of the lowest bits of `code`."""
        size = b.lanewise("and", code, self.sign - 1)
        shifted = b.lanewise("shl", size, MANTISSA_BITS - self.mantissa_bits)
        normal = b.bitcast(b.lanewise("add", shifted, _BIAS - self.bias << MANTISSA_BITS), F32)
        subnormal = b.lanewise("fmul", b.to_float(size, F32), self.least)
        is_subnormal = b.lanewise("lt", size, 1 << self.mantissa_bits)
        value = b.lanewise("select", is_subnormal, subnormal, normal)
        positive = b.lanewise("eq", b.lanewise("and", code, self.sign), 0)
        return b.lanewise("select", positive, value, b.lanewise("fneg", value))

    def encode(self, b: Builder, value: Reg) -> Reg:
        """Rounds to nearest and saturates. A NaN becomes the largest number."""
        size = b.lanewise("fmin", b.lanewise("fabs", value), self.largest)
        dropped = MANTISSA_BITS - self.mantissa_bits
        kept = b.lanewise("ushr", _raise_to_even(b, b.bitcast(size, I32), dropped), dropped)
        normal = b.lanewise("sub", kept, _BIAS - self.bias << self.mantissa_bits)
        subnormal = b.lanewise("__nv_float2int_rn", b.lanewise("fdiv", size, self.least), to=I32)
        is_subnormal = b.lanewise("flt", size, 2.0 ** (1 - self.bias))
        code = b.lanewise("select", is_subnormal, subnormal, normal)
        negative = b.lanewise("lt", b.bitcast(value, I32), 0)
        negative = b.lanewise("and", negative, b.lanewise("feq", value, value))
        return b.lanewise("select", negative, b.lanewise("or", code, self.sign), code)


MINIFLOATS = {"e2m1": Minifloat(2, 1), "e2m3": Minifloat(2, 3), "e3m2": Minifloat(3, 2)}


def _raise_to_even(b: Builder, bits: Reg, dropped: int) -> Reg:
    """Adds what makes dropping the lowest bits round to nearest, and a tie to even."""
    odd = b.lanewise("and", b.lanewise("ushr", bits, dropped), 1)
    return b.lanewise("add", b.lanewise("add", bits, (1 << dropped - 1) - 1), odd)


def to_tf32(b: Builder, value: Reg, mode: str = "rn") -> Reg:
    """Rounds to nearest with ties to even (`rn`) or away from zero (`rna`), or else to zero."""
    bits = b.bitcast(value, I32)
    if mode == "rn":
        bits = _raise_to_even(b, bits, _TF32_DROPS)
    elif mode == "rna":
        bits = b.lanewise("add", bits, 1 << _TF32_DROPS - 1)
    rounded = b.bitcast(b.lanewise("and", bits, -1 << _TF32_DROPS), F32)
    return b.lanewise("select", b.lanewise("feq", value, value), rounded, math.nan)


def decode_e8m0(b: Builder, byte: Reg) -> Reg:
    """A microscaling scale: a biased power of two, or NaN if all its bits are set."""
    code = b.resize(byte, I32, signed=False)
    bits = b.lanewise("max", b.lanewise("shl", code, MANTISSA_BITS), 1 << MANTISSA_BITS - 1)
    return b.lanewise("select", b.lanewise("eq", code, 0xFF), math.nan, b.bitcast(bits, F32))


def encode_e8m0(b: Builder, value: Reg, upward: bool, saturate: bool) -> Reg:
    size = b.bitcast(b.lanewise("fabs", value), I32)
    raised = b.lanewise("add", size, (1 << MANTISSA_BITS) - 1) if upward else size
    code = b.lanewise("min", b.lanewise("ushr", raised, MANTISSA_BITS), 0xFF - saturate)
    # The least scale, 2^-127, is a subnormal float32.
    code = b.lanewise("select", b.lanewise("le", size, 1 << MANTISSA_BITS - 1), 0, code)
    return b.lanewise("select", b.lanewise("feq", value, value), code, 0xFF)
