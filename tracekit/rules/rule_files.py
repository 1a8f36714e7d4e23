"""Reads a user's category rules from TOML files."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.inputs.sources import local_path
from tracekit.parsers.text import decode_text
from tracekit.rules.custom import Rule

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Rules = str | os.PathLike[str] | Rule | Iterable[str | os.PathLike[str] | Rule]


def read_rules(path: Path) -> list[Rule]:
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


def load_rules(rules: Rules) -> list[Rule]:
    given = [rules] if isinstance(rules, str | os.PathLike | Rule) else rules
    return [rule for one in given for rule in ([one] if isinstance(one, Rule) else read_rules(local_path(one)))]
