"""Layers that wait to run on one tensor, each on the result of the last, and how they run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._activations import MODULES, PRELU, described, saves_output, works_in_place
from .._compat import functorch_is_active
from .._dispatch import journal
from .._dispatch.choice import FLOATS, PLAIN_TYPES, within_reach
from .._dispatch.dispatcher import call
from .._ops.norm.op import NormOp, settings
from ..nn._children import IDENTITIES
from ..nn._conv_pattern import UPSAMPLERS, match_epilogue
from ..nn._matching import MAKERS, run_convolution_with_residual, run_fusable, run_norm_with, run_up_to_a_convolution
from ..nn._norm import NORMS, TAKE_OPERANDS, is_layer_norm, running_statistics
from .functions import ConvCall

_SAVE_NO_INPUT = (*UPSAMPLERS, *IDENTITIES, nn.ReLU)


class Head(NamedTuple):
    """A call of a convolution of `torch.nn.functional`, which can only begin a chain."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    conv: ConvCall


class Product(NamedTuple):
    multiply: Callable[[Any, Any], Any]  # of the norm's result and the factor
    scale: Tensor
    unit: float  # The factor is this plus the scale.


class Sum(NamedTuple):
    add: Callable[[Any, Any], Any]  # of the chain's result and the residual
    residual: Any
    activates: bool  # The op would then save the residual, so nothing may change that later.


