"""Fits the cost model's rates to a recorded sweep. It needs no GPU."""

import json
import math
import statistics
from dataclasses import asdict, replace
from pathlib import Path

from tilewright.hardware import find_gpu
from tilewright.matmul.planner.cost import FITTED, Rates, estimate
from tilewright.matmul.planner.plan import Plan
from tilewright.matmul.planner.problem import Problem

_TEMPERATURE = 0.02  # predictions this close count as a toss-up
_REGRET_WEIGHT = 2.0


def _read(path: Path) -> list:
    records = [json.loads(line) for line in path.read_text().splitlines()]
    return [
        (
            Problem(**record["problem"]),
            find_gpu(record["gpu"]),
            [(Plan(**entry["plan"]), math.log(entry["us"])) for entry in record["plans"]],
        )
        for record in records
    ]


def _logs(sweep: list, rates: Rates):
    """For each problem, the logarithms of each plan's predicted and measured times."""
    for problem, gpu, plans in sweep:
        yield [(math.log(estimate(problem, plan, gpu, rates).time_us), us) for plan, us in plans]


def _loss(sweep: list, rates: Rates) -> float:
    """The squared error keeps predictions honest, and the regret makes the right plan win."""
    total = 0.0
    for pairs in _logs(sweep, rates):
        favourite, best = min(pairs)[0], min(measured for _, measured in pairs)
        odds = [math.exp((favourite - predicted) / _TEMPERATURE) for predicted, _ in pairs]
        regret = sum(odd * (pair[1] - best) for odd, pair in zip(odds, pairs, strict=True))
        total += _REGRET_WEIGHT * regret / sum(odds)
        total += sum((predicted - measured) ** 2 for predicted, measured in pairs) / len(pairs)
    return total


def _report(name: str, sweep: list, rates: Rates) -> None:
    logs = list(_logs(sweep, rates))
    ratios = [math.exp(min(measured for _, measured in pairs) - min(pairs)[1]) for pairs in logs]
    error = statistics.median(abs(a - b) for pairs in logs for a, b in pairs)
    print(
        f"{name}: the choice reaches {statistics.geometric_mean(ratios):.3f} of the best "
        f"(worst {min(ratios):.3f}); the median prediction is off by {error:.1%}"
    )


def fit(path: Path) -> None:
    sweep = _read(path)
    rates, loss = FITTED, _loss(sweep, FITTED)
    _report("before", sweep, rates)
    for step in 1.4, 1.4, 1.2, 1.2, 1.1, 1.1, 1.04, 1.04, 1.015:
        for name in asdict(rates):
            for factor in step, 1 / step:
                for _ in range(4):
                    trial = replace(rates, **{name: float(f"{getattr(rates, name) * factor:.3g}")})
                    if (trial_loss := _loss(sweep, trial)) >= loss:
                        break
                    rates, loss = trial, trial_loss
    _report("after", sweep, rates)
    print(rates)
