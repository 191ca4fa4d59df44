"""The torch ops that the probe has seen, and torch's own formulas for their FLOPs."""

import contextlib
import functools
import importlib.resources
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import flop_counter

from tilewright.compat.probe import library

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
# Far from free, with a formula or without.
_MULTIPLIES = re.compile(r"(^|_)mm(_|$)|attention|transformer|cudnn_rnn")
_NO_WORK = ("resize_", "set_", "is_", "record_stream", "_efficientzerotensor")
_DECLARATION = re.compile(r"(\w+)\.?(\w*)\(.*?^ {4}(\w+, )*CUDA\b", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class TensorShape:
    dtype: torch.dtype
    on_gpu: bool
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Call:
    """Tensors are shapes, and large integers "large". Floats and anything more exotic are None."""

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
    def is_pointwise(self) -> bool:
        return self._op is not None and torch.Tag.pointwise in self._op.tags

    @property
    def launches_work(self) -> bool:
        """For an op that has a kernel: some only change a shape, or have no elements to work on."""
        changed = [value for at, value in enumerate(self.inputs) if self.is_written(at)]
        results = [*tensors_in(self.outputs), *tensors_in(changed)]
        if self.name.partition("::")[2].startswith(_NO_WORK):
            return False
        if self._op is not None and torch.Tag.dynamic_output_shape in self._op.tags:
            return True  # it had to search, even if it found nothing
        return not results or any(0 not in each.shape for each in results)

    def flops(self) -> float | None:
        """By torch's formula, and 0 for an op that it counts as free. Otherwise None."""
        op, inputs, outputs = self._op, _as_meta(self.inputs), _as_meta(self.outputs)
        packet, name = getattr(op, "overloadpacket", None), self.name.removeprefix("aten::")
        try:
            if like := _MATMULS.get(name):
                packet = getattr(torch.ops.aten, like)
                inputs = inputs[: 3 if "add" in like else 2]
                if inputs[-1].dtype == torch.float4_e2m1fn_x2:  # two products for each element
                    return 2.0 * flop_counter.flop_registry[packet](*inputs, out_val=outputs[0])
            elif name == "_grouped_mm":  # at most, since the offsets may leave rows out
                a, b = inputs[:2]
                return (
                    2.0
                    * a.shape[-2:].numel()
                    * b.shape[-1]
                    * (len(a) if a.dim() == b.dim() == 3 else 1)
                )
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


def tensors_in(value: Any) -> Iterator[TensorShape]:
    if isinstance(value, list):
        yield from (tensor for each in value for tensor in tensors_in(each))
    elif isinstance(value, TensorShape):
        yield value


def _as_plain_attention(inputs: list[Any], *, backward: bool) -> tuple[Any, list[Any]]:
    """Torch's formula wants four dimensions, and as many heads of keys as of queries."""
    heads = math.prod(inputs[0].shape[:-2])
    tensors = [each.new_empty(1, heads, *each.shape[-2:]) for each in inputs[: 3 + backward]]
    name = "_scaled_dot_product_flash_attention" + "_backward" * backward
    return getattr(torch.ops.aten, name), tensors


@contextlib.contextmanager
def watching(*, simulate: bool) -> Iterator[None]:
    """With `simulate`, each op that has a CUDA kernel counts as work on the virtual GPU."""
    packets = (key for key in flop_counter.flop_registry if hasattr(key, "_qualified_op_name"))
    formulas = "\n".join(packet._qualified_op_name for packet in packets)
    kernels = _ops_with_cuda_kernels() if simulate else ""
    library.probe().tw_watch_ops(formulas.encode(), kernels.encode(), simulate)
    try:
        yield
    finally:
        library.probe().tw_unwatch_ops()


@functools.cache
def _ops_with_cuda_kernels() -> str:
    """From torch's own declarations, which its build for the CPU has too."""
    table = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    found = map(_DECLARATION.match, table.read_text(encoding="utf-8").split("\n- func: "))
    return "".join(f"aten::{each[1]}\n{each[2]}\n" for each in found if each)


def read_call(number: int) -> Call:
    name, overload, given = library.read("inputs", number).decode(errors="replace").split("\n")
    texts = given, library.read("outputs", number) or b"[]"
    call = Call(name, overload, *(json.loads(text, object_hook=_shape) for text in texts))
    if (op := call._op) is None:
        return call
    # A boxed call, as torch.func makes, shows its whole stack. The op's own values are on top.
    inputs, outputs = (
        values[max(len(values) - len(declared), 0) :]
        for values, declared in (
            (call.inputs, op._schema.arguments),
            (call.outputs, op._schema.returns),
        )
    )
    return Call(name, overload, inputs, outputs)


def _shape(entry: dict[str, Any]) -> TensorShape:
    name, on_gpu, shape, strides = entry["t"]
    dtype = getattr(torch, _DTYPES.get(name, name.lower()), torch.uint8)
    return TensorShape(dtype, on_gpu, tuple(shape), tuple(strides))


def _as_meta(value: Any) -> Any:
    if isinstance(value, TensorShape):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return [_as_meta(each) for each in value] if isinstance(value, list) else value
