"""Reads the text of inline PTX into statements."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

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
