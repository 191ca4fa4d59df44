"""The IR of a chain's reductions. A norm adds in the order of torch's kernel, and so has its bits.

There, a block of 512 threads takes a chunk, and each thread keeps four running sums. It adds those,
the block adds its threads' in a tree, and a second kernel adds the chunks' sums in the same way.
"""

from collections.abc import Sequence

from tilewright.ir.build import Builder
from tilewright.ir.nodes import Value
from tilewright.ir.printer import quoted
from tilewright.ir.types import F32, I1, I32, I64, Number, Shape, Tile, tile

CHUNK, THREADS, WARP, SUMS = 65536, 512, 32, 4
TILE = THREADS * SUMS

# How a running sum takes in an element, by the order of the norm.
NORM_FORMULAS = {1: "sum + abs(a)", 2: "fma(a, a, sum)", float("inf"): "max(sum, abs(a))"}
NORMS = frozenset(NORM_FORMULAS.values())
# Where `a` is not finite, this also sets the float at `b` to 1.
UNSCALE, IS_FINITE = "c * a", "less(abs(a), 1e999)"

_SCOPE = {"scope": "1 : i32"}  # the GPU
_ADD_IN_ORDER = {"atomic_rmw_op": "5 : i32", "sem": "4 : i32"} | _SCOPE
_EXCHANGE = {"atomic_rmw_op": "10 : i32", "sem": "1 : i32"} | _SCOPE


def instruction(code: Builder, name: str, values: Sequence[Value]) -> Value:
    """One of PTX's, on float32."""
    registers = ", ".join(f"${at}" for at in range(len(values) + 1))
    attrs = {
        "asm_string": quoted(f"{name}.f32 {registers};"),
        "constraints": quoted("=f" + ",f" * len(values)),
        "packed_element": "1 : i32",
        "pure": "true",
    }
    return code.value("tt.elementwise_inline_asm", values, None, attrs)


def raise_unless(code: Builder, holds: Value, mask: Value, flag: Value) -> None:
    """One thread does it, since after an overflow every lane would."""
    one, zero = (code.integer(bit, Tile(mask.shape, I32)) for bit in (1, 0))
    fails = code.value("arith.select", [holds, zero, one], one.type)
    fails = _reduced(
        code, "arith.ori", code.value("arith.select", [mask, fails, zero], one.type), 0
    )
    any_fails = code.compare("ne", fails, code.integer(0, I32))
    code.value("tt.atomic_rmw", [flag, _float(code, 1), any_fails], F32, _EXCHANGE)


def finish_norm(
    code: Builder, formula: str, sums: Value, program: Value, count: Value, *cells: Value
) -> None:
    """The scratch holds a count of programs, which starts at zero, and then a sum for each chunk.

    The program that ends last adds those, and stores the norm.
    """
    result, scratch, source = cells
    combine = "arith.maximumf" if formula == NORM_FORMULAS[float("inf")] else "arith.addf"
    one = code.integer(1, I64)
    partials = code.value("tt.addptr", [scratch, one])
    total = _of_block(code, combine, _of_threads(code, combine, sums, count, source))
    code.op("tt.store", [code.value("tt.addptr", [partials, program]), total])
    always = code.integer(1, I1)
    earlier = code.value("tt.atomic_rmw", [scratch, _float(code, 1), always], F32, _ADD_IN_ORDER)
    last = code.value("arith.divsi", [code.value("arith.subi", [count, one]), code.integer(CHUNK)])
    is_last = code.compare("eq", code.value("arith.fptosi", [earlier], I64), last)

    then = Builder(code.frames)
    chunks = then.value("arith.addi", [last, one])
    total = _of_block(then, combine, _of_chunks(then, combine, partials, chunks))
    if formula == NORM_FORMULAS[2]:
        total = instruction(then, "sqrt.rn", [total])
    if result.pointee != F32:
        total = then.value("arith.truncf", [total], result.pointee)
    then.op("tt.store", [result, total])
    then.op("scf.yield")
    code.op("scf.if", [is_last], regions=[then.region(), ()])


def _of_threads(code: Builder, combine: str, sums: Value, count: Value, source: Value) -> Value:
    """A thread's four elements are neighbours if it can load them at once, and else far apart."""
    assert isinstance(source.pointee, Number)
    address = code.value("tt.ptr_to_int", [source], I64)
    odd_bits = (
        code.value("arith.andi", [address, code.integer(SUMS * source.pointee.bits // 8 - 1)]),
        code.value("arith.andi", [count, code.integer(SUMS - 1)]),
    )
    is_wide = code.compare("eq", code.value("arith.ori", odd_bits), code.integer(0))
    near = _in_turn(code, combine, code.reshape(sums, (THREADS, SUMS)), 1)
    apart = _in_turn(code, combine, code.reshape(sums, (SUMS, THREADS)), 0)
    return code.value("arith.select", [code.splat(is_wide, near.shape), near, apart], near.type)


def _in_turn(code: Builder, combine: str, values: Value, axis: int) -> Value:
    """Along an axis, from first to last. Zeros change no sum."""
    places = code.spread(code.indices(code.integer(0), SUMS), [axis], values.shape)
    zeros, parts = _float(code, 0, values.shape), []
    for place in range(1, SUMS):
        wanted = code.compare(
            "sle" if place == 1 else "eq", places, code.integer(place, places.type)
        )
        picked = code.value("arith.select", [wanted, values, zeros], values.type)
        parts.append(_reduced(code, combine, picked, axis))
    return code.value(combine, [code.value(combine, parts[:2]), parts[2]])


def _of_chunks(code: Builder, combine: str, partials: Value, chunks: Value) -> Value:
    zeros, body = _float(code, 0, (THREADS,)), Builder(code.frames)
    start, total = Value("start", I64), Value("sum", zeros.type)
    places = body.indices(start, THREADS)
    pointers = body.value("tt.addptr", [body.splat(partials, (THREADS,)), places])
    operands = [pointers, body.compare("slt", places, body.splat(chunks, (THREADS,))), zeros]
    loaded = body.value(
        "tt.load", operands, zeros.type, {"operandSegmentSizes": "array<i32: 1, 1, 1>"}
    )
    body.op("scf.yield", [body.value(combine, [total, loaded])])
    bounds = code.integer(0), chunks, code.integer(THREADS)
    regions = [body.region([start, total])]
    return code.op("scf.for", [*bounds, zeros], [zeros.type], regions=regions)[0]


def _of_block(code: Builder, combine: str, values: Value) -> Value:
    """Each warp folds its upper half onto its lower, again and again, and then the warps do."""
    for groups, length in (THREADS // WARP, WARP), (1, THREADS // WARP):
        while length := length // 2:
            values = _reduced(code, combine, code.reshape(values, (groups, 2, length)), 1)
    return _reduced(code, combine, code.reshape(values, (1,)), 0)


def _reduced(code: Builder, combine: str, values: Value, axis: int) -> Value:
    inner, pair = Builder(code.frames), [Value(name, values.element) for name in "ab"]
    inner.op("tt.reduce.return", [inner.value(combine, pair)])
    type_ = tile(values.shape[:axis] + values.shape[axis + 1 :], values.element)
    attrs = {"axis": f"{axis} : i32"}
    return code.op("tt.reduce", [values], [type_], attrs, [inner.region(pair)])[0]


def _float(code: Builder, number: int, shape: Shape = ()) -> Value:
    return code.splat(code.value("arith.constant", (), F32, {"value": f"{number}.0 : f32"}), shape)
