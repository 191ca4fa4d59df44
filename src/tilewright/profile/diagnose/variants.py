"""Studies each compiled Triton kernel: its resources, its lines, and a model of its launches."""

import collections
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tilewright import occupancy
from tilewright.compat.probe.library import WAIT_SITE
from tilewright.compat.triton.binary.facts import Binary
from tilewright.compat.triton.binary.pool import binary_of, expecting
from tilewright.compat.triton.binary.sass import instructions_in
from tilewright.ir.location import Frame, user_frames
from tilewright.ir.parse import parse_module
from tilewright.launch import Kernel, Scalar
from tilewright.profile import counting, registry
from tilewright.profile.count.counter import Counter, derive
from tilewright.profile.count.flops import Flops
from tilewright.profile.count.graph import UncountableError, reason_for
from tilewright.profile.count.tally import AtOp
from tilewright.profile.diagnose import replay
from tilewright.profile.diagnose.accesses import Pattern, patterns, sources
from tilewright.profile.diagnose.machine_code import Stretch, local_bytes, stretches_of
from tilewright.profile.diagnose.observations import Observations
from tilewright.profile.diagnose.waves import Model
from tilewright.profile.diagnosis import Access, Line, Variant
from tilewright.profile.rows import Row, total_of

MAX_COMPILED = 64  # the slowest
_MAX_STUDIED = 4  # sites of one kernel
_MAX_TURNS = 20_000_000

_Key = tuple[tuple[Frame, ...], str]  # an op's place, and "flops" or the kind of its access


@dataclass
class Study:
    """The launches of one site, and of the unsampled ones that it stands for."""

    site: int
    totals: list[int]  # its own, by their indices
    row: Row
    others: list[int] = field(default_factory=list)  # the totals that it stands for
    programs: int = 0
    counts: dict[_Key, float] | None = None  # of one launch
    patterns: list[Pattern] = field(default_factory=list)
    code: tuple[Stretch, ...] = ()
    lanes: int = 1
    is_even: bool = False
    model: Model | None = None


@dataclass(frozen=True)
class Studied:
    variant: Variant
    studies: list[Study]


def study_all(seen: Observations) -> list[Studied]:
    """The slowest first."""
    groups: dict[tuple[str, Kernel | None], dict[int, list[int]]] = {}
    for at, (total, row) in enumerate(zip(seen.totals, seen.rows, strict=True)):
        if row and total.site > WAIT_SITE:
            sites = groups.setdefault((row.name, registry.sites[total.site].compiled), {})
            sites.setdefault(total.site, []).append(at)
    kernels = [
        (kernel, [Study(site, totals, _total(seen, totals)) for site, totals in sites.items()])
        for (_, kernel), sites in groups.items()
    ]
    kernels.sort(key=lambda pair: -sum(each.row.time_ns for each in pair[1]))
    compiled = [] if seen.in_haste else [kernel for kernel, _ in kernels[:MAX_COMPILED] if kernel]
    with expecting(lambda: compiled):
        return [_study(seen, kernel, sites, kernel in compiled) for kernel, sites in kernels]


def _total(seen: Observations, totals: Iterable[int]) -> Row:
    rows = [row for at in totals if (row := seen.rows[at])]
    return total_of(rows, rows[0].name)


def _study(
    seen: Observations, kernel: Kernel | None, sites: list[Study], compiles: bool
) -> Studied:
    whole, first = (
        total_of([s.row for s in sites], sites[0].row.name),
        registry.sites[sites[0].site],
    )
    variant = Variant(name=whole.name, config="", count=whole.count, time_ns=whole.time_ns)
    if kernel is None:
        return Studied(replace(variant, notes=[first.failure]), [])
    options = ("num_warps", kernel.num_warps), ("num_stages", kernel.num_stages)
    config = ", ".join(f"{name}={value}" for name, value in (*kernel.constexprs, *options))
    variant = replace(variant, config=config)
    studies = _chosen(seen, sites)
    notes: list[str] = []
    binary = None
    try:
        if head := parse_module(kernel.ttir).entry.frames:
            variant = replace(variant, file=head[0].file, line=head[0].line)
        binary = _binary(seen, kernel, compiles)
    except Exception as error:
        notes.append(f"it was not compiled for study: {reason_for(error)}")
    programs = studies[0].programs if studies else math.prod(first.grid) if first.grid else None
    variant = _with_resources(seen, variant, kernel, binary, first.loaded, programs)
    if not studies:
        notes.append("its lines are unknown: its graph was captured in an earlier profile")
    elif compiles:
        notes += _count_lines(seen, kernel, studies, is_whole=len(studies) == len(sites))
        notes += _find_patterns(seen, kernel, binary, studies) if binary else []
        for study in studies if binary else ():
            study.model = _model(seen, kernel, variant, binary, study)  # type: ignore[arg-type]
        variant = replace(variant, lines=_lines(studies, whole))
    return Studied(replace(variant, notes=list(dict.fromkeys(notes))), studies)


