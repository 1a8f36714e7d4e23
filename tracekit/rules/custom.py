"""Rules that users write, in Python or in a TOML file. They run before the built-in ones."""

from __future__ import annotations

import difflib
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, fields
from fnmatch import translate
from pathlib import Path
from typing import Any

import polars as pl

from tracekit.errors import TracekitError
from tracekit.evidence.stacks import frame_test
from tracekit.frameworks.predicates import SIZE
from tracekit.frameworks.rule import CategoryRule, Evidence
from tracekit.inputs.sources import local_path
from tracekit.parsers.text import decode_text
from tracekit.units import parse_bytes
from tracekit.vocabulary import categories, phases
from tracekit.vocabulary.frames import Kind

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# A name this similar to a built-in category is taken for a typo. It is chosen high, to leave users their own.
_MISSPELLING_LIKENESS = 0.9
# This exceeds any block, and still fits the table's 64-bit sizes.
_NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class Rule:
    """Gives `category` to the allocations that meet every condition set. Patterns are shell-style.

    Attributes:
        name: Shown in the `rule` column, after "custom.".
        category: A built-in category, or a lower-case name of your own.
        file: The end of the path of a Python frame in the allocating stack.
        function: The name of a Python frame; of the same frame, if `file` is set too.
        operator: An enclosing operator, record_function() label, or C++ function.
        phase: "setup", "forward", "backward", "optimizer" or "between".
        min_size: Bytes, or a size such as "64MiB".
        max_size: Likewise.
    """

    name: str
    category: str
    _: KW_ONLY
    file: str | None = None
    function: str | None = None
    operator: str | None = None
    phase: str | None = None
    min_size: int | str | None = None
    max_size: int | str | None = None

    def __post_init__(self) -> None:
        for key in ("name", "category", "file", "function", "operator", "phase"):
            value = getattr(self, key)
            if not (isinstance(value, str) and value) and (value is not None or key in ("name", "category")):
                raise ValueError(f"{key} must be text, not {value!r}")
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.category):
            raise ValueError(f"category {self.category!r} must be lower-case letters, digits and underscores")
        near = difflib.get_close_matches(self.category, categories.MEANINGS, n=1, cutoff=_MISSPELLING_LIKENESS)
        if near and near != [self.category]:
            raise ValueError(f"category {self.category!r} looks like a misspelling of {near[0]!r}")
        if self.phase not in (None, *phases.PHASES):
            raise ValueError(f"phase {self.phase!r} is not one of {', '.join(phases.PHASES)}")
        conditions = (
            self.file,
            self.function,
            self.operator,
            self.phase,
            _size(self.min_size),
            _size(self.max_size),
        )
        if all(condition is None for condition in conditions):
            raise ValueError("a rule needs at least one of file, function, operator, phase, min_size, max_size")


Rules = str | os.PathLike[str] | Rule | Iterable[str | os.PathLike[str] | Rule]


def _size(value: object) -> int | None:
    size = None if value is None else parse_bytes(str(value))
    return size and min(size, _NO_LIMIT)


def compile_rule(rule: Rule) -> CategoryRule:
    """Turns a user's rule into one that `labelling.py` can apply."""

    def applies(evidence: Evidence) -> pl.Expr:
        largest = _size(rule.max_size)
        condition = SIZE.is_between(_size(rule.min_size) or 0, _NO_LIMIT if largest is None else largest)
        if rule.file or rule.function:
            file = "(^|/)" + translate(rule.file.replace("\\", "/")) if rule.file else ""
            condition &= evidence.where(frame_test(Kind.PYTHON, translate(rule.function or "*"), file))
        if rule.operator:
            condition &= evidence.under(translate(rule.operator))
        return condition & (pl.col("phase") == rule.phase) if rule.phase else condition

    return CategoryRule(f"custom.{rule.name}", rule.category, "Your own rule.", applies)


def load_rules(rules: Rules) -> list[Rule]:
    """Returns the given rules in order, with each path replaced by the rules in its file."""
    given = [rules] if isinstance(rules, str | os.PathLike | Rule) else rules
    return [rule for one in given for rule in ([one] if isinstance(one, Rule) else _read_rules(local_path(one)))]


def _read_rules(path: Path) -> list[Rule]:
    remedy = "Write each rule as a [[rule]] table with a name, a category and at least one condition"
    try:
        document = tomllib.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise TracekitError(path, f"cannot be read ({error.strerror})", "Check the path of the rules file") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise TracekitError(path, f"not valid TOML ({error})", remedy) from error
    tables = document.get("rule")
    if set(document) != {"rule"} or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
        raise TracekitError(path, "a rules file holds [[rule]] tables and nothing else", remedy)
    return [_rule(path, number, table) for number, table in enumerate(tables, 1)]


def _rule(path: Path, number: int, table: dict[str, Any]) -> Rule:
    keys = [field.name for field in fields(Rule)]
    if unknown := sorted(set(table) - set(keys)):
        raise TracekitError(path, f"rule {number} has the unknown key {unknown[0]!r}", f"Use {', '.join(keys)}")
    try:
        return Rule(**{"name": "", "category": "", **table})
    except ValueError as error:
        raise TracekitError(path, f"in rule {number}, {error}", "Correct that rule") from error
