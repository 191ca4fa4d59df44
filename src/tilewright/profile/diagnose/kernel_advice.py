"""Advice for a Triton kernel: each piece is a change to its model that shortens it."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright import occupancy
from tilewright.findings.render import plural
from tilewright.ir.location import Frame
from tilewright.profile.diagnose.accesses import Pattern
from tilewright.profile.diagnose.observations import Observations
from tilewright.profile.diagnose.step import Timing
from tilewright.profile.diagnose.variants import Studied, Study, line_of
from tilewright.profile.diagnose.waves import Model
from tilewright.profile.diagnosis import Advice, Variant
from tilewright.profile.report import wording as say

_OF_A_LAUNCH, _OF_THE_GPU, _LEAST_NS = 0.2, 0.02, 2000  # the least savings that are worth saying
_POOR_SECTORS, _LOW_OCCUPANCY = 0.5, 0.5
_LEAST_STAGES = 2
_CURES = {
    "registers": "{registers} registers a thread allow only that: use smaller tiles, or `maxnreg`",
    "shared memory": "{shared} of shared memory a program allows only that: use smaller tiles, or "
    "fewer stages",
    "blocks": "an SM holds no more programs than that: give each more warps and a larger tile",
}
_CUT = 4  # parts into which the programs of a ragged wave are taken to be cut
_CUTS = {  # by whether the kernel has a dot
    False: "cut its work into more programs",
    True: "share each program's loop among several, as split-k does (smaller tiles load more)",
}


@dataclass(frozen=True)
class _Cure:
    kind: str
    at: Frame | None  # None is the line of the launch
    message: str
    time_ns: float  # of one launch afterwards


def advise(seen: Observations, timing: Timing, studied: Sequence[Studied]) -> Iterator[Advice]:
    queue = timing.queue
    spent_ns = np.bincount(queue.total, queue.gpu_ns, len(seen.totals))
    # By kind, line and kernel: the cure, and the share that it saves of each total.
    found: dict[tuple[str, Frame, str], tuple[_Cure, dict[int, float]]] = {}
    for each, study in ((kernel, site) for kernel in studied for site in kernel.studies):
        for cure in _cures(each.variant, study) if study.model else ():
            share, at = _saved_share(seen, study, cure), cure.at
            if at is None and study.row.file and study.row.line:
                at = Frame(study.row.file, study.row.line)
            # Waves and grids are of one size, and say nothing of launches of another.
            totals = study.totals + study.others * (cure.kind not in ("ragged-wave", "small-grid"))
            if share and at:
                shares = found.setdefault((cure.kind, at, each.variant.name), (cure, {}))[1]
                shares |= dict.fromkeys(totals, share)
    for (kind, at, name), (cure, shares) in found.items():
        by_total = np.zeros(len(seen.totals))
        by_total[list(shares)] = list(shares.values())
        gpu_ns = float(by_total @ spent_ns)
        if gpu_ns < _OF_THE_GPU * spent_ns.sum():
            continue
        cured = replace(queue, gpu_ns=queue.gpu_ns * (1 - by_total[queue.total]))
        saves_ns, message = queue.time_ns() - cured.time_ns(), cure.message
        if saves_ns < gpu_ns / 2:
            # Whoever waits for a launch gains that much.
            saves_ns = max(saves_ns, float((queue.gpu_ns - cured.gpu_ns).max()))
            message += f". That spares the GPU {say.duration(gpu_ns)}, but the host is slower still"
        yield Advice(
            kind=kind,
            message=message,
            file=at.file,
            line=at.line,
            saves_ns=round(saves_ns),
            kernel=name,
        )


def _saved_share(seen: Observations, study: Study, cure: _Cure) -> float:
    """Zero unless it is large. A kernel that a GPU ran faster than its model has less to gain."""
    assert study.model
    model_ns = study.model.time_ns()
    taken_ns = model_ns if seen.predicted else study.row.time_ns / study.row.count
    saved_ns = min(model_ns, taken_ns) - cure.time_ns
    if cure.kind == "ragged-wave":  # the idle share is the same, however long a wave lasts
        saved_ns = taken_ns * (1 - cure.time_ns / model_ns)
        saved_ns = min(saved_ns, taken_ns - (study.row.roofline_ns or 0) / study.row.count)
    return saved_ns / taken_ns if saved_ns >= max(_OF_A_LAUNCH * taken_ns, _LEAST_NS) else 0.0


def _cures(variant: Variant, study: Study) -> Iterator[_Cure]:
    model, name = study.model, f"`{variant.name}`"
    assert model
    yield from _access_cures(name, model)
    if model.spilled_bytes:
        message = (
            f"{name} spills: with {variant.registers} registers, each thread keeps "
            f"{say.size(variant.spill_bytes)} in local memory, and a launch moves "
            f"{say.size(model.spilled_bytes)} through it: use smaller tiles, or more warps than "
            f"{variant.warps}"
        )
        yield _Cure("spill", None, message, replace(model, spilled_bytes=0).time_ns())
    gpu, places = model.gpu, model.per_sm * model.gpu.sm_count
    most_warps, even_ns = occupancy.most_warps(gpu), model.time_ns(ragged=False)
    if model.blocks < places:
        # Only a loop or an idle SM leaves a smaller program anything to gain.
        split = max(min(places / model.blocks, model.most_parts), gpu.sm_count / model.blocks, 1)
        split_ns = replace(model, split=split).time_ns(ragged=False)
        message = (
            f"{name} has {plural(model.blocks, 'program')} for {gpu.sm_count} SMs, which have room "
            f"for {places:,}"
        )
        if model.blocks < gpu.sm_count:
            yield _Cure("small-grid", None, f"{message}: {_CUTS[model.has_dot]}", split_ns)
            return
        warps = model.blocks // gpu.sm_count * model.warps
        message += (
            f", so {warps} of an SM's {most_warps} warps are busy, too few to hide their "
            f"latencies: give each program more warps and a larger tile, or {_CUTS[model.has_dot]}"
        )
        if split >= 2:
            yield _Cure("low-occupancy", None, message, model.time_ns() - even_ns + split_ns)
    # If all are resident at once, the SMs that hold one more than the others end last.
    wave = places if model.blocks > places else gpu.sm_count
    if study.is_even and (rest := model.blocks % wave):
        message = (
            f"{name} has {model.blocks:,} programs, and {wave:,} fill a wave, so the last of its "
            f"{math.ceil(model.blocks / wave)} waves is {say.percent(1 - rest / wave)} idle: "
            f"choose tiles whose number fills the waves, or {_CUTS[model.has_dot]}"
        )
        yield _Cure(
            "ragged-wave", None, message, max(even_ns, replace(model, split=_CUT).time_ns())
        )
    message = (
        f"{name} has {model.blocks:,} programs, each of which ends sooner than an SM can start the "
        "next: give each a larger tile, or a loop over several"
    )
    # A larger tile also shares out what each program does once, so only its accesses remain.
    per_sm = max(model.per_sm, most_warps // model.warps)
    merged = replace(model, are_merged=True, per_sm=per_sm, code=())
    if model.starting_ns > (1 - _OF_A_LAUNCH) * model.time_ns():
        yield _Cure("small-programs", None, message, merged.time_ns())
        return
    is_low = model.blocks > places and (variant.occupancy or 1) <= _LOW_OCCUPANCY
    if is_low and variant.limiter in _CURES:
        cure = _CURES[variant.limiter].format(
            registers=variant.registers, shared=say.size(variant.shared_bytes)
        )
        message = (
            f"{name} keeps {model.per_sm * model.warps} of an SM's {most_warps} "
            f"warps busy, too few to hide their latencies, and {cure}"
        )
        code = () if variant.limiter == "blocks" else model.code  # as for a merged one
        full = replace(model, per_sm=_reachable_per_sm(variant, model), code=code)
        gain_ns = even_ns - full.time_ns(ragged=False)
        yield _Cure("low-occupancy", None, message, model.time_ns() - gain_ns)


def _reachable_per_sm(variant: Variant, model: Model) -> int:
    """With smaller tiles, a dot would load more, so only its stages are taken to give way."""
    most = occupancy.most_warps(model.gpu) // model.warps
    if variant.limiter == "blocks":  # a larger tile has as much under way as several programs
        return _CUT * model.per_sm
    if not model.has_dot:
        return min(2 * model.per_sm, most)
    shared_bytes = (variant.shared_bytes or 0) * min(_LEAST_STAGES, model.stages) // model.stages
    per_sm, _ = occupancy.programs_per_sm(
        model.gpu, model.warps, variant.registers or 0, shared_bytes
    )
    return per_sm


def _access_cures(name: str, model: Model) -> Iterator[_Cure]:
    groups: dict[tuple[str, Frame], list[Pattern]] = collections.defaultdict(list)
    for access in (each for each in model.accesses if each.frames):
        if access.reason == "stride" and (access.sector_use or 1) <= _POOR_SECTORS:
            groups["strided-access", line_of(access.frames)].append(access)
        elif access.reason in ("hint", "mask", "alignment"):
            groups["unvectorized", line_of(access.frames)].append(access)
    for (kind, at), accesses in groups.items():
        worst = min(accesses, key=lambda each: (each.sector_use, each.vector_bytes))
        subject = f"this {worst.kind}{f' of `{worst.tensor}`' * bool(worst.tensor)} in {name}"
        if kind == "strided-access":
            message = (
                f"{subject} is strided: {worst.explanation}, so it uses "
                f"{say.percent(worst.sector_use)} of each 32-byte sector: make the tile run along "
                "the dimension that is contiguous in memory, or store the tensor transposed"
            )
        else:
            message = (
                f"{subject} is not vectorised, and moves {plural(worst.vector_bytes or 0, 'byte')} "
                f"at a time: {worst.explanation}"
            )
        yield _Cure(kind, at, message, model.with_whole_vectors(accesses).time_ns())
