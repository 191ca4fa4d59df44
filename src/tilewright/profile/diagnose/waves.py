"""A model of one Triton launch. A wave takes what one program or the busiest unit needs."""

import functools
import math
from dataclasses import dataclass, replace

from tilewright.hardware import Gpu
from tilewright.occupancy import SCHEDULERS
from tilewright.profile.diagnose import costs
from tilewright.profile.diagnose.accesses import LINE_BYTES, VECTOR_BYTES, WORD_BYTES, Pattern
from tilewright.profile.diagnose.machine_code import Stretch, with_wider_accesses
from tilewright.profile.diagnose.program import Lone, Traffic, time_alone
from tilewright.trace.records import SECTOR_BYTES

_L1_BYTES = 128 << 10  # what stays in an SM's cache, beside its shared memory
_SPILL_CACHE_BYTES = 64 << 10  # the part of that which spilled registers can count on
_FETCHED_BYTES = 64  # from memory at a time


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
    code: tuple[Stretch, ...]  # empty if it cannot be read
    lanes: int  # of one thread, in the largest tile of the ops that run the most
    split: float = 1  # into how many blocks each of the real ones is cut
    are_merged: bool = False  # into so few that starting them takes no time

    def time_ns(self, *, ragged: bool = True) -> float:
        """Unless `ragged`, all SMs get equal shares of the work."""
        blocks, places = round(self.blocks * self.split), self.per_sm * self.gpu.sm_count
        whole, rest = divmod(blocks, places)
        waves_ns = whole * self._wave_ns(places, blocks) + self._wave_ns(rest, blocks)
        if not ragged:
            running = min(places, blocks - blocks % self.gpu.sm_count) or blocks
            waves_ns = min(waves_ns, blocks / running * self._wave_ns(running, blocks))
        return costs.LEAST_KERNEL_NS + waves_ns

    @property
    def starting_ns(self) -> float:
        """That an SM takes to start all of its programs."""
        return self.blocks / self.gpu.sm_count * costs.PROGRAM_START_CYCLES * self._cycle_ns

    def with_whole_vectors(self, mended: list[Pattern]) -> "Model":
        def ideal(access: Pattern) -> Pattern:
            lines_per_byte = min(access.lines_per_byte, 1 / LINE_BYTES)
            # A narrower load cannot be copied to shared memory ahead of its use.
            is_copied = (access.vector_bytes or WORD_BYTES) >= WORD_BYTES
            if self.has_dot and access.kind == "load" and not is_copied:
                access = replace(access, prefetch_turns=max(self.stages - 1, 0))
            access = replace(access, sector_use=1.0, program_use=1.0, line_use=1.0)
            access = replace(access, lines_per_byte=lines_per_byte, revisited_bytes=0)
            return replace(access, passes_per_byte=lines_per_byte, vector_bytes=VECTOR_BYTES)

        factors = {
            each.place: min(VECTOR_BYTES, each.thread_bytes) // (each.vector_bytes or VECTOR_BYTES)
            for each in mended
        }
        accesses = tuple(ideal(each) if each in mended else each for each in self.accesses)
        return replace(self, accesses=accesses, code=with_wider_accesses(self.code, factors))

    @property
    def most_parts(self) -> float:
        """That a program can be cut into, by its walk through memory or by its loop's lanes."""
        walks = (each.executions for each in self.accesses if each.tensor_bytes > _L1_BYTES)
        turns = max((each.executions for each in self.code), default=1)
        return max(min(turns, self.lanes), *walks, 1)

    def _wave_ns(self, running: int, blocks: int) -> float:
        if not running:
            return 0.0
        gpu, on_one_sm = self.gpu, math.ceil(running / self.gpu.sm_count)
        stacks_bytes = self.stack_bytes * self.warps * gpu.warp_size * on_one_sm
        stays = stacks_bytes <= _SPILL_CACHE_BYTES
        spill_rate = costs.L1_BYTES_PER_CYCLE if stays else costs.SPILLED_BYTES_PER_CYCLE
        moved_bytes = self.distinct_bytes + sum(_wasted_bytes(*each) for each in self._traffic)
        if stacks_bytes * min(running, gpu.sm_count) > gpu.l2_bytes / 2:
            moved_bytes += self.spilled_bytes
        memory_ns = moved_bytes / (gpu.bandwidth_bytes_per_s * costs.MEMORY_EFFICIENCY / 1e9)
        # In cycles: how long a group keeps the busiest unit of its SM, and how long it takes alone.
        spills = self.spilled_bytes / spill_rate / blocks / self._groups
        own = spills + self._busy_cycles / self.split
        alone = max(spills + self._lone.time / self.split, own)
        crowded = max(own * self._groups * on_one_sm, memory_ns / self._cycle_ns / blocks * running)
        # While one group waits others work, but not always: they do not take turns perfectly.
        cycles = own + math.hypot(alone - own, crowded - own)
        starts = 0 if self.are_merged else costs.PROGRAM_START_CYCLES * on_one_sm
        return max(cycles, starts) * self._cycle_ns

    @property
    def _groups(self) -> float:
        """Of a program. A group has a warp on each scheduler, and soon drifts from the others."""
        return max(self.warps / SCHEDULERS, 1)

    @property
    def _cycle_ns(self) -> float:
        return 1e6 / self.gpu.clock_khz

    @functools.cached_property
    def _traffic(self) -> list[tuple[Pattern, float]]:
        """What a turn has fetched is of use to a later one only if a cache has kept it."""
        running = min(self.blocks, self.per_sm * self.gpu.sm_count)
        on_one_sm = math.ceil(running / self.gpu.sm_count)
        turns = {each.place: s.executions for s in self.code for each in s.instructions}

        def evicted(access: Pattern) -> Pattern:
            # The turns that ptxas has unrolled load together, and may leave nothing for later.
            unrolled = access.executions / turns.get(access.place, access.executions)
            if access.kind == "load" and access.turn_use * unrolled >= 1:
                access = replace(access, revisited_bytes=0)
            if access.revisited_bytes * on_one_sm > _L1_BYTES:
                access = replace(access, program_use=access.turn_use)
            if access.revisited_bytes * running > self.gpu.l2_bytes / 2:
                access = replace(access, line_use=access.turn_use * SECTOR_BYTES / _FETCHED_BYTES)
            # Whole vectors that are copied to shared memory pass L1 by.
            if access.held_bytes * on_one_sm > _L1_BYTES or access.prefetch_turns:
                access = replace(access, fresh=1.0)
            return access

        return list(zip(map(evicted, self.accesses), self.accessed_bytes, strict=True))

    @property
    def _compute_cycles(self) -> float:
        """Of a group, if it could use the whole of an SM."""
        share_ns = self.compute_ns * self.gpu.sm_count / self.blocks / self._groups
        return share_ns / self._cycle_ns / costs.COMPUTE_EFFICIENCY

    @functools.cached_property
    def _busy_cycles(self) -> float:
        reads = sum(_l2_cycles(*each) for each in self._traffic if each[0].kind == "load")
        writes = sum(_l2_cycles(*each) for each in self._traffic if each[0].kind != "load")
        l2 = max(reads, writes) + min(reads, writes) * costs.L2_OTHER_WAY
        l1 = sum(_l1_cycles(*each) for each in self._traffic)
        memory = max(l1, l2 or self.distinct_bytes / costs.L2_BYTES_PER_CYCLE)
        return max(self._lone.busy, self._compute_cycles, memory / self.blocks / self._groups)

    @functools.cached_property
    def _lone(self) -> Lone:
        fits_l2 = self.distinct_bytes <= self.gpu.l2_bytes / 2
        trip = (costs.L2_LATENCY_NS if fits_l2 else costs.MEMORY_LATENCY_NS) / self._cycle_ns
        found: dict[str, Traffic] = {}
        for access, size_bytes in self._traffic:
            # A sector stays in L1 for the instructions that read the rest of it.
            instructions = max(access.thread_bytes / (access.vector_bytes or 1), 1)
            misses = min(access.live_bytes / access.program_use / SECTOR_BYTES / instructions, 1)
            misses *= access.fresh
            latency = max(trip * misses * (access.tensor_bytes > _L1_BYTES), costs.RESULT_CYCLES)
            cycles = max(_l2_cycles(access, size_bytes), _l1_cycles(access, size_bytes))
            earlier = found[access.place].transfer if access.place in found else 0
            transfer = earlier + cycles / self.blocks / self._groups
            found[access.place] = Traffic(
                access.place, latency, transfer, bool(access.prefetch_turns)
            )
        warps = min(self.warps, SCHEDULERS)
        compute = self._compute_cycles * SCHEDULERS / warps
        if self.code:
            return time_alone(self.code, warps, compute, tuple(found.values()))
        waits = [
            found[each.place].latency * max(each.executions / max(each.prefetch_turns, 1), 1)
            for each in self.accesses
            if each.kind == "load" and each.vector_bytes
        ]
        return Lone(max([compute, *waits]), 0)


