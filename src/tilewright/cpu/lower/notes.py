"""Describes a kernel's ops as the user wrote them, and emits the instructions that log them."""

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.cpu.code import Instr, Reg, dtype_name
from tilewright.ir.location import Frame
from tilewright.ir.nodes import Module, Op, walk
from tilewright.ir.types import Number, Pointer, Shape, element_of, shape_of


class Tracing(enum.IntEnum):
    OFF = 0
    OPS = 1
    VALUES = 2


# By kind, the name that a user knows each op by. Any other op is named after its last word.
_NAMES = {
    "arange": {"tt.make_range": "arange"},
    "program": {"tt.get_program_id": "program_id", "tt.get_num_programs": "num_programs"},
    "shape": {
        f"tt.{name}": name
        for name in (
            *("expand_dims", "splat", "unsplat", "broadcast", "reshape", "trans"),
            *("cat", "join", "split", "gather"),
        )
    },
    "dot": {"tt.dot": "dot", "tt.dot_scaled": "dot_scaled"},
    "scan": {"tt.scan": "scan"},
    "reduce": {"tt.reduce": "reduce", "tt.histogram": "histogram"},
    "binary": {
        **{f"arith.{name}{t}": name for name in ("add", "sub", "mul") for t in "if"},
        **{f"arith.{name}{t}": name for name in ("div", "rem") for t in ("si", "ui", "f")},
        **{f"arith.{name}i": name for name in ("and", "or", "xor", "shl")},
        **{f"arith.min{t}": "minimum" for t in ("si", "ui", "numf", "imumf")},
        **{f"arith.max{t}": "maximum" for t in ("si", "ui", "numf", "imumf")},
        **dict.fromkeys(("arith.shrsi", "arith.shrui"), "shr"),
        **dict.fromkeys(("tt.precise_divf", "tt.approx_divf"), "div"),
        **{"arith.cmpi": "compare", "arith.cmpf": "compare"},
        **{"tt.mulhiui": "umulhi", "tt.addptr": "addptr"},
    },
    "cast": {
        **{f"arith.{n}": "to" for n in ("extf", "truncf", "extsi", "extui", "trunci")},
        **{f"arith.{n}": "to" for n in ("sitofp", "uitofp", "fptosi", "fptoui")},
        **dict.fromkeys(("tt.fp_to_fp", "tt.int_to_ptr", "tt.ptr_to_int"), "to"),
        **dict.fromkeys(("arith.bitcast", "tt.bitcast"), "bitcast"),
    },
    "elementwise": {
        **{"arith.select": "where", "arith.negf": "neg", "tt.clampf": "clamp"},
        **{"math.absi": "abs", "math.absf": "abs", "tt.precise_sqrt": "sqrt"},
        "tt.extern_elementwise": "extern",
        "tt.elementwise_inline_asm": "inline_asm",
        "tt.map_elementwise": "map_elementwise",
    },
    "other": {
        **{"tt.assert": "device_assert", "llvm.intr.assume": "assume", "tt.print": "device_print"},
        **dict.fromkeys(("gpu.barrier", "ttg.barrier"), "debug_barrier"),
        "tt.make_tensor_ptr": "make_block_ptr",
        "tt.advance": "advance",
        "tt.make_tensor_descriptor": "make_tensor_descriptor",
    },
}
_KNOWN = {op: (kind, name) for kind, names in _NAMES.items() for op, name in names.items()}
_COMPARISONS = {
    "arith.cmpi": dict(enumerate(("eq", "ne", *("lt", "le", "gt", "ge") * 2))),
    "arith.cmpf": {1: "eq", 2: "gt", 3: "ge", 4: "lt", 5: "le", 13: "ne"},
}
_FOLDS = {"add": "sum", "mul": "prod", "minimum": "min", "maximum": "max"}
_ATTRIBUTES = ("axis", "start", "end", "order", "reverse")
_LIBRARY = "triton.language."


