"""Turns a chain of pointwise ops over the same lanes into the call of one body."""

import dataclasses
import functools
import struct
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.fuse.body import Body
from tilewright.fuse.order import Order
from tilewright.fuse.pointwise import folds
from tilewright.fuse.pointwise.formulas import OPERANDS, evaluate
from tilewright.fuse.work import Cell, Memory, Step, Work
from tilewright.ir.build import Builder, function
from tilewright.ir.effects import effects_of
from tilewright.ir.location import Frame
from tilewright.ir.nodes import Module, Value
from tilewright.ir.printer import quoted, type_text
from tilewright.ir.types import BF16, F16, F32, F64, I1, I32, I64, Number, Pointer, Tile, Type

BLOCK = 1024
ELEMENT_TYPES = {torch.float32: F32, torch.float16: F16, torch.bfloat16: BF16}

# With an explicit rounding, the compiler neither merges nor approximates an instruction.
_INSTRUCTIONS = {"mul": "mul.rn", "div": "div.rn", "sqrt": "sqrt.rn", "fma": "fma.rn"}
_OPS = {
    **{"add": "arith.addf", "sub": "arith.subf", "abs": "math.absf", "where": "arith.select"},
    **{"max": "arith.maximumf", "min": "arith.minimumf"},
}
_COMPARISONS = {"equal": 1, "less": 4}


class _Line(NamedTuple):
    """A step, with parameters by their numbers."""

    formula: str
    operands: tuple[int | None, ...]
    out: int
    caller: Frame


class _Slot(NamedTuple):
    """A scalar if it has no dtype, and otherwise a tensor."""

    dtype: torch.dtype | None = None
    broadcast: bool = False
    stored: bool = False
    passed: bool = True  # False for a temporary that never leaves the registers


class Chain(NamedTuple):
    """The body's parameters are the number of elements, and then `operands`."""

    name: str
    body: Body
    operands: list[Any]
    block: int  # the elements of one program


def levels_of(
    work: Sequence[Work],
    order: Order,
    dropped: Container[int],
    as_work: Callable[[Chain, Step], Work],
) -> list[list[Work]]:
    """The work of each level, with a chain as one piece. Nothing else holds what is `dropped`."""
    levels: list[list[Work]] = [[] for _ in range(max(order.levels) + 1)]
    chains: dict[tuple[int, int], list[Step]] = defaultdict(list)
    for piece, level, number in zip(work, order.levels, order.chains, strict=True):
        if isinstance(piece, Step):
            chains[level, number].append(piece)
        else:
            levels[level].append(piece)
    awaited = {id(work[index]) for index in order.awaited}

    def is_needed(step: Step) -> bool:
        return id(step) in awaited or step.out.storage not in dropped

    for (level, _), steps in chains.items():
        if chain := chain_of(steps, is_needed):
            levels[level].append(as_work(chain, steps[0]))
    return levels


def chain_of(steps: Sequence[Step], is_needed: Callable[[Step], bool]) -> Chain | None:
    """`is_needed` says whether anything will see a step's result. None if nothing sees any."""
    count = steps[0].out.elements
    numbers: dict[tuple[int, torch.dtype, int], int] = {}
    values: list[Any] = []
    loaded: set[int] = set()
    last_writers: dict[int, Step] = {}

    def number_of(value: Any) -> int:
        number = (
            numbers.setdefault(value[:3], len(values)) if isinstance(value, Memory) else len(values)
        )
        if number == len(values):
            values.append(value)
        return number

    lines = []
    for step in steps:
        operands = tuple([None if value is None else number_of(value) for value in step.operands])
        loaded.update(n for n in operands if n is not None and n not in last_writers)
        lines.append(_Line(step.formula, operands, number_of(step.out), step.caller))
        if step.formula not in folds.NORMS:
            last_writers[lines[-1].out] = step
    stored = {number for number, step in last_writers.items() if is_needed(step)}
    if not stored and not any(isinstance(value, Cell) for value in values):
        return None

    slots = tuple(
        _Slot(value.dtype, value.elements != count, n in stored, n in loaded or n in stored)
        if isinstance(value, Memory)
        else _Slot(value.dtype, broadcast=True)
        if isinstance(value, Cell)
        else _Slot()
        for n, value in enumerate(values)
    )
    passed = [value for value, slot in zip(values, slots, strict=True) if slot.passed]
    name = "pointwise " + ", ".join(step.name for step in steps)
    block = folds.CHUNK if any(line.formula in folds.NORMS for line in lines) else BLOCK
    return Chain(name, _body(tuple(lines), slots), passed, block)


