"""Looking along a list of layers for what can be fused.

Types match exactly, because a subclass may have a forward of its own. A convolution's subclass with none counts too.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._activations import MODULES, NO_ACTIVATION, PRELU, Fused, described
from ._interception import FORWARDS, has_its_own_forward, has_plain_lookup

# Attributes that `fuse` leaves on a module. Pickles hold them, so their names are fixed.
SKIPPED, CONVERTED = "_dgm_ops_skipped", "_dgm_ops_converted"
CONVS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Dropout3d)
IDENTITIES = (nn.Identity, *DROPOUTS)  # A dropout is fused only while it does nothing.
# They compute the weight before each call, and look at nothing else.
_WEIGHT_HOOKS = (SpectralNorm.__call__, WeightNorm.__call__, BasePruningMethod.__call__)
_CALLED = ("__call__", "_call_impl", "__getattr__", "forward", "_conv_forward")
_READ_LATE = ("weight", "bias", "stride", "padding")


def base_of(conv: type) -> Any:
    """Return torch's convolution that this class derives from."""
    for base in conv.__mro__:
        if base in CONVS:
            return base


def kind_of(layer: Any) -> Any:
    """Return its type, or torch's convolution that it derives from and calls no differently, as a parametrized one."""
    kind = type(layer)
    if kind in FORWARDS or not isinstance(layer, CONVS):
        return kind
    stock = base_of(kind)
    for name in _CALLED:
        if getattr(kind, name) is not getattr(stock, name):
            return kind
    return stock if has_plain_lookup(kind) and has_its_own_forward(stock) and _has_plain_attributes(layer) else kind


def _has_plain_attributes(conv: Any) -> bool:
    """Return whether reading them runs none of the user's code. A fused layer reads them late."""
    listed, kind = conv._modules.get("parametrizations"), type(conv)
    for name in _READ_LATE:
        if hasattr(kind, name) and (listed is None or name not in listed):
            return False
    return listed is None or all(
        type(one).__module__.startswith("torch.") for several in listed.values() for one in several
    )


def _only_computes_weights(module: Any) -> bool:
    hooks = module._forward_pre_hooks.values()
    return isinstance(module, CONVS) and all(type(hook).__call__ in _WEIGHT_HOOKS for hook in hooks)


def unwatched(module: Any) -> bool:
    """Return whether nobody would notice that the module was never called, as long as `conv_weights` is."""
    attributes, kind = module.__dict__, type(module)  # A Module's attributes take three times as long to read.
    return not (
        attributes["_forward_hooks"]
        or (attributes["_forward_pre_hooks"] and not _only_computes_weights(module))
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or "forward" in attributes
        or "_conv_forward" in attributes
        or SKIPPED in attributes
        or (kind.forward is not FORWARDS[kind] if kind in FORWARDS else not has_its_own_forward(kind))
    )


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """Return them quickly: Module.__getattr__ takes a microsecond. Pruning and DataParallel leave plain attributes."""
    held = module._parameters
    return (held["weight"], held["bias"]) if "weight" in held and "bias" in held else (module.weight, module.bias)


def conv_weights(conv: Any) -> tuple[Any, Any]:
    """Return the weight and the bias for one call. Call it once: spectral norm takes a step each time."""
    for hook in conv._forward_pre_hooks.values():
        hook(conv, ())
    return weight_and_bias(conv)


def computes_weights(conv: Any) -> bool:
    return bool(conv._forward_pre_hooks) or type(conv) not in CONVS


def next_of(types: Any, layers: Sequence[Any], index: int) -> int:
    """Return the index of the next layer that does anything, if it is one of `types`, else 0."""
    for following in range(index + 1, len(layers)):
        if type(layers[following]) not in IDENTITIES:
            return following if kind_of(layers[following]) in types else 0
    return 0


def activation_after(layers: Sequence[Any], index: int, prelu: bool = True) -> tuple[Fused, int]:
    """Return the activation that can be fused after the layer at `index`, and the index of the next layer to run."""
    following = next_of(MODULES, layers, index)
    fused = described(layers[following]) if following else NO_ACTIVATION
    return (fused, following + 1) if fused[0] and (prelu or fused[0] != PRELU) else (NO_ACTIVATION, index + 1)
