"""`tilewright.export`."""

import collections
import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilewright.capture.interception import require_support
from tilewright.export import first_release, folder
from tilewright.export.build import Builder
from tilewright.export.capture import capture
from tilewright.export.codegen.names import library_name
from tilewright.export.codegen.project import Choices, Project, Recipe, write_project
from tilewright.export.codegen.source import limits_of
from tilewright.export.jit import cached
from tilewright.export.library.loader import Library, load, require_device_for
from tilewright.export.lowering.paths import Policy
from tilewright.export.manifest import MAX_RANK
from tilewright.export.plan.constants import require_exportable
from tilewright.export.plan.kernels import build_kernels
from tilewright.export.plan.schedule import schedule
from tilewright.export.targets import local_gpu, parse_target
from tilewright.export.verify import numerics
from tilewright.export.weights.file import plan_file, write_file
from tilewright.export.weights.layout import lay_out
from tilewright.support.errors import UnsupportedError, UsageError
from tilewright.symbolic.constants import storage_bytes
from tilewright.symbolic.inputs import FixedInput, Inputs, describe_inputs


@dataclass(frozen=True)
class Exported(os.PathLike[str]):
    """An export on disk. It stands for its folder wherever a path is taken."""

    path: Path
    name: str  # starts the name of each function in the header
    library: Path
    header: Path
    target: str
    architectures: list[str]
    kernels: list[str]  # a name for each binary
    constants: list[str]
    callbacks: dict[str, str]  # those that a program must set, with what each stands for
    limits: list[str]  # the numbers that could not be kept dynamic, and why
    driver: str | None  # the oldest that a library for `cuda` runs on: "CUDA 13.0"
    reasons: dict[str, str]  # why each of the callbacks is no kernel

    def __fspath__(self) -> str:
        return str(self.path)


def export(
    fn: Callable[..., Any],
    example_args: Any = (),
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: Any = False,
    target: str | Sequence[str] | None = None,
    path: str | os.PathLike[str] | None = None,
    name: str | None = None,
    jit: bool = False,
    graph: bool = False,
    tune: bool = True,
    debug: bool = False,
    callbacks: bool | str | Sequence[str] = True,
) -> Any:
    """Builds `fn`, of Triton launches and torch functions, as a C++ library in the folder `path`.

    `dynamic` says which sizes may vary: all if True, or as in `{"x": {0: "tokens"}}`. `target` is
    "cuda", "hip", "cpu", or architectures such as "sm_80,sm_90". Returns an `Exported`, or with
    `jit` the loaded function. docs/export.md describes each argument.
    """
    if not callable(fn):
        raise UsageError(f"`fn` must be a function, not {type(fn).__name__}")
    if path is None and not jit:
        raise UsageError("give the `path` of a folder to export to, or `jit=True`")
    if not isinstance(path, str | os.PathLike | None) or not isinstance(name, str | None):
        raise UsageError("`path` must be a path, and `name` a string")
    require_support()
    policy = Policy.of(callbacks)
    args = example_args if isinstance(example_args, tuple | list) else (example_args,)
    inputs = describe_inputs(fn, args, example_kwargs or {}, dynamic)
    _require_passable(inputs)
    if target is None:
        is_here = not jit or local_gpu() is not None
        target = ("hip" if torch.version.hip else "cuda") if is_here else "cpu"
    chosen = parse_target(target)
    if jit:
        require_device_for(chosen.kind)

    builder = Builder(chosen.kind)
    borrows = jit and path is None  # it then works on the captured tensors themselves, as `fn` does
    program = capture(fn, inputs, chosen, borrows, policy)
    for limit in limits_of(program, of_sizes=True):
        warnings.warn(f"a dynamic size cannot vary: {limit}", stacklevel=2)
    kernels = build_kernels(program)
    schedules = schedule(program, kernels)
    require_exportable(program, schedules)
    weights = lay_out(fn, program.constants, schedules.mentioned, store=not borrows)
    title = _title(fn)
    parts = program, kernels, schedules, weights, plan_file(weights)
    recipe = Recipe(title, library_name(name or title), *parts, bool(debug), bool(graph))
    # On a thread of its own, it meets none of the caller's modes, and runs beside the compiler.
    with ThreadPoolExecutor(1) as pool:
        verified = pool.submit(numerics.verify, recipe)

        def build(project: Project, into: Path) -> None:
            folder.write_files(into, project.files)
            builder.build(into, recipe.name)
            verified.result()

        if path is None:
            library = cached(recipe, build)
            verified.result()
            return library
        exported = _write(recipe, build, Path(path).absolute(), tune)
    return load(exported) if jit else exported


