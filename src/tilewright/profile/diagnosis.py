"""Why a step takes as long as it does, as data. None stands for what is unknown."""

from dataclasses import dataclass, field
from typing import Any

# The parts of a step: the field of each, by the name that `Step.bound` gives it.
PARTS = {
    "gpu": "gpu_ns",
    "launches": "launches_ns",
    "waits": "waits_ns",
    "host": "host_ns",
    "compiling": "compiling_ns",
    "autotuning": "autotuning_ns",
}


@dataclass(frozen=True, kw_only=True)
class Wait:
    """The calls of one line that make the host wait for the GPU."""

    file: str | None
    line: int | None
    what: str
    count: int
    waited_ns: int  # by the host
    idle_ns: int  # what they add to the step if no other line waits


@dataclass(frozen=True, kw_only=True)
class Step:
    """From the first launch to the end of the last kernel. The parts add up to `time_ns`."""

    time_ns: int
    gpu_ns: int  # some kernel is running. In all the others, none is
    launches_ns: int  # the host has not yet made the next launch
    waits_ns: int  # likewise, but only because it waited for the GPU before
    host_ns: int  # the host spends over a millisecond on something else
    compiling_ns: int
    autotuning_ns: int  # with its trials and compiles
    bound: str  # the largest part
    steady_bound: str  # the largest but for compiling and autotuning
    waits: list[Wait]  # the costliest first
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Access:
    kind: str  # "load", "store" or "atomic"
    tensor: str | None
    bytes: int | None
    vector_bytes: int | None  # that one instruction of one thread moves
    sector_use: float | None  # the share that a warp's request uses of its 32-byte sectors
    sectors: int | None = None  # that all requests ask for. TMA makes none
    # Why it is narrower than 16 bytes: "stride", "gather", "mask", "hint", "alignment", "tile",
    # "layout" or "atomic". Or "tma", "scalar", "unknown", and "" for a whole vector.
    reason: str
    explanation: str


@dataclass(frozen=True, kw_only=True)
class Line:
    file: str
    line: int
    flops: float | None
    bytes: int | None
    accesses: list[Access]


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The launches of one compiled kernel. The grid and the waves are those of the costliest."""

    name: str
    config: str  # its constexprs and options
    file: str | None = None  # of its `def`
    line: int | None = None
    count: int
    time_ns: int
    warps: int | None = None
    registers: int | None = None  # of a thread
    spill_bytes: int | None = None  # a thread's local memory
    shared_bytes: int | None = None
    programs_per_sm: int | None = None
    occupancy: float | None = None  # the share of an SM's warps that those are
    limiter: str | None = None  # "registers", "shared memory", "warps" or "blocks"
    programs: int | None = None
    waves: float | None = None
    last_wave_idle: float | None = None  # the share of its places that no program takes
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # why something is unknown, or estimated


@dataclass(frozen=True, kw_only=True)
class Cause:
    argument: str  # or an option
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Compile:
    kind: str  # "compile" for a kernel's first, "recompile" or "autotune"
    kernel: str
    file: str | None  # of the launch
    line: int | None
    time_ns: int
    configs: int  # that an autotuner tried
    causes: list[Cause]  # against the most similar earlier one


@dataclass(frozen=True, kw_only=True)
class Advice:
    kind: str
    message: str
    file: str
    line: int
    saves_ns: int  # of the step, if nothing else changes
    kernel: str | None = None


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """When the host submitted each piece of work and when it ran, without compiles and trials."""

    names: list[str]
    # Arrays, with an item for each piece.
    name: Any  # an index into `names`
    submitted_ns: Any
    start_ns: Any
    end_ns: Any
    waits: Any  # whether the host waits for its end


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """An empty one is that of a file which has none."""

    step: Step | None = None
    advice: list[Advice] = field(default_factory=list)  # the largest saving first
    variants: list[Variant] = field(default_factory=list)  # the slowest first
    compiles: list[Compile] = field(default_factory=list)  # in their order
    sources: dict[str, dict[str, str]] = field(default_factory=dict)  # by file and line number
    undiagnosed: str = ""  # why all of that is missing, if it should not be
    schedule: Schedule | None = field(default=None, compare=False)  # JSON does not keep it
