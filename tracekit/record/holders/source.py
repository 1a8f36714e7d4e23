"""What the job's source says: a line's statement, what comes after it, and which line adds to a container."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tracekit.privacy import masked

# The parser gives its warnings under this name, which the recorder's filter silences.
_PARSED_AS = "tracekit.source"
_LONGEST_TEXT = 160
_MOST_LINES = 3
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_ADDING_METHODS = ("append", "appendleft", "extend", "add", "insert", "setdefault", "update", "put")
_DROPPING_THE_GRAPH = ("item", "detach", "tolist", "numpy", "float", "int", "len")
_READS_ANY_VARIABLE = ("locals", "globals", "vars", "eval", "exec")
_RUNS_BACKWARD = re.compile(r"(\w*_)?backward(_fn|_step)?|grad|vjp|jacobian")


class Line(NamedTuple):
    file: str
    line: int
    text: str


class Location(NamedTuple):
    """A statement, by the block that it is in. `owner` is the statement or the module whose block that is."""

    owner: ast.AST
    block: list[ast.stmt]
    position: int

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.position]

    @property
    def later(self) -> list[ast.stmt]:
        return self.block[self.position + 1 :]


class Sources:
    def __init__(self) -> None:
        self._trees: dict[str, ast.Module] = {}

    def tree(self, file: str) -> ast.Module:
        if file not in self._trees:
            try:
                self._trees[file] = ast.parse("".join(linecache.getlines(file)), _PARSED_AS)
            except (SyntaxError, ValueError, RecursionError):  # The file has changed since it was run.
                self._trees[file] = ast.Module([], [])
        return self._trees[file]

    def locate(self, file: str, line: int) -> list[Location]:
        """Returns the statement at a line, and then each that encloses it, as far as its function."""
        found: list[Location] = []
        owner: ast.AST = self.tree(file)
        while location := _location_in(owner, line):
            found = [location] if isinstance(owner, _SCOPES) else [location, *found]
            owner = location.statement
        return found

    def _mentioning(self, files: Iterable[str], name: str) -> Iterator[tuple[str, tuple[str, ...], ast.stmt]]:
        """Yields each statement, with its file and scope, of those files that have a name anywhere in their text."""
        for file in files:
            if any(name in line for line in linecache.getlines(file)):
                yield from ((file, scope, statement) for scope, statement in _statements(self.tree(file)))

    def backward_of(self, files: Iterable[str], name: str) -> Line | None:
        """Finds a backward pass that a variable's or an attribute's value flows into, within one function."""
        flows: dict[tuple[str, ...], set[str]] = {}
        found = []
        for file, scope, statement in self._mentioning(files, name):
            carriers = flows.setdefault((file, *scope), {name})
            if carriers.isdisjoint(_names_keeping_graph(statement)):
                continue
            if any(runs_backward(called_name(node)) for node in own_nodes(statement) if isinstance(node, ast.Call)):
                found.append(Line(file, statement.lineno, text_of(statement)))
            carriers |= stored_names(statement)
        # Of several, one that retains the graph is why it is still there.
        return min(found, key=lambda line: "retain_graph" not in line.text, default=None)

    def lines_that_add(self, files: Iterable[str], names: Sequence[str], function: str | None) -> list[Line]:
        """Finds where the holder `a.b.c`, given as its names, gains items. A variable is sought in its `function`."""
        found = []
        for file, scope, statement in self._mentioning(files, names[-1]):
            is_in_scope = len(names) > 1 or function is None or function in scope
            if is_in_scope and _adds_to(statement, names):
                calls = (called_name(node) for node in own_nodes(statement) if isinstance(node, ast.Call))
                # A method that stores what it is given does so for every object of its class, so its caller says more.
                only_stores = len(names) > 1 and set(calls) <= set(_ADDING_METHODS)
                callers = self.calls_on(files, names[-2], scope[-1:]) if only_stores else []
                found += callers or [Line(file, statement.lineno, text_of(statement))]
        return list(dict.fromkeys(found))[:_MOST_LINES]

    def calls_on(self, files: Iterable[str], name: str, methods: Sequence[str]) -> list[Line]:
        """Finds the statements that call one of an object's `methods`. An empty name means calling the object."""
        endings = [f"{name}.{method}".rstrip(".") for method in methods]
        found = []
        for file, _, statement in self._mentioning(files, name):
            called = [dotted(node.func) or "" for node in own_nodes(statement) if isinstance(node, ast.Call)]
            if any(f".{one}".endswith(f".{ending}") for one in called for ending in endings):
                found.append(Line(file, statement.lineno, text_of(statement)))
        return found[:_MOST_LINES]


def _blocks_of(owner: ast.AST) -> Iterator[list[ast.stmt]]:
    for name in _BLOCKS:
        block = getattr(owner, name, [])
        if name in ("handlers", "cases"):
            yield from (branch.body for branch in block)
        elif block:
            yield block


def _location_in(owner: ast.AST, line: int) -> Location | None:
    for block in _blocks_of(owner):
        for position, statement in enumerate(block):
            if statement.lineno <= line <= (statement.end_lineno or 0):
                return Location(owner, block, position)
    return None


