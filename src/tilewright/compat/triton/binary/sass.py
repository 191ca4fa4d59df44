"""Lists a cubin's machine code, with the op that each instruction comes from."""

import json
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_LOCATION = re.compile(r"(\.loc\s+\d+)\s+(\d+)\s+(\d+).*")  # and where it was inlined
_INLINE = re.compile(r"// begin inline asm.*?// end inline asm", re.DOTALL)
_ITEM = re.compile(
    r'//## File ".*?", line (?P<line>\d+).*|^(?P<label>\.L_x_\d+):'
    r"|/\*[0-9a-f]{4,}\*/\s+(?P<guard>@\S+ )?(?P<name>\w+)(?P<form>\S*)(?P<operands>[^;]*);"
    r"\s+/\* \w+ \*/\s+/\* (?P<high>\w+) \*/",
    re.MULTILINE,
)
_TARGET = re.compile(r"\.L_x_\d+")
_PENDING = re.compile(r", 0x([0-9a-f]+)")
_WIDTH = re.compile(r"\.[US]?(8|16|64|128)\b")
_CONTROL_BIT = 41  # of an instruction's upper half, from Volta on
NO_BARRIER = 7


class Instruction(NamedTuple):
    name: str  # without its modifiers
    place: str  # of the innermost op
    size_bytes: int  # that it moves for a thread if it is an access, or of an integer product
    stall_cycles: int  # before its warp issues the next
    written: int  # the barrier that it holds until its result has come, or NO_BARRIER
    waits: int  # a bit for each barrier
    pending: int  # if it waits for groups of copies or products, how many it leaves. Otherwise -1
    ends_a_group: bool  # of products
    target: int  # the index of the instruction that it may branch to, or -1
    is_conditional: bool


def with_a_line_for_each_op(ptx: str) -> tuple[str, list[str]]:
    """A cubin keeps no columns. The list has the place that each new line stands for."""
    places = {"": 0}

    def renumbered(found: re.Match[str]) -> str:
        line = places.setdefault(f"{found[2]}:{found[3]}", len(places)) if int(found[2]) else 0
        return f"{found[1]} {line} 0"

    # LLVM counts on through the lines of a block of inline PTX, as if they were the source's.
    ptx = _INLINE.sub(lambda block: _LOCATION.sub("", block[0]), ptx)
    return _LOCATION.sub(renumbered, ptx), list(places)


def listing(cubin: bytes, places: list[str]) -> str:
    """Empty if the disassembler does not know the architecture."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", "-g", "-hex", file.name]
        text = subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    place, found, labels = "", list[tuple[re.Match[str], str]](), dict[str, int]()
    for item in _ITEM.finditer(text):
        if item["line"]:
            place = places[int(item["line"])]
        elif item["label"]:
            labels[item["label"]] = len(found)
        else:
            found.append((item, place))
    return json.dumps([_instruction(*each, labels) for each in found]) if found else ""


def instructions_in(text: str) -> list[Instruction]:
    return [Instruction(*fields) for fields in json.loads(text or "[]")]


def _instruction(item: re.Match[str], place: str, labels: dict[str, int]) -> Instruction:
    name, form, operands = item["name"], item["form"], item["operands"]
    control, width = int(item["high"], 16) >> _CONTROL_BIT, _WIDTH.search(form)
    pending = "DEPBAR.LE" in name + form and _PENDING.search(operands)
    target = name == "BRA" and _TARGET.search(operands)
    size_bytes = int(width[1]) // 8 if width else 4
    if name in ("LDSM", "STSM"):  # one, two or four matrices
        size_bytes = 4 * int(form[-1]) if form[-2:] in (".2", ".4") else 4
    if name == "IMAD" and form.startswith((".WIDE", ".HI")):
        size_bytes = 8
    return Instruction(
        name=name,
        place=place,
        size_bytes=size_bytes,
        stall_cycles=control & 15,
        written=control >> 5 & 7,
        waits=control >> 11 & 63,
        pending=int(pending[1], 16) if pending else -1,
        ends_a_group=name.endswith("GMMA") and "gsb0" in operands,
        target=labels[target[0]] if target else -1,
        is_conditional=bool(item["guard"]) or (bool(target) and "," in operands),
    )
