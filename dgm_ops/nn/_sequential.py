"""A Sequential that runs each fused pattern among its children as one op."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._activations import MODULES
from .._compat import copy_to_script_wrapper
from ._children import CONVERTED, unwatched
from ._interception import has_its_own_forward, intercepted
from ._matching import fusable, makes_a_new_tensor, run_fusable


class Sequential(nn.Sequential):
    """`torch.nn.Sequential`, but these runs of children, torch's or ours, become one op each:

    - a convolution with the batch or instance norm and the activations that follow it, and with the activation, the
      upsampling by 2 and the ReflectionPad2d that precede a 2-d one;
    - a batch, instance, group or layer norm, with an activation before it, after it, or both.

    It looks through Identity, a dropout that is off, and the Sequentials that it holds. A child with a hook is called
    as usual, and the children around it still fuse.
    """

    def forward(self, input):  # noqa: ANN001, ANN202 (TorchScript infers these, and cannot work with Any)
        if not torch.jit.is_scripting():
            if not has_its_own_forward(nn.Sequential):
                return nn.Sequential.forward(self, input)
            return _run_children(list(self._modules.values()), input)
        for child in self:
            input = child(input)
        return input

    @copy_to_script_wrapper
    def __getitem__(self, index: slice | int) -> Any:
        part = nn.Sequential.__getitem__(self, index)
        if isinstance(index, slice) and CONVERTED in self.__dict__:
            part.__dict__[CONVERTED] = True
        return part


def is_plainly_called(module: Any) -> bool:
    """Return whether calling it only runs its class's `forward`, given that nothing is intercepted."""
    kind = type(module)
    same = kind.__call__ is nn.Module.__call__ and kind._call_impl is nn.Module._call_impl
    return same and module._compiled_call_impl is None and not module._forward_pre_hooks and unwatched(module)


def layers_in(callee: Any) -> list[Any] | None:
    """Return the layers of a Sequential and of those in it, if all can be fused and nobody would notice."""
    if not isinstance(callee, Sequential) or type(callee).forward is not Sequential.forward:
        return None
    layers: list[Any] = []
    for child in callee._modules.values():
        inner = [child] if fusable(child) else layers_in(child)
        if inner is None:
            return None
        layers += inner
    return layers if is_plainly_called(callee) and has_its_own_forward(nn.Sequential) else None


def _run_children(children: Sequence[Any], x: Any) -> Any:
    """Run any layers. One that cannot be fused may change those after it, so they are read once it has returned."""
    layers: list[Any] = []
    before = None  # the last child that was called
    for child in children:
        inner = [child] if fusable(child) else layers_in(child)
        if inner is not None and (len(layers) > 0 or not intercepted()):
            layers += inner
            continue
        x = child(_run(layers, x, before) if layers else x)
        layers, before = [], child
    return _run(layers, x, before) if layers else x


def _run(layers: list[Any], x: Any, before: Any) -> Any:
    return run_fusable(layers, x, type(layers[0]) in MODULES and makes_a_new_tensor(before))
