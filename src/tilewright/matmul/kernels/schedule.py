"""Which tile of the output a program works on."""

import triton
import triton.language as tl

from tilewright.matmul.planner import resources

_LEAST_SHARE, MOST_SUMS = tl.constexpr(resources.LEAST_SHARE), tl.constexpr(resources.MOST_SUMS)


@triton.jit
def first_tile(XCDS: tl.constexpr):
    """AMD deals programs to its dies in turn. This gives each die, and its L2, adjacent tiles."""
    program = tl.program_id(0)
    if XCDS > 1:
        programs = tl.num_programs(0)
        die = program % XCDS
        program = die * (programs // XCDS) + tl.minimum(die, programs % XCDS) + program // XCDS
    return program


@triton.jit
def grouped_order(tile, row_tiles, column_tiles, group_m):
    """Sweeps bands of `group_m` row tiles, so that tiles that run together share operands."""
    band_tiles = group_m * column_tiles
    top = tile // band_tiles * group_m
    height = tl.minimum(row_tiles - top, group_m)
    within = tile % band_tiles
    return top + within % height, within // height


@triton.jit
def expert_sizes(rows_per_expert, experts, m, LANES: tl.constexpr):
    """The host never sees these counts, so any that would leave the m rows are cut short."""
    lanes = tl.arange(0, LANES)
    sizes = tl.load(rows_per_expert + lanes, mask=lanes < experts, other=0)
    return tl.minimum(tl.maximum(sizes, 0), m).to(tl.int32)


@triton.jit
def _add_fours(a0, a1, a2, a3, b0, b1, b2, b3):
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3


@triton.jit
def find_expert(row_tile, sizes, tiles, tile_ends, BLOCK_M: tl.constexpr):
    """The expert that owns a row tile, the tile's first row, and where the expert's rows end."""
    before = tile_ends <= row_tile
    begun = tile_ends - tiles <= row_tile
    # One reduction for all four, since each costs a round of barriers.
    expert, tiles_before, start, end = tl.reduce(
        (
            before.to(tl.int32),
            tl.where(before, tiles, 0),
            tl.where(before, sizes, 0),
            tl.where(begun, sizes, 0),
        ),
        0,
        _add_fours,
    )
    return expert, start + (row_tile - tiles_before) * BLOCK_M, end


@triton.jit
def stream_shares(tiles, programs, row_tiles, group_m, steps):
    """Stream-k: how the tiles that would make a ragged last wave are shared along k.

    They are taken in strips of adjacent rows. A team of programs takes a strip's tiles side by
    side, so that it reads their weights from memory once. Each team has an equal run of the strips'
    steps. Gives the tiles before the strips, the size of a team, the strips, and a team's steps.
    """
    whole = tiles // programs * programs
    team = tl.minimum(tl.minimum(row_tiles, group_m), programs)
    strips = tl.cdiv(tiles - whole, team)
    share = tl.maximum(tl.cdiv(strips * steps, programs // team), tl.minimum(steps, _LEAST_SHARE))
    return whole, team, strips, share


@triton.jit
def sum_slot(program, index):
    """Where a program leaves the sum for the `index`-th tile that its run meets."""
    return program * MOST_SUMS + index
