"""Gathers float instructions into chains, which the engine runs in one pass over their tiles."""

import math
from collections.abc import Iterator, Sequence

from tilewright.cpu.code import COMBINERS, NOT_LANEWISE, Flag, Instr, Reg
from tilewright.cpu.slices import CONTROL, Graph
from tilewright.ir.types import Number

_MAX_CHAINED = 16  # as in the engine
_MAX_OPERANDS = 3
_LEAST_LANES = 128


def with_chains(instrs: Sequence[Instr]) -> list[Instr]:
    """Each chain has a `chain` before it. Its instructions move down, past those between them."""
    writers = Graph(instrs).writers

    def is_assigned_once(instr: Instr) -> bool:
        return all(len(writers[reg]) == 1 for reg in instr.results)

    ordered: list[Instr] = []
    chain: list[Instr] = []
    for instr in instrs:
        joins = _can_chain(instr) and is_assigned_once(instr)
        if chain and joins:
            ends = instr.results[0].shape != chain[0].results[0].shape or len(chain) == _MAX_CHAINED
        else:
            ends = instr.name in CONTROL | COMBINERS or not is_assigned_once(instr)
            ends = ends or any(link.results[0] in instr.operands for link in chain)
        if ends:
            ordered += _with_header(chain, instr)
            chain = []
        (chain if joins else ordered).append(instr)
    return [*ordered, *_with_header(chain, None)]


def _with_header(chain: Sequence[Instr], following: Instr | None) -> Iterator[Instr]:
    """A store of its result counts as one of its instructions."""
    stored = following.operands[2:3] if following and following.name == "store" else ()
    is_stored = bool(chain) and chain[-1].results[0] in stored
    if sum(instr.name != "move" for instr in chain) + is_stored > 1:
        yield Instr("chain", params=(len(chain),), site=chain[0].site)
    yield from chain


def _can_chain(instr: Instr) -> bool:
    if len(instr.results) != 1 or instr.flags & Flag.INVARIANT or instr.combiner:
        return False
    if instr.name in NOT_LANEWISE or instr.name in ("bitcast", "broadcast"):
        return False
    floats = instr.operands[instr.name == "select" :]
    return (
        0 < len(instr.operands) <= _MAX_OPERANDS
        and math.prod(instr.results[0].shape) >= _LEAST_LANES
        and all(map(_is_held_as_float32, (*floats, *instr.results)))
    )


def _is_held_as_float32(reg: Reg) -> bool:
    return isinstance(reg.element, Number) and reg.element.is_float and reg.element.bits <= 32
