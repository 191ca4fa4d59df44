"""Finds the formula that gives the bits of a torch op, by running the op on a sample."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tilewright.compat import virtual_gpu
from tilewright.compat.torch.dispatch import FOREACH_NORM, UNSCALE
from tilewright.compat.triton.ir_kernel import compile_ir
from tilewright.fuse.pointwise import folds
from tilewright.fuse.pointwise.chain import BLOCK, unary_module
from tilewright.fuse.pointwise.formulas import OPERANDS, Rule, evaluate

_LANES, _LIBRARY_LANES = 256, 128 * BLOCK
_NORM_LANES, _NORM_COUNTS = 4 * folds.CHUNK, (100, 3000, 9001, folds.CHUNK, 3 * folds.CHUNK + 40)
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
    on_gpu = device >= 0 and not virtual_gpu.installed()
    if rule.library and on_gpu and not _libraries_agree(rule.library, *rule.candidates, device):
        return None
    random = np.random.default_rng(0)
    trials = []
    for turn in range(1 if rule.library else len(_SCALARS)):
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
            if rule.library or all(_agrees(formula, rule, *trial) for trial in own)
        )
        if (formula := next(fitting, None)) is None:
            return None
        matches.append(Match(formula, own[0][1].dtype))
    return matches


@functools.cache
def _libraries_agree(function: str, formula: str, device: int) -> bool:
    """Triton and torch each bring a release of the GPU's mathematical library, and those differ.

    They are compared in float32 whatever the op's dtype, where the difference would seldom show.
    """
    random, half = np.random.default_rng(0), _LIBRARY_LANES // 2
    usual = random.normal(size=half) * np.exp(2 * random.normal(size=half))
    anything = random.integers(1 << 32, size=half, dtype=np.uint32).view(np.float32)
    sample = torch.from_numpy(np.append(usual.astype(np.float32), anything)).to(device)
    ours, signature = torch.empty_like(sample), {"count": "i64", "a": "*fp32", "out": "*fp32"}
    kernel = compile_ir(unary_module(formula), signature)
    kernel[_LIBRARY_LANES // BLOCK, 1, 1](_LIBRARY_LANES, sample, ours)
    theirs = getattr(torch.ops.aten, function)(sample)
    return np.array_equal(ours.cpu().numpy(), theirs.cpu().numpy(), equal_nan=True)


def norms_agree(order: float, dtype: torch.dtype, result_dtype: torch.dtype, device: int) -> bool:
    """Whether `_foreach_norm` adds as `folds` says. It is asked for float32, which shows more."""
    random = np.random.default_rng(0)
    values = random.normal(size=_NORM_LANES) * np.exp(random.normal(size=_NORM_LANES))
    sample = torch.from_numpy(values).to(dtype)
    moved, cuts = sample.to(device), []
    for count in _NORM_COUNTS:
        starts = random.integers((_NORM_LANES - count) // 8, size=6) * 8 + (0, 0, 0, 0, 1, 2)
        cuts += [slice(start, start + count) for start in starts]
    ours = [norm_as_torch_adds(sample[cut].float().numpy(), order, cut.start) for cut in cuts]
    lists = [moved[cut] for cut in cuts]
    return all(
        torch.equal(
            torch.stack(FOREACH_NORM(lists, order, wanted)).cpu(),
            torch.from_numpy(np.array(ours)).to(wanted),
        )
        for wanted in {torch.float32, result_dtype}
    )


def norm_as_torch_adds(values: np.ndarray, order: float, offset: int) -> np.float32:
    """Of float32 values that start `offset` elements after an aligned address."""
    combine = np.maximum if order == np.inf else np.add

    def in_rows(lanes: np.ndarray, *shape: int) -> np.ndarray:
        return np.pad(lanes, (0, -len(lanes) % math.prod(shape))).reshape(-1, *shape)

    def of_block(rows: Sequence[np.ndarray] | np.ndarray) -> np.float32:
        lanes = functools.reduce(combine, rows).reshape(-1, folds.WARP).T
        for _ in lanes.shape:
            while len(lanes) > 1:
                lanes = combine(*np.split(lanes, 2))
            lanes = lanes[0]
        return np.float32(lanes)

    partials, is_wide = [], not (offset | len(values)) % folds.SUMS
    for start in range(0, len(values), folds.CHUNK):
        sums = np.zeros(folds.TILE, np.float32)
        for row in in_rows(values[start : start + folds.CHUNK], folds.TILE):
            sums = _fma(row, row, sums) if order == 2 else combine(sums, abs(row))
        near, apart = sums.reshape(-1, folds.SUMS).T, sums.reshape(folds.SUMS, -1)
        partials.append(of_block(near if is_wide else apart))
    total = of_block(in_rows(np.array(partials), folds.THREADS))
    return np.sqrt(total) if order == 2 else total


def unscaling_agrees(dtype: torch.dtype, device: int) -> bool:
    """Whether torch takes the dtype, multiplies in float32, and flags what was not finite."""
    random = np.random.default_rng(0)
    special = _sample(Kind("lanes", dtype), random, 0)
    for sample, factor in itertools.product((special, special.nan_to_num()), (0.37, 41.7)):
        flag, inverse = (torch.from_numpy(np.array(each, np.float32)) for each in (0, factor))
        expected = (sample.float() * inverse).to(dtype), not sample.isfinite().all()
        moved, flag = sample.to(device, copy=True), flag.to(device)
        try:
            UNSCALE([moved], flag, inverse.to(device))
        except RuntimeError:
            return False
        same = np.array_equal(moved.float().cpu(), expected[0].float(), equal_nan=True)
        if not same or flag.item() != expected[1]:
            return False
    return True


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
