"""Convolution, or its adjoint, as a matrix product whose right operand is never built.

    out[channel, pixel] = sum over (tap, depth) of weight[channel, tap, depth] * source[depth, where pixel meets tap]

`tile.py` cuts the product into tiles, and `geometry.py` says where a pixel meets a tap.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..activation import activate
from ..dot import dot
from .access import TileCoords, load_at
from .geometry import NEAREST, meet, meet_copy, stencil
from .prologue import apply_prologue, load_coefficients
from .tile import count_steps, step_at, taps_at, walk_columns, walk_rows


class Source(NamedTuple):
    tensor: Any
    strides: Any
    has_prologue: Any  # None if not. Triton 3.6 cannot compare `prologue` with None, because its fields may be.
    prologue: Any  # the norm's backward, applied to the values as they load
    slope: Any  # of the leading activation, or None if the tensor is dy


@triton.jit
def _load_source(source, tile, step, row, column, inside, GEMM: tl.constexpr):
    mask = inside & tile.mask[None, :] & step.mask[:, None]
    coords = TileCoords(tile.sample[None, :], step.channel[:, None], row, column, mask)
    values = load_at(source.tensor, source.strides, coords, GEMM.source)
    if source.has_prologue is not None:
        prologue, group = source.prologue, tile.owner * GEMM.source_channels + step.channel
        coefficients = load_coefficients(prologue, step.channel, group, step.mask)
        saved = load_at(prologue.saved, prologue.strides, coords, GEMM.saved)
        values = apply_prologue(values, saved, mask, coefficients, prologue.scalars, GEMM.mode)[0]
    if GEMM.leading and source.slope is not None:  # Every activation takes 0 to 0, so the padding stays.
        values = activate(values.to(tl.float32), source.slope, GEMM.leading)
    return values


# The next two sum in a loop. Without one, Triton takes every term through shared memory and adds them up afterwards.
@triton.jit
def _interpolate(source, tile, step, row, column, inside, extent, GEMM: tl.constexpr):
    rows, columns = stencil(row, extent.source_height, GEMM.rows), stencil(column, extent.source_width, GEMM.columns)
    values = tl.zeros((GEMM.depth, GEMM.pixels), tl.float32)
    for farther in range(2):
        mixed = tl.where(farther == 1, rows[1], rows[0])
        row_weight = tl.where(farther == 1, rows[2], 1 - rows[2])
        near = _load_source(source, tile, step, mixed, columns[0], inside, GEMM).to(tl.float32)
        far = _load_source(source, tile, step, mixed, columns[1], inside, GEMM).to(tl.float32)
        values += near * (row_weight * (1 - columns[2]))
        values += far * (row_weight * columns[2])
    return values


@triton.jit
def _sum_copies(source, tile, step, rows, columns, extent, GEMM: tl.constexpr):
    values = tl.zeros((GEMM.depth, GEMM.pixels), tl.float32)
    for row_copy in range(GEMM.rows.copies):
        down = meet_copy(rows, step.down, row_copy, extent.height, extent.source_height, GEMM.rows)
        for column_copy in tl.static_range(GEMM.columns.copies):
            right = meet_copy(columns, step.right, column_copy, extent.width, extent.source_width, GEMM.columns)
            term = _load_source(source, tile, step, down[0], right[0], down[1] & right[1], GEMM)
            values += term.to(tl.float32) * (down[2] * right[2])
    return values


@triton.jit
def gather(source, tile, step, rows, columns, extent, GEMM: tl.constexpr):
    """Load one step of the right operand: [GEMM.depth, GEMM.pixels], in the source's dtype."""
    if GEMM.rows.copies > 1:
        values = _sum_copies(source, tile, step, rows, columns, extent, GEMM)
    else:
        row, row_inside = meet(rows, step.down, extent.source_height, GEMM.rows)
        column, column_inside = meet(columns, step.right, extent.source_width, GEMM.columns)
        inside = row_inside & column_inside
        if not GEMM.rows.upsampling:
            values = _load_source(source, tile, step, row, column, inside, GEMM)
        elif GEMM.rows.upsampling == NEAREST:
            values = _load_source(source, tile, step, row >> 1, column >> 1, inside, GEMM)
        else:
            values = _interpolate(source, tile, step, row, column, inside, extent, GEMM)
    return values.to(source.tensor.dtype.element_ty)


@triton.jit
def _load_weights(weight, strides, tile, step, taps, GEMM: tl.constexpr):
    """Load one step of the weight, [GEMM.channels, GEMM.depth]. Its outer axis takes the place of the samples."""
    if GEMM.weight_transposed:
        mask = tile.channel_mask[None, :] & step.mask[:, None]
        coords = TileCoords(tile.channel[None, :], step.channel[:, None], taps[0][:, None], taps[1][:, None], mask)
        weights = tl.trans(load_at(weight, strides, coords, GEMM.weight))
    else:
        mask = tile.channel_mask[:, None] & step.mask[None, :]
        coords = TileCoords(tile.channel[:, None], step.channel[None, :], taps[0][None, :], taps[1][None, :], mask)
        weights = load_at(weight, strides, coords, GEMM.weight)
    return weights


@triton.jit
def convolve(source, weight, w_strides, tile, phase, extent, GEMM: tl.constexpr):
    """Compute one tile of the output, as float32 [GEMM.channels, GEMM.pixels]."""
    total = tl.zeros((GEMM.channels, GEMM.pixels), tl.float32)
    for row_side in range(GEMM.rows.sides):
        rows = walk_rows(tile, phase, row_side, extent, GEMM)
        # Few tiles have a reflected row, and finding the taps of each column's side takes barriers.
        sides = tl.where(rows.taps.count > 0, GEMM.columns.sides, 0) if GEMM.rows.sides > 1 else GEMM.columns.sides
        for column_side in range(sides):
            columns = walk_columns(tile, phase, column_side, extent, GEMM)
            for number in range(count_steps(rows.taps, columns.taps, GEMM)):
                step = step_at(number, rows.taps, columns.taps, GEMM)
                values = gather(source, tile, step, rows, columns, extent, GEMM)
                taps = taps_at(step, rows.taps, columns.taps, GEMM)
                total = dot(_load_weights(weight, w_strides, tile, step, taps, GEMM), values, total, GEMM.tf32)
    return total
