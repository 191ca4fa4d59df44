"""The limits that a GPU puts on a launch."""

import functools
import math
from collections.abc import Iterator

from tilewright.check.messages import finding_at
from tilewright.compat.triton.binary import fit
from tilewright.compat.triton.binary.pool import binary_of
from tilewright.compat.triton.kernels import refused_by_target
from tilewright.findings.finding import Finding
from tilewright.hardware import Gpu
from tilewright.launch import Argument, Descriptor, Kernel, Launch, Pointer
from tilewright.occupancy import programs_per_sm

_MAX_CLUSTER = 16
_MAX_THREAD_REGISTERS = {"nvidia": 255, "amd": 512}


@functools.lru_cache(maxsize=4096)
def most_resident(kernel: Kernel, gpu: Gpu) -> int:
    """No more programs than this are alive at once, however small their needs."""
    return _resident(kernel, gpu, kernel.num_warps, registers=1, shared_bytes=0)


def resident(kernel: Kernel, gpu: Gpu, wanted: int) -> int:
    """How many of `wanted` programs can be alive at once. It avoids compiling if it can."""
    shared_bytes = kernel.demands.shared_bytes(kernel.num_stages)
    registers = _MAX_THREAD_REGISTERS[gpu.vendor]
    if wanted <= _resident(kernel, gpu, kernel.num_warps, registers, shared_bytes):
        return wanted
    binary = binary_of(kernel, assembled=True)
    if binary.error:  # which has its finding
        return wanted
    return min(wanted, _resident(kernel, gpu, binary.warps, binary.registers, binary.shared_bytes))


def _resident(kernel: Kernel, gpu: Gpu, warps: int, registers: int, shared_bytes: int) -> int:
    per_sm, _ = programs_per_sm(gpu, warps, registers, shared_bytes)
    return max(gpu.sm_count * max(per_sm, 1) // kernel.attributes.num_ctas, 1)


def require_fit(launch: Launch, gpu: Gpu) -> None:
    """Raises what makes an autotuner pass over the config of a trial, if it does not fit."""
    if (found := fit.obstacle(launch.kernel, gpu, fit.Effort.FITS)) and found.refusal:
        raise found.refusal()


def broken_limits(launch: Launch, gpu: Gpu, *, always_compile: bool) -> tuple[Finding, ...]:
    """If the script is ready for Triton's own error, this raises that, as a GPU would."""
    return tuple(
        finding_at(launch, None, "launch-limit", "error", message=message, notes=(advice,))
        for message, advice in _violations(launch, gpu, always_compile)
    )


def _violations(launch: Launch, gpu: Gpu, always_compile: bool) -> Iterator[tuple[str, str]]:
    kernel, (x, y, z) = launch.kernel, launch.grid
    sizes, most = (x * kernel.attributes.num_ctas, y, z), gpu.grid_limits(kernel.threads)
    for axis in range(3) if sizes[0] > most[0] or y > most[1] or z > most[2] else ():
        if sizes[axis] > most[axis] and x * y * z:
            yield (
                f"grid axis {axis} has {sizes[axis]} programs, "
                f"and the {gpu.name} allows {most[axis]}"
                + f" of {kernel.threads} threads"
                * (most[axis] < gpu.max_grid[axis]),
                f"the grid is {launch.grid}; "
                + ("put the long dimension on axis 0" if axis else "give each program more work"),
            )
    if launch.bad_scratch:
        yield (
            f"the allocator for this kernel's descriptors {launch.bad_scratch}",
            "give `triton.set_allocator` a function that returns `torch.empty(size, "
            'dtype=torch.int8, device="cuda")`',
        )
    if kernel.attributes.num_ctas > _MAX_CLUSTER:
        yield (
            f"num_ctas={launch.attributes.num_ctas} is over the limit of {_MAX_CLUSTER} blocks in "
            "a cluster",
            "use fewer",
        )
        return
    effort = fit.Effort.COMPILES if launch.trial else fit.Effort.FITS
    if found := fit.obstacle(kernel, gpu, fit.Effort.ALWAYS if always_compile else effort):
        if found.refusal and fit.is_expected(refusal := found.refusal()):
            raise refusal
        yield found.message, found.advice
    programs = math.prod(launch.grid)
    if kernel.attributes.cooperative and (alive := resident(kernel, gpu, programs)) < programs:
        yield (
            f"a cooperative grid of {programs} programs does not fit the {gpu.name}, "
            f"which holds at most {alive} of them",
            "launch fewer programs, and loop over the work inside each",
        )


def failed_compile(error: BaseException, gpu: Gpu) -> list[Finding]:
    """For an error that nothing has caught, as that of float8e4nv on an A100."""
    if not (refused := refused_by_target(error)):
        return []
    name, place = refused
    return [
        Finding(
            kind="launch-limit",
            severity="error",
            message=f"the kernel does not compile for the {gpu.name} ({gpu.arch})",
            kernel=name,
            file=place.file,
            line=place.line,
            launched_at=place,
            notes=("it does for other GPUs; Triton's error says what this one lacks",),
        )
    ]


def wrong_device(launch: Launch[Argument]) -> tuple[Finding, ...]:
    """Triton launches on the current device, wherever the tensors are."""
    devices = dict(_devices(launch))
    astray = {name: device for name, device in devices.items() if device != launch.device}
    if not astray:
        return ()
    (name, device), *others = astray.items()
    notes = [f"`{other}` is on cuda:{index}" for other, index in others[:3]]
    if len(set(devices.values())) == 1:
        notes.append(f"launch under `with torch.cuda.device({name}.device):`")
    else:
        notes.append("move the tensors to one GPU, and launch under `torch.cuda.device` for it")
    message = f"`{name}` is on cuda:{device}, but the kernel runs on cuda:{launch.device}"
    fields = {"message": message, "argument": name, "notes": tuple(notes)}
    return (finding_at(launch, None, "wrong-device", "error", **fields),)


def _devices(launch: Launch[Argument]) -> Iterator[tuple[str, int]]:
    """Of each tensor, unless it is empty or in pinned memory, which every GPU reaches."""
    for argument in launch.args:
        pointer = argument.base if isinstance(argument, Descriptor) else argument
        if isinstance(pointer, Pointer):
            for each in (pointer, *(entry for _, entry in pointer.entries)):
                device = getattr(each.storage, "device", None)
                if device and device.type == "cuda":
                    yield each.name, device.index
