"""What `triton.compile` returns under capture: a kernel that stops at TTIR."""

import collections
import collections.abc
import contextlib
import copy
import dataclasses
import functools
import hashlib
import json
import os
from typing import Any, TypedDict

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import Language
from triton.compiler import CompilationError
from triton.compiler.compiler import AsmDict, ASTSource, CompiledKernel, IRSource, make_backend
from triton.runtime.jit import JITCallable

from tilewright import cache
from tilewright.capture.backend import lower
from tilewright.capture.driver import target_of
from tilewright.capture.frontend import build_module, generic_text
from tilewright.capture.launch import Kernel
from tilewright.capture.launcher import Launcher
from tilewright.capture.scope import current_scope, refuse
from tilewright.capture.source_key import source_key

# Scripts divide by these to estimate occupancy. Only ptxas and the back end know the real ones.
NOMINAL_REGISTERS = 32
NOMINAL_SHARED_BYTES = 1024

_CACHE_FOLDER = "ttir-1"


class _Entry(TypedDict):
    name: str
    ttir: str
    shared_bytes: int | None
    tensor_memory_columns: int | None


def compile_kernel(
    src: Any, target: Any = None, options: dict[str, Any] | None = None, _env_vars: object = None
) -> "CapturedKernel":
    """Stands in for `triton.compile`, whose parameters it has."""
    scope = current_scope()
    target = target or target_of(scope.gpu)
    if target.backend != "cuda":
        refuse(f"a kernel is compiled for {target.backend!r}: only NVIDIA targets can be checked")
    backend = make_backend(target)
    if not isinstance(src, ASTSource):
        path = os.fspath(src)
        if not path.endswith(".ttir"):
            refuse(f"{path} cannot be checked: only Python kernels and .ttir files can")
        src = IRSource(path, ir.context(), backend)
    elif src.language != Language.TRITON:
        code = src.fn.fn.__code__
        refuse(
            f"`{src.name}` at {code.co_filename}:{code.co_firstlineno} is a Gluon kernel, "
            "which cannot be checked: only the Triton language can"
        )
    parsed = backend.parse_options(dict(options or {}))
    if parsed.ir_override:
        refuse(f"`{src.name}` cannot be checked: ir_override replaces its code")
    return CapturedKernel(src, backend, parsed, _entry(src, backend, parsed, scope.shared_memory))


def launcher_for_gpu_kernel(kernel: CompiledKernel) -> Launcher:
    """The launcher of a kernel that was compiled for a real GPU before capture began."""
    shared_memory = current_scope().shared_memory
    twins = vars(kernel).setdefault("_tilewright_twins", {})
    if shared_memory not in twins:
        source = kernel.src if isinstance(kernel.src, ASTSource) else kernel.src.path
        twins[shared_memory] = compile_kernel(source, kernel.metadata.target, options_of(kernel))
    return twins[shared_memory].run


def options_of(compiled: Any) -> dict[str, Any]:
    """The options with which `triton.compile` gives the same kernel again."""
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in compiled.metadata._asdict().items()
    }


def _entry(source: Any, backend: Any, options: Any, shared_memory: bool) -> _Entry:
    if not isinstance(source, ASTSource):
        return _build_entry(source, backend, options, shared_memory)
    # A kernel can read any option through `_semantic`, so all of them are in the key.
    settings = backend.target, options, shared_memory, triton.knobs.language.fp32_default
    named_by_hook = source.fn._repr is not None and _name_from_hook(source)
    name = f"{_CACHE_FOLDER}/{source_key(source, (settings, named_by_hook))}.json"
    if stored := cache.read_entry(name):
        return json.loads(stored)
    entry = _build_entry(source, backend, options, shared_memory)
    cache.write_entry(name, json.dumps(entry).encode())
    return entry


_Specialization = collections.namedtuple("_Specialization", ["constants", "signature"])


def _name_from_hook(source: ASTSource) -> str:
    """What `@triton.jit(repr=...)` calls this specialisation."""
    names = source.fn.arg_names
    constants = {names[at[0]]: value for at, value in source.constants.items() if len(at) == 1}
    return source.fn.repr(_Specialization(constants, source.signature))


def _build_entry(source: Any, backend: Any, options: Any, shared_memory: bool) -> _Entry:
    # `debug` keeps the user's asserts. Triton's own would flag wraps that do no harm.
    checked = dataclasses.replace(options, debug=True, sanitize_overflow=False)
    module = build_module(source, backend, checked)
    metadata = lower(source, backend, options, "llir")[1] if shared_memory else {}
    return {
        "name": module.get_entry_func_name(),
        "ttir": generic_text(module),
        "shared_bytes": metadata.get("shared"),
        "tensor_memory_columns": metadata.get("tmem_size"),
    }


