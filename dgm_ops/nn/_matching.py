"""Run a list of layers, each fused pattern among them as one op.

Children get swapped, hooked and changed at any time. So each call reads what matching depends on, which is quick, and
finds by that the patterns that were matched before. They hold no module, so copies and replicas share them.
"""

import numbers
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._activations import ACTIVATIONS, MODULES, NO_ACTIVATION, PRELU, described, works_in_place
from .._dispatch import journal
from .._ops.norm.op import Operands
from ._children import CONVS, DROPOUTS, IDENTITIES, base_of, computes_weights, kind_of, next_of, unwatched
from ._conv_pattern import (
    IMAGE_NORMS,
    OPENERS,
    OTHER_CONVS,
    UPSAMPLERS,
    ConvPattern,
    OtherConvPattern,
    match_convolution,
    match_other_convolution,
    with_maps,
)
from ._norm import NORMS
from ._norm_pattern import NormPattern, match_norm

# Layers whose result is always a new tensor. A parametrized layer, or a subclass that keeps the forward, is one too.
MAKERS = (nn.Linear, *CONVS)
_POOLS = (nn.AvgPool2d, nn.MaxPool2d)  # They fuse with nothing, but a ResNet's shortcut may hold them.
_CAPACITY = 1024
_conv_settings = itemgetter(
    "stride", "padding", "dilation", "groups", "output_padding", "transposed",
    "in_channels", "out_channels", "kernel_size",
)  # fmt: skip


def _settings_of_conv(attributes: dict[str, Any]) -> Hashable:
    if attributes["padding_mode"] == "zeros":
        return _conv_settings(attributes)
    return _conv_settings(attributes), attributes["padding_mode"], *attributes["_reversed_padding_repeated_twice"]


def _settings_of_activation(kind: type) -> Callable[[Any], Hashable]:
    entries = [one for one in ACTIVATIONS.values() if one.module is kind]
    names = {name for one in entries for name in (one.setting, *one.fixed) if name}
    names |= {"inplace"} & set(getattr(kind, "__constants__", ()))
    return itemgetter(*sorted(names)) if names else lambda _: None


# For each layer that can be fused, all that matching reads of it, from its `__dict__`.
SETTINGS: dict[type, Callable[[Any], Hashable]] = {
    **dict.fromkeys((nn.Linear, *_POOLS, *IDENTITIES), lambda _: None),
    **dict.fromkeys(CONVS, _settings_of_conv),
    nn.ReflectionPad2d: itemgetter("padding"),
    **dict.fromkeys(UPSAMPLERS, itemgetter("size", "scale_factor", "mode", "align_corners")),
    **{kind: _settings_of_activation(kind) for kind in MODULES},
    **{kind: norm.settings for kind, norm in NORMS.items()},
}
_ALWAYS = {kind: None for kind in SETTINGS if kind not in DROPOUTS}

Pattern = ConvPattern | OtherConvPattern | NormPattern
Patterns = dict[int, Pattern | None]  # by the index of their first layer, as far as they are known
_matched: dict[Hashable, Patterns] = {}


def fusable(layer: Any) -> bool:
    """Return whether matching knows what the layer does, and nobody would notice that it was never called."""
    kind = type(layer)
    if kind in _ALWAYS:
        return unwatched(layer)
    if kind in DROPOUTS:
        return (layer.p == 0 or not layer.training) and unwatched(layer)
    return isinstance(layer, CONVS) and kind_of(layer) in CONVS and unwatched(layer)


def makes_a_new_tensor(module: Any) -> bool:
    if not isinstance(module, MAKERS) or module._forward_hooks or "forward" in module.__dict__:
        return False
    return any(isinstance(module, kind) and type(module).forward is kind.forward for kind in MAKERS)


