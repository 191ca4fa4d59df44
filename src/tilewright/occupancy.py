"""How many programs of a compiled kernel an SM holds at once, and what keeps it to that."""

from tilewright.hardware import Gpu

SCHEDULERS = 4  # of an SM. Each has a quarter of its registers, and a warp stays with one


def programs_per_sm(gpu: Gpu, warps: int, registers: int, shared_bytes: int) -> tuple[int, str]:
    """If several limits are reached together, it names one that no change to the kernel lifts."""
    file_warps = gpu.registers_per_sm // SCHEDULERS // warp_registers(max(registers, 1), gpu)
    unit_bytes = 128 if gpu.capability >= (8, 0) else 256
    taken_bytes = shared_bytes + gpu.shared_bytes_per_sm - gpu.shared_bytes_per_block
    limits = {
        "warps": most_warps(gpu) // warps,
        "blocks": gpu.max_blocks_per_sm,
        "registers": file_warps * SCHEDULERS // warps,
        "shared memory": gpu.shared_bytes_per_sm // max(taken_bytes + -taken_bytes % unit_bytes, 1),
    }
    limiter = min(limits, key=limits.__getitem__)
    return limits[limiter], limiter


def warp_registers(thread_registers: int, gpu: Gpu) -> int:
    """An SM hands out registers to a warp in units of 8 a thread, or 24 on RDNA 3."""
    unit = 24 if gpu.arch.startswith("gfx11") else 8
    return -(-thread_registers // unit) * unit * gpu.warp_size


def most_warps(gpu: Gpu) -> int:
    return gpu.max_threads_per_sm // gpu.warp_size