def _binary(seen: Observations, kernel: Kernel, compiles: bool) -> Binary:
    if seen.in_haste:
        raise UncountableError("the script was ended by a signal")
    if not compiles:
        raise UncountableError(f"it is not among the {MAX_COMPILED} slowest")
    if kernel.target.is_amd or seen.gpu.vendor != "nvidia":
        raise UncountableError("only NVIDIA's code is read")
    if (binary := binary_of(kernel, assembled=True, listed=True)).error:
        raise UncountableError(binary.error)
    return binary


def _chosen(seen: Observations, sites: list[Study]) -> list[Study]:
    """The costliest of those that were sampled. Each of the others joins the nearest in size."""
    sampled = [each for each in sites if each.site in seen.samples]
    sampled.sort(key=lambda each: (bool(seen.samples[each.site].failure), -each.row.time_ns))
    usable = [each for each in sampled if not seen.samples[each.site].failure]
    chosen = (usable or sampled[:1])[:_MAX_STUDIED]

    def size(study: Study) -> float:
        return math.log1p((study.row.bytes or 0) / study.row.count)

    for study in chosen:
        study.programs = math.prod(seen.samples[study.site].grid)
    for other in (each for each in sites if chosen and not each.programs):
        min(chosen, key=lambda study: abs(size(study) - size(other))).others += other.totals
    return chosen


def _with_resources(
    seen: Observations,
    variant: Variant,
    kernel: Kernel,
    binary: Binary | None,
    loaded: tuple[int, int, int] | None,
    programs: int | None,
) -> Variant:
    variant = replace(variant, programs=programs)
    known = loaded or (binary and (binary.registers, binary.stack_bytes, binary.shared_bytes))
    if not known:
        return variant
    (registers, spill_bytes, shared_bytes), gpu = known, seen.gpu
    warps = binary.warps if binary else kernel.num_warps
    per_sm, limiter = occupancy.programs_per_sm(gpu, warps, registers, shared_bytes)
    waves = None
    if programs and per_sm:
        waves = programs * kernel.attributes.num_ctas / (per_sm * gpu.sm_count)
    return replace(
        variant,
        warps=warps,
        registers=registers,
        spill_bytes=spill_bytes,
        shared_bytes=shared_bytes,
        programs_per_sm=per_sm,
        occupancy=per_sm * warps / occupancy.most_warps(gpu),
        limiter=limiter,
        waves=waves,
        last_wave_idle=waves and math.ceil(waves) - waves,
    )


def _count_lines(
    seen: Observations, kernel: Kernel, studies: list[Study], *, is_whole: bool
) -> list[str]:
    try:
        counter = derive(kernel.ttir, by_op=True)
        for study in studies:
            study.counts = _counts(seen, kernel, counter, study.site)
    except Exception as error:
        for study in studies:
            study.counts = None
        return [f"the counts of its lines are unknown: {reason_for(error)}"]
    if counter.reads_memory or not is_whole:
        return ["its counts are shared out among its lines as in a sample of its launches"]
    return []


def _counts(seen: Observations, kernel: Kernel, counter: Counter, site: int) -> dict[_Key, float]:
    sample = seen.samples[site]
    inputs: list[Any] = [sample.values[at] for at in counter.inputs] if sample.values else []
    if counter.reads_memory or not sample.values:
        given = replay.arguments_of(kernel, sample)
        arguments = (given[at] for at in counter.inputs)
        inputs = [a.value if isinstance(a, Scalar) else getattr(a, "base", a) for a in arguments]
    if (amounts := counting.on_cpu(counter, inputs, sample.grid, _MAX_TURNS)) is None:
        raise UncountableError("it is too long to count on the CPU, or follows addresses")
    counts: dict[_Key, float] = collections.defaultdict(float)
    for column, amount in zip(counter.columns, amounts.tolist(), strict=True):
        assert isinstance(column, AtOp)
        what = "flops" if isinstance(column.column, Flops) else column.column.way
        counts[column.frames, what] += amount
    return counts


def _find_patterns(
    seen: Observations, kernel: Kernel, binary: Binary, studies: list[Study]
) -> list[str]:
    # Warps that are specialised run different code side by side.
    notes, code = [], instructions_in(binary.listing) if binary.warps == kernel.num_warps else []
    for study in studies:
        try:
            run = replay.replay(kernel, seen.samples[study.site])
            study.patterns, study.is_even = patterns(kernel, binary, run), run.is_even
            by_place = sources(kernel, run, study.patterns)
            study.code = stretches_of(code, by_place)
            ops = (each for found in by_place.values() for each in found)
            _, study.lanes = max(((op.executions, op.lanes) for op in ops), default=(0, 1))
        except Exception as error:
            notes.append(f"its vectors and sectors are unknown: {reason_for(error)}")
    return notes