def _match(layers: Sequence[Any], index: int, new_input: bool) -> Pattern | None:
    """Return the pattern that begins at `index`. With `new_input`, nobody else holds the first layer's input."""
    layer, norm, before = layers[index], index, NO_ACTIVATION
    kind = kind_of(layer)
    if kind in OPENERS:
        return match_convolution(layers, index)
    if kind in OTHER_CONVS:
        return match_other_convolution(layers, index)
    if kind in MODULES:
        norm, before = next_of(NORMS, layers, index), described(layer)
        # If somebody else has its input, as with a U-Net's skip, an in-place activation must really run.
        shared = works_in_place(layer) and not (makes_a_new_tensor(layers[index - 1]) if index else new_input)
        if shared or before[0] in (None, PRELU):
            return None
        if not norm:
            opener = next_of(OPENERS, layers, index)
            found = match_convolution(layers, opener, before) if opener else None
            private = new_input or any(type(one) not in (*IDENTITIES, *MODULES) for one in layers[:index])
            return found and found._replace(saves_a_shared_input=kind is nn.ReLU and not private)
    elif kind not in NORMS:
        return None
    pattern = match_norm(layers, norm, before)
    if type(layers[norm]) not in IMAGE_NORMS:
        return pattern
    call = pattern.call
    settings, end = with_maps(call.op.norm, layers, pattern.end)
    return NormPattern(call._replace(op=call.op._replace(norm=settings)), norm, end)


def is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(is_immutable, value))
    return value is None or isinstance(value, (int, float, str, type, numbers.Number))


def _patterns_of(layers: Sequence[Any], new_input: bool) -> Patterns:
    """Return the patterns that are known for these layers.

    A setting that is a list or a tensor can change unseen, so layers that have one are matched at every call.
    """
    try:
        settings: list[Any] = [new_input]
        for layer in layers:
            kind = type(layer)
            kind = kind if kind in SETTINGS else base_of(kind)
            settings += kind, SETTINGS[kind](layer.__dict__)
        patterns = _matched.get(key := tuple(settings))
    except (TypeError, KeyError):
        return {}
    if patterns is None:
        patterns = {}
        if len(_matched) >= _CAPACITY:
            _matched.clear()
        if is_immutable(key):
            _matched[key] = patterns
    return patterns


def run_fusable(layers: Sequence[Any], x: Any, new_input: bool, stop: int | None = None) -> Any:
    """Run layers that are all `fusable`. Those from `stop` on are only looked at."""
    patterns = {} if is_dynamo_compiling() else _patterns_of(layers, new_input)
    index, stop = 0, len(layers) if stop is None else stop
    while index < stop:
        if index not in patterns:
            patterns[index] = _match(layers, index, new_input)
        pattern = patterns[index]
        y = pattern.run(layers, x) if pattern is not None and pattern.end <= stop and isinstance(x, Tensor) else None
        if pattern is None or y is None:
            x, index = layers[index](x), index + 1
            continue
        if journal.listener is not None:
            journal.listener.credit(layers[index : pattern.end])
        x, index = y, pattern.end
    return x


def run_up_to_a_convolution(layers: Sequence[Any], x: Any, norm: int) -> tuple[Any, int]:
    """Run the layers before the one at `norm`, but not a convolution that it ends. Return how many ran, too."""
    patterns = {} if is_dynamo_compiling() else _patterns_of(layers, False)
    index = 0
    while True:
        if index not in patterns:
            patterns[index] = _match(layers, index, False)
        pattern = patterns[index]
        end = index + 1 if pattern is None else pattern.end
        if end > norm:
            break
        index = end
    if (
        not isinstance(pattern, ConvPattern)
        or pattern.norm != norm
        or pattern.padding
        or pattern.saves_a_shared_input
        or computes_weights(layers[pattern.conv])
    ):
        index = norm
    # A norm that maps its output must see the convolution that reads it.
    return (run_fusable(layers, x, False, index) if index < norm else run_fusable(layers[:norm], x, False)), index


def run_convolution_with_residual(layers: Sequence[Any], x: Any, residual: Tensor) -> Tensor | None:
    """Run a convolution's pattern that is all of these layers, with a sum after its norm. Return None if it cannot."""
    patterns = {} if is_dynamo_compiling() else _patterns_of(layers, False)
    if 0 not in patterns:
        patterns[0] = _match(layers, 0, False)
    pattern = patterns[0]
    if not isinstance(pattern, ConvPattern) or pattern.end != len(layers) or pattern.after is not None:
        return None
    return pattern.run_with_residual(layers, x, residual)


def run_norm_with(layers: Sequence[Any], x: Tensor, residual: Any, scale: Any = None, unit: float | None = None) -> Any:
    """Run a norm, and perhaps an activation, with a sum between them. Given a `unit`, that is a modulation."""
    patterns = {} if is_dynamo_compiling() else _patterns_of(layers, False)
    if 0 not in patterns:
        patterns[0] = _match(layers, 0, False)
    pattern: Any = patterns[0]
    return (pattern if unit is None else pattern.modulated(unit)).run(layers, x, Operands(residual, scale))
