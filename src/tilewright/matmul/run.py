"""Plans and runs one matmul, below autograd."""

import torch

from tilewright.capture import symbolic
from tilewright.hardware import Gpu
from tilewright.matmul.exported import record_matmul
from tilewright.matmul.job import Job, prepare_job, run_job
from tilewright.matmul.kernels.variant import Extras
from tilewright.matmul.launcher import Prepared, signature
from tilewright.matmul.operands import Options, describe, wants_tf32
from tilewright.matmul.planner.choose import decide
from tilewright.matmul.planner.constraints import Constraints

_jobs: Prepared[Job] = Prepared()


def run_matmul(
    a: torch.Tensor, b: torch.Tensor, extras: Extras, options: Options, constraints: Constraints
) -> torch.Tensor:
    if symbolic.active():
        return record_matmul(a, b, extras, options, constraints)
    others = [None if tensor is None else signature(tensor) for tensor in extras]
    key = signature(a), signature(b), *others, options, constraints, wants_tf32(a)
    device = a.get_device()
    job = _jobs.find(key, device, lambda gpu: plan_job(gpu, a, b, extras, options, constraints))
    return run_job(job, a, b, extras)


def plan_job(
    gpu: Gpu,
    a: torch.Tensor,
    b: torch.Tensor,
    extras: Extras,
    options: Options,
    constraints: Constraints,
) -> Job:
    operands = describe(a, b, extras, options, wants_tf32(a))
    return prepare_job(operands, decide(operands.problem, gpu, dict(constraints)).plan, gpu)
