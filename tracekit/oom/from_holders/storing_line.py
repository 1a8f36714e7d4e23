"""Finds the tensor that a user's statement stores, so that a fix can give the whole line to paste."""

from __future__ import annotations

import ast
from collections.abc import Collection

# Each of these methods of a tensor returns one tensor, whatever its arguments.
_GIVE_A_TENSOR = ("detach", "float", "half", "to", "mean", "sum", "view", "reshape", "flatten", "squeeze", "unsqueeze")
_MARK = "tracekit_mark"


def split_after_tensor(text: str, tensors: Collection[str]) -> tuple[str, str] | None:
    """Splits a statement where `.detach()` or the like goes. `tensors` are the variables seen to be tensors.

    It returns None unless the statement stores one value, and that is sure to be a tensor: a tuple has no `.detach()`.
    """
    try:
        (statement,) = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError):
        return None
    # Python's own printer then adds the brackets that a sum needs.
    match statement:
        case ast.Expr(value=ast.Call(args=[stored], keywords=[]) as call):
            call.args = [ast.Attribute(stored, _MARK)]
        case ast.Assign(targets=[_], value=stored) | ast.AugAssign(value=stored):
            statement.value = ast.Attribute(stored, _MARK)
        case _:
            return None
    before, _, after = ast.unparse(statement).rpartition(f".{_MARK}")
    return (before, after) if _is_a_tensor(stored, tensors) else None


def _is_a_tensor(value: ast.expr, tensors: Collection[str]) -> bool:
    if ast.unparse(value) in tensors:
        return True
    if isinstance(value, ast.Subscript):
        return _is_a_tensor(value.value, tensors)
    if isinstance(value, ast.BinOp):
        return _is_a_tensor(value.left, tensors) or _is_a_tensor(value.right, tensors)
    if isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        return value.func.attr in _GIVE_A_TENSOR and _is_a_tensor(value.func.value, tensors)
    return False
