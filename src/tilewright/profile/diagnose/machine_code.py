"""How often a thread runs each instruction of a compiled kernel.

The engine has counted the executions of each op. ptxas has since unrolled loops, and added copies
of them for the turns that remain, and paths for rare arguments of functions such as `sin`.
"""

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.compat.triton.binary.sass import Instruction

GLOBAL_ACCESSES = frozenset({"LDG", "STG", "LDGSTS", "ATOMG", "REDG", "RED"})
LOCAL_ACCESSES = frozenset({"LDL", "STL"})
_FOR_EACH_ACCESS = frozenset({"IADD3", "IMAD", "ISETP", "LEA", "LOP3", "PRMT", "STS", "VIADD"})
# Instructions, and the ops that have one for each lane. The second may have been fused.
_ARITHMETIC = (
    ({"MUFU"}, {"div", "exp", "exp2", "rsqrt", "sqrt"}),
    ({"FADD", "FMUL", "FFMA", "DADD", "DMUL", "DFMA"}, {"add", "fma", "mul", "sub"}),
)


@dataclass(frozen=True)
class Source:
    """An op, in one of the places from which its function is called."""

    name: str  # as a trace has it
    executions: float  # in one program
    lanes: int  # of one thread
    size_bytes: int  # that a thread moves in one execution, if it is a global access


@dataclass(frozen=True, eq=False)
class Stretch:
    """Instructions that follow one another, in the same loop."""

    instructions: tuple[Instruction, ...]
    executions: float
    is_loop: bool  # its end leads back to its start


Sources = Mapping[str, Sequence[Source]]  # by place


def stretches_of(code: Sequence[Instruction], sources: Sources) -> tuple[Stretch, ...]:
    """In the order of the code, without what a typical program does not run."""
    ends = [at for at, each in enumerate(code) if each.name == "EXIT" and not each.is_conditional]
    code = code[: ends[-1] + 1] if ends else code  # the rest is called in rare cases
    backward = {each.target: at + 1 for at, each in enumerate(code) if 0 <= each.target <= at}
    loops = sorted((range(*pair) for pair in backward.items()), key=len, reverse=True)
    owners: list[range | None] = [None] * len(code)
    parents = {}
    for loop in loops:
        parents[loop] = owners[loop.start]
        owners[loop.start : loop.stop] = [loop] * len(loop)
    own = collections.defaultdict(list)
    for owner, each in zip(owners, code, strict=True):
        own[owner].append(each)

    turns: dict[range | None, float] = {None: 1.0}  # of the loop in the source
    factors: dict[range | None, float] = {None: 1.0}  # by which it is unrolled
    for loop in loops:
        # An inner loop's set-up and its last turns lie in this one, and say nothing of it.
        inner = {e.place for other in loops if parents[other] == loop for e in own[other]}
        telling = [each for each in own[loop] if each.place not in inner] or own[loop]
        turns[loop] = _commonest_executions(telling, sources, turns[parents[loop]])
        factors[loop] = _unrolling(telling, sources, turns[loop])
    executions = {loop: turns[loop] / factors[loop] for loop in turns}
    # The turns that an unrolled loop leaves over are few, and are taken to be its own.
    unrolled: dict[str, range] = {}
    for loop in sorted((each for each in loops if factors[each] > 1), key=factors.__getitem__):
        unrolled |= dict.fromkeys(_anchors(own[loop], sources), loop)
    rare = _rare(code, [each for each in loops if _is_within_an_op(own[each])])

    cuts = {0, len(code), *(each.target for each in code if 0 <= each.target < len(code))}
    cuts |= {at + 1 for at, each in enumerate(code) if each.target >= 0 or each.name == "EXIT"}
    counts = []
    for start, stop in itertools.pairwise(sorted(cuts)):
        block, owner = code[start:stop], owners[start]
        mains = {unrolled[at] for at in _anchors(block, sources) if at in unrolled}
        share = _commonest_executions(block, sources, turns[owner]) / (turns[owner] or 1)
        is_left_over = any(factors[main] > factors[owner] for main in mains)
        is_run = start not in rare and not is_left_over
        counts += [executions[owner] * min(share, 1) * is_run] * len(block)
    kept = (at for at, count in enumerate(counts) if count)
    return tuple(
        Stretch(tuple(code[at] for at in indices), count, is_loop=bool(loop) and count > 1)
        for (loop, count), indices in itertools.groupby(kept, lambda at: (owners[at], counts[at]))
    )


