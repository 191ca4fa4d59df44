"""A model of one Triton launch. A wave lasts as long as its SMs, its memory or its latency need."""

import math
from dataclasses import dataclass, replace

from tilewright.hardware import Gpu
from tilewright.occupancy import SCHEDULERS
from tilewright.profile.diagnose import costs
from tilewright.profile.diagnose.accesses import LINE_BYTES, Pattern

_L1_BYTES = 128 << 10  # what stays in an SM's cache, beside its shared memory
_LEAST_COPY_BYTES = 4  # a narrower load cannot be copied to shared memory ahead of its use


@dataclass(frozen=True, kw_only=True)
class Model:
    """Amounts are those of the whole launch."""

    gpu: Gpu
    blocks: int
    per_sm: int
    warps: int
    stages: int
    compute_ns: float  # at the peak rate
    distinct_bytes: float
    has_dot: bool
    accesses: tuple[Pattern, ...]
    accessed_bytes: tuple[float, ...]  # for each of those
    spilled_bytes: float  # stored and loaded again
    stack_bytes: int  # of one thread
    split: float = 1  # into how many blocks each of the real ones is cut

    def time_ns(self, *, ragged: bool = True) -> float:
        """Unless `ragged`, all SMs get equal shares of the work."""
        blocks, places = round(self.blocks * self.split), self.per_sm * self.gpu.sm_count
        whole, rest = divmod(blocks, places)
        if ragged:
            waves_ns = whole * self._wave_ns(places, blocks) + self._wave_ns(rest, blocks)
        else:
            running = min(places, blocks - blocks % self.gpu.sm_count) or blocks
            waves_ns = blocks / running * self._wave_ns(running, blocks)
        return costs.LEAST_KERNEL_NS + waves_ns

    def with_whole_vectors(self, mended: list[Pattern]) -> "Model":
        def ideal(access: Pattern) -> Pattern:
            lines_per_byte = min(access.lines_per_byte, 1 / LINE_BYTES)
            if self._stalls(access):
                access = replace(access, prefetch_turns=max(self.stages - 1, 0))
            return replace(access, program_use=1.0, lines_per_byte=lines_per_byte, vector_bytes=16)

        return replace(self, accesses=tuple(ideal(a) if a in mended else a for a in self.accesses))

    def _stalls(self, access: Pattern) -> bool:
        is_narrow = (access.vector_bytes or _LEAST_COPY_BYTES) < _LEAST_COPY_BYTES
        return self.has_dot and is_narrow and access.kind == "load"

    def _wave_ns(self, running: int, blocks: int) -> float:
        if not running:
            return 0.0
        gpu, on_one_sm = self.gpu, math.ceil(running / self.gpu.sm_count)
        cycle_ns, rate = (
            1e6 / gpu.clock_khz,
            gpu.bandwidth_bytes_per_s * costs.MEMORY_EFFICIENCY / 1e9,
        )
        moved_bytes = self.distinct_bytes + self._wasted_bytes()
        stays = self.stack_bytes * self.warps * gpu.warp_size * on_one_sm <= _L1_BYTES
        idle_schedulers = max(SCHEDULERS / (on_one_sm * self.warps), 1)
        compute_ns = self.compute_ns / costs.COMPUTE_EFFICIENCY * gpu.sm_count * idle_schedulers
        lines = stalled_lines = 0.0
        for access, size_bytes in zip(self.accesses, self.accessed_bytes, strict=True):
            lines += access.lines_per_byte * size_bytes
            if self._stalls(access):
                stalled_lines += access.lines_per_byte * size_bytes
        spill_ns = self.spilled_bytes / costs.L1_BYTES_PER_CYCLE * cycle_ns
        sm_ns = max(
            compute_ns + stalled_lines * cycle_ns + spill_ns,
            lines * cycle_ns + spill_ns,
            moved_bytes / costs.L2_BYTES_PER_CYCLE * cycle_ns,
        )
        memory_ns = (moved_bytes + (0 if stays else self.spilled_bytes)) / rate
        latency_ns = self.round_trips / self.split * costs.MEMORY_LATENCY_NS
        return max(sm_ns / blocks * on_one_sm, memory_ns / blocks * running, latency_ns)

    @property
    def round_trips(self) -> float:
        """How often a program waits for memory, one time after another."""
        return max(
            (
                access.executions / (1 + access.prefetch_turns)
                for access in self.accesses
                if access.kind == "load" and access.vector_bytes and access.tensor_bytes > _L1_BYTES
            ),
            default=0.0,
        )

    def _wasted_bytes(self) -> float:
        """The unused parts of sectors. A tensor that fits an SM's cache comes to it only once."""
        wasted = 0.0
        for access, size_bytes in zip(self.accesses, self.accessed_bytes, strict=True):
            unused = size_bytes * (1 / access.program_use - 1)
            is_cached = access.kind == "load" and access.tensor_bytes <= _L1_BYTES
            wasted += min(unused, access.tensor_bytes * self.gpu.sm_count) if is_cached else unused
        return wasted
