"""The limits that a GPU puts on a launch."""

from collections.abc import Iterator

from tilewright.capture.launch import Kernel, Launch
from tilewright.check.finding import Finding
from tilewright.check.job import finding_at
from tilewright.hardware import Gpu

_MAX_CLUSTER = 16


def resident_programs(kernel: Kernel, gpu: Gpu) -> int:
    """At most this many programs are alive at once. Registers may allow fewer."""
    per_sm = min(
        gpu.max_blocks_per_sm, gpu.max_threads_per_sm // (kernel.num_warps * gpu.warp_size)
    )
    if kernel.shared_bytes:
        per_sm = min(per_sm, gpu.shared_bytes_per_sm // kernel.shared_bytes)
    return max(gpu.sm_count * max(per_sm, 1) // kernel.num_ctas, 1)


def broken_limits(launch: Launch, gpu: Gpu) -> list[Finding]:
    return [
        finding_at(launch, None, "launch-limit", "error", message=message, notes=(advice,))
        for message, advice in _violations(launch, gpu)
    ]


def _violations(launch: Launch, gpu: Gpu) -> Iterator[tuple[str, str]]:
    kernel, (x, y, z) = launch.kernel, launch.grid
    for axis, (size, most) in enumerate(
        zip((x * kernel.num_ctas, y, z), gpu.max_grid, strict=True)
    ):
        if size > most:
            yield (
                f"grid axis {axis} has {size} programs, and the {gpu.name} allows {most}",
                f"the grid is {launch.grid}; "
                + ("put the long dimension on axis 0" if axis else "give each program more work"),
            )
    threads = kernel.num_warps * gpu.warp_size
    if threads > gpu.max_threads_per_block:
        yield (
            f"num_warps={kernel.num_warps} makes a block of {threads} threads, "
            f"and the {gpu.name} allows {gpu.max_threads_per_block}",
            f"use at most num_warps={gpu.max_threads_per_block // gpu.warp_size}",
        )
    if kernel.num_ctas > _MAX_CLUSTER:
        yield (
            f"num_ctas={kernel.num_ctas} is over the limit of {_MAX_CLUSTER} blocks in a cluster",
            "use fewer",
        )
    if (kernel.shared_bytes or 0) > gpu.shared_bytes_per_block:
        yield (
            f"the kernel needs {kernel.shared_bytes} bytes of shared memory, "
            f"and the {gpu.name} allows {gpu.shared_bytes_per_block}",
            "use smaller blocks or a smaller num_stages",
        )
    if kernel.cooperative and x * y * z > (resident := resident_programs(kernel, gpu)):
        yield (
            f"a cooperative grid of {x * y * z} programs does not fit the {gpu.name}, "
            f"which holds at most {resident} of them",
            "launch fewer programs, and loop over the work inside each",
        )
