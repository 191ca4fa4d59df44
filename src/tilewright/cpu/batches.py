"""Rewrites a kernel so that it runs a batch of neighbouring programs as one.

Every tile gets a leading dimension, along which the program id counts up. That shares the cost of
each instruction among the batch. Only a run that finds nothing counts; any other is made again,
a program at a time. Sites keep their numbers.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.cpu.assemble import SHAPED_OPERANDS
from tilewright.cpu.code import ACCESSES, ANY_LANES, NOT_LANEWISE, Flag, Instr, Reg
from tilewright.cpu.slices import CONTROL

_FEW_PROGRAMS, _MAX_PROGRAMS = 32, 256
_MAX_RANK = 4  # with the new one, all that the engine can hold without lanes
# With a barrier, the lanes of different programs would seem to be ordered. An address made from an
# integer may be anywhere, and the other instructions have no form for a batch.
_UNBATCHED = (NOT_LANEWISE | CONTROL | {"spill", "int_to_ptr"}) - {
    *("load", "store", "reduce", "scan", "leave", "reshape", "trans", "assert", "return")
}


def batch_size(instrs: Sequence[Instr], lanes: int) -> int:
    """How many programs can run as one, with tiles of at most `lanes`."""
    shapes = [reg.shape for instr in instrs for reg in instr.operands + instr.results]
    made_outside = {
        reg for i in instrs if not (i.combiner or i.flags & Flag.INVARIANT) for reg in i.results
    }
    if any(len(shape) > _MAX_RANK for shape in shapes) or any(
        instr.name in _UNBATCHED
        or instr.flags & (Flag.ATOMIC | Flag.VOLATILE | Flag.PER_LANE)
        or (
            (instr.combiner or instr.name == "leave")
            and any(reg.shape != ANY_LANES and reg in made_outside for reg in instr.operands)
        )
        for instr in instrs
    ):
        return 1
    fitting = lanes // max([1, *map(math.prod, shapes)])
    # A grid is batched only if it has several batches, so large ones are kept to half the lanes.
    return max(min(fitting // 2, _MAX_PROGRAMS), min(fitting, _FEW_PROGRAMS), 1)


def batched(instrs: Sequence[Instr], programs: int) -> list[Instr]:
    """What is the same for all programs keeps a leading dimension of one."""
    varying = {reg for i in instrs if not i.flags & Flag.INVARIANT for reg in i.results}

    @functools.cache
    def widened(reg: Reg) -> Reg:
        if reg.shape == ANY_LANES or not (reg.shape or reg in varying):
            return reg
        return replace(reg, shape=(programs if reg in varying else 1, *reg.shape))

    def rewritten(instr: Instr) -> Iterator[Instr]:
        operands = list(map(widened, instr.operands))
        is_whole = not (instr.flags & Flag.INVARIANT or instr.combiner)
        for at, reg in enumerate(instr.operands[: SHAPED_OPERANDS.get(instr.name, 0) * is_whole]):
            if reg not in varying:
                whole = Reg(reg.element, (programs, *reg.shape))
                yield Instr("broadcast", (whole,), (operands[at],), site=instr.site)
                operands[at] = whole
        results = tuple(map(widened, instr.results))
        copy = replace(instr, results=results, operands=tuple(operands), dependences=())
        match instr.name:
            case "program_id" if instr.params == (0,):
                copy.name = "program_ids"
            case "reduce" | "scan":
                copy.params = (instr.params[0] + 1, *instr.params[1:])
            case "trans":
                copy.params = (0, *(dim + 1 for dim in instr.params))
            case name if name in ACCESSES:
                dtype, dim, width = instr.params
                copy.params = dtype, dim + bool(instr.operands[0].shape), width
        copies[instr] = copy
        yield copy

    copies: dict[Instr, Instr] = {}
    body = [each for instr in instrs for each in rewritten(instr)]
    for instr in body:
        instr.target = instr.target and copies[instr.target]
    return body
