"""What a kernel does with each of its parameters, read from its IR."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from tilewright.ir.nodes import Module, Op, Region, Value
from tilewright.ir.types import Descriptor, Pointer, Tile, element_of, shape_of, size_bytes

Sources = frozenset[int]  # the parameters that a value is computed from

_READS = frozenset({"tt.load", "tt.descriptor_load", "tt.descriptor_gather", "tt.atomic_load"})
_WRITES = frozenset(
    {
        *("tt.store", "tt.atomic_rmw", "tt.atomic_cas", "tt.atomic_store"),
        *("tt.descriptor_store", "tt.descriptor_reduce", "tt.descriptor_scatter"),
    }
)
# The order in which these add depends on how lanes are dealt to threads.
_FOLDS = frozenset({"tt.reduce", "tt.scan", "tt.dot", "tt.dot_scaled"})
_FOREIGN = frozenset({"tt.elementwise_inline_asm", "tt.extern_elementwise"})
_PLAIN = frozenset(
    {
        *("tt.addptr", "tt.advance", "tt.assert", "tt.bitcast", "tt.broadcast", "tt.cat"),
        *("tt.clampf", "tt.expand_dims", "tt.fp_to_fp", "tt.gather", "tt.get_num_programs"),
        *("tt.get_program_id", "tt.histogram", "tt.join", "tt.make_range", "tt.mulhiui"),
        *("tt.make_tensor_descriptor", "tt.make_tensor_ptr", "tt.precise_divf", "tt.precise_sqrt"),
        *("tt.ptr_to_int", "tt.reshape", "tt.splat", "tt.split", "tt.trans", "tt.unsplat"),
        *("tt.map_elementwise", "tt.map_elementwise.return", "tt.reduce.return", "tt.scan.return"),
        *("tt.print", "tt.return", "scf.yield", "scf.condition", "ub.poison"),
        *("llvm.intr.assume", "gpu.barrier", "ttg.barrier", "tt.approx_divf"),
        *("tt.grid_dependency_launch_dependents", "tt.grid_dependency_wait"),
    }
)
# Instructions that touch memory, and registers that tell a program where it is.
_ASM_MEMORY = re.compile(r"\b(ld|ldu|st|atom|red|cp|multimem|call|tensormap)\b[.\s]|global_|flat_")
_ASM_PREFETCH = re.compile(r"prefetch\.[^;]*;")
_ASM_PLACE = re.compile(r"%n?(ctaid|clusterid|gridid)")


@dataclass
class Effects:
    reads: set[int] = field(default_factory=set)
    writes: set[int] = field(default_factory=set)
    steers: set[int] = field(default_factory=set)  # reach an address, a mask or a loop's bounds
    not_only_masks: set[int] = field(default_factory=set)  # are used other than in a mask
    folds: bool = False
    loops: bool = False
    tile_bytes: int = 0  # of all that is loaded or multiplied: a measure of the registers needed
    dot_operand_bytes: int = 0
    unbounded: str | None = None  # why the memory that it touches is not known
    solitary: str | None = None  # why it must be launched by itself


def effects_of(module: Module) -> Effects:
    analysis = _Analysis(module)
    parameters = module.entry.regions[0][0].args
    analysis.call(module.entry, [frozenset({index}) for index in range(len(parameters))])
    pointers = {
        n for n, value in enumerate(parameters) if isinstance(value.type, Pointer | Descriptor)
    }
    found = analysis.effects
    found.reads &= pointers
    found.writes &= pointers
    if analysis.has_while and analysis.synchronises:
        found.solitary = found.solitary or "its programs may wait for each other"
    return found


def _bytes(value: Value) -> int:
    return math.prod(shape_of(value.type)) * size_bytes(element_of(value.type))


class _Analysis:
    """Follows values forward until nothing changes. Each call is followed on its own."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.effects = Effects()
        self.has_while = self.synchronises = False
        self.sources: dict[Value, Sources] = defaultdict(frozenset)
        self.calls: dict[tuple[Op, tuple[Sources, ...]], list[Sources]] = {}
        self.measured: set[Op] = set()
        self.changed = False

    def call(self, function: Op, arguments: Sequence[Sources]) -> list[Sources]:
        key, body = (function, tuple(arguments)), function.regions[0]
        if key not in self.calls:
            results = self.calls[key] = [frozenset()] * len(function.attrs["function_type"][1])
            outer = self.sources, self.changed
            self.sources, self.changed = defaultdict(frozenset), True
            self.flow(arguments, body[0].args)
            while self.changed:
                self.changed = False
                self.region(body)
            for last in (block.ops[-1] for block in body if block.ops[-1].name == "tt.return"):
                results[:] = map(frozenset.union, results, self.of(last.operands))
            self.sources, self.changed = outer
        return self.calls[key]

    def of(self, values: Iterable[Value]) -> list[Sources]:
        return [self.sources[value] for value in values]

    def flow(self, sources: Iterable[Sources], targets: Iterable[Value]) -> None:
        for source, target in zip(sources, targets, strict=False):
            if not source <= self.sources[target]:
                self.sources[target] |= source
                self.changed = True

    def region(self, region: Region) -> None:
        blocks = {block.label: block for block in region}
        for op in (op for block in region for op in block.ops):
            for nested in op.regions:
                self.region(nested)
            given = self.of(op.operands)
            if op.name.startswith("cf."):
                first = len(op.successors) - 1
                self.decides(given[:first])
                passed = iter(given[first:])
                for label in op.successors:
                    self.flow([next(passed) for _ in blocks[label].args], blocks[label].args)
            elif op.name in ("scf.if", "scf.for", "scf.while"):
                self.control(op, given)
            elif op.name == "tt.call":
                self.flow(self.call(self.module.functions[op.attrs["callee"]], given), op.results)
            else:
                self.step(op, given)

    def decides(self, sources: Sequence[Sources]) -> None:
        self.effects.steers.update(*sources)
        self.effects.not_only_masks.update(*sources)

    def control(self, op: Op, given: list[Sources]) -> None:
        blocks = [region[0] for region in op.regions if region]
        ends = [self.of(block.ops[-1].operands) for block in blocks]
        self.effects.loops |= op.name != "scf.if"
        if "tt.warp_specialize" in op.attrs:
            self.effects.solitary = "its warps are specialised"
        if op.name == "scf.if":
            self.decides(given)
            flows = [(end, op.results) for end in ends]
        elif op.name == "scf.for":
            self.decides(given[:3])
            self.flow([frozenset().union(*given[:3])], blocks[0].args)
            carried = blocks[0].args[1:], op.results
            flows = [(start, values) for start in (given[3:], ends[0]) for values in carried]
        else:
            self.has_while = True
            self.decides(ends[0][:1])
            flows = [(given, blocks[0].args), (ends[1], blocks[0].args)]
            flows += [(ends[0][1:], blocks[1].args), (ends[0][1:], op.results)]
        for sources, targets in flows:
            self.flow(sources, targets)

    def step(self, op: Op, given: list[Sources]) -> None:
        found, everything = self.effects, frozenset().union(*given)
        if op not in self.measured:
            self.measured.add(op)
            self.measure(op)
        if op.name in _READS or op.name in _WRITES:
            (found.reads if op.name in _READS else found.writes).update(given[0])
            found.steers.update(everything if op.name in _READS else given[0])
            found.not_only_masks.update(everything)
        elif op.name == "arith.cmpi" and isinstance(op.results[0].type, Tile):
            found.steers.update(everything)
        else:
            if op.name.startswith(("scf.", "tt.return")):
                return
            if not op.results or op.regions:
                found.not_only_masks.update(everything)
            self.flow([everything] * len(op.results), op.results)

    def measure(self, op: Op) -> None:
        found = self.effects
        self.synchronises |= "atomic" in op.name or bool(op.attrs.get("isVolatile"))
        found.folds |= op.name in _FOLDS
        if op.name in _READS or op.name.startswith("tt.dot"):
            found.tile_bytes += sum(map(_bytes, op.results))
        if op.name.startswith("tt.dot"):
            found.dot_operand_bytes += sum(map(_bytes, op.operands[:2]))
        if op.name == "tt.print":
            found.solitary = "it prints its program ids"
        if _ASM_PLACE.search(op.attrs.get("asm_string", "")):
            found.solitary = "its assembly reads the grid"
        found.unbounded = found.unbounded or _escape(op)


def _escape(op: Op) -> str | None:
    """How the op might reach memory that is not known by a parameter."""
    makes_pointers = any(isinstance(element_of(value.type), Pointer) for value in op.results)
    if op.name == "tt.int_to_ptr" or (makes_pointers and op.name in _READS | _FOREIGN):
        return "it follows addresses that are not arguments"
    if op.name in _FOREIGN:
        takes_pointers = any(isinstance(element_of(value.type), Pointer) for value in op.operands)
        asm = op.attrs.get("asm_string")
        if _ASM_PREFETCH.fullmatch(asm or ""):
            return None
        harmless = op.attrs["pure"] or (asm or "").startswith("griddepcontrol")
        if takes_pointers or not harmless or _ASM_MEMORY.search(asm or ""):
            return "its assembly or external function may touch any memory"
        return None
    known = op.name.startswith(("arith.", "math.")) or op.name in _READS | _WRITES | _FOLDS | _PLAIN
    return None if known else f"the effects of its `{op.name}` are not known"
