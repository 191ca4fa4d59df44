"""A model of one Triton launch. A wave lasts as long as its SMs, its memory or its latency need."""

import math
from dataclasses import dataclass, replace

from tilewright.hardware import Gpu
from tilewright.occupancy import SCHEDULERS
from tilewright.profile.diagnose import costs
from tilewright.profile.diagnose.accesses import LINE_BYTES, Pattern
from tilewright.trace.records import SECTOR_BYTES

_L1_BYTES = 128 << 10  # what stays in an SM's cache, beside its shared memory
_SPILL_CACHE_BYTES = 64 << 10  # the part of that which spilled registers can count on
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
    loads_in_flight: float  # of one thread, in a loop
    split: float = 1  # into how many blocks each of the real ones is cut
    are_merged: bool = False  # into so few that starting them takes no time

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
            access = replace(access, sector_use=1.0, program_use=1.0, line_use=1.0)
            return replace(access, lines_per_byte=lines_per_byte, vector_bytes=16)

        return replace(self, accesses=tuple(ideal(a) if a in mended else a for a in self.accesses))

    def _stalls(self, access: Pattern) -> bool:
        is_narrow = (access.vector_bytes or _LEAST_COPY_BYTES) < _LEAST_COPY_BYTES
        return self.has_dot and is_narrow and access.kind == "load"

    def _wave_ns(self, running: int, blocks: int) -> float:
        if not running:
            return 0.0
        gpu, on_one_sm = self.gpu, math.ceil(running / self.gpu.sm_count)
        cycle_ns = 1e6 / gpu.clock_khz
        stacks_bytes = self.stack_bytes * self.warps * gpu.warp_size * on_one_sm
        stays = stacks_bytes <= _SPILL_CACHE_BYTES
        spill_rate = costs.L1_BYTES_PER_CYCLE if stays else costs.SPILLED_BYTES_PER_CYCLE
        idle_schedulers = max(SCHEDULERS / (on_one_sm * self.warps), 1)
        compute_ns = self.compute_ns / costs.COMPUTE_EFFICIENCY * gpu.sm_count * idle_schedulers
        pairs = list(zip(self.accesses, self.accessed_bytes, strict=True))
        narrow_loads = sum(
            size_bytes / (access.vector_bytes or 1) / gpu.warp_size
            for access, size_bytes in pairs
            if self._stalls(access)
        )
        cycles = self.spilled_bytes / spill_rate + max(
            compute_ns / cycle_ns + narrow_loads * costs.NARROW_OPERAND_CYCLES,
            sum(access.lines_per_byte * size_bytes for access, size_bytes in pairs),
            sum(_l2_cycles(*each) for each in pairs)
            or self.distinct_bytes / costs.L2_BYTES_PER_CYCLE,
            0 if self.are_merged else blocks * costs.PROGRAM_START_CYCLES,
        )
        moved_bytes = self.distinct_bytes + sum(_wasted_bytes(*each) for each in pairs)
        fits_l2 = moved_bytes <= gpu.l2_bytes / 2
        if stacks_bytes * min(running, gpu.sm_count) > gpu.l2_bytes / 2:
            moved_bytes += self.spilled_bytes
        memory_ns = moved_bytes / (gpu.bandwidth_bytes_per_s * costs.MEMORY_EFFICIENCY / 1e9)
        trip_ns = costs.L2_LATENCY_NS if fits_l2 else costs.MEMORY_LATENCY_NS
        return max(
            cycles * cycle_ns / blocks * on_one_sm,
            memory_ns / blocks * running,
            self.round_trips / self.split * trip_ns,
        )

    @property
    def round_trips(self) -> float:
        """How often a program waits for memory, one time after another."""
        loads = [each for each in self.accesses if each.kind == "load" and each.vector_bytes]
        threads = self.warps * self.gpu.warp_size
        in_a_turn = sum(
            math.ceil(each.live_bytes / threads / (each.vector_bytes or 1))
            for each in loads
            if each.executions > 1 and not each.prefetch_turns
        )
        unrolled = max(self.loads_in_flight / in_a_turn, 1) if in_a_turn else 1
        return max(
            (
                max(
                    each.executions
                    / (1 + each.prefetch_turns if each.prefetch_turns else unrolled),
                    1,
                )
                for each in loads
                if each.tensor_bytes > _L1_BYTES
            ),
            default=0.0,
        )


def _l2_cycles(access: Pattern, size_bytes: float) -> float:
    """For which the access occupies its SM's path to L2. Every store takes it, unmerged."""
    lines, use = access.lines_per_byte * size_bytes, access.sector_use or 1
    if access.kind != "load" and use < 1:
        return lines * costs.PARTIAL_STORE_CYCLES + size_bytes / use / SECTOR_BYTES
    if access.kind == "load" and access.tensor_bytes <= _L1_BYTES:
        return 0.0
    misses = lines * min(use / access.program_use, 1)
    sectors_cycles = size_bytes / access.program_use / costs.L2_BYTES_PER_CYCLE
    return max(misses * costs.L2_REQUEST_CYCLES, sectors_cycles)


def _wasted_bytes(access: Pattern, size_bytes: float) -> float:
    """What crosses the memory bus unused. A sector that is written in part is read first."""
    if access.program_use == 1 or access.line_use == 1 or access.tensor_bytes <= _L1_BYTES:
        return 0.0
    moved = 1 / access.line_use if access.kind == "load" else 2 / access.program_use
    return size_bytes * (moved - 1)
