"""Rewrite a method so that its calls of layers wait for the next, and merge with it. All else stays the user's code.

Calls, sums, products and a few kinds of plain reads go through a `Queue`, which holds the layers that wait. It checks
each of those at run time, and runs what waits if it is not sure. Any other code is preceded by `flush`. So nothing can
observe that a layer ran late, and no construct of Python needs to be understood.

    y = self.conv(x)                y = queue.call(False, queue.callee(self, "conv"), x)
    log(y.mean())                   queue.flush(); log(queue.value(y).mean())

A rewritten caller passes its own queue as OUTER. The method's last layers may then wait beyond its return.
"""

import ast
import builtins
from collections.abc import Callable
from typing import Any

from .source import Source
from .syntax import could_be_a_layer, has_code, is_an_activation_method, is_literal, is_one, unpacks
from .variables import SCOPES, TENSOR_METHODS, Variables, assigned, factors, may_catch

QUEUE, NEW_QUEUE, OUTER = "_dgm_queue", "_dgm_new_queue", "_dgm_outer"
_INERT = (ast.Pass, ast.Global, ast.Nonlocal)


def _ask(
    method: str, *args: ast.expr, keywords: list[ast.keyword] | None = None, at: ast.AST | None = None
) -> ast.Call:
    call = ast.Call(ast.Attribute(ast.Name(QUEUE, ast.Load()), method, ast.Load()), list(args), keywords or [])
    return ast.copy_location(call, at) if at else call


def _flush(at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Expr(_ask("flush", at=at)), at)


