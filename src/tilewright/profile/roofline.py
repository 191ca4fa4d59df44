"""Counts of work, and the least time that a GPU could take over them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from tilewright.hardware import Gpu
from tilewright.profile.count.flops import Flops

WIDTHS = (8, 16, 32, 64)

# Results of each SM in a cycle without tensor cores, in 16, 32 and 64 bits. An FMA is one result.
_LANES = {
    "sm_80": (256, 64, 32),
    "sm_90": (256, 128, 64),
    "sm_100": (128, 128, 64),
    "gfx90a": (128, 64, 64),
    "gfx942": (128, 128, 64),
    "gfx950": (128, 128, 64),
}
_OTHER_LANES = (128, 128, 2)
_FP64_TENSOR_SPEEDUP = {"sm_80": 2, "sm_90": 2, "gfx90a": 2, "gfx942": 2}


def peak_flops_per_s(gpu: Gpu, kind: Flops) -> float:
    """Dense. On tensor cores, 32 bits is TF32."""
    if kind.tensor_cores and kind.bits < 64:
        return gpu.bf16_flops_per_s * 16 / kind.bits
    lanes = _LANES.get(gpu.arch, _OTHER_LANES)[max(WIDTHS.index(kind.bits) - 1, 0)]
    speedup = _FP64_TENSOR_SPEEDUP.get(gpu.arch, 1) if kind.tensor_cores else 1
    return 2.0 * lanes * speedup * gpu.sm_count * gpu.clock_khz * 1e3


@dataclass(frozen=True)
class Work:
    """Of some launches. Each has its own roofline time: the longer of its other two."""

    flops: Mapping[Flops, float] = field(default_factory=dict)
    bytes: int = 0
    distinct_bytes: int = 0
    compute_ns: float = 0.0
    memory_ns: float = 0.0
    roofline_ns: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        kinds = {*self.flops, *other.flops}
        return Work(
            {kind: self.flops.get(kind, 0.0) + other.flops.get(kind, 0.0) for kind in kinds},
            *(getattr(self, name) + getattr(other, name) for name in _SCALARS),
        )

    def times(self, launches: int, out_of: int = 1) -> "Work":
        share = launches / out_of
        return Work(
            {kind: flops * share for kind, flops in self.flops.items()},
            self.bytes * launches // out_of,
            self.distinct_bytes * launches // out_of,
            *(time * share for time in (self.compute_ns, self.memory_ns, self.roofline_ns)),
        )


_SCALARS = [each.name for each in dataclasses.fields(Work)][1:]

Amounts = np.ndarray | float  # one for each launch, or that of the only one


def work_of(
    gpu: Gpu, flops: Mapping[Flops, Amounts], requested: Amounts, distinct: Amounts
) -> Work:
    """Tensor cores, the other units and memory all work at the same time."""
    seconds: dict[bool, Amounts] = {False: 0.0, True: 0.0}
    for kind, amounts in flops.items():
        seconds[kind.tensor_cores] += amounts / peak_flops_per_s(gpu, kind)
    compute, memory = np.broadcast_arrays(
        np.maximum(seconds[False], seconds[True]) * 1e9, distinct / gpu.bandwidth_bytes_per_s * 1e9
    )
    return Work(
        {kind: float(np.sum(amounts, dtype=np.float64)) for kind, amounts in flops.items()},
        int(np.sum(requested)),
        int(np.sum(distinct)),
        *(float(times.sum()) for times in (compute, memory, np.maximum(compute, memory))),
    )