@dataclass
class Notes:
    """`ops` holds what JSON can: the fields of a trace's `Record`, with raw frames."""

    tracing: Tracing
    module: Module
    ops: list[dict[str, Any]] = field(default_factory=list)
    current: Op | None = None
    functions: Sequence[Op] = ()  # those being inlined, outermost first
    depth: int = 0  # of loops
    _splat_of: dict[Reg, Reg] = field(default_factory=dict)
    # The load that a tile comes from, and whether its lanes are still in their places.
    _loaded_by: dict[Reg, tuple[int, bool]] = field(default_factory=dict)

    def of_op(
        self, op: Op, frames: tuple[Frame, ...], operands: Sequence[Any], results: Sequence[Any]
    ) -> Instr | None:
        """The note for an op that has just been lowered, unless it is not worth one."""
        kind, name = _identify(op)
        unchanged = name == "bitcast" and op.operands[0].type == op.results[0].type
        if not kind or unchanged:
            return None
        self.current = op
        if op.name in ("tt.reduce", "tt.scan"):
            name = _fold_name(kind, list(self._inlined(op)))
        if name == "splat":
            self._splat_of[results[0]] = operands[0]
        if kind in ("shape", "cast") and name != "gather" and operands[0] in self._loaded_by:
            load, in_place = self._loaded_by[operands[0]]
            self._loaded_by[results[0]] = load, in_place and kind == "cast"
        shown = op.results[0] if op.results else next(iter(op.operands), None)
        kept = {"result": results[0]} if results else {}
        if kind == "dot":
            kept |= {"left": operands[0], "right": operands[1]}
        elif kind in ("reduce", "scan"):
            kept["input"] = operands[0]
        attrs = {key: op.attrs[key] for key in _ATTRIBUTES if key in op.attrs}
        return self._note(
            "note",
            frames,
            kept,
            kind=kind,
            name=name,
            shape=shape_of(shown.type) if shown else (),
            dtype=_type_name(element_of(shown.type)) if shown else "",
            input_shapes=[shape_of(value.type) for value in op.operands],
            input_dtypes=[_type_name(element_of(value.type)) for value in op.operands],
            axis=attrs.pop("axis", None),
            attrs=attrs,
            loaded_by=[self._loaded_by.get(x, (-1, False)) for x in operands[:2] if kind == "dot"],
        )

    def of_access(self, access: Instr, masked: bool) -> Instr:
        pointer, mask, *written = access.operands
        kept = {"result": access.results[0]} if access.results else {}
        if access.name != "load":
            kept["stored"] = written[0]
        note = self._note(
            "note_access",
            access.frames,
            kept,
            kind=access.name,
            name=_access_name(access),
            shape=_fixed(pointer.shape),
            dtype=dtype_name(next(iter(kept.values())).element),
            # Triton gives an atomic that has no mask one that is always true.
            masked=masked and not (access.name == "atomic" and self._is_true(mask)),
        )
        note.operands = (pointer, mask, *note.operands)
        note.params = (access.params[0], access.name != "load", *note.params)
        if access.name == "load":
            self._loaded_by[access.results[0]] = note.params[-1], True
        return note

    def of_turn(self, op: Op, frames: tuple[Frame, ...], counter: Reg | None) -> Instr:
        self.current = op
        name, dtype = ("for", dtype_name(counter.element)) if counter else ("while", "")
        note = self._note("note_turn", frames, {}, kind="loop", name=name, shape=(), dtype=dtype)
        note.operands = (counter,) if counter else ()
        return note

    def _is_true(self, mask: Reg) -> bool:
        return self._splat_of.get(mask, mask).bits == 1

    def _inlined(self, op: Op) -> Iterator[Op]:
        """The ops inside `op` that compute something."""
        for inner in walk(op.regions[0]):
            if inner.name == "tt.call":
                yield from self._inlined(self.module.functions[inner.attrs["callee"]])
            elif _identify(inner)[0]:
                yield inner

    def _note(
        self, instruction: str, frames: tuple[Frame, ...], kept: dict[str, Any], **fields: Any
    ) -> Instr:
        assert self.current
        wanted = self.tracing == Tracing.VALUES
        kept = {
            role: reg
            for role, reg in kept.items()
            if wanted and isinstance(reg, Reg) and isinstance(reg.element, Number)
        }
        shapes = {role: _fixed(reg.shape) for role, reg in kept.items()}
        if instruction == "note_access":
            shapes = dict.fromkeys(kept, fields["shape"])
        library = (
            name.rpartition(".")[2]
            for function in self.functions
            if (name := function.attrs["sym_name"].partition("__")[0]).startswith(_LIBRARY)
        )
        self.ops.append(
            {
                **fields,
                "ttir": self.current.name,
                "inside": next(library, None),
                "depth": self.depth,
                "frames": [[frame.file, frame.line, frame.column] for frame in frames],
                "values": [[r, shapes[r], dtype_name(reg.element)] for r, reg in kept.items()],
            }
        )
        return Instr(instruction, operands=tuple(kept.values()), params=(len(self.ops) - 1,))


def _identify(op: Op) -> tuple[str, str]:
    """The kind and the name of an op. Both are empty for one that has no note of its own."""
    kind, name = _KNOWN.get(op.name, ("", ""))
    if op.name in _COMPARISONS:
        name = _COMPARISONS[op.name][op.attrs["predicate"]]
    elif name == "extern":
        name = op.attrs["symbol"].removeprefix("__nv_")
    elif not kind and op.name.startswith("math."):
        kind, name = "elementwise", op.name.removeprefix("math.")
    return kind, name


def _fold_name(kind: str, combiner: Sequence[Op]) -> str:
    """`sum` or `cumsum` for a reduction or a scan whose combiner only adds, and so on."""
    if len(combiner) != 1 or _identify(combiner[0])[0] != "binary":
        return kind
    name = _identify(combiner[0])[1]
    return ("cum" if kind == "scan" else "") + _FOLDS.get(name, name)


def _access_name(access: Instr) -> str:
    if access.name != "atomic":
        return access.text.replace(" ", "_")
    return "atomic_" + access.detail.lstrip("fu")


def _fixed(shape: Shape) -> Shape:
    """A combiner that touches memory runs one lane at a time."""
    return () if 0 in shape else shape


def _type_name(element: object) -> str:
    return dtype_name(element) if isinstance(element, Number | Pointer) else "descriptor"