def _require_passable(inputs: Inputs) -> None:
    for leaf, value in zip(inputs.leaves, inputs.example_leaves, strict=True):
        if isinstance(value, torch.Tensor) and value.dim() > MAX_RANK:
            raise UnsupportedError(f"`{leaf.name}` has more than {MAX_RANK} dimensions")
        is_fixed = isinstance(leaf, FixedInput)
        if is_fixed and (isinstance(value, torch.nn.Module) or " at 0x" in repr(value)):
            raise UnsupportedError(
                f"the argument `{leaf.name}` is a {type(value).__name__}, which a library cannot "
                "be given: bind it beforehand, with a closure or `functools.partial`"
            )


def _title(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def _write(
    recipe: Recipe, build: Callable[[Project, Path], None], path: Path, tune: bool
) -> Exported:
    project, name = write_project(recipe, {}), recipe.name
    with folder.replacing(path, first_release.recognise) as new:
        with ThreadPoolExecutor(1) as pool:
            built = pool.submit(build, project, new)
            if recipe.weights.stored_bytes:
                write_file(recipe.weights, recipe.weights_file, new / f"{name}.weights")
            built.result()
        architectures = recipe.program.target.architectures
        own = local_gpu() if tune and project.is_tuned_on_use and architectures else None
        if own and own.arch in architectures:
            project = write_project(recipe, _Tuner(new).choices(recipe.program.inputs))
            (new / f"lib{name}.so").unlink()  # it is loaded, so it must not be written over
            build(project, new)
    described = project.manifest
    required = [each for each in described["callbacks"] if not each["is_optional"]]
    return Exported(
        path=path,
        name=name,
        library=path / f"lib{name}.so",
        header=path / f"{name}.h",
        **{k: described[k] for k in ("target", "architectures", "kernels", "limits", "driver")},
        constants=[each["name"] for each in described["constants"]],
        callbacks={each["name"]: f"{each['text']} at {each['line']}" for each in required},
        reasons={each["name"]: each["reason"] for each in required},
    )


class _Tuner(Library):
    def choices(self, inputs: Inputs) -> Choices:
        """Lets the library tune itself on copies of the example, with its own weights."""
        if any(getattr(leaf, "is_meta", False) for leaf in inputs.example_leaves):
            return {}
        self.set_dump_folder(None)
        for callback in self._manifest["callbacks"]:
            if callback.get("is_draw"):  # the user's generators stay as they are
                self.set_callback(callback["name"], lambda *args, **kwargs: 0)
        args, kwargs = inputs.split(inputs.named(list(map(_copy_on_gpu, inputs.example_leaves))))
        with torch.random.fork_rng(
            [torch.cuda.current_device()] if torch.cuda.is_available() else []
        ):
            self(*args, **kwargs)
        choices = collections.defaultdict(list)
        for line in self._instance.functions["choices"](self._handle).splitlines():
            group, *key, best = map(int, line.split())
            choices[group].append((tuple(key), best))
        return choices


def _copy_on_gpu(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    memory = storage_bytes(leaf.untyped_storage()).to("cuda", copy=True).untyped_storage()
    copy = torch.empty(0, dtype=leaf.dtype, device="cuda")
    return copy.set_(memory, leaf.storage_offset(), leaf.shape, leaf.stride())
