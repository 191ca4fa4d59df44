"""A `CompiledKernel` that stops at TTIR, and hands its launches to a function."""

import collections
import collections.abc
import functools
import os
from collections.abc import Callable
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import AsmDict, ASTSource, CompiledKernel, IRSource, make_backend
from triton.runtime import _allocation

from tilewright.compat.triton.backend import lower
from tilewright.compat.triton.binary.facts import Binary
from tilewright.compat.triton.binary.pool import binary_of
from tilewright.compat.triton.kernels import backend_of, is_triton_language, kernel_of
from tilewright.launch import Kernel
from tilewright.support.errors import UnsupportedError

# Scripts divide by these to estimate occupancy. Only ptxas and the back end know the real ones.
NOMINAL_REGISTERS = 32
NOMINAL_SHARED_BYTES = 1024
_STAGES = {
    "cuda": ("source", "ttir", "ttgir", "llir", "ptx", "cubin"),
    "hip": ("source", "ttir", "ttgir", "llir", "amdgcn", "hsaco"),
}


def checked_kernel(source: Any, target: Any, options: dict[str, Any]) -> Kernel:
    """Of what `triton.compile` is given."""
    if target.backend not in _STAGES:
        raise UnsupportedError(
            f"a kernel is compiled for {target.backend!r}: only NVIDIA and AMD can be checked"
        )
    backend = make_backend(target)
    if not isinstance(source, ASTSource):
        path = source.path if isinstance(source, IRSource) else os.fspath(source)
        if not path.endswith(".ttir"):
            raise UnsupportedError(
                f"{path} cannot be checked: only Python kernels and .ttir files can"
            )
        source = IRSource(path, ir.context(), backend)
    elif not is_triton_language(source):
        code = source.fn.fn.__code__
        raise UnsupportedError(
            f"`{source.name}` at {code.co_filename}:{code.co_firstlineno} is a Gluon kernel, "
            "which cannot be checked: only the Triton language can"
        )
    parsed = backend.parse_options(dict(options))
    if getattr(parsed, "ir_override", None):  # only NVIDIA's back end has it
        raise UnsupportedError(f"`{source.name}` cannot be checked: ir_override replaces its code")
    return kernel_of(source, backend, parsed, checked=True)


def allocate_scratch(size_bytes: int, alignment: int, stream: int | None) -> object:
    """From the allocator that the script has given Triton."""
    return _allocation._allocator.get()(size_bytes, alignment, stream)


class CapturedLauncher:
    """Called as Triton calls its `CudaLauncher`."""

    def __init__(self, compiled: "CapturedKernel", launch: Callable[..., None]) -> None:
        self.compiled, self._launch = compiled, launch

    def __call__(self, x: int, y: int, z: int, stream: int | None, /, *rest: Any) -> None:
        _function, _packed, metadata, enter_hook, exit_hook, *values = rest
        if enter_hook is not None:
            enter_hook(metadata)
        self._launch((x, y, z), stream, values)
        if exit_hook is not None:
            exit_hook(metadata)


class CapturedKernel(CompiledKernel):
    """Has the attributes that scripts and Inductor read from a `CompiledKernel`."""

    def __init__(self, kernel: Kernel, launch: Callable[..., None], *, in_full: bool) -> None:
        """`launch` takes a grid, a stream and the arguments."""
        self.tilewright_kernel, self.src = kernel, kernel.source
        self.name, self.hash = kernel.name, kernel.digest
        self.module = self.function = None
        self.n_regs, self.n_spills, self.n_max_threads = NOMINAL_REGISTERS, 0, 1024
        self.metadata_group: dict[str, str] = {}
        binary = binary_of(kernel) if in_full else Binary(shared_bytes=NOMINAL_SHARED_BYTES)
        self._metadata = {
            **kernel.options,
            "name": self.name,
            "hash": self.hash,
            "target": GPUTarget(*kernel.target),
            "triton_version": triton.__version__,
            "shared": binary.shared_bytes,
            "tmem_size": binary.tensor_memory_columns,
            "tensordesc_meta": [],
            "global_scratch_size": 0,
            "global_scratch_align": 1,
            "profile_scratch_size": 0,
            "profile_scratch_align": 1,
        }
        self.packed_metadata = kernel.num_warps, kernel.attributes.num_ctas, binary.shared_bytes
        self.asm = _LazyAsm(kernel)
        self._run = CapturedLauncher(self, launch)

    # Making a namedtuple's class takes as long as the rest of a cached compile.
    @functools.cached_property
    def metadata(self) -> Any:
        return _metadata_class(tuple(sorted(self._metadata)))(**self._metadata)

    @property
    def kernel(self) -> bytes:
        return self.asm[_STAGES[self.tilewright_kernel.target.backend][-1]]

    def _init_handles(self) -> None:
        """There is no binary to load."""


@functools.cache
def _metadata_class(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("KernelMetadata", fields)


class _LazyAsm(collections.abc.Mapping[str, Any]):
    """Runs the back end only for a script that reads `kernel.asm`."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._outputs = kernel, AsmDict()
        self._stages = _STAGES[kernel.target.backend]

    def __getitem__(self, stage: str) -> Any:
        needed = {"source": "ttir", "sass": "cubin"}.get(stage, stage)
        if needed in self._stages and needed not in self._outputs:
            self._outputs.update(lower(self._kernel.source, *backend_of(self._kernel), needed)[0])
        return self._outputs[stage]

    def __contains__(self, stage: object) -> bool:
        return stage in self._stages

    def __iter__(self) -> collections.abc.Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)


class KernelOnDemand:
    """What a deferred launch returns: its `CompiledKernel`, compiled only if it is used."""

    def __init__(self, *call: Any) -> None:
        """A function that compiles it, and then its arguments."""
        self._call = call

    @functools.cached_property
    def _kernel(self) -> Any:
        kernel = self._call[0](*self._call[1:])
        kernel._init_handles()
        return kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __getitem__(self, grid: Any) -> Any:
        return self._kernel[grid]
