"""Makes a `Kernel` of what Triton has compiled, or would compile for a launch."""

import collections
import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import json
from collections.abc import Collection, Mapping
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import ASTSource, make_backend
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime.jit import JITCallable, JITFunction, create_function_from_signature

from tilewright.compat.callers import caller
from tilewright.compat.triton import frontend
from tilewright.compat.triton.source_key import source_key
from tilewright.hardware import Gpu
from tilewright.ir.demands import Demands, demands_of
from tilewright.ir.location import Frame
from tilewright.ir.parse import parse_module
from tilewright.launch import Kernel, Parameter, Target
from tilewright.launch.kernel import FrontEnd
from tilewright.launch.signature import flatten
from tilewright.support.errors import UnsupportedError
from tilewright.support.memo import Memo

_UNDEFINED = object()
_FAILED = "_tilewright_compile"  # of a CompilationError: the source, the options and the caller
_OTHER_TARGETS = (
    GPUTarget("cuda", 90, 32),
    GPUTarget("cuda", 100, 32),
    GPUTarget("hip", "gfx942", 64),
)
_Specialization = collections.namedtuple("_Specialization", ["constants", "signature"])
_memo = Memo("ttir", "ir/**/*.py", "compat/triton/*.py")


def target_of(gpu: Gpu) -> GPUTarget:
    if gpu.vendor == "amd":
        return GPUTarget("hip", gpu.arch, gpu.warp_size)
    major, minor = gpu.capability
    return GPUTarget("cuda", major * 10 + minor, gpu.warp_size)


def backend_of(kernel: Kernel) -> tuple[Any, Any]:
    """Triton's back end for the kernel, and its options as that takes them."""
    backend = make_backend(GPUTarget(*kernel.target))
    return backend, backend.parse_options(dict(kernel.options))


def kernel_of(source: Any, backend: Any, options: Any, *, checked: bool = False) -> Kernel:
    """The TTIR of a `checked` kernel keeps its assertions, and says which integers are unsigned."""
    target = Target(backend.target.backend, backend.target.arch, backend.target.warp_size)
    front_end = functools.partial(_front_end, source, backend, options, checked)
    if not isinstance(source, ASTSource):
        return Kernel(
            target, vars(options), flatten(source.signature, None, {}, {}), source, front_end
        )
    declared = source.fn.params
    signature = flatten(source.signature, source.fn.arg_names, source.constants, source.attrs)
    constexprs = tuple(
        (each.name, _spelling(source.constants[each.num,]))
        for each in declared
        if each.is_constexpr and (each.num,) in source.constants
    )
    ones = tuple(
        each
        for each in signature
        if type(each.constant) is int and each.constant == 1
        if not declared[each.key[0]].is_constexpr
    )
    return Kernel(target, vars(options), signature, source, front_end, constexprs, ones)


def with_constants(kernel: Kernel, constants: Mapping[Parameter, int]) -> Kernel:
    source = copy.copy(kernel.source)
    source.constants = source.constants | {each.key: value for each, value in constants.items()}
    return _like(kernel, source)


def generalized(kernel: Kernel, freed: Collection[Parameter] = ()) -> Kernel:
    """With no assumption about divisibility, and with those of its `ones` passed after all."""
    source, keys = kernel.source, {each.key for each in freed}
    signature = source.signature | {each.name: "i32" for each in freed}
    constants = {key: value for key, value in source.constants.items() if key not in keys}
    return _like(kernel, ASTSource(source.fn, signature, constants))


def as_checked(kernel: Kernel) -> Kernel:
    """As a check would have it: see `kernel_of`."""
    assert isinstance(kernel.run_front_end, functools.partial)
    source, backend, options, is_checked = kernel.run_front_end.args
    return kernel if is_checked else kernel_of(source, backend, options, checked=True)


def _like(kernel: Kernel, source: Any) -> Kernel:
    assert isinstance(kernel.run_front_end, functools.partial)
    _, backend, options, checked = kernel.run_front_end.args
    return kernel_of(source, backend, options, checked=checked)


def is_specialized_by_alignment(kernel: Kernel, parameter: Parameter) -> bool:
    declared = kernel.source.fn.params[parameter.key[0]]
    return not (declared.do_not_specialize or declared.do_not_specialize_on_alignment)


