"""Turns the engine's faults into findings that a person can act on."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from tilewright.capture.launch import Pointer
from tilewright.check import phrases
from tilewright.check.finding import Finding, Severity
from tilewright.check.job import Job
from tilewright.check.render import plural
from tilewright.cpu.code import ACCESSES
from tilewright.cpu.compile import Site
from tilewright.cpu.run import Fault, Outcome, Settings
from tilewright.ir.location import user_frames

_SINKS = {"address": "an address", "mask": "a mask", "branch": "a branch", "store": "a store"}
_WRAPPING = {"add": "addition", "sub": "subtraction", "mul": "multiplication", "shl": "shift"}
_BAD_ACCESSES = frozenset(
    {"outside_storage", "wild_pointer", "outside_view", "wrapped_address", "wrapped_mask"}
)
RACES = frozenset({"racy_write", "racy_read", "racy_write_after_read", "volatile_poll"})
HANGS = frozenset({"deadlock", "step_limit"})

Wording = tuple[str, ...]  # the message, then the notes; empty notes are dropped


@dataclass(frozen=True)
class Case:
    """A fault with all that is known around it."""

    job: Job
    settings: Settings
    fault: Fault

    @cached_property
    def site(self) -> Site:
        return self.job.compiled.site(self.fault.site)

    @cached_property
    def other(self) -> Site:
        return self.job.compiled.site(self.fault.other_site)

    @property
    def tensor(self) -> Pointer | None:
        return self.job.tensor(self.fault.argument)

    @property
    def name(self) -> str:
        """What to call the memory concerned."""
        if self.tensor:
            return f"`{self.tensor.name}`"
        return "an allocation reached by its address" if self.fault.storage_bytes else "memory"

    @property
    def does(self) -> str:
        return f"{self.site.text} {phrases.verb(self.site)}"

    @property
    def elements(self) -> str:
        return plural(self.fault.lanes, "element")

    def index(self, address: int) -> int:
        if self.tensor:
            return (address - self.tensor.address) // self.tensor.itemsize
        return (address - self.fault.storage_address) // self.site.itemsize

    @property
    def where(self) -> str:
        """`program (7, 0, 0), lanes 1000..1023: elements 8000..8023 of float32[8, 1000]`"""
        fault = self.fault
        program = f"program {self.job.coordinates(fault.program)}"
        text = ", ".join(filter(None, (program, phrases.lanes(fault, self.site.shape))))
        if self.site.name not in ACCESSES or not fault.lanes:
            return text
        if not self.tensor and not fault.storage_bytes:
            return f"{text}: address {fault.first_address % 2**64:#x}"
        size = f"{fault.storage_bytes} bytes at {fault.storage_address:#x}"
        span = phrases.span("element", *map(self.index, (fault.first_address, fault.last_address)))
        return f"{text}: {span} of {phrases.tensor_type(self.tensor) if self.tensor else size}"

    @property
    def share(self) -> str:
        return f"{self.fault.programs} of {plural(math.prod(self.job.launch.grid), 'program')}"

    @property
    def share_and_mask(self) -> str:
        return self.share + ("" if self.site.masked else f"; this {self.site.text} has no mask")

    @property
    def reaches(self) -> str:
        sink = self.job.compiled.site(self.fault.sink_site)
        return f"reaches {_SINKS[self.fault.sink]} at {phrases.line_of(sink, self.site)}"

    @property
    def rival(self) -> str:
        return f"program {self.job.coordinates(self.fault.other_program)}"

    @property
    def wrap(self) -> str:
        other, bits = self.other, self.other.dtype.replace("i", "int")
        what = f"cast to {bits}" if other.name == "resize" else f"{bits} {_WRAPPING[other.name]}"
        advice = "" if other.dtype == "i64" else "; compute it in tl.int64"
        return f"the {what} at {phrases.line_of(other, self.site)} wraps{advice}"


def _outside_storage(c: Case) -> Wording:
    before = c.fault.first_address < c.fault.storage_address
    after = c.fault.last_address >= c.fault.storage_address
    side = "outside" if before and after else "before the start of" if before else "past the end of"
    return f"{c.does} {c.elements} {side} {c.name}", c.where, c.share_and_mask


def _wild_pointer(c: Case) -> Wording:
    what = "a null pointer" if 0 <= c.fault.first_address < 1 << 20 else "a stray pointer"
    advice = "no live tensor holds the address that it came from; one may have been freed"
    return f"{c.does} through {what}", c.where, advice, c.share_and_mask


def _outside_view(c: Case) -> Wording:
    advice = "they lie in the storage that the tensor is a view of; check the strides and the mask"
    return f"{c.does} {c.elements} that {c.name} does not hold", c.where, advice, c.share_and_mask


def _inside_other_view(c: Case) -> Wording:
    message = f"{c.does} {c.elements} of another argument through {c.name}"
    return message, c.where, "this works only while the two share a storage", c.share


def _gather_index(c: Case) -> Wording:
    span = phrases.span("position", c.fault.first_address, c.fault.last_address)
    message = f"gather reads {span} of a dimension of {c.fault.detail}"
    return message, c.where, f"the result {c.reaches}", c.share


def _wrapped_address(c: Case) -> Wording:
    meant = f"without the wrap, the first would be element {c.index(c.fault.detail)}"
    return f"{c.does} {c.name} at an offset that has overflowed", c.where, meant, c.wrap, c.share


def _wrapped_mask(c: Case) -> Wording:
    return f"an overflow changes the mask of this {c.site.text}", c.where, c.wrap, c.share


def _wrapped_branch(c: Case) -> Wording:
    return "an overflow changes a branch that guards memory accesses", c.where, c.wrap, c.share


def _race(c: Case) -> Wording:
    other = f"{c.rival} {phrases.verb(c.other)} them at {phrases.line_of(c.other, c.site)}"
    both_plain = c.site.name == c.other.name == "store"
    return (
        f"{c.does} {c.elements} of {c.name} that another program {phrases.verb(c.other)}",
        c.where,
        f"{other}{', with other values' if both_plain else ''}, and nothing orders the two",
        f"the loaded value {c.reaches}" if c.fault.sink else "",
        c.share,
    )


def _write_after_read(c: Case) -> Wording:
    return (
        f"{c.other.text} {phrases.verb(c.other)} {c.name} while another program reads it",
        f"{c.rival} {phrases.verb(c.other)} what is read at {phrases.line_of(c.site, c.other)} "
        f"by {c.where}",
        f"nothing orders the two, and the loaded value {c.reaches}",
        c.share,
    )


def _volatile_poll(c: Case) -> Wording:
    other = f"{c.rival} {phrases.verb(c.other)} it at {phrases.line_of(c.other, c.site)}"
    advice = 'a volatile load promises no order; poll with an atomic and sem="acquire"'
    return f"volatile load polls {c.name}", c.where, other, advice


def _missing_barrier(c: Case) -> Wording:
    store = f"the store is at {phrases.line_of(c.other, c.site)}; put tl.debug_barrier() after it"
    message = f"{c.does} {c.elements} of {c.name} that other lanes of the same program wrote"
    return message, c.where, store, c.share


def _unwritten(c: Case) -> Wording:
    message = f"{c.does} {c.elements} of {c.name} that nothing has written"
    return message, c.where, f"the value {c.reaches}", c.share_and_mask


def _no_other(c: Case) -> Wording:
    advice = "such a lane is zero on today's NVIDIA back end, but Triton leaves it undefined"
    message = f"a masked-off lane of this {c.site.text}, which has no `other`, {c.reaches}"
    return message, f"{advice}; pass other=0, or padding_option for a block pointer", c.share


def _false_hint(c: Case) -> Wording:
    return (
        f"a false hint makes this {c.site.text} use {c.fault.detail}-byte vectors that do not fit",
        c.where,
        "tl.multiple_of, tl.max_contiguous or tl.max_constancy promises what is not true of these "
        "lanes, so the GPU faults or touches other elements",
        c.share,
    )


def _unaligned_pointer(c: Case) -> Wording:
    message = f"{c.does} {c.name} at an address that is no multiple of {c.site.itemsize} bytes"
    return message, c.where, "the pointer was cast to a wider type than it is aligned for", c.share


def _unaligned_descriptor(c: Case) -> Wording:
    amount = f"{c.fault.detail:#x}" if "address" in c.site.text else f"{c.fault.detail} bytes"
    message = f"the {c.site.text} of a descriptor of {c.name} is no multiple of 16 bytes"
    return message, f"{c.where}: it is {amount}", c.share


def _division(c: Case) -> Wording:
    what = "remainder" if c.site.name.endswith("rem") else "division"
    return f"integer {what} by zero", c.where, f"the result {c.reaches}", c.share


def _deadlock(c: Case) -> Wording:
    live = plural(c.settings.resident, "program")
    unstarted = (
        f"{plural(c.fault.detail, 'program')} cannot start, since the GPU holds at most {live} "
        "of this kernel at once"
    )
    why = unstarted if c.fault.detail else "nothing that its condition depends on will change"
    return "this loop never ends", c.where, why, c.share


def _step_limit(c: Case) -> Wording:
    message = f"this loop is still running after {c.settings.max_steps} steps"
    return message, c.where, "if it does end, raise the limit with --max-steps"


def _non_finite(c: Case) -> Wording:
    what = "a NaN" if c.fault.detail == 2 else "an infinity"
    message = f"{what} first appears here, in {c.site.dtype.replace('f', 'float')}"
    return message, c.where, f"the result {c.reaches}", c.share


_RULES: dict[str, tuple[str, Severity, Callable[[Case], Wording]]] = {
    "outside_storage": ("out-of-bounds", "error", _outside_storage),
    "wild_pointer": ("out-of-bounds", "error", _wild_pointer),
    "gather_index": ("out-of-bounds", "error", _gather_index),
    "outside_view": ("outside-view", "error", _outside_view),
    "inside_other_view": ("outside-view", "warning", _inside_other_view),
    "wrapped_address": ("int-overflow", "error", _wrapped_address),
    "wrapped_mask": ("int-overflow", "error", _wrapped_mask),
    "wrapped_branch": ("int-overflow", "error", _wrapped_branch),
    "racy_write": ("race", "error", _race),
    "racy_read": ("race", "error", _race),
    "racy_write_after_read": ("race", "error", _write_after_read),
    "volatile_poll": ("race", "warning", _volatile_poll),
    "missing_barrier": ("missing-barrier", "warning", _missing_barrier),
    "unwritten": ("uninitialized", "error", _unwritten),
    "unwritten_copied": ("uninitialized", "warning", _unwritten),
    "unwritten_computed": ("uninitialized", "warning", _unwritten),
    "no_other": ("uninitialized", "warning", _no_other),
    "false_hint": ("misaligned", "error", _false_hint),
    "unaligned_pointer": ("misaligned", "error", _unaligned_pointer),
    "unaligned_descriptor": ("misaligned", "error", _unaligned_descriptor),
    "division_by_zero": ("div-by-zero", "error", _division),
    "assertion": ("assertion", "error", lambda c: (c.site.text, c.where, c.share)),
    "deadlock": ("hang", "error", _deadlock),
    "step_limit": ("hang", "error", _step_limit),
    "non_finite": ("non-finite", "error", _non_finite),
}


def without_symptoms(outcome: Outcome) -> list[Fault]:
    """An access that overruns the last row overruns the others too. That is one fault."""
    astray = {fault.site for fault in outcome.faults if fault.reason in _BAD_ACCESSES}
    clashing = {fault.site for fault in outcome.faults if fault.reason == "racy_write"}

    def is_symptom(fault: Fault) -> bool:
        if fault.reason == "racy_write_after_read" and fault.other_site in clashing:
            return True  # that store has its finding
        if fault.reason == "unwritten" and outcome.races_cut:
            return True  # its writer may be a program that had yet to run
        secondary = fault.reason in RACES or fault.reason in ("unwritten", "missing_barrier")
        return secondary and not astray.isdisjoint((fault.site, fault.other_site))

    return [fault for fault in outcome.faults if not is_symptom(fault)]


def explain(job: Job, settings: Settings, fault: Fault) -> Finding:
    case = Case(job, settings, fault)
    kind, severity, word = _RULES[fault.reason]
    message, *notes = word(case)
    site, other = case.site, case.other if fault.reason in RACES else None
    program = fault.program
    if fault.reason == "racy_write_after_read":  # a race sits on the later of its two accesses
        site, other, program = case.other, case.site, fault.other_program
    if case.site.unused:
        severity = "warning"
        notes.append("nothing uses the loaded value, so the GPU compiler deletes this load")
    other_frame = user_frames(other.frames)[0] if other and other.frames else None
    return job.finding(
        site,
        kind,
        severity,
        message=message,
        notes=tuple(filter(None, notes)),
        other_file=other_frame and other_frame.file,
        other_line=other_frame and other_frame.line,
        argument=case.tensor and case.tensor.name,
        program=job.coordinates(program),
        count=fault.programs,
    )