def with_wider_accesses(code: Sequence[Stretch], factors: Mapping[str, int]) -> tuple[Stretch, ...]:
    """As if the accesses at these places moved that many times as much in one instruction.

    The integer work of their lines, for addresses, masks and packing, shrinks with them.
    """
    by_line = {place.partition(":")[0]: factor for place, factor in factors.items()}
    seen = collections.Counter[tuple[str, str]]()

    def stays(each: Instruction) -> bool:
        factor = by_line.get(each.place.partition(":")[0], 1)
        factor = factors.get(each.place, factor if each.name in _FOR_EACH_ACCESS else 1)
        seen[each.place, each.name] += 1
        return factor <= 1 or seen[each.place, each.name] % factor == 1 or each.target >= 0

    return tuple(
        replace(stretch, instructions=tuple(filter(stays, stretch.instructions)))
        for stretch in code
    )


def local_bytes(code: Sequence[Stretch]) -> float:
    """That a thread stores and loads."""
    return sum(
        stretch.executions * each.size_bytes
        for stretch in code
        for each in stretch.instructions
        if each.name in LOCAL_ACCESSES
    )


def _commonest_executions(code: Sequence[Instruction], sources: Sources, default: float) -> float:
    """Some instructions have been moved in from elsewhere, or have lost their op."""
    votes = collections.Counter[float]()
    for place, count in collections.Counter(each.place for each in code).items():
        for executions in {each.executions for each in sources.get(place, ())}:
            votes[executions] += count
    return max(votes, key=lambda each: (votes[each], each == default), default=default)


def _anchors(code: Sequence[Instruction], sources: Sources) -> dict[str, float]:
    """For the ops that a compiler leaves as they are: how many executions of each the code has."""
    copies: dict[str, float] = collections.defaultdict(float)
    known = [(each, sources[each.place][0]) for each in code if each.place in sources]
    for each, source in known:
        if each.name in GLOBAL_ACCESSES and source.size_bytes:
            copies[each.place] += each.size_bytes / source.size_bytes
    for instructions, ops in _ARITHMETIC:
        for each, source in known if not copies else ():
            if each.name in instructions and source.name in ops:
                copies[each.place] += 1 / source.lanes
    return copies


def _unrolling(code: Sequence[Instruction], sources: Sources, turns: float) -> float:
    """How many of the turns the code holds. They may be of an inner loop that is unrolled whole."""
    anchors = _anchors(code, sources)
    own = [copies for at, copies in anchors.items() if sources[at][0].executions == turns]
    return max(round(min(own or anchors.values(), default=1)), 1)


def _is_within_an_op(loop: Sequence[Instruction]) -> bool:
    """A loop of the source has its counter's instructions, as well as its ops'."""
    return len({each.place for each in loop}) == 1


def _rare(code: Sequence[Instruction], loops: Sequence[range]) -> set[int]:
    """The indices of the paths within one op that loop or call, and that a branch can pass by."""
    rare = {at for loop in loops for at in loop}
    marks = [loop.start for loop in loops] + [n for n, e in enumerate(code) if e.name == "CALL"]
    skips = [range(at + 1, e.target) for at, e in enumerate(code) if e.is_conditional]
    for mark in marks:
        around = min((each for each in skips if mark in each), key=len, default=range(0))
        own = sum(code[at].place == code[mark].place for at in around if at < len(code))
        rare.update(around if 2 * own > len(around) else ())
    return rare