def _front_end(source: Any, backend: Any, options: Any, checked: bool) -> FrontEnd:
    def run() -> bytes:
        # `debug` keeps the user's asserts. Triton's own would flag wraps that do no harm.
        changes = {"debug": True, "sanitize_overflow": False} if checked else {}
        given = dataclasses.replace(options, **changes)
        try:
            module = frontend.build_module(source, backend, given, note_unsigned=checked)
        except CompilationError as error:
            vars(error)[_FAILED] = source, given, caller()
            raise
        name, ttir = module.get_entry_func_name(), frontend.generic_text(module)
        try:
            demands = demands_of(parse_module(ttir)) if checked else Demands()
        except UnsupportedError:  # a launch says so, with its line
            demands = Demands()
        return json.dumps([name, ttir, vars(demands)]).encode()

    if isinstance(source, ASTSource):
        # A kernel can read any option through `_semantic`, so all of them are in the key.
        settings = backend.target, options, checked, triton.knobs.language.fp32_default
        stored = _memo(source_key(source, (settings, _name_from_hook(source))), run)
    else:
        stored = run()
    name, ttir, demands = json.loads(stored)
    return FrontEnd(name, ttir, Demands(**demands))


def refused_by_target(error: BaseException) -> tuple[str, Frame] | None:
    """The kernel's name and its launch, if `error` is of a compile that another GPU would pass."""
    if _FAILED not in vars(error):
        return None
    # It is taken off the error, since enclosing checks are told by the first.
    source, options, launched_at = vars(error).pop(_FAILED)
    for backend in map(make_backend, _OTHER_TARGETS):
        with contextlib.suppress(Exception):
            given = backend.parse_options({"num_warps": options.num_warps, "debug": options.debug})
            frontend.build_module(source, backend, given)
            return source.name, launched_at
    return None


def _name_from_hook(source: ASTSource) -> str | None:
    """What `@triton.jit(repr=...)` calls this specialisation."""
    if source.fn._repr is None:
        return None
    names = source.fn.arg_names
    constants = {names[at[0]]: value for at, value in source.constants.items() if len(at) == 1}
    return source.fn.repr(_Specialization(constants, source.signature))


def _spelling(value: object) -> str:
    if isinstance(value, tl.constexpr):
        return _spelling(value.value)
    if isinstance(value, JITCallable):
        return value.__name__
    return repr(value).replace("triton.language.", "tl.")


def binder_for(function: JITFunction, gpu: Gpu) -> tuple[Any, Any]:
    """A back end, and a function that gives a call's arguments by name, their kinds and options."""
    backend = make_backend(target_of(gpu))
    return backend, create_function_from_signature(function.signature, function.params, backend)


def kernel_of_call(
    function: Any, backend: Any, arguments: Any, kinds: Any, options: Any, checked: bool = False
) -> Kernel:
    """From what a binder gives. `options` may have the call's other keywords too."""
    given = {**options, "debug": options.get("debug", function.debug) or triton.knobs.runtime.debug}
    parsed, *parts = function._pack_args(backend, given, arguments, kinds, options)
    source_class = ASTSource
    if function.is_gluon():
        source_class = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
    return kernel_of(source_class(function, *parts), backend, parsed, checked=checked)


def kernel_for_gpu(source: Any, gpu: Gpu, options: Mapping[str, Any]) -> Kernel:
    backend = make_backend(target_of(gpu))
    return kernel_of(source, backend, backend.parse_options(dict(options)))


def is_static_assertion(error: BaseException | None) -> bool:
    """Whether the front end stopped at a `tl.static_assert`, perhaps in a called function."""
    is_own = isinstance(error, CompileTimeAssertionFailure)
    return error is not None and (is_own or is_static_assertion(error.__cause__))


def is_from_file(source: Any) -> bool:
    return not isinstance(source, ASTSource)


def is_plain_function(function: Any) -> bool:
    """Whether it is in the Triton language, with a fixed list of parameters."""
    if not isinstance(function, JITFunction) or function.is_gluon():
        return False
    return not function.fn.__code__.co_flags & inspect.CO_VARARGS


def state_of(function: JITFunction) -> object:
    """Changes with the function's code. None if it has hooks, or a global that it reads changed."""
    digest = function.hash or function.cache_key
    for (name, _), (value, namespace) in function.used_global_vals.items():
        now = namespace.get(name, _UNDEFINED)
        if type(now) is type(value) is tl.constexpr:  # whose own `!=` is slow
            now, value = now.value, value.value
        if now != value:
            return None
    return None if function.pre_run_hooks else (digest, triton.knobs.runtime.debug)


def options_of(compiled: Any) -> dict[str, Any]:
    """The options with which `triton.compile` gives the same kernel again."""
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in compiled.metadata._asdict().items()
    }


def is_triton_language(source: Any) -> bool:
    """And not Gluon."""
    return source.language == Language.TRITON


def kernel_of_compiled(compiled: Any) -> Kernel:
    """Of a `CompiledKernel`."""
    if "tilewright_kernel" not in vars(compiled):
        backend = make_backend(compiled.metadata.target)
        options = backend.parse_options(options_of(compiled))
        compiled.tilewright_kernel = kernel_of(compiled.src, backend, options)
    return compiled.tilewright_kernel
