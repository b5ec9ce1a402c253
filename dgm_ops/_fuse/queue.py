"""What a rewritten method calls. Each function here either is sure to run none of the user's code, or flushes first."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._dispatch import journal
from .._dispatch.checkpoints import may_reorder
from .._dispatch.choice import PLAIN_TYPES
from ..nn import Sequential
from ..nn._interception import intercepted
from ..nn._matching import SETTINGS, fusable
from ..nn._sequential import layers_in
from .attributes import GETATTR, GETATTRIBUTE, SCALARS, Absent, is_plain_read, stored
from .chain import Chain, Head, Product, Sum
from .functions import AS_LAYER, CONVOLUTIONS, NORM_FUNCTIONS, as_convolution, as_layer, as_layer_with_tensors

_SEQUENCES = (list, tuple, range, nn.ModuleList, nn.Sequential, Sequential)
_FUNCTIONS = (FunctionType, BuiltinFunctionType)
_KNOWN = dict.fromkeys((*AS_LAYER, *CONVOLUTIONS, *NORM_FUNCTIONS, F.prelu, torch.chunk, torch.split))
_TENSOR_FACTS = ("shape", "ndim", "dtype", "device")


def _reversed_add(y: Any, residual: Any) -> Any:
    return residual + y


def _reversed_mul(y: Any, factor: Any) -> Any:
    return factor * y


class Queue:
    """The chains that wait in one call of a method, in the order in which they began."""

    __slots__ = ("_chains",)

    def __init__(self) -> None:
        self._chains: list[Chain] = []

    @staticmethod
    def alone(callee: Any, x: Any) -> Any:
        queue = Queue()
        return queue.finish(queue.call(True, callee, x))

    def flush(self) -> None:
        if self._chains:
            chains, self._chains = self._chains, []
            for chain in chains:
                chain.run()

    def _settle(self) -> None:
        """Run what waits, but not a parked norm that can wait on."""
        chains = self._chains
        if chains and chains[0].parked and all(chains[0].may_wait_for(other) for other in chains[1:]):
            self._chains = chains[:1]
            for chain in chains[1:]:
                chain.run()
        else:
            self.flush()

    def value(self, x: Any) -> Any:
        if type(x) is not Chain:
            return x
        if x.waits:
            self.flush() if x.parked else self._settle()
        if x.waits:
            raise RuntimeError("this value was never computed, because a layer before it raised an error")
        return x.value

    def finish(self, x: Any) -> Any:
        self.flush()
        return self.value(x)

    def leave(self, outer: "Queue | None", x: Any) -> Any:
        """Return a method's result. To a caller that shares the queue, it may still wait."""
        return self.finish(x) if outer is None else x

    # Calls, sums and products. Each is first told which of its operands the method may go on to change in place.

    def call(self, changes: bool, callee: Any, x: Any, /, *args: Any, **keywords: Any) -> Any:
        chains, layers = self._chains, None
        is_known = type(callee) in _FUNCTIONS and (
            any(callee is one for one in _KNOWN) if is_dynamo_compiling() else callee in _KNOWN
        )
        if is_known:
            if callee in CONVOLUTIONS:
                return self._begin_with_a_convolution(callee, self.value(x), args, keywords)
            has_tensors = callee in NORM_FUNCTIONS or callee is F.prelu
            make = as_layer if callee in AS_LAYER else as_layer_with_tensors if has_tensors else None
            layer = None if make is None else make(callee, args, keywords)
            if layer is None and (make is None or callee is F.interpolate) and not intercepted():  # It only reads.
                x = self.tensor(self.value(x))
                return callee(x, *map(self.plain, args), **{key: self.plain(one) for key, one in keywords.items()})
            layers = None if layer is None else [layer]
        elif (callee is hasattr or callee is getattr) and args and type(args[0]) is str and is_plain_read(x, args[0]):
            if callee is hasattr or len(args) == 2:  # It cannot raise.
                return callee(x, *args, **keywords)
        elif not args and not keywords:
            layers = [callee] if fusable(callee) else layers_in(callee)
        if layers is None:
            return self._call_other(changes, callee, x, args, keywords)
        if journal.listener is not None:
            journal.listener.defer(layers)
        if chains and x is chains[-1] and x.extend(layers):
            return x
        x = self.value(x)
        return (
            self._begin(Chain(x, layers, changes)) if self._may_begin(x) else callee(self.finish(x), *args, **keywords)
        )

    def _call_other(self, changes: bool, callee: Any, x: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return callee(self.finish(x), *args, **keywords)

    def children(self, changes: bool, owner: Any, names: tuple[str, ...], x: Any) -> Any:
        """Append these children to x's chain, or begin one. Return None, having done nothing, unless all can wait."""
        kind, chains, layers = type(owner), self._chains, []
        if (
            is_dynamo_compiling()
            or not isinstance(owner, nn.Module)
            or kind.__getattribute__ is not GETATTRIBUTE
            or kind.__getattr__ is not GETATTR
        ):
            return None
        held = owner.__dict__
        for name in names:
            layer = held["_modules"].get(name)
            if not fusable(layer) or name in held or hasattr(kind, name):
                return None
            layers.append(layer)
        if journal.listener is not None:
            journal.listener.defer(layers)
        if type(x) is Chain:
            return x if chains and x is chains[-1] and x.extend(layers) else None
        if type(x) is not Tensor or (not chains and intercepted()):
            return None
        return self._begin(Chain(x, layers, changes))

    def _may_begin(self, x: Any) -> bool:
        """Return whether a chain may begin on x.

        While a chain waits, nothing has run that could have begun to intercept.
        """
        return isinstance(x, Tensor) and (len(self._chains) > 0 or not intercepted())

    def _begin(self, chain: Chain) -> Chain:
        if len(self._chains) > 1:
            self._settle()
        self._chains.append(chain)
        return chain

    def _begin_with_a_convolution(self, function: Any, x: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        conv = as_convolution(function, args, keywords)
        if self._may_begin(x) and conv is not None:
            return self._begin(Chain(x, [], False, Head(function, args, keywords, conv)))
        return function(self.finish(x), *args, **keywords)

    def method(self, changes: bool, x: Any, name: str) -> Any:
        if type(x) is Chain or type(x) is Tensor:
            return self.call(changes, torch.relu_ if name == "relu_" else torch.relu, x)
        return getattr(self.finish(x), name)()

    def call_add(
        self, a_changes: bool, b_changes: bool, callee: Any, a: Any, b: Any, /, *args: Any, **keywords: Any
    ) -> Any:
        if callee is torch.add and not args and not keywords:
            return self._sum(torch.add, a, b, _reversed_add, a_changes, b_changes)
        return callee(self.finish(a), self.value(b), *args, **keywords)

    def add(self, a_changes: bool, b_changes: bool, a: Any, b: Any) -> Any:
        return self._sum(operator.add, a, b, _reversed_add, a_changes, b_changes)

    def add_in_place(self, a_changes: bool, b_changes: bool, a: Any, b: Any) -> Any:
        return self._sum(operator.iadd, a, b, None, a_changes, b_changes)

    def _sum(
        self,
        add: Callable[..., Any],
        a: Any,
        b: Any,
        reversed_add: Callable[..., Any] | None,
        a_changes: bool,
        b_changes: bool,
    ) -> Any:
        if self._chains and self._chains[0].parked and (a is self._chains[0] or b is self._chains[0]):
            self._settle()
        chains = self._chains
        if (
            len(chains) == 2
            and a is chains[0]
            and b is chains[1]
            and a.takes_a_residual()
            and not a.parked
            and a.norm_may_follow(b)
            and (is_dynamo_compiling() or may_reorder())
        ):
            self._chains = []  # ResNet's shortcut lies between the norm and the sum.
            a.run_up_to_the_norm(but_its_convolution=not b.works_in_place())
            b.run()
            self._chains = chains = [a]
        for chain, other, combine, changes in ((a, b, add, b_changes), (b, a, reversed_add, a_changes)):
            if chains and chain is chains[-1] and combine is not None and chain.takes_a_residual():
                self._run_all_before(chain)
                residual = self.value(other)
                if type(residual) is Tensor and (chain.product is None or not (changes or chain.updates(residual))):
                    chain.sum, chain.parked = Sum(combine, residual, not changes), False
                    return chain
                break
        a, b = self.value(a), self.value(b)
        if reversed_add is None:
            return add(a, b) if type(a) in SCALARS and type(b) in SCALARS else add(self.finish(a), b)
        a, b = self.plain(a), self.plain(b)
        if type(a) is not Tensor or type(b) is not Tensor or self._chains or intercepted():
            return add(a, b)
        chain = self._begin(Chain(a, [], False))  # An activation may follow.
        chain.sum = Sum(add, b, True)
        return chain

    def _run_all_before(self, last: Chain) -> None:
        chains, self._chains = self._chains, []
        for chain in chains[:-1]:
            chain.run()
        self._chains = [last]

    def park(self, x: Any) -> Any:
        """Note that the value is about to be multiplied or viewed."""
        chains = self._chains
        if chains and x is chains[-1] and not chains[0].parked and x.takes_a_residual() and x.product is None:  # noqa: SIM102
            if is_dynamo_compiling() or may_reorder():
                self._run_all_before(x)
                self._chains = []
                x.run_up_to_the_norm(False)
                self._chains, x.parked = [x], True
        return x

    def _scaled(self, y: Any, scale: Any, changes: bool, multiply: Callable[..., Any], unit: float) -> bool:
        """Give the product to y, if that is the parked norm."""
        if not self._chains or y is not self._chains[0] or not y.parked or y.product is not None or changes:
            return False
        scale = self.tensor(self.value(scale))
        if y.waits and type(scale) in PLAIN_TYPES:
            y.product = Product(multiply, scale, unit)
        return y.product is not None

    def multiply(self, a_changes: bool, b_changes: bool, a: Any, b: Any) -> Any:
        if self._scaled(a, b, b_changes, operator.mul, 0.0):
            return a
        if self._scaled(b, a, a_changes, _reversed_mul, 0.0):
            return b
        return self.plain(self.value(a)) * self.plain(self.value(b))

    def multiply_by_sum(self, a_changes: bool, b_changes: bool, a: Any, left: Any, right: Any) -> Any:
        """Return `a * (left + right)`, where one of the two is a literal 1."""
        scale = right if type(left) in SCALARS else left
        if type(scale) is Tensor and scale.is_floating_point() and self._scaled(a, scale, b_changes, operator.mul, 1.0):
            return a
        return self.multiply(a_changes, False, a, self.plain(left) + self.plain(right))

    def view(self, y: Any, *shape: Any) -> Any:
        """AdaIN is often a batch norm of one sample, viewed as a batch again. An activation may follow that."""
        if (
            self._chains
            and y is self._chains[-1]
            and y.parked
            and y.product is None
            and all(type(n) is int for n in shape)
        ):
            y.view, y.parked = shape, False
            return y
        return self.finish(y).view(*shape)

    def call_addcmul(self, changes: bool, callee: Any, shift: Any, y: Any, scale: Any) -> Any:
        if callee is torch.addcmul and self._scaled(y, scale, changes, operator.mul, 0.0):
            return self.add(changes, False, shift, y)
        return callee(self.finish(shift), self.value(y), scale)

    # Reads.

    def attribute(self, owner: Any, name: str) -> Any:
        found = stored(owner, name)
        if type(found) is not Absent:
            return found
        self.tensor(owner) if name in _TENSOR_FACTS else self.flush()
        if is_dynamo_compiling() and isinstance(owner, Tensor) and callable(getattr(Tensor, name, None)):
            return functools.partial(getattr(owner, name))  # Dynamo cannot tell the type of a tensor's method.
        return getattr(owner, name)

    def callee(self, owner: Any, name: str) -> Any:
        """Return an attribute that is about to be called, in a form whose type Dynamo knows."""
        found = stored(owner, name)
        if type(found) is not Absent:
            return found
        self.flush()
        opaque = is_dynamo_compiling() and not isinstance(owner, (nn.Module, ModuleType))
        return functools.partial(getattr(owner, name)) if opaque else getattr(owner, name)

    def item(self, container: Any, index: Any) -> Any:
        if self._chains and not (type(index) in (int, str) and type(container) in (*_SEQUENCES, dict, nn.ModuleDict)):
            self.plain(index)
            self.plain(container) if type(container) is torch.Size else self.tensor(container)
        try:
            return container[index]
        except (LookupError, TypeError):  # Whoever catches it must find that the layers before it ran.
            self.flush()
            raise

    def plain(self, x: Any) -> Any:
        """Return an operand of an operator or a test."""
        if self._chains and type(x) not in SCALARS and type(x) not in SETTINGS and type(x) is not Sequential:
            for one in x if type(x) in (tuple, list, torch.Size) else (x,):
                if type(one) not in SCALARS:
                    self.tensor(one)
        return x

    def tensor(self, x: Any) -> Any:
        """Return a value that is about to be read. If it is a plain tensor, that runs none of the user's code."""
        chains = self._chains
        if chains:
            passes = chains[0].parked and type(x) in PLAIN_TYPES and not chains[0].updates(x)
            self._settle() if passes else self.flush()
        return x

    def unpacked(self, items: Any) -> Any:
        if type(items) not in (tuple, torch.Size):
            self.flush()
        self._settle()
        return items

    def iterate(self, items: Any) -> Iterable[Any]:
        return items if type(items) in _SEQUENCES else self.iterate_flushing(items)

    def iterate_tuples(self, function: Any, /, *args: Any, **keywords: Any) -> Iterable[Any]:
        plain = all(type(one) in (*_SEQUENCES, int, bool) for one in (*args, *keywords.values()))
        if plain and (function is enumerate or function is zip):
            return function(*args, **keywords)
        self.flush()
        return self.iterate_flushing(function(*args, **keywords))

    def iterate_flushing(self, items: Any) -> Iterator[Any]:
        self.flush()
        for item in items:
            yield item
            self.flush()
