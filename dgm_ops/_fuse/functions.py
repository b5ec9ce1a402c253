"""The functions of PyTorch that can be fused, each as the layer that does the same."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._activations import ACTIVATIONS
from .._ops.conv.op import ConvParams, conv_params
from .._ops.norm import arguments
from ..nn._matching import is_immutable
from ..nn._norm import NormFunction

_CAPACITY = 1024


def _upsample(size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: Any = None) -> Any:
    doubles = size is None and type(scale_factor) in (int, float, tuple) and scale_factor in (2, (2, 2))
    return nn.Upsample(size, scale_factor, mode, align_corners) if doubles else None


def _reflection(pad: Any, mode: str = "constant") -> nn.Module | None:
    return nn.ReflectionPad2d(tuple(pad)) if mode == "reflect" and len(pad) == 4 else None


def _dropout(p: Any = 0.5, training: Any = True, inplace: Any = False) -> nn.Module | None:
    return nn.Identity() if type(training) is bool and 0 <= p <= 1 and (p == 0 or not training) else None


class _Adapter(NamedTuple):
    make: Callable[..., nn.Module | None]  # from the function's arguments after the input
    names: frozenset[str]  # of those


def _adapter(make: Any, *without: str, **fixed: Any) -> _Adapter:
    names = frozenset(inspect.signature(make).parameters) - {*without, *fixed}
    return _Adapter(functools.partial(make, **fixed) if fixed else make, names)


def _activation_adapter(module: type, function: Any) -> _Adapter:
    if function.__name__.endswith("_"):
        return _adapter(module, inplace=True)
    return _adapter(module) if function is getattr(F, function.__name__) else _adapter(module, "inplace")


AS_LAYER: dict[Any, _Adapter] = {
    **{
        function: _activation_adapter(activation.module, function)
        for activation in ACTIVATIONS.values()
        for function in activation.functions
        if function is not F.prelu
    },
    **dict.fromkeys((F.dropout, F.dropout2d, F.dropout3d), _adapter(_dropout)),
    F.interpolate: _adapter(_upsample),
    F.pad: _adapter(_reflection),
}
_layers: dict[Any, nn.Module | None] = {}  # Making a module takes as long as a whole fused call.


def _frozen(value: Any) -> Any:
    return tuple(value) if type(value) is list else value


def as_layer(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> nn.Module | None:
    """Return the layer that does what one of AS_LAYER does with these arguments, if there is one."""
    compiling = torch.compiler.is_dynamo_compiling()
    if not compiling:
        try:
            return _layers[(function, *keywords, *args, *keywords.values())]
        except (KeyError, TypeError):
            pass
    settings = (*map(_frozen, args), *map(_frozen, keywords.values()))
    key = (function, *keywords, *settings)
    make, names = AS_LAYER[function]
    if (
        not is_immutable(settings)
        or not names.issuperset(keywords)
        or len(args) > len(names) * (function is not F.gelu)
    ):
        return None
    if not compiling and key in _layers:  # An argument was a list.
        return _layers[key]
    try:
        layer = make(*settings[: len(args)], **dict(zip(keywords, settings[len(args) :], strict=True)))
    except TypeError:  # The function will raise its own.
        return None
    if not compiling:
        if len(_layers) >= _CAPACITY:
            _layers.clear()
        _layers[key] = layer
    return layer


NORM_FUNCTIONS: dict[Any, Callable[..., arguments.Described]] = {
    getattr(F, name): getattr(arguments, name) for name in ("batch_norm", "instance_norm", "group_norm", "layer_norm")
}
_PRELU = vars(nn.PReLU())


def as_layer_with_tensors(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Return the layer for one call of `F.prelu` or of a norm, or None."""
    if function is F.prelu:
        if len(args) != 1 or keywords or not isinstance(args[0], Tensor) or torch.compiler.is_dynamo_compiling():
            return None
        layer = object.__new__(nn.PReLU)
        layer.__dict__.update(_PRELU, weight=args[0])
        return layer
    try:
        return NormFunction(function, *NORM_FUNCTIONS[function](*args, **keywords))
    except TypeError:  # The function will raise its own.
        return None


class ConvCall(NamedTuple):
    params: ConvParams
    weight: Tensor
    bias: Tensor | None

    @property
    def channels(self) -> int:
        transposed = self.params.output_padding is not None
        return self.weight.shape[1] * self.params.groups if transposed else self.weight.shape[0]


def _conv(weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1) -> Any:
    return ConvCall(conv_params(stride, padding, dilation, groups), weight, bias)


def _transposed_conv(
    weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0, groups: Any = 1,
    dilation: Any = 1,
) -> Any:  # fmt: skip
    return ConvCall(conv_params(stride, padding, dilation, groups, output_padding), weight, bias)


CONVOLUTIONS: dict[Any, Callable[..., ConvCall]] = {F.conv2d: _conv, F.conv_transpose2d: _transposed_conv}


def as_convolution(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> ConvCall | None:
    try:
        conv = CONVOLUTIONS[function](*args, **keywords)
    except TypeError:
        return None
    return conv if isinstance(conv.weight, Tensor) and conv.weight.dim() == 4 and is_immutable(conv.params) else None
