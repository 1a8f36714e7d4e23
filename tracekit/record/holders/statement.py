"""The statements that were running, with the shapes of the tensors that they name. Nothing is evaluated again."""

from __future__ import annotations

import ast
import dis
import math
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from tracekit.record.holders import tensors
from tracekit.record.holders.frames import Call, is_users_file
from tracekit.record.holders.links import attributes_of, class_name, members_of
from tracekit.record.holders.source import (
    Location,
    Sources,
    called_name,
    dotted,
    is_read_again,
    later_calls,
    own_nodes,
    runs_backward,
    stored_names,
    text_of,
)

# So many of the innermost calls are stored, and besides them the user's own.
_INNERMOST_CALLS = 6
_USERS_CALLS = 6
_MOST_OPERANDS = 8
# The arguments of these functions are the shape of a new tensor.
_FACTORIES = ("zeros", "ones", "empty", "full", "rand", "randn", "new_zeros", "new_ones", "new_empty", "new_full")
# These frames only pass a module's call on.
_WRAPPER_FUNCTIONS = ("_wrapped_call_impl", "_call_impl", "inner", "decorate_context", "wrapper", "__torch_function__")
_UNKNOWN = object()


def failing_statements(calls: Sequence[Call], sources: Sources) -> list[dict[str, Any]]:
    """Describes the calls that say most about a failure, innermost first."""
    informative = [
        call for call in reversed(calls) if is_users_file(call.file) or call.function not in _WRAPPER_FUNCTIONS
    ]
    own = [call for call in informative[_INNERMOST_CALLS:] if is_users_file(call.file)]
    found = []
    for call in informative[:_INNERMOST_CALLS] + own[:_USERS_CALLS]:
        locations = sources.locate(call.file, call.line)
        statement = locations[0].statement if locations else None
        found.append(
            {
                "file": call.file,
                "line": call.line,
                "function": call.function,
                "is_users": is_users_file(call.file),
                "text": text_of(statement) if statement else None,
                "operands": list(_operands(statement, call))[:_MOST_OPERANDS] if statement else [],
            }
        )
    return found


def operand(name: str, tensor: object) -> Iterator[dict[str, Any]]:
    """Yields the description of a tensor that has a plain shape, and nothing for any other object."""
    shape, dtype, _ = tensors.describe(tensor)
    if shape is not None:
        yield {"name": name, "shape": shape, "dtype": dtype, "is_weight": tensors.is_weight(tensor)}


def _operands(statement: ast.stmt, call: Call) -> Iterator[dict[str, Any]]:
    seen = set()
    for node in sorted(
        own_nodes(statement), key=lambda node: (getattr(node, "lineno", 0), getattr(node, "col_offset", 0))
    ):
        if isinstance(node, ast.Call) and called_name(node) in _FACTORIES:
            if shape := _shape_in(node.args, call):
                yield {"name": dotted(node.func) or called_name(node), "shape": shape, "is_new": True}
        elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Load):
            value = _value_of(node, call)
            if tensors.is_tensor(value) and id(value) not in seen:
                seen.add(id(value))
                yield from operand(text_of(ast.Expr(node)), value)
    if isinstance(statement, ast.AugAssign) and id(value := _value_of(statement.target, call)) not in seen:
        yield from operand(text_of(ast.Expr(statement.target)), value)


def _shape_in(arguments: Iterable[ast.expr], call: Call) -> list[int] | None:
    shape: list[Any] = []
    for argument in arguments:
        value = _value_of(argument.value if isinstance(argument, ast.Starred) else argument, call)
        base: Any = next((base for base in (tuple, list) if issubclass(type(value), base)), None)
        if isinstance(argument, ast.Tuple | ast.List):
            return _shape_in(argument.elts, call)
        shape += base.__iter__(value) if base and base.__len__(value) <= _MOST_OPERANDS else [value]
        if base and not isinstance(argument, ast.Starred):
            break  # The whole shape is one argument, and what follows is a value to fill it with.
    return shape if all(type(size) is int and 0 < size < 1 << 48 for size in shape) else None


