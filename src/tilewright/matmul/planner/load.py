"""How much work a problem's rows make, when only their distribution over experts is known."""

import functools
import math

from tilewright.matmul.planner.problem import Problem, ceil_div


def expected_row_tiles(problem: Problem, block_m: int, over: int = 0) -> float:
    """With `over`, only the tiles of experts that have more rows than that."""
    if not problem.experts:
        return problem.batch * ceil_div(problem.m, block_m)
    if problem.rows_per_expert is not None:
        return sum(ceil_div(rows - over, block_m) for rows in problem.rows_per_expert)
    return _random_row_tiles(problem.m, problem.experts, block_m, over)


def expected_weights(problem: Problem) -> float:
    """How many weight matrices are read: an expert with no rows costs nothing."""
    if not problem.experts:
        return problem.batch
    if problem.rows_per_expert is not None:
        return sum(rows > 0 for rows in problem.rows_per_expert)
    return _busy_experts(problem.m, problem.experts)


def _busy_experts(m: int, experts: int) -> float:
    return experts * (1 - (1 - 1 / experts) ** m)


@functools.lru_cache(maxsize=256)
def _random_row_tiles(m: int, experts: int, block_m: int, over: int) -> float:
    """An expert needs one more tile for each multiple of block_m that its binomial count passes."""
    mean = m / experts - over
    spread = math.sqrt(m / experts * (1 - 1 / experts))
    if spread == 0:
        return ceil_div(m - over, block_m)
    if spread > block_m:
        return experts * (mean / block_m + 0.5)

    def chance(rows: int) -> float:
        return math.erfc((rows + 0.5 - mean) / (spread * math.sqrt(2))) / 2

    certain = max(0, int((mean - 4 * spread) / block_m))
    doubtful = range((certain + 1) * block_m, int(mean + 4 * spread) + 1, block_m)
    first = experts * chance(0) if over else _busy_experts(m, experts)
    return first + experts * (certain + sum(map(chance, doubtful)))