class _InNestedScope(ast.NodeTransformer):
    """Such code may run later or in another thread, so each of its calls has a queue of its own."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if (
            not could_be_a_layer(node)
            or len(node.args) > 1
            or node.keywords
            or getattr(node.func, "id", "") in vars(builtins)
        ):
            return node
        if isinstance(node.func, ast.Attribute) and getattr(node.func.value, "id", "") != "self":
            return node
        alone = ast.Attribute(ast.Name(NEW_QUEUE, ast.Load()), "alone", ast.Load())
        return ast.copy_location(ast.Call(alone, [node.func, *node.args], []), node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node


class _Rewriter:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._multiplies = variables.multiplies  # Only then is a norm parked, for reads of tensors to pass.
        self._enclosed = False  # by a statement that does something when it is left
        self._waits = True  # whether a layer may wait beyond the end of its statement

    # Expressions. `lazy` may give a result that still waits, and `real` never does. `native` expects nothing to wait.

    def lazy(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Name) and self._variables.is_last(node):
            return ast.copy_location(ast.Name(node.id, ast.Load()), node)
        if isinstance(node, ast.IfExp):
            return ast.copy_location(
                ast.IfExp(self._plain(node.test), self.lazy(node.body), self.lazy(node.orelse)), node
            )
        return self._link(node) or self.real(node)

    def _changes(self, *nodes: ast.expr) -> list[ast.expr]:
        """Return whether each operand may be changed later. A fused op must then not be the first to save it."""
        return [ast.Constant(self._variables.may_change_after(node)) for node in nodes]

    def _sum(self, method: str, a: ast.expr, b: ast.expr, at: ast.AST) -> ast.expr:
        return _ask(method, *self._changes(a, b), self.lazy(a), self.lazy(b), at=at)

    def _link(self, node: Any) -> ast.expr | None:
        """Try `self.c(self.b(self.a(x)))` in one step first, which is the usual case and several times as quick."""
        found, general = self._children_called(node), self._general_link(node)
        if found is None or general is None:
            return general
        names, x = ast.Tuple([*map(ast.Constant, found[0])], ast.Load()), found[1]
        quick = _ask("children", *self._changes(x), ast.Name("self", ast.Load()), names, self.lazy(x), at=node)
        return ast.copy_location(ast.BoolOp(ast.Or(), [quick, general]), node)

    def _children_called(self, node: Any) -> tuple[list[str], ast.Name] | None:
        """Return the names from the innermost, and the variable, if the node is such a nest of calls."""
        owners, names = set(), list[str]()
        while isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords:
            if not isinstance(node.func, ast.Attribute) or not isinstance(node.func.value, ast.Name):
                return None
            owners.add(node.func.value.id)
            node, names = node.args[0], [node.func.attr, *names]
        usable = owners == {"self"} and "self" not in self._variables.private and isinstance(node, ast.Name)
        # Reading any other variable that is assigned here would flush, and before the callees were looked up.
        if not usable or (node.id in self._variables.private and not self._variables.is_last(node)):
            return None
        return None if any(name.startswith("__") for name in names) else (names, node)

    def _product(self, node: Any) -> ast.expr | None:
        if not self._multiplies or not any(map(self._may_wait, factors(node))):
            return None
        if isinstance(node, ast.Call):
            shift, y, scale = node.args
            changing = ast.Constant(any(map(self._variables.may_change_after, (shift, scale))))
            arguments = self._callee(node.func), self.real(shift), _ask("park", self.lazy(y)), self.real(scale)
            return _ask("call_addcmul", changing, *arguments, at=node)
        a, b = node.left, node.right
        if isinstance(b, ast.BinOp) and isinstance(b.op, ast.Add) and is_one(b.left) != is_one(b.right):
            changes = self._changes(a, b.right if is_one(b.left) else b.left)
            terms = _ask("park", self.lazy(a)), self.real(b.left), self.real(b.right)
            return _ask("multiply_by_sum", *changes, *terms, at=node)
        return _ask("multiply", *self._changes(a, b), _ask("park", self.lazy(a)), _ask("park", self.lazy(b)), at=node)

    def _reads_a_tensor(self, node: Any) -> bool:
        """Return whether it calls a method that a tensor has, on what is unlikely to be a module with such a child."""
        if (
            not self._multiplies
            or not isinstance(node, ast.Call)
            or getattr(node.func, "attr", "") not in TENSOR_METHODS
        ):
            return False
        owner = node.func.value  # type: ignore[attr-defined]
        spreads = any(isinstance(one, ast.Starred) for one in node.args) or any(
            one.arg is None for one in node.keywords
        )
        return (
            not spreads and not isinstance(owner, ast.Attribute) and getattr(owner, "id", "") not in ("self", "torch")
        )

    def _general_link(self, node: Any) -> ast.expr | None:
        if node in self._variables.views and self._variables.is_last(node.func.value):
            sizes = [
                self._each_child(n, self._plain) if isinstance(n, ast.Starred) else self._plain(n) for n in node.args
            ]
            return _ask("view", self.lazy(node.func.value), *sizes, at=node)
        if self._reads_a_tensor(node):
            return None
        if product := self._product(node):
            return product
        if is_an_activation_method(node):
            x = node.func.value
            return _ask("method", *self._changes(x), self.lazy(x), ast.Constant(node.func.attr), at=node)
        if could_be_a_layer(node):
            count = 2 if getattr(node.func, "attr", "") == "add" and len(node.args) > 1 else 1
            inputs, others = node.args[:count], node.args[count:]
            arguments = [
                *self._changes(*inputs),
                self._callee(node.func),
                *map(self.lazy, inputs),
                *map(self.real, others),
            ]
            keywords = [ast.keyword(one.arg, self.real(one.value)) for one in node.keywords]
            return _ask("call_add" if count == 2 else "call", *arguments, keywords=keywords, at=node)
        is_sum = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)
        return (
            self._sum("add", node.left, node.right, node)
            if is_sum and any(map(self._may_wait, (node.left, node.right)))
            else None
        )

    def _callee(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
            return _ask("callee", self.real(node.value), ast.Constant(node.attr), at=node)
        return self.real(node)

    def _may_wait(self, node: ast.expr) -> bool:
        if isinstance(node, ast.BinOp):
            return self._multiplies and any(map(self._may_wait, factors(node)))
        return isinstance(node, ast.Call) or (isinstance(node, ast.Name) and node.id in self._variables.private)

    def real(self, node: Any) -> ast.expr:
        if isinstance(node, ast.Constant):
            return node
        if isinstance(node, ast.Name):
            read = ast.copy_location(ast.Name(node.id, ast.Load()), node)
            return _ask("value", read, at=node) if node.id in self._variables.private else read
        if link := self._link(node):
            return _ask("value", link, at=node)
        return self._checked(node) or ast.copy_location(
            ast.BoolOp(ast.Or(), [_ask("flush", at=node), self.native(node)]), node
        )

    def _plain(self, node: ast.expr) -> ast.expr:
        """Rewrite an operand, whose type could give the operator any meaning."""
        if isinstance(node, ast.BoolOp):  # Its value is one of its operands, whose truth must be asked only once.
            return self._each_child(node, self._plain)
        is_identity = isinstance(node, ast.Compare) and all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops)
        return (
            self.real(node)
            if is_identity or isinstance(node, ast.Constant)
            else _ask("plain", self.real(node), at=node)
        )

    def _checked(self, node: Any) -> ast.expr | None:
        """Rewrite what runs none of the user's code, as long as its operands are of the usual types."""
        if isinstance(node, ast.Attribute) and not node.attr.startswith("__"):
            return _ask("attribute", self.real(node.value), ast.Constant(node.attr), at=node)
        if isinstance(node, ast.Subscript) and not any(
            isinstance(one, ast.Slice | ast.Starred) for one in ast.walk(node.slice)
        ):
            return _ask("item", self.real(node.value), self.real(node.slice), at=node)
        if self._reads_a_tensor(node):
            node.func.value = _ask("tensor", self.real(node.func.value), at=node)
            node.args = [self._plain(one) for one in node.args]
            node.keywords = [self._each_child(one, self._plain) for one in node.keywords]
            return node
        if self._multiplies and isinstance(node, ast.Subscript) and is_literal(node.slice):
            node.value = self._plain(node.value)
            return node
        if isinstance(node, ast.Compare) and all(isinstance(op, ast.Is | ast.IsNot) for op in node.ops):
            return self._each_child(node, self.real)
        if isinstance(node, ast.Tuple | ast.List) and not any(isinstance(one, ast.Starred) for one in node.elts):
            return self._each_child(node, self.real)
        cannot_fail = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult)
        if cannot_fail or isinstance(node, ast.Compare | ast.BoolOp | ast.UnaryOp):
            return self._each_child(node, self._plain)
        return None

    def native(self, node: Any) -> Any:
        if isinstance(node, SCOPES):
            return _InNestedScope().visit(node)
        if isinstance(node, ast.Name):
            return self.real(node) if isinstance(node.ctx, ast.Load) else node
        if link := self._link(node):
            return _ask("finish", link, at=node)
        return node if isinstance(node, ast.pattern) else self._each_child(node, self.native)

    def _each_child(self, node: Any, rewrite: Callable[[Any], Any]) -> Any:
        for field, child in ast.iter_fields(node):
            if isinstance(child, list) and child and isinstance(child[0], ast.stmt):
                setattr(node, field, [*self.block(child), _flush(child[-1])])
            elif isinstance(child, list):
                setattr(node, field, [rewrite(one) if has_code(one) else one for one in child])
            elif has_code(child) and field != "annotation":
                setattr(node, field, rewrite(child))
        return node

    # Statements.

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in statements for new in self._statement(statement)]

    def _statement(self, node: Any) -> list[ast.stmt]:
        name = assigned(node)
        if name in self._variables.private:
            if not isinstance(node, ast.AugAssign):
                multiplied, value = self._variables.is_multiplied_next(name, node), self.lazy(node.value)
                node.value = self._result(_ask("park", value, at=node) if multiplied else value)
                return [node]
            target = ast.copy_location(ast.Name(name, ast.Store()), node.target)
            if isinstance(node.op, ast.Add):
                total = self._sum("add_in_place", node.target, node.value, node)
                return [ast.copy_location(ast.Assign([target], self._result(total)), node)]
            return [
                _flush(node),
                ast.copy_location(ast.Assign([target], self.real(node.target)), node),
                self.native(node),
            ]
        if isinstance(node, ast.Return):
            outer = ast.Constant(None) if self._enclosed else ast.Name(OUTER, ast.Load())
            node.value = _ask("leave", outer, self.lazy(node.value or ast.Constant(None)), at=node)
        elif self._multiplies and self._waits and unpacks(node):
            node.value = _ask("unpacked", self.real(node.value), at=node)
        elif isinstance(node, ast.If | ast.While):
            node.test, node.body, node.orelse = self._plain(node.test), self.block(node.body), self.block(node.orelse)
        elif isinstance(node, ast.For):
            node.iter, node.target = self._iterable(node), self.native(node.target)
            node.body, node.orelse = self.block(node.body), self.block(node.orelse)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            return [_flush(node), ast.copy_location(ast.Expr(self._each_child(node.value, self.native)), node)]
        elif not isinstance(node, _INERT):
            # A handler or a `finally` may read what a statement left, and an error belongs to the `try` around it.
            before = self._waits, self._enclosed
            self._waits, self._enclosed = self._waits and not may_catch(node), True
            node, (self._waits, self._enclosed) = self.native(node), before
            return [_flush(node), node]
        return [node]

    def _result(self, value: ast.expr) -> ast.expr:
        return value if self._waits else _ask("finish", value, at=value)

    def _iterable(self, loop: ast.For) -> ast.expr:
        """Rewrite what a loop runs over. Asking for the next item may run any code, and so may unpacking it."""
        over, target = loop.iter, loop.target
        names = target.elts if isinstance(target, ast.Tuple) else [target]
        simple = all(isinstance(name, ast.Name) for name in names)
        if simple and could_be_a_layer(over) and getattr(over.func, "id", "") in ("enumerate", "zip"):  # type: ignore[attr-defined]
            call: Any = over
            keywords = [ast.keyword(one.arg, self.real(one.value)) for one in call.keywords]
            return _ask("iterate_tuples", *map(self.real, (call.func, *call.args)), keywords=keywords, at=over)
        return _ask("iterate" if isinstance(target, ast.Name) else "iterate_flushing", self.real(over), at=over)


def rewrite(source: Source, is_method: bool) -> bool:
    """Rewrite the tree in place. Return whether its first input may be a result that still waits."""
    node = source.node
    first, variables = 1 if ast.get_docstring(node) is not None else 0, Variables(node, is_method)
    start = ast.parse(f"{QUEUE} = {NEW_QUEUE}() if {OUTER} is None else {OUTER}").body[0]
    for one in ast.walk(start):
        ast.copy_location(one, node.body[0])
    body = _Rewriter(variables).block(node.body[first:])
    if variables.multiplies:  # An error may come while a norm is parked, whose statistics PyTorch would have updated.
        handler = ast.ExceptHandler(None, None, [_flush(node.body[-1]), ast.Raise()])
        body = [ast.copy_location(ast.Try(body, [handler], [], []), node.body[0])]
    node.body = [*node.body[:first], start, *body, _flush(node.body[-1])]
    node.args.kwonlyargs.append(ast.arg(OUTER))
    node.args.kw_defaults.append(None)
    return variables.takes_a_chain
