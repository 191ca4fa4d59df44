"""The torch ops that the probe has seen, and torch's own formulas for their FLOPs."""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import flop_counter

from tilewright.capture.probe import library

# The virtual GPU runs this as plain matmuls. A real one runs a fused kernel, which has a formula.
_ATTENTION = "aten::scaled_dot_product_attention"
_DTYPES = {
    **{"Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64"},
    **{"Half": "float16", "Float": "float32", "Double": "float64"},
    **{"ComplexHalf": "complex32", "ComplexFloat": "complex64", "ComplexDouble": "complex128"},
}
# Each has the formula of another op, given only the leading tensors.
_MATMULS = {
    **dict.fromkeys(("mm", "_int_mm", "_scaled_mm", "_scaled_mm_v2"), "mm"),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), "addmm"),
    **dict.fromkeys(("baddbmm", "baddbmm_", "addbmm", "addbmm_"), "baddbmm"),
    "bmm": "bmm",
}
_MULTIPLIES = re.compile(r"(^|_)mm(_|$)|attention")  # far from free, with a formula or without
_NO_WORK = ("empty", "new_empty", "resize", "set_", "record_stream", "_local_scalar", "is_", "_pin")


@dataclass(frozen=True)
class TensorShape:
    dtype: torch.dtype
    on_gpu: bool
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """Tensors are shapes. Floats, large integers and anything more exotic are None."""

    name: str
    overload: str
    inputs: list[Any]
    outputs: list[Any]

    @property
    def _op(self) -> Any:
        namespace, _, name = self.name.partition("::")
        packet = getattr(getattr(torch.ops, namespace), name, None)
        return getattr(packet, self.overload or "default", None)

    def is_out(self, place: int) -> bool:
        """Whether that input is an `out=` argument."""
        return self._op is not None and bool(self._op._schema.arguments[place].is_out)

    def is_written(self, place: int) -> bool:
        alias = self._op and self._op._schema.arguments[place].alias_info
        return bool(alias and alias.is_write)

    @property
    def launches_work(self) -> bool:
        """For an op that called no other: views, allocations and shortcuts launch nothing."""
        op = self._op
        if op is None or self.name.partition("::")[2].startswith(_NO_WORK):
            return False
        only_reshapes = op.is_view or torch.Tag.inplace_view in op.tags or "_view" in self.name
        is_shortcut = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        return self.name == _ATTENTION or not (only_reshapes or is_shortcut)

    def flops(self) -> float | None:
        """By torch's formula, and 0 for an op that it counts as free. Otherwise None."""
        op, inputs, outputs = self._op, _as_meta(self.inputs), _as_meta(self.outputs)
        packet, name = getattr(op, "overloadpacket", None), self.name.removeprefix("aten::")
        try:
            if like := _MATMULS.get(name):
                packet = getattr(torch.ops.aten, like)
                inputs = inputs[: 3 if "add" in like else 2]
            elif "scaled_dot_product" in name:
                packet, inputs = _as_plain_attention(inputs, backward="backward" in name)
            elif packet in flop_counter.flop_registry:
                arguments = zip(inputs, op._schema.arguments, strict=True)
                inputs = [value for value, argument in arguments if not argument.kwarg_only]
            else:
                return None if _MULTIPLIES.search(name) and op is not None else 0.0
            result = outputs[0] if len(outputs) == 1 else outputs
            return float(flop_counter.flop_registry[packet](*inputs, out_val=result))
        except Exception:
            return None


def _as_plain_attention(inputs: list[Any], *, backward: bool) -> tuple[Any, list[Any]]:
    """Torch's formula wants four dimensions, and as many heads of keys as of queries."""
    heads = math.prod(inputs[0].shape[:-2])
    tensors = [each.new_empty(1, heads, *each.shape[-2:]) for each in inputs[: 3 + backward]]
    name = "_scaled_dot_product_flash_attention" + "_backward" * backward
    return getattr(torch.ops.aten, name), tensors


@contextlib.contextmanager
def watching(*, simulate: bool) -> Iterator[None]:
    """With `simulate`, each op on the virtual GPU counts as a kernel."""
    packets = (key for key in flop_counter.flop_registry if hasattr(key, "_qualified_op_name"))
    names = [packet._qualified_op_name for packet in packets] + [_ATTENTION] * simulate
    library.probe().tw_watch_ops("\n".join(names).encode(), simulate)
    try:
        yield
    finally:
        library.probe().tw_unwatch_ops()


def read_call(number: int) -> Call:
    name, overload, inputs = library.read("inputs", number).decode(errors="replace").split("\n")
    outputs = library.read("outputs", number) or b"[]"
    return Call(name, overload, *(json.loads(t, object_hook=_shape) for t in (inputs, outputs)))


def _shape(entry: dict[str, Any]) -> TensorShape:
    name, on_gpu, shape, strides = entry["t"]
    dtype = getattr(torch, _DTYPES.get(name, name.lower()), torch.uint8)
    return TensorShape(dtype, on_gpu, tuple(shape), tuple(strides))


def _as_meta(value: Any) -> Any:
    if isinstance(value, TensorShape):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return [_as_meta(each) for each in value] if isinstance(value, list) else value
