import itertools
import random

import pytest

from tilewright.fuse.order import Span, order_of


def conflict(first, second):
    pairs = itertools.product(first, second)
    return any(
        a.begin < b.end and b.begin < a.end and (a.writes or b.writes)
        for a, b in pairs
        if not (a.raises_flag and b.raises_flag)
    )


@pytest.mark.parametrize("seed", range(50))
def test_each_piece_is_just_after_the_last_that_it_conflicts_with(seed):
    rng = random.Random(seed)

    def span():
        begin = rng.randrange(300)
        use = rng.random()
        return Span(begin, begin + rng.choice([1, 4, 30]), use < 0.5, "", raises_flag=use < 0.2)

    pieces = [[span() for _ in range(rng.randrange(4))] for _ in range(40)]
    expected = []
    for later in pieces:
        earlier = zip(pieces, expected, strict=False)
        expected.append(max((level + 1 for p, level in earlier if conflict(p, later)), default=0))
    assert order_of(pieces).levels == expected


@pytest.mark.parametrize("seed", range(50))
def test_pieces_that_conflict_are_in_order_or_in_one_chain(seed):
    rng = random.Random(seed)

    def span(writes):
        begin = 10 * rng.randrange(12)
        return Span(begin, begin + 10, writes, "", begin if rng.random() < 0.85 else None)

    pieces = [[span(rng.random() < 0.7), *[span(False)][: rng.randrange(2)]] for _ in range(25)]
    order = order_of(pieces)
    for (a, first), (b, second) in itertools.combinations(enumerate(pieces), 2):
        clashes = [(x, y) for x in first for y in second if conflict([x], [y])]
        if clashes and order.levels[a] >= order.levels[b]:
            assert order.levels[a] == order.levels[b] and order.chains[a] == order.chains[b]
            assert all(x.lanes is not None and x.lanes == y.lanes for x, y in clashes)
