"""From a tile's sum to memory: scales, bias, activation, row weights, quantisation, scatter."""

import triton
import triton.language as tl

from tilewright.matmul.kernels.activation import activate, is_gated
from tilewright.matmul.kernels.indices import indexed_rows, store_rows
from tilewright.matmul.kernels.operands import halved_column, stacked_columns
from tilewright.matmul.kernels.training import keep_linear, through_activation


@triton.jit
def finished(tile, extras, rows, live, DTYPE: tl.constexpr, ACTIVATION: tl.constexpr):
    """The steps that need the whole sum over k."""
    tile = activate(tile, ACTIVATION)
    if extras.row_weights is not None:
        tile *= tl.load(extras.row_weights + rows, mask=live, other=0.0).to(tl.float32)[:, None]
    if extras.out_scale is not None:
        tile *= 1.0 / tl.load(extras.out_scale).to(tl.float32)
    if DTYPE.is_fp8():
        # GPUs differ in whether the conversion saturates.
        LIMIT: tl.constexpr = 57344.0 if DTYPE.is_fp8e5() else 448.0
        tile = tl.where(tile > LIMIT, LIMIT, tl.where(tile < -LIMIT, -LIMIT, tile))
    return tile.to(DTYPE)


@triton.jit
def _vector(base, strides, batch, lines, live):
    offsets = batch.to(tl.int64) * strides[0] + lines.to(tl.int64) * strides[1]
    return tl.load(base + offsets, mask=live, other=0.0).to(tl.float32)


@triton.jit
def _write_piece(tile, column, out, extras, strides, place, own, sizes, split, V: tl.constexpr):
    batch, weight, row, row_end, _ = place
    m, n, out_n, split_k, a_rows = sizes
    rows = row + tl.arange(0, V.block_m)
    live = (rows >= own[2]) & (rows < row_end)
    columns = column + tl.arange(0, tile.shape[1])
    in_b = stacked_columns(columns, out_n) if V.stacked != "" else columns
    if extras.a_scale is not None and not V.a_blocks:
        sources = indexed_rows(extras.gather, rows, live, a_rows if V.checked else None)[0]
        tile *= _vector(extras.a_scale, strides.a_scale, batch, sources, live)[:, None]
    if extras.b_scale is not None and not (V.mxfp4 or V.b_blocks):
        tile *= _vector(extras.b_scale, strides.b_scale, weight, in_b, columns < n)[None, :]
    if extras.bias is not None:
        wanted = (columns < n) & (split == 0)
        tile += _vector(extras.bias, strides.bias, weight, in_b, wanted)[None, :]

    if V.partial == "streamed":
        store_rows(out, tile, rows - own[2], live, column - own[4], V.block_n, first_column=0)
    elif V.partial == "split":
        slots = (batch.to(tl.int64) * m + rows) * split_k + split
        store_rows(out, tile, slots, live, column, n, own[4] if V.moves_columns else None)
    elif V.stage == "backward":
        through_activation(tile, out, rows, live, column, m, n, V)
    else:
        ACTIVATION: tl.constexpr = V.activation
        first_column = own[4]
        if is_gated(ACTIVATION):
            column = halved_column(column, tile.shape[1])
            first_column = halved_column(first_column, V.block_n)
        if V.stage == "forward":
            keep_linear(tile, out, rows, live, column, out_n, ACTIVATION)
        elif V.out_descriptor == 0:
            result = finished(tile, extras, rows, live, out.dtype.element_ty, ACTIVATION)
            first = batch.to(tl.int64) * m
            targets, live = indexed_rows(extras.scatter, rows, live, m if V.checked else None)
            start = first_column if V.moves_columns else None
            store_rows(out, result, first + targets, live, column, out_n, start)
        else:
            result = finished(tile, extras, rows, live, out.dtype, ACTIVATION)
            if V.out_descriptor == 3:
                out.store([batch, row, column], result[None, :, :])
            else:
                out.store([row, column], result)


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def write_tile(tile, out, extras, strides, place, own, sizes, split, V: tl.constexpr):
    """Writes what is the tile's `own` of what it computed for `place`.

    A tile leaves through shared memory. In pieces it needs less, which buys a pipeline stage.
    """
    PIECES: tl.constexpr = V.epilogue_subtile
    if PIECES == 1:
        pieces = (tile,)
    elif PIECES == 2:
        pieces = _halves(tile)
    else:
        left, right = _halves(tile)
        pieces = _halves(left) + _halves(right)
    for index in tl.static_range(PIECES):
        column = place[4] + index * (V.block_n // PIECES)
        _write_piece(pieces[index], column, out, extras, strides, place, own, sizes, split, V)
