"""What a function does with its local variables: which reads are the last, and which values it may change in place."""

import ast
import collections
from collections.abc import Iterable, Iterator
from typing import Any

SCOPES = (
    ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef,
    ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp,
)  # fmt: skip
Names = frozenset[str]
# They only read a tensor, and may return a view of it.
TENSOR_METHODS = {
    "chunk", "contiguous", "dim", "expand", "expand_as", "float", "permute", "reshape", "size", "split", "squeeze",
    "to", "transpose", "type_as", "unbind", "unsqueeze", "view", "view_as",
}  # fmt: skip
_NEVER_CATCH = {"no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "record_function"}


def _reads(*nodes: ast.AST | None) -> list[ast.Name]:
    found = []
    for one in (one for node in nodes if node is not None for one in ast.walk(node)):
        if isinstance(one, ast.Name) and not isinstance(one.ctx, ast.Store):
            found.append(one)
        elif isinstance(one, ast.AugAssign) and isinstance(one.target, ast.Name):
            found.append(one.target)
    return found


def _names(nodes: Iterable[ast.Name]) -> Names:
    return frozenset(node.id for node in nodes)


def _path(node: ast.expr) -> str:
    return _path(node.value) if isinstance(node, ast.Subscript) else ast.unparse(node)


def assigned(statement: ast.AST) -> str | None:
    """Return the variable that the statement sets, if it is a plain assignment to one."""
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return statement.targets[0].id if isinstance(statement.targets[0], ast.Name) else None
    if isinstance(statement, ast.AugAssign | ast.AnnAssign) and statement.value is not None:
        return statement.target.id if isinstance(statement.target, ast.Name) else None
    return None


def factors(node: ast.AST) -> list[ast.expr]:
    """Return what the node multiplies that could be a norm's result."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        return [node.left, node.right]
    is_addcmul = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "addcmul" and not node.keywords
    arguments: list[ast.expr] = node.args if is_addcmul else []  # type: ignore[attr-defined]
    return arguments[1:2] if len(arguments) == 3 and not any(isinstance(one, ast.Starred) for one in arguments) else []


def _calls_a_norm(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("_norm") and len(node.args) > 1


def _viewed(node: Any) -> str:
    """Return the variable's name if the node calls its `view`."""
    is_view = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "view" and not node.keywords
    return getattr(node.func.value, "id", "") if is_view else ""


def _base_of(node: ast.expr) -> ast.expr:
    """Return the expression that this one may be a view of."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in TENSOR_METHODS - {"size", "dim"}:
        return _base_of(node.func.value)  # type: ignore[attr-defined]
    return _base_of(node.value) if isinstance(node, ast.Subscript) else node


def may_catch(statement: ast.AST) -> bool:
    """Return whether the method could go on after an error inside the statement, and read what was assigned before."""
    if not isinstance(statement, ast.With):
        return hasattr(statement, "handlers")
    made_by = [getattr(item.context_expr, "func", None) for item in statement.items]
    return any(getattr(one, "attr", getattr(one, "id", "")) not in _NEVER_CATCH for one in made_by)


def _in_nested_scopes(function: ast.FunctionDef) -> Iterator[str]:
    for node in (node for statement in function.body for node in ast.walk(statement)):
        if isinstance(node, SCOPES):
            yield from (one.id for one in ast.walk(node) if isinstance(one, ast.Name))
        elif isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names


class Variables:
    def __init__(self, function: ast.FunctionDef, is_method: bool) -> None:
        nodes: list[Any] = [node for statement in function.body for node in ast.walk(statement)]
        self._captured = frozenset(_in_nested_scopes(function))
        # Those that it assigns, and that no other code can see.
        self.private = frozenset(filter(None, map(assigned, nodes))) - self._captured
        self._reads = sorted(_reads(*function.body), key=lambda read: (read.lineno, read.col_offset))
        normalised = {assigned(node) for node in nodes if assigned(node) and _calls_a_norm(node.value)}
        self.views = {node for node in nodes if _viewed(node) in normalised}  # of a functional norm's result
        self._factors = {factor for node in nodes for factor in factors(node)} | {one.func.value for one in self.views}
        # The argument that may be given a result that still waits.
        names = [one.arg for one in (*function.args.posonlyargs, *function.args.args)][is_method:][:1]
        usable = [n for n in names if n in self.private or sum(read.id == n for read in self._reads) == 1]
        self.takes_a_chain = bool(usable) and usable[0] not in self._captured
        self.private |= frozenset(usable) - self._captured
        self._live_after: dict[ast.Name, Names] = {}  # each read: the variables whose present value is read later
        self._live(function.body, frozenset(), frozenset())

        self._aliases: dict[str, set[str]] = collections.defaultdict(set)
        self._exposed: list[ast.Name] = []  # the reads that could lead to a change in place
        self._changed_paths: set[str] = set()  # such as `self.state`, or `parts` if one of its items is changed
        for node in nodes:
            self._changed_paths.update(map(_path, [] if isinstance(node, ast.Call) else self._changed_by(node)))
            if (
                not isinstance(node, ast.AugAssign)
                and (name := assigned(node))
                and isinstance(value := _base_of(node.value), ast.Name)
            ):
                group = {name, value.id} | self._aliases[name] | self._aliases[value.id]
                self._aliases.update(dict.fromkeys(group, group))
            self._exposed += [one for one in self._changed_by(node) if isinstance(one, ast.Name)]

    @staticmethod
    def _changed_by(node: ast.AST) -> list[ast.expr]:
        if isinstance(node, ast.AugAssign):
            return [node.target]
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            return [node.value]
        if isinstance(node, ast.Attribute) and node.attr.endswith("_"):
            return [node.value]
        return node.args[:1] if isinstance(node, ast.Call) else []

    def is_last(self, read: ast.Name) -> bool:
        """Return whether nothing reads this value of the variable again."""
        return read.id in self.private and read in self._live_after and read.id not in self._live_after[read]

    @property
    def multiplies(self) -> bool:
        return any(
            isinstance(one, ast.Call) or (isinstance(one, ast.Name) and self.is_last(one)) for one in self._factors
        )

    def is_multiplied_next(self, name: str, statement: Any) -> bool:
        """Return whether the variable's next read after the statement is its last, and is in a product or a view."""
        end = statement.end_lineno, statement.end_col_offset
        read = next((one for one in self._reads if one.id == name and (one.lineno, one.col_offset) >= end), None)
        return read is not None and read in self._factors and self.is_last(read)

    def may_change_after(self, read: ast.expr) -> bool:
        """Return whether the function might go on to change this value in place, under this name or another."""
        if isinstance(read, ast.IfExp):
            return self.may_change_after(read.body) or self.may_change_after(read.orelse)
        if isinstance(read, ast.Call):  # It may return its input, as Identity does, or a view of its owner.
            owner = getattr(read.func, "value", None) if getattr(read.func, "attr", "") in TENSOR_METHODS else None
            return self.may_change_after(owner) if owner else bool(read.args) and self.may_change_after(read.args[0])
        if isinstance(read, ast.Subscript) and isinstance(read.value, ast.Name) and self.may_change_after(read.value):
            return True
        if not isinstance(read, ast.Name):
            return isinstance(read, ast.Attribute | ast.Subscript) and _path(read) in self._changed_paths
        names = ({read.id} | self._aliases[read.id]) & self._live_after.get(read, {read.id})
        return any(one.id in names and one is not read for one in self._exposed)

    def _note(self, node: ast.AST | None, later: Names) -> Names:
        """Note an expression or a simple statement that `later` is live after. Return what is live before it."""
        reads = _reads(node)
        repeated = {name for name, count in collections.Counter(read.id for read in reads).items() if count > 1}
        for read in reads:
            self._live_after[read] = self._live_after.get(read, frozenset()) | later | repeated | self._captured
        return later | _names(reads)

    def _live(self, statements: list[ast.stmt], after: Names, at_jump: Names) -> Names:
        """Return what is live before the statements. `at_jump` covers wherever `break` and `continue` may lead."""
        for statement in reversed(statements):
            if isinstance(statement, ast.If):
                branches = self._live(statement.body, after, at_jump) | self._live(statement.orelse, after, at_jump)
                after = self._note(statement.test, branches)
            elif isinstance(statement, ast.For | ast.While):
                is_for = isinstance(statement, ast.For)
                head = after | self._live(statement.orelse, after, at_jump)
                head |= _names(_reads(statement.target if is_for else statement.test))  # type: ignore[union-attr]
                head |= self._live(statement.body, head, head)
                self._live(statement.body, head, head)  # Again, with what one turn leaves for the next.
                after = self._note(statement.iter if is_for else statement.test, head)  # type: ignore[union-attr]
            elif isinstance(statement, ast.With) and not may_catch(statement):
                after |= self._live(statement.body, after, at_jump) | _names(_reads(*statement.items))
            elif isinstance(statement, ast.Break | ast.Continue):
                after = at_jump
            elif isinstance(statement, ast.Return):
                after = self._note(statement, frozenset())
            elif hasattr(statement, "body") or hasattr(statement, "cases"):  # No read in it counts as a last one.
                after |= at_jump | _names(_reads(statement))
            else:
                after = self._note(statement, after - {assigned(statement)})
        return after
