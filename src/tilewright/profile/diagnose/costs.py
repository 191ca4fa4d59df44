"""The times that predictions rest on. docs/profile.md says where each was measured."""

import torch

from tilewright.compat.probe.calls import Call, tensors_in

# On the host, with the Python around them.
TRITON_LAUNCH_NS, TRITON_ARGUMENT_NS = 9_500, 1_000
TRITON_BACKWARD_NS = 20_000  # more, for the Python of an autograd function
OP_NS = 5_000  # each one that Python calls, whether or not it launches anything
NODE_NS = 37_000  # each one of autograd's: to record it, to run it, and to free it
LAUNCH_NS, LIBRARY_LAUNCH_NS = 4_000, 17_000  # of an op. The second is through cuBLAS or cuDNN
IN_MODEL_NS = 13_000  # more, in an nn.Module or in backward, where little code runs twice in a row
REPLAY_NS = 5_000
LISTED_TENSOR_NS = 1_100  # each one in the lists of a foreach op, or in a row of `tw.foreach`
TRIAL_NS = 125_000_000  # Triton's `do_bench` warms up for 25 ms, and then times for 100

# On the GPU.
LEAST_KERNEL_NS = 1_020
MEMORY_EFFICIENCY = 0.9
COMPUTE_EFFICIENCY = 0.7
MEMORY_LATENCY_NS, L2_LATENCY_NS = 450, 200
# Around a wait: from the GPU's end to the host's return, and from a launch to its start.
WAKING_NS, STARTING_NS = 4_000, 4_000

# Of one SM.
L1_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE, SPILLED_BYTES_PER_CYCLE = 128, 40, 32
L2_REQUEST_CYCLES = 2  # for a cache line, however little of it is read
PARTIAL_STORE_CYCLES = 3  # for a line of which sectors are written in part, and 1 for each of those
NARROW_OPERAND_CYCLES = 10  # for a warp's load that goes through registers to a dot
PROGRAM_START_CYCLES = 160

# For torch's kernels: the least time, and the shares of the peaks of arithmetic and of memory.
_FAMILIES = {
    "matmul": (3_000, 0.7, 0.9),
    "attention": (10_000, 0.3, 0.5),
    "fp32 attention": (10_000, 0.05, 0.5),
    "vectorised": (1_200, 0.7, 0.9),
    "elementwise": (1_500, 0.7, 0.5),  # of tensors whose types or strides differ
    "other": (3_000, 0.7, 0.45),
}
_LIBRARY_WORDS = ("mm", "conv", "attention", "cudnn")


def triton_launch_ns(arguments: int) -> int:
    return TRITON_LAUNCH_NS + TRITON_ARGUMENT_NS * arguments


def torch_launch_ns(call: Call, *, in_model: bool) -> int:
    name = call.name.partition("::")[2]
    if name.startswith(("_foreach_", "_fused_")):
        listed = [value for value in (*call.inputs, *call.outputs) if isinstance(value, list)]
        return LAUNCH_NS + LISTED_TENSOR_NS * sum(1 for _ in tensors_in(listed))
    is_library = any(word in name for word in _LIBRARY_WORDS)
    return (LIBRARY_LAUNCH_NS if is_library else LAUNCH_NS) + IN_MODEL_NS * in_model


def kernel_ns(compute_ns: float, memory_ns: float) -> float:
    """Of one launch of which only the times at the peak rates are known."""
    return LEAST_KERNEL_NS + max(compute_ns / COMPUTE_EFFICIENCY, memory_ns / MEMORY_EFFICIENCY)


def torch_kernel_ns(call: Call, compute_ns: float, memory_ns: float) -> float:
    is_matmul = compute_ns and "attention" not in call.name
    least_ns, of_compute, of_memory = _FAMILIES["matmul" if is_matmul else _family(call)]
    return least_ns + max(compute_ns / of_compute, memory_ns / of_memory)


def _family(call: Call) -> str:
    name = call.name.partition("::")[2]
    tensors = [each for each in tensors_in([call.inputs, call.outputs]) if each.on_gpu]
    if "attention" in name:
        return "fp32 attention" if tensors and tensors[0].dtype == torch.float32 else "attention"
    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd")):
        return "vectorised"
    if not (call.is_pointwise or name in ("copy_", "fill_", "zero_") or "dropout" in name):
        return "other"
    layouts = {(each.shape, each.strides) for each in tensors if each.shape}
    floats = {each.dtype for each in tensors if each.dtype.is_floating_point}
    return "vectorised" if len(layouts) <= 1 and len(floats) <= 1 else "elementwise"