def unary_module(formula: str) -> Module:
    """A kernel for a formula of `a` in float32. It takes a count, `a` and the result."""
    slots = _Slot(torch.float32), _Slot(torch.float32, stored=True)
    return _Writer(slots).module([_Line(formula, (0,), 1, Frame(__file__, 1))])


@functools.lru_cache(maxsize=1024)
def _body(lines: tuple[_Line, ...], slots: tuple[_Slot, ...]) -> Body:
    module = _Writer(slots).module(lines)
    passed = [slot for slot in slots if slot.passed]
    pointers = sum(2 << at for at, slot in enumerate(passed) if slot.dtype and not slot.broadcast)
    # Its reductions spell out their order, so no layout changes their bits.
    effects = dataclasses.replace(effects_of(module), folds=False)
    return Body("pointwise", module, effects, None, None, pointers, pointers | 1)


class _Writer:
    """Writes the body's IR. Its parameters are the number of elements, and the passed slots."""

    def __init__(self, slots: Sequence[_Slot]) -> None:
        self.slots = slots
        self.count = Value("count", I64)
        self.parameters = {
            number: Value("slot", Pointer(ELEMENT_TYPES[slot.dtype]) if slot.dtype else F64)
            for number, slot in enumerate(slots)
            if slot.passed
        }
        self.held: dict[int, Value] = {}  # as float32 lanes
        self.code, self.width = Builder(), BLOCK

    def module(self, lines: Sequence[_Line]) -> Module:
        code = self.code
        program = code.resize(code.grid_query(size=False, axis=0))
        if norms := [line for line in lines if line.formula in folds.NORMS]:
            self.chunk(lines, norms, program)
        else:
            self.tile(lines, code.value("arith.muli", [program, code.integer(BLOCK, I64)]), [])
        code.op("tt.return")
        region = code.region([self.count, *self.parameters.values()])
        return Module({"pointwise": function("pointwise", region, (lines[0].caller,))})

    def chunk(self, lines: Sequence[_Line], norms: Sequence[_Line], program: Value) -> None:
        """A program loops over the elements that a block of torch's kernel for norms has."""
        code, self.width = self.code, folds.TILE
        size, step = code.integer(folds.CHUNK, I64), code.integer(folds.TILE, I64)
        first = code.value("arith.muli", [program, size])
        end = code.value("arith.minsi", [code.value("arith.addi", [first, size]), self.count])
        zeros = [self.splat(self.constant(0, F32))] * len(norms)
        start, *sums = Value("start", I64), *(Value("sum", each.type) for each in zeros)
        body = self.code = Builder()
        body.op("scf.yield", self.tile(lines, start, sums))
        types, region = [each.type for each in sums], body.region([start, *sums])
        totals = code.op("scf.for", [first, end, step, *zeros], types, regions=[region])
        self.code = code
        for line, total in zip(norms, totals, strict=True):
            code.frames = (line.caller,)
            cells = [self.parameters[at] for at in line.operands[1:] if at is not None]
            folds.finish_norm(code, line.formula, total, program, self.count, *cells)

    def tile(self, lines: Sequence[_Line], start: Value, sums: Sequence[Value]) -> list[Value]:
        """Takes a running sum for each norm, and gives them with this tile's terms."""
        code, writers, totals = self.code, {}, list[Value]()
        self.offsets = code.indices(start, self.width)
        self.mask = code.compare("slt", self.offsets, self.splat(self.count))
        for line in lines:
            code.frames = (line.caller,)
            element, formula = self.element(line.out), line.formula
            leaf, apply = functools.partial(self.leaf, line), functools.partial(self.apply, element)
            if formula in folds.NORMS:
                before = sums[len(totals)]
                named = {"a": leaf("a"), "sum": before}
                after = evaluate(formula, named.__getitem__, apply)  # type: ignore[arg-type]
                totals.append(apply("where", self.mask, after, before))
                continue
            if formula == folds.UNSCALE:
                finite = evaluate(folds.IS_FINITE, leaf, apply)
                folds.raise_unless(code, finite, self.mask, self.parameters[line.operands[1] or 0])
            self.held[line.out] = apply("narrow", evaluate(formula, leaf, apply))
            writers[line.out] = code.frames
        for number, code.frames in writers.items():
            if self.slots[number].stored:
                result = self.converted(self.held[number], self.element(number))
                code.op("tt.store", [self.pointers(number), result, self.mask])
        return totals

    def lanes(self, element: Type) -> Tile:
        return Tile((self.width,), element)

    def element(self, number: int) -> Number:
        return ELEMENT_TYPES[self.slots[number].dtype]

    def splat(self, scalar: Value) -> Value:
        return self.code.value("tt.splat", [scalar], self.lanes(scalar.type))

    def pointers(self, number: int) -> Value:
        return self.code.value("tt.addptr", [self.splat(self.parameters[number]), self.offsets])

    def constant(self, number: float, type_: Number) -> Value:
        bits = struct.pack(">f" if type_ == F32 else ">d", number).hex()
        return self.code.value(
            "arith.constant", (), type_, {"value": f"0x{bits} : {type_text(type_)}"}
        )

    def converted(self, lanes: Value, element: Number) -> Value:
        if lanes.type == self.lanes(element):
            return lanes
        return self.code.value(
            "arith.extf" if element == F32 else "arith.truncf", [lanes], self.lanes(element)
        )

    def leaf(self, line: _Line, name: str | float) -> Value:
        if not isinstance(name, str):
            return self.splat(self.constant(name, F32))
        number = line.operands[OPERANDS.index(name[-1])]
        assert number is not None
        if self.slots[number].dtype is None:
            scalar = self.parameters[number]
            if name.startswith("1/"):
                scalar = self.code.value("arith.divf", [self.constant(1, F64), scalar])
            return self.splat(self.code.value("arith.truncf", [scalar], F32))
        if number not in self.held:
            self.held[number] = self.converted(self.load(number), F32)
        return self.held[number]

    def load(self, number: int) -> Value:
        code, element = self.code, self.element(number)
        if self.slots[number].broadcast:
            return self.splat(code.load(self.parameters[number], code.integer(0, I32)))
        operands = [self.pointers(number), self.mask]
        return code.value(
            "tt.load", operands, self.lanes(element), {"operandSegmentSizes": "array<i32: 1, 1, 0>"}
        )

    def apply(self, element: Number, name: str, *values: Value) -> Value:
        code = self.code
        if name == "narrow":
            return self.converted(self.converted(values[0], element), F32)
        if name == "neg":
            return self.apply(element, "mul", values[0], self.splat(self.constant(-1, F32)))
        if name in _OPS:
            return code.value(_OPS[name], values, values[-1].type)
        if name in _COMPARISONS:
            return code.value(
                "arith.cmpf", values, self.lanes(I1), {"predicate": f"{_COMPARISONS[name]} : i64"}
            )
        if name in _INSTRUCTIONS:
            return folds.instruction(code, _INSTRUCTIONS[name], values)
        attrs = {
            "symbol": quoted(f"__nv_{name}f"),
            "libname": '""',
            "libpath": '""',
            "pure": "true",
        }
        return code.value("tt.extern_elementwise", values, None, attrs)
