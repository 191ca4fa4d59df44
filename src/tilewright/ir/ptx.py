"""Reads inline PTX into statements, and says what a block of it does."""

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.ir.dataflow import Numbering

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_NAME = r"[%$A-Za-z_][\w$]*"
_STATEMENT = re.compile(
    rf"""[\s;]*(?:
        (?P<brace>[{{}}])
      | (?P<label>{_NAME})\s*:(?!:)
      | \.reg\s*\.(?P<type>\w+)\s+(?P<names>[^;]+);
      | (?:@\s*(?P<guard>!?\s*{_NAME})\s+)?(?P<opcode>[\w.:]+)\s*(?P<operands>[^;]*)(?:;|$)
      | (?P<junk>[^\s;][^;]*)
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")
_GRID_REGISTER = re.compile(r"%?%(n?)ctaid\.([xyz])\b")
_PLACE = re.compile(r"%n?(ctaid|clusterid|gridid)")
_AMD_ACCESS = re.compile(r"global_|flat_")

# The instructions whose results follow from their own thread's registers.
_COMPUTING = frozenset(
    opcode
    for opcodes in (
        "mov selp setp set slct cvt cvta bra add sub mul mad div rem min max abs neg addc subc",
        "madc mul24 mad24 sad dp4a dp2a and or xor not cnot lop3 shl shr shf prmt bfe bfi bfind",
        "popc clz brev bmsk szext fns fma copysign testp rcp sqrt rsqrt ex2 lg2 sin cos tanh",
    )
    for opcode in opcodes.split()
)
_HINTS = frozenset({"prefetch", "prefetchu", "griddepcontrol"})
_FLOPS = {"fma": 2, "mad": 2} | dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "rcp"), 1)
_FLOPS |= dict.fromkeys(("sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh"), 1)


@dataclass(frozen=True)
class Declaration:
    name: str
    type: str


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class Brace:
    opens: bool


@dataclass(frozen=True)
class Instruction:
    opcode: str  # with its modifiers: `cvt.rn.f16.f32`
    operands: tuple[str, ...]  # without spaces
    guard: str | None  # a predicate, after `!` if it is negated

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def only_computes_or_hints(self) -> bool:
        return self.name in _COMPUTING | _HINTS


Statement = Declaration | Label | Brace | Instruction


def statements(text: str) -> Iterator[Statement]:
    """Text that fits no statement comes out as an instruction, which no rule will accept."""
    # `${1:r}` and `${:uid}` are LLVM's spellings of an operand and of a number unique to the block.
    text = re.sub(r"\$\{(\d+)(?::\w+)?\}", r"$\1", text).replace("${:uid}", "0").replace("%%", "%")
    for found in _STATEMENT.finditer(_COMMENT.sub(" ", text)):
        if found["brace"]:
            yield Brace(found["brace"] == "{")
        elif found["label"]:
            yield Label(found["label"])
        elif found["type"]:
            for name, count in re.findall(rf"({_NAME})\s*(?:<\s*(\d+)\s*>)?", found["names"]):
                names = [f"{name}{i}" for i in range(int(count))] if count else [name]
                yield from (Declaration(each, found["type"]) for each in names)
        else:
            operands = tuple("".join(x.split()) for x in _OPERAND.findall(found["operands"] or ""))
            guard = found["guard"] and "".join(found["guard"].split())
            yield Instruction(found["opcode"] or found["junk"], operands, guard)


def literal(text: str) -> int | float | None:
    """The number that an operand spells, if it is one."""
    if text.startswith("-"):
        value = literal(text[1:])
        return None if value is None else -value
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        return struct.unpack(">" + text[1].lower(), bytes.fromhex(text[2:]))[0]
    if re.fullmatch(r"0[0-7]*U?", text):
        return int(text.removesuffix("U"), 8)
    if re.fullmatch(r"(0[xX][0-9a-fA-F]+|0[bB][01]+|[1-9]\d*)U?", text):
        return int(text.removesuffix("U"), 0)
    if re.fullmatch(r"(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?", text):
        return float(text)
    return None


def items(operand: str) -> list[str]:
    """The members of a vector `{a,b}`. Any other operand is its own only member."""
    return operand.strip("{}").split(",")


@dataclass(frozen=True)
class Summary:
    touches_memory: bool
    reads_grid: bool
    only_computes: bool  # from its operands, and from no state of the machine
    is_hint: bool  # it prefetches or orders launches, and has no other effect
    flops: int


@functools.lru_cache(maxsize=1024)
def summary(text: str) -> Summary:
    block = list(statements(text))
    instructions = [each for each in block if isinstance(each, Instruction)]
    names = {each.name for each in instructions}
    operands = " ".join(x for each in instructions for x in each.operands)
    declared = {each.name for each in block if isinstance(each, Declaration | Label)}
    return Summary(
        touches_memory=any(map(_touches_memory, instructions)) or bool(_AMD_ACCESS.search(text)),
        reads_grid=bool(_PLACE.search(operands)),
        only_computes=names <= _COMPUTING and set(re.findall(r"%\w+", operands)) <= declared,
        is_hint=bool(names & _HINTS) and names <= _HINTS | _COMPUTING,
        flops=sum(map(_flops, instructions)),
    )


def _touches_memory(instruction: Instruction) -> bool:
    """PTX writes every address in brackets. What could not be parsed is all in the opcode."""
    has_address = "[" in instruction.opcode or any(x[0] == "[" for x in instruction.operands)
    return instruction.name == "call" or (has_address and instruction.name not in _HINTS)


def _flops(instruction: Instruction) -> int:
    floats = re.search(r"\.b?f\d+(x2)?\b", instruction.opcode)
    return _FLOPS.get(instruction.name, 0) * (2 if floats[1] else 1) if floats else 0


def with_grid_as_inputs(
    text: str, constraints: str, pack: int
) -> tuple[str, str, list[tuple[bool, int]]]:
    """The block and its constraints, with a last input for each of `%ctaid.x` and its like.

    Also says of each new input whether it is the grid's size, and along which axis.
    """
    given = constraints.split(",")
    count, inputs = sum(not each.strip().startswith("~") for each in given), Numbering()
    # An input of 32 bits takes a register for each packed element.
    text = _GRID_REGISTER.sub(lambda found: f"${count + pack * inputs[found.groups()]}", text)
    given[count:count] = ["r"] * pack * len(inputs)
    return text, ",".join(given), [(bool(size), "xyz".index(axis)) for size, axis in inputs]