def _l1_cycles(access: Pattern, size_bytes: float) -> float:
    if access.kind != "load":
        return access.lines_per_byte * size_bytes
    return size_bytes * max(
        access.lines_per_byte / costs.L1_LINES_PER_CYCLE, access.passes_per_byte
    )


def _l2_cycles(access: Pattern, size_bytes: float) -> float:
    """For which the access occupies its SM's path to L2. Every store takes it, unmerged."""
    lines, use = access.lines_per_byte * size_bytes, access.sector_use or 1
    if access.kind != "load" and use < 1:
        sectors = size_bytes / use / SECTOR_BYTES
        is_narrow = (access.vector_bytes or WORD_BYTES) < WORD_BYTES
        each = costs.NARROW_SECTOR_CYCLES if is_narrow else costs.PARTIAL_SECTOR_CYCLES
        return max(lines * costs.PARTIAL_LINE_CYCLES, sectors * each)
    if access.kind == "load" and access.tensor_bytes <= _L1_BYTES:
        return 0.0
    misses = lines * min(use / access.program_use, 1)
    sectors_cycles = size_bytes / access.program_use / costs.L2_BYTES_PER_CYCLE
    return max(misses * costs.L2_REQUEST_CYCLES, sectors_cycles) * access.fresh


def _wasted_bytes(access: Pattern, size_bytes: float) -> float:
    """What crosses the memory bus unused. A sector that is written in part is read first."""
    if access.program_use == 1 or access.line_use == 1 or access.tensor_bytes <= _L1_BYTES:
        return 0.0
    moved = 1 / access.line_use if access.kind == "load" else 2 / access.program_use
    if access.kind != "load" and access.revisited_bytes:
        moved = 2 / access.line_use
    return size_bytes * access.fresh * (moved - 1)
