"""The work of a torch op: FLOPs by torch's formula, and bytes estimated from its tensors."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from tilewright.compat.probe.calls import Call, TensorShape, tensors_in
from tilewright.hardware import Gpu
from tilewright.profile import multi_tensor
from tilewright.profile.count.flops import Flops
from tilewright.profile.roofline import Work, work_of

# These do not read their first argument, or only as much of it as they return.
_OVERWRITING = frozenset(
    {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"}
    | {"_foreach_copy_", "_foreach_zero_"}
)
_GATHERING = frozenset({"index", "index_select", "gather", "embedding", "take", "masked_select"})
# These touch only as much of their first argument as their largest other one holds.
_SCATTERING = ("index_put", "_index_put", "index_add", "index_copy", "scatter", "put_")
# These touch one element for each target, which is the argument at this place.
_BY_TARGET = {
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), 1),
    **dict.fromkeys(("nll_loss_backward", "nll_loss2d_backward"), 2),
}
# These first zero their whole result, with an op that a real GPU's profile shows apart.
_ZEROING = frozenset({"nll_loss_backward", "nll_loss2d_backward", "embedding_dense_backward"})
_READING_BACK = frozenset(
    {
        *("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive", "bincount"),
        *("equal", "_linalg_eigh", "_linalg_svd"),
    }
)
_GRAD_SCALE = -2  # a fused optimizer writes the gradients only if it is given one


def work_of_call(gpu: Gpu, call: Call, *, predicted: bool) -> Work | None:
    flops = call.flops()
    if flops is None:
        return None
    size_bytes = _traffic_bytes(call) + (_bytes(call.outputs) if predicted and _zeroes(call) else 0)
    return work_of(gpu, {_kind(call): flops} if flops else {}, size_bytes, size_bytes)


def predicted_launches(call: Call) -> int:
    """Of an op that has a CUDA kernel."""
    launches = multi_tensor.launches(call)
    return 1 + _zeroes(call) if launches is None else launches


def predicted_notes(call: Call) -> list[str]:
    if "_thnn_fused_" in call.name and torch.backends.cudnn.enabled:
        return ["for a whole nn.LSTM or nn.GRU, a GPU runs cuDNN's kernels instead of cells"]
    return []


def initialises(call: Call) -> bool:
    """Whether it gives a tensor values that come from no other."""
    name = call.name.partition("::")[2]
    return (name in _OVERWRITING and "copy" not in name) or name == "arange"


def reads_back(call: Call) -> bool:
    """Whether its CUDA code waits for a size, a value or a status. With no GPU, that is unseen."""
    name = call.name.partition("::")[2]
    if name == "repeat_interleave":
        return call.inputs[-1] is None  # its `output_size`
    if name == "masked_fill_":
        return any(_tensors(call.inputs[2]))
    if name in ("index", "_index_put_impl_"):
        # A number from the host is put through a mask as `masked_fill_` does it.
        by_mask = any(each.dtype == torch.bool for each in _tensors(call.inputs[1]))
        return by_mask and (name == "index" or any(_tensors(call.inputs[2])))
    return name in _READING_BACK


def host_copy(call: Call) -> tuple[str, int] | None:
    """What a GPU would call the op, and its bytes, if it copies to or from the host."""
    if call.name == "aten::_local_scalar_dense":
        return "Memcpy DtoH", _bytes(call.inputs)
    if call.name != "aten::copy_" or not all(isinstance(t, TensorShape) for t in call.inputs[:2]):
        return None
    target, source = call.inputs[:2]
    if target.on_gpu == source.on_gpu:
        return None
    return ("Memcpy HtoD", _bytes(target)) if target.on_gpu else ("Memcpy DtoH", _bytes(source))


def _zeroes(call: Call) -> bool:
    return call.name.partition("::")[2] in _ZEROING


def _tensors(value: Any) -> Iterator[TensorShape]:
    return (each for each in tensors_in(value) if each.on_gpu)


def _bytes(value: Any) -> int:
    """A broadcast dimension is read once."""
    return sum(
        math.prod(n for n, step in zip(t.shape, t.strides, strict=True) if step or not n)
        * t.dtype.itemsize
        for t in _tensors(value)
    )


def _traffic_bytes(call: Call) -> int:
    name = call.name.partition("::")[2]
    read = [0 if call.is_out(at) else _bytes(value) for at, value in enumerate(call.inputs)]
    changed = [value for at, value in enumerate(call.inputs) if call.is_written(at)]
    if name.startswith(multi_tensor.OPTIMIZERS) and call.inputs[_GRAD_SCALE] is None:
        changed = [value for value in changed if value is not call.inputs[1]]
    written = _bytes(call.outputs) or _bytes(changed)
    if name in _OVERWRITING or name.endswith("_like") or name.startswith("new_"):
        read[0] = 0
    elif name in _GATHERING:
        read[0] = min(read[0], written)
    elif (at := _BY_TARGET.get(name)) is not None:
        scores, targets = call.inputs[at - 1 : at + 1]
        read[at - 1] = math.prod(targets.shape) * scores.dtype.itemsize
        written = min(written, read[at - 1])  # here and below, another op zeroes the gradient
    elif name == "embedding_dense_backward":
        written = min(written, read[0])
    elif name.startswith(_SCATTERING) and name.endswith("_"):
        read[0], written = 0, min(written, max(read[1:]))
    return sum(read) + written


def _kind(call: Call) -> Flops:
    """Every op with a formula is made of matmuls. A bias or a scale may be wider than they are."""
    operands = [tensor for tensor in _tensors(call.inputs) if len(tensor.shape) > 1]
    floats = [tensor.dtype for tensor in operands if tensor.dtype.is_floating_point]
    if not floats:
        return Flops(8, tensor_cores=True, is_integer=True)
    bits = min(dtype.itemsize * 8 for dtype in floats)
    if all(each.dtype == torch.float4_e2m1fn_x2 for each in operands[:2]):
        bits = 4
    backend = torch.backends.cudnn.conv if "conv" in call.name else torch.backends.cuda.matmul
    uses_tf32 = "attention" in call.name or backend.fp32_precision == "tf32"
    return Flops(bits, tensor_cores=bits != 32 or uses_tf32)
