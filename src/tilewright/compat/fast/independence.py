"""The native code that is known to neither observe deferred work nor order anything after it.

Whatever is not named here has that work submitted first. So a name that is missing costs a launch,
and never a wrong result.
"""

import functools
import re
import sys
from pathlib import Path
from types import FrameType, MethodDescriptorType, ModuleType
from typing import Any

import torch

# Python itself, packages that have no code for a GPU, and Triton, whose launchers are patched.
_HOST_LIBRARIES = re.compile(
    r"/libpython\d|/lib-dynload/|/(numpy|scipy|pandas|optree|triton/_C)/"
    r"|/(__triton_launcher|cuda_utils|hip_utils)\."
)
# Besides those that are named for an op: they only call ops, or read a tensor's metadata.
_TENSOR_METHODS = re.compile(
    r"__\w+__|new|new_tensor|as_subclass|type|cpu|cuda|_view_func\w*|_use_count|_fix_weakref"
    r"|bool|byte|char|short|int|long|half|bfloat16|float|double|cfloat|cdouble"
    r"|dim|ndimension|numel|nelement|element_size|storage_offset|get_device|_?(is|has)_\w+"
)
# The empty name is that of a property, in pybind11.
_OTHER_METHODS = re.compile(
    r"|(?!__call__)__\w+__|_?(is|has|get)_\w+|numel|nbytes|size|rank|name|has"
    r"|register_\w*hook|_register_hook_dict|_sequence_nr|manual_seed|initial_seed"
)
_FUNCTIONS = re.compile(
    r"|_*(is|has|get|set|len|are|can|maybe|dispatch|push|pop|current|log_api|autocast)_\w+"
    r"|_(cuda|accelerator)_(get\w+|is\w+|(set|exchange|maybeExchange)Device\w*)"
    r"|tensor|as_tensor|asarray|from_numpy|numel|_make_subclass|_make_wrapper_subclass"
    r"|clear_autocast_cache|_increment_version|_group_tensors_by_device_and_dtype|_parse_to"
    r"|_infer_size|_any_requires_grad|_disabled_torch_\w+|unwrap_if_dead|_jit_get_operation"
)
# What `torch.tensor(1.0)` and `nn.Parameter` run past a dispatch mode. A copy is an op of its own.
_OPS = re.compile(r"aten::(empty|to|detach_?|lift_fresh)|profiler::\w+")
# The virtual GPU's stand-ins for torch's functions that get the stream, or get and set the device.
_OF_THE_DEVICE = frozenset(
    {"tw_current_device", "tw_set_device", "tw_check_device", "tw_stream_of", "tw_is_capturing"}
)
_OBSERVERS = "tilewright.profile.", "tilewright.compat.probe."
_OF_HOST_MEMORY = tuple(f"tilewright.compat.virtual_gpu.{x}." for x in ("host_marks", "pinned"))
_ALIGNMENT_TESTS = *_OBSERVERS, "tilewright.matmul.", "triton."
_PASSED_THROUGH = "torch.", "triton.", "contextlib.", "tilewright.compat.virtual_gpu."
_LAUNCHING = tuple(
    f"tilewright.{name}."
    for name in (
        "capture",
        "check",
        "compat",
        "cpu",
        "findings",
        "fuse.batch",
        "profile",
        "support",
        "symbolic",
        "trace",
    )
)


def may_reach_gpu(library: str) -> bool:
    is_python = library == str(Path(sys.executable).resolve())
    return library.startswith("/") and not is_python and not _HOST_LIBRARIES.search(library)


def is_independent_function(function: Any, library: str) -> bool:
    """A binding of an op counts, since the op itself is seen."""
    if library.endswith("/liblayouts.so"):
        return function.__name__ in ("tw_step_count", "tw_record_launch", "tw_launch")
    if not library.endswith("/libtorch_python.so"):
        return False
    name, owner = function.__name__, getattr(function, "__self__", None)
    kind: type | None  # whose method it is
    if type(function) is MethodDescriptorType:
        kind = function.__objclass__
    else:
        is_pybind = "pybind11" in type(owner).__name__ or type(owner).__name__ == "PyCapsule"
        is_bound = not (is_pybind or owner is None or isinstance(owner, ModuleType | type))
        is_method = is_bound or (is_pybind and f"{name}(self:" in (function.__doc__ or ""))
        kind = type(owner) if is_method else None
    if kind and issubclass(kind, torch._C.TensorBase):
        return name in _op_names() or bool(_TENSOR_METHODS.fullmatch(name))
    if kind:
        is_stream = issubclass(kind, torch.Stream)
        return name == "is_capturing" if is_stream else bool(_OTHER_METHODS.fullmatch(name))
    is_op = name in _op_names() or (function.__module__ or "").startswith("torch._ops.")
    return is_op or bool(_FUNCTIONS.fullmatch(name))


def is_independent_op(name: str) -> bool:
    """Of an op that no fused function is going to see."""
    return bool(_OPS.fullmatch(name))


def is_independent_call(name: str, frame: FrameType | None, *, of_tensor: bool) -> bool:
    """A profile only watches. The others take an address only to see how it is aligned."""
    callers = _ALIGNMENT_TESTS if of_tensor else (*_OBSERVERS, *_OF_HOST_MEMORY)
    return name in _OF_THE_DEVICE or _module_of(frame).startswith(callers)


def is_part_of_a_launch(frame: FrameType | None) -> bool:
    """Of a call on another thread: whether it is our own code that compiles or makes a launch.

    A launch has work submitted as it begins. It must not wait again, since it may hold a lock that
    the next submission needs, or be working for that very submission.
    """
    while frame and _module_of(frame).startswith(_PASSED_THROUGH):
        frame = frame.f_back
    return _module_of(frame).startswith(_LAUNCHING)


def _module_of(frame: FrameType | None) -> str:
    return f"{frame and frame.f_globals.get('__name__')}."


@functools.cache
def _op_names() -> frozenset[str]:
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    return frozenset(name.removeprefix("aten::") for name in names if name.startswith("aten::"))
