"""`scaled_dot_product_attention`, as one flash kernel. For few queries, programs split the keys."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.export.lowering import kernels, nodes, tiles
from tilewright.export.lowering.launches import launch
from tilewright.export.lowering.nodes import Coordinates, Node, NoKernel, cast
from tilewright.export.lowering.rules.pointwise import broadcast, copy
from tilewright.export.lowering.rules.reductions import reduce
from tilewright.export.lowering.tensors import Tensors
from tilewright.matmul.operands import FLOATS
from tilewright.symbolic.expr import Value, apply, is_static
from tilewright.symbolic.numbers import as_float
from tilewright.symbolic.program import View
from tilewright.symbolic.recorder import current
from tilewright.symbolic.triton.binding import Typed

_MAX_DEPTH = 256
_MAX_GROUP = 64
_MAX_SPLITS = 32
_UNSPLIT_BLOCKS = 3  # of keys. Going through so many takes no longer than a launch to join them
_FEW_KEY_BYTES = 16384


def _attention(
    tensors: Tensors,
    out: View,
    query: View,
    key: View,
    value: View,
    attn_mask: View | None = None,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> None:
    depths = query.shape[-1], value.shape[-1]
    if (
        out.dtype not in FLOATS
        or not is_static(*depths)
        or not 0 < min(depths) <= max(depths) <= _MAX_DEPTH
    ):
        raise NoKernel(
            f"its kernel takes 16 or 32 bits, in heads of a fixed size up to {_MAX_DEPTH}"
        )
    if len(out.shape) > 4 or dropout_p != 0:
        raise NoKernel("its kernel takes up to four dimensions, and no dropout")
    out, query, key, value = map(_with_four_axes, (out, query, key, value))
    batches, heads, length, _ = out.shape
    q, _ = _in_memory(tensors, query, 1)
    (k, group), (v, value_group) = (_in_memory(tensors, each, _MAX_GROUP) for each in (key, value))
    if group != value_group:
        k, v = (_in_memory(tensors, each, 1)[0] for each in (key, value))
    key_heads = v.shape[1] if k.shape[1] == 1 else k.shape[1]
    group = nodes.exact_quotient(heads, key_heads)
    if group is None or not is_static(group) or v.shape[1] not in (1, key_heads):
        raise NoKernel("its keys and values have no fixed share of the heads")
    mask, spans = _mask(tensors, attn_mask and _with_four_axes(attn_mask), k.shape[2])

    blocks, options = _blocks(length * group, depths, out.dtype)
    programs = batches * key_heads * tiles.blocks(length * group, blocks[0])
    splits = _splits(programs, length * group, tiles.blocks(k.shape[2], blocks[1]))
    most = tiles.block_for(splits, _MAX_SPLITS)
    is_direct = out.strides[-1] == 1 and tensors.is_free(out)
    result = out if is_direct else tensors.temporary(out.shape, out.dtype)
    partials = tuple(
        tensors.temporary((batches, heads, length, most, size), torch.float32)
        for size in ((depths[1], 2) if most > 1 else ())
    )
    operands = result, q, k, v
    steps = [step for each in operands for step in _strides(each)[:3]]
    unit = next(
        n for n in (16, 8, 4, 1) if all(nodes.exact_quotient(s, n) is not None for s in steps)
    )
    sizes = batches, key_heads, length, k.shape[2], splits
    tensors.launches.require(
        apply("fits32", sizes[3] + length * group + 2**16), "attention has too many positions"
    )
    strides = tuple(
        _typed(apply("floordiv", step, unit) for step in _strides(each)[:3]) for each in operands
    )
    arguments = (
        *(operands, strides),
        *(
            part
            for each in (mask, spans)
            for part in (each, _typed(_strides(each) if each else [0] * 4))
        ),
        partials or None,
        tuple(Typed("i32", size) for size in sizes),
        Typed("fp32", depths[0] ** -0.5 if scale is None else as_float(scale)),
        *(group, *depths, bool(is_causal), most, unit, *blocks),
    )

    def record() -> None:
        launch(kernels.flash_attention, programs * splits, arguments, options)
        if partials:
            rows = apply("select", apply("lt", 1, splits), batches * heads * length, 0)
            counts = tuple(Typed("i32", size) for size in (heads, length, splits))
            given = result, strides[0], partials, counts, depths[1], most, unit, blocks[3]
            launch(kernels.join_splits, rows, given, {})

    tensors.external(record, (q, k, v, mask, spans), (result, *partials))
    if not is_direct:
        copy(tensors, out, result)


def _with_four_axes(view: View) -> View:
    return view.with_dims([(1, 0)] * (4 - len(view.shape)) + view.dims)


def _strides(view: View) -> list[Value]:
    return [0 if size == 1 else stride for size, stride in view.dims]


def _typed(strides: Any) -> tuple[Any, ...]:
    return tuple(1 if each == 1 else Typed("i64", each) for each in strides)


def _in_memory(tensors: Tensors, view: View, most: int) -> tuple[View, Value]:
    """With how often each head repeats. A model may have copied its keys only to repeat them."""
    element, (batches, heads, *rest) = tensors.read(view), view.shape
    for group in range(1, min(heads, most) + 1) if is_static(heads) else [1]:
        if group > 1 and heads % group:
            continue

        def grouped(at: Coordinates, group: int = group) -> Node:
            return element([at[0], nodes.index([(at[1], group), (at[2], 1)]), *at[3:]])

        shape = batches, apply("floordiv", heads, group), group, *rest
        found = tensors.as_view(grouped, shape, view.dtype)
        if found and found.strides[2] == 0 and (found.strides[4] == 1 or rest[1] == 1):
            return found.with_dims(found.dims[:2] + found.dims[3:]), group
    is_ready = view.strides[-1] == 1
    return tensors.stored(
        view if is_ready else tensors.computed(view.shape, view.dtype, element)
    ), 1


def _mask(tensors: Tensors, mask: View | None, keys: Value) -> tuple[View | None, View | None]:
    """With the keys that each of its rows spans. Most masks hide only what is outside of those.

    All layers of a model then share the spans, and read neither the mask nor the hidden keys.
    """
    if mask is None:
        return None, None
    mask = tensors.in_memory(mask)
    mask = mask.with_dims([(1, 0) if stride == 0 else (size, stride) for size, stride in mask.dims])
    return mask, tensors.remembered(mask, keys, functools.partial(_spans, tensors, mask, keys))


def _spans(tensors: Tensors, mask: View, keys: Value) -> View:
    element, rows = broadcast(tensors, mask), mask.shape[:3]

    def line(kind: str, code: str, other: Value) -> Callable[[Coordinates], Node]:
        def term(at: Coordinates, key: Node) -> Node:
            value = element([*at, key])
            if mask.dtype != torch.bool:
                value = cast(value, torch.float32)
                value = nodes.test("{0} == 0" if kind == "sum" else "{0} != float('-inf')", value)
            own = nodes.formula(code, cast(nodes.position_of(key), torch.int32))
            return nodes.where(value, own, nodes.number(other, torch.int32))

        return reduce(tensors, kind, rows, keys, term, torch.int32)

    low, high = line("min", "{0}", keys), line("max", "{0} + 1", 0)
    plain = line("sum", "{0} * 0 + 1", 0)

    def span(at: Coordinates) -> Node:
        given = nodes.position_of(at[3]), low(at[:3]), high(at[:3]), plain(at[:3])
        ends = "tl.where({0} == 0, {1}, tl.maximum({2}, 0))"
        return nodes.formula(
            f"tl.where({{0}} < 2, {ends}, ({{2}} - {{1}} > {{3}}).to(tl.int32))", *given
        )

    return tensors.stored(tensors.computed((*rows, 3), torch.int32, span))


def _blocks(rows: Value, depths: Sequence[int], dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """Of the rows, the keys and the two depths, with the launch's options."""
    padded = [max(16, apply("next_power_of_2", each)) for each in depths]
    setting, row_bytes = current().setting, max(padded) * dtype.itemsize
    is_roomy = setting.gpu.shared_bytes_per_block > 160_000
    height, keys = (128, 64) if row_bytes <= (256 if is_roomy else 128) else (64, 32)
    if dtype == torch.float32:  # which no tensor core multiplies exactly
        height, keys = 32, 32 if row_bytes <= 512 else 16
    if not setting.specializes:
        height, keys = 128, 128
    height = max(16, tiles.block_for(rows, height))
    if height == 16 and is_roomy and dtype != torch.float32:  # each step's latency is what counts
        keys = max(keys, min(_FEW_KEY_BYTES // row_bytes, 256))
    options = {"num_warps": 8 if height == 128 else 4, "num_stages": 3 if is_roomy else 2}
    return (height, keys, *padded), options


def _splits(programs: Value, rows: Value, key_blocks: Value) -> Value:
    """It follows the call's keys, so that a short context pays nothing for a long one."""
    if nodes.greatest(rows) > _MAX_GROUP or nodes.greatest(key_blocks) <= _UNSPLIT_BLOCKS:
        return 1
    idle = apply("floordiv", 2 * current().setting.gpu.sm_count, apply("max", programs, 1))
    wanted = apply("min", apply("min", key_blocks, idle), _MAX_SPLITS)
    is_long = apply("lt", _UNSPLIT_BLOCKS, key_blocks)
    return current().simplify(apply("max", apply("select", is_long, wanted, 1), 1))


def _flash_for_cpu(
    tensors: Tensors,
    out: tuple[View, View],
    query: View,
    key: View,
    value: View,
    dropout_p: Any = 0.0,
    is_causal: bool = False,
    **named: Any,
) -> None:
    """What a function that calls attention comes to. Its second result is for autograd alone."""
    _attention(
        tensors, out[0], query, key, value, dropout_p=dropout_p, is_causal=is_causal, **named
    )


RULES: dict[str, Callable[..., None]] = {
    "scaled_dot_product_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": _flash_for_cpu,
}
