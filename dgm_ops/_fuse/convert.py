"""`fuse` and `unfuse`. Both change only classes: the module tree, its parameters and its hooks stay as they are."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from .. import nn as ours
from ..nn._children import CONVERTED, SKIPPED
from . import classes
from .blocks import is_the_users
from .type_tests import tested_in

Model = TypeVar("Model", bound=nn.Module)
Skip = str | type


def require_module(function: str, model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"dgm_ops.{function} takes a torch.nn.Module, got {model!r:.80}")


def _skipped(model: nn.Module, skip: Skip | Iterable[Skip]) -> set[int]:
    """Return the ids of those modules, and of all that they hold."""
    named, chosen = dict(model.named_modules(remove_duplicate=False)), []
    for one in (skip,) if isinstance(skip, str | type | nn.Module) else skip:
        if isinstance(one, type) and issubclass(one, nn.Module):
            kind = classes.stock_class(one)
            chosen += [m for m in named.values() if issubclass(classes.stock_class(classes.plain_class(m)), kind)]
        elif not isinstance(one, str):
            raise TypeError(f"skip= takes names of submodules and subclasses of torch.nn.Module, got {one!r:.80}")
        elif one in named:
            chosen.append(named[one])
        else:
            near = difflib.get_close_matches(one, named)
            hint = f"Did you mean {near[0]!r}?" if near else "Use a name from model.named_modules()."
            raise ValueError(f"skip= names {one!r}, but {type(model).__name__} has no such submodule. {hint}")
    return {id(inner) for module in chosen for inner in module.modules()}


def _is_ours(module: nn.Module) -> bool:
    return any(base.__module__ == ours.__name__ for base in type(module).__mro__)


def _restore(module: nn.Module) -> None:
    kind = classes.plain_class(module)
    if isinstance(module, nn.RNNBase) and "forward" in module.__dict__:
        pass  # The wrapper may hold our forward, which needs our class.
    elif module.__dict__.pop(CONVERTED, False) or classes.is_our_subclass(kind):
        classes.assign(module, classes.stock_class(kind))
    module.__dict__.pop(SKIPPED, None)


def _run_by_parents(model: nn.Module, fused: set[int]) -> set[int]:
    """Return the ids of the norms that only fused modules call. They keep their class, which other tools look up."""
    inside, outside = set[int](), {id(model)}

    def visit(child: nn.Module | None, is_run: bool) -> None:
        if isinstance(child, classes.CONTAINERS):
            for inner in child.children():
                visit(inner, is_run)
        elif isinstance(child, classes.NORM_LAYERS) and not is_the_users(type(child).forward):
            (inside if is_run else outside).add(id(child))

    for module in model.modules():
        if module is model or not isinstance(module, classes.CONTAINERS):
            runs_them = id(module) in fused or isinstance(module, ours.Sequential)
            names = classes.children_called_by(module) if runs_them else ()
            for name, child in module._modules.items():
                visit(child, name in names)
    return inside - outside


def fuse(model: Model, skip: Skip | Iterable[Skip] = ()) -> Model:
    """Put the model on the fused kernels, in place, and return it.

    Its results, `state_dict`, parameters and class names stay the same. Whatever cannot be fused for certain is left as
    it is, and `explain` says why. `skip` takes names from `named_modules()` and module types: those modules, and all
    that they hold, stay on PyTorch. If the model is fused twice, the second `skip` holds.
    """
    require_module("fuse", model)
    skipped = _skipped(model, skip)
    for module in model.modules():
        if id(module) in skipped:
            _restore(module)
            module.__dict__[SKIPPED] = True
        else:
            module.__dict__.pop(SKIPPED, None)
    tested = tested_in(model)
    others = [module for module in model.modules() if id(module) not in skipped and not _is_ours(module)]
    chosen = [module for module in others if classes.why_not_fused(module, tested) is None]
    kept = _run_by_parents(model, set(map(id, chosen)))
    for module in [module for module in chosen if id(module) not in kept]:
        classes.assign(module, classes.fused_class(classes.stock_class(classes.plain_class(module)), module._modules))
        module.__dict__[CONVERTED] = True
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place, and return the model. Layers that were built from `dgm_ops.nn` stay as they are."""
    require_module("unfuse", model)
    for module in model.modules():
        _restore(module)
    return model
