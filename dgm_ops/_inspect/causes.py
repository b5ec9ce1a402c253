"""Why a layer or a function that was called ran on PyTorch, and what would change that."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from .. import nn as ours
from .._activations import ACTIVATIONS, MODULES, described
from .._compat import function_mode_is_active, has_global_hook
from .._dispatch.reasons import Reason, Why, cause, cure
from .._fuse import classes
from ..nn._children import CONVERTED, CONVS, SKIPPED, kind_of, unwatched
from ..nn._interception import intercepted
from ..nn._norm import NORMS
from . import stock_calls


class Cause(NamedTuple):
    cause: str
    cure: str = ""

    def __str__(self) -> str:
        return ". ".join(filter(None, self))


class Origin(NamedTuple):
    """What made a tensor."""

    name: str  # a function's, or the layers' of one of our ops
    ours: bool = False
    activated: bool = False  # An activation ended that op.
    normalised: bool = False  # That op had a norm.


_FUSE_FIRST = "Call dgm_ops.fuse(model) first"
_NAMES = ", ".join(dict.fromkeys(one.module.__name__ for one in ACTIVATIONS.values()))
HOOKED = Cause("it has a hook or a forward of its own, which must run", "Remove that while you train")
NOT_REWRITTEN = Cause("it is called by code that fuse does not rewrite", "Call it from a method of its block")
APART = Cause(
    "other code runs between the two calls, or uses the value between them",
    "Pass the result straight on, as in act(norm(x)), and use it for nothing else",
)
SUM = Cause(
    "it follows a norm, but other code runs between them, or its other operand differs in shape, dtype or layout",
    "Compute that operand first, and write act(norm(y) + skip) or act(norm(y) * (1 + scale) + shift)",
)


def cells(kind: str, calls: int) -> Cause:
    layer = kind.removesuffix("Cell")
    return Cause(
        f"a {kind} takes one step at a time, and was called {calls} times",
        f"If its inputs are known beforehand, give them all to one nn.{layer}. Fused, that takes resets= for the steps "
        "that begin from a zero state",
    )


def is_fused(module: nn.Module) -> bool:
    return CONVERTED in module.__dict__ or isinstance(module, ours.Sequential) or classes.is_our_subclass(type(module))


def _wraps_its_own_forward(block: nn.Module) -> bool:
    """Return whether the forward on the instance calls that of its present class, and not one from before `fuse`."""

    def is_its_own(function: Any) -> bool:
        return getattr(function, "__func__", function) is type(block).forward

    return is_fused(block) and is_its_own(inspect.unwrap(block.forward, stop=is_its_own))


def in_block(block: nn.Module, tested: Mapping[str, str]) -> Cause | None:
    """Return why the block calls its children one by one, or None."""
    name, stock = type(block).__name__, classes.stock_class(classes.plain_class(block))
    if has_global_hook():
        return Cause("a global module hook must see every call", "Remove it")
    if function_mode_is_active():
        return Cause(*Why.FUNCTION_MODE.value)
    if intercepted():
        return Cause("a function of torch.nn.functional or a method of its layers has been replaced", "Put it back")
    if "forward" in block.__dict__ and not _wraps_its_own_forward(block):
        order = "Define it in a class, or call dgm_ops.fuse before the tool that sets it, such as Accelerate's prepare"
        return Cause(f"{name} has a forward set on the instance", order)
    if isinstance(block, ours.Sequential):
        return None
    if is_fused(block):
        changed = classes.plain_class(block) is not classes.fused_class(stock, block._modules)
        return Cause(f"{name} has changed since it was fused", "Call dgm_ops.fuse(model) again") if changed else None
    if SKIPPED in block.__dict__:
        return Cause("it is in the skip= of dgm_ops.fuse", "Call dgm_ops.fuse(model) without that")
    if (reason := classes.why_not_fused(block, tested)) is None:
        return Cause(f"{name} is not fused", _FUSE_FIRST)
    if reason is classes.NOTHING_TO_FUSE:
        return None
    return Cause(f"{name} is left as it is, because {reason}", "In a Sequential its layers would fuse")


def in_layer(layer: nn.Module, tested: Mapping[str, str]) -> Cause | None:
    """Return why no parent could have fused this convolution, norm, activation or recurrent layer, or None."""
    kind = kind_of(layer)
    if SKIPPED in layer.__dict__:
        return Cause("it is in the skip= of dgm_ops.fuse", "Call dgm_ops.fuse(model) without that")
    if isinstance(layer, nn.modules.lazy.LazyModuleMixin):
        return Cause("it is lazy", "Call the model once first")
    if kind in CONVS or kind in NORMS or kind in MODULES:
        return None if unwatched(layer) else HOOKED
    if is_fused(layer) or not isinstance(layer, classes.LAYERS):
        return None
    reason = classes.why_not_fused(layer, tested)
    return Cause("it is not fused", _FUSE_FIRST) if reason is None else Cause(reason, "Use torch's own class")


def of_convolution(conv: nn.Module, axes: int, block: Cause | None, is_the_model: bool) -> Cause:
    """Return why a convolution that could have been fused was called."""
    if not isinstance(conv, nn.Conv2d | nn.ConvTranspose2d):
        return Cause("1-d and 3-d convolutions are cuDNN's, and nothing follows this one that could take its bias")
    if axes == 3:
        return of_reasons([Reason(Why.UNBATCHED)])
    return (
        Cause("it is called by itself", "Put it in a Sequential, and fuse that")
        if is_the_model
        else block or NOT_REWRITTEN
    )


def of_reasons(reasons: Sequence[Reason]) -> Cause:
    return Cause(cause(reasons), cure(reasons))


def has_no_kernel(function: str, layer: nn.Module | None, origin: Origin) -> Cause | None:
    """Return None for an activation or a norm that the kernels know."""
    known = (
        described(layer)[0] is not None if type(layer) in MODULES else function in (*ACTIVATIONS, *stock_calls.NORMS)
    )
    if known:
        return None
    if function in stock_calls.OTHER_NORMS:
        return Cause("there is no kernel for this norm")
    if not origin.ours or origin.activated:
        return Cause("there is no kernel for this activation")
    advice = "If this is x * sigmoid(x), write F.silu(x)" if function == "sigmoid" else f"These have one: {_NAMES}"
    return Cause("there is no kernel for this activation", advice)


def of_activation(origin: Origin, block: nn.Module, rewritten: bool) -> Cause:
    """Return why an activation that has a kernel, in a fused block, did not merge with what made its input."""
    if origin.name.startswith("dropout"):
        return Cause("a dropout stands before it", "Put the dropout after the activation")
    if origin.activated:
        return Cause("it follows another activation")
    if not origin.ours:
        return Cause(f"it follows {origin.name}, and there is nothing to fuse it into")
    if type(block).__getattr__ is not nn.Module.__getattr__:
        lookup = f"{type(block).__name__} has a __getattr__, which may run any code between two layers"
        return Cause(lookup, "Nest the calls, as in self.act(self.norm(x))")
    if not rewritten:
        return NOT_REWRITTEN
    if isinstance(block, nn.Sequential):
        return Cause("the layer before it is inside another block", "Put both in one Sequential")
    return APART
