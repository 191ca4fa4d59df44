"""`tilewright.export`."""

import collections
import contextlib
import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilewright import cache
from tilewright.capture import virtual_gpu
from tilewright.capture.interception import require_support
from tilewright.capture.symbolic.constants import Captured, storage_bytes
from tilewright.errors import UsageError
from tilewright.export import folder
from tilewright.export.build import Builder
from tilewright.export.inputs import describe_inputs
from tilewright.export.kernels import build_kernels
from tilewright.export.loader import Library, load, require_device_for
from tilewright.export.names import library_name
from tilewright.export.program import capture
from tilewright.export.project import Choices, Project, Recipe, write_project
from tilewright.export.schedule import schedule
from tilewright.export.source import limits_of
from tilewright.export.targets import local_gpu, parse_target
from tilewright.export.weights import lay_out, require_no_addresses, write_weights
from tilewright.hardware import find_gpu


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
) -> Any:
    """Builds `fn`, a chain of Triton launches, as a C++ library in the folder `path`.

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
    require_support(find_gpu("h100"))
    args = example_args if isinstance(example_args, tuple | list) else (example_args,)
    inputs = describe_inputs(fn, args, example_kwargs or {}, dynamic)
    if target is None:
        is_here = not jit or local_gpu() is not None
        target = ("hip" if torch.version.hip else "cuda") if is_here else "cpu"
    chosen = parse_target(target)
    if jit:
        require_device_for(chosen.kind)

    builder = Builder(chosen.kind)
    program = capture(fn, inputs, chosen)
    for limit in limits_of(program, of_sizes=True):
        warnings.warn(f"a dynamic size cannot vary: {limit}", stacklevel=2)
    kernels = build_kernels(program)
    borrows = jit and path is None  # it then works on the captured tensors themselves, as `fn` does
    schedules = schedule(program, kernels, folds=not borrows)
    if not borrows:
        require_no_addresses(program.constants, schedules)
    weights = lay_out(fn, program.constants, schedules.mentioned, store=not borrows)
    title = _title(fn)
    parts = program, kernels, schedules, weights
    recipe = Recipe(title, library_name(name or title), *parts, bool(debug), bool(graph))
    if path is None:
        return _cached(recipe, builder)
    exported = _write(recipe, builder, Path(path).absolute(), tune)
    return load(exported) if jit else exported


def _title(fn: Any) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def _build(project: Project, builder: Builder, into: Path) -> None:
    folder.write_files(into, project.files)
    builder.build(into, project.manifest["name"])


def _write(recipe: Recipe, builder: Builder, path: Path, tune: bool) -> Exported:
    project, name = write_project(recipe, {}), recipe.name
    with folder.replacing(path) as new:
        if recipe.weights.stored_bytes:
            write_weights(recipe.weights, new / f"{name}.weights")
        _build(project, builder, new)
        architectures = recipe.program.target.architectures
        own = local_gpu() if tune and project.is_tuned_on_use and architectures else None
        if own and own.arch in architectures:
            project = write_project(recipe, _measured(recipe, new))
            (new / f"lib{name}.so").unlink()  # it is loaded, so it must not be written over
            _build(project, builder, new)
    described = project.manifest
    return Exported(
        path=path,
        name=name,
        library=path / f"lib{name}.so",
        header=path / f"{name}.h",
        **{key: described[key] for key in ("target", "architectures", "kernels", "limits")},
        constants=[each["name"] for each in described["constants"]],
        callbacks={
            each["name"]: f"{each['text']} at {each['line']}" for each in described["callbacks"]
        },
    )


def _measured(recipe: Recipe, built: Path) -> Choices:
    """Lets the library tune itself on copies of the example, with its own copy of the weights."""
    inputs, library = recipe.program.inputs, Library(built)
    library.set_dump_folder(None)
    if any(getattr(leaf, "is_meta", False) for leaf in inputs.example_leaves):
        return {}
    args, kwargs = inputs.arguments([_copy_on_gpu(leaf) for leaf in inputs.example_leaves])
    library(*args, **kwargs)
    choices = collections.defaultdict(list)
    for group, *key, best in library._choices():
        choices[group].append((tuple(key), best))
    return choices


def _copy_on_gpu(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    memory = storage_bytes(leaf.untyped_storage()).to("cuda", copy=True).untyped_storage()
    copy = torch.empty(0, dtype=leaf.dtype, device="cuda")
    return copy.set_(memory, leaf.storage_offset(), leaf.shape, leaf.stride())


def _cached(recipe: Recipe, builder: Builder) -> Library:
    project, digest = write_project(recipe, {}), hashlib.sha256()
    for name, content in project.files.items():
        digest.update(f"{name} {len(content)}".encode() + content)
    path = cache.folder_path(f"export-jit-1/{digest.hexdigest()[:32]}")
    blocks = [_in_reach(block, recipe.program.target.kind) for block in recipe.weights.blocks]
    with cache.using_folder(path):
        path /= "library"  # which has a lock of its own
        with contextlib.suppress(OSError, UsageError), folder.locked(path):  # missing, or damaged
            return Library(path, blocks=blocks)
        with folder.replacing(path, is_all_ours=True) as new:
            _build(project, builder, new)
        with folder.locked(path):
            return Library(path, blocks=blocks)


def _in_reach(block: Captured, kind: str) -> torch.Tensor:
    """The storage itself, or a copy if the library's kernels could not use that."""
    memory = storage_bytes(block.storage)
    if kind != "cpu":
        memory = memory.to(torch.device("cuda", torch.cuda.current_device()))
    elif not virtual_gpu.installed():
        memory = memory.cpu()
    return memory.clone() if memory.data_ptr() % 16 else memory
