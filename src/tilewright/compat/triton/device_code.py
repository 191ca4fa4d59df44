"""A kernel's cubin or AMD code object, and what the driver must be told to launch it."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.nvidia.compiler import get_ptxas
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.compat.triton.backend import lower
from tilewright.compat.triton.compiled import NOMINAL_REGISTERS
from tilewright.compat.triton.kernels import backend_of
from tilewright.compat.triton.overlap import awaits_inputs, overlapping
from tilewright.compat.triton.source_key import source_key
from tilewright.hardware import Gpu
from tilewright.launch import Kernel
from tilewright.support.errors import UnsupportedError
from tilewright.support.memo import Memo

_METADATA = (
    *("name", "shared", "num_warps", "tensordesc_meta", "tmem_size"),
    *("global_scratch_size", "global_scratch_align", "profile_scratch_size"),
)
_memo = Memo("export", "compat/triton/*.py", "ir/ptx.py")
_TF32, _TENSOR_MEMORY_COLUMNS = 11, 512
# A descriptor that is taken apart has a second flag wherever it has this field.
HAS_TF32_FLAG = hasattr(TensorDescriptor, "round_f32_to_tf32")


class TensorMap(NamedTuple):
    """How TMA moves the blocks of a descriptor."""

    elem_type: int  # as the GPU numbers it
    elem_size: int
    swizzle: int
    block_size: list[int]
    fp4_padded: bool

    def driver_type(self, round_to_tf32: bool) -> int:
        return _TF32 if round_to_tf32 else TMA_DTYPE_DEVICE_TO_HOST[self.elem_type]


@dataclass(frozen=True, eq=False)
class DeviceCode:
    name: str
    code: bytes = field(repr=False)
    threads: int = 0  # in a block
    shared_bytes: int = 0
    cluster: int = 1
    scratch_bytes: int = 0
    toolkit: int = 0  # the CUDA release that assembled it, as the driver numbers them: 13040
    tensor_maps: tuple[TensorMap, ...] = ()
    awaits_inputs: bool = False  # it waits for the kernel before it, before it touches memory


def device_code(kernel: Kernel, gpu: Gpu) -> DeviceCode:
    """Needs no GPU. Raises UnsupportedError if the kernel does not fit that one."""
    metadata, code = compiled_with_metadata(kernel)
    threads = metadata["num_warps"] * gpu.warp_size
    for needed, limit, what in (
        (metadata["shared"], gpu.shared_bytes_per_block, "bytes of shared memory"),
        (threads, gpu.max_threads_per_block, "threads in a block"),
        (metadata["tmem_size"] or 0, _TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
        (metadata["profile_scratch_size"] or 0, 0, "bytes for a profiler's instrumentation"),
    ):
        if needed > limit:
            raise UnsupportedError(f"it needs {needed} {what}, and {gpu.arch} allows {limit}")
    release = get_ptxas(kernel.target.arch).version if gpu.vendor == "nvidia" else "0.0"
    major, minor, *_ = map(int, release.split("."))
    maps = (map(each.get, TensorMap._fields) for each in metadata["tensordesc_meta"] or ())
    return DeviceCode(
        metadata["name"],
        code,
        threads,
        shared_bytes=metadata["shared"],
        cluster=kernel.attributes.num_ctas,
        scratch_bytes=metadata["global_scratch_size"] or 0,
        toolkit=1000 * major + 10 * minor,
        tensor_maps=tuple(map(TensorMap._make, maps)),
        awaits_inputs=metadata["awaits_inputs"],
    )


def compiled_with_metadata(kernel: Kernel) -> tuple[dict[str, Any], bytes]:
    backend, options = backend_of(kernel)

    def build() -> bytes:
        is_ordinary = not (kernel.attributes.cooperative or kernel.attributes.dependent)
        can_wait = is_ordinary and kernel.target.backend == "cuda" and kernel.target.arch >= 90
        edit = overlapping if can_wait else str
        outputs, metadata = lower(kernel.source, backend, options, backend.binary_ext, edit)
        code, kept = outputs[backend.binary_ext], {name: metadata.get(name) for name in _METADATA}
        assert isinstance(code, bytes)
        awaits = awaits_inputs(str(outputs.get("ptx")))
        kept["awaits_inputs"] = awaits and not kernel.attributes.cooperative
        return json.dumps(kept).encode() + b"\n" + code

    environment = sorted(get_cache_invalidating_env_vars().items())
    settings = backend.target, options, environment, triton.knobs.language.fp32_default
    stored = _memo(source_key(kernel.source, (settings, backend.hash())), build)
    metadata, _, code = stored.partition(b"\n")
    return json.loads(metadata), code


class RecordedKernel:
    """Stands for the `CompiledKernel` that a launch returns, where launches are only recorded."""

    n_regs, n_spills = NOMINAL_REGISTERS, 0

    def __init__(self, kernel: Kernel, launch: Callable[[Any, Any], object]) -> None:
        """`launch` takes a grid and the arguments."""
        self._kernel, self._launch = kernel, launch

    def _init_handles(self) -> None:
        """There is nothing to load yet."""

    @functools.cached_property
    def metadata(self) -> SimpleNamespace:
        metadata, _ = compiled_with_metadata(self._kernel)
        return SimpleNamespace(**{**self._kernel.options, **metadata})

    def __getitem__(self, grid: Any) -> Callable[..., object]:
        def launch(*args: Any, stream: object = None) -> None:
            self._launch(grid, args)

        return launch
