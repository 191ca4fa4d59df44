"""The GPUs that tilewright can stand in for, and their limits."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from tilewright.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class Gpu:
    """One model of GPU. On AMD, an SM is a compute unit and a warp is a wavefront."""

    name: str  # what `--target` takes
    title: str  # what the driver calls it
    vendor: Literal["nvidia", "amd"]
    arch: str
    sm_count: int
    warp_size: int
    shared_bytes_per_block: int  # the most that a kernel can opt in to
    shared_bytes_per_sm: int
    registers_per_sm: int  # of 32 bits
    l2_bytes: int
    memory_bytes: int  # nominal: a real card offers a little less
    max_threads_per_block: int
    max_threads_per_sm: int
    max_blocks_per_sm: int
    max_grid: tuple[int, int, int]
    bandwidth_bytes_per_s: float
    bf16_flops_per_s: float  # dense
    clock_khz: int
    memory_bus_bits: int

    @property
    def capability(self) -> tuple[int, int]:
        """As `torch.cuda.get_device_capability` gives it: sm_90 is (9, 0), gfx942 is (9, 4)."""
        if self.vendor == "amd":
            return int(self.arch[3:-2]), int(self.arch[-2], 16)
        return divmod(int(self.arch.removeprefix("sm_")), 10)

    @property
    def memory_clock_khz(self) -> int:
        """The clock that gives the bandwidth at two transfers a cycle, as drivers report it."""
        return round(self.bandwidth_bytes_per_s / (2 * self.memory_bus_bits / 8) / 1e3)


# Shared KiB per block, threads per SM and blocks per SM follow from the architecture.
_LIMITS = {
    "sm_80": (163, 2048, 32),
    "sm_89": (99, 1536, 24),
    "sm_90": (227, 2048, 32),
    "sm_100": (227, 2048, 32),
    "sm_120": (99, 1536, 24),
    "gfx90a": (64, 2048, 32),
    "gfx942": (64, 2048, 32),
    "gfx950": (160, 2048, 32),
}


def _gpu(
    name: str,
    title: str,
    arch: str,
    sm_count: int,
    l2_mib: int,
    memory_gib: int,
    terabytes_per_s: float,
    bf16_teraflops: int,
    clock_mhz: int,
    memory_bus_bits: int,
) -> Gpu:
    shared_kib, threads_per_sm, blocks_per_sm = _LIMITS[arch]
    nvidia = arch.startswith("sm_")
    return Gpu(
        name=name,
        title=title,
        vendor="nvidia" if nvidia else "amd",
        arch=arch,
        sm_count=sm_count,
        warp_size=32 if nvidia else 64,
        shared_bytes_per_block=shared_kib * KIB,
        # CUDA keeps 1 KiB of each block's shared memory for itself.
        shared_bytes_per_sm=(shared_kib + 1 if nvidia else shared_kib) * KIB,
        registers_per_sm=65536 if nvidia else 131072,
        l2_bytes=l2_mib * MIB,
        memory_bytes=memory_gib * GIB,
        max_threads_per_block=1024,
        max_threads_per_sm=threads_per_sm,
        max_blocks_per_sm=blocks_per_sm,
        max_grid=(_INT32_MAX, 65535, 65535) if nvidia else (_INT32_MAX, 65536, 65536),
        bandwidth_bytes_per_s=terabytes_per_s * 1e12,
        bf16_flops_per_s=bf16_teraflops * 1e12,
        clock_khz=clock_mhz * 1000,
        memory_bus_bits=memory_bus_bits,
    )


# An architecture's name stands for the first GPU here that has it.
GPUS = (
    # name, title, arch, SMs, L2 MiB, memory GiB, TB/s, bf16 TFLOPS, MHz, bus bits
    _gpu("a100", "NVIDIA A100-SXM4-80GB", "sm_80", 108, 40, 80, 2.04, 312, 1410, 5120),
    _gpu("h100", "NVIDIA H100 80GB HBM3", "sm_90", 132, 50, 80, 3.35, 989, 1980, 5120),
    _gpu("h200", "NVIDIA H200", "sm_90", 132, 60, 141, 4.8, 989, 1980, 6016),
    _gpu("b200", "NVIDIA B200", "sm_100", 148, 126, 180, 8.0, 2250, 1965, 7680),
    _gpu("l40s", "NVIDIA L40S", "sm_89", 142, 96, 48, 0.864, 362, 2520, 384),
    _gpu("rtx4090", "NVIDIA GeForce RTX 4090", "sm_89", 128, 72, 24, 1.008, 165, 2520, 384),
    _gpu("rtx5090", "NVIDIA GeForce RTX 5090", "sm_120", 170, 96, 32, 1.79, 210, 2407, 512),
    _gpu("mi250x", "AMD Instinct MI250X", "gfx90a", 110, 8, 64, 1.6, 192, 1700, 4096),  # one die
    _gpu("mi300x", "AMD Instinct MI300X", "gfx942", 304, 32, 192, 5.3, 1307, 2100, 8192),
    _gpu("mi355x", "AMD Instinct MI355X", "gfx950", 256, 32, 288, 8.0, 2517, 2400, 8192),
)


def find_gpu(name_or_arch: str) -> Gpu:
    """The GPU with this name (`h100`, `RTX 4090`, `4090`) or architecture (`sm_90`, `gfx942`)."""
    wanted = _spelling(name_or_arch)
    for gpu in GPUS:
        names = (gpu.name, gpu.name.removeprefix("rtx"), gpu.title, gpu.arch)
        if wanted in map(_spelling, names):
            return gpu
    raise UsageError(
        f"unknown target {name_or_arch!r}: choose a GPU ({', '.join(gpu.name for gpu in GPUS)}) "
        f"or an architecture ({', '.join(_LIMITS)})"
    )


def gpu_from_properties(properties: Any) -> Gpu:
    """The GPU that `torch.cuda.get_device_properties` describes, in the table or not."""
    for gpu in GPUS:
        if (gpu.title, gpu.sm_count) == (properties.name, properties.multi_processor_count):
            return gpu
    arch = getattr(properties, "gcnArchName", "").partition(":")[0]
    if not arch.startswith("gfx"):
        arch = f"sm_{properties.major}{properties.minor}"
    # No driver reports arithmetic rates, so the nearest architecture lends its rate for each SM.
    like = min(
        (gpu for gpu in GPUS if gpu.arch[:3] == arch[:3]),
        key=lambda gpu: (
            abs(gpu.capability[0] - properties.major),
            abs(gpu.capability[1] - properties.minor),
        ),
    )

    def queried(name: str, fallback: int) -> int:
        return getattr(properties, name, 0) or fallback

    shared_per_block = queried("shared_memory_per_block", like.shared_bytes_per_block)
    shared_per_block = queried("shared_memory_per_block_optin", shared_per_block)
    clock_khz = queried("clock_rate", like.clock_khz)
    bus_bits = queried("memory_bus_width", like.memory_bus_bits)
    sm_count = properties.multi_processor_count
    speed = sm_count * clock_khz / (like.sm_count * like.clock_khz)
    return replace(
        like,
        name=_spelling(properties.name),
        title=properties.name,
        arch=arch,
        sm_count=sm_count,
        warp_size=queried("warp_size", like.warp_size),
        shared_bytes_per_block=shared_per_block,
        shared_bytes_per_sm=queried("shared_memory_per_multiprocessor", shared_per_block),
        l2_bytes=queried("L2_cache_size", like.l2_bytes),
        memory_bytes=properties.total_memory,
        max_threads_per_sm=queried("max_threads_per_multi_processor", like.max_threads_per_sm),
        bandwidth_bytes_per_s=queried("memory_clock_rate", like.memory_clock_khz)
        * bus_bits
        * 250.0,
        bf16_flops_per_s=like.bf16_flops_per_s * speed,
        clock_khz=clock_khz,
        memory_bus_bits=bus_bits,
    )


def _spelling(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
