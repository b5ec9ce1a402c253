"""Cut the implicit GEMM into output tiles, and each tile's sum into steps.

A program owns a *tile*: `GEMM.pixels` consecutive pixels of one phase of the flattened batch, for `GEMM.channels`
channels. Its sum goes in *steps* of `GEMM.depth` terms. A step is some channels of one tap. Where the channels are too
few for that it is *folded*, and holds whole rows of taps, or a piece of one row, with all of their channels.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..norm.forward import Mode
from ..norm.tile import multiple_of
from .access import Access, TileCoords
from .geometry import Axis, begin_walk


class Gemm(NamedTuple):
    """The compile-time settings of the implicit GEMM. None of them depends on the batch size."""

    rows: Axis
    columns: Axis
    source_channels: int
    channels: int
    pixels: int
    depth: int
    folded: bool
    tap_rows: int  # in a folded step
    pieces: int  # steps to a tap, or if folded to a row of taps
    per_sample: bool  # no tile spans two samples
    channel_run: int  # divides the number of output channels
    column_run: int  # divides the width of a phase
    source: Access
    weight: Access
    out: Access  # or dy, in the weight's gradient
    saved: Access
    weight_transposed: bool  # its output channels lie closer together than its source channels
    tf32: bool
    mode: Mode
    leading: int  # the activation before the convolution


class Extent(NamedTuple):
    source_height: int
    source_width: int
    channels: int
    height: int
    width: int
    phase_width: int
    pitch: int  # pixels of one phase from a sample to the next


class OutputTile(NamedTuple):
    channel: Any  # [GEMM.channels]
    channel_mask: Any
    sample: Any  # [GEMM.pixels]
    row: Any
    column: Any
    mask: Any
    owner: Any  # the one sample, where tiles keep to one, else 0


class Step(NamedTuple):
    """The taps and channels of one step of the sum: [GEMM.depth] each, or [1] where the step has one value."""

    down: Any  # which of the phase's taps
    right: Any
    channel: Any
    mask: Any


@triton.jit
def channels_of(channel_tile, extent, GEMM: tl.constexpr):
    channel = channel_tile * GEMM.channels + tl.arange(0, GEMM.channels)
    return channel, channel < multiple_of(extent.channels, GEMM.channel_run)


@triton.jit
def split_program(program, extent, GEMM: tl.constexpr):
    """Split a program's index into a channel tile, a phase, and what is left.

    Neighbouring programs touch the same lines, and find them in L2.
    """
    PHASES: tl.constexpr = GEMM.rows.phases * GEMM.columns.phases
    channel_tiles = tl.cdiv(extent.channels, GEMM.channels)
    return program % channel_tiles, program // channel_tiles % PHASES, program // channel_tiles // PHASES


@triton.jit
def _divide(value, divisor):
    """Return the quotient and the remainder by unsigned division, which takes fewer instructions."""
    value, divisor = value.to(tl.uint32), tl.cast(divisor, tl.uint32)
    return (value // divisor).to(tl.int32), (value % divisor).to(tl.int32)


@triton.jit
def tile_at(channel_tile, phase, pixel_tile, extent, batch, GEMM: tl.constexpr):
    channel, channel_mask = channels_of(channel_tile, extent, GEMM)
    # Counting in runs proves to Triton that a run's columns are contiguous, which a remainder's remainder would hide.
    # It would then move one value at a time, with neighbouring threads in different channels.
    RUN: tl.constexpr = GEMM.column_run
    pixel = pixel_tile * GEMM.pixels + tl.arange(0, GEMM.pixels)
    run, pitch = pixel // RUN, extent.pitch // RUN
    sample, position = _divide(run, pitch)
    row, column = _divide(position, extent.phase_width // RUN)
    column = column * RUN + tl.arange(0, GEMM.pixels) % RUN
    mask = run < batch * pitch
    if GEMM.rows.phases > 1:
        row = row * GEMM.rows.phases + phase // GEMM.columns.phases
    if GEMM.columns.phases > 1:
        column = column * GEMM.columns.phases + phase % GEMM.columns.phases
        mask &= column < extent.width
    if GEMM.rows.phases > 1 or GEMM.per_sample:
        mask &= row < extent.height
    owner = pixel_tile * GEMM.pixels // extent.pitch if GEMM.per_sample else 0
    return OutputTile(channel, channel_mask, sample, row, column, mask, owner)


@triton.jit
def coords_of(tile):
    mask = tile.channel_mask[:, None] & tile.mask[None, :]
    return TileCoords(tile.sample[None, :], tile.channel[:, None], tile.row[None, :], tile.column[None, :], mask)


@triton.jit
def walk_rows(tile, phase, side, extent, GEMM: tl.constexpr):
    row_phase = phase // GEMM.columns.phases
    return begin_walk(tile.row, tile.mask, row_phase, side, extent.height, extent.source_height, GEMM.rows)


@triton.jit
def walk_columns(tile, phase, side, extent, GEMM: tl.constexpr):
    column_phase = phase % GEMM.columns.phases
    return begin_walk(tile.column, tile.mask, column_phase, side, extent.width, extent.source_width, GEMM.columns)


@triton.jit
def count_steps(row_taps, column_taps, GEMM: tl.constexpr):
    if GEMM.folded:
        count = tl.where(column_taps.count > 0, tl.cdiv(row_taps.count, GEMM.tap_rows), 0)
    else:
        count = row_taps.count * column_taps.count
    return count * GEMM.pieces


@triton.jit
def step_at(number, row_taps, column_taps, GEMM: tl.constexpr):
    outer = tl.full((1,), number // GEMM.pieces, tl.int32)
    index = number % GEMM.pieces * GEMM.depth + tl.arange(0, GEMM.depth)
    if not GEMM.folded:
        width = tl.maximum(column_taps.count, 1)
        down, right, channel = outer // width, outer % width, index
        mask = (channel < GEMM.source_channels) & (column_taps.count > 0)
    else:
        down, right, channel = outer, index // GEMM.source_channels, index % GEMM.source_channels
        mask = right < GEMM.tap_rows * GEMM.columns.most
        if GEMM.tap_rows > 1:
            down, right = outer * GEMM.tap_rows + right // GEMM.columns.most, right % GEMM.columns.most
        mask &= right < column_taps.count
    return Step(down, right, channel, mask & (down < row_taps.count))


@triton.jit
def taps_at(step, row_taps, column_taps, GEMM: tl.constexpr):
    """Return the row and the column in the weight of a step's taps."""
    return row_taps.first + step.down * GEMM.rows.period, column_taps.first + step.right * GEMM.columns.period
