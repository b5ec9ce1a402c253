"""Whether somebody expects to see PyTorch's layers or functions being called. Then they are called."""

from operator import itemgetter
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling, is_exporting

from .._activations import ACTIVATIONS
from .._compat import count_function_modes, function_mode_is_active, has_global_hook, jit_is_tracing, run_by_dynamo
from .._dispatch.choice import exported_or_traced


def _if_stock(function: Any) -> Any:
    """Return None for a function that was replaced before this package was imported."""
    code = getattr(function, "__code__", None)
    home = function.__module__ if code is None else function.__globals__.get("__name__")
    return function if (home or "").partition(".")[0] == "torch" else None


_NAMES = (
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "linear", "pad",
    "interpolate", "batch_norm", "instance_norm", "group_norm", "layer_norm", "avg_pool2d", "max_pool2d",
    "dropout", "dropout2d", "dropout3d", "hardtanh",
    *(name for name in ACTIVATIONS if hasattr(F, name)),
)  # fmt: skip
_functions = itemgetter(*_NAMES)
_FUNCTIONS = tuple(map(_if_stock, _functions(vars(F))))
_CALL, _CONV_FORWARD = _if_stock(nn.Module.__call__), _if_stock(nn.Conv2d._conv_forward)
# LoRA loaders replace these on the class.
FORWARDS = {
    kind: _if_stock(kind.forward)
    for kind in vars(nn).values()
    if isinstance(kind, type) and issubclass(kind, nn.Module)
}


STANDS_FOR: dict[type, type] = {}  # torch's class, by ours


def has_its_own_forward(kind: Any) -> bool:
    kind = STANDS_FOR.get(kind, kind)
    return kind not in FORWARDS or kind.forward is FORWARDS[kind]


@run_by_dynamo
def has_plain_lookup(kind: type) -> bool:
    """Dynamo 2.11 would answer no for every class, if it traced this."""
    return kind.__getattribute__ is object.__getattribute__


def functions_are_intercepted() -> bool:
    if is_dynamo_compiling():  # It guards on each attribute that is read.
        patched = any(getattr(F, name) is not stock for name, stock in zip(_NAMES, _FUNCTIONS, strict=True))
        return patched or function_mode_is_active()
    return _functions(F.__dict__) != _FUNCTIONS or (count_function_modes() > 0 and function_mode_is_active())


def intercepted() -> bool:
    """Return whether every layer must be called, whatever is true of the layer itself."""
    patched = nn.Module.__call__ is not _CALL or nn.Conv2d._conv_forward is not _CONV_FORWARD
    if patched or has_global_hook() or functions_are_intercepted():
        return True
    return exported_or_traced() if is_dynamo_compiling() else is_exporting() or jit_is_tracing()
