"""PTX's untyped registers, held as the engine's typed ones."""

import re
from dataclasses import dataclass

from tilewright.cpu.code import Reg
from tilewright.cpu.lower.builder import Builder
from tilewright.ir.types import BF16, E4M3, E5M2, F16, F32, F64, I1, I64, Number, Pointer, integer

# The fields of a register, lowest first. They are joined only when an instruction needs the whole
# word, so that a packed lane does not inherit its neighbour's faults.
Word = tuple[Reg, ...]

_FLOATS = {
    "f16": F16,
    "bf16": BF16,
    "f32": F32,
    "tf32": F32,
    "f64": F64,
    "e4m3": E4M3,
    "e5m2": E5M2,
}
# Formats that the engine has no type for, by the bits that a register gives each element.
_CODES = {"e2m1": 4, "e2m3": 8, "e3m2": 8, "ue8m0": 8}


@dataclass(frozen=True)
class Kind:
    """A PTX type: `s32`, or `f16x2`, whose name is `f16` and whose count is 2."""

    name: str
    element: Number
    count: int = 1

    @property
    def signed(self) -> bool:
        return self.name.startswith("s")

    @property
    def is_code(self) -> bool:
        return self.name in _CODES

    @property
    def bits(self) -> int:
        return self.element.bits * self.count


def kind_of(modifier: str) -> Kind | None:
    name, count = modifier.removesuffix("x2"), 2 if modifier.endswith("x2") else 1
    if name == "pred":
        return Kind(name, I1)
    if re.fullmatch(r"[bsu](8|16|32|64)", name):
        return Kind(name, integer(int(name[1:])), count)
    if name in _CODES:
        return Kind(name, integer(_CODES[name]), count)
    return Kind(name, _FLOATS[name], count) if name in _FLOATS else None


def width(field: Reg) -> int:
    return I64.bits if isinstance(field.element, Pointer) else field.number.bits


def _as_integer(b: Builder, field: Reg) -> Reg:
    if isinstance(field.element, Pointer):
        return b.lanewise("ptr_to_int", field, to=I64)
    return b.bitcast(field, integer(width(field))) if field.number.is_float else field


def _reinterpret(b: Builder, field: Reg, element: Number) -> Reg:
    if field.element == element:
        return field
    bits = b.resize(_as_integer(b, field), integer(element.bits), signed=False)
    return b.bitcast(bits, element) if element.is_float else bits


def split(b: Builder, word: Word, element: Number, count: int) -> list[Reg]:
    """The lowest `count` elements of `word`, which is extended with zeros if it is too short."""
    if len(word) >= count and all(width(field) == element.bits for field in word):
        return [_reinterpret(b, field, element) for field in word[:count]]
    wide = integer(max(element.bits * count, 32))
    whole, shift = _reinterpret(b, word[0], wide), width(word[0])
    for field in word[1:]:
        whole = b.lanewise("or", whole, b.lanewise("shl", _reinterpret(b, field, wide), shift))
        shift += width(field)
    shifted = (b.lanewise("ushr", whole, i * element.bits) if i else whole for i in range(count))
    return [_reinterpret(b, field, element) for field in shifted]


def choose(b: Builder, condition: Reg, chosen: Word, other: Word, bits: int) -> Word:
    """`chosen` where `condition` holds, and `other` elsewhere, for a register of `bits` bits."""
    if len(chosen) == len(other) == 1 and isinstance(chosen[0].element, Pointer):
        if isinstance(other[0].element, Pointer):
            return (b.lanewise("select", condition, chosen[0], other[0]),)
    elif len({field.element for field in chosen}) == 1 and sum(map(width, chosen)) == bits:
        others = split(b, other, chosen[0].number, len(chosen))
        return tuple(b.lanewise("select", condition, *x) for x in zip(chosen, others, strict=True))
    wholes = (split(b, word, integer(bits), 1)[0] for word in (chosen, other))
    return (b.lanewise("select", condition, *wholes),)


@dataclass
class Register:
    bits: int
    word: Word | None = None  # until it is written
