"""Each compile and each autotuning run, with the arguments that caused it."""

import contextlib
from collections.abc import Iterator, Sequence

from tilewright.compat.probe.host import Key, Pause
from tilewright.compat.triton.binary.pool import binary_of, expecting
from tilewright.findings.render import plural
from tilewright.profile.diagnose import costs
from tilewright.profile.diagnose.observations import Observations
from tilewright.profile.diagnose.variants import MAX_COMPILED
from tilewright.profile.diagnosis import Advice, Cause, Compile
from tilewright.profile.report import wording as say
from tilewright.support.errors import TilewrightError

_LEAST_REPEATS = 3  # fewer may be a handful of sizes that the program was written for
_SHOWN_VALUES = 4


def compiles_of(seen: Observations) -> list[tuple[Pause, Compile]]:
    pauses = [each for each in seen.pauses if each.kind != "profiler"]
    back_end_ns = _back_end_ns(pauses) if seen.predicted and not seen.in_haste else {}
    found = []
    for pause in pauses:
        time_ns: float = pause.end_ns - pause.start_ns
        is_predicted = seen.predicted and not pause.is_torchs
        if is_predicted and pause.kind == "autotune":  # only one of its configs has run
            compile_ns = back_end_ns.get(pause.name, 0) * bool(pause.compiled)
            time_ns = pause.configs * (costs.TRIAL_NS + compile_ns)
        elif is_predicted:  # only Triton's front end has run
            time_ns += back_end_ns.get(pause.name, 0)
        key = pause.key or {}
        nearest = _nearest(key, pause.earlier)
        causes = [
            Cause(argument=name, before=nearest.get(name, "absent"), after=value)
            for name, value in key.items()
            if nearest and nearest.get(name) != value
        ]
        entry = Compile(
            kind="recompile" if pause.kind == "compile" and nearest else pause.kind,
            kernel=pause.name,
            file=pause.at.file if pause.at else None,
            line=pause.at.line if pause.at else None,
            time_ns=round(time_ns),
            configs=pause.configs,
            causes=causes,
        )
        found.append((pause, entry))
    return found


def _nearest(key: Key, earlier: Sequence[Key]) -> Key | None:
    """Of those that differ in as little, the latest."""

    def traits(of: Key) -> set[tuple[str, str]]:
        return {(name, trait) for name, text in of.items() for trait in text.split(", ")}

    def distance(other: Key) -> tuple[int, int]:
        return len(key.items() - other.items()), len(traits(key) ^ traits(other))

    return min(reversed(earlier), key=distance, default=None)


def _back_end_ns(pauses: Sequence[Pause]) -> dict[str, float]:
    """By name: what this machine took to compile the first variant."""
    firsts = {each.name: each.kernel for each in reversed(pauses) if each.kernel}
    firsts, found = dict(list(firsts.items())[:MAX_COMPILED]), {}
    with expecting(firsts.values):
        for name, kernel in firsts.items():
            with contextlib.suppress(TilewrightError):  # its variant has the reason
                found[name] = binary_of(kernel, assembled=True).compile_s * 1e9
    return found


def advise(compiles: Sequence[tuple[Pause, Compile]]) -> Iterator[Advice]:
    """An argument is at fault if it keeps taking values that no power of two would bound."""
    groups: dict[tuple[int, str, tuple[str, ...]], dict[Pause, Compile]] = {}
    for pause, each in compiles:
        if blamed := tuple(cause.argument for cause in each.causes if _is_unbounded(cause)):
            groups.setdefault((pause.function, each.kind, blamed), {})[pause] = each
    for (_, kind, blamed), runs in groups.items():
        group = list(runs.values())
        first, names = group[0], " and ".join(f"`{name}`" for name in blamed)
        # Whatever else changed with them would still need one run for each of its values.
        needed = {_bounded(each.causes, blamed, kind) for each in group}
        needed -= {(), _bounded(first.causes, blamed, kind, before=True)}
        spare = len(group) - len(needed)
        repeats = spare + _repeats_before(next(iter(runs)), blamed)
        if not spare or repeats < _LEAST_REPEATS or first.file is None or first.line is None:
            continue
        time_ns = sum(each.time_ns for each in group)
        values = [c.after for each in group for c in each.causes if c.argument == blamed[0]]
        shown = ", ".join(values[:_SHOWN_VALUES]) + ", ..." * (len(values) > _SHOWN_VALUES)
        evidence = f"{plural(len(group), 'more time')}, for {say.duration(time_ns)}, because"
        if kind == "autotune":
            message = (
                f"`{first.kernel}` is autotuned {evidence} its key has {names} ({shown}): "
                "put `triton.next_power_of_2` of that in the key instead"
            )
        else:
            message = (
                f"`{first.kernel}` is compiled {evidence} it has {names} as a constexpr ({shown}): "
                "pass that as an ordinary argument"
            )
        yield Advice(
            kind=kind,
            message=message,
            file=first.file,
            line=first.line,
            saves_ns=time_ns * spare // len(group),
            kernel=first.kernel,
        )


def _repeats_before(pause: Pause, blamed: Sequence[str]) -> int:
    """A profile of one step may have only one, of a series that began long before it."""
    key = pause.key or {}
    changes = [
        {name: value for name, value in other.items() if key.get(name) != value}
        for other in pause.earlier
    ]
    alike = [each.values() for each in changes if each.keys() == set(blamed)]
    return max(sum(not all(map(_is_a_power_of_two, values)) for values in alike) - 1, 0)


def _is_a_power_of_two(text: str) -> bool:
    return text.isdecimal() and int(text).bit_count() <= 1


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _is_unbounded(cause: Cause) -> bool:
    if cause.argument.startswith("num_") and cause.argument[4:] in ("warps", "stages", "ctas"):
        return False
    values = [_number(cause.before), _number(cause.after)]
    return None not in values and not all(map(_is_a_power_of_two, (cause.before, cause.after)))


def _bounded(
    causes: Sequence[Cause], blamed: Sequence[str], kind: str, *, before: bool = False
) -> tuple[object, ...]:
    """What would be left of a run's causes after the cure."""
    left: list[object] = []
    for cause in causes:
        value = cause.before if before else cause.after
        if cause.argument not in blamed:
            left.append((cause.argument, value))
        elif kind == "autotune" and value.isdecimal():
            left.append((int(value) - 1).bit_length())
    return tuple(left)
