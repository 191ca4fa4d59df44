"""Finds the formula that gives the bits of a torch op, by running the op on a sample."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.fuse.formulas import OPERANDS, Rule, evaluate

_LANES = 256
_SPECIAL = (0.0, -0.0, float("inf"), float("-inf"), float("nan"), 1e-40, 0.5, 1.0)
_SCALARS = (1.0, 0.1, 0.9, -1.7, 0.999, 3.0, 0.37, 1e-3, 7.3, -0.011, 0.0316, 0.6, 41.7, 0.83)


class Kind(NamedTuple):
    """What an operand is: "lanes", "one" element on the GPU, a 0-d "cpu" tensor or a "number"."""

    form: str
    dtype: torch.dtype | None = None


class Match(NamedTuple):
    formula: str
    dtype: torch.dtype  # of the result


Kinds = tuple[Kind | None, ...]  # None for an operand that is left out
Run = Callable[[list[list[Any]]], Sequence[torch.Tensor]]  # the op, on the operands of each item


def calibrate(rule: Rule, items: Sequence[Kinds], run: Run, device: int) -> list[Match] | None:
    """A match for each kind of item. None if torch refuses them, or if no candidate fits."""
    random = np.random.default_rng(0)
    trials = []
    for turn in range(len(_SCALARS) if rule.exact else 1):
        samples = [
            [_sample(kind, random, turn + 5 * at) for at, kind in enumerate(kinds)]
            for kinds in items
        ]
        moved = [
            [_on_device(*pair, device) for pair in zip(kinds, operands, strict=True)]
            for kinds, operands in zip(items, samples, strict=True)
        ]
        try:
            trials.append((samples, [result.cpu() for result in run(moved)]))
        except (RuntimeError, TypeError):
            return None
    matches = []
    for index, kinds in enumerate(items):
        own = [(samples[index], results[index]) for samples, results in trials]
        fitting = (
            formula
            for formula in _candidates(rule, kinds)
            if not rule.exact or all(_agrees(formula, rule, *trial) for trial in own)
        )
        if (formula := next(fitting, None)) is None:
            return None
        matches.append(Match(formula, own[0][1].dtype))
    return matches


def _sample(kind: Kind | None, random: np.random.Generator, turn: int) -> Any:
    if kind is None:
        return None
    if kind.form == "lanes":
        values = random.normal(size=_LANES) * np.exp(random.normal(size=_LANES))
        values[random.choice(_LANES, len(_SPECIAL), replace=False)] = _SPECIAL
        return torch.from_numpy(values).to(kind.dtype)
    scalar = _SCALARS[turn % len(_SCALARS)]
    return scalar if kind.form == "number" else torch.tensor(scalar, dtype=kind.dtype, device="cpu")


def _on_device(kind: Kind | None, sample: Any, device: int) -> Any:
    if kind and kind.form in ("lanes", "one"):
        return sample.to("cpu" if device < 0 else device, copy=True)  # the op may be in place
    return sample


def _candidates(rule: Rule, kinds: Kinds) -> Iterator[str]:
    """Torch may also round a scalar to the result's dtype before it uses it."""
    scalars = [OPERANDS[at] for at, kind in enumerate(kinds) if kind and kind.form != "lanes"]
    for count in range(len(scalars) + 1):
        for rounded in itertools.combinations(scalars, count):
            for formula in rule.candidates:
                if not rounded:
                    yield formula
                elif "inverse" not in formula:
                    yield re.sub(rf"\b[{''.join(rounded)}]\b", r"narrow(\g<0>)", formula)


def _agrees(formula: str, rule: Rule, operands: Sequence[Any], result: torch.Tensor) -> bool:
    given = {OPERANDS[at]: value for at, value in enumerate(operands) if value is not None}
    named = {**rule.defaults, **given}

    def leaf(name: str | float) -> np.ndarray:
        value = named[name[-1]] if isinstance(name, str) else name
        exact = torch.as_tensor(value, dtype=torch.float64, device="cpu").numpy()
        return np.asarray(1 / exact if str(name).startswith("1/") else exact, np.float32)

    def apply(function: str, *values: np.ndarray) -> np.ndarray:
        if function == "narrow":
            return torch.from_numpy(np.array(values[0])).to(result.dtype).float().numpy()
        return _FUNCTIONS[function](*values)

    with np.errstate(all="ignore"):
        ours = np.broadcast_to(apply("narrow", evaluate(formula, leaf, apply)), result.shape)
    return np.array_equal(ours, result.float().numpy(), equal_nan=True)


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    return (np.asarray(a, np.longdouble) * b + c).astype(np.float32)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fma": _fma},
    **{"neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "max": np.maximum, "min": np.minimum},
    **{"equal": np.equal, "less": np.less, "where": np.where},
}
