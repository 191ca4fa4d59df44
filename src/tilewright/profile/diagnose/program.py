"""Times a group of warps that has an SM to itself, by issuing their machine code in order."""

import collections
import functools
from dataclasses import dataclass

from tilewright.compat.triton.binary.sass import NO_BARRIER, Instruction
from tilewright.occupancy import SCHEDULERS
from tilewright.profile.diagnose import costs
from tilewright.profile.diagnose.machine_code import GLOBAL_ACCESSES, LOCAL_ACCESSES, Stretch

_WARM_TURNS, _TIMED_TURNS = 3, 2
_PIPES = {
    name: pipe
    for pipe, names in {
        "alu": "F2FP FMNMX FSEL FSETP HMNMX2 I2FP IADD3 IMNMX ISETP LEA LOP3 PRMT SEL SHF VIMNMX",
        "multiplier": "IMAD",
        "special": "F2F F2I FLO FRND I2F MUFU POPC",
        "double": "DADD DFMA DMUL DSETP",
        "shared": "ATOMS LDS LDSM SHFL STS STSM",
        "tensor": "DMMA HMMA IMMA QMMA",
        "warpgroup": "HGMMA IGMMA QGMMA",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Traffic:
    """Of one global access op, in cycles."""

    place: str
    latency: float
    transfer: float  # of all its executions in one group, on the SM's path to L2
    is_prefetched: bool  # for a later turn of its loop


@dataclass(frozen=True)
class Lone:
    """In cycles. Spills are left out."""

    time: float
    busy: float  # of the unit of the SM that has the most to do, memory's aside


@functools.lru_cache(maxsize=8)  # most changes to a model leave this as it was
def time_alone(
    code: tuple[Stretch, ...], warps: int, tensor_cycles: float, accesses: tuple[Traffic, ...]
) -> Lone:
    """Each warp has a scheduler. They are taken to keep in step, so one stands for all."""
    traffic = {each.place: each for each in accesses}
    counts: dict[str, float] = collections.defaultdict(float)  # by pipe, and by access
    for stretch in code:
        for each in stretch.instructions:
            key = each.place if each.name in GLOBAL_ACCESSES else _PIPES.get(each.name, "")
            counts[key] += stretch.executions
    product_cycles = tensor_cycles / (counts["tensor"] + counts["warpgroup"] or 1)
    prefetched = {place for place, each in traffic.items() if each.is_prefetched}

    @functools.cache
    def cost_of(name: str, place: str, size_bytes: int) -> tuple[str, float, float]:
        """The unit that it needs, for how long, and how much later its result comes."""
        if name in GLOBAL_ACCESSES and place in traffic:
            return "memory", traffic[place].transfer / counts[place], traffic[place].latency
        pipe = _PIPES.get(name, "")
        if pipe == "shared":
            return pipe, warps * max(size_bytes / 4, 1), costs.RESULT_CYCLES
        if pipe == "multiplier" and size_bytes > 4:
            return pipe, costs.WIDE_PRODUCT_CYCLES, costs.RESULT_CYCLES
        if pipe in ("tensor", "warpgroup"):
            return pipe, product_cycles, costs.RESULT_CYCLES
        return pipe, costs.PIPE_CYCLES.get(pipe, 0), costs.RESULT_CYCLES

    now = time = 0.0
    free, busy = (collections.defaultdict[str, float](float) for _ in range(2))
    barriers, copied = [0.0] * NO_BARRIER, 0.0
    groups: dict[str, list[float]] = {"DEPBAR": [], "WARPGROUP": []}  # when each ends

    def issue(each: Instruction) -> None:
        nonlocal now, copied
        if each.waits:
            now = max(now, *(end for bit, end in enumerate(barriers) if each.waits >> bit & 1))
        if each.pending >= 0 and len(ends := groups.get(each.name, [])) > each.pending:
            now = max(now, ends[-1 - each.pending])
        unit, cycles, latency = cost_of(each.name, each.place, each.size_bytes)
        if unit not in ("", "memory", "shared", "warpgroup"):  # those have queues
            now = max(now, free[unit])
        free[unit] = max(now, free[unit]) + cycles
        end = free[unit] + latency
        if each.name == "LDGSTS":
            copied = max(copied, end)
        elif each.name == "LDGDEPBAR":
            groups["DEPBAR"].append(copied)
        elif each.written != NO_BARRIER and each.place not in prefetched:
            barriers[each.written] = max(barriers[each.written], end)
        if each.ends_a_group:
            groups["WARPGROUP"].append(end)
        if each.name == "BAR":
            now = max(now, free["shared"]) + costs.BARRIER_CYCLES
        now += max(each.stall_cycles, 1)

    for stretch in code:
        kept = [each for each in stretch.instructions if each.name not in LOCAL_ACCESSES]
        turns = _TIMED_TURNS if stretch.is_loop else 1
        for each in kept * (_WARM_TURNS * stretch.is_loop):
            issue(each)
        start = now
        for each in kept * turns:
            issue(each)
        time += (now - start) / turns * stretch.executions
        busy["issue"] += len(kept) * stretch.executions * warps / SCHEDULERS
        for each in kept:
            unit, cycles, _ = cost_of(each.name, each.place, each.size_bytes)
            # With fewer warps than schedulers, other programs can use the rest.
            share = 1 if unit == "shared" else warps / SCHEDULERS
            if unit == "memory":  # only its instruction, for which it competes with shared memory
                unit, cycles, share = "shared", warps * costs.ACCESS_CYCLES, 1
            busy[unit] += cycles * share * stretch.executions
    return Lone(time, max(busy.values(), default=0))
