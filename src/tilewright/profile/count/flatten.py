"""Reads a kernel into a graph: calls inlined, branches nested, and every access of one form."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tilewright.ir.nodes import Block, Module, Op, Value, walk
from tilewright.ir.types import I1, I32, Number, Type, element_of, shape_of
from tilewright.profile.count import windows
from tilewright.profile.count.graph import Control, Graph, Scope, UncountableError, like
from tilewright.profile.count.windows import Window

Lowered = Value | Window

# The operands of each are the pointers, the mask, and then any values.
LOAD, STORE, ATOMIC = "tt.load", "count.store", "count.atomic"
ACCESSES = frozenset({LOAD, STORE, ATOMIC})

# Where each keeps its mask, and what it becomes.
_WRITES = {
    "tt.store": (2, STORE),
    "tt.atomic_rmw": (2, ATOMIC),
    "tt.atomic_cas": (3, ATOMIC),
    "tt.atomic_load": (1, ATOMIC),
    "tt.atomic_store": (2, ATOMIC),
    "tt.atomic_poll": (3, ATOMIC),
}
_INTEGER_ADD, _FLOAT_ADD = 4, 5  # Triton's numbers for those atomics
_IGNORED = frozenset(
    {
        *("tt.assert", "tt.print", "llvm.intr.assume", "gpu.barrier", "ttg.barrier"),
        *("tt.grid_dependency_wait", "tt.grid_dependency_launch_dependents"),
    }
)
_COMPUTING = frozenset(
    f"tt.{name}"
    for names in (
        "make_range splat unsplat broadcast expand_dims reshape trans cat join split gather",
        "addptr int_to_ptr ptr_to_int bitcast fp_to_fp clampf mulhiui histogram dot dot_scaled",
        "precise_divf approx_divf precise_sqrt reduce scan map_elementwise extern_elementwise",
        "elementwise_inline_asm",
    )
    for name in names.split()
) | {"ub.poison"}


@dataclass(frozen=True)
class Flat:
    """The kernel is the body of a loop over a share of its programs."""

    graph: Graph
    module: Module
    parameters: list[Value]  # one for each of the kernel's; a descriptor is its base
    grid: list[Value]
    program: Scope  # that body


def flatten(module: Module) -> Flat:
    graph = Graph()
    declared = module.entry.regions[0][0].args
    blocks = [windows.block_of(value.type) for value in declared]
    parameters = [
        graph.parameter(windows.base_type(block) if block else value.type)
        for value, block in zip(declared, blocks, strict=True)
    ]
    grid = [graph.parameter(I32) for _ in range(3)]
    loop, place = _over_programs(graph, grid)
    graph.current = loop.bodies[0]
    arguments = [
        windows.make_window(graph, block, value, parameters[i + 1 : i + 1 + 2 * len(block.shape)])
        if block
        else value
        for i, (value, block) in enumerate(zip(parameters, blocks, strict=True))
    ]
    _Reader(graph, module, grid, place).inline(module.entry, arguments)
    graph.current, graph.frames = None, module.entry.frames
    return Flat(graph, module, parameters, grid, loop.bodies[0])


def combiner_ops(module: Module, op: Op) -> Iterator[Op]:
    """The ops in the regions of a reduction or the like, and in the functions that they call."""
    for inner in (each for region in op.regions for each in walk(region)):
        yield inner
        if inner.name == "tt.call":
            yield from combiner_ops(module, module.functions[inner.attrs["callee"]])


def _over_programs(graph: Graph, grid: Sequence[Value]) -> tuple[Control, list[Value]]:
    """The loop, and the three ids of the program that a turn stands for."""
    width, height, depth = (graph.resize(size) for size in grid)
    layer = graph.value("arith.muli", [width, height])
    worker, workers = (
        graph.resize(graph.value(name, (), I32, axis="0 : i32"))
        for name in ("tt.get_program_id", "tt.get_num_programs")
    )
    programs = graph.value("arith.muli", [layer, depth])
    loop = graph.control("for", graph.root, [worker, programs, workers])
    graph.root.steps.append(loop)
    assert loop.counter
    place = (
        graph.value("arith.remsi", [loop.counter, width]),
        graph.value("arith.remsi", [graph.value("arith.divsi", [loop.counter, width]), height]),
        graph.value("arith.divsi", [loop.counter, layer]),
    )
    return loop, [graph.resize(each, I32) for each in place]


def _scalars(values: Iterable[Lowered]) -> list[Value]:
    return [
        s for value in values for s in (value.scalars if isinstance(value, Window) else [value])
    ]


def _regrouped(scalars: Iterable[Value], shapes: Iterable[Lowered]) -> list[Lowered]:
    rest = iter(scalars)
    return [each.with_scalars(rest) if isinstance(each, Window) else next(rest) for each in shapes]


@dataclass
class _Reader:
    graph: Graph
    module: Module
    grid: Sequence[Value]
    place: Sequence[Value]
    values: dict[Value, Lowered] = field(default_factory=dict)

    @property
    def scope(self) -> Scope:
        assert self.graph.current
        return self.graph.current

    def inline(self, function: Op, arguments: Sequence[Lowered]) -> list[Lowered]:
        outer, self.values = self.values, {}
        blocks = {block.label: block for block in function.regions[0]}
        results = self.until_return(blocks, function.regions[0][0], arguments)
        self.values = outer
        return results

    def until_return(
        self, blocks: dict[str, Block], block: Block, arguments: Sequence[Lowered]
    ) -> list[Lowered]:
        """Each arm of a `cf` branch gets its own copy of all that follows it."""
        passed, last = self.body(block, arguments), block.ops[-1]
        targets = [blocks[label] for label in last.successors]
        if last.name == "cf.br":
            return self.until_return(blocks, targets[0], passed)
        if last.name != "cf.cond_br":
            return passed
        split = 1 + last.attrs["operandSegmentSizes"][1]
        control = self.control("if", _scalars(passed[:1]))
        arms = []
        for body, target, given in zip(
            control.bodies, targets, (passed[1:split], passed[split:]), strict=True
        ):
            self.graph.current = body
            arms.append(self.until_return(blocks, target, given))
        return self.join(control, arms)

    def body(self, block: Block, arguments: Sequence[Lowered]) -> list[Lowered]:
        """Reads all of `block` but its terminator, and returns that one's operands."""
        self.values.update(zip(block.args, arguments, strict=True))
        for op in block.ops[:-1]:
            self.graph.frames = op.frames
            results = self.op(op, [self.values[value] for value in op.operands])
            self.values.update(zip(op.results, results, strict=True))
        return [self.values[value] for value in block.ops[-1].operands]

    def op(self, op: Op, operands: list[Lowered]) -> Sequence[Lowered]:
        block = windows.block_of(op.results[0].type) if op.results else None
        match op.name:
            case "tt.call":
                return self.inline(self.module.functions[op.attrs["callee"]], operands)
            case "scf.if":
                return self.branch(op, _scalars(operands))
            case "scf.for" | "scf.while":
                return self.loop(op, operands)
            case "tt.get_program_id":
                return [self.place[op.attrs["axis"]]]
            case "tt.get_num_programs":
                return [self.grid[op.attrs["axis"]]]
            case "tt.make_tensor_ptr" | "tt.make_tensor_descriptor" if block:
                base, *scalars = _scalars(operands)
                return [windows.make_window(self.graph, block, base, scalars)]
            case name if name in _IGNORED:
                return []
        if operands and isinstance(operands[0], Window):
            return self.window_op(op, operands[0], _scalars(operands[1:]))
        if block or any(isinstance(each, Window) for each in operands):
            raise UncountableError(f"`{op.name}` is applied to a descriptor")
        return self.plain_op(op, _scalars(operands))

    def plain_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        graph, types = self.graph, [result.type for result in op.results]
        if op.name == "tt.load":
            volatile = bool(op.attrs.get("isVolatile"))
            return [self.load(operands[0], self.mask(operands, 1), operands[2:], volatile)]
        if op.name in _WRITES:
            (at, name), shape = _WRITES[op.name], shape_of(operands[0].type)
            kind, polls = op.attrs.get("atomic_rmw_op"), op.name.endswith("poll")
            flags = {"adds": kind == _FLOAT_ADD, "steps": kind == _INTEGER_ADD and not shape}
            attrs = {key: str(flag).lower() for key, flag in (*flags.items(), ("polls", polls))}
            values = (each for each in operands[1:at] if shape_of(each.type) == shape)
            given = [operands[0], self.mask(operands, at), *values]
            return graph.add(name, given, types, attrs, pinned=True).results
        if op.name not in _COMPUTING and not op.name.startswith(("arith.", "math.")):
            raise UncountableError(f"it has the op `{op.name}`")
        if any(i.name in (LOAD, *_WRITES) for i in combiner_ops(self.module, op)):
            raise UncountableError("a combiner of it touches memory")
        # A false hint would be the user's bug, but must not be able to crash the count as well.
        attrs = {key: text for key, text in op.spellings.items() if not key.startswith("tt.")}
        elements = (element_of(type_) for type_ in types)
        counted = any(isinstance(each, Number) and each.is_float for each in elements)
        pinned = bool(operands and counted) or "dot" in op.name or op.attrs.get("pure") is False
        return graph.add(op.name, operands, types, attrs, op.regions, pinned=pinned).results

    def mask(self, operands: Sequence[Value], at: int) -> Value:
        if at < len(operands):
            return operands[at]
        return self.graph.constant(1, like(operands[0].type, I1))

    def load(self, pointers: Value, mask: Value, other: Sequence[Value], volatile: bool) -> Value:
        loaded: Type = like(pointers.type, element_of(pointers.type).pointee)  # type: ignore[union-attr]
        attrs = {
            "operandSegmentSizes": f"array<i32: 1, 1, {len(other)}>",
            "isVolatile": str(volatile).lower(),
        }
        operands = [pointers, mask, *other]
        return self.graph.add(LOAD, operands, [loaded], attrs, pinned=True).results[0]

    def window_op(self, op: Op, window: Window, rest: list[Value]) -> Sequence[Lowered]:
        graph, kind = self.graph, op.name.removeprefix("tt.").removeprefix("descriptor_")
        clipped = op.attrs.get("boundaryCheck", ()) if window.offsets else range(len(window.sizes))
        if kind == "advance":
            return [windows.advance(graph, window, rest)]
        if kind in ("load", "gather"):
            pointers, mask = windows.locate(graph, window, window.offsets or rest, clipped)
            loaded = self.load(pointers, mask, self.padding(pointers), volatile=False)
            return [graph.reshape(loaded, shape_of(op.results[0].type))]
        if kind not in ("store", "scatter", "reduce"):
            raise UncountableError(f"it has the op `{op.name}`")
        value = rest.pop(-1 if kind == "scatter" else 0)
        pointers, mask = windows.locate(graph, window, window.offsets or rest, clipped)
        assert math.prod(shape_of(value.type)) == math.prod(shape_of(pointers.type))
        operands = [pointers, mask, graph.reshape(value, shape_of(pointers.type))]
        adds = kind == "reduce" and op.attrs["kind"] == 1
        attrs = {"adds": str(adds).lower()}
        graph.add(ATOMIC if kind == "reduce" else STORE, operands, [], attrs, pinned=True)
        return []

    def padding(self, pointers: Value) -> list[Value]:
        """Zeros for a tile of integers, which may steer the kernel."""
        element = element_of(pointers.type).pointee  # type: ignore[union-attr]
        integers = isinstance(element, Number) and not element.is_float
        return [self.graph.constant(0, like(pointers.type, element))] if integers else []

    def control(self, kind: str, deciders: Sequence[Value]) -> Control:
        control = self.graph.control(kind, self.scope, deciders)  # type: ignore[arg-type]
        self.scope.steps.append(control)
        return control

    def branch(self, op: Op, condition: list[Value]) -> list[Lowered]:
        control, arms = self.control("if", condition), []
        for body, region in zip(control.bodies, op.regions, strict=True):
            self.graph.current = body
            arms.append(self.body(region[0], []) if region else [])
        return self.join(control, arms)

    def join(self, control: Control, arms: Sequence[list[Lowered]]) -> list[Lowered]:
        self.graph.current = control.home
        for body, arm in zip(control.bodies, arms, strict=True):
            body.yields = _scalars(arm)
        for value in control.bodies[0].yields:
            self.graph.add_slot(control, value.type)
        return _regrouped(control.results, arms[0])

    def loop(self, op: Op, operands: list[Lowered]) -> list[Lowered]:
        bounds = 3 if op.name == "scf.for" else 0
        control = self.control(op.name.removeprefix("scf."), _scalars(operands[:bounds]))
        control.unsigned, initial = "unsignedCmp" in op.attrs, operands[bounds:]
        if [v.type for v in op.results] != [v.type for v in op.operands[bounds:]]:
            raise UncountableError("a loop of it returns other values than it carries")
        for value in _scalars(initial):
            self.graph.add_slot(control, value.type, value)
        for body, region in zip(control.bodies, op.regions, strict=True):
            self.graph.current = body
            counter = [control.counter] if control.counter else []
            passed = self.body(region[0], [*counter, *_regrouped(body.args, initial)])
            body.yields = _scalars(passed)
        if control.kind == "while":
            control.deciders = [control.bodies[0].yields.pop(0)]
        self.graph.current = control.home
        return _regrouped(control.results, initial)
