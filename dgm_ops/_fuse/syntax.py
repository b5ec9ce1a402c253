"""The shapes of syntax that the rewriting looks for."""

import ast
from typing import Any

_SEE_LOCALS = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "currentframe", "_getframe"}
_METHODS = ("relu", "relu_")


def obstacle(node: ast.FunctionDef) -> str | None:
    """Return why the function cannot be rewritten, or None."""
    for one in ast.walk(node):
        if isinstance(one, ast.Yield | ast.YieldFrom):
            return "is a generator"
        if (
            isinstance(one, ast.Call)
            and (name := getattr(one.func, "id", getattr(one.func, "attr", ""))) in _SEE_LOCALS
        ):
            is_method = isinstance(one.func, ast.Attribute) and name in ("eval", "dir", "vars")
            if not is_method and not (name in ("vars", "dir") and one.args):
                return f"calls {name}(), which sees its variables"
    return None


def could_be_a_layer(node: ast.AST) -> bool:
    """Return whether the node is a call that goes through the queue.

    Other calls stay as they are written, because `warn`, `log` and `super` look at their caller's frame.
    """
    if (
        not isinstance(node, ast.Call)
        or not node.args
        or getattr(node.func, "id", "") in ("super", "isinstance", "len")
    ):
        return False
    if getattr(getattr(getattr(node.func, "value", None), "func", None), "id", "") == "super":
        return False  # Dynamo cannot tell the type of such a method.
    spreads = any(isinstance(one, ast.Starred) for one in node.args) or any(one.arg is None for one in node.keywords)
    return not spreads and isinstance(
        node.args[0], ast.Name | ast.Call | ast.BinOp | ast.Subscript | ast.Attribute | ast.IfExp
    )


def is_an_activation_method(node: ast.AST) -> bool:
    return (
        isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _METHODS and not (node.args or node.keywords)
    )


def is_one(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) in (int, float) and node.value == 1


def is_literal(index: ast.expr) -> bool:
    kinds = ast.Tuple | ast.Slice | ast.Constant | ast.UnaryOp | ast.unaryop | ast.Load
    return all(isinstance(one, kinds) for one in ast.walk(index))


def unpacks(node: ast.stmt) -> bool:
    targets = node.targets if isinstance(node, ast.Assign) else []
    return (
        len(targets) == 1
        and isinstance(targets[0], ast.Tuple)
        and all(isinstance(one, ast.Name) for one in targets[0].elts)
    )


def has_code(value: Any) -> bool:
    return isinstance(value, ast.AST) and not isinstance(
        value, ast.expr_context | ast.operator | ast.unaryop | ast.boolop | ast.cmpop
    )
