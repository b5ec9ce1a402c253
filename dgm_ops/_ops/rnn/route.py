"""The work of a stack of recurrent layers: one plan each way, and one autograd node."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch.derivatives import through_reference
from ..._dispatch.launchers import Launcher
from ..._dispatch.plan import Results, Steps, Tensors
from ...kernels.layout import empty, recurrent_results
from ...kernels.settings import Recurrence, RecurrenceGradients
from . import reference
from .stack import Stack

_aten = torch.ops.aten
_INPUTS = (
    "Tensor x, Tensor? h0, Tensor? c0, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, Tensor? w_ih_reverse, "
    "Tensor? w_hh_reverse, Tensor? b_ih_reverse, Tensor? b_hh_reverse, Tensor? starts, Tensor? resets"
)


def _fake_forward(recurrence: Recurrence, x: Tensor, h0: Any, c0: Any, *weights: Any) -> Any:
    return recurrent_results(recurrence, x, weights[1], 1 if weights[4] is None else 2)


def _fake_backward(recurrence: Recurrence, needs: RecurrenceGradients, *tensors: Any) -> Any:
    wanted = (needs.dx, True, True, *(needs.dw_ih, needs.dw_hh, needs.dbias, needs.dbias) * 2)
    inputs = zip(tensors[6:-2], wanted, strict=True)
    return tuple(tensor.new_empty(tensor.shape) if want and tensor is not None else None for tensor, want in inputs)


def _flops(of_input: int, of_state: int, x: Sequence[int], h0: Any, c0: Any, *weights: Any) -> int:
    """Count this many products with each of the two weight matrices."""
    per_row = of_input * math.prod(weights[0]) + of_state * math.prod(weights[1])
    return 2 * math.prod(x[:-1]) * per_row * (1 if weights[4] is None else 2)


recurrent_forward = Launcher(
    "rnn.launch", "recurrent_forward", [Recurrence], _INPUTS,
    "(Tensor, Tensor, Tensor?, Tensor?, Tensor?, Tensor?)", _fake_forward, lambda _, *shapes: _flops(1, 1, *shapes),
)  # fmt: skip
recurrent_backward = Launcher(
    "rnn.launch", "recurrent_backward", [Recurrence, RecurrenceGradients],
    f"Tensor? dy, Tensor? dh_n, Tensor? dc_n, Tensor? dcells, Tensor gates, Tensor? kept, {_INPUTS}",
    f"({', '.join(['Tensor?'] * 11)})", _fake_backward,
    lambda _, needs, *shapes: _flops(needs.dx + needs.dw_ih, 1 + needs.dw_hh, *shapes[6:]),
)  # fmt: skip


class _SavedLayer(NamedTuple):
    x: Any  # None in the first layer
    mask: Any  # of the dropout that made x
    gates: Any
    kept: Any


class RnnRoute(NamedTuple):
    """Takes x, h0, c0, the weights, the first row of each packed step, and the resets. Gives y, h_n, c_n and cells."""

    stack: Stack
    backend: str
    autocast: torch.dtype | None

    @property
    def name(self) -> str:
        return "Rnn"

    @property
    def unhooked(self) -> int:
        return self.differentiable  # the packed steps' first rows

    def has_double_backward(self, needs: Sequence[bool]) -> bool:
        return False

    @property
    def differentiable(self) -> int:
        return 3 + self.stack.layers * self.stack.directions * self.stack.weights_per_direction

    def prepare(self, *inputs: Any) -> Tensors:
        *tensors, batch_sizes, resets = inputs
        if self.autocast is not None:
            tensors = [None if tensor is None else tensor.to(self.autocast) for tensor in tensors]
        x, starts = tensors[0].contiguous(), None
        if batch_sizes is not None:
            # From pinned memory the copy waits for nothing, and a CUDA graph can hold it.
            firsts = [0, *itertools.accumulate(batch_sizes.tolist())]
            starts = torch.tensor(firsts, dtype=torch.int32, device="cpu", pin_memory=x.is_cuda)
            starts = starts.to(x.device, non_blocking=True)
        return x, *tensors[1:], starts, resets

    def _recurrence(self, layer: int, training: bool) -> Recurrence:
        stack = self.stack
        return Recurrence(
            stack.cell, self.backend, training, stack.return_cells and layer == stack.layers - 1, stack.packed_batch
        )

    def _eight(self, layer: int, weights: Sequence[Any]) -> list[Any]:
        """Return a layer's part of the weights as the launchers take it, with None for those that it lacks."""
        directions = (*self.stack.of_layer(layer, weights), ())[:2]
        return [weight for some in directions for weight in (*some, None, None, None, None)[:4]]

    def forward(self, steps: Steps, training: bool, *inputs: Any) -> Results:
        stack, (x, h0, c0, *weights, starts, resets) = self.stack, inputs
        saved: list[Any] = list(inputs)
        finals: list[tuple[Any, Any]] = []
        for layer in range(stack.layers):
            mask = None
            if layer and stack.dropout:
                x, mask = steps.call(
                    _aten.native_dropout.default, x, stack.dropout, True,
                    like=lambda x=x: (empty(x.shape, x.dtype), empty(x.shape, torch.bool)),  # type: ignore[misc]
                )  # fmt: skip
            y, h_n, c_n, cells, gates, kept = recurrent_forward(
                steps, self._recurrence(layer, training), x, *stack.states_of(layer, h0, c0),
                *self._eight(layer, weights), starts, resets,
            )  # fmt: skip
            saved += _SavedLayer(x if layer else None, mask, gates, kept)
            x, finals = y, [*finals, (h_n, c_n)]
        return Results((x, *_joined(steps, finals), cells), saved)

    def _unpack(self, saved: Sequence[Any]) -> tuple[Sequence[Any], list[_SavedLayer]]:
        count, size = self.differentiable + 2, len(_SavedLayer._fields)
        return saved[:count], [_SavedLayer(*saved[at : at + size]) for at in range(count, len(saved), size)]

    def backward(self, steps: Steps, needs: Sequence[bool], training: bool, saved: Any, grads: Any) -> Results:
        stack, (dy, dh_n, dc_n, dcells) = self.stack, grads
        (x, h0, c0, *weights, starts, resets), layers = self._unpack(saved)
        size = stack.directions * stack.weights_per_direction
        dweights: list[Any] = [None] * len(weights)
        dstates: list[Any] = []
        for layer, own in reversed(list(enumerate(layers))):
            eight = self._eight(layer, needs[3:])
            w_ih, w_hh, b_ih, b_hh = (bool(eight[at] or eight[at + 4]) for at in range(4))
            dx = any(needs[: 3 + layer * size]) if layer else needs[0]
            dy, dh0, dc0, *found = recurrent_backward(
                steps, self._recurrence(layer, True), RecurrenceGradients(dx, w_ih, w_hh, b_ih or b_hh),
                dy, *stack.states_of(layer, dh_n, dc_n), dcells, own.gates, own.kept, own.x if layer else x,
                *stack.states_of(layer, h0, c0), *self._eight(layer, weights), starts, resets,
            )  # fmt: skip
            per_direction = [found[at : at + stack.weights_per_direction] for at in (0, 4)[: stack.directions]]
            dweights[layer * size : (layer + 1) * size] = itertools.chain(*per_direction)
            dstates, dcells = [(dh0, dc0), *dstates], None
            if not dx:
                break
            if own.mask is not None:
                dy = steps.call(
                    _aten.native_dropout_backward.default, dy, own.mask, stack.dropout_scale,
                    like=lambda dy=dy: empty(dy.shape, dy.dtype),  # type: ignore[misc]
                )  # fmt: skip
        return Results((dy, *(_joined(steps, dstates) if needs[1] or needs[2] else (None, None)), *dweights))

    def reference_backward(self, needs: Sequence[bool], saved: Any, grads: Tensors) -> Tensors:
        (*inputs, starts, resets), layers = self._unpack(saved)
        batch_sizes = None if starts is None else starts.diff().tolist()

        def drop(layer: int, x: Tensor) -> Tensor:
            return x * layers[layer].mask * self.stack.dropout_scale

        def again(x: Tensor, h0: Any, c0: Any, *weights: Any) -> Any:
            return reference.recurrent_stack(self.stack, x, h0, c0, weights, batch_sizes, resets, drop)

        return through_reference(again, inputs, needs, grads)


def _joined(steps: Steps, states: Sequence[tuple[Any, Any]]) -> list[Tensor | None]:
    """Return h and c of all layers, given each layer's pair."""
    return [None if parts[0] is None else steps.concatenate(parts) for parts in zip(*states, strict=True)]
