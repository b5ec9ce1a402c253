"""The class that a module has while it is fused, and the way back.

A Sequential or a custom block gets a subclass of the same name, made once. A layer that no fused parent runs gets ours.
"""

import abc
import inspect
from collections.abc import Collection, Mapping
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from .. import nn as ours
from .._activations import ACTIVATIONS, MODULES
from ..nn._children import CONVS, kind_of
from ..nn._interception import has_its_own_forward
from .blocks import current_form, is_the_users, methods_of, names_in, rewritten
from .functions import CONVOLUTIONS, NORM_FUNCTIONS

_DROP_INS: dict[type, type] = {getattr(nn, name): getattr(ours, name) for name in ours.__all__ if hasattr(nn, name)}
_STOCK = {drop_in: stock for stock, drop_in in _DROP_INS.items()}
NORM_LAYERS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)
LAYERS = (nn.modules.conv._ConvNd, *NORM_LAYERS, nn.RNNBase)
CONTAINERS = (nn.ModuleList, nn.ModuleDict)
NOTHING_TO_FUSE = "it has no layers to fuse"
_FUNCTION_NAMES = {function.__name__ for function in (*CONVOLUTIONS, *NORM_FUNCTIONS)}
_ACTIVATION_NAMES = {function.__name__ for activation in ACTIVATIONS.values() for function in activation.functions}
_COPYING = ("__reduce__", "__reduce_ex__", "__new__", "__init_subclass__", "__getattribute__")
_subclasses: dict[Any, type] = {}


class _Transparent(type):
    """The metaclass of our subclasses. What is written to one, as by `cls.count += 1`, goes to the user's class."""

    def _owner(cls, name: str) -> Any:
        """Return the user's class if this attribute belongs there, else None.

        A replaced method stays on the subclass, because the replacement may call the method that it found there.
        """
        stock = vars(cls).get("_dgm_ops_stock")
        is_ours = name.startswith(("__", "_abc_")) or inspect.getattr_static(
            cls, name, None
        ) is not inspect.getattr_static(stock, name, None)
        return None if is_ours else stock

    def __setattr__(cls, name: str, value: Any) -> None:
        owner = cls._owner(name)
        super().__setattr__(name, value) if owner is None else setattr(owner, name, value)

    def __delattr__(cls, name: str) -> None:
        owner = cls._owner(name)
        super().__delattr__(name) if owner is None else delattr(owner, name)


class _TransparentAbc(_Transparent, abc.ABCMeta):
    pass


def is_our_subclass(kind: type) -> bool:
    return "_dgm_ops_stock" in vars(kind)


def plain_class(module: nn.Module) -> type[Any]:
    """Return its class, less those that parametrizations and FSDP derive from it on the fly."""
    kind = parametrize.type_before_parametrizations(module)
    sharded = [base.__name__ for base in kind.__bases__][:1] == ["FSDPModule"] and len(kind.__bases__) == 2
    return kind.__bases__[1] if sharded else kind


def _rebased(kind: type, old: type, new: type) -> type:
    if kind is old or not issubclass(kind, old):
        return new if kind is old else kind
    own = {name: value for name, value in vars(kind).items() if name not in ("__dict__", "__weakref__")}
    return type(kind.__name__, tuple(_rebased(base, old, new) for base in kind.__bases__), own)


def assign(module: nn.Module, kind: type) -> None:
    """Give the module this plain class. A class that was derived from the old one is built again on top."""
    if (old := plain_class(module)) is not kind:
        module.__class__ = _rebased(type(module), old, kind)


def stock_class(kind: type) -> type[Any]:
    return _STOCK.get(kind) or vars(kind).get("_dgm_ops_stock", kind)


def _subclass_obstacle(kind: type[nn.Module]) -> str | None:
    """Return why this class cannot be subclassed unnoticed, or None."""
    if type(kind) not in (type, abc.ABCMeta):
        return f"its class has the metaclass {type(kind).__name__}"
    for base in kind.__mro__:
        if base.__module__ not in ("builtins", "typing") and (found := [n for n in _COPYING if n in vars(base)]):
            return f"its class defines {found[0]}"
    return None


def _runs_its_children_in_order(kind: type[nn.Module]) -> bool:
    """Return whether it does so in `forward`, or in the `super().forward` that it may call."""
    if not issubclass(kind, nn.Sequential) or kind.__iter__ is not nn.Sequential.__iter__:
        return False
    code = getattr(kind.forward, "__code__", None)
    return kind.forward is nn.Sequential.forward or (code is not None and "super" in code.co_names)


def _holds_layers(module: nn.Module) -> bool:
    return any(
        _holds_layers(child) if isinstance(child, (*CONTAINERS, nn.Sequential)) else isinstance(child, LAYERS[:-1])
        for child in module.children()
    )


