"""The times that predictions rest on. docs/profile.md says where each was measured."""

import torch

from tilewright.compat.probe.calls import Call, tensors_in

# On the host, with the Python around them.
TRITON_LAUNCH_NS, TRITON_ARGUMENT_NS = 12_000, 1_000
TRITON_BACKWARD_NS = 20_000  # more, for the Python of an autograd function
OP_NS = 7_000  # each one that Python calls, whether or not it launches anything
NODE_NS = 30_000  # each one of autograd's: to record it, to run it, and to free it
LAUNCH_NS, LIBRARY_LAUNCH_NS = 6_000, 20_000  # of an op. The second is through cuBLAS or cuDNN
READING_BACK_NS = 40_000  # more, for the launches and the copy of an op such as `nonzero`
REPLAY_NS = 5_000
LISTED_TENSOR_NS = 400  # each one in the lists of a foreach op
FUSED_LAUNCH_NS = 1_100  # each row of `tw.foreach`
TRIAL_NS = 125_000_000  # Triton's `do_bench` warms up for 25 ms, and then times for 100
# What a profile adds to a submission of torch's, and of Triton's, beyond what it can time itself.
OBSERVED_OP_NS, OBSERVED_LAUNCH_NS = 6_000, 1_000

# On the GPU.
LEAST_KERNEL_NS = 1_020
MEMORY_EFFICIENCY = 0.9
COMPUTE_EFFICIENCY = 0.75
MEMORY_LATENCY_NS, L2_LATENCY_NS = 400, 200
# Around a wait: from the GPU's end to the host's return, and from a launch to its start.
WAKING_NS, STARTING_NS = 4_000, 4_000

# Of one SM.
L1_BYTES_PER_CYCLE, L2_BYTES_PER_CYCLE, SPILLED_BYTES_PER_CYCLE = 128, 45, 32
L1_LINES_PER_CYCLE = 3  # that a load finds there, if its words are in different banks
L2_REQUEST_CYCLES = 2  # for a cache line, however little of it is read
PARTIAL_LINE_CYCLES, PARTIAL_SECTOR_CYCLES = 4, 1.5  # of a store that fills sectors only in part
NARROW_SECTOR_CYCLES = 2  # the same, of less than a word for each thread
L2_OTHER_WAY = 0.5  # the share of the lesser of loads and stores that the greater does not hide
PIPE_CYCLES = {"alu": 2, "multiplier": 2, "special": 8, "double": 2}  # for a warp's instruction
WIDE_PRODUCT_CYCLES = 4  # the same, if it gives the upper half of a product
ACCESS_CYCLES = 2  # for a warp's global load or store, apart from its bytes
RESULT_CYCLES = 18  # until that of shared memory, L1, a shuffle or a special function has come
BARRIER_CYCLES = 25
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


def torch_launch_ns(call: Call) -> int:
    name = call.name.partition("::")[2]
    if name.startswith(("_foreach_", "_fused_")):
        listed = [value for value in (*call.inputs, *call.outputs) if isinstance(value, list)]
        return LAUNCH_NS + LISTED_TENSOR_NS * sum(1 for _ in tensors_in(listed))
    is_library = any(word in name for word in _LIBRARY_WORDS)
    return LIBRARY_LAUNCH_NS if is_library else LAUNCH_NS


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