class Chain:
    """A rewritten method's variables hold one of these in place of its result.

    It is layers, then a product, a sum and an activation. A *parked* chain is one norm whose result is about to be
    multiplied or viewed, and it lets the code that makes the factor or the shape run first.
    """

    __slots__ = ("activation", "head", "input_changes", "layers", "parked", "product", "sum", "value", "view", "waits")

    def __init__(self, x: Tensor, layers: list[Any], input_changes: bool, head: Head | None = None) -> None:
        self.value, self.waits, self.parked = x, True, False  # `value` is the input until the chain has run.
        self.layers, self.input_changes, self.head = layers, input_changes, head
        self.product: Product | None = None
        self.sum: Sum | None = None
        self.view: tuple[int, ...] | None = None  # the shape that a lone norm's result takes, in place of those two
        self.activation: Any = None

    def extend(self, layers: list[Any]) -> bool:
        """Append the layers if they can follow."""
        working = [layer for layer in layers if type(layer) not in IDENTITIES]
        if self.sum is None and self.product is None and self.view is None:
            self.layers += working
            self.parked &= not working
            return True
        if len(working) != 1 or type(working[0]) not in MODULES or self.activation is not None:
            return not working
        name, slope = described(working[0])
        if self.view is not None:  # Only PReLU depends on the shape.
            fits = name is not None and name != PRELU
        elif self.layers:
            fits = name is not None and (self.sum is None or self.sum.activates)
        else:  # A sum by itself. Saving both terms would take more memory than PyTorch does.
            fits = saves_output(name, slope, works_in_place(working[0]))
        if fits:
            self.activation, self.parked = working[0], False
        return fits

    def takes_a_residual(self) -> bool:
        ends_in_a_norm = len(self.layers) > 0 and type(self.layers[-1]) in TAKE_OPERANDS
        return ends_in_a_norm and self.sum is None and self.activation is None and self.view is None

    def norm_may_follow(self, other: "Chain") -> bool:
        """Return whether its last norm gives the same result and statistics if it runs after the other chain."""
        private_input = len(self.layers) > 1 and isinstance(self.layers[-2], MAKERS)
        norm = self.layers[-1]
        if not isinstance(norm, nn.Module) or other.head is not None:
            return False
        return private_input and all(layer is not norm and isinstance(layer, nn.Module) for layer in other.layers)

    def may_wait_for(self, other: "Chain") -> bool:
        """Return whether this parked norm gives the same result and statistics if it runs after the other chain."""
        working = [layer for layer in other.layers if type(layer) not in IDENTITIES]
        writes_a_copy = other.head is not None or not working or isinstance(working[0], (*MAKERS, *NORMS))
        if not writes_a_copy and other.works_in_place():
            return False
        if not running_statistics(self.layers[0]):
            return True
        return (
            other.sum is None and not any(type(layer) in NORMS for layer in working) and not self.updates(other.value)
        )

    def updates(self, tensor: Tensor) -> bool:
        """Return whether this parked norm may change the tensor."""
        buffers = running_statistics(self.layers[0])
        if not buffers or is_dynamo_compiling() or not all(map(_has_memory, (tensor, *buffers))):
            return len(buffers) > 0
        return any(one.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr() for one in buffers)

    def expect_changes_of(self, values: Sequence[Any]) -> None:
        """Note that these may be changed in place once the chain has run."""
        for one in values:
            value = one.value if type(one) is Chain and not one.waits else one
            self.input_changes |= self.value is value
            if self.product is not None and self.product.scale is value and self.product.unit:
                self.product = self.product._replace(scale=self.product.unit + value, unit=0.0)
            if self.sum is not None and self.sum.residual is value:
                self.sum = self.sum._replace(activates=False)

    def _run_what_saves_no_input(self) -> None:
        """Run leading layers by themselves, if a fused op would save an input that is going to change."""
        while self.input_changes and self.layers and self.head is None and _saves_no_input(self.layers[0]):
            y = self.layers[0](self.value)
            self.input_changes, self.value, self.layers = y is self.value, y, self.layers[1:]
        self.input_changes = False

    def run_up_to_the_norm(self, but_its_convolution: bool) -> None:
        self._run_what_saves_no_input()
        if but_its_convolution and self.head is None and len(self.layers) > 1:
            self.value, count = run_up_to_a_convolution(self.layers, self.value, len(self.layers) - 1)
            self.layers = self.layers[count:]
        else:
            self.value, self.layers, self.head = self._run(self.layers[:-1]), self.layers[-1:], None

    def works_in_place(self) -> bool:
        return self.sum is not None or any(works_in_place(layer) for layer in self.layers)

    def run(self) -> None:
        if self.input_changes:
            self._run_what_saves_no_input()
        if self.view is not None:
            self.value = run_fusable(self._with_activation(self.layers), self.value, False).view(self.view)
        elif self.product is not None:
            self.value = self._modulated_norm(self.product, self.sum)
        elif self.sum is None:
            self.value = run_fusable(self.layers, self.value, False) if self.head is None else self._run(self.layers)
        elif self.layers:
            self.run_up_to_the_norm(True)
            self.value = self._norm_and_sum(self.sum)
        else:
            self.value = self._sum_alone(self.sum)
        self.waits, self.head, self.product, self.sum = False, None, None, None

    def _run(self, layers: list[Any]) -> Tensor:
        x, head = self.value, self.head
        if head is not None:
            calls = [head.function, *layers]
            pattern = match_epilogue(head.conv.params, head.conv.channels, calls, 0)
            if pattern.end == 1 or x.dim() != 4:
                x = head.function(x, *head.args, **head.keywords)
            else:
                x, layers = pattern.convolve(calls, x, head.conv.weight, head.conv.bias), calls[pattern.end :]
                _credit(calls[: pattern.end])
        return run_fusable(layers, x, head is not None) if layers else x

    def _activated(self, y: Any) -> Any:
        return y if self.activation is None else self.activation(y)

    def _with_activation(self, layers: list[Any]) -> list[Any]:
        return layers if self.activation is None else [*layers, self.activation]

    def _norm_and_sum(self, total: Sum) -> Tensor:
        norm = self.layers[-1]
        if len(self.layers) > 1:
            whole = self._with_activation(self.layers)
            y = run_convolution_with_residual(whole, self.value, total.residual) if _is_dense(total.residual) else None
            if y is not None:
                _credit((*self.layers, total.add, self.activation))
                return y
            self.run_up_to_the_norm(False)
        if not _alike(self.value, total.residual):
            return self._activated(total.add(run_fusable([norm], self.value, False), total.residual))
        y = run_norm_with(self._with_activation([norm]), self.value, total.residual)
        _credit((norm, total.add, self.activation))
        return y

    def _modulated_norm(self, product: Product, total: Sum | None) -> Tensor:
        x, norm, (multiply, scale, unit) = self.value, self.layers[0], product
        shift = None if total is None else total.residual
        given = [scale] if shift is None else [scale, shift]
        if all(_modulates(x, one, norm) and one.dtype == scale.dtype for one in given):
            if torch.is_grad_enabled():  # PyTorch saves neither, so they may yet change. Small ones are cheap to copy.
                scale, unit = (unit + scale, 0.0) if unit and scale.shape != x.shape else (scale, unit)
                shift = shift.clone() if shift is not None and shift.shape != x.shape else shift
            y = run_norm_with(self._with_activation([norm]), x, shift, scale, unit)
            _credit((norm, multiply, total and total.add, self.activation))
            return y
        y = multiply(run_fusable([norm], x, False), unit + scale if unit else scale)
        return self._activated(y if total is None else total.add(y, shift))

    def _sum_alone(self, total: Sum) -> Tensor:
        x, activation = self.value, self.activation
        if activation is None or not (within_reach(x) and x.dim() > 2 and _alike(x, total.residual) and _is_usual(x)):
            return self._activated(total.add(x, total.residual))
        op = NormOp(settings("none", 0, False, 0.0, 0.0, described(activation)), (), works_in_place(activation))
        y = call(op, x, total.residual, *[None] * 8)[0]
        _credit((total.add, activation))
        return y


