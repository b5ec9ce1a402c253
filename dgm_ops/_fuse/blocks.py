"""The methods of a fused custom block. Each runs its rewritten form, as long as the class still has the original.

A call from one to another shares its queue, so that layers merge across the call.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._dispatch import journal
from ..nn._interception import intercepted
from ..nn._sequential import is_plainly_called
from . import rewriting
from .chain import Chain
from .queue import Queue
from .source import rebuilt, source_of
from .syntax import obstacle


class Rewritten(NamedTuple):
    function: FunctionType
    takes_a_chain: bool


_rewritten: dict[tuple[FunctionType, CodeType, bool], Rewritten | str] = {}
_forms: dict[Any, Callable[[], Rewritten | None]] = {}  # of each fused class's method, unless its original has changed


class _Queue(Queue):
    __slots__ = ()

    def _call_other(self, changes: bool, callee: Any, x: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        form, owners = (None, ()) if is_dynamo_compiling() else _form_of(callee, type(x) is Chain and x.waits)
        if form is None or (not self._chains and intercepted()):
            return callee(self.finish(x), *args, **keywords)
        x = x if form.takes_a_chain else self.value(x)
        try:
            if journal.listener is None:
                y = form.function(*owners, x, *args, **keywords, _dgm_outer=self)
            else:
                run = functools.partial(form.function, *owners, x, *args, **keywords, _dgm_outer=self)
                y = journal.listener.inside(callee, run)
        except Exception:  # Whoever catches it must find that the layers before it ran.
            self.flush()
            raise
        for chain in self._chains:  # The callee could not know what its caller will change.
            chain.expect_changes_of([x, *args, *keywords.values()][not changes :])
        return y


def _form_of(callee: Any, given_a_chain: bool) -> tuple[Rewritten | None, tuple[Any, ...]]:
    """Return what to run in place of a call, and the arguments that come first."""
    if type(callee) is FunctionType:  # Such as DiT's `modulate`.
        is_global = callee.__qualname__ == callee.__name__ and not (callee.__defaults__ or callee.__kwdefaults__)
        form = rewritten(callee, False) if given_a_chain and is_global and is_the_users(callee) else None
        return form if isinstance(form, Rewritten) and form.takes_a_chain else None, ()
    if type(callee) is MethodType:
        current = _forms.get(callee.__func__) if type(callee.__func__) is FunctionType else None
        return current and current(), (callee.__self__,)
    forward = type(callee).forward if hasattr(type(callee), "_dgm_ops_stock") else None
    current = _forms.get(forward) if type(forward) is FunctionType else None
    return current() if current and is_plainly_called(callee) else None, (callee,)


def is_the_users(function: object) -> bool:
    return isinstance(function, FunctionType) and not (function.__module__ or "").startswith(("torch.", "dgm_ops."))


def _is_one_expression(node: ast.FunctionDef) -> bool:
    statements = node.body[ast.get_docstring(node) is not None :]
    return len(statements) == 1 and isinstance(statements[0], ast.Return)


def rewritten(function: Any, is_method: bool = True) -> Rewritten | str:
    """Return the function's rewritten form, or why it has none. Only a method may be more than one `return`."""
    if not isinstance(function, FunctionType) or vars(function):
        return "has a decorator"
    key = (function, function.__code__, is_method)
    if key not in _rewritten:
        source = source_of(function)
        if source is None:
            _rewritten[key] = "has no source, or its file has changed since it was imported"
        elif not is_method and not _is_one_expression(source.node):
            _rewritten[key] = "is not one expression"
        elif reason := obstacle(source.node):
            _rewritten[key] = reason
        else:
            takes_a_chain = rewriting.rewrite(source, is_method)
            _rewritten[key] = Rewritten(rebuilt(function, source, {rewriting.NEW_QUEUE: _Queue}), takes_a_chain)
    return _rewritten[key]


def names_in(code: CodeType) -> set[str]:
    """Return the attributes and globals that the code names."""
    return set(code.co_names).union(*(names_in(one) for one in code.co_consts if isinstance(one, CodeType)))


def methods_of(kind: type, children: Collection[str]) -> Iterator[tuple[type, str]]:
    """Yield the class and the name of each method to rewrite: those that `forward` may reach, or that name a child.

    `super()` reaches a base class's method of the same name.
    """
    methods = [(base, name, one) for base in kind.__mro__ for name, one in vars(base).items() if is_the_users(one)]
    named = {
        method: names_in(inspect.unwrap(method).__code__)
        for _, _, method in methods
        if hasattr(inspect.unwrap(method), "__code__")
    }
    wanted = {"forward"}
    while more := set().union(*(named.get(method, ()) for _, name, method in methods if name in wanted)) - wanted:
        wanted |= more
    for base, name, method in methods:
        if name != "forward" and name in named.get(method, ()):
            continue  # Each level of a recursion would take three frames of Python's limit.
        names_a_child = not hasattr(nn.Module, name) and not named.get(method, set()).isdisjoint(children)
        if (name in wanted or names_a_child) and not name.startswith("__") and isinstance(rewritten(method), Rewritten):
            yield base, name


def current_form(mixin: type, owner: type, name: str) -> Callable[..., Any]:
    """Return the method of `mixin` that runs what `owner` has under this name: rewritten, unless it has changed."""
    original = vars(owner)[name]
    code, form, compiling = original.__code__, rewritten(original), is_dynamo_compiling
    assert isinstance(form, Rewritten)
    fused: Any = form.function

    def is_unchanged() -> bool:
        """Return whether the method is as it was when it was rewritten.

        A notebook's autoreload swaps a function's code and defaults, and keeps the function.
        """
        same_defaults = original.__defaults__ is fused.__defaults__ and original.__kwdefaults__ is fused.__kwdefaults__
        return original.__code__ is code and same_defaults

    def method(self: Any, /, *args: Any, **keywords: Any) -> Any:
        if getattr(owner, name, None) is original and (compiling() or is_unchanged()):
            return fused(self, *args, **keywords, _dgm_outer=None)
        return getattr(super(mixin, self), name)(*args, **keywords)

    # TorchScript reads the original's source, and looks up its names here. Dynamo counts recompilations by code.
    copy: Any = FunctionType(
        method.__code__.replace(co_name=name), original.__globals__, None, None, method.__closure__
    )
    copy.__signature__ = inspect.signature(original)
    _forms[copy] = lambda: form if getattr(owner, name, None) is original and is_unchanged() else None
    return functools.wraps(original)(copy)
