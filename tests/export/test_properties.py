"""Seeded random programs and expressions, against Python itself."""

import contextlib
import random as seeded

import pytest
import torch

from tests.export.conftest import assert_same, random
from tests.export.kernels import add
from tilewright.capture.symbolic import expr
from tilewright.capture.symbolic.facts import Facts

pytestmark = pytest.mark.any_triton
_BINARY = "add", "mul", "floordiv", "mod", "min", "max", "bit_and", "bit_or", "bit_xor"


def formula(generator, symbols, depth):
    """An expression, and a function that computes it with no algebra."""
    if depth == 0 or generator.random() < 0.2:
        leaf = generator.choice([*symbols, *symbols, -3, 0, 1, 2, 16])
        return leaf, lambda values: values.get(leaf, leaf)
    op = generator.choice([*_BINARY, "next_power_of_2", "bit_length"])
    parts = [formula(generator, symbols, depth - 1) for _ in range(1 + (op in _BINARY))]
    compute = expr.OPS[op][0]
    return expr.apply(op, *(p[0] for p in parts)), lambda v: compute(*(p[1](v) for p in parts))


def test_what_is_learnt_never_changes_a_value(rounds=500):
    generator, checked = seeded.Random(0), 0
    symbols = [
        expr.symbol(n, int, low=low, high=99) for n, low in zip("abc", (0, 1, -99), strict=True)
    ]
    for _ in range(rounds):
        values = {
            s: generator.choice([s.low, 1, 16, generator.randint(s.low, 99)]) for s in symbols
        }
        facts = Facts()
        with contextlib.suppress(ZeroDivisionError):  # which Python raises too
            for _ in range(3):
                (a, left), (b, right) = (formula(generator, symbols, depth) for depth in (2, 1))
                op = generator.choice(["eq", "ne", "lt", "le"])
                holds = expr.OPS[op][0](left(values), right(values))
                condition = facts.simplify(expr.apply(op, a, b))
                assert expr.evaluate(condition, values) == holds
                facts.learn(condition if holds else expr.negate(condition))
            value, compute = formula(generator, symbols, 3)
            expected, (low, high) = compute(values), facts.bounds(value)
            assert low <= expr.evaluate(facts.simplify(value), values) == expected <= high
            checked += 1
    assert checked > rounds / 3


def program(seed, x, weights):
    """Steps that reuse memory, write in place, and depend on constants, on state or on `x`."""
    generator = seeded.Random(seed)
    steady, state = weights
    readable, writable = [steady, state, x], [state]
    for _ in range(14):
        a, b = generator.choice(readable), generator.choice(readable[-3:])
        match generator.choice(["new", "new", "new", "update", "zeros", "copy", "larger"]):
            case "new":
                made = add(a, b, 0.5)
            case "update":
                made = add(a, b, -0.5, out=generator.choice(writable))
            case "zeros":
                made = torch.zeros_like(a)
            case "copy":
                made = generator.choice(writable).copy_(a)
            case _:
                made = torch.cat([b, a, b])[8:16]
        readable.append(made)
        writable.append(made)
    return [generator.choice(readable).clone(), *generator.sample(writable[1:], 2)]


def test_folding_and_sharing_memory_change_no_result(built, seeds=10):
    def function_of(all_weights):
        return lambda x: [program(seed, x, each) for seed, each in enumerate(all_weights)]

    weights = [(random(8), random(8)) for _ in range(seeds)]
    library = built(function_of(weights), random(8), dynamic=False)
    assert "call.once(" in (library.path / "lambda.cpp").read_text()
    for _ in range(3):
        assert_same(function_of(weights), library, random(8))
