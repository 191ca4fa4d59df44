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
