"""The values that the matmul kernels are given. Triton accepts named tuples, but no dataclass."""

from typing import Any, NamedTuple

import triton


class Variant(NamedTuple):
    """What is fixed when the kernel is compiled. Nothing here varies with m but the plan."""

    block_m: int
    block_n: int
    block_k: int
    rest_m: int  # the smaller part of a tile that is no power of two high; otherwise 0
    short_m: int  # if not 0, a tile with no more rows than this computes only so many
    persistent: bool
    stream_k: bool
    swap_operands: bool
    epilogue_subtile: int
    xcd_swizzle: int
    weight_cache_modifier: str
    expert_lanes: int  # the number of experts, rounded up to a power of two; 0 if dense
    a_descriptor: int  # the rank of the TMA descriptor; 0 for a pointer
    b_descriptor: int
    out_descriptor: int
    moves_columns: bool  # a tile that overhangs n is moved back: see `inside` in operands.py
    a_k_major: bool
    b_k_major: bool
    even_k: bool  # no step runs past k
    partial: str  # "split" or "streamed", if a second kernel adds sums up and finishes them
    activation: str
    # How a tile takes stacked weights: as "pairs" of columns, or as two "halves" where columns are
    # contiguous. Its sum is interleaved either way. "" for any other weights.
    stacked: str
    checked: bool  # the indices are the user's: see indices.py
    mxfp4: bool
    own_decoding: bool  # of mxfp4, in place of Triton's
    num_stages: int
    input_precision: str
    imprecise_products: int  # 0 leaves the whole sum to the tensor cores
    halved: str  # "rows", "depth" or "": see halves.py
    await_products: bool  # each step's product ends before the next step begins
    overlap_launch: bool
    prefetch_depth: int  # of the weights, along k
    a_blocks: bool  # its scales change along k, so they are applied to each step's product
    b_blocks: bool
    stage: str = ""  # "forward" or "backward", if `out` is a `Trained`: see training.py
    stacked_gradient: bool = False  # whether the layer's gates come first


@triton.constexpr_function
def _plain(variant: Any) -> Variant:
    """Within a kernel it may be one of Triton's tuples, of its constants."""
    return Variant(*[getattr(field, "value", field) for field in variant])


@triton.constexpr_function
def with_rows(variant: Any, block_m: int) -> Variant:
    return _plain(variant)._replace(block_m=block_m, rest_m=0)


@triton.constexpr_function
def streamed(variant: Any) -> Variant:
    return _plain(variant)._replace(partial="streamed")


class Trained(NamedTuple):
    """The tensors of the epilogues in training.py. The forward pass has only the first two."""

    hidden: Any  # the activation's result. In the backward pass, times the routing weights
    linear: Any
    linear_gradient: Any = None
    terms: Any = None  # [pieces of a row, slots], which add up to the weights' gradient
    slots: Any = None
    weights: Any = None


class Extras(NamedTuple):
    """The optional tensors of a matmul."""

    bias: Any = None
    a_scale: Any = None
    b_scale: Any = None
    out_scale: Any = None
    rows_per_expert: Any = None
    gather: Any = None
    scatter: Any = None
    row_weights: Any = None


class Strides(NamedTuple):
    """In elements: between batches or experts, between rows of a or columns of b, and along k."""

    a: tuple[int, ...]
    b: tuple[int, ...]
    bias: tuple[int, ...]
    a_scale: tuple[int, ...]
    b_scale: tuple[int, ...]
