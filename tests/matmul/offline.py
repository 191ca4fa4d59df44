"""Runs Triton's whole compiler on the launches of a plan, for a GPU that is not there."""

import re
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.compiler.compiler import compile as compile_source
from triton.runtime.jit import create_function_from_signature

from tilewright.matmul.job import prepare_job, run_job
from tilewright.matmul.kernels.variant import Extras
from tilewright.matmul.launcher import Launcher
from tilewright.matmul.operands import Options, describe

_DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
    "mxfp4": torch.uint8,
}


def compile_problem(problem, plan, gpu, stacked=False):
    """The compiled matmul kernel. Its tensors are on the host, and never touched."""
    batch = (problem.experts,) if problem.experts else ()
    packing = 2 if problem.weight_dtype == "mxfp4" else 1
    a = torch.empty(problem.m, problem.k, dtype=_DTYPES[problem.dtype])
    b = torch.empty(*batch, problem.n, problem.k // packing, dtype=_DTYPES[problem.weight_dtype])
    b = b.mT if problem.k_major else b.view(*batch, -1, problem.n)
    index = torch.empty(problem.m, dtype=torch.int32)
    scales = torch.empty(*batch, problem.n, problem.k // 32, dtype=torch.uint8).mT
    blocks = {}
    if problem.scales == "block":
        blocks["a_scale"] = torch.empty(problem.m, problem.k // 128)
        scales = torch.empty(*batch, problem.n // 128, problem.k // 128).mT
    extras = Extras(
        **blocks,
        bias=torch.empty(problem.n),
        b_scale=scales if packing == 2 or blocks else None,
        rows_per_expert=index.new_empty(problem.experts) if problem.experts else None,
        gather=index if problem.gather else None,
        scatter=index if problem.scatter else None,
    )
    options = Options(problem.activation, _DTYPES[problem.out_dtype], problem.max_num_imprecise_acc)
    options = options._replace(stacked=stacked)
    job = prepare_job(describe(a, b, extras, options, problem.dtype == "tf32"), plan, gpu)
    compiled = []

    def instead_of_launching(launcher, device, *tensors):
        arguments = launcher._arguments(tensors)
        compiled.append(_compile(launcher._kernel, arguments, launcher._options, gpu))

    with mock.patch.object(Launcher, "__call__", instead_of_launching):
        run_job(job, a, b, extras)
    return next(kernel for kernel in compiled if kernel.name == "matmul_kernel")


def leaves_registers_in_flight(compiled):
    """Whether a loop goes on while Hopper's tensor cores read an operand from registers."""
    ttgir = compiled.asm["ttgir"]
    from_registers = re.search(r"ttng.warp_group_dot %.* : tensor<", ttgir)
    return bool(from_registers and re.search(r"warp_group_dot_wait.*pendings = [1-9]", ttgir))


def _compile(kernel: triton.JITFunction, arguments, options, gpu):
    """The steps of `JITFunction.run`, with a given target in place of the driver's."""
    if gpu.vendor == "amd":
        target = GPUTarget("hip", gpu.arch, gpu.warp_size)
    else:
        target = GPUTarget("cuda", int(gpu.arch.removeprefix("sm_")), gpu.warp_size)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, rest = bind(*arguments, **options)
    parsed, *source = kernel._pack_args(backend, options, bound, specialization, rest)
    return compile_source(ASTSource(kernel, *source), target, vars(parsed))