def _activates_a_block(module: nn.Module, kind: type) -> bool:
    """Return whether it may apply an activation to what a block inside it returns."""
    activates = any(type(child) in MODULES for child in module.children()) or _names_a_function(kind, True)
    return activates and any(isinstance(inner, LAYERS[:-1]) for inner in module.modules())


def _names_a_function(kind: type, activations: bool) -> bool:
    methods = [one for base in kind.__mro__ for one in vars(base).values() if is_the_users(one)]
    names = _FUNCTION_NAMES | _ACTIVATION_NAMES if activations else _FUNCTION_NAMES
    return any(names_in(method.__code__) & names for method in methods)


def why_not_fused(module: nn.Module, tested: Mapping[str, str]) -> str | None:
    """Return None if `fused_class` has a class for it. `tested` is what `tested_in` gave for the model."""
    kind = stock_class(plain_class(module))
    if isinstance(module, torch.jit.ScriptModule | fx.GraphModule):
        return "it is already a TorchScript or fx graph. Fuse the model that it was made from"
    if kind.__name__ in tested:
        return f"{tested[kind.__name__]} seems to test for its class. Test an attribute or the class's name there"
    if "forward" in module.__dict__ and issubclass(kind, LAYERS):
        return "it has a forward set on the instance"
    if kind in _DROP_INS:
        return None if has_its_own_forward(kind) else "its class's forward has been replaced"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is lazy. Call the model once before fuse"
    if kind_of(module) in CONVS:
        return "its forward is PyTorch's own"
    if issubclass(kind, LAYERS) and (issubclass(kind, nn.RNNBase) or not _names_a_function(kind, False)):
        return "it is a subclass, which may have a forward of its own"
    if _runs_its_children_in_order(kind):
        return _subclass_obstacle(kind)
    if not is_the_users(inspect.unwrap(kind.forward)):
        return "its forward is PyTorch's own"
    if (
        not _holds_layers(module)
        and not _activates_a_block(module, kind)
        and not _names_a_function(kind, not module._modules)
    ):
        return NOTHING_TO_FUSE
    return _subclass_obstacle(kind) or (
        f"its forward {found}" if isinstance(found := rewritten(kind.forward), str) else None
    )


def children_called_by(module: nn.Module) -> Collection[str]:
    """Return the names of the children that a fused module's own code may call. Other code calls the rest."""
    kind = stock_class(plain_class(module))
    names = set[str]().union(*(names_in(vars(base)[name].__code__) for base, name in methods_of(kind, module._modules)))
    every = isinstance(module, nn.Sequential) or names & {"getattr", "children", "named_children", "_modules"}
    return module._modules if every else names


def _mixin(owner: type, names: list[str], metaclass: type) -> type:
    """Return a subclass that overrides these methods. In a fused class's MRO it comes just before `owner`."""
    mixin = metaclass(owner.__name__, (owner,), {"__module__": owner.__module__, "__qualname__": owner.__qualname__})
    for name in names:
        setattr(mixin, name, current_form(mixin, owner, name))
    return mixin


def fused_class(stock: type[nn.Module], children: Collection[str] = ()) -> type:
    if stock in _DROP_INS:
        return _DROP_INS[stock]
    methods = tuple(methods_of(stock, children))
    key = (stock, *[(vars(owner)[name], vars(owner)[name].__code__) for owner, name in methods])
    if key not in _subclasses:
        metaclass = _TransparentAbc if isinstance(stock, abc.ABCMeta) else _Transparent
        bases: list[type] = []
        for base in stock.__mro__:
            names = [name for owner, name in methods if owner is base]
            if base is nn.Sequential and _runs_its_children_in_order(stock):
                bases.append(ours.Sequential)
            elif names or base is stock:
                bases.append(_mixin(base, names, metaclass) if names else base)
        body = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
        body["__annotations__"] = inspect.get_annotations(stock)
        _subclasses[key] = metaclass(
            stock.__name__,
            tuple(bases),
            body | {"_dgm_ops_stock": stock, "__reduce_ex__": _reduce, "__setstate__": _set_state},
        )
    return _subclasses[key]


def _fused_module(stock: type[nn.Module]) -> nn.Module:
    """Return an empty instance of the fused class.

    Pickles call this by the name `dgm_ops._fused_module`. The class may have changed since, beyond fusing.
    """
    usable = _runs_its_children_in_order(stock) or isinstance(stock.forward, FunctionType)
    return object.__new__(fused_class(stock) if usable and _subclass_obstacle(stock) is None else stock)


_fused_module.__module__ = "dgm_ops"


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    return _fused_module, (module._dgm_ops_stock,), *object.__reduce_ex__(module, max(protocol, 2))[2:]


def _set_state(module: Any, state: Any) -> None:
    """Restore a pickled block, and fuse the methods that name its children. Only now are its children known."""
    module._dgm_ops_stock.__setstate__(module, state)
    assign(module, fused_class(module._dgm_ops_stock, module.__dict__.get("_modules", ())))
