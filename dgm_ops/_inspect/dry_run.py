"""Run a model once, see what each layer does, and leave everything as it was.

The modules stay the same objects, so that hooks and closures keep their meaning, but for the time they hold copies of
their tensors. A deep copy would refuse weight_norm's tensors, and copy whatever a hook's owner holds.
"""

import contextlib
import copy
import random
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._compat import dynamo_is_imported, tree_leaves, tree_map
from .._dispatch import journal
from .._dispatch.plan import Op, Plan, Tensors
from .._fuse.convert import require_module
from .._ops.norm.sync import SyncNormOp


class _Copier:
    """Puts copies in the place of tensors, in containers too, until the stack closes. One object stays one."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Tensor | torch.Generator):
            return self._copies.setdefault(id(value), self._new(value))
        if type(value) in (dict, OrderedDict, defaultdict, list, set):
            self._copies[id(value)] = value
            self._stack.callback(_refill, value, before := value.copy())
            for key in () if type(value) is set else range(len(value)) if type(value) is list else before:
                value[key] = self(before[key])
        return tuple(map(self, value)) if type(value) is tuple else value

    @staticmethod
    def _new(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if nn.parameter.is_lazy(value):
            kind: Any = type(value)
            return kind(value.requires_grad, value.device, value.dtype)
        new = copy.deepcopy(value) if isinstance(value, nn.Parameter) else _like(value, value.detach().clone())
        new.__dict__.update(value.__dict__)
        return new


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    """Return `data` with the tensor's `requires_grad`, and not as a leaf, which an in-place layer could not change."""
    return data.requires_grad_().clone() if tensor.requires_grad else data


@contextlib.contextmanager
def _same_random_state(tensors: Sequence[Any]) -> Iterator[None]:
    places = {tensor.device for tensor in tensors if isinstance(tensor, Tensor) and tensor.device.type != "meta"}
    others = [place for place in places if place.type != "cpu"]
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(others, device_type=others[0].type if others else "cuda"):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class DryRun:
    """Subclasses hear of each op through `note` and `credit`, and of each module that was called through `entered`."""

    previews = False

    def __init__(self, function: str, entry: Any) -> None:
        """`entry` is a module, or a method of one."""
        model = entry if isinstance(entry, nn.Module) else getattr(entry, "__self__", entry)
        require_module(function, model if isinstance(model, nn.Module) else entry)
        self.model: nn.Module = model
        self._entry = entry
        self.names = {id(module): name for name, module in model.named_modules()}
        self.calls: list[nn.Module] = []  # that have begun and not ended, the innermost last

    def note(self, op: Op, plan: Plan, tensors: Tensors) -> None:
        raise NotImplementedError

    def announce(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        pass

    def run_op(self, op: Op, plan: Plan, tensors: Tensors) -> Any:
        self.note(op, plan, tensors)
        return op.on_this_rank(*tensors) if isinstance(op, SyncNormOp) else plan.run(*tensors)  # type: ignore[arg-type]

    def credit(self, layers: Sequence[Any]) -> None:
        pass

    def inside(self, callee: Any, run: Callable[[], Any]) -> Any:
        return self._watch(callee, run, (), {}) if isinstance(callee, nn.Module) else run()

    def defer(self, layers: Sequence[Any]) -> None:
        pass

    def entered(self, module: nn.Module, inputs: Sequence[Any], keywords: dict[str, Any]) -> Callable[[], None] | None:
        """Note that a module is being called. Return a function to call when it has returned, or None."""
        return None

    def _watch(self, module: nn.Module, run: Callable[[], Any], inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
        self.calls.append(module)
        try:
            after = self.entered(module, inputs, keywords)
            result = run()
            if after:
                after()
            return result
        finally:
            self.calls.pop()

    def _watched(self, module: nn.Module) -> Callable[..., Any]:
        if isinstance(module, nn.parallel.DistributedDataParallel):  # It would wait for the other ranks.
            return module.module

        def call(*inputs: Any, **keywords: Any) -> Any:
            return self._watch(module, lambda: type(module)._call_impl(module, *inputs, **keywords), inputs, keywords)

        return call

    def run(self, inputs: Sequence[Any], keywords: dict[str, Any], context: Any = None) -> None:
        """Call the model, inside `context` if there is one."""
        modules = [module for module in self.model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        with contextlib.ExitStack() as stack:
            stack.enter_context(_same_random_state([*self.model.parameters(), *tree_leaves((inputs, keywords))]))
            if dynamo_is_imported():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            copier = _Copier(stack)
            for script in set(self.model.modules()) - set(modules):
                for buffer in script.buffers(recurse=False):
                    stack.callback(buffer.data.copy_, buffer.clone())
            for module in modules:
                stack.callback(object.__setattr__, module, "__class__", type(module))  # A lazy module changes it.
                # Not a hook, which would change the route that it was meant to watch.
                copier(module.__dict__).update(_call_impl=self._watched(module), _compiled_call_impl=None)
                if isinstance(module, nn.RNNBase):
                    module.flatten_parameters()
                elif isinstance(module, nn.DataParallel):  # Its replicas would share the watchers.
                    module.device_ids = module.device_ids[:1]
            stack.callback(setattr, journal, "listener", journal.listener)
            journal.listener = self
            inputs, keywords = tree_map(copier, (inputs, keywords))
            stack.enter_context(context or contextlib.nullcontext())
            if self._entry is self.model:
                self.model(*inputs, **keywords)
            else:
                self._watch(self.model, lambda: self._entry(*inputs, **keywords), inputs, keywords)
