"""Reads from a cubin's machine code what its loops do with memory."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(\w+)(\S*)([^;]*);")
_TARGET = re.compile(r"0x([0-9a-f]+)\s*$")
_REGISTER = re.compile(r"\bR(\d+)")


class _Instruction(NamedTuple):
    address: int
    name: str
    words: int  # that it moves, if it is an access
    operands: str


def in_loops(cubin: bytes) -> tuple[int, float]:
    """Of the instructions between a backward branch and its target.

    These are the bytes of local memory that a thread moves, each once, and how many loads it has
    in flight at a time, which grows as ptxas unrolls a loop.
    """
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True).stdout
    code = [
        _Instruction(int(at, 16), name, 4 if ".128" in form else 2 if ".64" in form else 1, rest)
        for at, name, form, rest in _INSTRUCTION.findall(listing)
    ]
    branches = ((each, _TARGET.search(each.operands)) for each in code if each.name == "BRA")
    loops = [range(int(target[1], 16), each.address) for each, target in branches if target]
    bodies = [[each for each in code if each.address in loop] for loop in loops if loop]
    local = {each for body in bodies for each in body if each.name in ("LDL", "STL")}
    return 4 * sum(each.words for each in local), max(map(_loads_in_flight, bodies), default=0)


def _loads_in_flight(body: list[_Instruction]) -> float:
    """A thread waits whenever it uses a register that a load has yet to fill."""
    pending, loads, waits = set[int](), 0, 0
    for each in body:
        registers = list(map(int, _REGISTER.findall(each.operands)))
        if not pending.isdisjoint(registers):
            pending, waits = set(), waits + 1
        if each.name == "LDG" and registers:
            pending.update(range(registers[0], registers[0] + each.words))
            loads += 1
    return loads / max(waits, 1)
