"""Which attributes can be read while layers wait, because reading them runs none of the user's code."""

from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..nn._interception import has_plain_lookup

SCALARS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
GETATTR, GETATTRIBUTE = nn.Module.__getattr__, object.__getattribute__


class Absent:
    """Test for it by type: Dynamo cannot ask whether a symbolic float is some object."""


_ABSENT = Absent()


def is_plain_read(owner: Any, name: str) -> bool:
    """Return whether looking for the attribute runs none of the user's code, even if it is not there."""
    kind = type(owner)
    if not isinstance(owner, nn.Module) or kind.__getattr__ is not GETATTR or not has_plain_lookup(kind):
        return False
    return not owner._forward_pre_hooks and type(getattr(kind, name, _ABSENT)) in (Absent, *SCALARS, FunctionType)


def stored(owner: Any, name: str) -> Any:
    """Return the attribute, or _ABSENT if reading it might run the user's code, as a property does."""
    kind = type(owner)
    if kind is ModuleType:
        return getattr(owner, name) if name in owner.__dict__ else _ABSENT
    if not isinstance(owner, nn.Module) or kind.__getattr__ is not GETATTR or not has_plain_lookup(kind):
        return _ABSENT
    held, on_class = owner.__dict__, getattr(kind, name, _ABSENT)
    if type(on_class) is not Absent:
        return getattr(owner, name) if type(on_class) in (*SCALARS, FunctionType) else _ABSENT
    if held["_forward_pre_hooks"] and name not in held["_modules"]:  # A hook that still waits may set it.
        return _ABSENT
    if is_dynamo_compiling():
        found = name in held or name in held["_parameters"] or name in held["_buffers"] or name in held["_modules"]
        return getattr(owner, name) if found else _ABSENT
    for place in (held, held["_parameters"], held["_buffers"]):  # Three times as fast as Module.__getattr__.
        if name in place:
            return place[name]
    return held["_modules"].get(name, _ABSENT)