def _model(
    seen: Observations, kernel: Kernel, variant: Variant, binary: Binary, study: Study
) -> Model | None:
    row = study.row
    if row.roofline_ns is None or not (variant.programs_per_sm and seen.gpu.peaks.bytes):
        return None
    live = [each for each in study.patterns if _is_counted(study, each)]
    blocks = study.programs * kernel.attributes.num_ctas
    spilled_bytes = binary.has_spills * (local_bytes(study.code) or 2 * binary.stack_bytes)
    return Model(
        gpu=seen.gpu,
        blocks=blocks,
        per_sm=variant.programs_per_sm,
        warps=binary.warps,
        stages=kernel.num_stages,
        compute_ns=(row.compute_ns or 0) / row.count,
        distinct_bytes=(row.distinct_bytes or 0) / row.count,
        has_dot='"tt.dot' in kernel.ttir,
        accesses=tuple(live),
        accessed_bytes=tuple(_accessed_bytes(study, live)),
        spilled_bytes=spilled_bytes * blocks * binary.warps * seen.gpu.warp_size,
        stack_bytes=binary.stack_bytes,
        code=study.code,
        lanes=study.lanes,
    )


def _is_counted(study: Study, pattern: Pattern) -> bool:
    """A load whose value is unused is not."""
    return study.counts is None or bool(study.counts.get((pattern.frames, pattern.kind)))


def _accessed_bytes(study: Study, live: Sequence[Pattern]) -> Iterable[float]:
    """The sampled programs say how the ops of one place share its exact count."""
    sampled: dict[_Key, float] = collections.defaultdict(float)
    for each in live:
        sampled[each.frames, each.kind] += each.executions * each.live_bytes
    for each in live:
        key = each.frames, each.kind
        scale = study.counts[key] / sampled[key] if study.counts else study.programs
        yield each.executions * each.live_bytes * scale


def _lines(studies: list[Study], whole: Row) -> list[Line]:
    """Their counts add up to those of the row."""
    amounts: dict[_Key, float] = collections.defaultdict(float)
    for study in studies:
        for key, amount in (study.counts or {}).items():
            amounts[key] += amount * study.row.count
    flops = sum(amount for (_, what), amount in amounts.items() if what == "flops")
    size_bytes = sum(amounts.values()) - flops
    for key in amounts:
        known, part = (whole.flops, flops) if key[1] == "flops" else (whole.bytes, size_bytes)
        amounts[key] *= known / part if known and part and known != part else 1
    found: dict[_Key, list[Pattern]] = {}
    for study in reversed(studies):  # so that the costliest has the last word
        own = collections.defaultdict(list)
        for each in (each for each in study.patterns if _is_counted(study, each)):
            own[each.frames, each.kind].append(each)
        found |= own
    by_line: dict[Frame, list[_Key]] = collections.defaultdict(list)
    for key in dict.fromkeys([*found, *(key for key, amount in amounts.items() if amount)]):
        if key[0]:
            by_line[line_of(key[0])].append(key)
    lines = []
    for at, keys in sorted(by_line.items(), key=lambda item: (item[0].file, item[0].line)):
        accesses = [
            _access(key[1], round(amounts[key]) if amounts else None, found.get(key, []))
            for key in keys
            if key[1] != "flops"
        ]
        own_flops = sum((amounts[key] for key in keys if key[1] == "flops"), 0.0)
        own_bytes = sum(each.bytes or 0 for each in accesses)
        counts: dict[str, Any] = {"flops": own_flops, "bytes": own_bytes}
        counts = counts if amounts else dict.fromkeys(counts)
        lines.append(Line(file=at.file, line=at.line, accesses=accesses, **counts))
    return lines


def line_of(frames: Sequence[Frame]) -> Frame:
    own = user_frames(frames)[0]
    return Frame(own.file, own.line)


def _access(kind: str, size_bytes: int | None, copies: list[Pattern]) -> Access:
    """The copies that unrolling makes are pooled, and the one that wastes the most says why."""
    worst = min(copies, key=lambda p: (p.sector_use or 2, p.vector_bytes or 0), default=None)
    use, sectors = worst.sector_use if worst else None, None
    if requested := [each for each in copies if each.sectors_per_byte and each.sector_use]:
        moved = np.array([each.executions * each.live_bytes for each in requested])
        asked = moved * [each.sectors_per_byte for each in requested]
        if len(requested) > 1:
            use = float(asked @ [each.sector_use for each in requested] / asked.sum())
        sectors = None if size_bytes is None else round(size_bytes * asked.sum() / moved.sum())
    return Access(
        kind=kind,
        tensor=worst.tensor if worst else None,
        bytes=size_bytes,
        vector_bytes=worst.vector_bytes if worst else None,
        sector_use=use,
        sectors=sectors,
        reason=worst.reason if worst else "unknown",
        explanation=worst.explanation if worst else "no sampled program was seen to make it",
    )
