"""Which argument each access goes through, and which values no counting kernel can reproduce.

A counting kernel runs before the launch and writes none of its memory. So it cannot know what the
launch reads after writing it, nor what an atomic returns, unless that is a ticket.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tilewright.ir.nodes import Op, Value
from tilewright.ir.types import Number, Pointer, element_of
from tilewright.profile.count.flatten import ACCESSES, ATOMIC, LOAD, Flat
from tilewright.profile.count.graph import Control, Graph, Scope
from tilewright.profile.count.tickets import dispensers

ELSEWHERE = -1  # in place of a parameter, for an address that was loaded or made from an integer
_FLOATS_ELSEWHERE = -2

_PTX_ACCESS = re.compile(r"\b(ld|ldu|st|atom|red|cp|multimem)\.")
_PTX_MACHINE_STATE = re.compile(r"%(n?ctaid|n?tid|laneid|warpid|smid|clock|globaltimer)")


@dataclass(frozen=True)
class Steering:
    sources: dict[Op, frozenset[int]]  # the parameters that each access's pointers come from
    unknowable: set[Value]
    # For each load that can be reproduced, the parameters that may be written before it.
    written_before: dict[Op, frozenset[int]]
    dispensers: list[list[Op]]


def reachable(roots: Iterable[Value], neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found = set(roots)
    pending = list(found)
    while pending:
        news = set(neighbours(pending.pop())) - found
        found |= news
        pending += news
    return found


def touches_memory_in_ptx(op: Op) -> bool:
    return bool(_PTX_ACCESS.search(op.attrs.get("asm_string", "")))


def analyse(flat: Flat, *, with_tickets: bool) -> Steering:
    graph = flat.graph
    places = {value: place for place, value in enumerate(flat.parameters)}
    ops = list(dict.fromkeys(graph.root.ops()))
    sources = {op: _sources(graph, op.operands[0], places) for op in ops if op.name in ACCESSES}
    regions = {op: _regions(op, each) for op, each in sources.items()}
    hazards = _Hazards(regions, _written(regions, ops))
    # A program that read what another writes, without waiting for it, would be in a race.
    hazards.scan(flat.program, frozenset())
    found = dispensers(flat, regions) if with_tickets else []
    tickets = {op: [other.results[0] for other in group] for group in found for op in group}
    seeds = [v for op in ops if _is_unrepeatable(op) and op not in tickets for v in op.results]
    seeds += [op.results[0] for op, before in hazards.before.items() if before & regions[op]]

    users = defaultdict(list)
    for value, level in graph.levels.items():
        inputs = graph.inputs(value)
        op = graph.makers.get(value)
        if op and (op.name == LOAD or op in tickets):  # it is safe only under its guards
            inputs += tickets.get(op, ())
            guards = (scope.control for scope in level.chain if scope.control)
            inputs += [decider for control in guards for decider in control.deciders]
        for each in inputs:
            users[each].append(value)
    before = hazards.before | {op: _written(regions, ops) - regions[op] for op in tickets}
    return Steering(sources, reachable(seeds, users.__getitem__), before, found)


def _sources(graph: Graph, pointers: Value, places: dict[Value, int]) -> frozenset[int]:
    def earlier(value: Value) -> list[Value]:
        if (op := graph.makers.get(value)) and op.name in ACCESSES:
            return []
        return [each for each in graph.inputs(value) if isinstance(element_of(each.type), Pointer)]

    ends = (value for value in reachable([pointers], earlier) if not earlier(value))
    return frozenset(places.get(value, ELSEWHERE) for value in ends if not _is_poison(graph, value))


def _regions(access: Op, sources: frozenset[int]) -> frozenset[int]:
    """Memory that no parameter names is taken to hold either floats or integers, but not both.

    Otherwise nothing in a fused launch could be steered by a length or an index after a store.
    """
    element = getattr(element_of(access.operands[0].type), "pointee", None)
    floats = isinstance(element, Number) and element.is_float
    return frozenset(_FLOATS_ELSEWHERE if floats and p == ELSEWHERE else p for p in sources)


def _is_poison(graph: Graph, value: Value) -> bool:
    return value in graph.makers and graph.makers[value].name == "ub.poison"


def _written(sources: dict[Op, frozenset[int]], ops: Iterable[Op]) -> frozenset[int]:
    return frozenset(p for op in ops if op.name != LOAD for p in sources.get(op, ()))


def _is_unrepeatable(op: Op) -> bool:
    reads_machine = bool(_PTX_MACHINE_STATE.search(op.attrs.get("asm_string", "")))
    impure = op.attrs.get("pure") is False or reads_machine or touches_memory_in_ptx(op)
    return impure or op.name == ATOMIC or bool(op.attrs.get("isVolatile"))


class _Hazards:
    def __init__(self, sources: dict[Op, frozenset[int]], written: frozenset[int]) -> None:
        self._sources, self._written = sources, written
        self.before: dict[Op, frozenset[int]] = {}

    def scan(self, scope: Scope, before: frozenset[int]) -> frozenset[int]:
        """Adds to `before` the parameters that may have been written once `scope` has run."""
        for step in scope.steps:
            if not isinstance(step, Control):
                if step.name == LOAD:
                    self.before[step] = before
                before |= self._effect(step)
            elif step.kind == "if":
                before = before.union(*(self.scan(body, before) for body in step.bodies))
            else:
                ops = (op for body in step.bodies for op in body.ops())
                before = before.union(*map(self._effect, ops))
                for body in step.bodies:
                    self.scan(body, before)
        return before

    def _effect(self, op: Op) -> frozenset[int]:
        if touches_memory_in_ptx(op):
            return frozenset().union(*self._sources.values())
        # After waiting for another program, this one may see anything that the kernel writes.
        if op.name == ATOMIC or op.attrs.get("isVolatile"):
            return self._written
        return _written(self._sources, [op])