def _statements(owner: ast.AST, scope: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], ast.stmt]]:
    """Yields every statement, with the names of the classes and functions around it."""
    for block in _blocks_of(owner):
        for statement in block:
            yield scope, statement
            yield from _statements(statement, (*scope, statement.name) if isinstance(statement, _SCOPES) else scope)


def own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yields the nodes of a statement, without those of the statements inside it."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            yield from ast.walk(child)


def text_of(statement: ast.stmt) -> str:
    """Returns a statement on one line and without comments. Of a loop or the like it is the first line."""
    text = masked(ast.unparse(statement).partition("\n")[0])
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."


def dotted(node: ast.AST) -> str | None:
    """Returns "a.b.c" for `a.b[k].c`, or None if the expression does not begin with a variable."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Subscript):
        return dotted(node.value)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "setdefault":
        return dotted(node.func.value)
    base = dotted(node.value) if isinstance(node, ast.Attribute) else None
    return f"{base}.{node.attr}" if base and isinstance(node, ast.Attribute) else None


def called_name(call: ast.Call) -> str:
    """Returns the last name of what a call calls, as "backward" for `(a + b).backward()`."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else getattr(call.func, "id", "")


def _names_keeping_graph(node: ast.AST) -> Iterator[str]:
    """Yields the names that a statement reads, except inside a call that drops the graph, such as `.item()`."""
    if isinstance(node, ast.Call) and called_name(node) in _DROPPING_THE_GRAPH:
        return
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield node.id if isinstance(node, ast.Name) else node.attr
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            yield from _names_keeping_graph(child)


def stored_names(statement: ast.stmt) -> set[str]:
    """Returns the last names of what a statement assigns to or adds to."""
    nodes = list(own_nodes(statement))
    targets = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    return {(dotted(node) or "").rpartition(".")[2] for node in (*targets, *_added_to(nodes))}


def _added_to(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _ADDING_METHODS:
            yield node.func.value


def _adds_to(statement: ast.stmt, names: Sequence[str]) -> bool:
    def is_holder(node: ast.AST) -> bool:
        spelled = dotted(node) or ""
        return spelled.endswith(f".{names[-1]}") if len(names) > 1 else spelled == names[0]

    nodes = list(own_nodes(statement))
    if any(map(is_holder, _added_to(nodes))):
        return True
    if isinstance(statement, ast.AugAssign):
        return is_holder(statement.target)
    if not isinstance(statement, ast.Assign):
        return False
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store) and is_holder(node)]
    is_carried_over = any(map(is_holder, ast.walk(statement.value)))
    return any(is_carried_over or isinstance(node, ast.Subscript) for node in stored)


def is_read_again(locations: Sequence[Location], name: str) -> bool:
    """Tells whether a function may yet read a variable's present value, from the first of `locations` on.

    It errs towards yes: only a plain assignment that is sure to run ends the value's life.
    """
    statement = locations[0].statement
    if _reads([statement], name) or any(
        isinstance(location.owner, ast.Try) for location in locations if _reads_in(location, name)
    ):
        return True
    if _assigns(statement, name):
        return False
    for location in locations:
        verdict = _first_use(location.later, name)
        if verdict is not None:
            return verdict
        if isinstance(location.owner, _LOOPS) and _is_read_next_time(location.owner, name):
            return True
    return False


def _reads_in(location: Location, name: str) -> bool:
    """Tells whether another block of the enclosing statement reads it, as a handler of errors may."""
    return any(_reads(block, name) for block in _blocks_of(location.owner) if block is not location.block)


def _is_read_next_time(loop: ast.For | ast.AsyncFor | ast.While, name: str) -> bool:
    if _reads([*loop.orelse, loop.test if isinstance(loop, ast.While) else loop.iter], name):
        return True
    is_target = not isinstance(loop, ast.While) and name in _targets(loop.target)
    return not is_target and bool(_first_use(loop.body, name))


def _first_use(statements: Sequence[ast.stmt], name: str) -> bool | None:
    """Returns True if the variable is read first, False if it is assigned first, and None if neither happens."""
    may_leave = False
    for statement in statements:
        if _reads([statement], name):
            return True
        if _assigns(statement, name) and not may_leave:
            return False
        may_leave = may_leave or any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))
    return None


def _reads(nodes: Iterable[ast.AST], name: str) -> bool:
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.AugAssign) and dotted(node.target) == name:
            return True
        # A later `del` needs the variable as much as a read does.
        if (
            isinstance(node, ast.Name)
            and node.id in (name, *_READS_ANY_VARIABLE)
            and not isinstance(node.ctx, ast.Store)
        ):
            return True
    return False


def _assigns(statement: ast.stmt, name: str) -> bool:
    return isinstance(statement, ast.Assign) and any(name in _targets(target) for target in statement.targets)


def _targets(target: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(target) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def later_calls(locations: Sequence[Location]) -> Iterator[ast.Call]:
    """Yields the calls in the running statement and after it. Later loops are left out: they work on other data."""
    yield from (node for node in own_nodes(locations[0].statement) if isinstance(node, ast.Call))
    for location in locations:
        for statement in location.later:
            if not isinstance(statement, (*_LOOPS, *_SCOPES)):
                yield from (node for node in ast.walk(statement) if isinstance(node, ast.Call))


def runs_backward(name: str) -> bool:
    return bool(_RUNS_BACKWARD.fullmatch(name)) and name not in ("zero_grad", "no_grad")