class CapturedKernel(CompiledKernel):
    """Has the attributes that scripts and Inductor read from a `CompiledKernel`."""

    def __init__(self, source: Any, backend: Any, options: Any, entry: _Entry) -> None:
        self.src = source
        self.name, self.ttir = entry["name"], entry["ttir"]
        self.hash = hashlib.sha256(entry["ttir"].encode()).hexdigest()
        self.module = self.function = None
        self.n_regs, self.n_spills, self.n_max_threads = NOMINAL_REGISTERS, 0, 1024
        self.metadata_group: dict[str, str] = {}
        shared_bytes = entry["shared_bytes"]
        self._metadata = {
            **vars(options),
            "name": self.name,
            "hash": self.hash,
            "target": backend.target,
            "triton_version": triton.__version__,
            "shared": NOMINAL_SHARED_BYTES if shared_bytes is None else shared_bytes,
            "tmem_size": entry["tensor_memory_columns"] or 0,
            "tensordesc_meta": [],
            "global_scratch_size": 0,
            "global_scratch_align": 1,
            "profile_scratch_size": 0,
            "profile_scratch_align": 1,
        }
        self.packed_metadata = options.num_warps, options.num_ctas, self._metadata["shared"]
        self.asm = _LazyAsm(source, backend, options)
        ones = _ones(source)
        kernel = Kernel(
            name=self.name,
            ttir=entry["ttir"],
            digest=self.hash,
            num_warps=options.num_warps,
            num_ctas=options.num_ctas,
            cooperative=options.launch_cooperative_grid,
            constexprs=_constexprs(source),
            shared_bytes=shared_bytes,
            ones=tuple(ones.values()),
        )
        tensor_memory = self._metadata["tmem_size"]
        self._run = Launcher(kernel, source, backend.target, tensor_memory, ones, self._variant)

    def _variant(self, constants: dict[tuple[int, ...], int]) -> Kernel | None:
        source = copy.copy(self.src)
        source.constants = self.src.constants | constants
        with contextlib.suppress(CompilationError):
            return compile_kernel(source, self.metadata.target, options_of(self)).run.kernel
        return None

    # Making a namedtuple's class takes as long as the rest of a cached compile.
    @functools.cached_property
    def metadata(self) -> Any:
        return _metadata_class(tuple(sorted(self._metadata)))(**self._metadata)

    @property
    def kernel(self) -> bytes:
        return self.asm["cubin"]

    @property
    def run(self) -> Launcher:
        return self._run

    def _init_handles(self) -> None:
        """There is no binary to load."""


@functools.cache
def _metadata_class(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("KernelMetadata", fields)


class _LazyAsm(collections.abc.Mapping[str, Any]):
    """Runs the back end only for a script that reads `kernel.asm`."""

    _STAGES = ("source", "ttir", "ttgir", "llir", "ptx", "cubin")

    def __init__(self, source: Any, backend: Any, options: Any) -> None:
        self._lower = functools.partial(lower, source, backend, options)
        self._outputs = AsmDict()

    def __getitem__(self, stage: str) -> Any:
        needed = {"source": "ttir", "sass": "cubin"}.get(stage, stage)
        if needed in self._STAGES and needed not in self._outputs:
            self._outputs.update(self._lower(needed)[0])
        return self._outputs[stage]

    def __contains__(self, stage: object) -> bool:
        return stage in self._STAGES

    def __iter__(self) -> collections.abc.Iterator[str]:
        return iter(self._STAGES)

    def __len__(self) -> int:
        return len(self._STAGES)


def _constexprs(source: Any) -> tuple[tuple[str, str], ...]:
    if not isinstance(source, ASTSource):
        return ()
    return tuple(
        (parameter.name, _spelling(source.constants[(parameter.num,)]))
        for parameter in source.fn.params
        if parameter.is_constexpr and (parameter.num,) in source.constants
    )


def _ones(source: Any) -> dict[tuple[int, ...], str]:
    """By their paths among the arguments, the names of `Kernel.ones`."""
    if not isinstance(source, ASTSource):
        return {}
    return {
        path: source.fn.arg_names[path[0]] + "".join(f"[{index}]" for index in path[1:])
        for path, value in source.constants.items()
        if type(value) is int and value == 1 and not source.fn.params[path[0]].is_constexpr
    }


def _spelling(value: object) -> str:
    if isinstance(value, tl.constexpr):
        return _spelling(value.value)
    if isinstance(value, JITCallable):
        return value.__name__
    return repr(value).replace("triton.language.", "tl.")