def _saves_no_input(layer: Any) -> bool:
    """An activation that works in place saves its output, or a copy."""
    return type(layer) in _SAVE_NO_INPUT or works_in_place(layer)


def _is_dense(x: Any) -> bool:
    return type(x) is Tensor and not x.is_nested and x.layout == torch.strided


def _has_memory(x: Tensor) -> bool:
    return type(x) in PLAIN_TYPES and x.layout == torch.strided and not functorch_is_active()


def _alike(x: Any, residual: Any) -> bool:
    """Return whether both are dense tensors of one shape, dtype and layout.

    If they are not, the sum's shape, dtype or layout depends on how it was written.
    """
    if not _is_dense(x) or not _is_dense(residual):
        return False
    return x.shape == residual.shape and x.dtype == residual.dtype and x.stride() == residual.stride()


def _is_channels_last(x: Tensor) -> bool:
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return x.dim() in (4, 5) and x.is_contiguous(memory_format=layout) and not x.is_contiguous()


def _is_usual(x: Tensor) -> bool:
    """Return whether it has a layout that our results can have."""
    return x.is_contiguous() or _is_channels_last(x)


def _modulates(x: Any, other: Tensor, norm: Any) -> bool:
    """Return whether a product or sum with `other`, in either order, has the shape and layout of the norm's result."""
    if not within_reach(x) or not _is_dense(other) or other.dtype not in FLOATS or other.device != x.device:
        return False
    sizes = list(zip(other.shape[::-1], x.shape[::-1], strict=False))
    if not 0 < other.dim() <= x.dim() or not all(a == 1 or a == b for a, b in sizes):
        return False
    if other.shape == x.shape and not is_dynamo_compiling() and other.is_inference() != x.is_inference():
        return False  # It could not be saved.
    keeps_layout = not x.is_contiguous() and not is_layer_norm(norm)
    if keeps_layout and other.shape == x.shape:
        return _is_channels_last(x) and other.stride() == x.stride()
    if keeps_layout and any(a != 1 for a, _ in sizes[: x.dim() - 2]):
        return False
    strides = [stride for size, stride in zip(other.shape, other.stride(), strict=True) if size != 1]
    return all(a >= b for a, b in zip(strides, strides[1:], strict=False))  # noqa: RUF007


def _credit(layers: Sequence[Any]) -> None:
    if journal.listener is not None:
        journal.listener.credit(layers)
