"""Runs Triton's back end for another process, which a compiler that aborts must not take down.

Each line of the input is a `Request`, and each line of the output a `Binary`, in JSON.
"""

import contextlib
import ctypes
import dataclasses
import io
import json
import os
import re
import resource
import select
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import triton
from triton._C.libtriton import llvm
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import make_backend
from triton.runtime.errors import PTXASError

from tilewright.compat.triton.binary import llir, sass, ttgir
from tilewright.compat.triton.binary.facts import Binary, Request
from tilewright.compat.triton.frontend import new_context, parse_text
from tilewright.ir.nodes import Module, Op
from tilewright.ir.parse import parse_module
from tilewright.ir.printer import print_module
from tilewright.ir.threads import Threads, numbered

_PR_SET_PDEATHSIG = 1


class _EnoughError(Exception):
    """Ends a compile before LLVM optimises, which takes most of its time."""


def inspect(request: Request) -> Binary:
    backend = make_backend(GPUTarget(*json.loads(request.target)))
    given = json.loads(request.options, object_hook=lambda o: {k: _frozen(v) for k, v in o.items()})
    options = backend.parse_options(given)
    module = _load(numbered(parse_module(request.ttir)), backend, options.debug)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, Language.TRITON)
    metadata = {"target": backend.target, **vars(options)}
    unoptimised: list[str] = []
    spent_s: list[float] = []  # in Triton's own stages
    optimise = llvm.optimize_module

    def keep_then_optimise(llvm_module: Any, *args: Any, **kwargs: Any) -> None:
        unoptimised.append(str(llvm_module))
        if not request.assembled:
            raise _EnoughError
        optimise(llvm_module, *args, **kwargs)

    log, assembly, cubin = io.StringIO(), "", b""
    is_listed, places = request.listed and backend.target.backend == "cuda", list[str]()
    llvm.optimize_module = keep_then_optimise
    try:
        with _refusal(), _timed(spent_s):
            module = stages["ttgir"](stages["ttir"](module, metadata), metadata)
        accesses = ttgir.access_threads(module, options.num_warps)
        with (
            _refusal(),
            _timed(spent_s),
            contextlib.suppress(_EnoughError),
            contextlib.redirect_stdout(log),
        ):
            *_, to_assembly, to_binary = stages.values()
            assembly = to_assembly(stages["llir"](module, metadata), metadata)
            if is_listed:
                assembly, places = sass.with_a_line_for_each_op(assembly)
            cubin = to_binary(assembly, metadata)
    except _RefusedError as refusal:
        cause = refusal.__cause__
        return Binary(error=str(cause), from_ptxas=isinstance(cause, PTXASError))
    finally:
        llvm.optimize_module = optimise
    prefetched = {access.place for access in accesses if access.prefetch_turns}
    registers = re.search(r"Used (\d+) registers", log.getvalue())
    registers = registers or re.search(r"\.vgpr_count: +(\d+)", assembly)
    local = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log.getvalue())
    stack_bytes, spilled_bytes = map(int, local.groups()) if local else (0, 0)
    return Binary(
        stack_bytes=stack_bytes,
        has_spills=spilled_bytes > 0,
        listing=sass.listing(cubin, places) if is_listed else "",
        vector_bytes=llir.vector_bytes(unoptimised[0]),
        compile_s=sum(spent_s),
        shared_bytes=module.get_int_attr("ttg.shared"),
        tensor_memory_columns=module.get_int_attr("ttg.tensor_memory_size") or 0,
        warps=module.get_int_attr("ttg.total-num-warps") or options.num_warps,
        registers=int(registers[1]) if registers else 0,
        threads=Threads(tuple(accesses), tuple(llir.placed_fences(unoptimised[0], prefetched))),
    )


@contextlib.contextmanager
def _timed(spent_s: list[float]) -> Iterator[None]:
    """Adds the processor time of this thread and of ptxas."""

    def now_s() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.thread_time() + children.ru_utime + children.ru_stime

    started_s = now_s()
    yield
    spent_s.append(now_s() - started_s)


class _RefusedError(Exception):
    """Triton cannot compile the kernel. Any other exception is a fault of ours."""


@contextlib.contextmanager
def _refusal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _RefusedError from error


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _load(module: Module, backend: Any, with_asserts: bool) -> Any:
    """Capture keeps every assert, but a GPU's code has them only in debug mode."""

    def stripped(op: Op) -> Op:
        regions = tuple(
            tuple(
                dataclasses.replace(
                    b, ops=tuple(stripped(x) for x in b.ops if x.name != "tt.assert")
                )
                for b in region
            )
            for region in op.regions
        )
        return dataclasses.replace(op, regions=regions)

    if not with_asserts:
        module = Module({name: stripped(function) for name, function in module.functions.items()})
    context = new_context(backend)
    return parse_text(print_module(module), context)


def _end_with_parent() -> None:
    """A compile can take minutes, and a parent that is killed cannot stop it."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    (requests := select.poll()).register(sys.stdin, select.POLLHUP)
    if requests.poll(0):  # it has died already
        os._exit(0)


def main() -> None:
    _end_with_parent()
    # Passes and ptxas print as they please, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    triton.knobs.nvidia.dump_ptxas_log = True
    triton.knobs.compilation.disable_line_info = False
    for line in sys.stdin:
        binary = inspect(Request(**json.loads(line)))
        print(json.dumps(dataclasses.asdict(binary)), file=answers, flush=True)
    os._exit(0)