def _value_of(node: ast.AST, call: Call) -> Any:
    """Looks up a variable, its stored attributes and its items, and does sums on whole numbers."""
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return call.variables.get(node.id, dict.get(call.frame.f_globals, node.id, _UNKNOWN))
    if isinstance(node, ast.Attribute):
        owner = _value_of(node.value, call)
        if node.attr == "shape" and tensors.is_tensor(owner):
            return tensors.describe(owner).shape
        return members_of(owner).get(node.attr, attributes_of(type(owner)).get(node.attr, _UNKNOWN))
    if isinstance(node, ast.Subscript):
        owner, key = _value_of(node.value, call), _value_of(node.slice, call)
        if issubclass(type(owner), dict) and type(key) is str:
            # Looking the key up would compare it with keys that may have an __eq__ of their own.
            return next((item for name, item in list(dict.items(owner)) if type(name) is str and name == key), _UNKNOWN)
        if (type(owner) is list or type(owner) is tuple) and type(key) is int and -len(owner) <= key < len(owner):
            return owner[key]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Add):
        sides = _value_of(node.left, call), _value_of(node.right, call)
        if all(type(side) is int for side in sides):
            return math.prod(sides) if isinstance(node.op, ast.Mult) else sum(sides)
    return _UNKNOWN


def backward_follows(calls: Sequence[Call], sources: Sources) -> bool | None:
    """Tells whether any call in progress goes on to run backward. It is None if the source of one is missing."""
    verdict: bool | None = False
    for call in reversed(calls):
        if call.function in _WRAPPER_FUNCTIONS and not is_users_file(call.file):
            continue
        if not is_users_file(call.file) and not any(map(runs_backward, call.frame.f_code.co_names)):
            continue
        locations = sources.locate(call.file, call.line)
        if not locations:
            verdict = None
            continue
        # The call that is in progress has a frame of its own, which says how far it has got.
        running = {id(other.frame.f_code) for other in calls}
        for later in later_calls(locations):
            helper = _value_of(later.func, call)
            is_waiting = type(helper) is FunctionType and id(helper.__code__) not in running
            if runs_backward(called_name(later)) or (
                is_waiting and _helper_runs_backward(helper.__code__, later, locations[0])
            ):
                return True
    return verdict


def _helper_runs_backward(helper: CodeType, call: ast.Call, running: Location) -> bool:
    """Tells whether a function that is yet to be called would run backward on the present graph.

    One with a loop is taken for a training run of its own, unless it is handed what the running statement makes.
    """
    if not any(runs_backward(name) and name != "grad" for name in helper.co_names):
        return False
    given = {node.id for node in ast.walk(call) if isinstance(node, ast.Name)}
    has_loop = any(step.opname == "FOR_ITER" for step in dis.get_instructions(helper))
    is_around = call.lineno <= (running.statement.end_lineno or 0)  # As update is in update(collect()).
    return not has_loop or is_around or not given.isdisjoint(stored_names(running.statement))


def may_be_used(name: str, call: Call, sources: Sources, functions: Iterable[FunctionType]) -> bool:
    """Tells whether the job may yet use a variable of a call. A global may be used by any of its `functions`."""
    code, locations = call.frame.f_code, sources.locate(call.file, call.line)
    if not locations or name in (*code.co_cellvars, *code.co_freevars) or is_read_again(locations, name):
        return True
    if not call.is_top_level:
        return False
    return any(_loads_global(one.__code__, name) for one in functions if one.__globals__ is call.frame.f_globals)


def _loads_global(code: CodeType, name: str) -> bool:
    if any(_loads_global(inner, name) for inner in code.co_consts if type(inner) is CodeType):
        return True
    steps = dis.get_instructions(code) if name in code.co_names else ()
    return any(step.opname in ("LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME") and step.argval == name for step in steps)


def node_statement(node: object) -> dict[str, Any]:
    """Describes the node that backward was running, with the tensors that it saved."""
    saved = [found for name, tensor in tensors.saved_by(node) for found in operand(name, tensor)]
    return {"function": class_name(node), "operands": saved[:_MOST_OPERANDS]}
