"""Makes new ops and changed copies of old ones. Attributes are given as MLIR's text."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

from tilewright.ir.location import Frame
from tilewright.ir.nodes import Block, Op, Region, Value
from tilewright.ir.parse import parse_attribute
from tilewright.ir.printer import quoted, signature_text, type_text
from tilewright.ir.types import I1, Pointer, Tile, Type

_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")


def with_attrs(op: Op, spellings: Mapping[str, str]) -> Op:
    attrs = {key: parse_attribute(text) for key, text in spellings.items()}
    return dataclasses.replace(
        op, attrs={**op.attrs, **attrs}, spellings={**op.spellings, **spellings}
    )


def function(
    name: str,
    body: Region,
    frames: tuple[Frame, ...],
    *,
    returns: Sequence[Type] = (),
    private: bool = False,
    noinline: bool = False,
) -> Op:
    """A `tt.func` whose parameters are the arguments of the first block."""
    spellings = {
        "sym_name": quoted(name),
        "function_type": signature_text((arg.type for arg in body[0].args), returns),
        "sym_visibility": quoted("private" if private else "public"),
        "noinline": str(noinline).lower(),
    }
    return with_attrs(Op("tt.func", (), (), {}, (body,), (), frames), spellings)


def rewritten(region: Region, rule: Callable[[Op], Iterable[Op]]) -> Region:
    """`region` with each op, innermost first, replaced by the ops that `rule` gives for it."""

    def visit(op: Op) -> Iterable[Op]:
        if op.regions:
            op = dataclasses.replace(op, regions=tuple(rewritten(r, rule) for r in op.regions))
        return rule(op)

    return tuple(
        Block(block.label, block.args, tuple(new for op in block.ops for new in visit(op)))
        for block in region
    )


class Builder:
    """Collects the ops of one block."""

    def __init__(self, frames: tuple[Frame, ...] = ()) -> None:
        self.frames = frames
        self.ops: list[Op] = []

    def op(
        self,
        name: str,
        operands: Sequence[Value] = (),
        types: Sequence[Type] = (),
        attrs: Mapping[str, str] | None = None,
        regions: Sequence[Region] = (),
    ) -> tuple[Value, ...]:
        results = tuple(Value("%new", type_) for type_ in types)
        bare = Op(name, tuple(operands), results, {}, tuple(regions), (), self.frames)
        self.ops.append(with_attrs(bare, attrs or {}))
        return results

    def value(
        self,
        name: str,
        operands: Sequence[Value],
        type_: Type | None = None,
        attrs: Mapping[str, str] | None = None,
    ) -> Value:
        """The one result of a new op. Its type is the first operand's unless given."""
        return self.op(name, operands, [type_ or operands[0].type], attrs)[0]

    def integer(self, number: int, type_: Type) -> Value:
        return self.value("arith.constant", (), type_, {"value": f"{number} : {type_text(type_)}"})

    def compare(self, predicate: str, left: Value, right: Value) -> Value:
        """Compares integers."""
        result = Tile(left.type.shape, I1) if isinstance(left.type, Tile) else I1
        attrs = {"predicate": f"{_PREDICATES.index(predicate)} : i64"}
        return self.value("arith.cmpi", (left, right), result, attrs)

    def load(self, base: Value, index: Value) -> Value:
        """`base[index]`, of scalars."""
        assert isinstance(base.type, Pointer)
        address = self.value("tt.addptr", (base, index))
        attrs = {"operandSegmentSizes": "array<i32: 1, 0, 0>"}
        return self.value("tt.load", (address,), base.type.pointee, attrs)

    def branch(self, condition: Value, then: str, otherwise: str) -> None:
        """Ends the block. Neither of the blocks that are named takes arguments."""
        self.op("cf.cond_br", [condition], (), {"operandSegmentSizes": "array<i32: 1, 0, 0>"})
        self.ops[-1] = dataclasses.replace(self.ops[-1], successors=(then, otherwise))

    def region(self, args: Sequence[Value] = ()) -> Region:
        return (Block("^bb0", tuple(args), tuple(self.ops)),)
