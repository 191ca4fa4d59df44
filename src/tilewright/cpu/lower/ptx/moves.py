"""Rules for the PTX instructions that take any type: moves, comparisons and selections."""

from tilewright.cpu.code import Reg
from tilewright.cpu.lower.ptx import floats, integers, registers
from tilewright.cpu.lower.ptx.step import Step, StepRule
from tilewright.ir.types import I1


def _move(step: Step) -> None:
    target, source = step.operands(2)
    step.write(target, step.word(source, step.kind))


def _convert_address(step: Step) -> None:
    """Generic and global addresses are the same."""
    step.take("to")
    step.take("global")
    _move(step)


def _select(step: Step) -> None:
    target, chosen, other, condition = step.operands(4)
    words = step.word(chosen, step.kind), step.word(other, step.kind)
    step.write(target, registers.choose(step.b, step.read(condition, I1), *words, step.kind.bits))


def _compare(step: Step) -> tuple[str, list[Reg]]:
    """The target, and an outcome for each half of a pair, or else the test and its negation."""
    b, joiner = step.b, step.take("and", "or", "xor")
    target, left, right, *extra = step.operands(4 if joiner else 3)
    kind = step.kinds[-1] if step.kinds else step.refuse()
    lefts, rights = step.elements(left, kind), step.elements(right, kind)
    if kind.element.is_float:
        outcomes = floats.compare(step, lefts, rights)
    else:
        outcomes = [integers.compare(step, lefts[0], rights[0])]
    if len(outcomes) == 1:
        outcomes.append(b.lanewise("xor", outcomes[0], 1))
    if joiner:
        outcomes = [b.lanewise(joiner, x, step.read(extra[0], I1)) for x in outcomes]
    return target, outcomes


def _set_predicate(step: Step) -> None:
    targets, outcomes = _compare(step)
    for target, outcome in zip(targets.split("|"), outcomes, strict=False):
        step.write(target, [outcome])


def _set(step: Step) -> None:
    b, (target, outcomes) = step.b, _compare(step)
    to, count = step.kinds[0], step.kinds[-1].count
    if to.count != count:
        step.refuse()
    true = b.constant(1 if to.element.is_float else -1, to.element)
    step.write(target, [b.lanewise("select", outcome, true, 0) for outcome in outcomes[:count]])


RULES: dict[str, StepRule] = {
    "mov": _move,
    "cvta": _convert_address,
    "selp": _select,
    "setp": _set_predicate,
    "set": _set,
}
